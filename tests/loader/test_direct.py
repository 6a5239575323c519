"""Direct reads give the batches that files give, whatever happens to the daemon or the cache."""

import random
import shutil

import numpy as np
import pytest

from mdsfs.views.batches import access
from mdsfs.views.derived import lists
from tests.rig import patches
from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until
from tests.rig.mds import read_index, write_mds
from tests.rig.patching import constant

CORPUS = Corpus(shards=12, per_shard=120, mean_tokens=2000)
PLAN = "shuffled/seed=3,lanes=2,window=2"
BATCHES = len(CORPUS) // 8


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return CORPUS.write(tmp_path_factory.mktemp("data"))


def read(path, size=8, command="", at=(), env=None, setup="", **options):
    """Gives each sample's tokens, `loader.direct`, and how many batches were read as files.

    It runs a command at some of the steps.
    """
    import multiprocessing
    import os
    import subprocess

    from mdsfs_loader import Loader
    from mdsfs_loader.files import BatchFiles

    def counted(*arguments):
        with files.get_lock():
            files.value += 1
        return read_batch(*arguments)

    files, read_batch = multiprocessing.Value("q"), BatchFiles.read_batch
    BatchFiles.read_batch = counted
    os.environ.update(env or {})
    exec(setup)
    loader, found = Loader(path, size, **options), []
    for step, batch in enumerate(loader):
        tokens = [each.numpy().tobytes() for each in batch["input_ids"]]
        found += zip(batch["__index__"].tolist(), tokens, strict=True)
        if step in at:
            subprocess.run(command, shell=True, check=True)
    return sorted(found), loader.direct, files.value


def assert_whole(found, corpus=CORPUS):
    assert found == [(i, corpus.tokens(i).tobytes()) for i in range(len(corpus))]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_cold_epoch_reads_no_batch_file_and_is_counted(data, mount, with_torch, workers):
    mounted = mount(data)
    found, direct, files = with_torch(read, mounted / PLAN, num_workers=workers)
    assert_whole(found)
    assert (direct, files) == (True, 0)
    # A worker is killed as soon as the loop has its last batch, so its last report may be lost.
    wanted = 4 * CORPUS.lengths.sum() * (workers == 0)
    wait_until(lambda: mounted.status()["served_bytes"] > wanted, "the bytes to be counted")


@pytest.mark.parametrize("spelling", ["false", "0", " False\r"])
def test_the_variable_forces_files(data, mount, with_torch, spelling):
    mounted = mount(data)
    found, direct, files = with_torch(read, mounted / PLAN, env={"MDSFS_LOADER_DIRECT": spelling})
    assert_whole(found)
    assert (direct, files) == (False, BATCHES)
    with pytest.raises(AssertionError, match="MDSFS_LOADER_DIRECT must be true or false"):
        with_torch(read, mounted / PLAN, env={"MDSFS_LOADER_DIRECT": "never"})


@pytest.mark.parametrize(
    "patch",
    [
        constant(access, "PROTOCOL", access.PROTOCOL + 1),
        patches.serve_no_socket,
        patches.lend_no_files,
        patches.put_pieces_past_the_end,
    ],
    ids=["another protocol", "no socket", "nothing is lent", "a faulty table"],
)
def test_it_reads_files_where_it_cannot_read_directly(data, mount, with_torch, patch):
    found, direct, files = with_torch(read, mount(data, patch=patch) / PLAN)
    assert_whole(found)
    assert (direct, files) == (False, BATCHES)


def test_it_reads_files_where_the_kernel_refuses_to_copy(data, mount, with_torch):
    setup = "from mdsfs_loader import memory; memory._writev = lambda *_: -1"
    found, direct, files = with_torch(read, mount(data) / PLAN, setup=setup)
    assert_whole(found)
    assert (direct, files) == (False, BATCHES)


def test_no_file_is_needed_for_many_shards_or_with_no_room_for_tables(tmp_path, mount, with_torch):
    corpus = Corpus(shards=300, per_shard=6, mean_tokens=20)
    path = mount(corpus.write(tmp_path / "data", compression=None)) / "shuffled/seed=1,window=300"
    no_room = "from mdsfs_loader import connection; connection._MAX_HELD_BYTES = 2000"
    few_files = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (450, 450))"
    for size, setup in (900, ""), (7, no_room), (7, few_files):
        found, _, files = with_torch(read, path, size, setup=setup)
        assert_whole(found, corpus)
        assert not files


