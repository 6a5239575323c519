import hashlib
import json
import threading
from bisect import bisect_left, insort
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mdsfs.errors import BadNameError
from mdsfs.plans.best_fit import count_rows
from mdsfs.plans.packed_rows import Parts, pack_shard
from mdsfs.plans.packing import Packing, parse_packing
from mdsfs.plans.packing_defaults import fill_in
from tests.plans import reference

seeded = settings(max_examples=120, derandomize=True, database=None, deadline=None)
sizes = st.sampled_from([0, 1, 4]) | st.integers(0, 30)
shards = st.lists(
    st.lists(sizes, max_size=9) | st.lists(sizes, min_size=20, max_size=50), max_size=3
)
optional = {
    "bos": st.just(-3),
    "eos": st.just(-1),
    "pad": st.just(-2),
    "seed": st.integers(0, 2**64 - 1),
}
best = {"fit": st.just("best"), "long": st.sampled_from(["cut", "truncate", "drop"])}
keys = st.fixed_dictionaries({"length": st.integers(1, 12)}, optional=optional)
keys |= st.fixed_dictionaries({"length": st.integers(1, 40), **best}, optional=optional)


def packing_of(name, dtypes="qqd"):
    """For a source that says nothing of its tokens."""
    name = parse_packing(name)
    columns = zip(name.columns or "a", map(np.dtype, dtypes), strict=False)
    return fill_in(name, dict(columns), {"source": None})


def documents_of(lengths):
    """Sample numbers with gaps, as below a selection, and tokens that are all different."""
    return [
        [
            (100 * k + 2 * i, [*range(10_000 * k + 100 * i, 10_000 * k + 100 * i + n)])
            for i, n in row
        ]
        for k, row in enumerate(map(enumerate, lengths))
    ]


def rows_of(documents, **keys):
    packing = packing_of(",".join(f"{key}={value}" for key, value in keys.items()))
    rows = []
    for shard, pairs in enumerate(map(dict, documents)):
        lengths = np.array([len(tokens) for tokens in pairs.values()], np.int64)
        packed = pack_shard(packing, shard, np.array([*pairs], np.int64), lengths)
        # Backwards, since a plan asks for rows in any order.
        spans = packed.spans(np.arange(packed.num_rows)[::-1])
        assert spans.stored_lengths.tolist() == [len(pairs[i]) for i in spans.samples]
        each = zip(spans.samples, spans.offsets, spans.lengths, strict=True)
        whole = {i: [*packing.bos, *tokens, *packing.eos] for i, tokens in pairs.items()}
        found = []
        for count, padding in zip(spans.counts, spans.padding, strict=True):
            row = [tuple(map(int, next(each))) for _ in range(count)]
            tokens = [t for i, at, n in row for t in whole[i][at : at + n]]
            tokens += packing.pad * int(padding)
            found.append((tokens, [n for _, _, n in row], [i for i, _, _ in row]))
        rows += found[::-1]
    return rows


@seeded
@given(shards, keys)
def test_a_packing_agrees_with_the_plain_reference(lengths, keys):
    documents = documents_of(lengths)
    assert rows_of(documents, **keys) == reference.packing(documents, **keys)


