"""A tar file in which the members that share a key make a sample."""

import io
import re
import tarfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from mdsfs.convert.inputs.json_lines import parse
from mdsfs.convert.inputs.model import Advance, Block, Reading, Record, RecordError
from mdsfs.convert.inputs.stored_file import OneFile
from mdsfs.convert.inputs.streams import as_file, content, is_compressed
from mdsfs.formats.file_listing import MAX_FILE_BYTES
from mdsfs.stores.chunks import CHUNK_BYTES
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


class _Sample(NamedTuple):
    key: str
    members: dict[str, tuple[int, int]]
    """For each ending, where its bytes start and stop in the tar file."""


class WebDataset(OneFile):
    can_split = False
    typed_by = 16

    def blocks(self, span: range, reading: Reading, advance: Advance) -> Iterator[Block]:
        with ExitStack() as files:
            # Of a plain local file we read only the headers, and leave the rest to the workers.
            if in_place := self._file.is_local and not is_compressed(self._file):
                tape = _Tape(files.enter_context(open(self.name, "rb", 4096)), in_place)
            else:
                tape = _Tape(as_file(content(self._file, advance)), in_place)

            def block(samples: list[_Sample]) -> Block:
                part = range(tape.start, max(stop for _, stop in samples[-1].members.values()))
                read = (
                    partial(self._file.read, part) if in_place else partial(bytes, tape.cut(part))
                )
                tape.start = part.stop
                advance(len(part) * in_place)
                endings = {ending for sample in samples for ending in sample.members}
                encodings = {e: "json" for e in endings if _decoder(e) is parse}
                records = partial(_records, read, part.start, samples, reading.columns)
                return Block(len(samples), records, encodings)

            samples: list[_Sample] = []
            try:
                for sample in _samples(_members(tape)):
                    samples.append(sample)
                    if max(sample.members.values())[1] - tape.start >= reading.plain_block_bytes:
                        yield block(samples)
                        samples = []
            except RecordError:
                # The caller counts the samples that it got, to name the one at fault.
                yield from map(block, filter(None, [samples]))
                raise
            yield from map(block, filter(None, [samples]))

    def place(self, span: range, number: int) -> str:
        return f"{self.name}, sample {number}"


class _Tape:
    """What tarfile reads. It seeks only forwards, so a download can serve too."""

    def __init__(self, file: IO[bytes], in_place: bool) -> None:
        self._file, self._in_place = file, in_place
        self._kept = bytearray()
        """The bytes of a download, from `start` on."""
        self.start, self.last = 0, b""
        self.tell = file.tell

    def read(self, size: int) -> bytes:
        self.last = self._file.read(size)
        if not self._in_place:
            self._kept += self.last
        return self.last

    def seek(self, position: int) -> None:
        if self._in_place:
            self._file.seek(position)
        else:
            self.read(position - self.tell())

    def cut(self, part: range) -> bytearray:
        taken = self._kept[: len(part)]
        del self._kept[: len(part)]
        return taken


def _members(tape: _Tape) -> Iterator[tarfile.TarInfo]:
    try:
        tar = tarfile.TarFile(fileobj=tape, encoding="utf-8")  # type: ignore[arg-type]
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            if member.size > MAX_FILE_BYTES:
                raise RecordError(f"{member.name!r} is over the limit of 1 GiB for one sample")
            if not (member.isdir() or _is_note(member.name)):
                yield member
    except tarfile.TarError as error:
        raise RecordError(f"it is not a whole tar file ({error}). Get an undamaged copy") from None
    # tarfile takes a cut or a damaged header for the end.
    if tape.last != bytes(tarfile.BLOCKSIZE):
        raise RecordError("the tar file is cut short or damaged here. Get an undamaged copy")
    while rest := tape.read(CHUNK_BYTES):
        if rest.strip(b"\0"):
            raise RecordError("more follows the tar file's end. Give each tar file on its own")


def _samples(members: Iterator[tarfile.TarInfo]) -> Iterator[_Sample]:
    sample, earlier = None, dict[str, Any]()
    for member in members:
        name, found = member.name, _NAME.fullmatch(member.name)
        if not (found and sample and found[1] == sample.key):
            if sample:
                yield _checked(sample)
            if not found:
                raise RecordError(f"{name!r} has no ending to name a column. Unpack it for --files")
            sample = _Sample(found[1], {})
        ending = found[2].lower()
        if not member.isreg() or member.issparse():
            raise RecordError(f"{name!r} is not a plain file. Use `tar -h --hard-dereference`")
        if ending in sample.members:
            raise RecordError(f"the tar file has {name!r} twice")
        if not sample.members and ending not in earlier.get(sample.key, [ending]):
            raise RecordError(f"{name!r} is apart from the rest of its key. Use `tar --sort=name`")
        if len(earlier) < _WATCHED_KEYS:
            earlier[sample.key] = sample.members
        sample.members[ending] = member.offset_data, member.offset_data + member.size
    if sample:
        yield _checked(sample)


def _checked(sample: _Sample) -> _Sample:
    if len(sample.members) == 1:
        name = f"{sample.key}.{next(iter(sample.members))}"
        if is_parquet(name) or name.endswith((".csv", ".tsv", ".tar")) or ".jsonl" in name:
            raise RecordError(f"{name!r} is a file of records, not a sample. Unpack the tar file")
    return sample


def _decoder(ending: str) -> Callable[[bytes], Any]:
    return _DECODERS.get(ending.rpartition(".")[2], bytes)


def _records(
    read: Callable[[], bytes],
    offset: int,
    samples: Sequence[_Sample],
    wanted: Collection[str] | None,
) -> Iterator[Record]:
    data = read()
    for key, members in samples:
        record: Record = {KEY: key}
        for ending, (start, stop) in members.items():
            decode = _decoder(ending) if wanted is None or ending in wanted else bytes
            try:
                record[ending] = decode(data[start - offset : stop - offset])
            except (RecordError, ValueError, EOFError) as error:
                raise RecordError(f"{f'{key}.{ending}'!r} cannot be read: {error}") from None
        yield record
