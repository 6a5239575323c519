"""What a mount makes of the facts in an index, and of labels and masks."""

import os
import shutil

import numpy as np
import pytest

from tests.plans import reference
from tests.rig.mds import write_mds
from tests.views.derived import batches_of, facts_of, packed_rows, refusal
from tests.views.facts import BASE, SOURCES, write_with_facts

DOCUMENTS = [[10 * i + n for n in range(1 + i * 5 % 9)] for i in range(12)]


def stored(tokens, facts):
    bos, eos = ([facts[key]] if facts and facts[key] else [] for key in ("bos", "eos"))
    return [*bos, *tokens, *eos]


@pytest.fixture(scope="module")
def scanned_mount(module_mount, mdsfs, tmp_path_factory):
    def start(*sources, **options):
        cache = tmp_path_factory.mktemp("cache")
        mdsfs("scan", *sources, cache_dir=cache, **options)
        return module_mount(*sources, cache_dir=cache, **options)

    return start


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    top, columns = tmp_path_factory.mktemp("sources"), {"input_ids": "ndarray:uint16", "n": "int"}
    return [
        write_with_facts(
            top / name, columns, [{"input_ids": stored(d, facts), "n": 1} for d in DOCUMENTS], facts
        )
        for name, facts in SOURCES.items()
    ]


@pytest.fixture(scope="module")
def joined(scanned_mount, folders):
    return scanned_mount(*folders)


def selecting(names):
    return "select/sources=" + "+".join(str([*SOURCES].index(name)) for name in names.split())


