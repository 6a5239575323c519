"""Works out what a job reads at a path: from which sources, how mixed, and with how much cache."""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil
from typing import Any

import numpy as np

from mdsfs.cache.space import footprint
from mdsfs.cli.paths.steps import MountPath, PathStep
from mdsfs.formats.facts import TOKEN_COLUMN
from mdsfs.formats.model import Ints, bounds_of
from mdsfs.views.hidden import FIRSTS, SIZES

_STEPS_MEASURED = 32
_POSITIONS_MEASURED = 1 << 21


@dataclass(frozen=True, slots=True)
class Job:
    ranks: int
    nodes: int
    batch_size: int

    def lanes_per_node(self, lanes: int) -> int:
        """Unless the ranks divide the lanes evenly, they take turns at all of them."""
        if lanes % self.ranks:
            return lanes
        return ceil(self.ranks / self.nodes) * lanes // self.ranks


class Reading:
    def __init__(self, path: MountPath) -> None:
        self._path = path
        self._folder = path.steps[-1]
        self._above = path.last("select", "packed")
        """The dataset that a plan puts in order."""
        self._sizes: list[int] = self._above.description["source_counts"]
        self.plan: dict[str, Any] = self._folder.description.get("plan", {})
        self.lanes: int = self.plan.get("lanes", 1)
        selection = self._above.description.get("selection")
        self._sources = selection["sources"] if selection else range(len(self._sizes))

    def sources(self) -> list[dict[str, Any]]:
        """Returns what the whole run takes from each selected SOURCE."""
        return self._by_source(self._counts(self._folder))

    def phases(self) -> list[dict[str, Any]]:
        """Each phase's folder is the run so far, so a phase is the difference between two."""
        steps = [step for step in self._path.steps if step.kind in ("shuffled", "then")]
        totals = [np.zeros(len(self._sizes), np.int64), *map(self._counts, steps or [self._folder])]
        return [
            {
                "start": int(before.sum()),
                "until": int(after.sum()),
                "sources": self._by_source(after - before),
            }
            for before, after in pairwise(totals)
        ]

    def _counts(self, step: PathStep) -> Ints:
        if (counts := step.description["source_counts"]) is not None:
            return np.array(counts, np.int64)
        start, stop = self.plan["range"]
        in_range: Ints = np.diff(bounds_of(np.array(self._sizes)).clip(start, stop))
        return in_range

    def _by_source(self, counts: Ints) -> list[dict[str, Any]]:
        rows = zip(self._sources, counts.tolist(), self._sizes, self._mean_tokens(), strict=True)
        return [
            {
                "source": source,
                "samples": count,
                "tokens": None if mean is None else round(count * mean),
                "passes": count / max(size, 1),
            }
            for source, count, size, mean in rows
        ]

    def _mean_tokens(self) -> list[float | None]:
        """Returns the tokens in a sample of each selected SOURCE, if they have been counted."""
        above, top = self._above.description, self._path.top.description
        if "source_tokens" in above:
            return [n / max(m, 1) for n, m in zip(above["source_tokens"], self._sizes, strict=True)]
        columns = [name for name in top["tokens"] if name in above["columns"]]
        column = columns[0] if len(columns) == 1 else TOKEN_COLUMN
        if column not in columns or not (tokens := top["tokens"][column].get("source_counts")):
            return [None] * len(self._sources)
        return [tokens[source] / max(top["source_counts"][source], 1) for source in self._sources]

    def mixing(self, job: Job) -> dict[str, float] | None:
        """Counts the shards in a batch and in a step, at steps that are spread over the run.

        Returns None if the folder has less than one step.
        """
        size, lanes = job.batch_size, self.lanes
        if not (steps := self._folder.description["num_samples"] // (size * job.ranks)):
            return None
        # A plan's order has the packing's row numbers or, with no packing, the mount's.
        firsts = np.load((self._path.last("packed") if self.plan else self._above).folder / FIRSTS)
        # Reading a batch's positions has the mount work out those of the other lanes between them.
        count = np.clip(_POSITIONS_MEASURED // (size * max(lanes, job.ranks)), 1, _STEPS_MEASURED)
        in_batch, in_step = [], []
        for step in np.unique(((np.arange(count) + 0.5) * steps / count).astype(int)).tolist():
            turns, lane = np.divmod(step * job.ranks + np.arange(job.ranks)[:, None], lanes)
            positions = (turns * size + np.arange(size)) * lanes + lane
            shards = firsts.searchsorted(self._rows_at(positions), "right")
            in_batch += [len(set(batch)) for batch in shards.tolist()]
            in_step.append(len(np.unique(shards)))
        return {
            "shards_per_batch": round(float(np.mean(in_batch)), 1),
            "shards_per_step": round(float(np.mean(in_step)), 1),
        }

    def _rows_at(self, positions: Ints) -> Ints:
        if not self.plan:
            return positions
        order = np.load(self._folder.folder / "order.npy", mmap_mode="r")
        rows: Ints = order[positions.clip(max=len(order) - 1)]
        return rows

    def cache_bytes(self, job: Job) -> int:
        """Returns room for two windows of each of a node's lanes, or for all that they read."""
        firsts, raw = np.load(self._above.folder / FIRSTS), np.load(self._path.top.folder / SIZES)
        sizes = np.fromiter(map(footprint, raw.tolist()), np.int64)
        lanes, all_read, largest = job.lanes_per_node(self.lanes), 0.0, 0
        bounds = pairwise(bounds_of(np.array(self._sizes)).tolist())
        for (start, stop), count in zip(bounds, self._counts(self._folder), strict=True):
            own = sizes[(firsts[:-1] < stop) & (firsts[1:] > start) & (np.diff(firsts) > 0)]
            if count and len(own):
                # A lane may share a shard with each of its two neighbours.
                all_read += min(own.sum(), own.sum() * lanes / self.lanes + 2 * lanes * own.max())
                largest = max(largest, int(own.max()))
        window = self._folder.description.get("working_set", {}).get("bytes_per_lane", largest)
        return int(min(2 * lanes * window, all_read))
