"""A tar file in which the members that share a key make a sample."""

import io
import re
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from mdsfs.convert.inputs.extents import MIN_BYTES, Extent, read_extents
from mdsfs.convert.inputs.json_lines import parse
from mdsfs.convert.inputs.model import Advance, Block, Reading, Record, RecordError
from mdsfs.convert.inputs.stored_file import InputFile, OneFile
from mdsfs.convert.inputs.streams import as_file, content, is_compressed
from mdsfs.convert.inputs.tar_members import Member, Tape, members_of
from mdsfs.formats.file_listing import MAX_FILE_BYTES
from mdsfs.formats.model import bounds_of
from mdsfs.stores.file_names import is_parquet

KEY = "__key__"

_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
# webdataset keeps notes under __names__, and the tar of macOS keeps attributes under ._names.
_is_note = re.compile(
    r"__[^/]*__(/.*)?|(.*/)?(\._[^/]*|\.DS_Store|(README|LICENSE)(\.md)?)", re.DOTALL
).fullmatch
_WATCHED_KEYS = 100_000
"""A tar file that is out of order shows it early, so only its first keys are remembered."""
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["txt", "text", "transcript"], bytes.decode),
    **dict.fromkeys(["cls", "cls2", "index", "inx"], int),
    **dict.fromkeys(["json", "jsn"], parse),
    "npy": lambda data: np.load(io.BytesIO(data)),
}


_Span = tuple[int, int]
"""Where bytes start and stop in the tar file."""
_Sample = tuple[str, dict[str, _Span]]
"""A key, and the content of each of its endings."""
_Read = Callable[[Sequence[_Span]], Iterator[bytes]]


class WebDataset(OneFile):
    can_split = False
    typed_by = 16

    def blocks(self, span: range, reading: Reading, advance: Advance) -> Iterator[Block]:
        with ExitStack() as files:
            # Of a plain local file we read only the headers, and leave the rest to the workers.
            if in_place := self._file.is_local and not is_compressed(self._file):
                tape = Tape(files.enter_context(open(self.name, "rb", 4096)), in_place)
            else:
                tape = Tape(as_file(content(self._file, advance)), in_place)

            def block(samples: list[_Sample]) -> Block:
                part = range(tape.start, max(samples[-1][1].values())[1])
                endings = {ending for _, members in samples for ending in members}
                encodings = {e: "json" for e in endings if _decoder(e) is parse}
                read: _Read = partial(_read_spans, self._file)
                if not in_place:
                    read = partial(_slices, tape.cut(part), part.start)
                records = partial(_records, read, samples, reading.columns)
                tape.start = part.stop
                if not in_place:
                    return Block(len(samples), records, encodings)
                advance(len(part))
                return Block(len(samples), records, encodings, files=[self._file], leaving=records)

            samples: list[_Sample] = []
            try:
                for sample in _samples(members_of(tape)):
                    samples.append(sample)
                    if max(sample[1].values())[1] - tape.start >= reading.plain_block_bytes:
                        yield block(samples)
                        samples = []
            except RecordError:
                # The caller counts the samples that it got, to name the one at fault.
                yield from map(block, filter(None, [samples]))
                raise
            yield from map(block, filter(None, [samples]))

    def place(self, span: range, number: int) -> str:
        return f"{self.name}, sample {number}"


def _samples(members: Iterator[Member]) -> Iterator[_Sample]:
    key, spans, earlier = "", dict[str, _Span](), dict[str, Any]()
    for name, is_plain, start, size in members:
        if size > MAX_FILE_BYTES:
            raise RecordError(f"{name!r} is over the limit of 1 GiB for one sample")
        if _is_note(name):
            continue
        if not (found := _NAME.fullmatch(name)) or found[1] != key:
            if spans:
                yield _checked(key, spans)
            if not found:
                raise RecordError(f"{name!r} has no ending to name a column. Unpack it for --files")
            key, spans = found[1], {}
        ending = found[2].lower()
        if not is_plain:
            raise RecordError(f"{name!r} is not a plain file. Use `tar -h --hard-dereference`")
        if ending in spans:
            raise RecordError(f"the tar file has {name!r} twice")
        if not spans and ending not in earlier.get(key, [ending]):
            raise RecordError(f"{name!r} is apart from the rest of its key. Use `tar --sort=name`")
        if len(earlier) < _WATCHED_KEYS:
            earlier[key] = spans
        spans[ending] = start, start + size
    if spans:
        yield _checked(key, spans)


def _checked(key: str, spans: dict[str, _Span]) -> _Sample:
    if len(spans) == 1:
        name = f"{key}.{next(iter(spans))}"
        if is_parquet(name) or name.endswith((".csv", ".tsv", ".tar")) or ".jsonl" in name:
            raise RecordError(f"{name!r} is a file of records, not a sample. Unpack the tar file")
    return key, spans


def _decoder(ending: str) -> Callable[[bytes], Any]:
    return _DECODERS.get(ending.rpartition(".")[2], bytes)


def _slices(data: bytes, offset: int, spans: Sequence[_Span]) -> Iterator[bytes]:
    return (data[start - offset : stop - offset] for start, stop in spans)


def _read_spans(file: InputFile, spans: Sequence[_Span]) -> Iterator[bytes]:
    starts, stops = np.array(spans, np.int64).reshape(-1, 2).T
    bounds = bounds_of(sizes := stops - starts)
    data = np.empty(bounds[-1], np.uint8).data
    read_extents([file], np.column_stack([0 * starts, starts, sizes, bounds[:-1]]), data)
    return (bytes(data[start:stop]) for start, stop in pairwise(bounds.tolist()))


def _records(
    read: _Read,
    samples: Sequence[_Sample],
    wanted: Collection[str] | None,
    left: Container[str] = (),
) -> Iterator[Record]:
    endings = {ending for _, members in samples for ending in members}
    decoders = {e: _decoder(e) if wanted is None or e in wanted else bytes for e in endings}
    unread = {ending for ending in endings if ending in left and decoders[ending] is bytes}

    def is_left(ending: str, span: _Span) -> bool:
        return ending in unread and span[1] - span[0] >= MIN_BYTES

    contents = read([m[1] for _, members in samples for m in members.items() if not is_left(*m)])
    for key, members in samples:
        record: Record = {KEY: key}
        for ending, span in members.items():
            if is_left(ending, span):
                record[ending] = Extent(0, span[0], span[1] - span[0])
                continue
            try:
                record[ending] = decoders[ending](next(contents))
            except (RecordError, ValueError, EOFError) as error:
                raise RecordError(f"{f'{key}.{ending}'!r} cannot be read: {error}") from None
        yield record
