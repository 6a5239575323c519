import hashlib
import json
from itertools import chain

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mdsfs.errors import BadNameError
from mdsfs.plans.packing import PackedShard, Packing, parse_packing
from tests.plans import reference

seeded = settings(max_examples=150, derandomize=True, database=None, deadline=None)
shards = st.lists(st.lists(st.sampled_from([0, 1, 4]) | st.integers(0, 30), max_size=9), max_size=3)
keys = st.fixed_dictionaries(
    {"length": st.integers(1, 12)},
    optional={"eos": st.just(-1), "pad": st.just(-2), "seed": st.integers(0, 2**64 - 1)},
)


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
    packing = parse_packing(",".join(f"{key}={value}" for key, value in keys.items()))
    rows = []
    for shard, pairs in enumerate(map(dict, documents)):
        lengths = np.array([len(tokens) for tokens in pairs.values()], np.int64)
        packed = PackedShard.of(packing, shard, np.array([*pairs], np.int64), lengths)
        # Backwards, since a plan asks for rows in any order.
        spans = packed.spans(np.arange(-(-packed.bounds[-1] // packing.length))[::-1])
        each = zip(packed.samples[spans.documents], spans.offsets, spans.lengths, strict=True)
        found = []
        for count in spans.counts:
            row = [tuple(map(int, next(each))) for _ in range(count)]
            tokens = [t for i, at, n in row for t in [*pairs[i], packing.eos][at : at + n]]
            tokens += [packing.pad] * (packing.length - len(tokens))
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
            found.setdefault(number, []).extend(tokens[:size])
            tokens = tokens[size:]
        assert set(tokens) <= {keys.get("pad", keys.get("eos", 0))}
    end = [-1] * ("eos" in keys)
    assert found == {number: tokens + end for number, tokens in chain(*documents) if tokens + end}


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
    ("name", "packing"),
    [
        ("length=8", Packing(8, None, None, 0, None)),
        ("length=8,eos=None,pad=none,seed=None,version=1", Packing(8, None, None, 0, None)),
        ("EOS=2, Length=8, column=Ids%2C", Packing(8, "Ids,", 2, 2, None)),
        ("length=8,eos=0,pad=-100,seed=0", Packing(8, None, 0, -100, 0)),
    ],
)
def test_keys_that_are_left_out_have_their_defaults(name, packing):
    assert parse_packing(name) == packing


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
        ("length=8,version=2", "no version 2 of a packing"),
    ],
)
def test_a_bad_name_is_refused_with_its_reason(name, reason):
    with pytest.raises(BadNameError, match=reason):
        parse_packing(name).check_ids(np.dtype("uint16"))
