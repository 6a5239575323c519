"""Parses a packing's folder name, and cuts a shard's documents into rows.

docs/orders.md specifies it. With `length=6` and an end token `$`, three documents give two rows:

    documents   a a a $ | b b b b $ | c $
    rows        a a a $ b b | b b $ c $ pad
    spans       0       1     1     2

A span is the part of one document, with its end token, that lies in one row.
"""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mdsfs.errors import BadNameError
from mdsfs.formats.model import Ints, bounds_of
from mdsfs.plans.hashing import derive_key, permute_with_one_key
from mdsfs.plans.names import SEEDS, parse_label, parse_number, parse_pairs, parse_version

MAX_LENGTH = 1 << 22

_KEYS = ("length", "column", "eos", "pad", "seed", "version")


@dataclass(frozen=True, slots=True)
class Packing:
    length: int
    column: str | None = None
    """None stands for the only token column."""
    eos: int | None = None
    pad: int = 0
    seed: int | None = None
    version: int = 1

    @property
    def end_tokens(self) -> int:
        """How many tokens are put after each document."""
        return 0 if self.eos is None else 1

    def check_ids(self, dtype: np.dtype[Any]) -> None:
        limits = np.iinfo(dtype)
        for key, token in (("eos", self.eos), ("pad", self.pad)):
            if token is not None and not limits.min <= token <= limits.max:
                raise BadNameError(
                    f"{key}={token} does not fit the column's dtype: {dtype.name} holds the ids "
                    f"from {limits.min} to {limits.max}"
                )


def parse_packing(name: str) -> Packing:
    """Raises `BadNameError`. Whether the column exists and holds the ids is checked later."""
    given = parse_pairs(name, "packing", _KEYS, "length=4096,eos=0")
    if "length" not in given:
        raise BadNameError("a packing needs a length, as in length=4096,eos=0")
    # An f-string spells a missing id or seed as None.
    optional = {key: text for key, text in given.items() if text.lower() != "none"}
    eos = _token("eos", optional["eos"]) if "eos" in optional else None
    return Packing(
        length=parse_number("length", given["length"], range(1, MAX_LENGTH + 1)),
        column=parse_label("column", given["column"]) if "column" in given else None,
        eos=eos,
        pad=_token("pad", optional["pad"]) if "pad" in optional else eos or 0,
        seed=parse_number("seed", optional["seed"], SEEDS) if "seed" in optional else None,
        version=parse_version(given.get("version", "1"), "packing", 1),
    )


def _token(key: str, text: str) -> int:
    if not re.fullmatch(r"-?[0-9]+", text):
        raise BadNameError(f"{key} must be a token's id, as in {key}=0, not {text!r}")
    return int(text)


class Spans(NamedTuple):
    """The spans of some rows, row after row."""

    counts: Ints
    """How many spans each row has."""
    firsts: Ints
    """Bounds each row's spans. The arrays below have an element for each span."""
    documents: Ints
    """The document's index in `PackedShard.samples`."""
    offsets: Ints
    """How many of the document's tokens are in earlier rows."""
    lengths: Ints


@dataclass(frozen=True, slots=True)
class PackedShard:
    """One shard's documents, end to end. Those that add no token are left out."""

    length: int
    samples: Ints
    """Each document's place among the shard's samples."""
    bounds: Ints
    """Where each document starts and the last one ends, in tokens. End tokens count."""

    @classmethod
    def of(cls, packing: Packing, shard: int, samples: Ints, lengths: Ints) -> "PackedShard":
        """`samples` are the shard's selected samples in order, and `lengths` count their tokens."""
        if packing.seed is not None and len(samples):
            key = derive_key("pack", packing.seed, shard)
            order = permute_with_one_key(key, len(samples), np.arange(len(samples)))
            samples, lengths = samples[order], lengths[order]
        lengths = lengths + packing.end_tokens
        return cls(packing.length, samples[lengths > 0], bounds_of(lengths[lengths > 0]))

    @property
    def nbytes(self) -> int:
        return self.samples.nbytes + self.bounds.nbytes

    def spans(self, rows: Ints) -> Spans:
        starts = rows * self.length
        stops = np.minimum(starts + self.length, self.bounds[-1])
        lowest = self.bounds.searchsorted(starts, "right") - 1
        counts = self.bounds.searchsorted(stops) - lowest
        firsts = bounds_of(counts)
        documents = np.arange(firsts[-1]) + (lowest - firsts[:-1]).repeat(counts)
        begins = np.maximum(self.bounds[documents], starts.repeat(counts))
        ends = np.minimum(self.bounds[documents + 1], stops.repeat(counts))
        return Spans(counts, firsts, documents, begins - self.bounds[documents], ends - begins)
