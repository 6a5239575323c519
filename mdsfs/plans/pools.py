"""Divides an epoch's positions among the sources, and picks the samples of a partial pass.

A pool is a set of samples that are shuffled together: all of them or, with `repeat` or `share`,
one source's. With a factor of 2.5, a lane makes two whole passes over its part of the pool, and
then a partial pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from mdsfs.errors import BadNameError
from mdsfs.formats.model import Ints, bounds_of
from mdsfs.plans.hashing import derive_key, seeded_order
from mdsfs.plans.names import MAX_POSITIONS
from mdsfs.plans.passes import Segments, segments_of
from mdsfs.plans.plan import MAX_REPEAT, Plan


@dataclass(frozen=True, slots=True)
class Pool:
    source: int
    samples: range
    copies: int
    extra: int
    """How many samples the partial pass has."""
    offset: int
    """How many positions the pools before this one have."""

    @property
    def count(self) -> int:
        return self.copies * len(self.samples) + self.extra


def make_pools(plan: Plan, firsts: Ints, groups: Sequence[range]) -> list[Pool]:
    """The pools that have any positions. Raises `BadNameError`."""
    total = int(firsts[-1])
    start, stop = plan.span[0], total if plan.span[1] is None else plan.span[1]
    if not start <= stop <= total:
        raise BadNameError(f"range {start}:{stop} is not a run within the {total} samples")
    figures = plan.share or plan.repeat
    if figures is None:
        figures, groups = (Fraction(1),), [range(len(firsts) - 1)]
    elif len(figures) != len(groups):
        needs = "share needs one figure" if plan.share else "repeat needs one factor"
        raise BadNameError(f"{needs} for each source as mounted: {len(groups)}, not {len(figures)}")
    runs = [range(max(start, int(firsts[g.start])), min(stop, int(firsts[g.stop]))) for g in groups]
    if plan.share:
        counts = _apportion(total if plan.size is None else plan.size, plan.share)
        _check_shares(counts, runs)
    else:
        counts = [int(factor * len(run)) for factor, run in zip(figures, runs, strict=True)]
    if sum(counts) > MAX_POSITIONS:
        raise BadNameError(f"an epoch has at most {MAX_POSITIONS} positions, not {sum(counts)}")
    return [
        Pool(source, run, *divmod(count, len(run)), offset=sum(counts[:source]))
        for source, (run, count) in enumerate(zip(runs, counts, strict=True))
        if count
    ]


def partial_pass(plan: Plan, pool: Pool, firsts: Ints) -> Segments:
    """The samples that follow the whole passes. Each epoch goes on where the last one stopped."""
    whole = segments_of(firsts, [pool.samples])
    if plan.version >= 2:
        whole = whole.take(seeded_order(derive_key("fraction", plan.seed), whole.shards))
    line, bounds = range(len(pool.samples)), bounds_of(whole.sizes)
    head = line[plan.epoch * pool.extra % len(line) :][: pool.extra]
    # Treat the segments as the shards of a dataset, to find those that the run touches.
    index, starts, sizes = segments_of(bounds, [head, line[: pool.extra - len(head)]])
    return Segments(whole.shards[index], whole.starts[index] + starts - bounds[index], sizes)


def _apportion(size: int, weights: Sequence[Fraction]) -> list[int]:
    """The largest remainder method. Of equal remainders, the earlier source's wins."""
    exact = [size * weight / sum(weights) for weight in weights]
    counts = [int(part) for part in exact]
    by_remainder = sorted(range(len(exact)), key=lambda source: counts[source] - exact[source])
    for source in by_remainder[: size - sum(counts)]:
        counts[source] += 1
    return counts


def _check_shares(counts: Sequence[int], runs: Sequence[range]) -> None:
    for place, (count, run) in enumerate(zip(counts, runs, strict=True), 1):
        if count and not run:
            raise BadNameError(
                f"figure {place} of share is for a source that has no samples here: make it 0"
            )
        if count > MAX_REPEAT * len(run):
            raise BadNameError(
                f"figure {place} of share asks for {count} positions from {len(run)} samples, and "
                f"a source is repeated at most {MAX_REPEAT} times: lower that figure, or size"
            )
