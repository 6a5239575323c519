"""Reads a sample or a packed row from a live mount, by its number in a batch's `__index__`."""

import json
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgspec
from numpy.typing import NDArray

from mdsfs.cli.paths.steps import MountPath, PathStep
from mdsfs.cli.sample import Document, Sample, array_in, check_number, describe_file, token_ids_in
from mdsfs.dataset.origins import SampleOrigin
from mdsfs.errors import MdsfsError
from mdsfs.formats.facts import TokenizerFacts
from mdsfs.relay.protocol import BUCKET
from mdsfs.views.hidden import ORIGINS


@dataclass(frozen=True, slots=True)
class _FileValue:
    column: str
    encoding: str
    extension: str
    content: bytes
    """The file in `samples/`."""
    in_row: object

    def as_text(self) -> tuple[str, str]:
        return describe_file(self.encoding, self.extension, self.content)

    def as_json(self) -> object:
        return self.in_row

    def token_ids(self) -> NDArray[Any] | None:
        is_tokens = self.extension == "npy" and self.encoding != "pil"
        return token_ids_in(array_in(self.content)) if is_tokens else None


def read_mounted_sample(path: MountPath, number: int) -> Sample:
    """`__index__` has the packing's row numbers or, with no packing, the mount's."""
    numbered = path.last("packed")
    is_packed = numbered is not path.top
    check_number(number, numbered.description["num_samples"], "row" if is_packed else "sample")
    try:
        row = json.loads(_numbered(numbered.folder / "rows", number).read_bytes())
        values = [
            _value(numbered, column, number, row[column])
            for column in path.steps[-1].description["columns"]
            if column in row
        ]
    except OSError as error:
        raise MdsfsError(
            f"cannot read {error.filename}: {error.strerror}. `mdsfs status {path.top.folder}` "
            "says why, and `mdsfs show SOURCE...` also shows a malformed sample"
        ) from None
    if not is_packed:
        source = bisect_right(list(accumulate(path.top.description["source_counts"])), number)
        alone = PathStep(path.top.folder / f"select/sources={source}", "select")
        return Sample(number, values, _origin(path, number), _tokenizer(alone))
    spans = zip(row["documents"], row["lengths"], strict=True)
    documents = [Document(_origin(path, n), size) for n, size in spans]
    return Sample(number, values, None, _tokenizer(numbered), documents)


def _tokenizer(step: PathStep) -> TokenizerFacts | None:
    facts = step.description["tokenizer"]
    return msgspec.convert(facts, TokenizerFacts) if facts else None


def _value(step: PathStep, column: str, number: int, in_row: object) -> _FileValue:
    facts = step.description["columns"][column]
    if in_row is None:  # A null may have no file.
        return _FileValue(column, facts["encoding"], "json", b"null", None)
    file: Path = step.folder / facts["path"].format(bucket=number // BUCKET, index=number)
    return _FileValue(column, facts["encoding"], file.suffix[1:], file.read_bytes(), in_row)


def _origin(path: MountPath, sample: int) -> SampleOrigin:
    content = _numbered(path.top.folder / ORIGINS, sample).read_bytes()
    return msgspec.json.decode(content, type=SampleOrigin)


def _numbered(folder: Path, number: int) -> Path:
    return folder / f"{number // BUCKET:06d}/{number:010d}.json"
