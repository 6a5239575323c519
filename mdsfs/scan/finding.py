"""Opens a dataset's scan: the one that `mdsfs scan` made, or what `mdsfs convert` recorded.

The functions that give an `Outline` block, and raise `StoreError` or `ScanError`.
"""

import logging
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from mdsfs.cache.folder import CacheFolder
from mdsfs.dataset.joined import Dataset
from mdsfs.dataset.source import Source
from mdsfs.errors import MdsfsError, MissingError
from mdsfs.formats.facts import ScanTotals
from mdsfs.options import Options
from mdsfs.scan import beside_index
from mdsfs.scan.beside_index import Contents, add_up, is_converted, names_of, stated_totals
from mdsfs.scan.file_format import OTHER_VERSION, ScanError, ScanFile, Summary
from mdsfs.scan.location import header_for
from mdsfs.scan.reader import FILES_AT_ONCE, Outline, Scan
from mdsfs.scan.stored import OwnFile, StoredFile, StoredFiles, first_found
from mdsfs.shards.retry import in_thread
from mdsfs.watch.counters import Counters

log = logging.getLogger(__name__)

_MAX_PEEKED_SAMPLES = 5_000_000
"""If a converted index has no totals, `info` has to download all that lies beside it."""


def outline_of(stored: StoredFile, dataset: Dataset) -> Outline:
    """Reads only the header and the summary."""

    def outline(file: ScanFile) -> Outline:
        header, _ = file.header()
        usable = dataset.fingerprint, dataset.first.fingerprint
        if header.fingerprint not in usable or header.num_shards != dataset.num_shards:
            raise ScanError(OTHER_VERSION)
        if file.summary_start() is None and header.parts > 1:
            raise ScanError(f"is incomplete: not all of its {header.parts} parts have finished")
        found = Outline(header.dtypes, file.summary(Summary)[0], stored.url, stored.version)
        return replace(found, without_joins=header.fingerprint != dataset.fingerprint)

    return stored.use(outline)


def has_totals(dataset: Dataset) -> bool:
    """Whether `converted_outline` needs no request."""
    return all(stated_totals(source.index) for source in dataset.first.sources)


def converted_outline(files: StoredFiles, dataset: Dataset, retyped: Collection[str]) -> Outline:
    """`retyped` are the columns of --column-dtype."""
    first = dataset.first

    def totals_of(source: Source) -> ScanTotals:
        if totals := stated_totals(source.index):
            return totals
        contents = {n: file.use(Contents.of) for n, file in enumerate(_beside(files, [source]))}
        return add_up(source.index, contents, ScanTotals(), retyped)

    with suppress(MissingError, ScanError):
        if dataset.sources[0].store is None and not has_totals(dataset):
            return outline_of(_joined_copy(files).latest(), dataset)
    with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
        each = list(threads.map(totals_of, first.sources))
    dtypes = header_for(first).dtypes
    for name in dtypes.keys() & retyped:
        seen = {totals.dtypes[name] for totals in each if name in totals.dtypes}
        if seen != {dtypes[name]}:
            dtypes[name] = "another"
    summary, numbers = beside_index.joined_summary(first, each)
    return Outline(dtypes, summary, files=numbers, without_joins=bool(dataset.joins))


def open_scan(outline: Outline, files: StoredFiles, dataset: Dataset) -> Scan:
    """It makes no request, so a new daemon can start while a store is down."""
    if outline.files:
        return Scan(outline, _beside(files, dataset.first.sources), dataset)
    (stored,) = (file for file in [*files.places(), _joined_copy(files)] if file.url == outline.url)
    stored.version = outline.version
    with suppress(MdsfsError):
        stored.use(lambda file: None)  # Once it is open, a file in the cache outlives its name.
    return Scan(outline, [stored], dataset)


async def peek_scan(dataset: Dataset, options: Options) -> Scan | None:
    """The scan that a mount would use. It adds nothing to the cache."""
    counters = Counters()
    files = StoredFiles(dataset, options, counters, CacheFolder(options.cache_dir, counters))

    def peek() -> Outline | None:
        with suppress(MissingError, ScanError):
            return outline_of(first_found(files.places()), dataset)
        with suppress(MissingError, ScanError):
            is_quick = has_totals(dataset) or dataset.num_samples <= _MAX_PEEKED_SAMPLES
            if is_quick and is_converted(dataset):
                return converted_outline(files, dataset, options.column_dtype)
        return None

    try:
        outline = await in_thread(peek)
    except MdsfsError as error:
        log.warning("cannot read the scan: %s", error)
        return None
    return None if outline is None else open_scan(outline, files, dataset)


def _beside(files: StoredFiles, sources: Sequence[Source]) -> list[StoredFile]:
    beside = partial(files.beside, magic=beside_index.MAGIC)
    return [beside(source, name) for source in sources for name in names_of(source.index)]


def _joined_copy(files: StoredFiles) -> OwnFile:
    """Release 0.3.0 joined the sources' files into this one, and --offline may have no other."""
    return OwnFile(files.path.with_suffix(".converted"))