@seeded
@given(shards, keys)
def test_unpacked_rows_give_back_every_document(lengths, keys):
    documents, found = documents_of(lengths), {}
    for tokens, sizes, numbers in rows_of(documents, **keys):
        assert len(tokens) == keys["length"]
        assert min(sizes) > 0
        assert len({number // 100 for number in numbers}) == 1
        for size, number in zip(sizes, numbers, strict=True):
            found.setdefault(number, []).append(tokens[:size])
            tokens = tokens[size:]
        assert set(tokens) <= {keys.get("pad", keys.get("eos", 0))}
    length, long = keys["length"], keys.get("long")
    for number, tokens in chain(*documents):
        whole, parts = (
            [-3] * ("bos" in keys) + tokens + [-1] * ("eos" in keys),
            found.pop(number, []),
        )
        if long is None:
            assert [*chain(*parts)] == whole
            continue
        if len(whole) > length and long != "cut":
            whole = whole[:length] if long == "truncate" else []
        assert sorted(parts) == sorted(whole[a : a + length] for a in range(0, len(whole), length))
    assert not found


def textbook_rows(sizes, length):
    """Best-fit decreasing, which needs to know only the room in each row."""
    rooms = []
    for size in sorted(sizes, reverse=True):
        place = bisect_left(rooms, size)
        insort(rooms, (rooms.pop(place) if place < len(rooms) else length) - size)
    return len(rooms)


@pytest.mark.parametrize("length", [7, 100, 4096, 131_072])
def test_best_fit_needs_exactly_the_rows_of_best_fit_decreasing(length):
    draw = np.random.default_rng(length)
    third = length // 3
    shards = [
        draw.integers(1, length + 1, 3000),
        draw.lognormal(np.log(length / 8), 1, 3000).astype(np.int64).clip(1, length),
        draw.integers(length // 4, length // 2 + 1, 2000),
        np.repeat([third, third, length - 2 * third], 500),
        np.repeat([length // 2 + 1, length // 4 + 2, length // 4 + 1, length // 4 + 1], 300),
        np.ones(5000, np.int64),
        np.zeros(3, np.int64),
    ]
    truth = [textbook_rows(sizes[sizes > 0].tolist(), length) for sizes in shards]
    packing = packing_of(f"length={length},fit=best,seed={length}")
    laid_out = [pack_shard(packing, 0, np.arange(len(sizes)), sizes).num_rows for sizes in shards]
    parts = [Parts.of(packing, sizes) for sizes in shards]
    counted = count_rows(length, (each.histogram() for each in parts))
    assert laid_out == truth
    assert [n + each.whole_rows.sum() for n, each in zip(counted, parts, strict=True)] == truth


def fitted(name, sizes):
    packed = pack_shard(packing_of(name), 0, np.arange(len(sizes)), sizes)
    spans = packed.spans(np.arange(packed.num_rows))
    return np.split(spans.samples, spans.firsts[1:-1])


def test_the_seed_varies_which_documents_meet_even_if_no_two_are_equally_long():
    sizes = np.random.default_rng(0).permutation(16_000)[:500] + 1
    one, two = ({*map(frozenset, fitted(f"length=32768,fit=best,seed={n}", sizes))} for n in (1, 2))
    assert len(one) == len(two) > 2 * len(one & two)


def test_consecutive_rows_have_documents_of_every_length():
    sizes = np.random.default_rng(0).integers(1, 1000, 8000)
    rows = fitted("length=2048,fit=best", sizes)
    for lane in np.array_split(np.arange(len(rows)), 4):
        assert 450 < sizes[np.concatenate([rows[n] for n in lane])].mean() < 550


def test_the_counting_process_is_ended_if_its_input_fails():
    def shards():
        yield [3], [1]
        raise BadNameError("stop")

    children = Path(f"/proc/self/task/{threading.get_native_id()}/children")
    before = children.read_text()
    with pytest.raises(BadNameError, match="stop"):
        count_rows(8, shards())
    assert children.read_text() == before


@pytest.mark.parametrize(
    ("keys", "start", "digest"),
    [
        ({"length": 16}, [0, 4, 6], "c9b3a68e8cac72a2"),
        ({"length": 16, "eos": 7, "pad": 9, "seed": 5}, [6], "1e1e72c4efd847e8"),
    ],
)
def test_version_1_never_changes(keys, start, digest):
    rows = rows_of(documents_of([[5, 0, 3, 40, 1, 16, 7], [], [9, 9, 2, 30]]), **keys)
    found = hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]
    assert (rows[0][2], found) == (start, digest)


@pytest.mark.parametrize(
    ("keys", "digest"),
    [
        ({"bos": 1, "seed": 5}, "cc38357d20e7b7f7"),
        ({"fit": "best"}, "4c1d8d73e3e83ea7"),
        ({"fit": "best", "bos": 1, "eos": 2, "seed": 5}, "14e9b24a1c0a2496"),
        ({"fit": "best", "eos": 2, "long": "truncate", "seed": 0}, "d17e5ecf2d6df3ff"),
        ({"fit": "best", "long": "drop", "seed": 2**64 - 1}, "d4ab265ef98f29d4"),
    ],
)
def test_bos_and_best_fit_never_change(keys, digest):
    documents = documents_of([[n * n % 89 for n in range(50)], [], [n % 37 for n in range(45)]])
    for make in (reference.packing, rows_of):
        rows = make(documents, length=64, **keys)
        assert hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16] == digest


@pytest.mark.parametrize(
    ("name", "packing"),
    [
        ("length=8", Packing(8, (), (), (0,), "cut", "cut", None)),
        ("length=8,bos=None,eos=None,pad=none,seed=None,fit=cut,long=cut,version=1", Packing(8)),
        ("EOS=2, Length=8, column=Ids%2C", Packing(8, eos=(2,), pad=(2,))),
        ("length=8,eos=0,pad=-100,seed=0", Packing(8, eos=(0,), pad=(-100,), seed=0)),
        ("length=8,columns=b+a,Fit=BEST", Packing(8, pad=(0, 0), fit="best")),
        (
            "length=8,columns=a + b + c,bos=1 + -100 + 1.0,eos=2+2+-.5",
            Packing(8, (1, -100, 1), (2, 2, -0.5), (2, 2, -0.5)),
        ),
    ],
)
def test_keys_that_are_left_out_have_their_defaults(name, packing):
    assert packing_of(name) == packing


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("4096", "a packing looks like length=4096"),
        ("eos=0", "needs a length"),
        ("length=0", "from 1 to 4194304"),
        ("length=4194305", "from 1 to 4194304"),
        ("length=8,eos=<s>", "a token's id"),
        ("length=8,eos=65536", "uint16 holds the ids from 0 to 65535"),
        ("length=8,pad=-1", "pad=-1 does not fit"),
        ("length=8,column=a+b", "one name"),
        ("length=8,column=a,columns=a+b", "not both"),
        ("length=8,columns=a+a", "twice"),
        ("length=8,columns=a+", "needs a name"),
        ("length=8,columns=a+b,pad=0", "so 2 here, not 1"),
        ("length=8,eos=1+2", "so 1 here, not 2"),
        ("length=8,bos=0.5", "bos=0.5 does not fit"),
        ("length=8,columns=a+b,pad=0+70000", "'b': float16 holds"),
        ("length=8,columns=a+b,pad=0+nan", "another column's number"),
        ("length=8,columns=a+b,pad=0+" + "9" * 300 + ".5", "'b': float16 holds"),
        ("length=8,columns=a+b,pad=0+" + "9" * 400 + ".5", "is too large"),
        ("length=8,columns=a+b+c,eos=0+0+2", "bool holds the whole numbers from 0 to 1"),
        ("length=8,fit=first", "fit must be cut or best"),
        ("length=8,long=drop", "needs fit=best"),
        ("length=8,fit=best,long=skip", "cut or truncate or drop"),
        ("length=8,version=2", "no version 2 of a packing"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_name_is_refused_with_its_reason(name, reason):
    with pytest.raises(BadNameError, match=reason):
        packing_of(name, "He?")
