"""Runs a conversion, or one part of it: finds what is left to do, does it, and publishes it."""

import dataclasses
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass, field

import xxhash
from msgspec.structs import replace

from mdsfs.convert import probing
from mdsfs.convert.gathering import gather
from mdsfs.convert.inputs.finding import find_inputs, shuffled, without
from mdsfs.convert.inputs.model import Advance, Hints, Input, Reading, digest
from mdsfs.convert.inputs.mounted import Mounted, tokenizer_of
from mdsfs.convert.output_folder import OutputFolder
from mdsfs.convert.pipeline import Pipeline
from mdsfs.convert.published import Finished, Manifest, Published
from mdsfs.convert.receipts import Chain, is_whole
from mdsfs.convert.recipe import Columns, Loaded, Recipe
from mdsfs.convert.repeats import find_repeat
from mdsfs.convert.samples import CHANGED, READ, UNEVEN
from mdsfs.convert.sections import cut_sections
from mdsfs.convert.settings import choose_settings
from mdsfs.convert.shards import ShardFormat, encodings_of
from mdsfs.convert.state import State, inputs_digest
from mdsfs.convert.workers import ConvertWorker, Workers
from mdsfs.errors import MdsfsError, UsageError
from mdsfs.formats.facts import TOKEN_COLUMN
from mdsfs.formats.limits import MAX_SHARDS
from mdsfs.options import Options
from mdsfs.stores.urls import locate

ShowProgress = Callable[[int], AbstractContextManager[Advance]]
"""Is given the bytes of input that are left to convert."""

