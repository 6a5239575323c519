"""Turns sections of the inputs into stored shards.

    a thread reads a section in blocks --> workers parse, map, tokenize and encode the blocks
    --> that thread fills shards with the results, in order --> others compress and store them

All workers serve all sections, so one large compressed file keeps them as busy as many small ones.
Large values of local files skip the workers: the last threads read them into the shards.
"""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial

from mdsfs.convert.inputs.model import Advance, Reading
from mdsfs.convert.receipts import Chain, Receipts
from mdsfs.convert.recipe import Columns
from mdsfs.convert.samples import Samples
from mdsfs.convert.sections import PlacedBlock, Section
from mdsfs.convert.settings import Settings
from mdsfs.convert.shards import FullShard, Position, ShardFiller, ShardFormat
from mdsfs.convert.workers import Workers
from mdsfs.errors import DatasetError

log = logging.getLogger(__name__)

Work = tuple[int, Section, str, Chain]
"""A section after its number, then its version and what is stored of it."""

_CALL_BYTES = 4 << 20
_FIRST_CALL_RECORDS = 16
_MAX_WRITERS = 4
"""For one section. Each holds a shard."""


class Pipeline:
    def __init__(
        self,
        workers: Workers,
        reading: Reading,
        shard_format: ShardFormat,
        columns: Columns,
        settings: Settings,
        receipts: Receipts,
    ) -> None:
        self._workers, self._reading, self._format = workers, reading, shard_format
        self._columns, self._settings, self._receipts = columns, settings, receipts
        self._failures: list[BaseException] = []
        self._call_records = _FIRST_CALL_RECORDS if reading.for_map else 1 << 62
        """--map may return far more than it is given, so it gets as much as gives `_CALL_BYTES`."""

    def run(self, work: Sequence[Work], advance: Advance) -> int:
        """Returns the number of shards that were written."""
        # One thread can decompress for about four workers, and a second hides a section's end.
        at_once = min(max(self._workers.count // 4, 2), 8, len(work) or 1)
        writers = min(max(self._workers.count // at_once, 1), _MAX_WRITERS)
        with ThreadPoolExecutor(at_once) as threads:
            try:
                written = sum(threads.map(partial(self._convert, advance, writers), work))
            except BaseException as interruption:
                self._fail(interruption)
        if self._failures:
            raise self._failures[0]
        return written

    def _fail(self, error: BaseException) -> None:
        self._failures.append(error)
        self._workers.stop()

    def _convert(self, advance: Advance, writers: int, work: Work) -> int:
        section_number, section, version, chain = work
        written = 0
        if self._failures:
            return 0
        writing = deque[Future[str]]()
        with ThreadPoolExecutor(writers) as writer:
            try:
                last = self._receipts.read(chain[-1])[0] if chain else None
                if last and last.unchecked and not section.confirms(last.unchecked):
                    log.warning("the last run's download was damaged: converting that part again")
                    self._receipts.disown(section_number)
                    chain, last = [], None
                (parent := Future[str]()).set_result(chain[-1].hash if chain else version)
                start = last.following if last else None
                for shard in self._shards(section, start or Position(), advance):
                    # Extents are read by the writers, so more of them have work to do.
                    while len(writing) >= (writers if shard.copies else 1):
                        writing.popleft().result()
                    place = section_number, len(chain) + written, parent
                    parent = writer.submit(self._receipts.add, shard, self._format, *place)
                    writing.append(parent)
                    written += bool(shard.samples)
                    del shard
                parent.result()
            except Exception as error:
                self._fail(error)
                # A download's checksum comes last, and damage may stop its parser before that.
                if isinstance(error, DatasetError) and section.is_downloaded:
                    wait(writing)
                    self._receipts.disown(section_number)
        return written

    def _shards(self, section: Section, start: Position, advance: Advance) -> Iterator[FullShard]:
        filler = ShardFiller(self._format, start)
        pending = deque[tuple[PlacedBlock, range, Iterator[Samples]]]()

        def fill(keep: int) -> Iterator[FullShard]:
            while len(pending) > keep:
                placed, numbers, replies = pending.popleft()
                size = 1
                with placed.locating():
                    for samples in replies:
                        size += len(samples.data)
                        place = placed.position, placed.span_number
                        full = filler.add(samples, *place, placed.block.files)
                        yield from map(partial(replace, unchecked=placed.unchecked), full)
                if self._reading.for_map:
                    fitting = _CALL_BYTES * len(numbers) // size
                    self._call_records = max(min(fitting, 2 * self._call_records, 1 << 30), 1)

        for placed in section.blocks(self._reading, advance):
            rest = range(max(start.record - placed.position, 0), placed.block.count)
            while numbers := rest[: self._call_records]:
                arguments = placed.block, numbers, self._columns, self._settings
                replies = self._workers.call(partial(placed.place, numbers), "encode", *arguments)
                pending.append((placed, numbers, replies))
                yield from fill(keep=self._workers.count + 2)
                rest = rest[len(numbers) :]
        yield from fill(keep=0)
        yield filler.last()
