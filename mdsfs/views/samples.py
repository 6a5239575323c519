"""`samples/`, `values/` and `rows/`: a file for each value, and one for each sample."""

import json
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from mdsfs.errors import DamagedError, MalformedError
from mdsfs.formats.columns import folder_name
from mdsfs.formats.model import MALFORMED, Column, Ints, Schema
from mdsfs.scan.reader import Scan
from mdsfs.shards.provider import Shards
from mdsfs.shards.shard import OpenShard
from mdsfs.views.nodes import PUSH_LIMIT, File, Folder, Naming, Node, Series
from mdsfs.views.order import Order

T = TypeVar("T")

MAX_ROW_BYTES = 256 << 20

_LIGHT = 1 << 20
"""Up to so many bytes are copied on the serving loop; a thread would cost more."""
_LIGHT_TO_RENDER = 64 << 10


def sample_trees(shards: Shards, order: Order, scan: Scan | None) -> dict[str, Node]:
    def tree(*, bare: bool) -> Folder:
        return Folder(
            {
                folder_name(name): Folder(series=_Values(shards, order, scan, column, bare=bare))
                for name, column in shards.dataset.columns.items()
            }
        )

    rows = Folder(series=_Rows(shards, order))
    return {"samples": tree(bare=False), "values": tree(bare=True), "rows": rows}


class _Samples(Series):
    def __init__(self, shards: Shards, order: Order, extension: str) -> None:
        super().__init__(order.count, Naming(10, f".{extension}"), bucketed=True)
        self.shards = shards
        self.order = order


class _Values(_Samples):
    """One column: `bare` for `values/`."""

    def __init__(
        self, shards: Shards, order: Order, scan: Scan | None, column: Column, *, bare: bool
    ) -> None:
        encoding = column.encoding
        super().__init__(shards, order, "bin" if bare else encoding.extension)
        self.column = column
        self.bare = bare
        self.fixed_size = encoding.value_size if bare else encoding.file_size
        self._scan = scan
        self._places: dict[int, int] = {}

    def file(self, number: int) -> File | None:
        shard, row = self.shards.dataset.locate(self.order.sample(number))
        if self._holders is not None and not self._holders[shard]:
            return None
        return _ValueFile(self, number, shard, row)

    def listing_now(self, start: int, stop: int) -> Sequence[tuple[int, int | None]]:
        shards, rows = self._locate(start, stop)
        sizes = np.full(len(rows), MALFORMED if self.fixed_size is None else self.fixed_size)
        if self.fixed_size is None:
            for shard in set(shards.tolist()):
                if (known := self.sizes_now(shard)) is not None:
                    here = shards == shard
                    sizes[here] = known[rows[here]]
        listed = zip(range(start, stop), sizes.tolist(), strict=True)
        return [
            (number, None if size == MALFORMED else size)
            for (number, size), shard in zip(listed, shards.tolist(), strict=True)
            if self._holders is None or self._holders[shard]
        ]

    def shards_behind(self, start: int, stop: int) -> Sequence[int]:
        if self.fixed_size is not None or self._scan is not None:
            return ()
        return list(dict.fromkeys(self._locate(start, stop)[0].tolist()))

    def sizes_now(self, shard: int) -> NDArray[np.uint32] | None:
        name = self.column.name
        if (table := self.shards.peek_table(shard)) is not None:
            if (column := table.columns.get(name)) is not None:
                return column.value_sizes if self.bare else column.file_sizes
        elif self._scan is not None and (scanned := self._scan.sizes(shard, name)) is not None:
            return scanned.value_sizes if self.bare else scanned.file_sizes
        return None

    def place_in(self, schema: Schema) -> int:
        """The column's position in a schema. Schemas live as long as the dataset."""
        place = self._places.get(id(schema))
        if place is None:
            names = [column.name for column in schema.columns]
            place = self._places[id(schema)] = names.index(self.column.name)
        return place

    @cached_property
    def _holders(self) -> NDArray[np.bool_] | None:
        """Which shards have the column, unless all do."""
        holders = self.shards.dataset.shards_with(self.column.name)
        return None if holders.all() else holders

    def _locate(self, start: int, stop: int) -> tuple[Ints, Ints]:
        samples, firsts = self.order.samples(range(start, stop)), self.shards.dataset.firsts
        shards = firsts.searchsorted(samples, "right") - 1
        return shards, samples - firsts[shards]


class _Rows(_Samples):
    def __init__(self, shards: Shards, order: Order) -> None:
        super().__init__(shards, order, "json")

    def file(self, number: int) -> File:
        return _RowFile(self, number, *self.shards.dataset.locate(self.order.sample(number)))

    def listing_now(self, start: int, stop: int) -> Sequence[tuple[int, int | None]]:
        """Only making a row tells its size, and that is too much for a listing."""
        return [(number, None) for number in range(start, stop)]


