"""The `Loader`: a schedule, a source of arrays, and the count of what the loop was given."""

import operator
import os
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, MutableMapping
from contextlib import closing
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from mdsfs_loader.arrays import INDEX
from mdsfs_loader.columns import Batch, Columns
from mdsfs_loader.direct import DirectReads
from mdsfs_loader.folder import Folder
from mdsfs_loader.lightning import follow_fit_loop
from mdsfs_loader.schedule import Schedule
from mdsfs_loader.state import make_state, read_state
from mdsfs_loader.workers import in_workers


@dataclass(slots=True)
class _Progress:
    schedule: Schedule
    steps: int = 0


class Loader:
    """Gives one rank's batches of a mounted dataset. All ranks together get every sample once.

    `path` is any folder of a mount that has a `dataset.json`. `rank` and `world_size` are the
    data-parallel ones. By default they are those of `torch.distributed` when the loader is used,
    or 0 and 1.

    A batch is a dictionary. `__index__`, numbers and arrays of a fixed shape are tensors. Every
    other column is a list: of tensors, strings, parsed JSON or bytes, with None where a value is
    absent. The loop gets `transform(batch)`, computed in `num_workers` processes if there are any.

    All ranks take equal steps. A rank that has nothing left gets stand-in batches, whose
    `__index__` is all -1. `drop_last` leaves out the steps that are not full on every rank.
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
    ) -> None:
        self.batch_size = _at_least(1, "batch_size", batch_size)
        self.num_workers = _at_least(0, "num_workers", num_workers)
        self.transform = transform
        self.pin_memory = pin_memory
        self.drop_last = drop_last
        self._rank = None if rank is None else _at_least(0, "rank", rank)
        self._world_size = None if world_size is None else _at_least(1, "world_size", world_size)
        if world_size is not None:
            self._place()
        self._folder = Folder(path)
        self._source = DirectReads(self._folder, self.batch_size)
        self._loaded: list[int] | None = None
        """What each lane had given in a loaded state, until an iteration takes it up."""
        self._progress: _Progress | None = None
        self._iterations = 0
        self._has_warned = False
        self._files_in_a_row = 0

    @property
    def direct(self) -> bool:
        """Whether it reads the mount's cached shards by itself, which is faster than files."""
        return self._source.is_in_use(self._files_in_a_row)

    def __len__(self) -> int:
        """Returns the steps of a whole iteration from the beginning."""
        return self._schedule(None).steps

    def __iter__(self) -> Iterator[Any]:
        """Goes on from a state that was just loaded, or else starts at the beginning."""
        rank, world_size = self._place()
        if self._folder.lanes % world_size and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{world_size} ranks do not divide the {self._folder.lanes} lanes of "
                f"{self._folder.path}, so several nodes will fetch each shard. Read a plan under "
                "shuffled/ whose lanes are a multiple of the world size.",
                stacklevel=2,
            )
        self._progress = _Progress(self._schedule(self._loaded))
        follow_fit_loop(self, self._steps_left)
        return self._iterate(self._progress, rank)

    def state_dict(self) -> dict[str, Any]:
        """Returns what the loop has been given, as plain JSON. It is the same on every rank.

        `state["position"]` is the earliest `until` at which the plan's current phase can end.
        """
        if self._progress is None:
            given = self._loaded or [0] * self._folder.lanes
        else:
            given = self._progress.schedule.given_after(self._progress.steps)
        return make_state(self._folder.description, given)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration give the remaining samples, on any world size and batch size.

        It raises ValueError for a state from another order or other data.
        """
        try:
            self._loaded = read_state(state, self._folder.description)
        except ValueError as error:
            raise ValueError(f"the state does not fit {self._folder.path}: {error}") from None
        self._progress = None

    def _iterate(self, progress: _Progress, rank: int) -> Iterator[Any]:
        # Frameworks make iterators that they never use, so a loaded state lasts until this point.
        if self._progress is progress:
            self._loaded = None
        self._iterations += 1
        schedule, columns = progress.schedule, Columns(self._folder.description["columns"])
        produce = partial(_batches, self._source, schedule, rank, columns, self.transform)
        if self.num_workers:
            # Drawing the seed from torch's generator would change the model's random numbers.
            seed = (torch.initial_seed(), self._folder.path, rank, self._iterations, schedule.steps)
            batches = in_workers(produce, schedule.steps, self.num_workers, repr(seed))
        else:
            batches = produce(range(schedule.steps))
        pin = self.pin_memory and getattr(torch, "accelerator", torch.cuda).is_available()
        with closing(batches):
            for batch, self._files_in_a_row in batches:
                if pin:
                    batch = _pinned(batch)
                progress.steps += 1
                yield batch

    def _place(self) -> tuple[int, int]:
        """Returns the rank and the world size. Lightning sets them up after the loader is made."""
        rank, world_size = 0, 1
        if dist.is_available() and dist.is_initialized():
            rank, world_size = dist.get_rank(), dist.get_world_size()
        rank, world_size = (
            rank if self._rank is None else self._rank,
            self._world_size or world_size,
        )
        if rank >= world_size:
            raise ValueError(f"rank must be below world_size, which is {world_size}, not {rank}")
        return rank, world_size

    def _steps_left(self) -> int:
        """Returns the steps of the next iteration."""
        return self._schedule(self._loaded).steps

    def _real_steps_left(self) -> int:
        """Returns the step of the next iteration from which this rank has only stand-ins."""
        return self._schedule(self._loaded).real_steps(self._place()[0])

    def _schedule(self, given: list[int] | None) -> Schedule:
        return Schedule(
            self._folder.samples,
            given or [0] * self._folder.lanes,
            self.batch_size,
            self._place()[1],
            group=self._folder.plan.get("group", 1),
            drop_last=self.drop_last,
        )


def _batches(
    source: DirectReads,
    schedule: Schedule,
    rank: int,
    columns: Columns,
    transform: Callable[[Batch], Any] | None,
    steps: range,
) -> Generator[Any, None, None]:
    """Yields a rank's batches at these steps, each with how many in a row came from files.

    It runs in the workers, if there are any.
    """
    real_steps = schedule.real_steps(rank)
    with closing(source.read(map(partial(schedule.spans, rank), steps))) as all_arrays:
        for step, arrays in zip(steps, all_arrays, strict=True):
            batch = columns.batch(arrays)
            if step >= real_steps:
                batch[INDEX].fill_(-1)
            yield batch if transform is None else transform(batch), source.files_in_a_row


def _pinned(value: Any) -> Any:
    if hasattr(value, "pin_memory"):
        return value.pin_memory()
    if isinstance(value, MutableMapping):
        pinned = copy(value)
        pinned.update({key: _pinned(item) for key, item in value.items()})
        return pinned
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(map(_pinned, value))
    return value


def _at_least(least: int, name: str, value: int) -> int:
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number
