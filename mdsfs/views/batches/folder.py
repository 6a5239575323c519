"""Names and numbers the batch files."""

from collections.abc import Sequence
from functools import partial

from mdsfs.errors import BadNameError
from mdsfs.plans.names import parse_count, parse_pairs
from mdsfs.views.batches.access import FILE_NAME, BatchSource
from mdsfs.views.batches.columns_file import COLUMNS_FILE, describe_columns
from mdsfs.views.batches.maker import Batch, BatchMaker
from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.nodes import File, Folder, Lazy, Naming, Node, Series
from mdsfs.views.order import Order, waiting_at
from mdsfs.views.pieces import MAX_DESCRIBED_PIECES, Extent, FileRun

KEYS = ("size", "shapes")
MAX_SIZE = 65_536
MAX_VALUES = 1 << 20
MAX_MEAN_BYTES = 1 << 30

_DESCRIBED_FILES = 128


def batches_folder(maker: BatchMaker, view: DatasetView, order: Order) -> Folder:
    return Folder(on_demand=partial(_sized_folder, maker, view, order))


def parse_batch_name(name: str) -> tuple[int, bool]:
    """Returns the batch size, and whether the files have shapes."""
    if "=" not in name:
        if not (name.isascii() and name.isdigit()) or name.startswith("0") or int(name) > MAX_SIZE:
            raise BadNameError(
                f"a batch size is a number from 1 to {MAX_SIZE}, with no leading zero"
            )
        return int(name), False
    given = parse_pairs(name, "batch folder", KEYS, "size=8,shapes=true")
    if "size" not in given:
        raise BadNameError("a batch folder needs a size, as in size=8,shapes=true")
    if (shapes := given.get("shapes", "false").lower()) not in ("true", "false"):
        raise BadNameError(f"shapes is true or false, not {given['shapes']!r}")
    return parse_count("size", given["size"], range(1, MAX_SIZE + 1)), shapes == "true"


def _sized_folder(maker: BatchMaker, view: DatasetView, order: Order, name: str) -> Folder:
    size, shapes = parse_batch_name(name)
    longest = min(size, -(-order.count // order.lanes))
    if view.values_in(longest) > MAX_VALUES:
        raise BadNameError(
            f"a batch has at most {MAX_VALUES:,} values: with {view.values_in(1)} in each sample, "
            f"that is {MAX_VALUES // view.values_in(1)} samples"
        )
    raw_size = view.stored_bytes()
    if longest * raw_size > MAX_MEAN_BYTES * view.count:
        raise BadNameError(
            f"a batch of average samples has at most {MAX_MEAN_BYTES >> 30} GiB: here, that is "
            f"{MAX_MEAN_BYTES * view.count // raw_size} samples"
        )
    columns = maker.columns(view, shapes)
    unlisted: dict[str, Node] = {
        FILE_NAME: maker.access.file(BatchSource(view, order, columns, size)),
        COLUMNS_FILE: Lazy(partial(describe_columns, view, columns)),
    }
    return Folder(series=_Batches(maker, view, order, size, shapes), unlisted=unlisted)


class _Batches(Series):
    """Batch `n` is the next `size` samples of lane `n % lanes`.

    The longer lanes come first, so a batch that only they have leaves no gap in the numbers.
    """

    def __init__(
        self, maker: BatchMaker, view: DatasetView, order: Order, size: int, shapes: bool
    ) -> None:
        steps, longer = divmod(order.count, order.lanes)
        count = longer * (steps // size + 1) + (order.lanes - longer) * -(-steps // size)
        super().__init__(count, Naming(10, ".safetensors"), in_subfolders=True)
        self.stride = order.lanes
        self.maker = maker
        self._view = view
        self._order = order
        self._size = size
        self._shapes = shapes

    def file(self, number: int) -> File:
        return _BatchFile(self, number)

    def listing_now(self, start: int, stop: int) -> Sequence[tuple[int, int | None]]:
        """It gives no sizes, because laying out every batch would take seconds."""
        return [(number, None) for number in range(start, stop)]

    async def describe(self, number: int) -> FileRun | None:
        values = self._view.values_in(len(self.batch(number).positions))
        count = min(MAX_DESCRIBED_PIECES // values, _DESCRIBED_FILES)
        files = await self.maker.describe(self.batch(number, count), self._size) if count else None
        return None if files is None else FileRun(number, self.stride, files)

    def batch(self, number: int, count: int = 1) -> Batch:
        """With a `count`, it has the rows of that many of the lane's batches."""
        order = self._order
        turn, lane = divmod(number, order.lanes)
        positions = range(lane, order.count, order.lanes)
        positions = positions[turn * self._size : (turn + count) * self._size]
        return Batch(self._view, order, positions, self._shapes)

    def reading(self, numbers: range) -> None:
        self._order.reading(self.batch(numbers.start, len(numbers)).positions)


class _BatchFile(File):
    __slots__ = ("_batch", "_series")

    def __init__(self, series: _Batches, number: int) -> None:
        self._series = series
        self._batch = series.batch(number)

    def size_now(self) -> int | None:
        """Even a fixed size is kept back until the shards are here.

        People map these files, so a wait or an error must come at `open`, and not as SIGBUS.
        """
        pieces = self._series.maker.pieces_now(self._batch)
        return None if pieces is None else pieces.size

    async def size(self) -> int:
        if (size := self.size_now()) is not None:
            return size
        # The kernel asks for the size before it opens, so this is where a cold reader waits.
        with waiting_at(self._batch.order, self._batch.positions):
            return (await self._series.maker.pieces(self._batch)).size

    async def read(self, offset: int, size: int) -> bytes:
        with waiting_at(self._batch.order, self._batch.positions):
            return await self._series.maker.read(self._batch, offset, size)

    def was_read(self, offset: int, size: int) -> None:
        self._batch.order.reading(self._batch.positions)

    async def describe(self, offset: int) -> Extent | None:
        return await self._series.maker.describe_range(self._batch, offset)
