"""What one folder of a derived dataset hands to the folders below it."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mdsfs.views.dataset_view import DatasetView
from mdsfs.views.summary import LAYOUT, describe_columns


@dataclass(frozen=True, slots=True)
class Step:
    """The mount, a selection or a packing."""

    view: DatasetView
    fingerprint: str
    keys: Mapping[str, Any] = field(default_factory=dict)
    """`selection` and `packing`, as `dataset.json` has them."""
    totals: Mapping[str, int] = field(default_factory=dict)
    """The entries of `dataset.json` that do not hold for the folders below."""
    source_fingerprints: Sequence[str] = ()
    """One for each of `view.groups`, which stays the same when SOURCEs are added after it."""

    def describe(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `dataset.json` for this folder or a plan in it, around that one's own entries."""
        dataset = self.view.dataset
        head = {
            "layout": LAYOUT,
            "format": dataset.format,
            "fingerprint": self.fingerprint,
            "source_fingerprints": self.source_fingerprints,
        }
        tail = {"num_shards": dataset.num_shards, "columns": describe_columns(self.view.columns)}
        return {**head, **self.keys, **own, **tail}


def fingerprint_of(*parts: object) -> str:
    """Users compare fingerprints between runs, so the same parts must always give the same one."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
