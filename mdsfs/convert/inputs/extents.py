"""Bytes that stay in a local input file until they are read straight into their shard.

They thus pass through no worker, and the kernel copies them without the GIL.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mdsfs.convert.inputs.stored_file import InputFile
from mdsfs.formats.model import Ints
from mdsfs.stores.local import file_tag

MIN_BYTES = 16 << 10
"""To read fewer bytes than this costs less than another system call."""
_AT_ONCE = os.sysconf("SC_IOV_MAX") // 2
_SKIPPED = memoryview(bytearray(MIN_BYTES))


@dataclass(slots=True)
class Extent:
    """Stands in a record for a value of bytes."""

    file: int
    """Its number among the block's files."""
    offset: int
    size: int

    def __len__(self) -> int:
        return self.size


def read_extents(files: Sequence[InputFile], extents: Ints, target: memoryview) -> None:
    """Each row of `extents` has the fields of an `Extent`, and then its place in `target`."""
    numbers, offsets, sizes, places = extents.T
    skips = offsets - np.roll(offsets + sizes, 1)
    is_first = (numbers != np.roll(numbers, 1)) | (skips < 0) | (skips > MIN_BYTES)
    is_first[::_AT_ONCE] = True
    skips[is_first] = 0
    firsts, has_skips = np.flatnonzero(is_first), skips.any()
    starts, stops = places.tolist(), (places + sizes).tolist()
    for first, end in pairwise([*firsts.tolist(), len(extents)]):
        views = [target[a:b] for a, b in zip(starts[first:end], stops[first:end], strict=True)]
        if has_skips:
            pairs = zip(skips[first:end].tolist(), views, strict=True)
            views = [part for skip, view in pairs for part in (_SKIPPED[:skip], view)]
        span = range(offsets[first], offsets[end - 1] + sizes[end - 1])
        _read_into(files[numbers[first]], span, views)


def read_whole(file: InputFile) -> bytes:
    """As `file.read`, in a fraction of the time if the file is small."""
    _read_into(file, range(file.size), [view := memoryview(bytearray(file.size))])
    return bytes(view)


def _read_into(file: InputFile, span: range, views: Sequence[memoryview]) -> None:
    with suppress(OSError):
        fd = os.open(f"{file.store.url}/{file.name}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            is_whole = os.preadv(fd, views, span.start) == len(span)
            if is_whole and file_tag(os.fstat(fd)) == file.info.tag:
                return
        finally:
            os.close(fd)
    # The store repeats a read that failed, or else names the cause.
    rest = memoryview(file.read(span))
    for view in views:
        view[:], rest = rest[: len(view)], rest[len(view) :]
