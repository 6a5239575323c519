"""Keyed hashes and permutations, the only source of randomness in this package.

They are written out here because numpy's generators may change between its releases. Their
results are part of released orders, so none may change.
"""

import hashlib
from collections.abc import Iterable
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from mdsfs.formats.model import Ints

Hashes = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST = np.uint64(0xBF58476D1CE4E5B9)
_SECOND = np.uint64(0x94D049BB133111EB)
_27, _30, _31, _32 = map(np.uint64, (27, 30, 31, 32))
_ROUNDS = 8
_INDEX_BITS = 24
_CHUNK = 8192
"""Numbers that are permuted at a time, so that the arrays stay in the processor's cache."""


def derive_key(*parts: int | str) -> np.uint64:
    key: np.uint64 = hash_texts([",".join(map(str, parts))])[0]
    return key


def hash_texts(texts: Iterable[str]) -> Hashes:
    digests = [hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts]
    return np.frombuffer(b"".join(digests), "<u8")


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


def seeded_order(key: np.uint64, numbers: Ints) -> Ints:
    """The indexes that sort the numbers, stably, by the top 40 bits of their hashes."""
    return argsort(splitmix(key, numbers) >> np.uint64(_INDEX_BITS))


def argsort(keys: Hashes | Ints) -> Ints:
    """A stable argsort of 40-bit keys. Sorting key and index as one number is much faster."""
    packed = keys.view(np.uint64) << np.uint64(_INDEX_BITS) | np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    indexes: Ints = packed.view(np.int64) & ((1 << _INDEX_BITS) - 1)
    return indexes


def permute(keys: Hashes, sizes: Ints, numbers: Ints) -> Ints:
    """Map each number through the permutation of `range(size)` that its key selects.

    This is a Feistel network on a nearly square grid, and a result past `size` is mapped again.
    A grid of powers of two would need no division, but up to three in four results would be past.
    """
    return _feistel(keys, sizes, numbers, range(_ROUNDS), np.add)


def unpermute(keys: Hashes, sizes: Ints, numbers: Ints) -> Ints:
    """The inverse of `permute`."""
    return _feistel(keys, sizes, numbers, range(_ROUNDS)[::-1], np.subtract)


def permute_with_one_key(key: np.uint64, size: int, numbers: Ints) -> Ints:
    """`permute` for one key and size. It is ten times as fast, as it hashes no number twice."""
    rows = isqrt(size - 1) + 1
    columns = -(-size // rows)
    hashes = (splitmix(key, np.arange(rows * _ROUNDS)) >> _32).view(np.int64).reshape(rows, -1).T
    # The sums below are reduced only at the end, so each table repeats to cover them.
    repeats = _ROUNDS // 2 + 1
    row_steps = np.tile(hashes[0::2, :columns] % rows, repeats)
    column_steps = np.tile(hashes[1::2] % columns, repeats)

    def move(numbers: Ints) -> Ints:
        row = numbers // columns
        column = numbers - row * columns
        for row_step, column_step in zip(row_steps, column_steps, strict=True):
            row += row_step.take(column)
            column += column_step.take(row)
        # numpy divides by a scalar much faster than it takes a remainder.
        moved: Ints = (row - row // rows * rows - column // columns) * columns + column
        return moved

    moved = move(numbers)
    while len(outside := np.flatnonzero(moved >= size)):
        moved[outside] = move(moved[outside])
    return moved


def _feistel(keys: Hashes, sizes: Ints, numbers: Ints, rounds: range, mix: np.ufunc) -> Ints:
    moved = np.empty_like(numbers)
    for start in range(0, len(numbers), _CHUNK):
        some = slice(start, start + _CHUNK)
        # This is exact: IEEE 754 fixes the rounding of a square root, and sizes are below 2**52.
        rows = np.sqrt(sizes[some] - 1).astype(np.int64) + 1
        shape = rows, (sizes[some] + rows - 1) // rows
        cell = np.divmod(numbers[some], shape[1])
        for turn in rounds:
            axis = turn % 2
            hashes = splitmix(keys[some], cell[1 - axis] * _ROUNDS + turn) >> _32
            mix(cell[axis], hashes.view(np.int64), out=cell[axis])
            np.remainder(cell[axis], shape[axis], out=cell[axis])
        moved[some] = cell[0] * shape[1] + cell[1]
    outside = np.flatnonzero(moved >= sizes)
    if len(outside):
        moved[outside] = _feistel(keys[outside], sizes[outside], moved[outside], rounds, mix)
    return moved


def order_of_files(count: int) -> list[int]:
    """The order of the samples under `--files`, as places in the order of their names."""
    order: list[int] = permute_with_one_key(derive_key("files"), count, np.arange(count)).tolist()
    return order
