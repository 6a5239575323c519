"""Finds where a plan does not suit the job. The order of a path cannot change, so it only warns."""

from collections.abc import Iterator

from mdsfs_loader.folder import Folder


def advice(folder: Folder, batch_size: int, world_size: int) -> Iterator[str]:
    lanes, shards = folder.lanes, folder.description["num_shards"]
    if lanes % world_size:
        yield (
            f"{world_size} ranks do not divide the {lanes} lanes of {folder.path}, so several "
            "nodes will fetch each shard. Unless the dataset fits in each node's cache, read a "
            "plan under shuffled/ whose lanes are a multiple of the world size."
        )
    if lanes > shards * world_size > 0:
        yield (
            f"{folder.path} is hardly shuffled, since it has {lanes} lanes and too few shards "
            f"({shards}): each step takes samples that are stored close together. Use fewer "
            "lanes, or leave that key out."
        )
    if (group := folder.plan.get("group", 1)) > 1 and group % batch_size:
        yield (
            f"batches of {batch_size} will mix the sources of {folder.path}. To have one source "
            f"in each, use a batch size that divides its group={group}."
        )
