"""What the real writers are given, and so what a mount must show. It needs only numpy."""

from decimal import Decimal
from pathlib import Path

import numpy as np

ROWS = 5
PASSWORD = "correct horse é"
NUMBERS = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()  # noqa: SIM905
DTYPES = [*NUMBERS, "complex64", "complex128", "bool"]
JPEG = Path(__file__).with_name("input.jpg")


class Tensor(np.ndarray):
    """An array that the writer gets as a torch tensor."""


class Pixels(np.ndarray):
    """An array that the writer gets as a PIL image."""


class Jpeg:
    """`JPEG`, which the writer gets as an opened image."""


def array(dtype, row, *shape):
    values = (np.arange(np.prod(shape, dtype=int)).reshape(shape) * 7 + row) % 101
    if dtype == "bool":
        return values % 2 == 0
    return np.array(values * (0.5 + 1j) if "complex" in dtype else values).astype(dtype)


def text(row):
    return ["plain", "", 'é😀 "quoted" \\', " x ", "ü"][row]


def integer(row):
    """As text, the third takes as many bytes as an int64 does."""
    return [7, -(2**63), 12345678, 2**63 - 1, 0][row]


def pytree(row):
    return {
        "int": integer(row),
        "float": row / 3,
        "bool": row % 2 == 0,
        "str": text(row),
        "bytes": bytes(range(row)),
        "set": {row},
        "pil": array("uint8", row, 2, 1 + row, 3).view(Pixels),
        "jpeg": Jpeg(),
        **{f"flat_{d}": array(d, row, 1 + row) for d in DTYPES},
        **{f"grid_{d}": array(d, row, 2, 1 + row % 2) for d in DTYPES},
        **{f"vector_{d}": array(d, row, 1 + row).view(Tensor) for d in DTYPES},
        **{f"tensor_{d}": array(d, row, 2, 1 + row % 2).view(Tensor) for d in DTYPES},
    }


def labelled(row):
    """Nothing here shows whether its ints are text. Old releases store a path as its file."""
    return {"label": integer(row), "x": array("float32", row, 2, 2).view(Tensor), "file": JPEG}


def tokens(row):
    return {"tokens": array("int32", row, 1 + row).view(Tensor)}


def lone_tensor(row):
    return {"value": array("int16", row, 1 + row, 2).view(Tensor)}


def secret(row):
    return {"id": integer(row), "text": text(row), "ids": array("int64", row, 1 + row)}


def record(row):
    return {"id": integer(row), "score": [0.1, 1e300, -0.0, 2.5, 3.0][row], "text": text(row)}


def none_first(row):
    return {"id": row, "text": text(row) if row % 2 else None}


def table(row):
    return record(row) | {"ids": array("int32", row, row), "blob": bytes(range(row))}


def mds(row):
    """A value under the name of each encoding."""
    return {
        "bytes": bytes(range(row)),
        "str": text(row),
        "int": integer(row),
        "json": {"é": [row, None, 0.5]},
        "pkl": {row},
        "pil": array("uint8", row, 2, 1 + row, 3).view(Pixels),
        "png": array("uint8", row, 2, 1 + row, 3).view(Pixels),
        "jpeg": Jpeg(),
        "str_int": integer(row) * 1000,
        "str_float": row / 3,
        "str_decimal": Decimal("1.10") ** row,
        "ndarray": array(NUMBERS[2 * row], row, 2, 1 + row),
        **{d: array(d, row, 1)[0] for d in NUMBERS},
        **{f"ndarray:{d}": array(d, row, 1 + row) for d in NUMBERS},
        **{f"ndarray:{d}:2,3": array(d, row, 2, 3) for d in NUMBERS},
    }
