"""Reads batches from shards, by the daemon's piece map of one large batch file with all their rows.

This is the loader's hot path, so the work for each piece is done by numpy, once for the whole map.
Batches are then read in groups, each into one buffer. Pieces that lie close together in a shard
take one `preadv`, which sends the bytes between them to a spare part of that buffer.
"""

import ctypes
import json
import os
from collections.abc import Collection, Iterator, Sequence
from io import FileIO
from itertools import pairwise
from math import prod
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mdsfs_loader.arrays import FILE_DTYPES, METADATA, OFFSETS, Arrays

Ints = NDArray[np.int64]

_LITERAL = -1
_GROUP_BYTES = 1 << 20
"""Small batches share the cost of a buffer and of the checks. This much fits a CPU cache."""
_MAX_GAP = 4096
_MAX_PIECES_A_READ = 512
_SHORT_LITERAL = 64
"""Up to this size numpy copies a literal piece. A longer one is read from the map's own file."""
_LARGE_VALUE = 8 << 10
"""Values of this mean size are each read into a `bytes`, which saves copying them out again."""
_ALIGNMENT = 64

# `os.preadv` needs a Python object for each piece, which would cost more than the piece's bytes.
_preadv = ctypes.CDLL(None).preadv
_preadv.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64)
_preadv.restype = ctypes.c_ssize_t


class _Stored(NamedTuple):
    """A tensor whose bytes are in the shards."""

    name: str
    dtype: np.dtype[Any]
    row_shape: tuple[int, ...]
    """Its shape after the first axis."""
    rows: Ints
    """Where along the first axis each sample begins, and where the last one ends."""
    starts: Ints
    """The same places, as offsets in the file."""