@pytest.mark.parametrize("fit", ["cut", "best"])
@pytest.mark.parametrize(
    ("names", "keys", "ends", "pad"),
    [
        ("ends", "", [(998, 999)], 999),
        ("ends", "bos=998,eos=999", [(998, 999)], 999),
        ("eos", "bos=998,pad=5", [(998, 999)], 5),
        ("ends eos", "", [(998, 999), (None, 999)], 999),
        ("ends eos bare unknown", "bos=998,eos=999", [(998, 999)] * 4, 999),
        ("eos chat", "", [(None, 999), (None, 1000)], 0),
        ("bare unknown", "", [(None, None)] * 2, 0),
        ("bare", "eos=1234", [(None, 1234)], 1234),
        ("unknown", "eos=7", [(None, 7)], 7),
    ],
)
def test_each_document_has_its_ends_once(joined, names, keys, ends, pad, fit):
    shards = [[] for _ in range(2 * len(SOURCES))]
    for name, (bos, eos) in zip(names.split(), ends, strict=True):
        for number, tokens in enumerate(DOCUMENTS, 12 * [*SOURCES].index(name)):
            shards[number // 6].append((number, stored(tokens, {"bos": bos, "eos": eos})))
    truth = reference.packing(shards, 8, pad=pad, fit=fit)
    folder = joined / selecting(names) / f"packed/length=8,fit={fit},{keys}"
    (batch,) = batches_of(folder, 1000)
    assert packed_rows(batch, "input_ids") == truth
    assert facts_of(folder)["num_tokens"] == sum(len(d) for shard in shards for _, d in shard)


@pytest.mark.parametrize(
    ("names", "keys", "reason"),
    [
        ("eos", "eos=0", "stored with the eos 999, not 0: give eos=999, or leave eos out"),
        ("ends bare", "bos=999,eos=999", "stored with the bos 998, not 999: give bos=998"),
        (
            "eos unknown",
            "",
            "/unknown' with none that is known: only if both have the same tokenizer",
        ),
        ("eos bare", "eos=None", "give eos=999"),
        ("eos chat", "eos=999", "the sources differ in it, so leave that key out"),
        ("eos bare chat", "", "pack them apart"),
        ("bare unknown", "eos=0", "ordinary token of the tokenizer 'base'"),
        ("eos", "bos=1", "998 for '<s>', 999 for '</s>'"),
        ("eos other", "", "different vocabularies"),
    ],
)
def test_a_wrong_or_missing_end_is_refused(joined, names, keys, reason):
    assert reason in refusal(joined, f"{selecting(names)}/packed/length=8,{keys}")


def test_different_vocabularies_have_no_packed_and_no_tokens(joined):
    assert not {"packed", "tokens"} & set(os.listdir(joined))
    facts = joined.describe()
    assert facts["tokenizer"] is None and facts["tokens"] == {}
    for name in "packed", "tokens":
        assert refusal(joined, name) == facts["absent"][name]
        assert all(word in facts["absent"][name] for word in ("'base'", "/ends'", "'other'"))
    assert facts_of(joined / selecting("unknown other") / "packed/length=8,eos=999")["num_samples"]


def test_each_folder_tells_only_what_is_true_of_its_tokens(joined):
    def tokenizer(path):
        return facts_of(joined / path)["tokenizer"]

    ends = selecting("ends")
    assert tokenizer(ends) == tokenizer(f"{ends}/shuffled/seed=1") == SOURCES["ends"]
    assert tokenizer(f"{ends}/packed/length=8/shuffled/seed=1") == BASE
    assert tokenizer(f"{ends},columns=n") is tokenizer(selecting("unknown")) is None
    assert tokenizer(selecting("ends eos")) == SOURCES["eos"]
    assert tokenizer(selecting("ends unknown")) == BASE
    assert tokenizer(selecting("eos chat")) == BASE | {
        "name": "chat", "size": 1001, "special": BASE["special"] | {"<end>": 1000},
    }  # fmt: skip


def test_naming_a_stored_end_or_adding_a_source_changes_no_fingerprint(joined):
    alone = facts_of(joined / selecting("ends") / "packed/length=8")
    assert alone == facts_of(joined / selecting("ends") / "packed/length=8,bos=998,eos=999")
    assert alone["packing"].items() >= {"bos": 998, "eos": 999, "pad": 999}.items()
    more = facts_of(joined / selecting("ends bare") / "packed/length=8,eos=999")
    for key in "source_fingerprints", "content_fingerprints":
        assert more[key][:1] == alone[key]


def test_a_copy_has_the_same_content_fingerprints(joined, scanned_mount, folders, tmp_path):
    samples = [{"input_ids": stored(d[::-1], SOURCES["eos"]), "n": 1} for d in DOCUMENTS]
    columns = {"input_ids": "ndarray:uint16", "n": "int"}
    other = scanned_mount(
        shutil.copytree(folders[0], tmp_path / "copy"),
        write_with_facts(tmp_path / "changed", columns, samples, SOURCES["eos"], revision=3),
        write_mds(tmp_path / "no hashes", columns, samples),
    )
    three, copies = selecting("ends eos bare"), []
    for path in (
        "",
        three,
        f"{three},slice=:0.5",
        f"{three}/packed/length=8,eos=999/shuffled/seed=1",
    ):
        here, there = facts_of(joined / path), facts_of(other / path)
        copy, changed, unhashed = there["content_fingerprints"]
        assert copy == here["content_fingerprints"][0]
        assert there["source_fingerprints"][0] != here["source_fingerprints"][0]
        assert changed not in (None, here["content_fingerprints"][1]) and unhashed is None
        assert there["source_revisions"] == [1, 3, 1]
        copies.append(copy)
    # Loaders keep these in their states.
    assert copies[:2] == ["53554b2682957c8ed2c2d5135c03142e", "bf8db3127d87663f4b3247873cc94197"]
    assert len(set(copies)) == 4


def example(tokens):
    mask = (np.arange(len(tokens)) >= len(tokens) // 2).astype(np.uint8)
    labels = np.where(mask, tokens, -100)
    return {"input_ids": tokens, "labels": labels, "loss_mask": mask, "extra": tokens}


@pytest.fixture(scope="module")
def tuning(scanned_mount, tmp_path_factory):
    top, samples = tmp_path_factory.mktemp("tuning"), [*map(example, DOCUMENTS)]
    ids = {"input_ids": "ndarray:uint16", "extra": "ndarray:uint16"}
    both = ids | {"labels": "ndarray:int32", "loss_mask": "ndarray:uint8"}
    as_json = [each | {"completion_mask": each["loss_mask"].tolist()} for each in samples]
    misnamed = [each | {"assistant_mask": each["loss_mask"]} for each in samples]
    return scanned_mount(
        write_mds(top / "both", both, samples),
        write_with_facts(top / "known", both, samples, BASE),
        write_mds(top / "plain", ids, samples),
        write_mds(top / "json", ids | {"completion_mask": "json"}, as_json),
        write_mds(top / "text", {"text": "str"}, [{"text": "a"}]),
        write_mds(top / "misnamed", ids | {"assistant_mask": "ndarray:uint8"}, misnamed),
    )


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        (0, "bos=998,eos=999"),
        (0, "bos=998,eos=999,fit=best,columns=input_ids+labels+loss_mask"),
        (1, "bos=998+-100+0,eos=999+999+1,fit=best,columns=input_ids+labels+loss_mask"),
    ],
)
def test_labels_and_masks_go_with_their_tokens_and_stay_whole(tuning, source, keys):
    (batch,) = batches_of(tuning / f"select/sources={source}/packed/length=12,{keys}", 1000)
    assert "extra" not in batch
    for column, bos, eos, pad in [
        ("input_ids", 998, 999, 999), ("labels", -100, 999, -100), ("loss_mask", 0, 1, 0),
    ]:  # fmt: skip
        seen = []
        for row, _, documents in packed_rows(batch, column):
            parts = [[bos, *example(DOCUMENTS[i % 12])[column], eos] for i in documents]
            assert row == [*np.concatenate(parts), *[pad] * 12][:12]
            seen += documents
        assert sorted(seen) == [*range(12 * source, 12 * source + 12)]


