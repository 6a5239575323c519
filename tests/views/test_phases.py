"""Plans with `until`, and their phases, through real mounts."""

import errno
import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load

from mdsfs.cache.space import footprint
from tests.formats.specimens import chunk, litdata_index
from tests.plans import reference, reference_phases
from tests.relay.probes import read_afresh, served_by_the_relay
from tests.rig import patches
from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until
from tests.rig.mds import read_index, write_mds
from tests.views.derived import at, batches_of, facts_of, packed_rows, refusal

SOURCES = [[13, 0, 21, 1, 9], [6, 17], [0], [4]]
COLUMNS = {"ids": "ndarray:uint16", "n": "int"}
FIRST, SECOND = "seed=7,lanes=3,share=8+2,until=50", "share=1+1+0+2,until=131"
PHASES = [([8, 2], 50), ([1, 1, 0, 2], 131), ([1, 1, 0, 2], 140)]


def tokens_of(i):
    return [100 * i + n for n in range(1 + i * 7 % 11)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    rows = ({"ids": tokens_of(i), "n": i} for i in range(71))
    return [
        write_mds(tmp_path_factory.mktemp("part"), COLUMNS, rows, per_shard=s, compression="zstd")
        for s in SOURCES
    ]


@pytest.fixture(scope="module")
def joined(module_mount, mdsfs, folders, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    mdsfs("scan", *folders, cache_dir=cache)
    return module_mount(*folders, cache_dir=cache)


def test_each_phases_folder_is_the_whole_run_so_far(joined):
    truth, folder = reference_phases.order(SOURCES, 7, PHASES, lanes=3), joined / "shuffled"
    for name, (_, until) in zip([FIRST, f"then/{SECOND}", "then/until=140"], PHASES, strict=True):
        folder /= name
        assert np.load(folder / "order.npy").tolist() == truth[:until]
        drawn = [[], [], []]
        for number, batch in enumerate(batches_of(folder, 4)):
            drawn[number % 3] += batch["n"].tolist()
        assert drawn == [truth[lane:until:3] for lane in range(3)]
        last = np.load(at(folder, "samples/ids", until - 1, "npy"))
        assert last.tolist() == tokens_of(truth[until - 1])
        assert not at(folder, "rows", until, "json").exists()
        assert "then" in os.listdir(folder) and os.listdir(folder / "then") == []

    facts, whole = facts_of(folder), joined.describe()
    phases = [{"share": share, "until": until} for share, until in PHASES]
    keys = {"seed": 7, "lanes": 3, "window": 4, "group": 1, "version": 3, "phases": phases}
    assert (facts["plan"], facts["num_samples"]) == (keys, 140)
    assert facts["source_counts"] == np.histogram(truth, [0, 44, 67, 67, 71])[0].tolist()
    assert facts["working_set"]["shards_per_lane"] == 4 + 2 + 1
    assert facts["source_fingerprints"] == whole["source_fingerprints"]
    assert not (joined / "shuffled/seed=7/then").exists()


def test_phases_mix_the_packed_rows_of_a_selection(joined):
    shards = [[(i, tokens_of(i)) for i in range(*ends)] for ends in [(44, 50), (50, 67), (67, 71)]]
    rows, counts = (
        reference.packing(shards, 8, 0),
        [len(reference.packing([s], 8, 0)) for s in shards],
    )
    phases = [([1], 10), ([1, 3], 60)]
    order = reference_phases.order([[0] * 5 + counts[:2], [0, counts[2]]], 1, phases, 2, group=4)
    packed = joined / "select/sources=1+3/packed/length=8,eos=0"
    folder = packed / "shuffled/seed=1,lanes=2,group=4,share=1,until=10/then/share=1+3,until=60"
    for number, batch in enumerate(batches_of(folder, 4)):
        positions = order[number % 2 :: 2][number // 2 * 4 :][:4]
        assert packed_rows(batch, "ids") == [rows[position] for position in positions]
        assert len({document >= 67 for document in batch["documents"].tolist()}) == 1
    assert number == 15


def test_a_source_that_is_added_for_a_later_phase_leaves_the_past_alone(joined, mount, folders):
    before = mount(*folders[:2]) / f"shuffled/{FIRST}"
    after = joined / f"shuffled/{FIRST}/then/{SECOND}"
    assert np.array_equal(np.load(before / "order.npy"), np.load(after / "order.npy")[:50])
    assert facts_of(after)["plan"]["phases"][:1] == facts_of(before)["plan"]["phases"]


def test_released_source_fingerprints_never_change(mount, mdsfs, folders, tmp_path):
    """Checkpoints hold them. A source's version has its path and its time, so it is replaced."""
    patch = patches.give_all_sources_one_version
    (tmp_path / "some.txt").write_text("3\n50\n")
    mounted = mount(*folders[:2], lists_dir=tmp_path, patch=patch)
    mdsfs("scan", *folders[:2], cache_dir=mounted.cache_dir)
    selected = "select/slice=0:0.9,except=some,columns=ids"
    paths = ["", selected, f"{selected}/packed/length=8,eos=0", "packed/length=8,fit=best"]
    assert [facts_of(mounted / path)["source_fingerprints"][1] for path in paths] == [
        "f695189a57eb6b8ca00d23bc60e46fe9",
        "9063bed611eed9e7fa2be4b8eca1b145",
        "fc6c7847eb9a9dac0077a8fe27a47856",
        "231b236e80bea31872ce1bb1cb9f1689",
    ]
    # A new SOURCE may bring a list that leaves out only samples of its own.
    (tmp_path / "later.txt").write_text("50\n")
    before, after = (
        facts_of(mounted / f"select/slice=0:0.9{more}")["source_fingerprints"]
        for more in ("", ",except=later")
    )
    assert before[0] == after[0] and before[1] != after[1]


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("shuffled/seed=1,until=9", "until needs share"),
        (f"shuffled/{FIRST}/then/until=50", "must be greater than 50"),
        (f"shuffled/{FIRST}/then/until=60,share=0+0+1", "figure 3 of share is for a source that"),
        ("shuffled/seed=1,share=1+1+0+1/then", "only a plan with the key until has phases"),
    ],
)
def test_a_bad_phase_is_not_there_and_the_log_says_why(joined, path, reason):
    assert reason in refusal(joined, path)


def test_the_status_has_room_for_the_cause_after_a_long_name(joined):
    assert not (
        joined / f"shuffled/seed=1,until=9,share={'+'.join(['0.0123456789'] * 70)}"
    ).exists()
    assert "share has 70 figures" in joined.status()["last_errors"][-1]["message"]


def test_the_relay_alone_serves_phases_of_litdata(mount, tmp_path):
    numbers = iter(range(67))
    for name, sizes in zip("ab", SOURCES, strict=False):
        (tmp_path / name).mkdir()
        index = litdata_index(0, ["no_header_numpy:5"], item_loader="TokensLoader")
        for k, size in enumerate(filter(None, sizes)):
            documents = [np.array(tokens_of(next(numbers)), "<u2") for _ in range(size)]
            stored = chunk(*(document.tobytes() for document in documents))
            (tmp_path / name / f"chunk-0-{k}.bin").write_bytes(stored)
            entry = {
                "chunk_size": size,
                "chunk_bytes": len(stored),
                "dim": sum(map(len, documents)),
            }
            index["chunks"].append(entry | {"filename": f"chunk-0-{k}.bin"})
        (tmp_path / name / "index.json").write_text(json.dumps(index))
    mounted = mount(tmp_path / "a", tmp_path / "b", patch=patches.count_requests)
    folder = mounted / "shuffled/seed=3,share=1,until=41/then/share=1+2,until=160"
    truth = reference_phases.order([[13, 21, 1, 9], [6, 17]], 3, [([1], 41), ([1, 2], 160)])
    paths = [at(folder, "batches/4", number, "safetensors") for number in range(40)]
    batches = served_by_the_relay(mounted, lambda: [load(read_afresh(path)) for path in paths])
    tokens = [token for batch in batches for token in batch["tokens"].tolist()]
    assert tokens == [token for i in truth for token in tokens_of(i)]


def test_32_phases_with_long_names_outlive_the_daemon(mount, folders):
    mounted = mount(*folders)
    phases = [([1, n % 3, 0, n], 5 * n) for n in range(1, 33)]
    names = [f"share={'+'.join(map(str, share))},until={until}" for share, until in phases]
    folder = mounted / f"shuffled/{'seed=2,' + names[0]:,<1000}/then/{'/then/'.join(names[1:])}"
    truth = reference_phases.order(SOURCES, 2, phases)
    with at(folder, "batches/200", 0, "safetensors").open("rb", buffering=0) as file:
        mounted.kill_daemon()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert load(file.read())["n"].tolist() == truth
    assert np.load(folder / "order.npy").tolist() == truth
    assert mounted.status()["restarts"] == 1
    with pytest.raises(OSError) as caught:
        os.stat(folder / "then/until=999")
    assert caught.value.errno == errno.ENOENT and "at most 32 phases" in mounted.log


def test_two_windows_fetch_each_shard_once_a_pass_and_none_waits_at_a_phase(
    mount, faulty, tmp_path
):
    """Each source has 8 shards of 64 samples. The run makes two passes over both."""
    corpus = Corpus(shards=8, per_shard=64, mean_tokens=500)
    folders, store = (
        [corpus.write(tmp_path / "data" / name) for name in "01"],
        faulty(tmp_path / "data"),
    )
    largest = max(footprint(shard["raw_data"]["bytes"]) for shard in read_index(folders[0]))
    mounted = mount(
        store / "0", store / "1", cache_size=2 * 2 * 2 * largest, patch=patches.note_positions
    )
    folder = mounted / "shuffled/seed=5,window=2,share=3+1,until=512/then/share=5+7,until=2048"
    order = np.load(folder / "order.npy")

    def read(numbers):
        for number in numbers:
            batch = load(at(folder, "batches/8", number, "safetensors").read_bytes())
            assert batch["__index__"].tolist() == order[8 * number :][:8].tolist()
            truth = [corpus.tokens(i % 512) for i in batch["__index__"].tolist()]
            assert np.array_equal(batch["input_ids"], np.concatenate(truth))
            # These windows are so small that a reader could pass two between the relay's reports.
            # If a file is filled between its open and its read, the next three may go unreported.
            if number % 4 == 3:
                heard = [mounted.path.parent / f"heard-{8 * (number - back)}" for back in range(4)]
                wait_until(lambda heard=heard: any(map(os.path.exists, heard)), "the report")

    def fetched():
        return Counter(get.name for get in store.gets())

    # The phase changes where both sources begin a window, which must have come in by then.
    read(range(64))
    wanted = {f"{k // 8}/shard.{k % 8:05d}.mds.zstd" for k in (order[512:640] // 64).tolist()}
    assert len(wanted) == 4 and not set(order[512:640] // 64) & set(order[:512] // 64)
    wait_until(lambda: wanted <= set(fetched()), "the first windows of the second phase")
    wait_until(lambda: mounted.status()["downloads"] == fetched().total(), "their downloads")
    with ThreadPoolExecutor(1) as pool, store.hold():
        pool.submit(read, range(64, 80)).result(timeout=60)
    read(range(80, 256))
    assert len(fetched()) == 16 and max(fetched().values()) == 2
