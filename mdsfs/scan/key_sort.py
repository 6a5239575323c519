"""Sorts a key index's entries in bounded memory, by merging sorted runs on disk."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from mdsfs.scan.file_format import frame
from mdsfs.scan.keys import BLOCK_ENTRIES, ENTRY_BYTES, HASH_BYTES, NO_KEY, sample_of

Entries = NDArray[np.bytes_]
"""numpy sorts byte strings of one length as `memcmp` does, which is by hash and then by sample."""

RUN_ENTRIES = 1 << 20
RUNS_AT_ONCE = 64
_ENTRY = np.dtype(f"S{ENTRY_BYTES}")
_EXAMPLES = 3


@dataclass
class Duplicates:
    count: int = 0
    """How many samples have the key of an earlier sample."""
    examples: list[tuple[int, int]] = field(default_factory=list)
    """The lowest of those samples, each with an earlier one that has its key."""


def entries_of(hashes: bytes, first: int) -> Entries:
    """The entries of a shard whose first sample is `first`."""
    rows = np.empty((len(hashes) // HASH_BYTES, ENTRY_BYTES), np.uint8)
    samples = np.arange(first, first + len(rows), dtype=">u8")
    rows[:, -8:] = samples.view(np.uint8).reshape(-1, 8)
    rows[:, :HASH_BYTES] = np.frombuffer(hashes, np.uint8).reshape(-1, HASH_BYTES)
    has_key = np.frombuffer(hashes, f"V{HASH_BYTES}") != np.void(NO_KEY)
    entries: Entries = rows.view(_ENTRY)[has_key, 0]
    return entries


def sorted_frames(
    unsorted: Iterable[Entries], folder: Path, duplicates: Duplicates
) -> Iterator[bytes]:
    """Yields the frames of the sorted entries, and counts the duplicates on the way."""
    block_bytes = BLOCK_ENTRIES * ENTRY_BYTES
    previous, rest = np.empty(0, _ENTRY), b""
    for entries in _sort(unsorted, folder):
        _count_duplicates(np.concatenate((previous, entries)), duplicates)
        previous, data = entries[-1:], rest + entries.tobytes()
        whole = len(data) - len(data) % block_bytes
        yield b"".join(frame(data[at : at + block_bytes]) for at in range(0, whole, block_bytes))
        rest = data[whole:]
    if rest:
        yield frame(rest)


def _count_duplicates(entries: Entries, duplicates: Duplicates) -> None:
    hashes = entries.astype(f"S{HASH_BYTES}")
    repeats = np.flatnonzero(hashes[1:] == hashes[:-1])
    duplicates.count += len(repeats)
    rows = entries.view(np.uint8).reshape(-1, ENTRY_BYTES)
    lowest = repeats[np.lexsort(rows[repeats + 1, HASH_BYTES:].T[::-1])[:_EXAMPLES]]
    found = [(sample_of(rows[n + 1].tobytes()), sample_of(rows[n].tobytes())) for n in lowest]
    duplicates.examples = sorted(duplicates.examples + found)[:_EXAMPLES]


def _sort(unsorted: Iterable[Entries], folder: Path) -> Iterator[Entries]:
    with tempfile.TemporaryFile(dir=folder) as file, tempfile.TemporaryFile(dir=folder) as other:
        source, target = file, other
        runs = [_write_run(source, [run]) for run in _sorted_runs(unsorted)]
        while len(runs) > RUNS_AT_ONCE:
            groups = (runs[n : n + RUNS_AT_ONCE] for n in range(0, len(runs), RUNS_AT_ONCE))
            runs = [_write_run(target, _merge(source, group)) for group in groups]
            source.truncate(source.seek(0))
            source, target = target, source
        yield from _merge(source, runs)


def _sorted_runs(unsorted: Iterable[Entries]) -> Iterator[Entries]:
    """The result is overwritten by the next one."""
    run, filled = np.empty(RUN_ENTRIES, _ENTRY), 0
    for entries in unsorted:
        while len(entries):
            taken = min(len(entries), RUN_ENTRIES - filled)
            run[filled : filled + taken], entries = entries[:taken], entries[taken:]
            filled += taken
            if filled == RUN_ENTRIES:
                run.sort()
                yield run
                filled = 0
    run[:filled].sort()
    yield run[:filled]


def _write_run(file: IO[bytes], parts: Iterable[Entries]) -> range:
    """Returns the bytes of the file that the run takes."""
    start = file.tell()
    for entries in parts:
        file.write(entries.view(np.uint8).data)
    file.flush()
    return range(start, file.tell())


def _merge(file: IO[bytes], runs: Sequence[range]) -> Iterator[Entries]:
    """Holds the next few entries of each run, and yields those that no unread entry can precede."""
    unread, heads = list(runs), [np.empty(0, _ENTRY) for _ in runs]
    head_entries = max(1, RUN_ENTRIES // 4 // len(runs))
    while True:
        for n, head in enumerate(heads):
            size = min(len(unread[n]), (head_entries - len(head)) * ENTRY_BYTES)
            more = np.frombuffer(os.pread(file.fileno(), size, unread[n].start), _ENTRY)
            heads[n], unread[n] = np.concatenate((head, more)), unread[n][size:]
        if not (lasts := [head[-1] for head in heads if len(head)]):
            return
        bound, ready = min(lasts), []
        for n, head in enumerate(heads):
            stop = head.searchsorted(bound, "right")
            ready.append(head[:stop])
            heads[n] = head[stop:]
        yield np.sort(np.concatenate(ready), kind="stable")