def test_shards_that_were_left_behind_are_unmapped_and_closed(data, mount, with_torch):
    def run(path):
        import os
        from pathlib import Path

        from mdsfs_loader import Loader, direct

        def mapped():
            return Path("/proc/self/maps").read_text().count(".shard")

        direct._ROWS_ASKED, before = 80, len(os.listdir("/proc/self/fd"))
        counts = [(mapped(), batch) for batch in Loader(path, 8)]
        return max(n for n, _ in counts), mapped(), len(os.listdir("/proc/self/fd")) - before

    most, *left = with_torch(run, mount(data) / "shuffled/seed=3,window=2")
    assert 2 <= most <= 4
    assert left == [0, 0]


def test_a_failed_download_is_reported_at_its_batch(data, tmp_path, mount, with_torch):
    def run(path):
        from mdsfs_loader import Loader

        batches = iter(Loader(path, 8))
        given = [next(batches) for _ in range(15)]
        try:
            next(batches)
        except OSError as error:
            return given[-1]["__index__"][-1].item(), str(error)

    shutil.copytree(data, tmp_path / "data")
    (tmp_path / "data/shard.00001.mds.zstd").unlink()
    last, message = with_torch(run, mount(tmp_path / "data") / "")
    assert last == CORPUS.per_shard - 1
    assert "0000000015.safetensors" in message and "shard.00001" in message


def test_it_does_not_trust_a_socket_that_lacks_the_secret(data, mount, with_torch):
    patch = patches.answer_with_a_wrong_secret
    found, direct, files = with_torch(read, mount(data, patch=patch) / PLAN)
    assert_whole(found)
    assert (direct, files) == (False, BATCHES)


@pytest.mark.parametrize(
    "command",
    [
        "kill -9 $(jq .daemon_pid {mount}/status.json)",
        "{mdsfs} restart {mount}",
        "rm -r {cache}",
        "truncate -s 0 {cache}/v1/shards/*.shard",
        "for f in {cache}/v1/shards/*.shard; do "
        "dd if=/dev/zero of=$f bs=4k seek=1 count=100 conv=notrunc status=none; done",
    ],
    ids=["kill", "restart", "deleted", "emptied", "altered"],
)
def test_batches_stay_right_through_trouble(data, mount, mdsfs, with_torch, command):
    from tests.rig.command import MDSFS

    mounted = mount(data)
    mdsfs("warm", data, cache_dir=mounted.cache_dir)
    command = command.format(mount=mounted, cache=mounted.cache_dir, mdsfs=MDSFS)
    found, direct, files = with_torch(read, mounted / PLAN, command=command, at=[40])
    assert_whole(found)
    assert direct and files < 20


@pytest.mark.parametrize("trouble", ["a report times out", "an answer loses its descriptors"])
def test_a_failed_report_costs_no_batch_and_no_wait(data, mount, mdsfs, with_torch, trouble):
    def run(path, trouble):
        import socket

        from mdsfs_loader import Loader, connection, direct

        direct._ROWS_ASKED, connection._REPORT_SECONDS = 400, -1
        report, receive, waits = connection.Connection._report, connection.Connection._receive, []

        def time_out(*_):
            raise TimeoutError

        def fail_once(self):
            connection.Connection._report = report
            if trouble == "a report times out":
                socket.socket.send = time_out
            else:
                self._readable.poll()
                connection._MAX_DESCRIPTORS = 0
            try:
                report(self)
            finally:
                socket.socket.send, connection._MAX_DESCRIPTORS = socket.SocketType.send, 253

        def note_waits(self):
            try:
                receive(self)
            except TimeoutError as error:
                waits.append(error)
                raise

        connection.Connection._report, connection.Connection._receive = fail_once, note_waits
        return [n for batch in Loader(path, 8) for n in batch["__index__"].tolist()], waits

    mounted = mount(data)
    mdsfs("warm", data, cache_dir=mounted.cache_dir)
    assert with_torch(run, mounted / "", trouble) == (list(range(len(CORPUS))), [])


def test_a_list_that_is_read_directly_counts_as_used(data, mount, with_torch, tmp_path):
    def run(mounted, lists):
        from mdsfs_loader import Loader, direct

        direct._SHOW_USE_SECONDS = 0
        batches = iter(Loader(mounted / "select/list=read", 8))
        next(batches)
        (mounted / "select/list=idle/order.npy").read_bytes()
        next(batches)
        for name in "read", "idle":
            (lists / f"{name}.txt").unlink()
        (mounted / "select/list=new").stat()
        return [(mounted / f"select/list={name},seed=1").exists() for name in ("read", "idle")]

    for name in "read", "idle", "new":
        (tmp_path / f"{name}.txt").write_text("\n".join(map(str, range(100))))
    patch = constant(lists, "MAX_LISTS", 2)
    mounted = mount(data, lists_dir=tmp_path, patch=patch)
    mounted.value("id", 0).read_bytes()
    assert with_torch(run, mounted / "", tmp_path) == [True, False]


