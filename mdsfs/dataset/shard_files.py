"""Fetches the files of one shard of a mount with --files, and gives them as that shard's bytes."""

import asyncio
import random
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import closing
from functools import cache

from mdsfs.errors import ChangedError, DamagedError, TryAgainError
from mdsfs.formats.file_listing import SHARD_BYTES, Files
from mdsfs.options import FILES_PER_DOWNLOAD
from mdsfs.stores.checksums import checked
from mdsfs.stores.chunks import CHUNK_BYTES
from mdsfs.stores.model import Precondition, QuickGet, Store

_TRIES = 3
_PAUSE_SECONDS = 0.05
_CHUNK_SECONDS = 0.1

_Part = tuple[int, range]
"""The number of a file in its shard, and a span of that file."""
_starting = threading.Lock()


class ShardFiles:
    def __init__(self, roots: Sequence[Store], files: Files, not_after: int | None) -> None:
        self._files, self._paths, self.sizes = files, files.paths(), files.sizes
        self._stores = [roots[number] for number in files.roots]
        self._not_after = not_after

    def chunks(self, span: range) -> Generator[bytes, None, None]:
        pieces = list(self._pieces(span))
        needed = [piece for piece in pieces if isinstance(piece, tuple)]
        if sum(self.sizes) > SHARD_BYTES:
            for piece in pieces:
                yield from [piece] if isinstance(piece, bytes) else self._stream(*piece)
            return
        # Each shard has threads of its own, so that a stalled one holds up no other.
        requests = ThreadPoolExecutor(FILES_PER_DOWNLOAD)
        try:
            with closing(self._contents(needed, requests)) as contents:
                yield from _in_chunks(p if isinstance(p, bytes) else next(contents) for p in pieces)
        finally:
            requests.shutdown(wait=False, cancel_futures=True)

    def _contents(self, parts: list[_Part], requests: Executor) -> Generator[bytes, None, None]:
        """The quick way runs on asyncio: a thread for each request takes a third more CPU."""
        quick = {store: store.quick_get() for store in set(self._stores)}
        if not any(quick.values()):
            yield from requests.map(self._read, parts)
            return
        loop, todo, found = _event_loop(), enumerate(parts), dict[int, bytes | Exception]()

        async def read_some() -> None:
            for place, part in todo:
                try:
                    found[place] = await self._read_quickly(
                        quick[self._stores[part[0]]], part
                    ) or await loop.run_in_executor(requests, self._read, part)
                except Exception as error:
                    found[place] = error
                    return

        async def read_all() -> None:
            await asyncio.gather(*(read_some() for _ in range(FILES_PER_DOWNLOAD)))

        work = asyncio.run_coroutine_threadsafe(read_all(), loop)
        try:
            for place in range(len(parts)):
                while place not in found:  # Waking this thread for each file would cost too much.
                    wait([work], _CHUNK_SECONDS)
                if isinstance(content := found.pop(place), Exception):
                    raise content
                yield content
        finally:
            work.cancel()

    async def _read_quickly(self, get: QuickGet | None, part: _Part) -> bytes | None:
        number, span = part
        if get and (tag := self._files.tags[number]) and len(span) == self.sizes[number]:
            content = await get(self._paths[number], tag)
            return content if content and len(content) == len(span) else None
        return None

    def _pieces(self, span: range) -> Iterator[bytes | _Part]:
        start = 0
        for piece in self._files.pieces():
            size = len(piece) if isinstance(piece, bytes) else self.sizes[piece]
            if part := range(max(span.start - start, 0), min(span.stop - start, size)):
                yield piece[part.start : part.stop] if isinstance(piece, bytes) else (piece, part)
            start += size

    def _read(self, piece: _Part) -> bytes:
        """Tries a few times, since among hundreds of requests some will always fail."""
        for _ in range(_TRIES - 1):
            try:
                return b"".join(self._stream(*piece))
            except (DamagedError, TryAgainError) as error:
                if isinstance(error, TryAgainError) and error.retry_after:
                    raise
                time.sleep(random.uniform(_PAUSE_SECONDS, 2 * _PAUSE_SECONDS))
        return b"".join(self._stream(*piece))

    def _stream(self, number: int, span: range) -> Iterator[bytes]:
        store, path, size = self._stores[number], self._paths[number], self.sizes[number]
        wanted, received = Precondition(self._not_after, self._files.tags[number]), 0
        url = f"{store.url}/{path}"
        try:
            with store.get(path, wanted, None if len(span) == size else span) as download:
                if download.info.size not in (size, None):
                    raise ChangedError
                for chunk in checked(download.chunks, download.checksum):
                    received += len(chunk)
                    yield chunk
            if received != len(span):
                raise DamagedError(f"it has {received:,} bytes in place of {len(span):,}")
        except DamagedError as error:
            raise DamagedError(f"{url!r}: {error}") from None
        except ChangedError:
            raise ChangedError(
                f"{url!r} has changed since it was listed: mount again to get the new one"
            ) from None


def _in_chunks(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Each chunk costs a write and wakes the serving loop. A slow store still shows progress."""
    chunk, size, due = [], 0, time.monotonic() + _CHUNK_SECONDS
    for piece in pieces:
        chunk.append(piece)
        if (size := size + len(piece)) >= CHUNK_BYTES or time.monotonic() > due:
            yield b"".join(chunk)
            chunk, size, due = [], 0, time.monotonic() + _CHUNK_SECONDS
    yield b"".join(chunk)


def _event_loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _started_loop()


@cache
def _started_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
