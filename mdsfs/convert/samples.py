"""Encoded samples, as a worker gives them to the main process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mdsfs.convert.inputs.extents import read_extents
from mdsfs.convert.inputs.stored_file import InputFile
from mdsfs.formats.model import Ints, bounds_of

# The kinds of records that are counted.
READ, SPELT, LACKING = "read", "with_special_tokens", "with_absent_values"
CHANGED = "with_changed_tokens"
"""--map changed its `input_ids`."""
UNEVEN, MENDED = "without_one_sample", "mended"
LARGE = "with_large_integer_in:"
"""The name of a column follows."""

_SHORT_BYTES = 64


@dataclass(frozen=True)
class Samples:
    data: bytes
    """The samples, end to end, without their extents."""
    extents: Ints
    """Rows as for `read_extents`, in order of place. Places and bounds count the extents too."""
    bounds: Ints
    records: Ints
    """For each sample, the number in its block of the record that gave it."""
    ordinals: Ints
    """For each sample, how many its record gave before."""
    noted: Mapping[str, Sequence[int] | Ints]
    """The numbers of the records of each kind that is counted."""
    is_regular: bool
    """False if any sample may have the form that `irregular` describes."""

    def copy(self, start: int, target: memoryview, files: Sequence[InputFile]) -> None:
        """Fills `target` with the whole samples from the bound `start` on."""
        first, stop = self.extents[:, 3].searchsorted([start, start + len(target)])
        extents = self.extents[first:stop] - np.array([0, 0, 0, start], np.int64)
        data = np.frombuffer(self.data, np.uint8)[start - self.extents[:first, 2].sum() :]
        # numpy copies without the GIL, so several threads fill their shards at once.
        array = np.frombuffer(target, np.uint8)
        # A stretch of `data` lies before each extent, and one after the last.
        shifts = bounds_of(extents[:, 2])
        cuts = np.concatenate([[0], extents[:, 3] - shifts[:-1], [len(target) - shifts[-1]]])
        if cuts[-1] < _SHORT_BYTES * len(shifts):
            array[np.arange(cuts[-1]) + shifts.repeat(np.diff(cuts))] = data[: cuts[-1]]
        else:
            for a, b, shift in np.column_stack([cuts[:-1], cuts[1:], shifts]).tolist():
                array[a + shift : b + shift] = data[a:b]
        if len(extents):
            read_extents(files, extents, target)
