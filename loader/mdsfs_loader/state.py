"""The state that checkpoints keep. It is a stored format: every later release must read it.

    {"version": 1,
     "position": 1032,               one past the highest position that was given
     "given": [[3, 24], [61, 16]],   3 lanes have given 24 samples each, and the next 61 have 16
     "order": {...}}                 what decides the samples at the positions below `position`

`order` has the folder's `fingerprint` and `plan`, as in `dataset.json`. For a phased plan it has
`phases` and `source_fingerprints` in place of the fingerprint, and only as far as `position`. A
share is written in lowest terms, as "4+1". A user may set `order` to null, to skip the check.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import groupby
from math import gcd, lcm
from typing import Any

VERSION = 1


def make_state(description: Mapping[str, Any], given: Sequence[int]) -> dict[str, Any]:
    """`description` is the folder's `dataset.json`."""
    position = _position(given)
    return {
        "version": VERSION,
        "position": position,
        "given": [[len(list(run)), count] for count, run in groupby(given)],
        "order": _order(description, position),
    }


def read_state(state: Mapping[str, Any], description: Mapping[str, Any]) -> list[int]:
    """Returns how many samples each lane has given, or raises ValueError."""
    try:
        if state["version"] != VERSION:
            raise ValueError(
                f"it is of version {state['version']!r}, and this mdsfs-loader reads {VERSION}"
            )
        given = [count for lanes, count in state["given"] for _ in range(lanes)]
        position = _position(given)
        here = _order(description, position)
        saved = here if state["order"] is None else state["order"]
        difference = _difference(saved, here)
    except (KeyError, TypeError, AttributeError):
        raise ValueError("it is not what Loader.state_dict returns") from None
    if difference is None and position > description["num_samples"]:
        difference = f"this folder ends at {description['num_samples']}"
    if difference is not None:
        if "phases" in saved:
            difference += (
                f". It has read up to position {position}, so keep the plan as it was until "
                f"there: until={position} is the earliest at which a phase can end"
            )
        raise ValueError(difference)
    lanes = (description.get("plan") or {}).get("lanes", 1)
    is_whole = len(given) == lanes and all(type(count) is int and count >= 0 for count in given)
    if not is_whole or position != state.get("position"):
        raise ValueError("its counts do not fit this folder's lanes, or each other")
    return given


def _position(given: Sequence[int]) -> int:
    ends = ((count - 1) * len(given) + lane + 1 for lane, count in enumerate(given) if count)
    return max(ends, default=0)


def _order(description: Mapping[str, Any], position: int) -> dict[str, Any]:
    plan = dict(description.get("plan") or {"version": None})
    if "phases" not in plan:
        plan["share"] = _lowest_terms(plan.get("share") or ())
        return {"plan": plan, "fingerprint": description["fingerprint"]}
    phases: list[dict[str, Any]] = []
    start = 0
    for phase in plan.pop("phases"):
        if start >= position:
            break
        share, start = _lowest_terms(phase["share"]), phase["until"]
        if phases and phases[-1]["share"] == share:  # The mount orders the two as one phase.
            phases.pop()
        phases.append({"share": share, "until": min(start, position)})
    sources = max((phase["share"].count("+") + 1 for phase in phases), default=0)
    fingerprints = description["source_fingerprints"][:sources]
    return {"plan": plan, "phases": phases, "source_fingerprints": fingerprints}


def _lowest_terms(share: Sequence[float]) -> str:
    weights = [Fraction(repr(weight)) for weight in share]
    while weights and not weights[-1]:
        weights.pop()
    scale = Fraction(
        lcm(*(w.denominator for w in weights)), gcd(*(w.numerator for w in weights)) or 1
    )
    return "+".join(str(weight * scale) for weight in weights)


def _difference(saved: Mapping[str, Any], here: Mapping[str, Any]) -> str | None:
    if (saved["plan"]["version"] is None) != (here["plan"]["version"] is None):
        return "it is from another order: only one of the two folders is shuffled"
    # A later mount may describe the same plan with more keys, so only the shared keys count.
    for key in sorted(saved["plan"].keys() & here["plan"].keys()):
        if (before := saved["plan"][key]) != (now := here["plan"][key]):
            return (
                f"it is from another order: its plan has {key}={before}, and this has {key}={now}"
            )
    if saved.get("phases") != here.get("phases"):
        before, now = (
            "/then/".join(f"share={phase['share']},until={phase['until']}" for phase in phases)
            for phases in (saved["phases"], here["phases"])
        )
        return f"it is from another order: it has read {before}, and this plan begins with {now}"
    for key in "fingerprint", "source_fingerprints":
        if saved.get(key) != here.get(key):
            return (
                "it is from other data, or another selection or packing: it has the "
                f"{key} {saved[key]}, and this folder has {here[key]}. If this is an exact copy of "
                'that data, set state["order"] = None'
            )
    return None
