"""Values of a converted shard that may be null, or may not fit their column's type.

    01 | the value          00, for null          02 | why there is no value, in UTF-8

Only the first has files in `samples/` and `values/`. In `rows/`, a null is `null`.
"""

import struct
from collections.abc import Callable

import numpy as np

from mdsfs.errors import AbsentError, MalformedError
from mdsfs.formats.block import Block
from mdsfs.formats.encodings.plain import ABSENT, UNDECIDED, RawBytes
from mdsfs.formats.model import Ints, Outline, Read

NULL, PRESENT, _UNFIT = b"\0", b"\1", b"\2"
_REMEDY = "--column-dtype NAME=json serves such a column as JSON"


def unfit(reason: str) -> bytes:
    """Returns what is stored in place of a value that its column's type cannot hold."""
    return _UNFIT + reason.encode()


def store_int64(number: int) -> bytes:
    fits = -(1 << 63) <= number < 1 << 63
    return PRESENT + struct.pack("<q", number) if fits else unfit("does not fit in 64 bits")


class Optional(RawBytes):
    """With `nullable`, a null is an absent value. Without it, nothing has announced one."""

    def __init__(self, present: RawBytes, *, nullable: bool = False) -> None:
        super().__init__(present.name, present.extension, present.value_size)
        self.present = present
        self.is_array, self.dtype, self.shape = present.is_array, present.dtype, present.shape
        self.file_size, self.max_growth = present.file_size, present.max_growth
        if nullable:
            # Only the shard or a scan can tell whether a file is there.
            self.is_nullable, self.value_size, self.file_size = True, None, None

    @staticmethod
    def change(change: Callable[[bytes], bytes], stored: bytes) -> bytes:
        """Applies `change` to a stored value, if there is one."""
        return PRESENT + change(stored[1:]) if stored.startswith(PRESENT) else stored

    def outline(self, read: Read, start: int, size: int) -> Outline:
        if (head := read(start, min(size, 100))) == NULL and self.is_nullable:
            raise AbsentError("it is absent")
        _require_value(head)
        outline = self.present.outline(read, start + 1, size - 1)
        return Outline(outline.skip + 1, outline.header)

    def render(self, stored: bytes) -> bytes:
        return self.present.render(_require_value(stored))

    def to_json(self, stored: bytes) -> bytes:
        return b"null" if stored == NULL else self.present.to_json(_require_value(stored))

    def measure(self, read: Read, start: int, size: int) -> int:
        return self.present.measure(read, start + 1, size - 1)

    def measure_many(self, block: Block, starts: Ints, sizes: Ints) -> tuple[Ints | int, Ints]:
        skips, file_sizes = np.ones_like(sizes), np.full_like(sizes, UNDECIDED)
        rows = np.flatnonzero(sizes)
        tags = block.gather(starts[rows], "u1", 1)[:, 0]
        if self.is_nullable:
            file_sizes[rows[tags == NULL[0]]] = ABSENT
        rows = rows[tags == PRESENT[0]]
        more, file_sizes[rows] = self.present.measure_many(block, starts[rows] + 1, sizes[rows] - 1)
        skips[rows] += more
        return skips, file_sizes


def _require_value(stored: bytes) -> bytes:
    if stored.startswith(PRESENT):
        return stored[1:]
    reason = stored[1:100].decode(errors="replace") if stored.startswith(_UNFIT) else "is null"
    raise MalformedError(f"it {reason}; {_REMEDY}")
