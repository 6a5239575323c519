"""The state that checkpoints keep. It is a stored format: every later release must read it.

    {"version": 2,
     "epoch": 1,                     the loader's `epoch`
     "position": 1032,               one past the highest position that was given in that epoch
     "given": [[3, 24], [61, 16]],   3 lanes have given 24 samples each, and the next 61 have 16
     "folder": "{...}",              what decides the order, wherever the data is kept
     "order": {"fingerprint": "...", "source_fingerprints": [...]}}

`folder` is JSON in a string, because `torch.distributed.checkpoint` loads a state only into one
with the same keys at every depth. It has `_DESCRIBED` from the folder's description, and its `plan`
with the epoch whose order was read. Phases go only as far as `position`, and a share is written in
lowest terms, as "4+1". A user may set `order`, which depends on the sources' URLs, to null.

Version 1 has no `epoch` or `folder`. Its `order` has `plan`, and either `fingerprint`, or `phases`
and `source_fingerprints`.
"""

import json
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import groupby
from math import gcd, lcm
from typing import Any, NamedTuple

VERSION = 2

_DESCRIBED = ("selection", "packing", "source_sizes", "content_fingerprints", "source_revisions")
_FINGERPRINTS = ("fingerprint", "source_fingerprints")

Description = Mapping[str, Any]


class Place(NamedTuple):
    epoch: int
    given: Sequence[int]
    """How many samples each lane has given in that epoch."""


def make_state(description: Description, place: Place, follows_epoch: bool) -> dict[str, Any]:
    """`follows_epoch` says whether the folder has another order in each of the loader's epochs."""
    position = _position(place.given)
    plan = _plan(description.get("plan"), position)
    if follows_epoch:
        plan["epoch"] = place.epoch
    return {
        "version": VERSION,
        "epoch": place.epoch,
        "position": position,
        "given": [[len(list(run)), count] for count, run in groupby(place.given)],
        "folder": json.dumps({"plan": plan} | {key: description.get(key) for key in _DESCRIBED}),
        "order": {
            "fingerprint": description["fingerprint"],
            "source_fingerprints": list(description["source_fingerprints"]),
        },
    }


def read_state(state: Mapping[str, Any], description: Description, follows_epoch: bool) -> Place:
    """Raises ValueError if the state does not fit the folder."""
    try:
        if state["version"] not in (1, VERSION):
            raise ValueError(
                f"it is of version {state['version']!r}, and this mdsfs-loader reads 1 and 2"
            )
        given = [count for lanes, count in state["given"] for _ in range(lanes)]
        position = _position(given)
        plan = _plan(description.get("plan"), position)
        saved = _saved(state, plan)
        epoch = state.get("epoch", 0)
        if follows_epoch:
            epoch = plan["epoch"] = saved["plan"].get("epoch", 0)
        difference = _other_order(saved["plan"], plan)
        if difference is None and position > description["num_samples"]:
            difference = f"this folder ends at {description['num_samples']}"
        if difference is not None and "phases" in saved["plan"]:
            difference += (
                f". It has read up to position {position}, so keep the plan as it was until "
                f"there: until={position} is the earliest at which a phase can end"
            )
        other_data = _other_data(saved, description)
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError):
        raise ValueError("it is not what Loader.state_dict returns") from None
    # An append changes a plan's `range` too, which is not the cause.
    if other_data and (difference is None or _earlier_revisions(saved, description)):
        raise ValueError(other_data)
    if difference is not None:
        raise ValueError(difference)
    is_whole = all(type(count) is int and count >= 0 for count in (epoch, *given))
    if not is_whole or len(given) != plan.get("lanes", 1) or position != state.get("position"):
        raise ValueError("its counts do not fit this folder's lanes, or each other")
    return Place(epoch, given)


def _position(given: Sequence[int]) -> int:
    ends = ((count - 1) * len(given) + lane + 1 for lane, count in enumerate(given) if count)
    return max(ends, default=0)


def _saved(state: Mapping[str, Any], plan_here: dict[str, Any]) -> dict[str, Any]:
    """Returns all that a state of either version says about its folder."""
    order = dict(state["order"] or {})
    if state["version"] == VERSION or "folder" in state:
        return {**json.loads(state["folder"]), **order}
    if not order:
        return {"plan": plan_here}
    phases = {"phases": order.pop("phases"), "epoch": 0} if "phases" in order else {}
    return order | {"plan": order["plan"] | phases}


