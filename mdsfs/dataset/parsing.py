"""Parses a source's index, and does the reading that some formats need besides."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path

from mdsfs.errors import DamagedError, DatasetError, DeniedError, MissingError, UsageError
from mdsfs.formats.index import parse_index
from mdsfs.formats.model import Index
from mdsfs.formats.probes import OpenFile, ProbeNeededError, add_probe
from mdsfs.options import PASSWORD_VARIABLE, Options
from mdsfs.stores.model import Precondition, Store

_MAX_KEY_FILE_BYTES = 64 << 10


def parse_source_index(url: str, data: bytes, options: Options, can_probe: bool = False) -> Index:
    """With `can_probe`, raises `ProbeNeededError` if `data` needs what `run_probe` returns."""
    try:
        return parse_index(data, options.column_dtype, partial(_secrets, options))
    except ProbeNeededError as needed:
        if can_probe or needed.fallback is None:
            raise
        return parse_source_index(url, add_probe(data, needed.fallback), options)
    except DatasetError as error:
        raise DatasetError(f"{url}/{options.index_name}: {error}") from error


def file_opener(store: Store, wanted: Precondition, reached: Callable[[int], None]) -> OpenFile:
    """Lets a format read from a store, and reports the bytes received so far to `reached`."""
    received = 0

    def counted(chunks: Iterator[bytes]) -> Iterator[bytes]:
        nonlocal received
        for chunk in chunks:
            reached(received := received + len(chunk))
            yield chunk

    @contextmanager
    def open_file(name: str, span: range | None) -> Iterator[Iterator[bytes]]:
        with store.get(name, wanted, span) as download:
            yield counted(download.chunks)

    return open_file


def run_probe(
    needed: ProbeNeededError, store: Store, not_after: int, reached: Callable[[int], None]
) -> bytes:
    """Reads part of the first shard that is readable, and returns what the format learns there."""
    open_file = file_opener(store, Precondition(not_after), reached)
    failures = []
    for name, probe in needed.probes:
        try:
            return probe(open_file)
        except (MissingError, DeniedError, DamagedError) as error:
            failures.append(f"{name!r}: {error}")
        except DatasetError as error:
            raise DatasetError(f"{store.url}: {error}") from error
    if needed.fallback is not None:
        return needed.fallback
    raise DatasetError(f"{store.url}: a shard is needed to {needed}, but {failures[0]}")


def _secrets(options: Options) -> tuple[bytes, str]:
    path = options.decryption_key_file
    return _read_key_file(path) if path else b"", os.environ.get(PASSWORD_VARIABLE, "")


@lru_cache(maxsize=1)
def _read_key_file(path: Path) -> bytes:
    """The file may be a pipe, which can be read only once."""
    try:
        with path.open("rb") as file:
            return file.read(_MAX_KEY_FILE_BYTES) or b" "  # An empty file is not a missing one.
    except OSError as error:
        raise UsageError(f"--decryption-key-file: cannot read {path}: {error.strerror}") from None
