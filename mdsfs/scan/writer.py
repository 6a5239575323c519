"""A scan or a key index while it is being written. A later run resumes where this one stopped."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO

import msgspec

from mdsfs.scan.file_format import (
    Header,
    Notes,
    ScanError,
    ScanFile,
    Summary,
    encode_closing,
    encode_opening,
    json_frame,
)
from mdsfs.scan.measure import combine


class ScanWriter:
    """Appends to `file`. Nothing is synced on the way, as a torn record fails its checksum."""

    def __init__(self, file: IO[bytes], header: Header, magic: bytes) -> None:
        self._file = file
        self._header = header
        self._magic = magic
        self.notes: dict[int, Notes] = {}
        self._starts: dict[int, int] = {}
        self._size = 0
        with contextlib.suppress(ScanError):
            self._resume(ScanFile.of(file, magic))
        file.truncate(self._size)
        if not self._size:
            self._append(encode_opening(header, magic))

    def add(self, notes: Notes, frames: bytes) -> None:
        start = self._size
        self._append(json_frame(notes) + frames)
        self._note(notes, start)

    def keep_only(self, is_current: Callable[[Notes], bool]) -> None:
        self.notes = {shard: notes for shard, notes in self.notes.items() if is_current(notes)}

    def payloads(self, column: str) -> Iterator[tuple[int, bytes]]:
        """Yields each shard that has a frame for this column, with the frame's payload."""
        file = ScanFile.of(self._file, self._magic)
        for shard, notes in self.notes.items():
            if column in notes.sized:
                yield shard, file.column_payload(self._starts[shard], column)

    def tags(self) -> list[str]:
        return [self.notes[shard].tag for shard in range(self._header.num_shards)]

    def scan_summary(self, token_columns: Mapping[str, object]) -> Summary:
        shards = range(self._header.num_shards)
        return Summary(
            records=[self._starts[k] for k in shards],
            tags=self.tags(),
            tokens={
                name: combine([n.tokens[name] for n in self.notes.values() if name in n.tokens])
                for name in token_columns
            },
            token_bytes={
                name: [self.notes[k].token_bytes.get(name, 0) for k in shards]
                for name in token_columns
            },
        )

    def complete(self, summary: msgspec.Struct, after_summary: Iterable[bytes] = ()) -> None:
        start = self._size
        self._append(json_frame(summary))
        for data in after_summary:
            self._append(data)
        self._append(encode_closing(start))
        os.fsync(self._file.fileno())

    def _resume(self, earlier: ScanFile) -> None:
        header, end = earlier.header()
        if header == self._header:
            self._size = end
            for record in earlier.records():
                self._note(record.notes, record.start)
                self._size = record.stop

    def _note(self, notes: Notes, start: int) -> None:
        self.notes[notes.shard] = notes
        self._starts[notes.shard] = start

    def _append(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()
        self._size += len(data)
