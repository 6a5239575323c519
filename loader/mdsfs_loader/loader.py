"""The `Loader`: a schedule, a reader of its batches, and the count of what the loop was given."""

import operator
import os
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from mdsfs_loader.advice import advice
from mdsfs_loader.batches import Batch
from mdsfs_loader.columns import INDEX
from mdsfs_loader.direct import DirectReads
from mdsfs_loader.folder import Folder
from mdsfs_loader.frameworks import Numpy, Torch, check_framework, moved, mover
from mdsfs_loader.lightning import for_lightning
from mdsfs_loader.progress import Iteration, Progress
from mdsfs_loader.ranks import check_same_version, default_place
from mdsfs_loader.schedule import Schedule
from mdsfs_loader.state import Place, make_state, read_state
from mdsfs_loader.workers import in_workers

_BATCHES_TOGETHER = 8
"""So many may share the memory of a column. A worker's share none, since it sends each alone."""
_MOST_LOOKS = 20


class UnequalStepsError(ValueError):
    """Some rank would have no sample at the last step."""


class Loader:
    """Gives one rank's batches of a mounted dataset. All ranks together get every sample once.

    `path` is any folder of a mount that has a `dataset.json`. Each iteration is the next epoch,
    which has a new order if the folder is a plan with no `epoch` in its name. `rank` and
    `world_size` are the data-parallel ones. By default they are those of `torch.distributed` when
    the loader is used, or else `RANK` and `WORLD_SIZE`, or else 0 and 1.

    A batch is a dictionary. `__index__`, numbers and arrays of a fixed shape are tensors. Every
    other column is a list: of tensors, strings, parsed JSON or bytes, with None where a value is
    absent. The loop gets `transform(batch)`, computed in `num_workers` processes if there are any,
    and then sent to `device`. With `framework="numpy"` it gets arrays, and torch is never imported.

    All ranks take equal steps, so an epoch's last batches may be short. `drop_last` leaves out the
    steps that are not full on every rank. With `stand_ins`, a rank that has run out gets batches of
    repeated samples, whose `__index__` is all -1.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        batch_size: int,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        transform: Callable[[Batch], Any] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        drop_last: bool = False,
        stand_ins: bool = False,
        device: Any = None,
        framework: str = "torch",
    ) -> None:
        check_framework(framework, device, pin_memory)
        self.batch_size = _at_least(1, "batch_size", batch_size)
        self.num_workers = _at_least(0, "num_workers", num_workers)
        self.transform = transform
        self.pin_memory = pin_memory
        self.drop_last = drop_last
        self.stand_ins = stand_ins
        self.device = device
        self.framework = framework
        self.gave_stand_in = False
        """Whether the batch that it gave last was a stand-in."""
        self._rank = None if rank is None else _at_least(0, "rank", rank)
        self._world_size = None if world_size is None else _at_least(1, "world_size", world_size)
        if rank is not None and world_size is not None:
            _below(world_size, "rank", "world_size", rank)
        self._folder = Folder(path)
        self._source = DirectReads(self._folder, self.batch_size)
        self._progress = Progress(Place(0, (0,) * self._folder.lanes), self._schedule)
        self._checked_world_size = 0
        self._files_in_a_row = 0

    @property
    def path(self) -> str:
        return self._folder.path

    @property
    def num_samples(self) -> int:
        """The samples of a whole epoch, on all ranks together."""
        return self._folder.samples

    @property
    def rank(self) -> int:
        rank = default_place()[0] if self._rank is None else self._rank
        return _below(self.world_size, "rank", "world_size", rank)

    @property
    def world_size(self) -> int:
        """It is looked up each time, since Lightning makes the process group after the loader."""
        return self._world_size or default_place()[1]

    @property
    def direct(self) -> bool:
        """Whether it reads the mount's cached shards by itself, which is faster than files."""
        return self._source.is_in_use(self._files_in_a_row)

    @property
    def epoch(self) -> int:
        """The epoch of the running iteration, or else of the next."""
        return self._progress.epoch

    @property
    def steps_left(self) -> int:
        """The steps that the running iteration has left, or else those of the next."""
        return self._progress.steps_left

    def __len__(self) -> int:
        """Returns the steps of a whole epoch."""
        return self._schedule().steps

    def __iter__(self) -> Iterator[Any]:
        """Gives the next epoch, or the rest of one. Nothing changes until a batch is asked for."""
        return for_lightning(self) or self._iterate()

    def __copy__(self) -> "Loader":
        """Returns a loader that starts where this one's next iteration would, and goes on alone."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._progress = Progress(self._progress.next, other._schedule)
        return other

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration that epoch. A loaded state of the same epoch is kept."""
        self._progress.set_epoch(_at_least(0, "epoch", epoch))

    def skip(self, steps: int) -> None:
        """Counts the next steps as given, without reading them. It stops at the epoch's end."""
        self._progress.skip(_at_least(0, "steps", steps))

    def indices(self, step: int, rank: int | None = None) -> Any:
        """Returns the `__index__` of a step of the current epoch, and reads no shard.

        Steps count from 0, at the epoch's beginning, on this world size and batch size.
        """
        schedule = self._schedule()
        step = _below(schedule.steps, "step", "the steps of an epoch", _at_least(0, "step", step))
        rank = self.rank if rank is None else _at_least(0, "rank", rank)
        _below(self.world_size, "rank", "world_size", rank)
        lanes = self._folder.lanes
        positions = [
            n * lanes + lane
            for lane, first, count in schedule.spans(rank, step)
            for n in range(first, first + count)
        ]
        if step in schedule.stand_in_steps(rank):
            samples = [-1] * len(positions)
        else:
            samples = self._folder.of_epoch(self.epoch).samples_at(positions)
        return self._framework().array(np.array(samples, np.int64), "l")

    def state_dict(self) -> dict[str, Any]:
        """Returns where the last iteration stopped, as plain JSON. It is the same on every rank.

        `state["position"]` is the earliest `until` at which the plan's current phase can end.
        """
        folder = self._folder
        return make_state(folder.description, self._progress.place(), folder.follows_epoch)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration give the rest of that epoch, on any world size and batch size.

        It raises ValueError for a state from another order or other data.
        """
        try:
            place = read_state(state, self._folder.description, self._folder.follows_epoch)
        except ValueError as error:
            raise ValueError(f"the state does not fit {self.path}: {error}") from None
        self._progress.load(place)

    def _iterate(self) -> Iterator[Any]:
        rank = self.rank
        self._check_job()
        iteration = self._progress.begin()
        try:
            if iteration.repeats >= _MOST_LOOKS and self._folder.follows_epoch:
                raise RuntimeError(
                    f"next(iter(loader)) has given the same batch of {self.path} {_MOST_LOOKS} "
                    "times. To go through the data, keep one iterator: batches = iter(loader), "
                    "and then next(batches). If you want that batch each time, add epoch=0 to "
                    "the plan."
                )
            if iteration.schedule.is_too_short and not self.stand_ins:
                raise UnequalStepsError(
                    f"the samples of {self.path} cannot be dealt to {self.world_size} ranks in "
                    f"equal steps, with batches of at most {self.batch_size}. Give drop_last=True "
                    "to leave out the last step, or stand_ins=True to fill it with repeated "
                    "samples, whose loss you must ignore."
                )
            if not iteration.schedule.steps:
                self._progress.go_on(iteration)
            while iteration.steps < iteration.schedule.steps:
                yield from self._until_skipped(iteration, rank)
        finally:
            iteration.is_open = False

    def _until_skipped(self, iteration: Iteration, rank: int) -> Iterator[Any]:
        epoch, schedule = iteration.start.epoch, iteration.schedule
        folder, steps = self._folder.of_epoch(epoch), range(iteration.steps, schedule.steps)
        source = self._source if folder is self._folder else DirectReads(folder, self.batch_size)
        produce = partial(_batches, source, schedule, rank, self.transform)
        framework, move = self._framework(), mover(self.device, self.pin_memory)
        if self.num_workers:
            seed = repr((framework.seed(), self.path, rank, epoch, len(steps)))
            batches = in_workers(partial(produce, framework, 1), steps, self.num_workers, seed)
        else:
            if move and self.transform is None:  # Then several batches go in one copy.
                framework, move = Torch(move), None
            batches = produce(framework, _BATCHES_TOGETHER, steps)
        stand_in_steps = schedule.stand_in_steps(rank)
        with closing(batches):
            for step, (batch, self._files_in_a_row) in enumerate(batches, steps.start):
                if move:
                    batch = moved(batch, move)
                iteration.steps, self.gave_stand_in = step + 1, step in stand_in_steps
                yield batch
                self._progress.go_on(iteration)
                if iteration.steps != step + 1:
                    return

    def _framework(self) -> Numpy:
        return Torch() if self.framework == "torch" else Numpy()

    def _check_job(self) -> None:
        if self._checked_world_size == self.world_size:
            return
        if self.world_size > 1:
            check_same_version(self._folder)
        if self.drop_last and self.num_samples and not len(self):
            raise ValueError(
                f"with drop_last=True, {self.path} gives no batch: its {self.num_samples} samples "
                f"do not fill one step of {self.world_size * self.batch_size}. Use a smaller "
                "batch_size, or drop_last=False."
            )
        self._checked_world_size = self.world_size
        for message in advice(self._folder, self.batch_size, self.world_size):
            warnings.warn(message, stacklevel=3)

    def _schedule(self, given: Sequence[int] | None = None) -> Schedule:
        return Schedule(
            self._folder.samples,
            given or [0] * self._folder.lanes,
            self.batch_size,
            self.world_size,
            group=self._folder.plan.get("group", 1),
            drop_last=self.drop_last,
            stand_ins=self.stand_ins,
        )


def _batches(
    source: DirectReads,
    schedule: Schedule,
    rank: int,
    transform: Callable[[Batch], Any] | None,
    framework: Numpy,
    together: int,
    steps: range,
) -> Generator[Any, None, None]:
    """Yields a rank's batches at these steps, each with how many in a row came from files.

    It runs in the workers, if there are any.
    """
    stand_in_steps = schedule.stand_in_steps(rank)
    spans = map(partial(schedule.spans, rank), steps)
    with closing(source.read(spans, framework, together)) as batches:
        for step, batch in zip(steps, batches, strict=True):
            if step in stand_in_steps:
                batch[INDEX][:] = -1
            yield batch if transform is None else transform(batch), source.files_in_a_row


def _at_least(least: int, name: str, value: int) -> int:
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def _below(limit: int, name: str, limit_name: str, number: int) -> int:
    if number >= limit:
        raise ValueError(f"{name} must be below {limit_name}, which is {limit}, not {number}")
    return number
