"""The two files that `mdsfs scan` makes from the shards: the scan, and the key index."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from mdsfs.dataset.joined import Dataset
from mdsfs.errors import UsageError
from mdsfs.formats.model import Schema
from mdsfs.scan.file_format import KEYS_MAGIC, MAGIC, Header, Notes, ScanFile, Summary
from mdsfs.scan.key_sort import Duplicates, Entries, entries_of, sorted_frames
from mdsfs.scan.keys import KeyIndex, KeySummary, can_be_key, hash_keys, key_columns, tags_digest
from mdsfs.scan.location import ScanLocation, header_for, with_keys_suffix
from mdsfs.scan.measure import content_hash, measure, sized_columns
from mdsfs.scan.token_columns import token_dtypes
from mdsfs.scan.writer import ScanWriter
from mdsfs.shards.shard import OpenShard


class Output(Protocol):
    header: Header
    magic: bytes

    def location(self, scan: ScanLocation) -> ScanLocation:
        """Where this file lies, given where the scan does."""

    def path(self, scan: Path) -> Path: ...

    def columns(self, schema: Schema) -> list[str]:
        """The columns that have a frame in the record of a shard."""

    def record(self, shard: OpenShard) -> tuple[Notes, bytes]: ...

    def complete(self, writer: ScanWriter) -> None: ...

    def check_ending(self, file: ScanFile) -> None:
        """Raises `ScanError` unless all that `complete` writes is undamaged."""


class ScanOutput:
    magic = MAGIC

    def __init__(self, dataset: Dataset) -> None:
        self.header = header_for(dataset)
        self._dataset = dataset

    def location(self, scan: ScanLocation) -> ScanLocation:
        return scan

    def path(self, scan: Path) -> Path:
        return scan

    def columns(self, schema: Schema) -> list[str]:
        return sized_columns(schema)

    def record(self, shard: OpenShard) -> tuple[Notes, bytes]:
        notes, frames = measure(shard, int(self._dataset.firsts[shard.number]))
        if self._dataset.source_of(shard.number).is_local:
            notes = replace(notes, xxh3=content_hash(shard.read, shard.entry.raw_size))
        return notes, frames

    def complete(self, writer: ScanWriter) -> None:
        writer.complete(writer.scan_summary(token_dtypes(self._dataset.columns.values())))

    def check_ending(self, file: ScanFile) -> None:
        file.summary(Summary)


class KeysOutput:
    magic = KEYS_MAGIC

    def __init__(self, dataset: Dataset, keys: Sequence[str], temporary_folder: Path) -> None:
        header = header_for(dataset)
        self.header = replace(header, dtypes={n: d for n, d in header.dtypes.items() if n in keys})
        self.duplicates = {name: Duplicates() for name in self.header.dtypes}
        self._firsts = dataset.firsts
        self._folder = temporary_folder

    def location(self, scan: ScanLocation) -> ScanLocation:
        return scan.keys()

    def path(self, scan: Path) -> Path:
        return with_keys_suffix(scan)

    def columns(self, schema: Schema) -> list[str]:
        return key_columns(schema, self.header.dtypes)

    def record(self, shard: OpenShard) -> tuple[Notes, bytes]:
        columns = self.columns(shard.entry.schema)
        return Notes(shard.number, shard.tag, columns, {}, {}), hash_keys(shard, columns)

    def complete(self, writer: ScanWriter) -> None:
        def unsorted(column: str) -> Iterator[Entries]:
            for shard, hashes in writer.payloads(column):
                yield entries_of(hashes, int(self._firsts[shard]))

        counts = {column: sum(map(len, unsorted(column))) for column in self.duplicates}
        frames = (
            data
            for column, duplicates in self.duplicates.items()
            for data in sorted_frames(unsorted(column), self._folder, duplicates)
        )
        writer.complete(KeySummary(tags_digest(writer.tags()), counts), frames)

    def check_ending(self, file: ScanFile) -> None:
        KeyIndex(file).check()


def check_keys(dataset: Dataset, keys: Sequence[str]) -> None:
    usable = [name for name, column in dataset.columns.items() if can_be_key(column.encoding)]
    for key in keys:
        if key not in usable:
            column = dataset.columns.get(key)
            problem = f"it is {column.encoding.name!r}" if column else "there is no such column"
            choices = ", ".join(map(repr, usable[:20])) or "none"
            raise UsageError(
                f"--key {key!r}: {problem}. The dataset's text and integer columns are: {choices}"
            )
