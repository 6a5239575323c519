"""Runs a conversion, or one part of it.

    a thread reads a section in blocks --> workers parse, map, tokenize and encode the blocks
    --> that thread fills shards with the results, in order --> another compresses and stores them

All workers serve all sections, so one large compressed file keeps them as busy as many small ones.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from mdsfs.convert import columns
from mdsfs.convert.inputs.finding import find_inputs
from mdsfs.convert.inputs.model import Advance, Input, Reading, RecordError, digest
from mdsfs.convert.inputs.mounted import Mounted
from mdsfs.convert.output_folder import OutputFolder
from mdsfs.convert.recipe import TOKENS, Loaded, Recipe
from mdsfs.convert.sections import PlacedBlock, cut_sections
from mdsfs.convert.shards import FullShard, Position, ShardFiller, ShardFormat
from mdsfs.convert.state import EMPTY, LAST, Done, Index, Manifest, State, receipt_bytes
from mdsfs.convert.workers import Workers
from mdsfs.errors import DatasetError, MdsfsError, UsageError
from mdsfs.formats.columns import check_column_names
from mdsfs.formats.limits import MAX_SHARDS
from mdsfs.options import Options
from mdsfs.stores.urls import locate

ShowProgress = Callable[[int], AbstractContextManager[Advance]]
"""Is given the bytes of input that are left to convert."""

_BLOCK_BYTES = 1 << 20
_MIN_BLOCK_BYTES = 4 << 10
_TYPED_BY_MAP = 100
"""Every part runs --map on this many first samples, in one worker, to learn the columns."""


@dataclass(frozen=True)
class Request:
    inputs: Sequence[str]
    output: str
    recipe: Recipe
    whole_files: bool
    shard_size: int
    compression: str | None
    workers: int
    part: int
    parts: int
    append: bool

    def share(self, part: int, sections: int) -> range:
        return range((part - 1) * sections // self.parts, part * sections // self.parts)


@dataclass
class Outcome:
    url: str
    eos: int | None
    shards_written: int = 0
    missing_parts: list[int] = field(default_factory=list)
    index: Index | None = None
    """None until all parts have finished."""


def convert(request: Request, options: Options, show_progress: ShowProgress) -> Outcome:
    folder = OutputFolder(request.output, options)
    inputs = [
        found
        for text in request.inputs
        for found in find_inputs(text, folder.url, options, whole_files=request.whole_files)
    ]
    size = sum(source.size for source in inputs)
    if size // request.shard_size > MAX_SHARDS:
        raise UsageError(f"there would be over {MAX_SHARDS:,} shards: raise --shard-size")
    # A worker takes as long to start as to convert a few blocks, unless --map is slow.
    useful = 1 + size // (_MIN_BLOCK_BYTES if request.recipe.map else _BLOCK_BYTES)
    with Workers(min(request.workers, useful), request.recipe) as workers:
        loaded: Loaded = workers.submit("loaded").result()
        state = State(folder, _manifest(request, inputs, loaded), append=request.append)
        outcome = Outcome(folder.url, loaded.eos)
        if not state.is_finished:
            _Conversion(request, inputs, workers, state, loaded).run(outcome, show_progress)
    if state.is_finished:
        state.clean_up()
        outcome.index = state.index
    return outcome


def _manifest(request: Request, inputs: Sequence[Input], loaded: Loaded) -> Manifest:
    recipe = request.recipe
    tokenizer = xxhash.xxh3_64_hexdigest(recipe.tokenizer.read_bytes()) if recipe.tokenizer else ""
    command = [
        [locate(text).url for text in request.inputs],
        # One mount point serves one dataset after another, so its path does not name an input.
        [source.version for source in inputs if isinstance(source, Mounted)],
        [recipe.map, sorted(recipe.kept or ()), tokenizer, tokenizer and recipe.text_column],
        [request.whole_files, request.shard_size, request.compression],
    ]
    versions = [loaded.map_version, [(source.name, source.version) for source in inputs]]
    return Manifest(command=digest(command), inputs=digest(versions), tokenizer=tokenizer)


class _Conversion:
    def __init__(
        self,
        request: Request,
        inputs: Sequence[Input],
        workers: Workers,
        state: State,
        loaded: Loaded,
    ) -> None:
        self._request, self._workers, self._state = request, workers, state
        self._sections = cut_sections(inputs, request.shard_size)
        size, recipe = sum(source.size for source in inputs), request.recipe
        self._reading = Reading(
            block_bytes=min(max(size // (8 * workers.count), _MIN_BLOCK_BYTES), _BLOCK_BYTES),
            columns=None if recipe.map else recipe.kept,
            for_map=bool(recipe.map),
        )
        encodings = self._choose_encodings(_TYPED_BY_MAP if recipe.map else inputs[0].typed_by)
        self._format = ShardFormat(encodings, request.shard_size, request.compression)
        common = [state.manifest.command, loaded.map_version, list(encodings.items())]
        self._versions = [digest([common, section.version]) for section in self._sections]
        self._failed = threading.Event()

    def run(self, outcome: Outcome, show_progress: ShowProgress) -> None:
        request, state, count = self._request, self._state, len(self._sections)
        state.begin()
        share = request.share(request.part, count)
        done = state.progress(self._versions, clean=share)
        # The last part removes the receipts after it has written the index.
        if state.check_finished():
            return
        left = [number for number in share if not done[number].is_whole]
        # One thread can decompress for about four workers, and a second hides a section's end.
        readers = min(max(self._workers.count // 4, 2), 8)
        with (
            show_progress(sum(self._sections[number].size for number in left)) as advance,
            ThreadPoolExecutor(readers) as threads,
        ):
            written = [threads.submit(self._convert, n, done[n], advance) for n in left]
            outcome.shards_written = sum(future.result() for future in written)
        # Each part looks after it has written, so the last to finish sees all the receipts.
        done = state.progress(self._versions)
        missing = [
            part
            for part in range(1, request.parts + 1)
            if not all(done[number].is_whole for number in request.share(part, count))
        ]
        try:
            if not missing:
                state.finish(done, self._format.schema)
        except MdsfsError:
            # Another part may have finished at the same moment, and removed what we were reading.
            if not state.check_finished():
                raise
        if not (state.is_finished or state.check_finished()):
            outcome.missing_parts = missing

    def _choose_encodings(self, samples: int) -> dict[str, str]:
        guesses: list[dict[str, str]] = []
        first = None
        small = replace(self._reading, block_bytes=min(self._reading.block_bytes, 256 << 10))
        for placed in (placed for section in self._sections for placed in section.blocks(small)):
            asked = self._workers.submit("guesses", placed.block, samples - len(guesses))
            guesses += _result(placed, asked)
            first = first or (placed if guesses else None)
            if len(guesses) == samples:
                break
        if not (first and guesses[0]):
            raise DatasetError("the inputs give no sample, or the first sample has no field")
        names = sorted(guesses[0])
        check_column_names(names)
        encodings = {
            name: columns.settle([g[name] for g in guesses if name in g]) for name in names
        }
        if self._state.index and self._state.index["shards"]:
            encodings = self._encodings_of_dataset(encodings, self._state.index["shards"][-1])
            _result(first, self._workers.submit("encode", first.block, encodings, 0))
        return encodings

    def _encodings_of_dataset(
        self, ours: Mapping[str, str], entry: Mapping[str, Any]
    ) -> dict[str, str]:
        """Under --append the dataset's encodings hold, as long as they take our kinds of values."""
        theirs: dict[str, str] = dict(
            zip(entry["column_names"], entry["column_encodings"], strict=True)
        )

        def agree(name: str) -> bool:
            if name == TOKENS and self._request.recipe.tokenizer:
                return ours[name] == theirs[name]
            family = columns.family(ours[name])
            return columns.family(theirs[name]) == family or (theirs[name], family) == (
                "json",
                "arrays",
            )

        if ours.keys() != theirs.keys() or not all(map(agree, ours)):
            raise UsageError(
                f"--append needs the dataset's columns, {theirs}, but the inputs give {ours}: "
                "match them with --columns or --map"
            )
        return theirs

    def _convert(self, section: int, done: Done, advance: Advance) -> int:
        """Writes the shards that a section still lacks, and returns how many those were."""
        try:
            start = Position()
            if done.receipts:
                start = self._state.read_receipt(done.receipts[-1])[0].following or start
            number, written = len(done.receipts), 0
            with ThreadPoolExecutor(1) as writer:
                storing: Future[None] | None = None
                for shard in self._shards(section, start, advance):
                    if storing:
                        storing.result()
                    storing = writer.submit(self._store, section, number + written, shard)
                    written += bool(shard.samples)
                    del shard
                if storing:
                    storing.result()
            return written
        except BaseException:
            self._failed.set()
            raise

    def _shards(self, section: int, start: Position, advance: Advance) -> Iterator[FullShard]:
        filler = ShardFiller(self._format, start)
        pending = deque[tuple[PlacedBlock, Future[Any]]]()

        def fill(keep: int) -> Iterator[FullShard]:
            while len(pending) > keep:
                placed, encoded = pending.popleft()
                yield from filler.add(_result(placed, encoded), placed.position)

        if self._failed.is_set():
            return
        for placed in self._sections[section].blocks(self._reading, advance):
            if self._failed.is_set():
                return
            if (skip := start.record - placed.position) < placed.block.count:
                job = self._workers.submit("encode", placed.block, self._format.encodings, skip)
                pending.append((placed, job))
                yield from fill(keep=self._workers.count + 2)
        yield from fill(keep=0)
        yield filler.last()

    def _store(self, section: int, number: int, shard: FullShard) -> None:
        ending, receipt = EMPTY, b""
        if shard.samples:
            name = self._state.name_of(section, number)
            content, entry, record = self._format.finish(shard, name, min(self._workers.count, 4))
            self._state.add_shard((entry["zip_data"] or entry["raw_data"])["basename"], content)
            ending = "" if shard.following else LAST
            receipt = receipt_bytes(entry, shard.following, record)
        self._state.add_receipt(section, number, self._versions[section], ending, receipt)


def _result(placed: PlacedBlock, job: Future[Any]) -> Any:
    try:
        return job.result()
    except RecordError as error:
        raise placed.located(error) from None
