"""Which rank this process is, and whether the other ranks read the same version of a dataset."""

import hashlib
import json
import os
import socket
import sys
from collections import defaultdict
from contextlib import suppress
from typing import Any

from mdsfs_loader.folder import Folder

_versions: defaultdict[str, list[str]] = defaultdict(list)
"""For each name of a dataset, the versions that this process has read under it, in order."""


def default_place() -> tuple[int, int]:
    """Returns the rank and the world size of the process group, or else of the environment."""
    if distributed := _distributed():
        return distributed.get_rank(), distributed.get_world_size()
    rank, world_size = (os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE"))
    if not world_size or (world_size == "1" and not rank):
        return 0, 1
    if not (rank.isdecimal() and world_size.isdecimal()):
        raise ValueError(
            f"RANK is {rank!r} and WORLD_SIZE is {world_size!r}. Set both to numbers, or give the "
            "Loader its rank and world_size."
        )
    return int(rank), int(world_size)


def check_same_version(folder: Folder) -> None:
    """Raises RuntimeError if a rank that came earlier has another version of the folder's data.

    Each rank leaves its version in the group's store, unless one is there. A collective call would
    hang when a rank validates alone. Ranks mean the same dataset if they give the same path, or the
    same steps below mounts of the same URLs.
    """
    if not (distributed := _distributed()):
        return
    description = folder.description
    mine: dict[str, Any] = {
        key: description.get(key) for key in ("fingerprint", "content_fingerprints")
    }
    mine |= {"sizes": description["source_sizes"], "urls": folder.urls}
    mine["who"] = f"rank {distributed.get_rank()} on {socket.gethostname()}"
    store = distributed.distributed_c10d._get_default_store()
    for name in folder.path, json.dumps([folder.urls, folder.steps]):
        # All ranks may move on to a new version, and torchrun keeps its store when it restarts.
        if description["fingerprint"] not in (seen := _versions[name]):
            seen.append(description["fingerprint"])
        turn = seen.index(description["fingerprint"]), os.environ.get("TORCHELASTIC_RESTART_COUNT")
        key = "mdsfs/" + hashlib.sha256(repr((name, turn)).encode()).hexdigest()
        first = mine
        with suppress(RuntimeError):  # The store ends with rank 0, which may have finished.
            first = json.loads(store.compare_set(key, "", json.dumps(mine)))
        if _differ(first, mine):
            raise RuntimeError(
                f"{mine['who']} and {first['who']} have different versions of {folder.path}, with "
                f"{sum(mine['sizes']):,} and {sum(first['sizes']):,} samples, so some would be "
                "repeated and others left out. Mount the same version on every node."
            )


def _differ(one: dict[str, Any], other: dict[str, Any]) -> bool:
    contents = [each["content_fingerprints"] or [None] for each in (one, other)]
    if None not in contents[0] + contents[1]:
        return bool(contents[0] != contents[1])
    key = "fingerprint" if one["urls"] == other["urls"] else "sizes"
    return bool(one[key] != other[key])


def _distributed() -> Any:
    """Returns `torch.distributed` if there is a process group. It never imports torch."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None
