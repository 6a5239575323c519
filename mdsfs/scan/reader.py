"""Reads a complete scan."""

import logging
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mdsfs.dataset.joined import Dataset
from mdsfs.formats.model import Ints, Read, bounds_of
from mdsfs.memory import MemoryCache
from mdsfs.scan.file_format import Notes, ScanError, ScanFile, Summary, Tokens, frame_size
from mdsfs.scan.location import header_for
from mdsfs.scan.measure import content_hash, fixes_sizes, measure
from mdsfs.scan.token_columns import encoding_in
from mdsfs.shards.shard import OpenShard

log = logging.getLogger(__name__)

OTHER_VERSION = "is of another version of the dataset"


@dataclass(frozen=True, slots=True)
class Sizes:
    """One column of one shard, as in a `ColumnTable`."""

    value_sizes: NDArray[np.uint32]
    file_sizes: NDArray[np.uint32]

    def cost(self) -> int:
        return 2 * self.file_sizes.nbytes + 512


class Scan:
    """Holds a few numbers a shard, and reads the sizes when they are asked for, in any thread."""

    def __init__(self, file: ScanFile, dataset: Dataset) -> None:
        summary = checked_summary(file, dataset)
        seen = file.header()[0].dtypes
        self.differing = {
            name for name, dtype in header_for(dataset).dtypes.items() if seen.get(name) != dtype
        }
        """Columns that were scanned under another `--column-dtype`. The scan ignores them."""
        self.tags = summary.tags
        """The version of each shard that was scanned."""
        self.tokens: dict[str, Tokens] = {
            name: found for name, found in summary.tokens.items() if name not in self.differing
        }
        self.token_bounds: dict[str, Ints] = {
            name: bounds_of(np.array(summary.token_bytes[name], np.int64)) for name in self.tokens
        }
        """Where in `all.bin` each shard starts, and where the last ends."""
        self._file = file
        self._dataset = dataset
        self._records = np.array(summary.records, np.int64)
        self._kept = MemoryCache[tuple[int, str], Sizes](2 << 20, Sizes.cost)
        self.damaged: set[int] = set()
        """The shards whose records have turned out to be unreadable."""

    def sizes(self, shard: int, column: str) -> Sizes | None:
        """None if the shard lacks the column, or the scan cannot tell."""
        if column in self.differing or shard in self.damaged:
            return None
        if (sizes := self._kept.get((shard, column))) is None:
            try:
                sizes = self._read(shard, column)
            except (ScanError, OSError) as error:
                self._note_damage(shard, error)
            if sizes is not None:
                self._kept.put((shard, column), sizes)
        return sizes

    def notes(self, shard: int) -> Notes | None:
        """None if the shard's record is damaged."""
        try:
            return self._notes(shard)[0]
        except (ScanError, OSError) as error:
            self._note_damage(shard, error)
            return None

    def describes(self, shard: OpenShard, read: Read) -> bool:
        """Whether a local file with another tag is a copy of the one that was scanned."""
        if (notes := self.notes(shard.number)) is None:
            return False
        if notes.xxh3:
            return notes.xxh3 == content_hash(read, shard.entry.raw_size)
        # Release 0.1.0 recorded no hash. Its tag is SIZE-MTIME-INODE, and `cp -a` keeps the first
        # two. Another size means that the shard's other form was scanned.
        then, now = notes.tag.split("-"), shard.tag.split("-")
        if then[0] == now[0] and then[:-1] != now[:-1]:
            return False
        found = measure(shard, int(self._dataset.firsts[shard.number]))[0]
        return all(found.tokens.get(n) == notes.tokens.get(n) for n in self.tokens) and all(
            (sizes := self.sizes(shard.number, name)) is None
            or (
                np.array_equal(sizes.value_sizes, column.value_sizes)
                and np.array_equal(sizes.file_sizes, column.file_sizes)
            )
            for name, column in shard.table().columns.items()
        )

    def _note_damage(self, shard: int, error: Exception) -> None:
        self.damaged.add(shard)
        log.error("the scan of shard %d %s: run `mdsfs scan` to repair it", shard, error)

    def _notes(self, shard: int) -> tuple[Notes, int]:
        notes, stop = self._file.decode(int(self._records[shard]), Notes)
        if notes.shard != shard:
            raise ScanError("is not where its summary says")
        return notes, stop

    def _read(self, shard: int, column: str) -> Sizes | None:
        encoding = encoding_in(self._dataset.schema(shard), column)
        if encoding is None:
            return None
        count = int(self._dataset.samples[shard])
        if fixes_sizes(encoding) or not count:
            pair = np.array([[encoding.value_size or 0], [encoding.file_size or 0]], np.uint32)
            return Sizes(*np.broadcast_to(pair, (2, count)))
        notes, start = self._notes(shard)
        if column not in notes.sized:
            raise ScanError(f"lacks the column {column!r}")
        payload = self._file.payload(start + notes.sized.index(column) * frame_size(8 * count))
        return Sizes(*np.frombuffer(payload, np.uint32).reshape(2, count))


def checked_summary(file: ScanFile, dataset: Dataset) -> Summary:
    header, _ = file.header()
    if (header.fingerprint, header.num_shards) != (dataset.fingerprint, dataset.num_shards):
        raise ScanError(OTHER_VERSION)
    if file.summary_start() is None and header.parts > 1:
        raise ScanError(f"is incomplete: not all of its {header.parts} parts have finished")
    return file.summary(Summary)[0]
