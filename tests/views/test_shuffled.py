"""Plans through real mounts."""

import errno
import json
import os
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load, load_file

from tests.plans import reference
from tests.rig.corpus import COLUMNS, Corpus
from tests.rig.environment import wait_until
from tests.rig.mds import read_index, write_mds

SOURCES = [[13, 0, 21, 1, 9], [6, 17]]
SMALL = Corpus(shards=1, per_shard=67, mean_tokens=20)
WIDE = Corpus(shards=64, per_shard=96, mean_tokens=500)


def at(folder, tree, index, extension):
    return folder / f"{tree}/{index // 10_000:06d}/{index:010d}.{extension}"


def check_batch(batch, corpus):
    numbers = batch["__index__"].tolist()
    truth = list(map(corpus.tokens, numbers))
    assert np.array_equal(batch["input_ids"], np.concatenate(truth))
    assert np.diff(batch["input_ids.offsets"]).tolist() == list(map(len, truth))
    return numbers


@pytest.fixture(scope="module")
def joined(module_mount, tmp_path_factory):
    rows = ({"id": SMALL.name(i), "input_ids": SMALL.tokens(i)} for i in range(len(SMALL)))
    folders = [
        write_mds(tmp_path_factory.mktemp("part"), COLUMNS, rows, per_shard=s, compression="zstd")
        for s in SOURCES
    ]
    return module_mount(*folders)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return WIDE.write(tmp_path_factory.mktemp("wide"))


def quarter_of(folder):
    return sum(shard["raw_data"]["bytes"] for shard in read_index(folder)) // 4


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("seed=1", {}),
        ("Window=2, lanes=3, seed=1, epoch=4", {"epoch": 4, "lanes": 3, "window": 2}),
        ("seed=1,lanes=20,range=5:60", {"lanes": 20, "span": (5, 60)}),
        ("seed=1,lanes=2,repeat=0.5+2.3", {"lanes": 2, "repeat": ["0.5", "2.3"]}),
        ("seed=1,range=9:9", {"span": (9, 9)}),
    ],
)
def test_the_four_trees_and_the_order_file_agree(joined, name, keys):
    plan, truth = joined / f"shuffled/{name}", reference.order(SOURCES, 1, **keys)
    assert np.load(plan / "order.npy").tolist() == truth
    assert json.loads((plan / "dataset.json").read_text())["num_samples"] == len(truth)
    for position, number in enumerate(truth):
        tokens = SMALL.tokens(number)
        assert np.array_equal(np.load(at(plan, "samples/input_ids", position, "npy")), tokens)
        assert at(plan, "values/input_ids", position, "bin").read_bytes() == tokens.tobytes()
        assert json.loads(at(plan, "rows", position, "json").read_text())["id"] == SMALL.name(
            number
        )
    assert not at(plan, "rows", len(truth), "json").exists()

    lanes = keys.get("lanes", 1)
    drawn = [[] for _ in range(lanes)]
    for number, file in enumerate(sorted(plan.glob("batches/4/*/*"))):
        drawn[number % lanes] += check_batch(load_file(file), SMALL)
    assert drawn == [truth[lane::lanes] for lane in range(lanes)]


def test_the_order_file_can_be_read_at_any_byte(joined):
    path = joined / "shuffled/seed=2,lanes=3,repeat=100+100/order.npy"
    truth = reference.order(SOURCES, 2, lanes=3, repeat=["100", "100"])
    with path.open("rb", buffering=0) as file:
        assert os.pread(file.fileno(), 11, 50_003) == np.array(truth).tobytes()[50_003 - 128 :][:11]
    assert np.load(path).tolist() == truth


def test_a_plan_describes_itself(joined):
    facts = json.loads((joined / "shuffled/seed=3,window=3,repeat=0.5+2/dataset.json").read_text())
    whole = joined.describe()
    assert facts["plan"] == {
        "seed": 3,
        "epoch": 0,
        "lanes": 1,
        "window": 3,
        "range": [0, 67],
        "repeat": [0.5, 2],
        "version": 1,
    }
    assert (facts["num_samples"], facts["source_counts"]) == (68, [22, 46])
    assert facts["working_set"]["shards_per_lane"] == 3 + 2
    assert facts["working_set"]["bytes_per_lane"] >= 5 * 4096
    assert (facts["fingerprint"], facts["columns"]) == (whole["fingerprint"], whole["columns"])


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("shuffled/seed=1,lane=2", "no key 'lane'"),
        ("shuffled/seed=1,repeat=2", "one factor for each source"),
        ("shuffled/seed=1/batches/70000", "from 1 to 65536"),
        ("batches/007", "no leading zero"),
    ],
)
def test_a_bad_name_is_not_there_and_the_log_says_why(joined, path, reason):
    with pytest.raises(OSError) as caught:
        os.stat(joined / path)
    assert caught.value.errno == errno.ENOENT
    assert any(path in line and reason in line for line in joined.log.splitlines())


