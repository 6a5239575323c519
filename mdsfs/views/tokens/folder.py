"""Which token files a column has, why any is absent, and the files that span all shards."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mdsfs.dataset.joined import Dataset
from mdsfs.errors import DamagedError
from mdsfs.formats.columns import folder_name
from mdsfs.formats.model import Ints
from mdsfs.prefetch.sequential import SequentialPrefetcher
from mdsfs.scan.reader import Scan
from mdsfs.scan.token_columns import token_dtypes, touched
from mdsfs.views.computed import int64_npy
from mdsfs.views.context import Context
from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.nodes import Folder, Node, SizedFile
from mdsfs.views.pieces import Extent
from mdsfs.views.summary import group_sizes
from mdsfs.views.tokens.lengths import ScannedTokens
from mdsfs.views.tokens.megatron import declared_dtype, megatron_index, why_no_index
from mdsfs.views.tokens.shard_files import TokenShards

_ALL, _INDEX, _NARROW = "all.bin", "all.idx", "all.uint16.bin"
_UINT16 = np.dtype("<u2")


def tokens_folder(context: Context, view: DatasetView, prefetcher: SequentialPrefetcher) -> Folder:
    dtypes = token_dtypes(view.columns.values())
    return Folder(
        {
            folder_name(name): _column_folder(
                context, TokenShards(context, view, prefetcher, name), name, dtype
            )
            for name, dtype in dtypes.items()
        }
    )


def _column_folder(
    context: Context, shards: TokenShards, name: str, dtype: np.dtype[Any]
) -> Folder:
    files: dict[str, Node] = {"shards": Folder(series=shards)}

    def add_scanned_files(scan: Scan | None) -> None:
        absent = _absent(name, dtype, scan)
        if scan and _ALL not in absent and _ALL not in files:
            files[_ALL] = tokens = _AllTokens(shards, scan.token_bounds[name])
            scanned = ScannedTokens(context.dataset, scan, name, dtype)
            files["lengths.npy"] = int64_npy(context.dataset.num_samples, scanned.lengths)
            if _INDEX not in absent:
                files[_INDEX] = megatron_index(scanned)
            if _NARROW not in absent:
                files[_NARROW] = tokens if dtype == _UINT16 else _NarrowTokens(tokens, dtype)

    async def refresh() -> None:
        add_scanned_files(await context.scans.current())

    add_scanned_files(context.scans.now)
    return Folder(files, refresh=refresh)


def describe_tokens(dataset: Dataset, scan: Scan | None) -> dict[str, Any]:
    described = {}
    for name, dtype in token_dtypes(dataset.columns.values()).items():
        absent = _absent(name, dtype, scan)
        facts: dict[str, Any] = {"path": f"tokens/{folder_name(name)}", "dtype": dtype.name}
        if scan and _ALL not in absent:
            found = scan.tokens[name]
            facts["count"] = int(scan.token_bounds[name][-1]) // dtype.itemsize
            sizes = group_sizes(scan.token_bounds[name], dataset.groups)
            facts["source_counts"] = [size // dtype.itemsize for size in sizes]
            facts["smallest"], facts["largest"] = found.smallest, found.largest
        if _INDEX not in absent:
            facts["idx_dtype"] = declared_dtype(dtype).name
        described[name] = facts | {"absent": absent}
    return described


def _absent(name: str, dtype: np.dtype[Any], scan: Scan | None) -> dict[str, str]:
    """Returns the `all.*` files that the column lacks, each with the reason."""
    found = scan.tokens.get(name) if scan else None
    if scan is None:
        reason = "it needs a complete scan of this version: run `mdsfs scan`"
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


class _AllTokens(SizedFile):
    """Every shard's file, end to end. `bounds` says where each one starts."""

    def __init__(self, shards: TokenShards, bounds: Ints) -> None:
        self._shards = shards
        self._bounds = bounds

    def size_now(self) -> int:
        return int(self._bounds[-1])

    async def read(self, offset: int, size: int) -> bytes:
        spans = {shard: (start, length) for shard, start, length in self._split(offset, size)}
        parts = dict.fromkeys(spans, b"")

        async def read_part(shard: int) -> None:
            parts[shard] = await self._shards.read(shard, *spans[shard])

        await self._shards.context.reader.visit(list(spans), read_part)
        return b"".join(parts.values())

    async def describe(self, offset: int) -> Extent | None:
        if offset >= self.size_now():
            return None
        ((shard, start, _),) = self._split(offset, 1)
        extent = await self._shards.describe_file(shard, start)
        return extent and Extent(extent.start + offset - start, extent.pieces)

    def was_read(self, offset: int, size: int) -> None:
        for shard, _, _ in self._split(offset, min(size, self.size_now() - offset)):
            self._shards.prefetcher.at_shard(shard)

    def _split(self, offset: int, size: int) -> Iterator[tuple[int, int, int]]:
        """Yields each shard that has some of these bytes, with their offset and size there."""
        for shard in touched(self._bounds, offset, size) if size > 0 else ():
            base, end = self._bounds[shard : shard + 2].tolist()
            start, stop = max(offset, base), min(offset + size, end)
            if start < stop:
                yield shard, start - base, stop - start


class _NarrowTokens(SizedFile):
    """All the tokens, converted to uint16."""

    def __init__(self, tokens: _AllTokens, dtype: np.dtype[Any]) -> None:
        self._tokens = tokens
        self._dtype = dtype

    def size_now(self) -> int:
        return self._tokens.size_now() // self._dtype.itemsize * _UINT16.itemsize

    async def read(self, offset: int, size: int) -> bytes:
        first, skip = divmod(offset, _UINT16.itemsize)
        count, width = -(-(skip + size) // _UINT16.itemsize), self._dtype.itemsize
        ids = np.frombuffer(await self._tokens.read(first * width, count * width), self._dtype)
        # A store that has no tags could change a shard unseen, and a cast would wrap round.
        if not _fits_uint16(int(ids.min(initial=0)), int(ids.max(initial=0))):
            raise DamagedError("a shard has ids that the scan did not see: run `mdsfs scan` again")
        return ids.astype(_UINT16).tobytes()[skip : skip + size]
