"""A scan while it is being written, which a later run takes up where it stopped."""

import contextlib
import os
from collections.abc import Callable, Collection
from typing import IO

from mdsfs.scan.file_format import (
    Header,
    Notes,
    ScanError,
    ScanFile,
    Summary,
    encode_closing,
    encode_opening,
)
from mdsfs.scan.measure import combine


class ScanWriter:
    """Appends to `file`. Nothing is synced on the way, as a torn record fails its checksum."""

    def __init__(self, file: IO[bytes], header: Header) -> None:
        self._file = file
        self._header = header
        self.notes: dict[int, Notes] = {}
        self._starts: dict[int, int] = {}
        self._size = 0
        with contextlib.suppress(ScanError):
            self._resume(ScanFile.of(file))
        file.truncate(self._size)
        if not self._size:
            self._append(encode_opening(header))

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

    def add(self, notes: Notes, record: bytes) -> None:
        start = self._size
        self._append(record)
        self._note(notes, start)

    def keep_only(self, current: Callable[[Notes], bool]) -> None:
        self.notes = {shard: notes for shard, notes in self.notes.items() if current(notes)}

    def adopt(self, other: ScanFile, current: Callable[[Notes], bool]) -> set[int]:
        """Copy the current records that we lack, up to any damage. Give the shards it covers."""
        covered, held = set(), set(self.notes)
        with contextlib.suppress(ScanError):
            for record in other.records():
                if current(record.notes):
                    covered.add(record.notes.shard)
                    if record.notes.shard not in held:
                        self.add(record.notes, other.read(record.start, record.stop - record.start))
        return covered

    def complete(self, token_columns: Collection[str]) -> None:
        shards = range(self._header.num_shards)
        summary = Summary(
            records=[self._starts[k] for k in shards],
            tags=[self.notes[k].tag for k in shards],
            tokens={name: combine(self.notes, name) for name in token_columns},
            token_bytes={
                name: [self.notes[k].token_bytes.get(name, 0) for k in shards]
                for name in token_columns
            },
        )
        self._append(encode_closing(summary, self._size))
        os.fsync(self._file.fileno())
