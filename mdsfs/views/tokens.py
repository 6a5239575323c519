"""`tokens/`: each integer array column as flat files, and why any of them is absent."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mdsfs.dataset.joined import Dataset
from mdsfs.errors import DamagedError
from mdsfs.formats.columns import folder_name
from mdsfs.prefetch.sequential import InOrder
from mdsfs.scan.reader import Scan
from mdsfs.scan.token_columns import token_dtypes
from mdsfs.shards.provider import Shards
from mdsfs.views.megatron import MegatronIndex, declared_dtype, why_no_index
from mdsfs.views.nodes import File, Folder, Naming, Node, Series
from mdsfs.views.token_runs import TokenRuns

_ALL, _INDEX, _NARROW = "all.bin", "all.idx", "all.uint16.bin"
_UINT16 = np.dtype("<u2")


def tokens_folder(shards: Shards, ahead: InOrder, scan: Scan | None) -> Folder:
    folders = {}
    for name, dtype in token_dtypes(shards.dataset.columns.values()).items():
        runs = TokenRuns(shards, ahead, scan, name, dtype)
        files: dict[str, Node] = {"shards": Folder(series=_ShardFiles(runs))}
        absent = _absent(name, dtype, scan)
        if scan and _ALL not in absent:
            count = _count(name, dtype, scan)
            files[_ALL] = _AllTokens(runs, count, dtype)
            if _INDEX not in absent:
                files[_INDEX] = MegatronIndex(shards.dataset, scan, name, dtype)
            if _NARROW not in absent:
                files[_NARROW] = _AllTokens(runs, count, _UINT16)
        folders[folder_name(name)] = Folder(files)
    return Folder(folders)


def describe_tokens(dataset: Dataset, scan: Scan | None) -> dict[str, Any]:
    described = {}
    for name, dtype in token_dtypes(dataset.columns.values()).items():
        absent = _absent(name, dtype, scan)
        facts: dict[str, Any] = {"path": f"tokens/{folder_name(name)}", "dtype": dtype.name}
        if scan and _ALL not in absent:
            found = scan.tokens[name]
            facts["count"] = _count(name, dtype, scan)
            facts["smallest"], facts["largest"] = found.smallest, found.largest
        if _INDEX not in absent:
            facts["idx_dtype"] = declared_dtype(dtype).name
        described[name] = facts | {"absent": absent}
    return described


def _count(name: str, dtype: np.dtype[Any], scan: Scan) -> int:
    return int(scan.token_bounds[name][-1]) // dtype.itemsize


def _absent(name: str, dtype: np.dtype[Any], scan: Scan | None) -> dict[str, str]:
    """The `all.*` files that the column lacks, each with the reason."""
    found = scan.tokens.get(name) if scan else None
    if scan is None:
        reason = "it needs a complete scan of this version: run `mdsfs scan`, then mount again"
    elif found is None:
        reason = "the scan was made with another --column-dtype: run `mdsfs scan` with this one"
    elif found.malformed is not None:
        reason = f"the value of sample {found.malformed} is malformed"
    else:
        absent = {}
        if why := why_no_index(dtype, found):
            absent[_INDEX] = why
        if not _fits_uint16(found.smallest or 0, found.largest or 0):
            absent[_NARROW] = (
                f"the ids run from {found.smallest} to {found.largest}, which uint16 cannot hold"
            )
        return absent
    return dict.fromkeys((_ALL, _INDEX, _NARROW), reason)


def _fits_uint16(smallest: int, largest: int) -> bool:
    return smallest >= 0 and largest < 1 << 16


class _ShardFiles(Series):
    def __init__(self, runs: TokenRuns) -> None:
        super().__init__(runs.shards.dataset.num_shards, Naming(6, ".bin"), bucketed=False)
        self._runs = runs

    def file(self, number: int) -> File | None:
        return _ShardTokens(self._runs, number) if self._runs.has(number) else None

    def shards_behind(self, start: int, stop: int) -> Sequence[int]:
        return [number for number, size in self.listing_now(start, stop) if size is None]


class _ShardTokens(File):
    __slots__ = ("_runs", "_shard")

    def __init__(self, runs: TokenRuns, shard: int) -> None:
        self._runs = runs
        self._shard = shard

    def size_now(self) -> int | None:
        return self._runs.size_now(self._shard)

    async def size(self) -> int:
        size = self.size_now()
        return (await self._runs.run(self._shard)).size if size is None else size

    async def open(self) -> None:
        await self._runs.wait_for(self._shard)

    async def read(self, offset: int, size: int) -> bytes:
        return await self._runs.read(self._shard, offset, size) if size else b""


class _AllTokens(File):
    """Holds no shard between reads, so a mapping of it pins none."""

    def __init__(self, runs: TokenRuns, count: int, dtype: np.dtype[Any]) -> None:
        self._runs = runs
        self._size = count * dtype.itemsize
        self._dtype = dtype

    def size_now(self) -> int:
        return self._size

    async def size(self) -> int:
        return self._size

    async def open(self) -> None:
        """Which shard the first read will need is not known."""

    async def read(self, offset: int, size: int) -> bytes:
        stored = self._runs.dtype
        if not size:
            return b""
        if self._dtype == stored:
            return await self._runs.read_all(offset, size)
        first, skip = divmod(offset, _UINT16.itemsize)
        count = -(-(skip + size) // _UINT16.itemsize)
        data = await self._runs.read_all(first * stored.itemsize, count * stored.itemsize)
        ids = np.frombuffer(data, stored)
        # A store that has no tags could change a shard unseen, and a cast would wrap round.
        if not _fits_uint16(int(ids.min()), int(ids.max())):
            raise DamagedError("a shard has ids that the scan did not see: run `mdsfs scan` again")
        return ids.astype(_UINT16).tobytes()[skip : skip + size]
