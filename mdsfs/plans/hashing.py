"""Keyed hashes and permutations, the only source of randomness in this package.

They are written out here because numpy's generators may change between its releases. Every
constant is part of a released order, so none may change.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from mdsfs.formats.model import Ints

Hashes = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST = np.uint64(0xBF58476D1CE4E5B9)
_SECOND = np.uint64(0x94D049BB133111EB)
_27, _30, _31, _32 = map(np.uint64, (27, 30, 31, 32))
_ROUNDS = 8


def derive_key(*parts: int | str) -> np.uint64:
    digest = hashlib.blake2b(",".join(map(str, parts)).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def splitmix(key: np.uint64 | Hashes, numbers: Ints) -> Hashes:
    """SplitMix64's output for the state `key + number * golden ratio`."""
    state: Hashes = numbers.view(np.uint64) * _GOLDEN
    state += key
    state ^= state >> _30
    state *= _FIRST
    state ^= state >> _27
    state *= _SECOND
    state ^= state >> _31
    return state


def permute(keys: Hashes, sizes: Ints, numbers: Ints) -> Ints:
    """Map each number through the permutation of `range(size)` that its key selects.

    This is a Feistel network on a nearly square grid, and a result past `size` is mapped again.
    A grid of powers of two would need no division, but up to three in four results would be past.
    """
    # This is exact: IEEE 754 fixes the rounding of a square root, and sizes are far below 2**52.
    rows = np.sqrt(sizes - 1).astype(np.int64) + 1
    columns = (sizes + rows - 1) // rows
    row, column = np.divmod(numbers, columns)
    for turn in range(0, _ROUNDS, 2):
        row += (splitmix(keys, column * _ROUNDS + turn) >> _32).view(np.int64)
        row %= rows
        column += (splitmix(keys, row * _ROUNDS + (turn + 1)) >> _32).view(np.int64)
        column %= columns
    moved: Ints = row * columns + column
    outside = np.flatnonzero(moved >= sizes)
    if len(outside):
        moved[outside] = permute(keys[outside], sizes[outside], moved[outside])
    return moved
