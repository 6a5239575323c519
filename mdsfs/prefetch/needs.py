"""Works out which shards a lane of a plan needs now, and which it will need next."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mdsfs.plans.lanes import LanePlan, Window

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
    early: list[int] = field(default_factory=list)
    """The next windows of sources that still have `previous` shards. They get what room is left."""
    paused: list[int] = field(default_factory=list)
    """The shards of sources that wait for a later phase. They may be kept, but are not fetched."""
    is_last: bool = False
    """Whether no window follows in this plan."""
    again: set[int] = field(default_factory=set)
    """Shards that a later pass comes back to."""
    until: int = 0
    """The step at which these needs must be worked out again."""
    reach: int = 0
    """How many steps away a read may be without counting as a jump."""


def needs_of(plan: LanePlan, lane: int, steps: range) -> Needs:
    """Each source gets two windows: the current one, and either the previous or the next.

    That sum stays the same as the lane goes on. If every source asked for three, a cache that holds
    two would keep evicting the next window of a slow source to make room for a fast one.
    """
    step, length = steps.start, plan.lane_length(lane)
    nearby = plan.windows_at(lane, step)
    # A source with a small share has long windows, so the largest share sets the reach.
    main = next((each.current.steps for each in nearby if each.current), range(0))
    needs = Needs(until=length, reach=max(8 * len(steps), len(main) // 2))
    due: list[Window] = []
    early: list[Window] = []
    for previous, current, following in nearby:
        if current:
            start, stop = current.steps.start, current.steps.stop
            needs.current += current.shards
            lagging = previous is not None and step < (start + stop) // 2
            (early if lagging else due).extend(following)
            soon = step + (stop - start) // _UPDATES_PER_WINDOW + 1
            needs.until = min(needs.until, min(soon, stop) if following else soon)
        else:
            lagging = previous is not None and step < previous.steps.stop + needs.reach
            for window in following:
                due_at = window.steps.start - max(len(window.steps) // 2, needs.reach)
                if step < due_at:
                    needs.paused += window.shards
                else:
                    due.append(window)
                needs.until = min(needs.until, due_at if step < due_at else window.steps.start)
        if previous and lagging:
            needs.previous += previous.shards
        if previous and previous.again:
            needs.again.update(previous.shards)
    needs.upcoming, needs.early = _soonest_first(due), _soonest_first(early)
    needs.is_last = not (due or early or needs.paused)
    if steps.stop + len(steps) >= length and needs.is_last:
        needs.until = length
    return needs


def _soonest_first(windows: list[Window]) -> list[int]:
    windows.sort(key=lambda window: window.steps.start)
    return [shard for window in windows for shard in window.shards]


def in_order_of_need(shards: Sequence[int], plan: LanePlan, lane: int, step: int) -> list[int]:
    positions = range(lane, plan.count, plan.lanes)[step:][:_STEPS_LOOKED_AT]
    ranks = {shard: rank for rank, shard in enumerate(plan.shards_at(positions))}
    return sorted(shards, key=lambda shard: ranks.get(shard, len(ranks)))


def first_window(plan: LanePlan, lane: int) -> list[int]:
    return in_order_of_need(needs_of(plan, lane, range(1)).current, plan, lane, 0)