def test_a_cache_of_two_windows_fetches_each_shard_once(data, faulty, mount, with_torch):
    store, largest = faulty(data), max(entry["raw_data"]["bytes"] for entry in read_index(data))
    mounted = mount(store, cache_size=4 * largest + 100_000)
    found, _, files = with_torch(read, mounted / "shuffled/seed=3,window=2")
    assert_whole(found)
    assert not files
    assert len(store.gets()) == CORPUS.shards


def test_a_cache_of_one_shard_still_gives_every_byte(data, mount, with_torch):
    largest = max(entry["raw_data"]["bytes"] for entry in read_index(data))
    found, *_ = with_torch(read, mount(data, cache_size=largest + 50_000) / PLAN, 64)
    assert_whole(found)


def test_a_slow_direct_reader_has_its_next_window_prefetched(data, faulty, mount, with_torch):
    def pause_in_the_second_window(path):
        import json
        import time
        from pathlib import Path

        from mdsfs_loader import Loader

        def wait_for_downloads(count):
            deadline = time.monotonic() + 60
            while json.loads(Path(path, "../../status.json").read_bytes())["downloads"] < count:
                assert time.monotonic() < deadline, f"there were no {count} downloads"
                time.sleep(0.02)

        batches = iter(Loader(path, 8))
        next(batches)
        wait_for_downloads(4)
        for _ in range(33):  # A window has 30 batches.
            next(batches)
        time.sleep(0.1)  # The loader reports at most every 0.05 s.
        next(batches)
        wait_for_downloads(6)

    with_torch(pause_in_the_second_window, mount(faulty(data)) / "shuffled/seed=3,window=2")


@pytest.mark.parametrize("seed", range(3))
def test_values_of_any_size_equal_those_of_files(tmp_path, mount, load, seed):
    """`load` compares the two ways. The sizes span each limit of the reader."""
    dice = random.Random(seed)
    scale = [3, 5000, 100_000][seed]
    count = [3000, 600, 60][seed]
    samples = [
        {
            "blob": dice.randbytes(dice.choice([0, 1, dice.randrange(scale)])),
            "text": "é" * dice.randrange(scale),
            "tokens": np.arange(dice.randrange(scale // 4 + 2), dtype=np.uint16),
            "n": i,
        }
        for i in range(count)
    ]
    columns = {"blob": "bytes", "text": "str", "tokens": "ndarray:uint16", "n": "int"}
    mounted = mount(write_mds(tmp_path / "data", columns, samples, per_shard=count // 3))
    for path in "", "select/columns=text", "shuffled/seed=1,lanes=3,repeat=2.5":
        batches, _ = load(mounted / path, dice.choice([1, 7, 1500]))
        for batch in batches:
            assert batch["text"] == [samples[i]["text"] for i in batch["__index__"]]


def test_memory_is_used_again_only_once_the_loop_has_let_go_of_it(tmp_path, mount, with_torch):
    def run(path):
        import numpy as np
        from mdsfs_loader import Loader

        ways = [lambda t: t, lambda t: t[0, 5:], lambda t: t.numpy()[0], lambda t: t.numpy().data]
        loader, kept, addresses = Loader(path, 1), {}, []
        for number, batch in enumerate(loader):
            addresses.append(batch["pixels"].data_ptr())
            if number >= 48 and number % 4 == 0:
                kept[number] = ways[number // 8 % 4](batch["pixels"])
        assert loader.direct
        found = {n: list(set(np.asarray(value).tobytes())) for n, value in kept.items()}
        return found, addresses[:48:8]

    samples = ({"pixels": np.full(40_000, n, np.uint8)} for n in range(160))
    data = write_mds(tmp_path / "data", {"pixels": "ndarray:uint8:40000"}, samples, per_shard=160)
    found, addresses = with_torch(run, mount(data) / "")
    assert found == {n: [n] for n in range(48, 160, 4)}
    assert len(set(addresses)) <= 3 and all(address % (2 << 20) == 0 for address in addresses)
