"""The loader on a real mount: ranks, workers, resumes, refusals and errors."""

import json
import os
import random
from pathlib import Path

import numpy as np
import pytest

from tests.rig.environment import wait_until
from tests.rig.mds import write_mds

SAMPLES = 101
STORED = Path(__file__).with_name("stored")


def numbered(folder, first=0, count=SAMPLES):
    samples = ({"n": first + i, "text": "x" * (i % 5)} for i in range(count))
    return write_mds(folder, {"n": "int", "text": "str"}, samples, per_shard=10)


@pytest.fixture(scope="module")
def data(tmp_path_factory, module_mount):
    return module_mount(numbered(tmp_path_factory.mktemp("data")))


def indexes(batches):
    return [i for batch in batches for i in batch["__index__"].tolist()]


def run_in_stages(path, stages):
    """Returns the samples given, and for each stage the warnings of each rank."""
    import json
    import warnings
    from itertools import islice

    from mdsfs_loader import Loader

    state, seen, warned = None, [], []
    for world, size, workers, drop_last, stop in stages:
        states, steps = [], set()
        for rank in range(world):
            options = {"num_workers": workers, "drop_last": drop_last}
            loader = Loader(path, size, rank=rank, world_size=world, **options)
            if state:
                loader.load_state_dict(json.loads(state))
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                iter(loader)
                batches = list(islice(loader, stop))
            warned.append((world, len(caught)))
            for batch in batches:
                if batch["__index__"].max() >= 0:
                    assert batch["n"].tolist() == batch["__index__"].tolist()
                    assert batch["text"] == ["x" * (n % 5) for n in batch["n"].tolist()]
                    seen += batch["n"].tolist()
            states.append(json.dumps(loader.state_dict()))
            steps.add(len(batches))
        (state,), (_,) = set(states), steps
    return seen, warned


@pytest.mark.parametrize("seed", range(8))
def test_each_sample_comes_once_with_one_state_and_equal_steps(data, with_torch, seed):
    draw = random.Random(seed)
    lanes = [1, 4, 6, 120][seed % 4]
    stages = [
        (
            draw.randint(1, 4),
            draw.randint(1, 7),
            draw.choice([0, 0, 1, 3]),
            draw.random() < 0.3,
            stop,
        )
        for stop in (draw.randint(0, 4), draw.randint(1, 4), draw.choice([2, None]))
    ]
    stages.append((draw.randint(1, 4), draw.randint(1, 7), seed % 3, False, None))
    path = data / f"shuffled/seed={seed},lanes={lanes}"
    seen, warned = with_torch(run_in_stages, str(path), stages)
    assert sorted(seen) == list(range(SAMPLES))
    assert all(count == (lanes % world > 0) for world, count in warned)


def test_workers_give_the_same_batches_and_state(data, load):
    path = data / "shuffled/seed=1,lanes=4"
    order = np.load(path / "order.npy")
    alone = load(path, 3, stop=9, rank=1, world_size=2)
    np.testing.assert_equal(load(path, 3, stop=9, rank=1, world_size=2, num_workers=3), alone)
    assert indexes(alone[0][:3]) == [*order[1:12:4], *order[3:12:4], *order[13:24:4]]


def test_only_the_iteration_after_a_load_resumes(data, with_torch):
    def iterate(path):
        from mdsfs_loader import Loader

        loader = Loader(path, 40)
        start, whole = loader.state_dict(), [len(batch["n"]) for batch in loader]
        end = loader.state_dict()
        next(iter(loader))
        middle, results = loader.state_dict(), [whole]
        for state in start, middle, end:
            loader.load_state_dict(state)
            assert (loader.state_dict(), len(loader)) == (state, 3)
            results.append([len(batch["n"]) for batch in loader])
            assert loader.state_dict() == end
            assert [len(batch["n"]) for batch in loader] == whole
        return results, [state["position"] for state in (start, middle, end)]

    results, positions = with_torch(iterate, str(data))
    assert results == [[40, 40, 21], [40, 40, 21], [40, 21], []]
    assert positions == [0, 40, SAMPLES]


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ("shuffled/seed=2,lanes=4", "has seed=1, and this has seed=2"),
        ("shuffled/seed=1,lanes=2", "has lanes=4, and this has lanes=2"),
        ("shuffled/seed=1,lanes=4,epoch=1", "has epoch=0"),
        ("shuffled/seed=1,lanes=4,range=0:90", "has range="),
        ("select/slice=0:0.9/shuffled/seed=1,lanes=4", "another order|other data"),
        ("", "only one of the two folders is shuffled"),
    ],
)
def test_state_from_another_order_is_refused(data, load, other, reason):
    _, state = load(data / "shuffled/seed=1,lanes=4", 3, stop=2)
    with pytest.raises(AssertionError, match=f"ValueError: the state does not fit .*({reason})"):
        load(data / other, 3, state)