class _SampleFile(File):
    """`header`, then `body_size` bytes of the shard. A file that has to be made is all header."""

    __slots__ = ("_body", "_body_size", "_header", "_position", "_row", "_series", "_shard")

    def __init__(self, series: _Samples, position: int, shard: int, row: int) -> None:
        self._series = series
        self._position = position
        self._shard = shard
        self._row = row
        self._header: bytes | None = None
        self._body = self._body_size = 0

    @abstractmethod
    def _lay_out(self, shard: OpenShard, limit: float) -> tuple[bytes, int, int] | None:
        """The header, and the body's start and size. None if over `limit` bytes must be made."""

    def size_now(self) -> int | None:
        if self._header is None:
            try:
                layout = self._series.shards.use_now(self._shard, self._lay_out_lightly)
            except (MalformedError, DamagedError):
                return None  # `size` will fail, and say why.
            if layout is None:
                return None
            self._header, self._body, self._body_size = layout
        return len(self._header) + self._body_size

    async def size(self) -> int:
        if (size := self.size_now()) is None:
            self._announce()
            size = len(await self._laid_out()) + self._body_size
        return size

    def open_now(self) -> bytes | None:
        self._announce()
        try:
            return self._series.shards.use_now(self._shard, self._whole_if_light)
        except (MalformedError, DamagedError):
            return None

    def open_again(self) -> None:
        self._announce()

    async def open(self) -> bytes | None:
        size = len(await self._laid_out()) + self._body_size
        if size > (_LIGHT_TO_RENDER if self._series.shards.options.range_reads else PUSH_LIMIT):
            return None
        return await self.read(0, size)

    async def read(self, offset: int, size: int) -> bytes:
        header = await self._laid_out()
        head = header[offset : offset + size]
        if len(head) == size:
            return head
        start, rest = self._body + max(0, offset - len(header)), size - len(head)

        def work(shard: OpenShard) -> bytes:
            return shard.read(start, rest)

        body = self._series.shards.use_now(self._shard, work) if rest <= _LIGHT else None
        return head + (body or await self._use(work))

    def _announce(self) -> None:
        self._series.order.reading(range(self._position, self._position + 1))

    def _lay_out_lightly(self, shard: OpenShard) -> tuple[bytes, int, int] | None:
        return self._lay_out(shard, _LIGHT_TO_RENDER)

    def _whole_if_light(self, shard: OpenShard) -> bytes | None:
        layout = self._lay_out(shard, _LIGHT_TO_RENDER)
        if layout is None or layout[2] > _LIGHT:
            return None
        return layout[0] + shard.read(layout[1], layout[2])

    async def _laid_out(self) -> bytes:
        if self._header is None:
            layout = await self._use(partial(self._lay_out, limit=math.inf))
            assert layout is not None
            self._header, self._body, self._body_size = layout
        return self._header

    async def _use(self, work: Callable[[OpenShard], T]) -> T:
        def naming_the_sample(shard: OpenShard) -> T:
            try:
                return work(shard)
            except (MalformedError, DamagedError) as error:
                sample = int(self._series.shards.dataset.firsts[self._shard]) + self._row
                raise type(error)(f"sample {sample} in shard {self._shard}: {error}") from error

        return await self._series.shards.use(self._shard, naming_the_sample)


class _ValueFile(_SampleFile):
    __slots__ = ()
    _series: _Values

    def size_now(self) -> int | None:
        if self._series.fixed_size is not None:
            return self._series.fixed_size
        sizes = self._series.sizes_now(self._shard)
        if sizes is not None and (size := sizes.item(self._row)) != MALFORMED:
            return size
        return super().size_now()

    def _lay_out(self, shard: OpenShard, limit: float) -> tuple[bytes, int, int] | None:
        series, schema = self._series, shard.entry.schema
        encoding = series.column.encoding
        start, size = schema.locate(shard.read, self._row)[series.place_in(schema)]
        outline = encoding.outline(shard.read, start, size)
        header = b"" if series.bare else outline.header
        if header is not None:
            return header, start + outline.skip, size - outline.skip
        return (encoding.render(shard.read(start, size)), 0, 0) if size <= limit else None


class _RowFile(_SampleFile):
    __slots__ = ()

    def _lay_out(self, shard: OpenShard, limit: float) -> tuple[bytes, int, int] | None:
        schema = shard.entry.schema
        places = schema.locate(shard.read, self._row)
        stored = sum(size for _, size in places)
        if stored > MAX_ROW_BYTES:
            raise MalformedError(
                f"it has {stored:,} bytes, and rows/ shows samples of up to {MAX_ROW_BYTES:,}. "
                "Read it from samples/."
            )
        if stored > limit:
            return None
        members = (
            json.dumps(column.name).encode() + b":" + column.encoding.to_json(shard.read(*place))
            for column, place in zip(schema.columns, places, strict=True)
        )
        return b"{" + b",".join(members) + b"}\n", 0, 0
