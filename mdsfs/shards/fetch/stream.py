"""Gives the bytes of a stored file in order, over as many requests as that takes.

A file starts as one plain GET, and a small one ends that way. After a cut, the rest is asked for as
a range. While a reader waits for a large file, the rest is split into ranges, which are fetched at
once on spare download slots. Every later request names the tag that the first answer gave.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from queue import SimpleQueue

from mdsfs.errors import BadRangeError, TryAgainError
from mdsfs.shards.fetch.wanted import WantedShard
from mdsfs.shards.retry import note_retry
from mdsfs.stores.checksums import checked
from mdsfs.stores.model import Download, FileInfo, Precondition

RANGE_BYTES = 8 << 20
"""Each slot buffers one range at most. At 40 MB/s a range takes 200 ms, which hides its latency."""
SMALLEST_SPLIT = 32 << 20
_FAILURES_BEFORE_YIELDING = 6

Chunks = Generator[bytes, None, None]


@contextmanager
def stream_file(
    wanted: WantedShard, form: int, cancelled: threading.Event
) -> Iterator[tuple[FileInfo, Iterator[bytes]]]:
    """Requests one form of a shard. It blocks, and stops retrying once `cancelled` is set."""
    with ExitStack() as request:
        stored = wanted.entry.forms[form]
        first = request.enter_context(
            wanted.store.get(stored.name, wanted.version.precondition(form))
        )
        # The index's own hash covers more than the store's, since it is older than the upload.
        checksum = None if stored.hashes or wanted.entry.raw_hashes else first.checksum
        if not (first.ranged and first.info.tag and first.info.size and wanted.trusts_ranges):
            yield first.info, checked(first.chunks, checksum)
            return
        stream = _Stream(wanted, stored.name, first.info.tag, first.info.size, cancelled)
        try:
            with closing(stream.chunks(first, request.close)) as chunks:
                yield first.info, checked(chunks, checksum)
        except BadRangeError:
            wanted.trusts_ranges = False
            wanted.deadline.start_over()
            raise
        except TryAgainError:
            wanted.deadline.bytes_discarded()
            raise


class _Stream:
    def __init__(
        self, wanted: WantedShard, name: str, tag: str, size: int, cancelled: threading.Event
    ) -> None:
        self._wanted, self._name, self._size = wanted, name, size
        self._precondition = Precondition(wanted.source.not_after, tag)
        self._slots = wanted.slots
        self._cancelled = cancelled

    def chunks(self, first: Download, hang_up: Callable[[], None]) -> Chunks:
        position = next_look = 0
        with closing(self._whole(first, hang_up)) as whole:
            for chunk in whole:
                yield chunk
                position += len(chunk)
                # Splitting is considered again and again, since a reader may begin to wait for a
                # prefetch, and other downloads may free their slots.
                if self._wanted.ticket.urgent and next_look <= position:
                    next_look = position + RANGE_BYTES
                    if self._size - position >= SMALLEST_SPLIT and self._slots_for(1, 2) > 1:
                        break
            else:
                return
        hang_up()
        yield from self._in_parallel(position)

    def _whole(self, first: Download, hang_up: Callable[[], None]) -> Chunks:
        position = 0
        try:
            for chunk in first.chunks:
                position += len(chunk)
                yield chunk
        except TryAgainError as error:
            if position >= self._size:
                raise
            hang_up()
            self._pause(error, 1, self._cancelled)
            yield from self._span(range(position, self._size), self._cancelled, must_range=False)

    def _in_parallel(self, position: int) -> Chunks:
        """Keeps a range under way on each slot that it can get, and reads them in turn."""
        starts = range(position, self._size, RANGE_BYTES)
        spans = deque(range(start, min(start + RANGE_BYTES, self._size)) for start in starts)
        under_way = deque[SimpleQueue[bytes | Exception | None]]()
        ended = threading.Event()
        try:
            while spans or under_way:
                slots = self._slots_for(len(under_way), len(under_way) + len(spans))
                while spans and len(under_way) < slots:
                    under_way.append(SimpleQueue())
                    arguments = spans.popleft(), under_way[-1].put, ended
                    threading.Thread(target=self._fetch, args=arguments, daemon=True).start()
                for item in iter(under_way.popleft().get, None):
                    if isinstance(item, Exception):
                        raise item
                    yield item
        finally:
            ended.set()

    def _fetch(
        self, span: range, put: Callable[[bytes | Exception | None], None], ended: threading.Event
    ) -> None:
        try:
            with closing(self._span(span, ended, must_range=True)) as chunks:
                for chunk in chunks:
                    if ended.is_set():
                        return
                    put(chunk)
            put(None)
        except Exception as error:
            put(error)

    def _span(self, span: range, ended: threading.Event, *, must_range: bool) -> Chunks:
        """Goes on after each failure from where it stopped, until the fetch's deadline."""
        failures = itertools.count(1)
        while True:
            try:
                with self._wanted.store.get(self._name, self._precondition, span) as answer:
                    if answer.info.size != self._size or (must_range and not answer.ranged):
                        raise BadRangeError("the store did not answer with the range asked for")
                    for chunk in answer.chunks:
                        if len(chunk) > len(span):
                            raise BadRangeError("the store sent more than the range asked for")
                        span, failures = span[len(chunk) :], itertools.count(1)
                        yield chunk
                if not span:
                    return
                raise BadRangeError("the store sent less than the range asked for")
            except TryAgainError as error:
                # With no bytes left to ask for, the store has found fault with those that it gave.
                if isinstance(error, BadRangeError) or not span:
                    raise
                self._pause(error, next(failures), ended)

    def _pause(self, error: TryAgainError, failures: int, ended: threading.Event) -> None:
        """Waits before the next try, or raises `error` to give up the slot and the bytes so far."""
        deadline = self._wanted.deadline
        in_the_way = failures >= _FAILURES_BEFORE_YIELDING and self._slots.has_waiting_reader()
        # Other processes may wait for this download, and would mistake a long pause for a stall.
        if in_the_way or error.retry_after > deadline.seconds / 4:
            raise error
        pause = note_retry(error, failures, deadline, self._wanted.counters)
        if ended.wait(pause) or self._cancelled.is_set():
            raise error

    def _slots_for(self, busy: int, wanted: int) -> int:
        return self._slots.resize_from_thread(self._wanted.ticket, busy, wanted)
