"""The source of batches that reads a mount's batch files."""

import errno
import os
from collections.abc import Generator, Iterable
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from mdsfs_loader.arrays import INDEX, Arrays, cut, join, parse
from mdsfs_loader.columns import stores_shapes
from mdsfs_loader.folder import Folder, MountWatch
from mdsfs_loader.schedule import Span, Spans


class BatchFiles:
    """It keeps nothing open between iterations, so it can be sent to a worker."""

    def __init__(self, folder: Folder, batch_size: int) -> None:
        self._folder = folder
        self._size = batch_size
        self.path = _batches_folder(folder, batch_size)

    def read(self, batches: Iterable[Spans]) -> Generator[Arrays, None, None]:
        """Yields each batch. It does not look ahead, since the mount does that."""
        with closing(MountWatch(self._folder)) as watch:
            for spans in batches:
                yield self.read_batch(spans, watch)

    def read_batch(self, spans: Spans, watch: MountWatch) -> Arrays:
        return join([self._read_span(span, watch) for span in spans])

    def _read_span(self, span: Span, watch: MountWatch) -> Arrays:
        lane, step, count = span
        turn, skip = divmod(step, self._size)
        number = turn * self._folder.lanes + lane
        path = f"{self.path}/{number // 10_000:06d}/{number:010d}.safetensors"
        arrays = parse(watch.read(_content, path))
        if not skip and count == len(arrays.tensors[INDEX]):
            return arrays
        # After the batch size has changed, a span may begin in one file and end in the next.
        here = min(count, self._size - skip)
        rest = [self._read_span((lane, step + here, count - here), watch)] if here < count else []
        return join([cut(arrays, skip, skip + here), *rest])


def _batches_folder(folder: Folder, size: int) -> str:
    """Returns the folder without shapes where that is enough, since its files are simpler."""
    columns = folder.description["columns"]
    # The columns of a packing have a fixed shape or one axis.
    needs_shapes = "packing" not in folder.description and any(map(stores_shapes, columns.values()))
    path = f"{folder.path}/batches/" + (f"size={size},shapes=true" if needs_shapes else str(size))
    with closing(MountWatch(folder)) as watch:
        watch.read(os.stat, path)
    return path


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
