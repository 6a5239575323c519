"""What one folder of a derived dataset hands to the folders below it."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

import msgspec

from mdsfs.errors import BadNameError
from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.summary import LAYOUT, describe_columns, revisions_of, tokenizer_of

_STEPS = ("select", "packed", "shuffled", "then")


@dataclass(frozen=True, slots=True)
class Step:
    """The mount, a selection or a packing."""

    view: DatasetView
    fingerprint: str
    source_fingerprints: Sequence[str]
    """One for each of `view.groups`, which stays the same when SOURCEs are added after it."""
    content_fingerprints: Sequence[str | None]
    """Like `source_fingerprints`, but the same for a copy. None where a shard has no hash."""
    keys: Mapping[str, Any] = field(default_factory=dict)
    """`selection` and `packing`, as `dataset.json` has them."""
    totals: Mapping[str, Any] = field(default_factory=dict)
    """The entries of `dataset.json` that do not hold for the folders below."""

    def describe(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `dataset.json` for this folder or a plan in it, around that one's own entries."""
        view, dataset = self.view, self.view.dataset
        tokenizer = tokenizer_of(dataset, view.columns, view.firsts)
        if tokenizer and "packing" in self.keys:
            tokenizer = tokenizer.without_ends()  # A row begins and ends anywhere.
        head = {
            "layout": LAYOUT,
            "format": dataset.format,
            "fingerprint": self.fingerprint,
            "source_fingerprints": self.source_fingerprints,
            "content_fingerprints": self.content_fingerprints,
            "source_revisions": revisions_of(dataset.given_for(view.groups)),
        }
        tail = {
            "num_shards": dataset.num_shards,
            "columns": describe_columns(view.columns),
            "tokenizer": msgspec.to_builtins(tokenizer),
        }
        return {**head, **self.keys, **own, **tail}


def explain_missing(absent: Mapping[str, str], name: str) -> None:
    """Explains a name that a dataset's folder lacks, if it is in `absent` or looks like a step.

    Other names pass in silence, since shells and libraries look for many that are not there.
    """
    if name in absent:
        raise BadNameError(absent[name])
    if name == "then":
        raise BadNameError("only a plan with the key until has phases, and until changes the order")
    if name in _STEPS or "=" in name or get_close_matches(name.lower(), _STEPS, cutoff=0.7):
        raise BadNameError(
            "the steps of a path come in this order, and each is optional: "
            "select/<selection>/packed/<packing>/shuffled/<plan>/then/<phase>/"
        )


def narrow_fingerprints(
    sources: Sequence[str], contents: Sequence[str | None], rules: Sequence[Sequence[object]]
) -> tuple[list[str], list[str | None]]:
    """Returns both kinds of fingerprint for a step that applies `rules[n]` to source n."""
    return (
        [fingerprint_of(source, *rule) for source, rule in zip(sources, rules, strict=True)],
        [each and fingerprint_of(each, *rule) for each, rule in zip(contents, rules, strict=True)],
    )


def fingerprint_of(*parts: object) -> str:
    """Users compare fingerprints between runs, so the same parts must always give the same one."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
