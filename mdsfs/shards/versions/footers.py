"""Makes an index for Parquet files that have none, from their footers."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from mdsfs.dataset.parquet_files import ParquetFiles, version_of_file
from mdsfs.dataset.parsing import file_opener
from mdsfs.dataset.source import version_of
from mdsfs.errors import DamagedError, DatasetError
from mdsfs.formats.index_builder import check_shard_count
from mdsfs.formats.litdata.footers import Footer, read_footers, write_index
from mdsfs.formats.litdata.parquet import Columns, read_footer
from mdsfs.formats.model import StoredFile
from mdsfs.options import Options
from mdsfs.shards.retry import in_thread, retry_in_thread
from mdsfs.shards.together import together
from mdsfs.stores.model import FileInfo, Precondition
from mdsfs.watch.counters import Counters


async def index_from_footers(
    found: ParquetFiles, saved_index: bytes, options: Options, counters: Counters
) -> tuple[bytes, FileInfo, str]:
    """Returns the index, what a store would say of it if it were a file, and its version.

    The footer of a file that has not changed is taken from `saved_index`, which the cache has kept.
    """
    store = found.store
    check_shard_count(len(found.files))
    saved = await in_thread(partial(read_footers, saved_index))
    infos: dict[str, FileInfo] = {}
    footers: dict[str, Footer] = {}
    shared_columns: dict[Columns, Columns] = {}

    def is_saved(name: str, info: FileInfo | None) -> bool:
        if info is None or name not in saved or not info.tag:
            return False
        infos[name], footers[name] = info, saved[name]
        return saved[name].version == version_of_file(store, info)

    def read(name: str, reached: Callable[[int], None]) -> None:
        info = found.files[name] or store.stat(name, Precondition())
        if is_saved(name, info):
            return
        open_file = file_opener(store, Precondition(tag=info.tag), reached)
        try:
            rows, columns = read_footer(StoredFile(name, info.size, {}, None), open_file)
        except DamagedError as error:
            raise DatasetError(f"{store.location.below(name).url!r}: {error}") from None
        columns = shared_columns.setdefault(columns, columns)
        infos[name] = info
        footers[name] = Footer(version_of_file(store, info), info.size or 0, rows, columns)

    unread = [name for name, info in found.files.items() if not is_saved(name, info)]
    await together(
        unread,
        lambda name: retry_in_thread(partial(read, name), options, counters),
        options.max_downloads,
    )
    try:
        index = await in_thread(partial(write_index, {n: footers[n] for n in found.files}))
    except DatasetError as error:
        raise DatasetError(f"{store.url}: {error}") from None
    # Every file was as it is described at some time after the store's first answer.
    first = min(infos.values(), key=lambda info: info.now)
    info = replace(first, tag="", modified=max(info.modified or 0 for info in infos.values()))
    # The version depends on the files alone, so that a release that names a column's kind
    # differently still gives the same fingerprint.
    listing = json.dumps([(name, footers[name].version) for name in found.files]).encode()
    return index, info, version_of(store, listing, info)