class PieceMap:
    def __init__(
        self, reply: Any, files: Sequence[FileIO], sizes: Sequence[int], decoded: Collection[str]
    ) -> None:
        """`sizes` has each batch's rows. The `decoded` columns may come as arrays of `bytes`."""
        self.batches = len(sizes)
        self._reply = reply
        self._files = files
        self._edges = _bounds(np.array(sizes))
        """The row at which each batch begins."""
        self._decoded = decoded
        shards = zip(files[1:], reply["shards"], strict=True)
        self._versions = {file.fileno(): version for file, version in shards}

    def close(self) -> None:
        for file in self._files:
            file.close()

    def read(self) -> Iterator[Arrays]:
        """Raises OSError in place of a batch whose shard has been evicted or altered."""
        pieces, edges = _Pieces(self._files, self._reply["pieces"]), self._edges
        stored, computed, dtypes = self._parse_header(pieces)
        before = sum((tensor.starts[edges] - tensor.starts[0] for tensor in stored), 0 * edges)
        groups = np.flatnonzero(np.diff(before[:-1] // _GROUP_BYTES, prepend=-1, append=-1))
        group_rows = edges[groups]

        large = {t.name: v for t in stored if t.name in self._decoded and (v := pieces.values(t))}
        stored = [tensor for tensor in stored if tensor.name not in large]
        spans = np.array([tensor.starts[group_rows] for tensor in stored], np.int64)
        buffers = _Buffers(pieces, spans.reshape(len(stored), len(groups)))

        def cuts_in_groups(rows: Ints) -> list[slice]:
            bases = rows[group_rows[:-1]].repeat(np.diff(groups))
            return _slices(rows[edges[:-1]] - bases, rows[edges[1:]] - bases)

        names = [*(tensor.name for tensor in stored), *large, *computed]
        cuts = [cuts_in_groups(tensor.rows) for tensor in stored]
        cuts += [cuts_in_groups(np.arange(edges[-1] + 1))] * len(large)
        cuts += [slices for _, slices in computed.values()]
        lengths = [np.diff(tensor.rows[group_rows]).tolist() for tensor in stored]
        rows, batch_cuts = _slices(edges[:-1], edges[1:]), zip(*cuts, strict=True)
        for group, (first, stop) in enumerate(pairwise(groups.tolist())):
            buffer, offsets, used = buffers.read(group)
            arrays: list[NDArray[Any]] = [
                np.ndarray((length[group], *tensor.row_shape), tensor.dtype, buffer, offset)
                for tensor, length, offset in zip(stored, lengths, offsets, strict=True)
            ]
            own_rows = slice(rows[first].start, rows[stop - 1].stop)
            arrays += [_read_values(each, own_rows, used) for each in large.values()]
            arrays += [array for array, _ in computed.values()]
            self._confirm(used)
            for own in rows[first:stop]:
                tensors = dict(zip(names, map(getitem, arrays, next(batch_cuts)), strict=True))
                yield Arrays(tensors, {key: json.dumps(each[own]) for key, each in dtypes.items()})

    def _parse_header(
        self, pieces: "_Pieces"
    ) -> tuple[list[_Stored], dict[str, tuple[NDArray[Any], list[slice]]], dict[str, list[str]]]:
        """Gives the columns' tensors, the others with each batch's part, and the rows' dtypes."""
        head, edges = pieces.literal_at(0), self._edges
        header = json.loads(head[8:].tobytes())
        dtypes = {key: json.loads(text) for key, text in header.pop(METADATA, {}).items()}
        columns: dict[str, bool] = self._reply["columns"]
        computed, cuts = {}, _slices(edges[:-1], edges[1:])
        for name in header.keys() - columns.keys():
            entry = header[name]
            content = pieces.literal_at(len(head) + entry["data_offsets"][0]).copy()
            computed[name] = content.view(FILE_DTYPES[entry["dtype"]]).reshape(entry["shape"]), cuts
        stored = []
        for name, has_offsets in columns.items():
            entry = header[name]
            dtype, row_shape = FILE_DTYPES[entry["dtype"]], tuple(entry["shape"][1:])
            rows = computed[name + OFFSETS][0] if has_offsets else np.arange(edges[-1] + 1)
            starts = len(head) + entry["data_offsets"][0] + rows * dtype.itemsize * prod(row_shape)
            stored.append(_Stored(name, dtype, row_shape, rows, starts))
            if has_offsets:  # Each batch has one more offset than rows, and counts from 0.
                counts = np.diff(edges) + 1
                own = rows[_ranges(edges[:-1], counts)] - rows[edges[:-1]].repeat(counts)
                computed[name + OFFSETS] = own, _slices(_bounds(counts)[:-1], counts.cumsum())
        return stored, computed, dtypes

    def _confirm(self, descriptors: set[int]) -> None:
        """Only after a read does this show that the file was not changed before or during it."""
        for fd in descriptors & self._versions.keys():
            found = os.fstat(fd)
            if [found.st_size, found.st_mtime_ns] != self._versions[fd] or not found.st_nlink:
                raise OSError("a shard has been evicted or altered")


_Values = tuple[list[int], list[int], list[int]]
"""The descriptor, the size and the offset of each row's value."""


class _Pieces:
    def __init__(self, files: Sequence[FileIO], count: int) -> None:
        own = files[0].fileno()
        self.content = np.frombuffer(os.pread(own, os.fstat(own).st_size, 0), np.uint8)
        table = self.content[: 24 * count].view(np.int64).reshape(count, 3)
        sources, starts, self.lengths = np.ascontiguousarray(table.T)
        self.is_literal = sources == _LITERAL
        self.descriptors = np.array([file.fileno() for file in files]).take(sources + 1)
        self.offsets = starts + self.is_literal * table.nbytes
        self.bounds = _bounds(self.lengths)
        """Where each piece begins in the batch file."""

    def beginning_at(self, starts: Ints) -> Ints:
        """Its check keeps a faulty map from having the kernel write outside a buffer."""
        numbers = self.bounds.searchsorted(starts)
        if self.lengths.min() < 1 or (self.bounds.take(numbers, mode="clip") != starts).any():
            raise ValueError("a piece lies across two values")
        return numbers

    def literal_at(self, start: int) -> NDArray[np.uint8]:
        number = self.bounds.searchsorted(start)
        return self.content[self.offsets[number] :][: self.lengths[number]]

    def values(self, tensor: _Stored) -> _Values | None:
        """Gives None unless the values are large, and each is a single piece."""
        sizes = np.diff(tensor.starts)
        if sizes.mean() < _LARGE_VALUE:
            return None
        numbers = self.beginning_at(tensor.starts)
        if np.diff(numbers).max() > 1:
            return None
        firsts = numbers[:-1].clip(max=len(self.lengths) - 1)
        return self.descriptors[firsts].tolist(), sizes.tolist(), self.offsets[firsts].tolist()


def _read_values(values: _Values, rows: slice, used: set[int]) -> NDArray[np.object_]:
    descriptors, sizes, offsets = (each[rows] for each in values)
    found = list(map(os.pread, descriptors, sizes, offsets))
    if list(map(len, found)) != sizes:
        raise OSError("a shard is shorter than it was")
    used.update(descriptors)
    return np.array(found, np.object_)


class _Buffers:
    """The reads that fill each group's buffer. `spans[tensor]` bounds each group's part of it."""

    def __init__(self, pieces: _Pieces, spans: Ints) -> None:
        sizes = np.diff(spans).T
        sizes += -sizes % _ALIGNMENT
        offsets, spare = sizes.cumsum(axis=1) - sizes, sizes.sum(axis=1)
        self._offsets: list[list[int]] = offsets.tolist()
        self._sizes: list[int] = (spare + _MAX_GAP).tolist()

        firsts = pieces.beginning_at(spans)
        counts = np.diff(firsts).T
        numbers = _ranges(firsts[:, :-1].T.ravel(), counts.ravel())
        groups = np.arange(len(sizes)).repeat(counts.sum(axis=1))
        targets = pieces.bounds[numbers] + (offsets - spans[:, :-1].T).ravel().repeat(
            counts.ravel()
        )
        starts, lengths = pieces.offsets[numbers], pieces.lengths[numbers]
        each_group = np.arange(len(sizes) + 1)

        is_short = pieces.is_literal[numbers] & (lengths <= _SHORT_LITERAL)
        short = np.flatnonzero(is_short)
        # They are copied in the widest words that fit them all, which are usually whole tokens.
        bits = int(np.bitwise_or.reduce(targets[short] | lengths[short], initial=8))
        width = bits & -bits
        self._word, words = np.dtype(f"u{width}"), lengths[short] // width
        literal_targets = _ranges(targets[short] // width, words)
        content = pieces.content
        unaligned: NDArray[Any] = np.ndarray(len(content) - width + 1, self._word, content, 0, (1,))
        self._literal = unaligned[(starts - targets)[short].repeat(words) + literal_targets * width]
        self._literal_targets = literal_targets
        literal_edges = _bounds(words)[groups[short].searchsorted(each_group)]
        self._literal_parts = _slices(literal_edges[:-1], literal_edges[1:])

        # Numbering the bytes of each group's files along one line lets one sort order them.
        descriptors = pieces.descriptors[numbers]
        files = groups * (descriptors.max(initial=0) + 1) + descriptors
        places = files * ((starts + lengths).max(initial=0) + 2 * _MAX_GAP) + starts
        order = np.flatnonzero(~is_short)
        order = order[places[order].argsort()]
        places, lengths, groups = places[order], lengths[order], groups[order]
        gaps = np.full(len(order), -1)
        gaps[1:] = places[1:] - (places + lengths)[:-1]
        gaps[::_MAX_PIECES_A_READ] = -1
        heads = np.flatnonzero((gaps < 0) | (gaps > _MAX_GAP))
        gaps[heads] = 0

        # Each piece has two `struct iovec`: for the gap before it, and for itself.
        self._iovecs = np.stack([spare[groups], gaps, targets[order], lengths], 1).astype(np.uintp)
        piece_edges = groups.searchsorted(each_group)
        read_edges = heads.searchsorted(piece_edges)
        self._piece_parts = _slices(piece_edges[:-1], piece_edges[1:])
        self._read_parts = _slices(read_edges[:-1], read_edges[1:])
        self._expected: list[int] = np.diff(_bounds(gaps + lengths)[piece_edges]).tolist()
        self._arguments: list[list[int]] = [
            descriptors[order[heads]].tolist(),
            (self._iovecs.ctypes.data + heads * self._iovecs.strides[0]).tolist(),
            (2 * np.diff(heads, append=len(order))).tolist(),
            starts[order[heads]].tolist(),
        ]

    def read(self, group: int) -> tuple[NDArray[np.uint8], list[int], set[int]]:
        """Gives the buffer, each tensor's offset in it, and the files read. It works only once."""
        buffer = np.empty(self._sizes[group], np.uint8)
        self._iovecs[self._piece_parts[group], ::2] += buffer.ctypes.data
        arguments = [each[self._read_parts[group]] for each in self._arguments]
        if sum(map(_preadv, *arguments)) != self._expected[group]:
            raise OSError("a shard cannot be read, or is shorter than it was")
        literal = self._literal_parts[group]
        buffer.view(self._word)[self._literal_targets[literal]] = self._literal[literal]
        return buffer, self._offsets[group], set(arguments[0])


def _bounds(lengths: Ints) -> Ints:
    return np.concatenate([[0], lengths.cumsum()]).astype(np.int64, copy=False)


def _ranges(starts: Ints, counts: Ints) -> Ints:
    """Gives the numbers of each range, end to end."""
    bounds = _bounds(counts)
    numbers: Ints = (starts - bounds[:-1]).repeat(counts) + np.arange(bounds[-1])
    return numbers


def _slices(starts: Ints, stops: Ints) -> list[slice]:
    return list(map(slice, starts.tolist(), stops.tolist()))
