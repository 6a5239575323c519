"""Keeps a packing's counts of tokens and rows, which take long to work out, in the cache folder.

    v1/counts/KEY.counts    an i64 (or four, for fit=best) for each shard, then their u64 xxh3-64

Integers are little-endian. A file that is missing or damaged is merely worked out again.
"""

import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from mdsfs.cache.files import open_private
from mdsfs.cache.space import on_disk
from mdsfs.formats.model import Ints

log = logging.getLogger(__name__)

MAX_BYTES = 64 << 20
"""The files lie outside the cache's budget. Past this size, the least recently used ones go."""

_FOLDER = "counts"


def load_counts(cache: Path, key: str, length: int) -> Ints | None:
    try:
        with open_private(cache / _FOLDER / f"{key}.counts", os.O_RDONLY) as file:
            content = file.read(8 * length + 9)
            os.utime(file.fileno())
    except OSError:
        return None
    if len(content) != 8 * length + 8 or content[-8:] != _checksum(content[:-8]):
        return None
    return np.frombuffer(content, "<i8", length)


def save_counts(cache: Path, key: str, counts: Ints) -> None:
    folder, content = cache / _FOLDER, counts.astype("<i8").tobytes()
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        _make_room(folder, MAX_BYTES - len(content))
        with tempfile.NamedTemporaryFile(prefix=f"{key}.counts", dir=folder, delete=False) as file:
            file.write(content + _checksum(content))
        os.replace(file.name, folder / f"{key}.counts")
    except OSError as error:
        log.warning("cannot keep token counts in %r: %s", str(folder), error.strerror)


def _make_room(folder: Path, room: int) -> None:
    with suppress(FileNotFoundError):  # Another mount is doing the same.
        files = [(path.lstat(), path) for path in folder.glob("*.counts*")]
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            room -= on_disk(status.st_size)
            if room < 0:
                path.unlink()


def _checksum(content: bytes) -> bytes:
    return xxhash.xxh3_64_intdigest(content).to_bytes(8, "little")
