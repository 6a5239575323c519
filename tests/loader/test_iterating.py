"""The loader on a real mount: ranks, workers, resumes, refusals and errors."""

import json
import os
import random
from pathlib import Path

import numpy as np
import pytest

from tests.loader.numbered import SAMPLES, indexes, numbered
from tests.rig.environment import wait_until
from tests.rig.mds import write_mds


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
            options = {"num_workers": workers, "drop_last": drop_last, "stand_ins": True}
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
    assert all(count == (lanes % world > 0) + (lanes > 11 * world) for world, count in warned)


def test_a_plan_that_does_not_suit_the_job_is_pointed_out(data, with_torch):
    def warned(path, size):
        import warnings

        from mdsfs_loader import Loader

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            next(iter(Loader(path, size)))
        return " ".join(str(each.message) for each in caught)

    assert "hardly shuffled" in with_torch(warned, str(data / "shuffled/seed=1,lanes=12"), 4)
    assert not with_torch(warned, str(data / "shuffled/seed=1,lanes=11"), 4)
    groups = str(data / "shuffled/seed=1,share=1,until=96,group=8")
    assert "will mix the sources" in with_torch(warned, groups, 16)
    assert not with_torch(warned, groups, 4)


def test_workers_give_the_same_batches_and_state(data, load):
    path = data / "shuffled/seed=1,lanes=4"
    order = np.load(path / "order.npy")
    alone = load(path, 3, stop=9, rank=1, world_size=2)
    np.testing.assert_equal(load(path, 3, stop=9, rank=1, world_size=2, num_workers=3), alone)
    assert indexes(alone[0][:3]) == [*order[1:12:4], *order[3:12:4], *order[13:24:4]]


@pytest.mark.parametrize(
    ("size", "options", "reason"),
    [
        (0, {}, "ValueError: batch_size must be at least 1"),
        (2.5, {}, "TypeError"),
        (102, {"drop_last": True}, "gives no batch: its 101 samples do not fill one step of 102"),
        (70_000, {}, "batches/70000: a batch size is a number from 1 to 65536"),
        (1, {"rank": 2, "world_size": 2}, "ValueError: rank must be below world_size"),
    ],
)
def test_bad_arguments_are_named(data, load, size, options, reason):
    with pytest.raises(AssertionError, match=reason):
        load(data, size, **options)


def test_each_wrong_path_gets_its_own_reason_which_is_that_of_explain(data, with_torch, mdsfs):
    def errors(paths):
        from mdsfs_loader import Loader

        for path in paths:
            try:
                Loader(path, 3)
            except FileNotFoundError as error:
                paths[path] = error.strerror.partition("mdsfs mount: ")[2]
        return paths

    reasons = dict.fromkeys(["shuffled", "samples", "/"], "it has no dataset.json")
    reasons |= {f"shuffled/sead{n}=1": f"a plan has no key 'sead{n}'" for n in range(20)}
    reasons["shuffled/seed=1/select/slice=0:0.5"] = "the steps of a path come in this order"
    reasons["select/slice=2:3/shuffled/sead0=1"] = "slice"
    reasons["nothing"] = "No such file or directory"
    found = with_torch(errors, {str(data / path): None for path in reasons})
    for (path, reason), message in zip(reasons.items(), found.values(), strict=True):
        assert message.startswith(reason), path
    for path in list(found)[-4:-1]:
        assert found[path] in mdsfs("explain", path, check=False).stderr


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
    wait_until(lambda: has_ended(worker), "the worker's end")