@pytest.mark.parametrize(
    ("sources", "keys", "reason"),
    [
        ("0", "column=input_ids", "leaves 'labels', 'loss_mask' behind"),
        ("0", "columns=input_ids+labels", "leave out the keys column and columns"),
        ("0", "column=extra", "give columns=extra+labels+loss_mask"),
        ("3", "", "--column-dtype completion_mask=uint8"),
        ("5", "", "leaves 'assistant_mask' behind"),
        ("0+2", "partial=true", "/plain', lacks the column 'labels'"),
        ("2+4", "", "/text', lacks the column 'input_ids'"),
    ],
)
def test_nothing_is_left_behind_unasked(tuning, sources, keys, reason):
    assert reason in refusal(tuning, f"select/sources={sources}/packed/length=12,{keys}")


@pytest.mark.parametrize("keys", ["partial=true", "columns=input_ids+assistant_mask"])
def test_a_mask_of_another_name_may_be_left_or_taken_on_purpose(tuning, keys):
    (batch,) = batches_of(tuning / f"select/sources=5/packed/length=12,{keys}", 1000)
    assert ("assistant_mask" in batch) == ("columns" in keys)


def test_partial_and_spelt_out_columns_keep_their_rows_and_fingerprints(tuning):
    folder = tuning / "select/sources=0+4/packed/length=5,eos=2,column=input_ids,partial=true"
    truth = reference.packing([[*enumerate(DOCUMENTS)][:10], [*enumerate(DOCUMENTS)][10:]], 5, 2)
    assert packed_rows(batches_of(folder, 1000)[0], "input_ids") == truth
    plain = tuning / "select/sources=2/packed"
    assert facts_of(plain / "length=5") == facts_of(plain / "length=5,partial=true")
    spelt = tuning / "select/sources=0/packed/length=5,columns=input_ids+labels+loss_mask,eos=2+2+1"
    assert facts_of(spelt)["packing"]["pad"] == [2, 2, 1]


def test_a_mask_of_booleans_is_packed_unless_partial_asks_for_the_tokens_alone(
    scanned_mount, tmp_path
):
    columns = {"input_ids": "ndarray:uint16", "assistant_masks": "bytes", "labels": "int"}
    sample = {"input_ids": [5, 6], "assistant_masks": b"\0\1", "labels": 3}
    mounted = scanned_mount(
        write_mds(tmp_path, columns, [sample]), column_dtype="assistant_masks=bool"
    )
    (batch,) = batches_of(mounted / "packed/length=4,eos=9", 1)
    assert batch["assistant_masks"].tolist() == [[False, True, True, False]]
    (batch,) = batches_of(mounted / "packed/length=4,eos=9,partial=true", 1)
    assert "assistant_masks" not in batch and batch["input_ids"].tolist() == [[5, 6, 9, 9]]
