"""Finds the shards in which a null among booleans is an absent value.

MDS has no booleans, so they are stored as JSON. In any other JSON column, null is a value.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from mdsfs.formats.framing import Framing
from mdsfs.formats.model import ShardEntry

Held = dict[str, Literal["booleans", "nulls", "both"]]
"""What a shard has in each JSON column that holds nothing else."""


def held_in(raw: bytes | memoryview, samples: int, schema: Framing, names: Sequence[str]) -> Held:
    """`names` are the shard's JSON columns."""
    held: Held = {}
    if names:
        entry, content = ShardEntry(samples, len(raw), {}, [], schema), np.frombuffer(raw, np.uint8)
        table = schema.table(lambda offset, size: bytes(raw[offset : offset + size]), entry)
        for name in names:
            initials = set(content.take(table.columns[name].starts, mode="clip").tobytes())
            if initials <= set(b"tf"):
                held[name] = "booleans"
            elif initials <= set(b"tfn"):
                held[name] = "nulls" if len(initials) == 1 else "both"
    return held


def plainly_absent(held: Held) -> set[str]:
    """The columns with absent booleans, as far as one shard can tell."""
    return {name for name, kind in held.items() if kind == "both"}


def absent_in(shards: Sequence[tuple[Mapping[str, str], Held]]) -> list[set[str]]:
    """Takes each shard's types and what it holds, and returns its columns with absent booleans."""
    columns = {name for _, held in shards for name, kind in held.items() if kind != "nulls"}
    columns -= {name for types, held in shards for name in types.keys() - held.keys()}
    return [{n for n in columns if held.get(n) in ("nulls", "both")} for _, held in shards]