def has_ended(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except OSError:
        return True


def test_workers_that_are_stuck_end_when_their_loop_is_killed(data, with_torch, tmp_path):
    def get_stuck(path, folder):
        import os
        import re
        import threading
        import time

        from mdsfs_loader import Loader

        def transform(batch):
            if batch["n"][0]:
                os.mknod(f"{folder}/{os.getpid()}")
                re.match("(a+)+b", "a" * 40)  # It holds the GIL for hours.

        batches = iter(Loader(path, 5, num_workers=2, transform=transform))
        # The workers must outlive the thread that started them.
        (thread := threading.Thread(target=next, args=(batches,))).start()
        thread.join()
        while len(os.listdir(folder)) < 2:
            time.sleep(0.02)
        os.kill(os.getpid(), 9)

    (folder := tmp_path / "workers").mkdir()
    call = with_torch.start(get_stuck, str(data), str(folder))
    wait_until(lambda: len(os.listdir(folder)) == 2, "two stuck workers", 90)
    wait_until(lambda: all(map(has_ended, os.listdir(folder))), "the workers' end")
    with pytest.raises(EOFError):
        call.result()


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
@pytest.mark.parametrize("event", ["returns", "stays away", "stays dead", "is swapped"])
def test_a_lost_mount_is_waited_for_and_never_mistaken(
    tmp_path, faulty, mount, with_torch, event, workers, direct
):
    source = faulty(numbered(tmp_path / "data"))
    first = mount(source)
    timeout = "0.5" if event.startswith("stays") else "100"
    settings = {"MDSFS_LOADER_TIMEOUT": timeout, "MDSFS_LOADER_DIRECT": direct}
    # The kernel caches a selection's dataset.json, but not that of the top.
    path = first / "select/slice=0:1" if event == "stays dead" else first
    # Direct reads need no mount for the shards that they have been lent, so one stays cold.
    with source.hold("shard.00008.*"):
        call = with_torch.start(pause_and_go_on, str(path), str(tmp_path), workers, settings)
        wait_until((tmp_path / "paused").exists, "the loader's pause", 90)
        first.kill()
    if event == "is swapped":  # With no workers, no read fails: the next finds the new mount.
        first.close()
        mount(numbered(tmp_path / "other", first=1000), mountpoint=first.path)
    os.mknod(tmp_path / "go")
    if event in ("returns", "stays away"):
        first.close()
    if event == "returns":
        mount(source, mountpoint=first.path)
    seen, error = call.result()
    assert seen == list(range(len(seen)))
    if event == "returns":
        assert (len(seen), error) == (SAMPLES, None)
    else:
        assert ("other data is mounted" if event == "is swapped" else "the mount is gone") in error


@pytest.mark.parametrize("steps", ["shuffled/seed=1", "shuffled/sead=1"])
def test_a_new_loader_waits_for_a_mount_that_is_down(tmp_path, mount, with_torch, steps):
    def count(path, folder):
        import logging

        from mdsfs_loader import Loader

        logging.getLogger("mdsfs_loader").addHandler(logging.FileHandler(f"{folder}/log", delay=1))
        try:
            return len(list(Loader(path, 10)))
        except FileNotFoundError as error:
            return "no key 'sead'" in str(error)

    first = mount(source := numbered(tmp_path / "data"))
    first.kill()
    call = with_torch.start(count, str(first / steps), str(tmp_path))
    wait_until((tmp_path / "log").exists, "the loader's warning", 90)
    first.close()
    mount(source, mountpoint=first.path)
    assert call.result() == (11 if "seed" in steps else True)


def test_a_new_loader_refuses_an_edited_list_and_a_running_one_goes_on(tmp_path, mount, with_torch):
    def edit_and_read(path, file):
        from pathlib import Path

        from mdsfs_loader import Loader

        running = Loader(path, 10)
        Path(file).write_text("1\n2\n3\n4\n")
        try:
            Loader(path, 10)
        except ValueError as error:
            return str(error), [sorted(batch["n"].tolist()) for _ in range(2) for batch in running]

    (tmp_path / "good.txt").write_text("5\n7\n")
    mounted = mount(numbered(tmp_path / "data"), lists_dir=tmp_path)
    path = mounted / "select/list=good/shuffled/seed=1"
    error, epochs = with_torch(edit_and_read, str(path), str(tmp_path / "good.txt"))
    assert mounted.status()["edited_lists"]["good"] in error
    assert epochs == [[5, 7], [5, 7]]


def test_a_mount_of_an_earlier_release_is_named_as_the_cause(tmp_path, with_torch):
    def start(path):
        from mdsfs_loader import Loader

        try:
            Loader(path, 8)
        except FileNotFoundError as error:
            return str(error)

    stored = json.loads(Path(__file__).with_name("stored").joinpath("state-1.json").read_text())
    (tmp_path / "dataset.json").write_text(json.dumps(stored[0]["dataset.json"]))
    (tmp_path / "batches/8").mkdir(parents=True)
    assert "needs a mount of mdsfs 0.4.0 or later" in with_torch(start, str(tmp_path))
