"""Makes a scan of converted datasets from what lies beside their indexes, with no shard read."""

import fcntl
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import IO

from mdsfs.dataset.joined import Dataset
from mdsfs.dataset.source import Source
from mdsfs.scan.beside_index import HASH, MAGIC, NAME, SHARD_NAME, dtype_names
from mdsfs.scan.file_format import MAGIC as SCAN_MAGIC
from mdsfs.scan.file_format import ScanError, ScanFile
from mdsfs.scan.location import ScanLocation, header_for, writing_to
from mdsfs.scan.measure import sized_columns
from mdsfs.scan.reader import OTHER_VERSION, checked_summary
from mdsfs.scan.reuse import renumbered
from mdsfs.scan.token_columns import token_dtypes
from mdsfs.scan.writer import ScanWriter

_DOWNLOADS = 8


def is_converted(dataset: Dataset) -> bool:
    """Tells by the index alone, so that no other dataset costs a request."""
    firsts = (source.index.entry(0) for source in dataset.sources if len(source.index.samples))
    return dataset.num_shards > 0 and all(
        HASH in entry.raw_hashes and SHARD_NAME.fullmatch(entry.forms[0].name) for entry in firsts
    )


def keep_joined(path: Path, dataset: Dataset, step: Callable[[], None]) -> None:
    """Leaves the scan at `path` in the cache, unless an undamaged one is there already.

    `step` is called often, to show progress.
    """
    with writing_to(path), path.with_suffix(".converted-lock").open("ab", 0) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with suppress(FileNotFoundError, ScanError), path.open("rb", 0) as file:
            checked_summary(kept := ScanFile.of(file), dataset)
            for _ in kept.records():
                step()
            return
        # The name is fixed, so that the next try replaces whatever a killed process leaves.
        unfinished = path.with_suffix(".converted-copy")
        try:
            with unfinished.open("w+b") as joined:
                join(joined, dataset, path.parent, step)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)


def join(file: IO[bytes], dataset: Dataset, scratch: Path, step: Callable[[], None]) -> None:
    """Writes a scan whose tags are all empty, since the index's hashes vouch for the shards."""

    def download(number: int, name: str) -> ScanFile:
        if (store := dataset.sources[number].store) is None:
            raise ScanError("is not in the cache")
        return ScanLocation(store, name, MAGIC).open(scratch, lambda _: step())

    files = [
        (number, name)
        for number, source in enumerate(dataset.sources)
        for name in (source.index.facts.scans or [NAME])
        if len(source.index.samples)
    ]
    wanted: list[dict[str, list[int]]] = [defaultdict(list) for _ in dataset.sources]
    for number, shards in enumerate(pairwise(dataset.first_shards)):
        for shard in range(*shards):
            wanted[number][dataset.entry(shard).raw_hashes.get(HASH, "").lower()].append(shard)
    writer = ScanWriter(file, header_for(dataset), SCAN_MAGIC)
    with ThreadPoolExecutor(_DOWNLOADS) as downloads:
        for start in range(0, len(files), _DOWNLOADS):
            numbers, names = zip(*files[start : start + _DOWNLOADS], strict=True)
            for number, found in zip(numbers, downloads.map(download, numbers, names), strict=True):
                _adopt(found, dataset, dataset.sources[number], wanted[number], writer, step)
    if any(wanted):
        raise ScanError(OTHER_VERSION)
    writer.complete(writer.scan_summary(token_dtypes(dataset.columns.values())))


def _adopt(
    file: ScanFile,
    dataset: Dataset,
    source: Source,
    wanted: dict[str, list[int]],
    writer: ScanWriter,
    step: Callable[[], None],
) -> None:
    """Takes from `wanted` the shards, listed by their hashes, that the file has a record for."""
    dtypes = file.header()[0].dtypes
    if any(dtype_names(schema.columns) != dtypes for schema in source.index.schemas):
        raise ScanError("has other columns, or --column-dtype changes them")
    for record in file.records():
        step()
        for shard in wanted.pop(record.notes.entry, ()):
            if record.notes.sized != sized_columns(dataset.schema(shard)):
                raise ScanError(OTHER_VERSION)
            writer.add(renumbered(record.notes, shard, int(dataset.firsts[shard])), record.frames)
