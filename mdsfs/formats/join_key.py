"""Checks that the column of --join-on shows two datasets to have their samples in one order."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from mdsfs.errors import DatasetError, MalformedError
from mdsfs.formats.encodings.optional import NULL
from mdsfs.formats.joining import Check, Part, Rows, overlaps

_MAX_KEPT_BYTES = 256
_FOR_PATHS = (
    ". With --files, add --order name, and sort the other's paths as `LC_ALL=C sort` does, which "
    "puts 10.jpg before 2.jpg"
)


class JoinKey:
    """`url` is that of the dataset which is joined. Any thread may use it."""

    def __init__(self, name: str, url: str) -> None:
        self.name, self._url = name, url
        self._firsts: dict[bytes, tuple[int, bytes]] = {}
        """For each shard's first key: that sample, and a hash of its added values."""

    def check_for(self, part: Part, samples: range) -> Check:
        """Raises `DatasetError` if the keys of a shard's `samples` do not tell them apart."""
        self._refuse_repeats(part, values := part.values(self.name), samples)

        def check(rows: Rows, start: int) -> None:
            if found := _first_difference(rows, start, part.rows, values, self.name):
                raise DatasetError(
                    f"--join-on: sample {samples[found[0]]} has {found[1]:.100} in "
                    f"{self.name!r}, but {found[2]:.100} in {self._url!r}. "
                    "It only compares, and never reorders: both datasets need the same samples in "
                    f"the same order{_FOR_PATHS * (self.name == 'path')}"
                )

        return check

    def _refuse_repeats(self, part: Part, values: list[bytes], samples: range) -> None:
        """Samples with one key could be swapped unseen. That is harmless if they get the same.

        No memory could hold every key. But one of each shard shows a column that starts again in
        every shard, and a label in shards that are too small to repeat it.
        """
        sound = np.flatnonzero(part.sound()).tolist()
        keys = values if len(sound) == len(values) else [values[row] for row in sound]
        if keys and len(keys[0]) <= _MAX_KEPT_BYTES:
            self._firsts.setdefault(keys[0], (samples[sound[0]], part.sample(sound[0])))
        last_rows = dict(zip(keys, sound, strict=True))
        seen = last_rows.keys() & self._firsts.keys()
        pairs = [(last_rows[key], self._firsts[key]) for key in seen]
        repeats = (
            (row, (samples[last_rows[key]], part.sample(last_rows[key])))
            for key, row in zip(keys, sound, strict=True)
            if last_rows[key] != row
        )
        for row, other in chain(pairs, repeats if len(last_rows) < len(keys) else ()):
            if other[1] != part.sample(row):
                first, second = sorted([samples[row], other[0]])
                raise DatasetError(
                    f"--join-on: samples {first} and {second} have one value in {self.name!r}, so "
                    f"it cannot show that {self._url!r} is in the same order. Join on a column "
                    "that differs for every sample, such as an id or a path"
                )


def _first_difference(
    ours: Rows, start: int, theirs: Sequence[Rows], values: list[bytes], name: str
) -> tuple[int, str, str] | None:
    """Returns the first row whose values in this column differ, and those values as JSON.

    `ours` begins at row `start` of `theirs`, which have these `values`. An absent value equals
    nothing, since it cannot show that two samples belong together.
    """
    done = 0
    for rows, span in overlaps(theirs, slice(start, start + len(ours))):
        others = values[start + done : start + done + span.stop - span.start]
        mine = ours.values(name, slice(done, done + len(others)))
        if mine != others or not _are_comparable_as_stored(ours, rows, name, mine):
            for row, pair in enumerate(zip(mine, others, strict=True)):
                first, second = _as_json(ours, name, pair[0]), _as_json(rows, name, pair[1])
                is_sound = ours.layout[1][done + row] and rows.layout[1][span.start + row]
                if is_sound and (first != second or first == "null"):
                    return start + done + row, first, second
        done += len(others)
    return None


def _are_comparable_as_stored(ours: Rows, theirs: Rows, name: str, values: list[bytes]) -> bool:
    if name not in ours.places or name not in theirs.places:
        return False
    first, second = (rows.schema.encodings[rows.places[name]] for rows in (ours, theirs))
    is_alike = (type(first), first.name, first.dtype) == (type(second), second.name, second.dtype)
    return is_alike and NULL not in values and b"null" not in values


def _as_json(rows: Rows, name: str, stored: bytes) -> str:
    try:
        return rows.schema.encodings[rows.places[name]].to_json(stored).decode().strip()
    except (KeyError, MalformedError):
        return "null"