def test_a_walk_ends(joined):
    assert at(joined / "shuffled/seed=8", "batches/2", 0, "safetensors").is_file()
    found = subprocess.run(["find", joined], capture_output=True, text=True, timeout=60, check=True)
    assert [line for line in found.stdout.splitlines() if "/shuffled/" in line] == []
    assert os.listdir(joined / "batches") == []
    subprocess.run(["du", "-s", joined / "shuffled/seed=8"], timeout=60, check=True)


def test_thousands_of_plans_neither_grow_memory_nor_change_an_open_file(joined):
    def look_up(seeds):
        for seed in seeds:
            at(joined / f"shuffled/seed={seed}", "samples/id", 0, "txt").stat()
        pages = int(Path(f"/proc/{joined.daemon_pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE")

    path = at(joined / "shuffled/seed=99999", "batches/30", 1, "safetensors")
    truth = path.read_bytes()
    with path.open("rb", buffering=0) as file:
        settled = look_up(range(1300))
        assert look_up(range(1300, 2500)) - settled < 4 << 20
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert file.read() == truth
    assert path.read_bytes() == truth


@pytest.mark.parametrize(
    ("plan", "workers"), [("window=6", 1), ("window=6", 3), ("lanes=3,window=2", 3)]
)
def test_a_quarter_size_cache_fetches_each_shard_once(mount, faulty, wide, plan, workers):
    store = faulty(wide)
    folder = mount(store, cache_size=quarter_of(wide)) / f"shuffled/seed=5,{plan}"

    def read(number):
        data = at(folder, "batches/16", number, "safetensors").read_bytes()
        return check_batch(load(data), WIDE)

    with ThreadPoolExecutor(workers) as pool:
        seen = [number for batch in pool.map(read, range(len(WIDE) // 16)) for number in batch]
    assert sorted(seen) == list(range(len(WIDE)))
    assert 64 <= len(store.gets()) <= 64 * 1.05


def test_sample_files_bring_in_the_next_window_before_it_is_read(mount, faulty, wide):
    store = faulty(wide)
    folder = mount(store, cache_size=quarter_of(wide)) / "shuffled/seed=5,window=4"
    shards = np.load(folder / "order.npy") // 96
    assert store.gets() == []
    for window in range(6):
        for position in range(window * 384, window * 384 + 300, 3):
            at(folder, "values/input_ids", position, "bin").read_bytes()
        wanted = Counter(f"shard.{k:05d}.mds.zstd" for k in set(shards[: (window + 2) * 384]))
        wait_until(lambda w=wanted: Counter(r.name for r in store.gets()) == w, "the next window")


def test_a_plan_that_cannot_fit_names_a_window_that_does(mount, faulty, wide):
    mounted = mount(faulty(wide), cache_size=quarter_of(wide))
    path = at(mounted / "shuffled/seed=5,window=32", "batches/8", 0, "safetensors")
    check_batch(load(path.read_bytes()), WIDE)
    assert "window=6 would fit" in mounted.log
    assert any("window=6 would fit" in advice for advice in mounted.status()["advice"])


def test_a_large_batch_that_waits_holds_up_no_other_reader(mount, faulty, wide):
    store = faulty(wide)
    mounted = mount(store)
    large = at(mounted / "shuffled/seed=5", "batches/6144", 0, "safetensors")
    with ThreadPoolExecutor(1) as pool:
        with store.hold("shard.00063.*"):
            waiting = pool.submit(large.read_bytes)
            wait_until(lambda: store.gets("shard.00063.*"), "the large batch's last shard")
            check_batch(load(at(mounted, "batches/8", 0, "safetensors").read_bytes()), WIDE)
            assert not waiting.done()
        assert len(waiting.result()) > 8 << 20
    assert sorted(check_batch(load(waiting.result()), WIDE)) == list(range(6144))


def test_the_next_epochs_first_window_is_fetched_before_it_is_read(mount, faulty, wide):
    store = faulty(wide)
    mounted = mount(store, cache_size=quarter_of(wide))
    first, second = (mounted / f"shuffled/seed=5,window=4,epoch={epoch}" for epoch in (0, 1))
    window = set((np.load(second / "order.npy")[:384] // 96).tolist())
    for number in range(len(WIDE) // 16 - 72, len(WIDE) // 16):
        at(first, "batches/16", number, "safetensors").read_bytes()
    names = {f"shard.{k:05d}.mds.zstd" for k in window}
    wait_until(lambda: names <= {r.name for r in store.gets()}, "the next epoch's window")
    wait_until(lambda: mounted.status()["downloads"] == len(store.gets()), "its downloads")
    with store.hold():
        for number in range(24):
            check_batch(load(at(second, "batches/16", number, "safetensors").read_bytes()), WIDE)