_BLOCK_BYTES = 1 << 20
_MIN_BLOCK_BYTES = 4 << 10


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
    typed: Mapping[str, str]
    """The fields of `Settings` that the command line gives."""
    hints: Hints = field(default_factory=Hints)

    def share(self, part: int, sections: int) -> range:
        return range((part - 1) * sections // self.parts, part * sections // self.parts)


@dataclass
class Outcome:
    url: str
    eos: int | None
    """The id to pack with, whether or not it is stored."""
    passed_over: int = 0
    shards_written: int = 0
    missing_parts: list[int] = field(default_factory=list)
    dataset: Published | None = None
    """None until all parts have finished."""
    finished: Finished | None = None
    """What this conversion added, if there was anything left to add."""


def convert(
    request: Request,
    options: Options,
    show_progress: ShowProgress,
    first: ConvertWorker | None = None,
) -> Outcome:
    """`first` is a worker that has been started already."""
    folder = OutputFolder(request.output, options)
    inputs = find_inputs(
        request.inputs, folder.url, options, request.hints, whole_files=request.whole_files
    )
    size, recipe = sum(source.size for source in inputs), request.recipe
    tokenizer = xxhash.xxh3_64_hexdigest(recipe.tokenizer.read_bytes()) if recipe.tokenizer else ""
    # A worker takes as long to start as to convert a few blocks, unless --map is slow.
    useful = 1 + size // (_MIN_BLOCK_BYTES if recipe.map or recipe.chat else _BLOCK_BYTES)
    with Workers(min(request.workers, useful), recipe, first) as workers:
        loaded: Loaded
        (loaded,) = workers.call(lambda: "at the start", "loaded")
        command = _command(request, inputs, tokenizer)
        state = State(folder, command, append=request.append, in_parts=request.parts > 1)
        settings = choose_settings(
            request.typed,
            state.fixed_settings(),
            state.usual_settings(),
            loaded.tokenizer,
            loaded.own_ends,
        )
        known = state.known(inputs, loaded.version)
        eos = loaded.own_ends.get("eos") if settings.eos is None else settings.eos
        outcome = Outcome(folder.url, eos, passed_over=len(known))
        inputs = without(inputs, known)
        manifest = Manifest(
            command=command,
            inputs=inputs_digest(inputs, loaded.version),
            tokenizer=tokenizer,
            settings=settings,
        )
        if inputs and not state.adopt(manifest):
            if request.whole_files and settings.order == "shuffled":
                inputs = [shuffled(inputs)]
            conversion = _Conversion(request, inputs, workers, state, loaded)
            if not conversion.run(outcome, show_progress, folder):
                return outcome
    state.clean_up()
    outcome.dataset, outcome.finished = state.dataset, state.dataset.conversions.get(state.id)
    return outcome


def _command(request: Request, inputs: Sequence[Input], tokenizer: str) -> str:
    recipe = request.recipe
    command = [
        [locate(text).url for text in request.inputs],
        [source.version for source in inputs if isinstance(source, Mounted)],
        [recipe.map, sorted(recipe.kept or ()), tokenizer, tokenizer and recipe.text_column],
        [request.whole_files, request.shard_size, request.compression],
    ]
    hints = [astuple(request.hints)] * (request.hints != Hints())
    return digest(command + ["chat"] * recipe.chat + hints)


class _Conversion:
    def __init__(
        self,
        request: Request,
        inputs: Sequence[Input],
        workers: Workers,
        state: State,
        loaded: Loaded,
    ) -> None:
        self._request, self._inputs, self._state = request, inputs, state
        size, recipe = sum(source.size for source in inputs), request.recipe
        if size // request.shard_size + len(state.dataset.shards) > MAX_SHARDS:
            raise UsageError(f"there would be over {MAX_SHARDS:,} shards: raise --shard-size")
        self._sections = cut_sections(inputs, request.shard_size)
        reading = Reading(
            block_bytes=min(max(size // (8 * workers.count), _MIN_BLOCK_BYTES), _BLOCK_BYTES),
            columns=None if recipe.map else recipe.needed,
            for_map=bool(recipe.map),
        )
        settings = state.manifest.settings
        earlier = self._earlier_encodings()
        required = state.dataset.complete_columns()
        encodings = probing.choose_encodings(
            self._sections, reading, workers, recipe, settings, earlier, required
        )
        self._tokenizer = None
        if loaded.tokenizer:
            self._tokenizer = replace(loaded.tokenizer, bos=settings.bos, eos=settings.eos)
        elif TOKEN_COLUMN in encodings:
            self._tokenizer = tokenizer_of(inputs)
        if state.is_of_version_1:
            self._tokenizer = None
        state.check_fits(encodings, self._tokenizer)
        self._format = ShardFormat(
            encodings, request.shard_size, request.compression, workers.count
        )
        usual = Columns(encodings, may_widen=not state.dataset.shards)
        self._pipeline = Pipeline(workers, reading, self._format, usual, settings, state.receipts)
        common: list[object] = [state.manifest.command, loaded.version, list(encodings.items())]
        common += [] if state.is_of_version_1 else [state.id, settings.effect]
        self._versions = [digest([common, section.version]) for section in self._sections]

    def run(self, outcome: Outcome, show_progress: ShowProgress, folder: OutputFolder) -> bool:
        """Returns whether the dataset now has the conversion."""
        request, state, count = self._request, self._state, len(self._sections)
        try:
            state.begin()
            chains = state.receipts.chains(self._versions)
            # The last part removes the receipts after it has written the index.
            if state.check_finished():
                return True
            left = [n for n in request.share(request.part, count) if not is_whole(chains[n])]
            with show_progress(sum(self._sections[n].size for n in left)) as advance:
                outcome.shards_written = self._pipeline.run(
                    [(n, self._sections[n], self._versions[n], chains[n]) for n in left], advance
                )
            # Each part looks after it has written, so the last to finish sees all the receipts.
            chains = state.receipts.chains(self._versions)
            missing = [
                part
                for part in range(1, request.parts + 1)
                if not all(is_whole(chains[number]) for number in request.share(part, count))
            ]
            if not missing:
                self._publish(chains, folder)
                return True
        except MdsfsError:
            # Another run may have finished in the meantime, and removed what we were using.
            if state.check_finished():
                return True
            raise
        if state.check_finished():
            return True
        if request.part in missing:
            raise MdsfsError(f"files were removed from {outcome.url}: run this command again")
        outcome.missing_parts = missing
        return False

    def _earlier_encodings(self) -> dict[str, str]:
        """Those of the dataset, or of the shards that version 1 has written."""
        state = self._state
        if state.dataset.shards or not state.is_of_version_1:
            return state.dataset.types
        entry = state.receipts.read(state.receipts.links()[0])[0].entry
        return encodings_of(entry) if entry else {}

    def _publish(self, chains: Sequence[Chain], folder: OutputFolder) -> None:
        with tempfile.TemporaryFile() as scan:
            added, scan_hash = gather(chains, self._sections, self._state.receipts, folder, scan)
            if repeat := find_repeat(self._inputs, added, self._state, folder):
                self._state.discard()
                raise folder.refusal(
                    f"has samples of {repeat.name!r} already, from release 0.3.0",
                    "give only the new files, or convert into a new folder",
                )
            source, is_alone = self._inputs[0], len(self._inputs) == 1
            if (
                isinstance(source, Mounted)
                and is_alone
                and added.records.keys() & {READ, UNEVEN} == {READ}
            ):
                added = dataclasses.replace(added, made_from=source.origin)
            tokenizer = self._tokenizer
            if tokenizer and CHANGED in added.records and not self._request.recipe.tokenizer:
                tokenizer = tokenizer.without_ends()
            added = dataclasses.replace(added, tokenizer=tokenizer)
            self._state.publish(self._inputs, added, (scan, scan_hash))
