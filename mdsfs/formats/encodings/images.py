"""Raw pixels, served as `.npy`, and lists of images, served as `.tar`. Pillow is not needed."""

import math
import struct
from functools import lru_cache
from itertools import accumulate

import numpy as np

from mdsfs.errors import MalformedError
from mdsfs.formats.encodings.arrays import reader_of
from mdsfs.formats.encodings.npy import npy_header
from mdsfs.formats.encodings.plain import RawBytes, Rendered, require_header
from mdsfs.formats.limits import MAX_LIST_ITEMS, MAX_SHARD_BYTES
from mdsfs.formats.model import Read

# For each of Pillow's modes: the dtype and the trailing axis that `np.asarray(image)` has.
_MODES: dict[bytes, tuple[str, tuple[int, ...]]] = {
    b"1": ("|b1", ()),
    **dict.fromkeys((b"L", b"P"), ("|u1", ())),
    **dict.fromkeys((b"LA", b"La", b"PA"), ("|u1", (2,))),
    **dict.fromkeys((b"RGB", b"YCbCr", b"LAB", b"HSV", b"BGR;24"), ("|u1", (3,))),
    **dict.fromkeys((b"RGBA", b"RGBa", b"RGBX", b"CMYK"), ("|u1", (4,))),
    **dict.fromkeys((b"I;16", b"I;16L", b"I;16N"), ("<u2", ())),
    b"I;16B": (">u2", ()),
    b"I": ("<i4", ()),
    b"F": ("<f4", ()),
}
_PIXELS_HEAD = struct.Struct("<III")
_LONGEST_MODE = max(map(len, _MODES))
_TAR_BLOCK = 512


class Pixels(Rendered):
    """u32 width, u32 height, u32 length of the mode; the mode; the rows of pixels.

    Mode `1` packs eight pixels into a byte, and starts each row on a new byte.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name, "npy")

    def _parse_header(self, read: Read, start: int, size: int) -> tuple[int, int, bytes]:
        head = read(start, min(size, _PIXELS_HEAD.size + _LONGEST_MODE))
        require_header(size, _PIXELS_HEAD.size, "an image")
        width, height, length = _PIXELS_HEAD.unpack_from(head)
        mode = head[_PIXELS_HEAD.size :][:length]
        if len(mode) != length or mode not in _MODES:
            raise MalformedError(f"its image mode, {mode!r}, is unknown")
        if size != (expected := _pixel_sizes(width, height, mode)[0]):
            raise MalformedError(
                f"it has {size} bytes, but a {width} by {height} image of mode {mode.decode()} "
                f"takes {expected}"
            )
        return width, height, mode

    def measure(self, read: Read, start: int, size: int) -> int:
        return _check_file_size(_pixel_sizes(*self._parse_header(read, start, size))[1])

    def render(self, stored: bytes) -> bytes:
        width, height, mode = self._parse_header(reader_of(stored), 0, len(stored))
        _, file_size, header = _pixel_sizes(width, height, mode)
        _check_file_size(file_size)
        pixels = memoryview(stored)[_PIXELS_HEAD.size + len(mode) :]
        if mode == b"1" and pixels:
            rows = np.frombuffer(pixels, np.uint8).reshape(height, -1)
            return header + np.unpackbits(rows, axis=1, count=width).tobytes()
        return header + pixels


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


@lru_cache(maxsize=1024)
def _pixel_sizes(width: int, height: int, mode: bytes) -> tuple[int, int, bytes]:
    """Returns an image's stored size, the size of its `.npy` file, and that file's header."""
    typestr, channels = _MODES[mode]
    dtype, shape = np.dtype(typestr), (height, width, *channels)
    header = npy_header(dtype, shape)
    unpacked = math.prod(shape) * dtype.itemsize
    packed = height * ((width + 7) // 8) if mode == b"1" else unpacked
    return _PIXELS_HEAD.size + len(mode) + packed, len(header) + unpacked, header


def _check_file_size(file_size: int) -> int:
    if file_size > MAX_SHARD_BYTES:
        raise MalformedError(f"its file would have {file_size} bytes, and the limit is 4 GiB")
    return file_size
