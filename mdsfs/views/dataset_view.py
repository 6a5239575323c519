"""The interface under `samples/`, `values/`, `rows/` and `batches/`."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from mdsfs.dataset.joined import Dataset
from mdsfs.errors import MalformedError
from mdsfs.formats.model import Column, Ints, Shapes, ShardTable
from mdsfs.shards.shard import OpenShard
from mdsfs.views.headers import npy_files
from mdsfs.views.pieces import MISSING, FilePieces, Pieces, group_by_shard

Rows = TypeVar("Rows", int, Ints)

NO_FILE = MISSING - 1


class DatasetView(ABC):
    """Rows that are numbered from 0, shard after shard. Each row is made from one shard.

    A subclass must say what its values are made of, in `value_files`. The other methods follow
    from that if every column is an array with a fixed dtype, and a fixed shape or one axis.
    All methods may be called from any thread.
    """

    parts_per_value = 1
    """About how many stored values go into one of this view's, which multiplies the work."""

    def __init__(
        self, dataset: Dataset, columns: Mapping[str, Column], firsts: Ints, groups: Sequence[range]
    ) -> None:
        """`firsts` bounds the rows of each of the mount's shards. `groups` has each SOURCE's."""
        self.dataset = dataset
        self.columns = columns
        self.firsts = firsts
        self.groups = groups
        self.count = int(firsts[-1])
        # Searching a memoryview gives plain ints, at a fraction of the cost of a numpy call.
        self._firsts = firsts.data

    def locate(self, number: int) -> tuple[int, int]:
        """Returns the shard that a row comes from, and the row's place among that shard's."""
        shard = bisect_right(self._firsts, number) - 1
        return shard, number - self._firsts[shard]

    def values_in(self, rows: int) -> int:
        """Returns about how many stored values it takes to make so many rows."""
        return rows * max(len(self.columns), 1) * self.parts_per_value

    def indexes(self, numbers: Ints) -> Ints:
        """Returns what `__index__`, `order.npy` and error messages call these rows."""
        return numbers

    def shards_with(self, column: str) -> NDArray[np.bool_] | None:
        """Returns which shards have the column, or None if all do."""
        return None

    def may_lack(self, column: str) -> bool:
        """Whether the index allows a row to have no value in the column."""
        return self.columns[column].encoding.is_nullable or self.shards_with(column) is not None

    def present(self, shard: int, table: ShardTable, rows: Ints, column: str) -> NDArray[np.bool_]:
        """Returns which of these rows have a value in the column."""
        return np.ones(len(rows), np.bool_)

    def stored_bytes(self) -> int:
        """Returns about how many bytes all the rows have together."""
        return int(self.dataset.raw_sizes[np.diff(self.firsts) > 0].sum())

    def is_quick(self, shard: int) -> bool:
        """False while making any of a shard's files takes too long for the serving loop."""
        return True

    def sizes_now(self, shard: int, rows: Rows, column: str, *, bare: bool) -> Rows | None:
        """Returns the sizes of files, if they are known without the shard. Some may be `MISSING`.

        That of an absent value is `NO_FILE`. `bare` is true for the files in `values/`, and false
        for those in `samples/`.
        """
        return None

    @abstractmethod
    def value_files(
        self, shard: int, table: ShardTable, rows: Ints, columns: Sequence[str]
    ) -> FilePieces:
        """Returns the files in `values/`, column after column. An absent value's is empty."""

    def sample_files(self, shard: OpenShard, rows: Ints, column: str) -> FilePieces:
        """Returns the files in `samples/`, for a column that the shard has.

        That of an absent value is `MISSING`.
        """
        encoding = self.columns[column].encoding
        assert encoding.dtype is not None
        values = self.value_files(shard.number, shard.table(), rows, [column])
        return npy_files(values, encoding.dtype, encoding.shape)

    def file(
        self, shard: OpenShard, row: int, column: str, *, bare: bool, limit: float
    ) -> Pieces | None:
        """Returns one file, or None if that means converting a value of over `limit` bytes."""
        rows = np.array([row])
        if bare:
            files = self.value_files(shard.number, shard.table(), rows, [column])
        else:
            files = self.sample_files(shard, rows, column)
        if files.sizes[0] == MISSING:
            raise MalformedError(f"its value in column {column!r} is malformed")
        return files.pieces

    def stored_values(self, shard: OpenShard, row: int) -> list[tuple[Column, Pieces]]:
        """Returns a row's values, in the form that their columns' encodings parse."""
        return [
            (column, pieces)
            for name, column in self.columns.items()
            if (pieces := self.file(shard, row, name, bare=True, limit=0))
        ]

    def array_dtypes(self, shard: int, table: ShardTable, rows: Ints, column: str) -> Ints | int:
        """Returns `ord(dtype.char)` of each array, in a column that has no fixed dtype."""
        return 0

    def array_shapes(self, shard: int, table: ShardTable, rows: Ints, column: str) -> list[Shapes]:
        """Returns the shapes that do not have exactly one axis, with their places in `rows`."""
        return []


class RowsByShard:
    """Some rows of a view, in any order, grouped so that each shard is visited once."""

    def __init__(self, view: DatasetView, numbers: Ints) -> None:
        self.numbers = numbers
        self.shards = view.firsts.searchsorted(numbers, "right") - 1
        rows = numbers - view.firsts.take(self.shards)
        self._order, runs = group_by_shard(self.shards)
        self.places = {shard: self._order[run] for shard, run in runs.items()}
        """For each shard, where its rows stand in `numbers`."""
        self.rows = {shard: rows.take(places) for shard, places in self.places.items()}

    def join(self, found: Mapping[int, FilePieces], columns: int = 1) -> FilePieces:
        """Joins the files of all the shards, column after column, in the rows' order."""
        if len(found) == 1:
            return next(iter(found.values()))
        counts = np.array([len(rows) for rows in self.rows.values()])
        before = (counts.cumsum() - counts).repeat(counts)
        first_column = before * (columns - 1) + np.arange(len(before))
        numbers = np.empty((columns, len(before)), np.int64)
        numbers[:, self._order] = first_column + np.arange(columns)[:, None] * counts.repeat(counts)
        return FilePieces.concatenate([found[shard] for shard in self.rows]).take(numbers.ravel())
