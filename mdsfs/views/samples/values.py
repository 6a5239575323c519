"""`samples/` and `values/`, which have a folder for each column."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import trio
from cachetools import LRUCache
from numpy.typing import NDArray

from mdsfs.formats.columns import folder_name
from mdsfs.formats.model import Ints
from mdsfs.scan.token_columns import encoding_in
from mdsfs.shards.shard import OpenShard
from mdsfs.views.context import Context
from mdsfs.views.dataset_view import NO_FILE, DatasetView, RowsByShard
from mdsfs.views.describing import cached_rows
from mdsfs.views.nodes import File, Folder
from mdsfs.views.order import Order
from mdsfs.views.pieces import MISSING, ZEROS, FilePieces, FileRun, Pieces
from mdsfs.views.samples.files import SampleFile, SampleSeries

_DESCRIBED_FILES = 1 << 14
_LISTINGS = 64


def values_folder(context: Context, view: DatasetView, order: Order, *, bare: bool) -> Folder:
    """`bare` is true for `values/`, and false for `samples/`."""
    series = {name: _Values(context, view, order, name, bare=bare) for name in view.columns}
    return Folder({folder_name(name): Folder(series=files) for name, files in series.items()})


class _Values(SampleSeries):
    def __init__(
        self, context: Context, view: DatasetView, order: Order, column: str, *, bare: bool
    ) -> None:
        encoding = view.columns[column].encoding
        super().__init__(context, view, order, "bin" if bare else encoding.extension)
        self._column = column
        self._bare = bare
        self._absent = LRUCache[range, set[int]](_LISTINGS)
        """For each bucket that was listed lately, its positions with no value."""
        self._is_nullable = encoding.is_nullable
        self._is_converted_whole = not bare and encoding.max_growth is None
        self._fixed_size = encoding.value_size if bare else encoding.file_size

    def file(self, number: int) -> File | None:
        shard, row = self.view.locate(self.order.sample(number))
        if self._has_column is not None and not self._has_column[shard]:
            return None
        if (
            self._is_nullable
            and self.view.sizes_now(shard, row, self._column, bare=True) == NO_FILE
        ):
            return None
        return SampleFile(self, number, shard, row)

    def pieces(self, row: int, limit: float, shard: OpenShard) -> Pieces | None:
        return self.view.file(shard, row, self._column, bare=self._bare, limit=limit)

    def known_size(self, shard: int, row: int) -> int | None:
        if self._fixed_size is not None:
            return self._fixed_size
        size = self.view.sizes_now(shard, row, self._column, bare=self._bare)
        return None if size in (MISSING, NO_FILE) else size

    def listing_now(self, start: int, stop: int) -> Sequence[tuple[int, int | None]]:
        located = RowsByShard(self.view, self.order.samples(range(start, stop)))
        sizes = np.full(stop - start, MISSING if self._fixed_size is None else self._fixed_size)
        for shard, rows in located.rows.items() if self._fixed_size is None else ():
            known = self.view.sizes_now(shard, rows, self._column, bare=self._bare)
            if known is not None:
                sizes[located.places[shard]] = known
        for bucket, absent in self._absent.items():
            if start in bucket:
                sizes[[n - start for n in absent if start <= n < stop]] = NO_FILE
        listed = zip(range(start, stop), sizes.tolist(), located.shards.tolist(), strict=True)
        return [
            (number, None if size == MISSING else size)
            for number, size, shard in listed
            if size != NO_FILE and (self._has_column is None or self._has_column[shard])
        ]

    async def prepare_listing(self, start: int, stop: int) -> None:
        if not self._is_nullable or (bucket := range(start, stop)) in self._absent:
            return
        view, column = self.view, self._column
        located, absent = RowsByShard(view, self.order.samples(bucket)), set[int]()
        for shard, rows in located.rows.items():
            encoding = encoding_in(view.dataset.schema(shard), column)
            if encoding and encoding.is_nullable:
                await self.context.look_for_scan(shard)
                if (sizes := view.sizes_now(shard, rows, column, bare=True)) is not None:
                    present = sizes != NO_FILE
                else:
                    table = await self.context.shards.table(shard)
                    present = view.present(shard, table, rows, column)
                absent.update((start + located.places[shard][~present]).tolist())
        self._absent[bucket] = absent

    def shards_behind(self, start: int, stop: int) -> Sequence[int]:
        if self._fixed_size is not None or self.context.scans.now is not None:
            return ()
        shards = self.view.firsts.searchsorted(self.order.samples(range(start, stop)), "right") - 1
        return list(dict.fromkeys(shards.tolist()))

    async def describe(self, number: int) -> FileRun | None:
        if self._is_converted_whole:
            return None
        limit = -(-_DESCRIBED_FILES // self.view.parts_per_value)
        reader, positions = self.context.reader, self.order.read_with(number, limit)
        cached = await cached_rows(reader, self.view, self.order, positions)
        if cached is None:
            return None
        located, found = cached[0], {}
        for shard, rows in located.rows.items():
            if (files := await reader.use_if_open(shard, partial(self._files, rows))) is None:
                return None
            found[shard] = files
        files = await trio.to_thread.run_sync(lambda: located.join(found).merged())
        return FileRun(positions.start, self.stride, files)

    def _files(self, rows: Ints, shard: OpenShard) -> FilePieces:
        if self._has_column is not None and not self._has_column[shard.number]:
            return FilePieces.of_pieces(Pieces.of_arrays(ZEROS, 0, np.full_like(rows, MISSING)))
        if self._bare:
            files = self.view.value_files(shard.number, shard.table(), rows, [self._column])
            if self._is_nullable:
                files.sizes[~self.view.present(shard.number, shard.table(), rows, self._column)] = (
                    MISSING
                )
            return files
        return self.view.sample_files(shard, rows, self._column)

    @cached_property
    def _has_column(self) -> NDArray[np.bool_] | None:
        return self.view.shards_with(self._column)
