"""A plan with the key `until`, and the phases that names in `then/` add to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from math import ceil, lcm

import numpy as np

from mdsfs.errors import BadNameError
from mdsfs.plans.hashing import derive_key
from mdsfs.plans.names import MAX_POSITIONS, parse_count, parse_pairs, parse_share

MAX_PHASES = 32
MAX_PASSES = 10_000
KEYS = ("until", "share")
UNTILS = range(1, MAX_POSITIONS + 1)


@dataclass(frozen=True, slots=True)
class Phase:
    until: int
    share: tuple[Fraction, ...] | None
    """None stands for a lone source."""

    def sources(self) -> list[int]:
        """The sources that have a share."""
        return [source for source, figure in enumerate(self.share or (1,)) if figure]

    def weights(self) -> list[int]:
        """Whole numbers in the proportions of `share`."""
        share = self.share or (Fraction(1),)
        scale = lcm(*(figure.denominator for figure in share))
        return [figure.numerator * (scale // figure.denominator) for figure in share]


@dataclass(frozen=True, slots=True)
class PhasedPlan:
    seed: int
    lanes: int
    window: int
    group: int
    phases: tuple[Phase, ...]
    epoch: int = 0
    counts_epochs: bool = field(default=False, compare=False, repr=False)
    """Whether the name has the key `epoch`, which is the sign that another epoch will follow."""

    def key(self, purpose: str) -> np.uint64:
        """A key that changes with the epoch. Epoch 0 has the keys of a name with no epoch."""
        return derive_key(purpose, self.seed, *[self.epoch] * bool(self.epoch))

    def then(self, name: str) -> "PhasedPlan":
        """This plan with one more phase. Raises `BadNameError`."""
        given = parse_pairs(name, "later phase", KEYS, "share=4+6,until=1000000")
        last = self.phases[-1]
        if "until" not in given:
            raise BadNameError("a phase needs until, the position at which it ends")
        until = parse_count("until", given["until"], UNTILS)
        if until <= last.until:
            raise BadNameError(
                f"until counts from the start of the run, so it must be greater than {last.until}, "
                "where the phase before ends"
            )
        if len(self.phases) == MAX_PHASES:
            raise BadNameError(f"a plan has at most {MAX_PHASES} phases")
        share = parse_share(given["share"]) if "share" in given else last.share
        return replace(self, phases=(*self.phases, Phase(until, share)))

    def check_sources(self, sizes: Sequence[int]) -> None:
        """`sizes` has each source's number of samples. Raises `BadNameError`."""
        asked, start = [Fraction(0)] * len(sizes), 0
        for phase in self.phases:
            weights = phase.weights()
            if phase.share is None and len(sizes) > 1:
                raise BadNameError(
                    f"there are {len(sizes)} sources here, so until needs share, with a figure for "
                    "each. To read all samples equally often, give each source's number of samples"
                )
            if len(weights) > len(sizes):
                raise BadNameError(
                    f"share has {len(weights)} figures, which is more than one for each source as "
                    f"mounted: {len(sizes)}"
                )
            per_weight = Fraction(phase.until - start, sum(weights))
            for source, weight in enumerate(weights):
                asked[source] += weight * per_weight
            start = phase.until
        for place, (count, size) in enumerate(zip(asked, sizes, strict=True), 1):
            if count and not size:
                raise BadNameError(
                    f"figure {place} of share is for a source that has no samples here: make it 0"
                )
            if count > MAX_PASSES * size:
                raise BadNameError(
                    f"figure {place} of share asks for {ceil(count)} positions from {size} "
                    f"samples, and a source is repeated at most {MAX_PASSES:,} times: lower that "
                    "figure, or until"
                )
