"""The index that mdsfs makes for Parquet files that have none. The cache keeps it, so it is a
stored format. It is the JSON of a LitData index of Parquet files, with these keys added:

    mdsfs_footers        2, the version of this format. Version 1 has other kinds: it still opens,
                         but is made again when the files can be reached.
    column_lists         each different list of `[name, kind]` that a footer gave
    chunks[n].version    what tells this version of the file from another
    chunks[n].columns    which of the `column_lists` the file has
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec

from mdsfs.errors import DatasetError
from mdsfs.formats.litdata.parquet import MARKS, NO_TYPE, Columns
from mdsfs.formats.probes import add_probe


class Footer(NamedTuple):
    version: str
    size: int
    rows: int
    columns: Columns


class _Chunk(msgspec.Struct, gc=False):
    filename: str
    chunk_size: int
    chunk_bytes: int
    version: str
    columns: int


class _Index(msgspec.Struct):
    mdsfs_footers: Literal[2]
    column_lists: list[Columns]
    chunks: list[_Chunk]
    config: dict[str, str]


def write_index(footers: Mapping[str, Footer]) -> bytes:
    """`footers` has each file by its name, in the order of the shards."""
    numbers: dict[Columns, int] = {}
    chunks = [
        _Chunk(name, f.rows, f.size, f.version, numbers.setdefault(f.columns, len(numbers)))
        for name, f in footers.items()
    ]
    index = _Index(2, list(numbers), chunks, {"item_loader": "ParquetLoader"})
    return add_probe(msgspec.json.encode(index), msgspec.json.encode(_common_columns(footers)))


def read_footers(index: bytes) -> dict[str, Footer]:
    """Returns what `write_index` was given, or nothing for any other index."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError, IndexError):
        found = msgspec.json.decode(index, type=_Index)
        return {
            c.filename: Footer(
                c.version, c.chunk_bytes, c.chunk_size, found.column_lists[c.columns]
            )
            for c in found.chunks
        }
    return {}


def _common_columns(footers: Mapping[str, Footer]) -> Columns:
    """A column whose kind differs between files is `json`, which can hold every value."""
    # A writer that has no rows cannot always tell the types, so an empty file does not count.
    counted = [name for name, footer in footers.items() if footer.rows] or list(footers)[:1]
    lists = list(map(dict, dict.fromkeys(footers[name].columns for name in counted)))
    for columns, file in {footers[name].columns: name for name in reversed(counted)}.items():
        if columns and lists[0].keys().isdisjoint(dict(columns)):
            raise DatasetError(
                f"{counted[0]!r} and {file!r} have no column in common: give each kind of file as "
                "a SOURCE of its own, with a pattern such as 'train-*.parquet'"
            )
    common = []
    for name in dict.fromkeys(name for columns in lists for name in columns):
        each = [columns.get(name, NO_TYPE) for columns in lists]
        kinds = {kind.rstrip(MARKS) for kind in each} - {NO_TYPE}
        kind = kinds.pop() if len(kinds) == 1 else "json"
        has_nulls = kind != "json" and any(one == NO_TYPE or one.endswith("?") for one in each)
        common.append((name, kind + "+" * ("+" in "".join(each)) + "?" * has_nulls))
    return tuple(common)
