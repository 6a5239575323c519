"""A folder of a mount. Plain columns are read from batch files, and the rest a file at a time."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from mdsfs.convert.inputs.model import (
    Advance,
    Block,
    Input,
    Member,
    Reading,
    Record,
    RecordError,
    digest,
)
from mdsfs.convert.inputs.tokens import Tokens
from mdsfs.errors import DatasetError
from mdsfs.formats.encodings.numbers import NUMBER_DTYPES
from mdsfs.formats.facts import UNKNOWN_VOCABULARY, TokenizerFacts, common_facts

DESCRIPTION = "dataset.json"
_BUCKET = 10_000
_MEASURED_SAMPLES = 32
_BATCH_BYTES, _MAX_BATCH_SIZE = 1 << 20, 1024
_TENSOR_DTYPES = {f"{n[0].upper()}{8 * np.dtype(n).itemsize}": n for n in NUMBER_DTYPES}
_TENSOR_DTYPES["BOOL"] = "bool"
_BYTES_BY_EXTENSION = {".jpg": "jpeg", ".png": "png", ".pkl": "pkl"}


class _Column(NamedTuple):
    path: str
    """A format string, as in dataset.json."""
    encoding: str
    parse: Callable[[bytes], Any]
    in_batches: bool = False
    """Whether a batch holds its values under the column's own name, with nothing lost."""


class _MountedSource(NamedTuple):
    """A source as one folder of a mount shows it."""

    url: str
    identity: str
    version: str