def test_state_from_other_data_is_refused_unless_the_user_vouches_for_it(
    data, load, mount, tmp_path
):
    _, state = load(data, 3, stop=2)
    copy = mount(numbered(tmp_path / "data"))
    with pytest.raises(AssertionError, match="it is from other data"):
        load(copy, 3, state)
    assert indexes(load(copy, 3, state | {"order": None})[0]) == list(range(6, SAMPLES))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"version": 2}, "it is of version 2"),
        ({"given": 7}, "not what Loader.state_dict returns"),
        ({"position": 5}, "counts do not fit"),
        ({"given": [[1, 200]], "position": 200}, "this folder ends at 101"),
    ],
)
def test_a_state_that_was_altered_is_refused(data, load, change, reason):
    with pytest.raises(AssertionError, match=reason):
        load(data, 3, load(data, 3, stop=2)[1] | change)


def test_phases_with_the_same_shares_are_one_phase(data, load):
    whole = data / "shuffled/seed=1,lanes=4,share=2,until=90"
    split = data / "shuffled/seed=1,lanes=4,until=7/then/share=0.3,until=90"
    _, state = load(split, 3, stop=5)
    np.testing.assert_equal(load(whole, 3, state), load(split, 3, state))


def test_stored_states_are_read_and_written_as_they_were(with_torch):
    def read_and_write(cases):
        from mdsfs_loader.state import make_state, read_state

        for case in cases:
            assert read_state(case["state"], case["dataset.json"]) == case["given"]
            assert make_state(case["dataset.json"], case["given"]) == case["state"]
        return len(cases)

    assert with_torch(read_and_write, json.loads((STORED / "state-1.json").read_text())) == 3


@pytest.mark.parametrize(
    ("size", "options", "reason"),
    [
        (0, {}, "ValueError: batch_size must be at least 1"),
        (2.5, {}, "TypeError"),
        (70_000, {}, "The mount's last error.*a batch size is a number from 1 to 65536"),
        (1, {"rank": 2, "world_size": 2}, "ValueError: rank must be below world_size"),
    ],
)
def test_bad_arguments_are_named(data, load, size, options, reason):
    with pytest.raises(AssertionError, match=reason):
        load(data, size, **options)


def test_a_bad_path_quotes_the_mounts_reason(data, load):
    with pytest.raises(AssertionError, match=r"FileNotFoundError: .*a plan has no key 'sead'"):
        load(data / "shuffled/sead=1", 3)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failed_batch_is_named_and_not_counted(tmp_path, mount, with_torch, workers):
    def until_it_fails(path, workers):
        from mdsfs_loader import Loader

        loader = Loader(path, 5, num_workers=workers)
        try:
            list(loader)
        except OSError as error:
            return str(error), loader.state_dict()["position"]

    source = numbered(tmp_path / "data")
    (source / "shard.00002.mds").unlink()
    message, position = with_torch(until_it_fails, str(mount(source)), workers)
    assert "batches/5/000000/0000000004.safetensors" in message and "shard.00002.mds" in message
    assert position == 20


def test_a_workers_error_or_death_reaches_the_loop(data, with_torch):
    def failures(path):
        import multiprocessing
        import os

        from mdsfs_loader import Loader

        class Local(Exception):
            pass

        def raise_(error):
            raise error

        found = []
        for fail in (
            lambda: {}["k"],
            lambda: raise_(Local("it cannot be pickled")),
            lambda: next(iter(())),
            lambda: os.kill(os.getpid(), 9),
        ):
            loader = Loader(path, 5, num_workers=2)
            loader.transform = lambda batch, fail=fail: fail() if batch["n"][0] == 15 else batch
            try:
                list(loader)
            except Exception as error:
                found.append(f"{error!r} from {error.__cause__}")
            assert loader.state_dict()["position"] == 15
            assert multiprocessing.active_children() == []
        return found

    key, local, stop, killed = with_torch(failures, str(data))
    assert key.startswith("KeyError('k')") and "making batch 3" in key and "<lambda>" in key
    assert "it cannot be pickled" in local and "StopIteration" in stop
    assert "status -9 before it made batch 3" in killed


