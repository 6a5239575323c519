"""Raw pixels, served as `.npy`, and lists of images, served as `.tar`. Pillow is not needed."""

import math
import struct
from functools import lru_cache
from itertools import accumulate

from mdsfs.errors import MalformedError
from mdsfs.formats.decoders import LONGEST_PIXELS_HEADER, decode_pixels, parse_pixels_header
from mdsfs.formats.encodings.arrays import reader_of
from mdsfs.formats.encodings.npy import npy_header
from mdsfs.formats.encodings.plain import RawBytes, Rendered, require_header
from mdsfs.formats.limits import MAX_LIST_ITEMS, MAX_SHARD_BYTES
from mdsfs.formats.model import Read

_TAR_BLOCK = 512

_npy_header = lru_cache(maxsize=1024)(npy_header)


class Pixels(Rendered):
    def __init__(self, name: str) -> None:
        super().__init__(name, "npy")

    def measure(self, read: Read, start: int, size: int) -> int:
        try:
            head = read(start, min(size, LONGEST_PIXELS_HEADER))
            dtype, shape, _ = parse_pixels_header(head, size)
        except ValueError as error:
            raise MalformedError(str(error)) from None
        return _check_file_size(len(_npy_header(dtype, shape)) + math.prod(shape) * dtype.itemsize)

    def render(self, stored: bytes) -> bytes:
        self.measure(reader_of(stored), 0, len(stored))
        pixels = decode_pixels(stored)
        return _npy_header(pixels.dtype, pixels.shape) + pixels.tobytes()


class ImageList(Rendered):
    """`padding` unused bytes; u32 count; that many u32 sizes; the items."""

    def __init__(self, name: str, item: RawBytes, padding: int) -> None:
        super().__init__(name, "tar")
        self.item = item
        self._padding = padding

    def items(self, read: Read, start: int, size: int) -> list[tuple[int, int]]:
        """Returns the start and size of each."""
        head = self._padding + 4
        require_header(size, head, "a list")
        count = int.from_bytes(read(start + self._padding, 4), "little")
        require_header(size, head + 4 * count, f"a list of {count} items")
        if count > MAX_LIST_ITEMS:
            raise MalformedError(f"it lists {count:,} items, and the limit is {MAX_LIST_ITEMS:,}")
        sizes = struct.unpack(f"<{count}I", read(start + head, 4 * count) if count else b"")
        *starts, stop = accumulate(sizes, initial=start + head + 4 * count)
        if stop != start + size:
            raise MalformedError(f"it has {size} bytes, but its items take {stop - start}")
        return list(zip(starts, sizes, strict=True))

    def measure(self, read: Read, start: int, size: int) -> int:
        sizes = [self.item.measure(read, *item) for item in self.items(read, start, size)]
        blocks = 2 + sum(1 + math.ceil(size / _TAR_BLOCK) for size in sizes)
        return _check_file_size(blocks * _TAR_BLOCK)

    def render(self, stored: bytes) -> bytes:
        import tarfile

        read = reader_of(stored)
        self.measure(read, 0, len(stored))
        parts = []
        for number, item in enumerate(self.items(read, 0, len(stored))):
            content = self.item.render(read(*item))
            member = tarfile.TarInfo(f"{number:06d}.{self.item.extension}")
            member.size = len(content)
            parts += [member.tobuf(tarfile.USTAR_FORMAT), content, bytes(-member.size % _TAR_BLOCK)]
        return b"".join([*parts, bytes(2 * _TAR_BLOCK)])

    def to_json(self, stored: bytes) -> bytes:
        read = reader_of(stored)
        items = self.items(read, 0, len(stored))
        return b"[%b]" % b",".join(self.item.to_json(read(*item)) for item in items)


def _check_file_size(file_size: int) -> int:
    if file_size > MAX_SHARD_BYTES:
        raise MalformedError(f"its file would have {file_size} bytes, and the limit is 4 GiB")
    return file_size
