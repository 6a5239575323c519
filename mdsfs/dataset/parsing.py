"""Parses a source's index, and does the reading that some formats need besides."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path

from mdsfs.errors import DamagedError, DatasetError, DeniedError, MissingError, UsageError
from mdsfs.formats.index import parse_index
from mdsfs.formats.model import Index
from mdsfs.formats.probes import ProbeNeededError
from mdsfs.options import PASSWORD_VARIABLE, Options
from mdsfs.stores.model import Precondition, Store

_MAX_KEY_FILE_BYTES = 64 << 10


def parse_source_index(url: str, data: bytes, options: Options) -> Index:
    """Raises `ProbeNeededError` if `data` needs what `run_probe` returns. Saved bytes never do."""
    try:
        return parse_index(data, options.column_dtype, partial(_secrets, options))
    except DatasetError as error:
        raise DatasetError(f"{url}/{options.index_name}: {error}") from error


def run_probe(
    needed: ProbeNeededError, store: Store, not_after: int, reached: Callable[[int], None]
) -> bytes:
    """Reads part of the first shard that is readable, and returns what the format learns there."""
    received = 0

    def counted(chunks: Iterator[bytes]) -> Iterator[bytes]:
        nonlocal received
        for chunk in chunks:
            reached(received := received + len(chunk))
            yield chunk

    @contextmanager
    def open_file(name: str, span: range | None) -> Iterator[Iterator[bytes]]:
        with store.get(name, Precondition(not_after), span) as download:
            yield counted(download.chunks)

    failures = []
    for name, probe in needed.probes:
        try:
            return probe(open_file)
        except (MissingError, DeniedError, DamagedError) as error:
            failures.append(f"{name!r}: {error}")
        except DatasetError as error:
            raise DatasetError(f"{store.url}: {error}") from error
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