def test_a_worker_sends_any_tensor_as_it_is(data, with_torch):
    def compare(path):
        import os

        import torch
        from mdsfs_loader import Loader

        table = torch.arange(20_000_000, dtype=torch.int32)

        def transform(batch):
            grid = batch["n"].view(-1, 1) * torch.arange(3)
            return [
                *(grid.T, grid[1:, ::2], grid.bfloat16(), grid > 2, grid[:0], grid.sum()),
                *(grid.to(torch.complex64).conj(), grid.to_sparse(), table[7:9], "text", None),
            ]

        descriptors = len(os.listdir("/proc/self/fd"))
        here, there = (list(Loader(path, 9, transform=transform, num_workers=n)) for n in (0, 2))
        assert repr(here) == repr(there)
        assert there[0][8].untyped_storage().nbytes() < 10_000
        assert len(os.listdir("/proc/self/fd")) == descriptors
        noise = Loader(path, 9, transform=lambda _: torch.rand(1).item(), num_workers=2)
        assert len({*noise, *noise}) == 2 * len(noise)

    with_torch(compare, str(data))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_outlive_a_jobs_signals_and_end_with_their_loop(data, peers, method):
    code = """
        import multiprocessing, os, signal, sys
        from mdsfs_loader import Loader

        multiprocessing.set_start_method(sys.argv[2])
        batches = iter(Loader(sys.argv[1], 5, num_workers=1))
        next(batches)
        (worker,) = multiprocessing.active_children()
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1:
            os.kill(worker.pid, number)
        print([worker.pid, [int(next(batches)["n"][0]) for _ in range(6)]], flush=True)
        if sys.argv[2] == "fork":
            os._exit(0)
    """
    worker, firsts = peers.json(code, data, method)
    assert firsts == [5, 10, 15, 20, 25, 30]

    def has_ended():
        try:
            return Path(f"/proc/{worker}/stat").read_text().rpartition(") ")[2][0] == "Z"
        except OSError:
            return True

    wait_until(has_ended, "the worker's end")


def test_pin_memory_reaches_each_tensor_only_if_there_is_an_accelerator(data, with_torch):
    def pin(path):
        from unittest.mock import patch

        import torch
        from mdsfs_loader import Loader

        loader = Loader(path, 1, pin_memory=True)
        loader.transform = lambda batch: {"a": batch["n"], "b": ([batch["n"], None], "text")}
        results = []
        for is_available in False, True:
            with (
                patch.object(torch.accelerator, "is_available", return_value=is_available),
                patch.object(torch.Tensor, "pin_memory", return_value="pinned"),
            ):
                results.append(repr(next(iter(loader))))
        return results

    plain, pinned = with_torch(pin, str(data))
    assert plain == "{'a': tensor([0]), 'b': ([tensor([0]), None], 'text')}"
    assert pinned == plain.replace("tensor([0])", "'pinned'")


def test_memory_stays_flat(tmp_path, mount, with_torch):
    def growth(path):
        import tracemalloc

        from mdsfs_loader import Loader

        tracemalloc.start()
        used = [
            tracemalloc.get_traced_memory()[0]
            for n, _ in enumerate(Loader(path, 1))
            if n % 500 == 499
        ]
        return used[-1] - used[0]

    source = write_mds(tmp_path / "data", {"t": "str"}, [{"t": "x" * 99}] * 3000, per_shard=500)
    assert with_torch(growth, str(mount(source) / "shuffled/seed=1,lanes=4")) < 10_000


def pause_and_go_on(path, folder, workers, settings):
    """Takes three batches, waits for the file `go`, and returns the rest or the error."""
    import os
    import time

    from mdsfs_loader import Loader

    os.environ |= settings
    seen = []
    try:
        for batch in Loader(path, 5, num_workers=workers):
            seen += batch["n"].tolist()
            if len(seen) == 15:
                open(f"{folder}/paused", "w").close()
                while not os.path.exists(f"{folder}/go"):
                    time.sleep(0.02)
    except OSError as error:
        return seen, str(error)
    return seen, None


@pytest.mark.parametrize(("workers", "direct"), [(0, "false"), (0, "true"), (2, "true")])
@pytest.mark.parametrize("event", ["returns", "stays away", "is swapped"])
def test_a_lost_mount_is_waited_for_and_never_mistaken(
    tmp_path, faulty, mount, with_torch, event, workers, direct
):
    source = faulty(numbered(tmp_path / "data"))
    first = mount(source)
    timeout = "0.5" if event == "stays away" else "100"
    settings = {"MDSFS_LOADER_TIMEOUT": timeout, "MDSFS_LOADER_DIRECT": direct}
    # Direct reads need no mount for the shards that they have been lent, so one stays cold.
    with source.hold("shard.00008.*"):
        call = with_torch.start(pause_and_go_on, str(first), str(tmp_path), workers, settings)
        wait_until((tmp_path / "paused").exists, "the loader's pause", 90)
        first.kill()
    if event == "is swapped":  # With no workers, no read fails: the next finds the new mount.
        first.close()
        mount(numbered(tmp_path / "other", first=1000), mountpoint=first.path)
    os.mknod(tmp_path / "go")
    if event != "is swapped":
        first.close()
    if event == "returns":
        mount(source, mountpoint=first.path)
    seen, error = call.result()
    assert seen == list(range(len(seen)))
    if event == "returns":
        assert (len(seen), error) == (SAMPLES, None)
    else:
        assert ("the mount is gone" if event == "stays away" else "other data is mounted") in error
