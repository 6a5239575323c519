"""What a scan would find, as `mdsfs convert` stores it beside a dataset's index.

This is a stored format: docs/formats.md describes it. It is a scan file under another magic, whose
summary is in the index. A record names its shard by the hash that the index gives, and by no URL,
number or ETag, so it holds wherever the dataset is copied.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from msgspec.structs import replace

from mdsfs.dataset.joined import Dataset
from mdsfs.formats.facts import ScanTotals, Tokens
from mdsfs.formats.model import Column, Index, Read, Schema, ShardEntry, bounds_of
from mdsfs.scan.file_format import (
    OTHER_VERSION,
    Header,
    Record,
    ScanError,
    ScanFile,
    Summary,
    encode_opening,
    json_frame,
)
from mdsfs.scan.measure import combine, measure_table, shifted, sized_columns
from mdsfs.scan.token_columns import token_dtypes

NAME = "index.mdsfs-scan"
"""The only such file of a dataset whose index names none."""
MAGIC = b"MDSFCONV"
HASH = "xxh3_64"
SHARD_NAME = re.compile(r"shard\.\d{5,}\.\d{5,}(\.[0-9a-f]{16})?\.mds(\.zstd)?")


def dtype_names(columns: Iterable[Column]) -> dict[str, str | None]:
    return {c.name: None if c.encoding.dtype is None else c.encoding.dtype.name for c in columns}


def opening(schema: Schema) -> bytes:
    return encode_opening(Header("", 0, dtype_names(schema.columns)), MAGIC)


def record_of(shard: ShardEntry, read: Read) -> bytes:
    notes, frames = measure_table(shard.schema, shard.schema.table(read, shard), read, first=0)
    return json_frame(replace(notes, entry=shard.raw_hashes[HASH])) + frames


def hash_of(shard: ShardEntry) -> str:
    """What a record calls the shard. It is empty if the index has no such hash."""
    return shard.forms[-1].hashes.get(HASH, "").lower()


def is_converted(dataset: Dataset) -> bool:
    """Tells by the index alone, so that no other dataset costs a request."""
    indexes = (source.index for source in dataset.first.sources)
    firsts = (index.entry(0) for index in indexes if len(index.samples))
    return dataset.num_shards > 0 and all(
        hash_of(entry) and SHARD_NAME.fullmatch(entry.forms[0].name) for entry in firsts
    )


def names_of(index: Index) -> Sequence[str]:
    return (index.facts.scans or [NAME]) if len(index.samples) else []


def stated_totals(index: Index) -> ScanTotals | None:
    """Returns None if the index has none, or if another program has changed its shards since."""
    totals = index.facts.totals
    if not len(index.samples):
        return ScanTotals()
    if totals is None or totals.shards != index.content_hash:
        return None
    lists = totals.files, totals.records, *totals.token_bytes.values()
    is_whole = all(len(each) == len(index.samples) for each in lists)
    return totals if is_whole and max(totals.files) < len(names_of(index)) else None


@dataclass(frozen=True)
class Contents:
    """A file's header and records, without their frames."""

    dtypes: Mapping[str, str | None]
    records: Sequence[Record]

    @classmethod
    def of(cls, file: ScanFile) -> "Contents":
        return cls(file.header()[0].dtypes, list(file.records(with_frames=False)))


def add_up(
    index: Index, files: Mapping[int, Contents], earlier: ScanTotals, retyped: Collection[str] = ()
) -> ScanTotals:
    """Extends `earlier` to all the index's shards, or raises `ScanError`.

    `files` are numbered by their places in `names_of`. The records need not agree with the index
    on the `retyped` columns, which --column-dtype names.
    """
    found = {r.notes.entry: (n, r) for n, file in files.items() for r in file.records}
    firsts, done = bounds_of(index.samples), len(earlier.records)
    numbers, records = [], []
    tokens = {name: [each] for name, each in earlier.tokens.items()}
    for shard in range(done, len(index.samples)):
        entry = index.entry(shard)
        number, record = found.get(hash_of(entry), (0, None))
        if record is None or not _covers(record, entry.schema, retyped):
            raise ScanError(OTHER_VERSION)
        numbers.append(number)
        records.append(record)
        for name, each in record.notes.tokens.items():
            tokens.setdefault(name, []).append(shifted(each, int(firsts[shard])))
    return ScanTotals(
        shards=index.content_hash or "",
        dtypes=earlier.dtypes | {n: d for file in files.values() for n, d in file.dtypes.items()},
        files=earlier.files + numbers,
        records=earlier.records + [record.start for record in records],
        tokens={name: combine(each) for name, each in tokens.items()},
        token_bytes={
            name: earlier.token_bytes.get(name, [0] * done)
            + [record.notes.token_bytes.get(name, 0) for record in records]
            for name in tokens
        },
    )


def _covers(record: Record, schema: Schema, retyped: Collection[str]) -> bool:
    unsized = set(sized_columns(schema)) - set(record.notes.sized)
    uncounted = token_dtypes(schema.columns).keys() - record.notes.tokens.keys()
    return (unsized | uncounted) <= set(retyped)


def joined_summary(dataset: Dataset, each: Sequence[ScanTotals]) -> tuple[Summary, list[int]]:
    """Returns the summary of all the sources, and each shard's file, numbered across them.

    Its tags are all empty, since the index's hashes vouch for the shards.
    """
    columns = token_dtypes(dataset.columns.values())
    tokens: dict[str, list[Tokens]] = {name: [] for name in columns}
    sizes: dict[str, list[int]] = {name: [] for name in columns}
    records, files, first_file = list[int](), list[int](), 0
    spans = pairwise(dataset.first_shards)
    for source, totals, (start, stop) in zip(dataset.sources, each, spans, strict=True):
        records += totals.records
        files += [first_file + number for number in totals.files]
        first_file += len(names_of(source.index))
        for name in columns:
            sizes[name] += totals.token_bytes.get(name) or [0] * (stop - start)
            if name in totals.tokens:
                tokens[name].append(shifted(totals.tokens[name], int(dataset.firsts[start])))
    combined = {name: combine(found) for name, found in tokens.items()}
    return Summary(records, [""] * len(records), combined, sizes), files
