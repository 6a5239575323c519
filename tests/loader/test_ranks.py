"""Where a loader's rank comes from, and what ranks of one process group share."""

import json

import numpy as np
import pytest

from tests.loader.numbered import SAMPLES, numbered

PLAN = "shuffled/seed=1,lanes=4"


def test_the_environment_gives_the_rank_if_there_is_no_process_group(data, with_torch):
    def read(path, variables, **options):
        import os

        from mdsfs_loader import Loader

        os.environ |= variables
        return [n for batch in Loader(path, 8, **options) for n in batch["n"].tolist()]

    path = str(data / PLAN)
    first, second = (with_torch(read, path, {"RANK": n, "WORLD_SIZE": "2"}) for n in "01")
    assert sorted(first + second) == list(range(SAMPLES))
    assert (
        len(with_torch(read, path, {"RANK": "1", "WORLD_SIZE": "2"}, rank=0, world_size=1)) == 101
    )
    with pytest.raises(AssertionError, match="RANK is '' and WORLD_SIZE is '2'"):
        with_torch(read, path, {"WORLD_SIZE": "2"})


def read_in_turn(path, rank, folder):
    """Rank 0 reads alone, and has ended its epoch before rank 1 begins."""
    import os

    import torch.distributed as dist
    from mdsfs_loader import Loader

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    for turn in range(2):
        if turn == rank:
            try:
                result = sum(len(batch["n"]) for batch in Loader(path, 8))
            except RuntimeError as error:
                result = str(error)
        dist.barrier()
    return result


@pytest.mark.parametrize("second", ["the same", "a copy", "another version"])
def test_ranks_with_different_versions_of_a_dataset_raise(tmp_path, mount, with_torch, second):
    source = numbered(tmp_path / "data")
    mounts = [mount(source)]
    if second == "a copy":
        source = numbered(tmp_path / "copy")
    if second == "another version":
        index = json.loads((source / "index.json").read_text())
        (source / "index.json").write_text(json.dumps(index | {"shards": index["shards"][:9]}))
    mounts.append(mount(source))
    calls = [
        with_torch.start(read_in_turn, str(mounts[n] / PLAN), n, str(tmp_path)) for n in (0, 1)
    ]
    first, result = (call.result() for call in calls)
    assert first == 51
    if second == "another version":
        assert "have different versions of" in result and "with 90 and 101 samples" in result
    else:
        assert result == 50


def with_distributed_checkpoint(path, rank, world, folder, stop):
    """As in torchtitan, the loader is one of the stateful objects that are saved together."""
    import os

    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as checkpoints
    from mdsfs_loader import Loader

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/group{stop}", rank=rank, world_size=world)
    loader, seen = Loader(path, 4), []
    parts = {"model": torch.nn.Linear(1, 1), "dataloader": loader}
    if os.path.exists(f"{folder}/checkpoint"):
        checkpoints.load(parts, checkpoint_id=f"{folder}/checkpoint")
    for epoch in range(loader.epoch, 3):
        for batch in loader:
            seen.append([(epoch, n) for n in batch["n"].tolist()])
            if len(seen) == stop:
                checkpoints.save(parts, checkpoint_id=f"{folder}/checkpoint")
                return seen
    return seen


def test_a_distributed_checkpoint_resumes_a_plan_with_phases(data, with_torch, tmp_path):
    path, seen = str(data / f"{PLAN},until=50/then/until=101"), []
    for world, stop in (2, 13), (2, 5), (1, 30), (2, None):
        arguments = [(path, rank, world, str(tmp_path), stop) for rank in range(world)]
        for call in [with_torch.start(with_distributed_checkpoint, *each) for each in arguments]:
            seen += [sample for batch in call.result() for sample in batch]
    assert sorted(seen) == [(epoch, n) for epoch in range(3) for n in range(SAMPLES)]


def test_a_distributed_checkpoint_of_version_1_loads_in_part(data, with_torch, tmp_path):
    def save_and_load(path, folder):
        import torch.distributed.checkpoint as checkpoints
        from mdsfs_loader import Loader

        loader = Loader(path, 200)
        order = {"plan": {"seed": 1}, "fingerprint": loader.state_dict()["order"]["fingerprint"]}
        state = {"version": 1, "position": 16, "given": [[4, 4]], "order": order}
        checkpoints.save({"data": state}, checkpoint_id=folder)
        planner = checkpoints.DefaultLoadPlanner(allow_partial_load=True)
        checkpoints.load({"data": loader}, checkpoint_id=folder, planner=planner)
        return sorted(n for batch in loader for n in batch["n"].tolist())

    rest = with_torch(save_and_load, str(data / PLAN), str(tmp_path))
    assert rest == sorted(np.load(data / PLAN / "order.npy")[16:])
