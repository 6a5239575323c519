"""Decides which records of earlier scans still describe a shard, also after the dataset grew."""

import contextlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

import xxhash
from msgspec.structs import replace

from mdsfs.dataset.joined import Dataset
from mdsfs.formats.model import Schema
from mdsfs.scan.file_format import Header, Notes, Record, ScanError, ScanFile, frame_size
from mdsfs.scan.measure import shifted
from mdsfs.scan.writer import ScanWriter

Tags = Mapping[int, str | None]
"""The current tag of each shard, or None if it is missing. Under --offline it is empty."""


def entry_ids(dataset: Dataset, shards: Sequence[int]) -> dict[int, str]:
    """A hash of what each shard's index says about it, which does not depend on its number.

    A tag alone does not identify a shard: a web server makes it from a file's size and time.
    """
    ids, columns = {}, {}
    # Which rows a shard is joined with depends on all the sources before it too.
    joined = [dataset.fingerprint] if dataset.joins else []
    for shard in shards:
        entry = dataset.entry(shard)
        if id(entry.schema) not in columns:
            named = [(c.name, c.encoding.name, str(c.encoding.dtype)) for c in entry.schema.columns]
            columns[id(entry.schema)] = _hash(named)
        files = [(form.name, form.size, sorted(form.hashes.items())) for form in entry.forms]
        url = dataset.source_of(shard).url
        ids[shard] = _hash([url, files, entry.samples, columns[id(entry.schema)], *joined])
    return ids


def _hash(content: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content).encode())


def has_any(file: ScanFile, entries: Mapping[int, str]) -> bool:
    """Whether a scan, perhaps of other sources, has a record of one of these shards."""
    wanted = set(entries.values())
    with contextlib.suppress(ScanError):
        return any(record.notes.entry in wanted for record in file.records(with_frames=False))
    return False


class Reuse:
    """Copies records into a writer. `entries` has the shards that the writer is to cover."""

    def __init__(
        self,
        dataset: Dataset,
        header: Header,
        columns_of: Callable[[Schema], list[str]],
        entries: Mapping[int, str],
        tags: Tags,
    ) -> None:
        self._dataset = dataset
        self._header = header
        self._columns_of = columns_of
        self._entries = entries
        self._tags = tags
        self._by_entry, self._by_tag = defaultdict(list), defaultdict(list)
        for shard, entry in entries.items():
            self._by_entry[entry].append(shard)
            self._by_tag[tags.get(shard)].append(shard)

    def is_current(self, notes: Notes) -> bool:
        """For a record of this same version of the dataset."""
        return notes.shard in self._entries and notes.tag == self._tags.get(notes.shard, notes.tag)

    def adopt(self, file: ScanFile, writer: ScanWriter, *, same_sources: bool) -> int:
        """Copies the current records, up to any damage. Returns how many shards they cover."""
        covered, held = set(), set(writer.notes)
        with contextlib.suppress(ScanError):
            header = file.header()[0]
            if any(
                self._header.dtypes.get(n, dtype) != dtype for n, dtype in header.dtypes.items()
            ):
                return 0
            same_version = header.fingerprint == self._header.fingerprint
            unique = _unique_tags(file) if same_sources and not same_version else set()
            for record in file.records():
                if same_version:
                    shards = [record.notes.shard] if self.is_current(record.notes) else []
                else:
                    shards = self._in_this_version(record, unique)
                for shard in shards:
                    if record.notes.sized == self._columns_of(self._dataset.schema(shard)):
                        covered.add(shard)
                        if shard not in held:
                            writer.add(self._renumbered(record.notes, shard), record.frames)
        return len(covered)

    def _in_this_version(self, record: Record, unique_tags: set[str]) -> list[int]:
        notes = record.notes
        if notes.entry:
            shards = self._by_entry.get(notes.entry, [])
            return [shard for shard in shards if notes.tag and notes.tag == self._tags.get(shard)]
        # Release 0.1.0 recorded only the tag, so that must be a single shard's, then and now.
        shards = self._by_tag.get(notes.tag, [])
        if notes.tag not in unique_tags or len(shards) != 1:
            return []
        size = len(notes.sized) * frame_size(8 * int(self._dataset.samples[shards[0]]))
        can_renumber = all(tokens.malformed is None for tokens in notes.tokens.values())
        return shards if can_renumber and len(record.frames) == size else []

    def _renumbered(self, notes: Notes, shard: int) -> Notes:
        first = int(self._dataset.firsts[shard])
        shift = 0 if notes.first is None else first - notes.first
        tokens = {name: shifted(found, shift) for name, found in notes.tokens.items()}
        return replace(notes, shard=shard, tokens=tokens, first=first, entry=self._entries[shard])


def _unique_tags(file: ScanFile) -> set[str]:
    """An incomplete scan may lack the other shards that have a tag, so it has none."""
    if file.summary_start() is None:
        return set()
    counts = Counter(record.notes.tag for record in file.records(with_frames=False))
    return {tag for tag, count in counts.items() if tag and count == 1}