class Mounted:
    can_split = True
    typed_by = 1

    def __init__(self, folder: Path) -> None:
        self._folder, self.name = folder, str(folder)
        try:
            facts = json.loads((folder / DESCRIPTION).read_bytes())
            self._count: int = facts["num_samples"]
            self._columns = {
                name: _column(found)._replace(in_batches=_is_plain(name, found, facts["format"]))
                for name, found in facts["columns"].items()
            }
            lanes = (facts.get("plan") or {}).get("lanes", 1)
            # A plan has the fingerprint of the folder above it.
            self.version = digest([facts["fingerprint"], facts.get("plan")])
            self.tokenizer = msgspec.convert(facts.get("tokenizer"), TokenizerFacts | None)
            self.origin: tuple[str, ...] | None = None
            """As `Facts.made_from`, if this is the top of the mount."""
            if (folder / "status.json").exists():
                content = facts.get("content_fingerprints", [None])  # A mount of 0.3.0 has none.
                self.origin = facts["fingerprint"], ",".join(content) if all(content) else ""
            unshuffled, above = facts, folder.resolve()
            while unshuffled.get("plan"):
                above = above.parents[1]
                unshuffled = json.loads((above / DESCRIPTION).read_bytes())
            self.why_no_tokens: str = unshuffled.get("absent", {}).get("tokens", "")
            top = next(p for p in (above, *above.parents) if (p / "status.json").exists())
            urls = [one["url"] for one in json.loads((top / DESCRIPTION).read_bytes())["sources"]]
        except (ValueError, KeyError, TypeError, StopIteration, msgspec.ValidationError):
            raise DatasetError(f"{folder / DESCRIPTION} is not that of a mount") from None
        # One mount point serves one dataset after another, so its path does not name an input.
        steps = folder.resolve().relative_to(top)
        self.members: Sequence[Member] = [
            _MountedSource(self.name, f"{url}//{steps}", self.version) for url in urls
        ]
        first = range(min(self._count, _MEASURED_SAMPLES))
        paths = [_path(folder, column, n) for column in self._columns.values() for n in first]
        measured = sum(os.path.getsize(path) for path in paths if os.path.exists(path))
        self._sample_bytes = 1 + measured // max(len(first), 1)
        self.size = self._count * self._sample_bytes
        # A batch comes from one lane, so with several lanes only batches of one keep the order.
        fitting = min(max(_BATCH_BYTES // self._sample_bytes, 1), _MAX_BATCH_SIZE)
        self._batch_size = fitting if lanes == 1 else 1

    def blocks(self, span: range, reading: Reading, advance: Advance) -> Iterator[Block]:
        columns = {n: c for n, c in self._columns.items() if n in (reading.columns or ())}
        columns = columns or self._columns
        encodings = {name: column.encoding for name, column in columns.items()}
        if names := [n for n in columns if encodings[n].startswith("ndarray:bfloat16")]:
            raise DatasetError(
                f"MDS has no bfloat16: mount the dataset without --column-dtype for {names[0]!r}, "
                "so that its bits are copied as they are stored"
            )
        samples = range(span.start // self._sample_bytes, span.stop // self._sample_bytes)
        step = max(reading.block_bytes // self._sample_bytes, 1)
        step -= step % self._batch_size if step > self._batch_size else 0
        read = partial(_records, self._folder, columns, self._batch_size)
        for start in range(samples.start // step * step, samples.stop, step):
            numbers = range(max(start, samples.start), min(start + step, samples.stop))
            advance(len(numbers) * self._sample_bytes)
            yield Block(len(numbers), partial(read, numbers), encodings)

    def place(self, span: range, number: int) -> str:
        return f"{self.name}, sample {span.start // self._sample_bytes + number}"


def tokenizer_of(inputs: Sequence[Input]) -> TokenizerFacts | None:
    """What holds for the `input_ids` of all the inputs. Refuses those that must not be merged."""
    for source in inputs:
        if isinstance(source, Mounted) and "vocabularies" in source.why_no_tokens:
            raise DatasetError(f"{source.name}: {source.why_no_tokens}")
    each = [source.tokenizer if isinstance(source, Mounted | Tokens) else None for source in inputs]
    vocabularies = {f.vocabulary: one.name for one, f in zip(inputs, each, strict=True) if f}
    vocabularies.pop(UNKNOWN_VOCABULARY, None)
    ends = {(f and f.bos, f and f.eos): one.name for one, f in zip(inputs, each, strict=True)}
    for found, difference in (
        (vocabularies, "their tokenizers"),
        (ends, "the bos or eos they store"),
    ):
        if len(found) > 1:
            first, second, *_ = found.values()
            raise DatasetError(
                f"{first} and {second} differ in {difference}: convert each into its own folder"
            )
    return common_facts(each)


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


def _is_plain(name: str, facts: Mapping[str, Any], dataset_format: str) -> bool:
    as_stored = ["str", "bytes", "jpeg", "png", "pkl", *["json"] * (dataset_format == "mds")]
    may_be_renamed = "." in name or name.startswith("__")
    is_typed = (
        facts["dtype"] in NUMBER_DTYPES if "dtype" in facts else facts["encoding"] in as_stored
    )
    return is_typed and not may_be_renamed


def _load_array(content: bytes) -> Any:
    return np.load(BytesIO(content))


def _path(folder: Path, column: _Column, number: int) -> str:
    return f"{folder}/{column.path.format(bucket=number // _BUCKET, index=number)}"


def _records(
    folder: Path, columns: Mapping[str, _Column], batch_size: int, numbers: range
) -> Iterator[Record]:
    for number in numbers:
        batch, row = divmod(number, batch_size)
        if not row or number == numbers.start:
            wanted = {name for name, column in columns.items() if column.in_batches}
            tensors = _read_batch(folder, batch_size, batch) if wanted else {}
            batched = {n for n in wanted if n in tensors and f"{n}.present" not in tensors}
        record = {}
        for name, column in columns.items():
            try:
                if name in batched:
                    record[name] = _value(tensors, name, column, row)
                    continue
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


def _read_batch(folder: Path, size: int, number: int) -> dict[str, NDArray[Any]]:
    """Gives no tensors if that fails. The samples' own files then tell which is at fault."""
    name = f"size={size},shapes=true/{number // _BUCKET:06d}/{number:010d}.safetensors"
    try:
        content = bytearray((folder / "batches" / name).read_bytes())
    except OSError:
        return {}
    start = 8 + int.from_bytes(content[:8], "little")
    return {
        name: np.ndarray(facts["shape"], dtype, content, start + facts["data_offsets"][0])
        for name, facts in json.loads(content[8:start]).items()
        if (dtype := _TENSOR_DTYPES.get(facts.get("dtype")))
    }


def _value(tensors: Mapping[str, NDArray[Any]], name: str, column: _Column, row: int) -> Any:
    offsets, shapes = tensors.get(f"{name}.offsets"), tensors.get(f"{name}.shapes")
    value = tensors[name][row if offsets is None else slice(offsets[row], offsets[row + 1])]
    if shapes is not None:
        return value.reshape([length for length in shapes[row].tolist() if length >= 0])
    if column.parse is _load_array:
        return value
    return column.parse(value.tobytes()) if value.ndim else value.item()
