"""A folder of a mount. It is read a file at a time, since batches do not keep a plan's order."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mdsfs.convert.inputs.model import Advance, Block, Reading, Record, RecordError, digest
from mdsfs.errors import DatasetError

DESCRIPTION = "dataset.json"
_BUCKET = 10_000
_MEASURED_SAMPLES = 32
_BYTES_BY_EXTENSION = {".jpg": "jpeg", ".png": "png", ".pkl": "pkl"}


class _Column(NamedTuple):
    path: str
    """A format string, as in dataset.json."""
    encoding: str
    parse: Callable[[bytes], Any]


class Mounted:
    can_split = True
    typed_by = 1

    def __init__(self, folder: Path) -> None:
        self._folder, self.name = folder, str(folder)
        try:
            facts = json.loads((folder / DESCRIPTION).read_bytes())
            self._count: int = facts["num_samples"]
            self._columns = {name: _column(found) for name, found in facts["columns"].items()}
            # A plan has the fingerprint of the folder above it.
            self.version = digest([facts["fingerprint"], facts.get("plan")])
        except (ValueError, KeyError, TypeError):
            raise DatasetError(f"{folder / DESCRIPTION} is not that of a mount") from None
        first = range(min(self._count, _MEASURED_SAMPLES))
        paths = [_path(folder, column, n) for column in self._columns.values() for n in first]
        measured = sum(os.path.getsize(path) for path in paths if os.path.exists(path))
        self._sample_bytes = 1 + measured // max(len(first), 1)
        self.size = self._count * self._sample_bytes

    def blocks(self, span: range, reading: Reading, advance: Advance) -> Iterator[Block]:
        columns = {n: c for n, c in self._columns.items() if n in (reading.columns or ())}
        columns = columns or self._columns
        encodings = {name: column.encoding for name, column in columns.items()}
        samples = range(span.start // self._sample_bytes, span.stop // self._sample_bytes)
        step = max(reading.block_bytes // self._sample_bytes, 1)
        for start in range(0, len(samples), step):
            numbers = samples[start : start + step]
            advance(len(numbers) * self._sample_bytes)
            yield Block(len(numbers), partial(_records, self._folder, columns, numbers), encodings)

    def place(self, span: range, number: int) -> str:
        return f"{self.name}, sample {span.start // self._sample_bytes + number}"


def _column(facts: Mapping[str, Any]) -> _Column:
    """Keeps an MDS encoding, and finds the one that matches LitData's or a packing's."""
    path, name, dtype = facts["path"], facts["encoding"], facts.get("dtype", "")
    extension = os.path.splitext(path)[1]
    if name == "pil" or name.startswith(("list[", "jpeg_array", "jpegarray")):
        stored = path.replace("samples/", "values/", 1).removesuffix(extension) + ".bin"
        return _Column(stored, name, bytes)
    if extension == ".npy":
        shape = ",".join(map(str, facts.get("shape", ())))
        return _Column(path, ":".join(filter(None, ["ndarray", dtype, shape])), _load_array)
    if extension == ".json":
        is_number = dtype not in ("", "bool")
        return _Column(
            path, (name if name == "int" else dtype) if is_number else "json", json.loads
        )
    if extension == ".txt":
        return _Column(path, name if name.startswith("str_") else "str", bytes.decode)
    return _Column(path, _BYTES_BY_EXTENSION.get(extension, "bytes"), bytes)


def _load_array(content: bytes) -> Any:
    return np.load(BytesIO(content))


def _path(folder: Path, column: _Column, number: int) -> str:
    return f"{folder}/{column.path.format(bucket=number // _BUCKET, index=number)}"


def _records(folder: Path, columns: Mapping[str, _Column], numbers: range) -> Iterator[Record]:
    for number in numbers:
        record = {}
        for name, column in columns.items():
            try:
                with open(_path(folder, column, number), "rb", 0) as file:
                    record[name] = column.parse(file.read())
            except FileNotFoundError:
                # A sample may lack a column, which must not be confused with a mount that is gone.
                if not (folder / DESCRIPTION).exists():
                    raise RecordError("the mount is gone. Mount it again") from None
            except (OSError, ValueError) as error:
                raise RecordError(
                    f"{name!r} cannot be read ({error}). See `mdsfs status`"
                ) from None
        yield record