def _plan(described: Mapping[str, Any] | None, position: int) -> dict[str, Any]:
    """Returns what decides the order below `position`."""
    plan = dict(described or {"version": None})
    if "phases" not in plan:
        return plan | {"share": _lowest_terms(plan.get("share") or ())}
    phases: list[dict[str, Any]] = []
    start = 0
    for phase in plan["phases"]:
        if start >= position:
            break
        share, start = _lowest_terms(phase["share"]), phase["until"]
        if phases and phases[-1]["share"] == share:  # The mount orders the two as one phase.
            phases.pop()
        phases.append({"share": share, "until": min(start, position)})
    return plan | {"phases": phases, "epoch": plan.get("epoch", 0)}


def _lowest_terms(share: Sequence[float]) -> str:
    weights = [Fraction(repr(weight)) for weight in share]
    while weights and not weights[-1]:
        weights.pop()
    scale = Fraction(
        lcm(*(w.denominator for w in weights)), gcd(*(w.numerator for w in weights)) or 1
    )
    return "+".join(str(weight * scale) for weight in weights)


def _other_order(saved: Mapping[str, Any], here: Mapping[str, Any]) -> str | None:
    if (saved["version"] is None) != (here["version"] is None):
        return "it is from another order: only one of the two folders is shuffled"
    if other := _other_key(saved, here, ignored="phases"):
        return f"it is from another order: its plan {other}"
    if saved.get("phases") != here.get("phases"):
        before, now = (
            "/then/".join(f"share={phase['share']},until={phase['until']}" for phase in phases)
            for phases in (saved["phases"], here["phases"])
        )
        return f"it is from another order: it has read {before}, and this plan begins with {now}"
    return None


def _other_key(saved: Mapping[str, Any], here: Mapping[str, Any], ignored: str) -> str | None:
    # A later mount may describe the same step with more keys, so only the shared keys count.
    for key in sorted(saved.keys() & here.keys() - {ignored}):
        if saved[key] != here[key]:
            return f"has {key}={saved[key]}, and this has {key}={here[key]}"
    return None


def _other_data(saved: Description, here: Description) -> str | None:
    # A plan with phases depends only on the sources that it has read, so more may be added.
    phases = saved["plan"].get("phases")
    read = None if phases is None else max((p["share"].count("+") + 1 for p in phases), default=0)

    def both(key: str) -> tuple[Any, Any]:
        return (saved.get(key) or [None])[:read], (here.get(key) or [None])[:read]

    if read is None:
        is_same_url = saved.get("fingerprint") == here["fingerprint"]
    else:
        is_same_url = both("source_fingerprints")[0] == both("source_fingerprints")[1]
    contents = both("content_fingerprints")
    are_hashed = None not in contents[0] + contents[1]
    if is_same_url or (are_hashed and contents[0] == contents[1]):
        return None

    is_vouched_for = not saved.keys() & _FINGERPRINTS
    if "source_sizes" not in saved and is_vouched_for:  # Version 1 says nothing more.
        return None
    if remedy := _earlier_revisions(saved, here):
        if not (are_hashed or is_vouched_for):  # The kept index has another fingerprint.
            remedy += ', and set state["order"] = None'
        return (
            "it is from before an append to this dataset. To resume, mount the version that it "
            f"began on, with {remedy}"
        )
    if other := "source_sizes" in saved and _other_step(saved, here, read):
        return other
    if are_hashed:
        return "it is from other data: the hashes of the shards differ, or a list has changed"
    if is_vouched_for:
        return None
    return (
        "it is from other data, or from another URL, and it has no hashes to tell which. If this "
        'is an exact copy of that data, set state["order"] = None'
    )


def _earlier_revisions(saved: Description, here: Description) -> str:
    """Says how to mount what the state has read of the sources that were appended to since."""
    now = here.get("source_revisions") or []
    pairs = enumerate(zip(saved.get("source_revisions") or [1] * len(now), now, strict=False))
    earlier = {n: f"index.{old}.json" for n, (old, new) in pairs if old and new and old < new}
    if earlier and len(now) == 1:
        return f"--index-name {earlier[0]}"
    return " and ".join(f"/{name} after the folder of source {n}" for n, name in earlier.items())


def _other_step(saved: Description, here: Description, read: int | None) -> str | None:
    for kind in "selection", "packing":
        steps = [dict(each.get(kind) or {}) for each in (saved, here)]
        if bool(steps[0]) != bool(steps[1]):
            return f"it is from another {kind}: only one of the two folders has a {kind}"
        for step in steps:
            if "sources" in step:
                step["sources"] = step["sources"][:read]
        if other := _other_key(steps[0], steps[1], ignored="partial"):
            return f"it is from another {kind}, which {other}"
    before, now = saved["source_sizes"], here["source_sizes"]
    if before[:read] != now[:read]:
        return f"it is from other data: its sources have {before} samples, and these have {now}"
    return None
