"""Decodes the values that a batch file holds as they are stored. A bad one is a ValueError."""

import json
import struct
from typing import Any

import numpy as np
import torch

# For each of Pillow's modes: the dtype and the trailing axis that `np.asarray(image)` has.
_MODES: dict[str, tuple[str, tuple[int, ...]]] = {
    **dict.fromkeys(("L", "P"), ("u1", ())),
    **dict.fromkeys(("LA", "La", "PA"), ("u1", (2,))),
    **dict.fromkeys(("RGB", "YCbCr", "LAB", "HSV", "BGR;24"), ("u1", (3,))),
    **dict.fromkeys(("RGBA", "RGBa", "RGBX", "CMYK"), ("u1", (4,))),
    **dict.fromkeys(("I;16", "I;16L", "I;16N"), ("<u2", ())),
    "I;16B": (">u2", ()),
    "I": ("<i4", ()),
    "F": ("<f4", ()),
}

# The tags of LitData's binary form of JSON. No JSON text begins with a byte up to `_RECORDS`.
_TEXT, _STRINGS, _MAPPING, _RECORDS = 0, 1, 5, 6
_LISTS = {2: "q", 3: "d", 4: "?"}
_NUMBERS = {8: "q", 18: "q", 9: "d", 19: "d", 10: "?", 20: "?"}
_STRING, _NULL = (7, 17), (11, 16)


def decode_text(stored: memoryview) -> str:
    return str(stored, "utf-8")


def decode_json(stored: memoryview) -> Any:
    if not stored or stored[0] > _RECORDS:
        return json.loads(str(stored, "utf-8"))
    reader = _Reader(stored)
    value = reader.json_value()
    if reader.rest():
        raise ValueError("there are bytes after its end")
    return value


def decode_image(stored: memoryview) -> torch.Tensor:
    """u32 width | u32 height | u32 length of the mode | the mode | the rows of pixels."""
    reader = _Reader(stored)
    width, height = reader.numbers("I", 2)
    mode = reader.string()
    if mode == "1":  # Eight pixels share a byte, and each row starts on a new byte.
        rows = np.frombuffer(reader.rest(), np.uint8).reshape(height, (width + 7) // 8)
        return torch.from_numpy(np.unpackbits(rows, axis=1, count=width).view(np.bool_))
    if mode not in _MODES:
        raise ValueError(f"its image mode, {mode!r:.20}, is unknown")
    dtype, channels = _MODES[mode]
    pixels = np.frombuffer(reader.rest(), dtype).reshape(height, width, *channels)
    return torch.from_numpy(pixels.astype(pixels.dtype.newbyteorder("=")))


class _Reader:
    """Counts and lengths are u32, and a string is its length and then UTF-8."""

    def __init__(self, stored: memoryview) -> None:
        self._stored = stored
        self._position = 0

    def rest(self) -> memoryview:
        return self._stored[self._position :]

    def numbers(self, code: str, count: int = 1) -> list[Any]:
        layout = f"<{count}{code}"
        try:
            numbers = struct.unpack_from(layout, self._stored, self._position)
        except struct.error:
            raise ValueError("it is cut short") from None
        self._position += struct.calcsize(layout)
        return list(numbers)

    def count(self) -> int:
        return int(self.numbers("I")[0])

    def string(self) -> str:
        return str(self.numbers("s", self.count())[0], "utf-8")

    def json_value(self) -> Any:
        (tag,) = self.numbers("B")
        if tag in _STRING:
            return self.string()
        if tag in _NULL:
            return None
        if tag in _NUMBERS:
            return self.numbers(_NUMBERS[tag])[0]
        if tag in _LISTS:
            return self.numbers(_LISTS[tag], self.count())
        if tag == _TEXT:
            return json.loads(self.string())
        if tag == _STRINGS:
            return [self.string() for _ in range(self.count())]
        if tag == _MAPPING:
            return {self.string(): self.json_value() for _ in range(self.count())}
        if tag == _RECORDS:
            records, keys = self.count(), [self.string() for _ in range(self.count())]
            if keys:
                return [{key: self.json_value() for key in keys} for _ in range(records)]
        raise ValueError(f"it has the tag {tag} where a value should be")
