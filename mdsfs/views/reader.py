"""Turns pieces into bytes. All views read their shards through this module."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import TypeVar

import trio

from mdsfs.errors import MdsfsError
from mdsfs.formats.model import ShardTable
from mdsfs.prefetch.cache import ShardCache
from mdsfs.shards.provider import Shards
from mdsfs.shards.shard import OpenShard
from mdsfs.shards.spans import MergedReads
from mdsfs.shards.together import together
from mdsfs.views.pieces import LITERAL, SOURCE, ZEROS, Extent, Pieces, group_by_shard

T = TypeVar("T")

LIGHT_BYTES = 2 << 20
LIGHT_PIECES = 8192
"""Work up to these amounts is done on the serving loop, because a thread would cost more."""
_TURN_SECONDS = 0.0005
_MAX_SHARDS_AT_ONCE = 64

_OPENING_SECONDS = 1.0

_FEW_PIECES = 16
_SOURCE_SHIFT = 40


class _Blocks:
    """The reads that some pieces need, grouped by their source."""

    def __init__(self, pieces: Pieces) -> None:
        sources, starts, lengths = pieces.array.T
        # Numbering the bytes of all sources in one line lets one sort group and order them.
        merged = MergedReads((sources << _SOURCE_SHIFT) + starts * (sources != ZEROS), lengths)
        self._merged, self._literal = merged, pieces.literal
        offsets = (merged.offsets & ((1 << _SOURCE_SHIFT) - 1)).tolist()
        spans = merged.sizes.tolist()
        _, runs = group_by_shard(merged.offsets >> _SOURCE_SHIFT)
        self._reads = {source: (offsets[run], spans[run]) for source, run in runs.items()}
        self.shards = [source for source in runs if source >= 0]

    def is_light(self, shard: int) -> bool:
        _, sizes = self._reads[shard]
        return len(sizes) <= LIGHT_PIECES // 4 and sum(sizes) <= LIGHT_BYTES

    def read(self, shard: OpenShard) -> list[bytes]:
        return shard.gather(*self._reads[shard.number])

    def join(self, found: dict[int, list[bytes]]) -> bytes:
        """`found` has what `read` returned for each shard."""
        blocks = [memoryview(bytes(size)) for size in self._reads.get(ZEROS, ((), ()))[1]]
        literal = memoryview(self._literal)
        blocks += [literal[offset:] for offset in self._reads.get(LITERAL, ((), ()))[0]]
        blocks += map(memoryview, chain.from_iterable(map(found.__getitem__, self.shards)))
        return self._merged.join(blocks)


def read_pieces(pieces: Pieces, shard: OpenShard) -> bytes:
    """Reads pieces that need no other shard than this one."""
    if len(pieces.array) > _FEW_PIECES:
        blocks = _Blocks(pieces)
        return blocks.join({number: blocks.read(shard) for number in blocks.shards})
    # Most files have two pieces, and merging would take longer than it saves.
    literal = memoryview(pieces.literal)
    parts: list[bytes | memoryview] = []
    for source, start, length in pieces.array.tolist():
        if source == LITERAL:
            parts.append(literal[start : start + length])
        else:
            parts.append(bytes(length) if source == ZEROS else shard.read(start, length))
    return b"".join(parts)


class PieceReader:
    """Reads pieces whose shards may have to be fetched. It is for the trio thread."""

    def __init__(self, shards: Shards, cache: ShardCache) -> None:
        self._shards = shards
        self._cache = cache

    def is_ready(self, pieces: Pieces) -> bool:
        """Whether reading these pieces should need no download."""
        return all(map(self._shards.is_open, pieces.shards()))

    async def cached(self, numbers: Sequence[int]) -> list[int]:
        """Opens and returns those of the shards that need no download."""
        closed = [number for number in numbers if not self._shards.is_open(number)]
        await self._shards.open_cached(closed, _OPENING_SECONDS)
        return list(filter(self._is_cached, numbers))

    async def cached_tables(self, numbers: Sequence[int]) -> dict[int, ShardTable]:
        tables = {}
        for shard in await self.cached(numbers):
            table = self._shards.table_now(shard) or await self.use_if_open(shard, OpenShard.table)
            if table is not None:
                tables[shard] = table
        return tables

    async def use_if_open(self, shard: int, work: Callable[[OpenShard], T]) -> T | None:
        """Like `Shards.use`, but it returns None instead of fetching or failing."""
        with suppress(MdsfsError):
            if self._is_cached(shard):
                return await self._shards.use(shard, work, whole=True)
        return None

    async def if_cached(self, extent: Extent, offset: int) -> Extent | None:
        """Returns a part of the extent for `File.describe`, if its shards need no download."""
        part = await run(partial(extent.around, offset), light=len(extent.pieces.array) < 1024)
        shards = part.pieces.shards()
        return part if await self.cached(shards) == shards else None

    async def read_shard(self, shard: int, pieces: Pieces, *, whole: bool = False) -> bytes:
        """Like `read`, but quicker, for pieces of one shard. `whole` is as in `Shards.use`."""
        work = partial(read_pieces, pieces)
        if _is_light(pieces) and (content := self._shards.use_now(shard, work)) is not None:
            return content
        if pieces.array[:, SOURCE].max() < 0:
            return await self.read(pieces)
        return await self._shards.use(shard, work, whole)

    async def read(self, pieces: Pieces) -> bytes:
        """It copies from each shard by itself, so a cache of one shard is enough."""
        shards, found = self._shards, {}
        blocks = await run(partial(_Blocks, pieces), light=len(pieces.array) <= LIGHT_PIECES)
        turn_ends = time.thread_time() + _TURN_SECONDS
        for shard in filter(blocks.is_light, blocks.shards):
            if (content := shards.use_now(shard, blocks.read)) is not None:
                found[shard] = content
            if time.thread_time() > turn_ends:
                await trio.lowlevel.checkpoint()
                turn_ends = time.thread_time() + _TURN_SECONDS

        async def read_blocks(shard: int) -> None:
            found[shard] = await shards.use(shard, blocks.read, whole=True)

        await self.visit([shard for shard in blocks.shards if shard not in found], read_blocks)
        return await run(partial(blocks.join, found), light=_is_light(pieces))

    async def visit(self, numbers: Sequence[int], work: Callable[[int], Awaitable[None]]) -> None:
        """Works on the shards that one read needs. It fetches as many together as fit the cache."""
        # Open shards go first, because fetching the others may evict them.
        closed = [number for number in numbers if not self._shards.is_open(number)]
        for number in sorted(set(numbers) - set(closed)):
            await work(number)
        if closed:
            largest = max(map(self._cache.room, closed[:_MAX_SHARDS_AT_ONCE]))
            fitting = self._cache.budget // largest if largest else len(closed)
            await together(closed, work, min(max(fitting, 1), _MAX_SHARDS_AT_ONCE))

    def _is_cached(self, shard: int) -> bool:
        """An evicted file stays open for a moment. A trivial use finds that out."""
        return bool(self._shards.use_now(shard, lambda _: True))


async def run(work: Callable[[], T], *, light: bool) -> T:
    return work() if light else await trio.to_thread.run_sync(work)


def _is_light(pieces: Pieces) -> bool:
    return pieces.size <= LIGHT_BYTES and len(pieces.array) <= LIGHT_PIECES
