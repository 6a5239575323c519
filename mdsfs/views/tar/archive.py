"""The layout of one shard as a tar archive.

    member:   [GNU long name: a header, the name, zeros] | header | the file in samples/ | zeros
    archive:  each sample's members, in column order | 1,024 zeros

Every part is a whole number of 512-byte blocks.
"""

import tarfile
from collections.abc import Sequence

import numpy as np

from mdsfs.errors import MalformedError
from mdsfs.formats.columns import folder_name
from mdsfs.formats.model import MALFORMED, Column, ColumnTable, Ints, bounds_of, is_absent
from mdsfs.scan.reader import Sizes
from mdsfs.views.headers import copies_of, digits_of, header_files
from mdsfs.views.pieces import MISSING, ZEROS, FilePieces, Pieces

BLOCK = 512
END_MARK = 2 * BLOCK

# The fields that differ between a column's headers, counted from the end of the last block.
_SIZE = slice(124 - BLOCK, 135 - BLOCK)
_CHECKSUM = slice(148 - BLOCK, 154 - BLOCK)


def padded(size: int) -> int:
    return size + -size % BLOCK


class Member:
    """Makes the members of one column, whose names begin with a number of so many digits."""

    def __init__(self, column: Column, digits: int, modified: int) -> None:
        self.column = column
        self._digits = digits
        name = f"{0:0{digits}d}.{folder_name(column.name)}.{column.encoding.extension}"
        info = tarfile.TarInfo(name)
        info.mtime = modified
        self._template = info.tobuf(tarfile.GNU_FORMAT, "utf-8")
        self.header_size = len(self._template)

    def parts(self, indexes: Ints, files: FilePieces) -> list[FilePieces]:
        """Returns the headers, the contents and the padding of these samples' members.

        A `MISSING` file is an absent value, and has no member.
        """
        if (absent := files.sizes == MISSING).any():
            nothing = FilePieces.of_pieces(Pieces.of_arrays(ZEROS, 0, np.zeros(1, np.int64)))
            kept = np.flatnonzero(~absent)
            parts = self.parts(indexes[kept], files.take(kept)) if len(kept) else []
            places = np.where(absent, len(kept), np.cumsum(~absent) - 1)
            return [FilePieces.concatenate([p, nothing]).take(places) for p in parts] or [
                nothing.take(places)
            ]
        headers = copies_of(self._template, len(indexes))
        index, size = digits_of(indexes, 10, self._digits), digits_of(files.sizes, 8, 11)
        # The template has zeros in both fields, so each digit adds its value to the checksum.
        # The digits add up to less than 256.
        checksums = np.einsum("ij->i", np.hstack((index, size))).astype(np.int64)
        checksums += int(self._template[_CHECKSUM], 8)
        for field, digits in (
            (slice(-BLOCK, self._digits - BLOCK), index),
            (_SIZE, size),
            (_CHECKSUM, digits_of(checksums, 8, 6)),
        ):
            headers[:, field] = digits + ord("0")
        if self.header_size > BLOCK:
            headers[:, BLOCK : BLOCK + self._digits] = index + ord("0")
        padding = FilePieces.of_pieces(Pieces.of_arrays(ZEROS, 0, -files.sizes % BLOCK))
        return [header_files(headers, np.arange(len(indexes))), files, padding]


def size_bound(members: Sequence[Member], samples: int, raw_size: int | None) -> int | None:
    """Returns a size that the archive cannot exceed, if the index alone gives one."""
    if not samples or not members:
        return END_MARK
    if raw_size is None:
        return None
    growth = 0
    for member in members:
        encoding = member.column.encoding
        if encoding.max_growth is None:
            return None
        if encoding.file_size is not None and encoding.value_size is not None:
            growth += member.header_size + padded(encoding.file_size) - encoding.value_size
        else:
            growth += member.header_size + encoding.max_growth + BLOCK - 1
    return padded(raw_size + samples * growth) + END_MARK


def sample_bounds(
    members: Sequence[Member], first: int, columns: Sequence[ColumnTable | Sizes]
) -> Ints:
    """Returns where each sample starts in the archive, given each column's sizes."""
    total = np.zeros(len(columns[0].file_sizes), np.int64)
    for member, column in zip(members, columns, strict=True):
        sizes, has_member = column.file_sizes, ~is_absent(column.value_sizes, column.file_sizes)
        # Leaving a malformed value out would hide it.
        if sizes.max() == MALFORMED:
            raise MalformedError(
                f"column {member.column.name!r} of sample {first + sizes.argmax()} is malformed, "
                "so its shard has no tar archive"
            )
        total += (
            member.header_size * has_member + (sizes.astype(np.int64) + BLOCK - 1) // BLOCK * BLOCK
        )
    return bounds_of(total)
