"""Works out which shards a lane of a plan needs now, and which it will need next."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mdsfs.plans.blend import Pace
from mdsfs.plans.epoch import Epoch

_UPDATES_PER_WINDOW = 8
_STEPS_LOOKED_AT = 256
"""These many steps decide the order in which a window's shards are fetched."""


@dataclass(slots=True)
class Needs:
    """What a lane needs at one step."""

    current: list[int] = field(default_factory=list)
    previous: list[int] = field(default_factory=list)
    """The shards of windows that have just ended, which a slower worker may still be reading."""
    upcoming: list[int] = field(default_factory=list)
    """The shards of the next windows, the soonest first."""
    is_last: bool = False
    """Whether no window follows in this epoch."""
    again: set[int] = field(default_factory=set)
    """Shards that a later pass comes back to."""
    until: int = 0
    """The step at which these needs must be worked out again."""
    reach: int = 0
    """How many steps away a read may be without counting as a jump."""


def needs_of(epoch: Epoch, lane: int, steps: range) -> Needs:
    length = epoch.lane_length(lane)
    needs = Needs(until=length, reach=8 * len(steps))
    upcoming: list[tuple[int, Sequence[int]]] = []
    for which, paces in epoch.blend.paces(lane).items():
        pool, draw = epoch.pools[which], steps.start
        for pace in paces:
            draw = pace.taken_before(draw)
        window = epoch.window(pool, lane, draw)
        if window is None:
            continue
        start, stop = _step_of(paces, window.draws.start), _step_of(paces, window.draws[-1]) + 1
        needs.current += window.shards
        needs.reach = max(needs.reach, (stop - start) // 2)
        if (last := epoch.window(pool, lane, window.draws.start - 1)) is not None:
            if steps.start < (start + stop) // 2:
                needs.previous += last.shards
            if last.again:
                needs.again.update(last.shards)
        soon = steps.start + (stop - start) // _UPDATES_PER_WINDOW + 1
        if (following := epoch.window(pool, lane, window.draws.stop)) is not None:
            upcoming.append((stop, following.shards))
        needs.until = min(needs.until, min(soon, stop) if following else soon)
    needs.upcoming = [shard for _, shards in sorted(upcoming) for shard in shards]
    needs.is_last = not upcoming
    if steps.stop + len(steps) >= length and needs.is_last:
        needs.until = length
    return needs


def in_order_of_need(shards: Sequence[int], epoch: Epoch, lane: int, step: int) -> list[int]:
    positions = range(lane, epoch.count, epoch.lanes)[step:][:_STEPS_LOOKED_AT]
    ranks = {shard: rank for rank, shard in enumerate(epoch.shards_at(positions))}
    return sorted(shards, key=lambda shard: ranks.get(shard, len(ranks)))


def first_window(epoch: Epoch, lane: int) -> list[int]:
    return in_order_of_need(needs_of(epoch, lane, range(1)).current, epoch, lane, 0)


def _step_of(paces: Sequence[Pace], draw: int) -> int:
    for pace in reversed(paces):
        draw = pace.step_of(draw)
    return draw
