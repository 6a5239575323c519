"""One number or boolean, served as JSON."""

import json

import numpy as np

from mdsfs.errors import MalformedError
from mdsfs.formats.block import Block
from mdsfs.formats.encodings.plain import RENDERED, UNDECIDED, RawBytes
from mdsfs.formats.model import Ints, Outline, Read

NUMBER_DTYPES = (
    *("uint8", "uint16", "uint32", "uint64"),
    *("int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64"),
)

_LONGEST_FLOAT = "-2.2250738585072014e-308"


def parse_int(text: str) -> int:
    """Reads what Python's `str` made of an int, which may have been a bool."""
    return text == "True" if text in ("True", "False") else int(text)


class Number(RawBytes):
    """The text is padded with spaces to one length for the dtype, so `stat` needs no shard."""

    shape = ()

    def __init__(self, name: str, dtype: str) -> None:
        self.dtype = self._dtype = np.dtype(dtype).newbyteorder("<")
        super().__init__(name, "json", self._dtype.itemsize)
        if self._dtype.kind in "iu":
            extremes = np.iinfo(dtype)
            self._width = max(len(str(extremes.min)), len(str(extremes.max)))
        else:
            self._width = len("false" if dtype == "bool" else _LONGEST_FLOAT)
        self.file_size = self._width + 1
        self.max_growth = self.file_size - self._dtype.itemsize

    def _check_size(self, size: int) -> None:
        if size != self.value_size:
            raise MalformedError(f"it has {size} bytes, but {self.name} takes {self.value_size}")

    def outline(self, read: Read, start: int, size: int) -> Outline:
        self._check_size(size)
        return RENDERED

    def render(self, stored: bytes) -> bytes:
        return self.to_json(stored).ljust(self._width) + b"\n"

    def to_json(self, stored: bytes) -> bytes:
        self._check_size(len(stored))
        number = np.frombuffer(stored, self._dtype).item()
        return b"%d" % number if type(number) is int else json.dumps(number).encode()

    def measure(self, read: Read, start: int, size: int) -> int:
        return self._width + 1

    def measure_many(self, block: Block, starts: Ints, sizes: Ints) -> tuple[Ints | int, Ints]:
        return 0, np.where(sizes == self.value_size, self._width + 1, UNDECIDED)
