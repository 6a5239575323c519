"""Reads batches from a mount's batch files.

    u64 length | a JSON header of that length | the tensors' bytes

A column that is not stacked is its values end to end, with `<column>.offsets`.
"""

import errno
import json
import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs_loader.columns import INDEX, Column, ColumnType, Rows, cut, join
from mdsfs_loader.folder import Folder, MountWatch
from mdsfs_loader.frameworks import BFLOAT16
from mdsfs_loader.schedule import Span, Spans

_DTYPES = {
    **{f"U{8 * size}": np.dtype(f"u{size}").char for size in (1, 2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"i{size}").char for size in (1, 2, 4, 8)},
    **{"F16": "e", "F32": "f", "F64": "d", "C64": "F", "BOOL": "?", "BF16": BFLOAT16},
}


class BatchFiles:
    """It keeps nothing open between iterations, so it can be sent to a worker."""

    def __init__(self, folder: Folder, batch_size: int) -> None:
        self._folder = folder
        self._size = batch_size
        self.path = f"{folder.path}/batches/{batch_size}"
        with closing(MountWatch(folder)) as watch:
            self.types = _column_types(self.path, watch)
            if any(column.has_shapes for column in self.types):
                self.path = f"{folder.path}/batches/size={batch_size},shapes=true"
                self.types = _column_types(self.path, watch)

    def read_batch(self, spans: Spans, watch: MountWatch) -> Rows:
        return join([part for span in spans for part in self._read_span(span, watch)])

    def _read_span(self, span: Span, watch: MountWatch) -> list[Rows]:
        lane, step, count = span
        turn, skip = divmod(step, self._size)
        number = turn * self._folder.lanes + lane
        path = f"{self.path}/{number // 10_000:06d}/{number:010d}.safetensors"
        rows = parse(watch.read(_content, path), self.types)
        if not skip and count == len(rows.indexes):
            return [rows]
        # After the batch size has changed, a span may begin in one file and end in the next.
        here = min(count, self._size - skip)
        rest = self._read_span((lane, step + here, count - here), watch) if here < count else []
        return [cut(rows, skip, skip + here), *rest]


def _column_types(folder: str, watch: MountWatch) -> list[ColumnType]:
    watch.read(os.stat, folder)
    try:
        described = json.loads(watch.read(lambda at: Path(at).read_bytes(), f"{folder}/.columns"))
    except FileNotFoundError:
        raise FileNotFoundError(
            errno.ENOENT,
            f"cannot read {folder}: this loader needs a mount of mdsfs 0.4.0 or later. Upgrade "
            "mdsfs, and mount the dataset again",
        ) from None
    return [ColumnType(*map(each.__getitem__, ColumnType._fields)) for each in described]


def parse(content: NDArray[np.uint8], types: list[ColumnType]) -> Rows:
    """The arrays share the memory of `content`."""
    start = 8 + int.from_bytes(content.data[:8], "little")
    header = json.loads(str(content.data[8:start], "utf-8"))
    body = content[start:]

    def tensor(name: str) -> NDArray[np.uint8]:
        first, stop = header[name]["data_offsets"]
        return body[first:stop]

    indexes, columns = tensor(INDEX).view(np.int64), []
    for column in types:
        name, values, count = column.tensor, tensor(column.tensor), len(indexes)
        if column.is_stacked:
            sizes = np.full(count, len(values) // count)
        else:
            offsets = tensor(f"{name}.offsets").view(np.int64)
            sizes = (offsets[1:] - offsets[:-1]) * (len(values) // max(offsets.item(-1), 1))
        present = tensor(f"{name}.present") if column.may_lack else None
        dtypes = None if column.dtype else _dtypes(header, name, count)
        shapes = (
            tensor(f"{name}.shapes").view(np.int64).reshape(count, -1)
            if column.has_shapes
            else None
        )
        columns.append(Column(values, sizes, present, dtypes, shapes))
    return Rows(indexes, columns)


def _dtypes(header: Mapping[str, Any], name: str, count: int) -> NDArray[Any]:
    """If the values' dtypes differ, their tensor is bytes, and the metadata names each one's."""
    if (text := header.get("__metadata__", {}).get(f"{name}.dtypes")) is None:
        return np.full(count, ord(_DTYPES[header[name]["dtype"]]))
    names = json.loads(text)
    chars = (BFLOAT16 if each == "bfloat16" else np.dtype(each or "u1").char for each in names)
    return np.array(list(map(ord, chars)))


def _content(path: str) -> NDArray[np.uint8]:
    file = os.open(path, os.O_RDONLY)
    try:
        content = np.empty(os.fstat(file).st_size, np.uint8)
        filled = os.readv(file, (content.data,))
        while filled < len(content):
            if not (more := os.readv(file, (content.data[filled:],))):
                raise OSError(errno.EIO, "the file ended early")
            filled += more
        return content
    finally:
        os.close(file)
