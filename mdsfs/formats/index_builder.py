"""Checks what an index says about each shard, and stores it in a few flat arrays."""

import hashlib
import posixpath
from array import array
from collections.abc import Sequence
from itertools import pairwise

import msgspec
import numpy as np

from mdsfs.errors import DatasetError
from mdsfs.formats.compression import CODECS
from mdsfs.formats.framing import header_size
from mdsfs.formats.hashes import ALGORITHMS
from mdsfs.formats.limits import MAX_BASENAME_LENGTH, MAX_SAMPLES, MAX_SHARD_BYTES, MAX_SHARDS
from mdsfs.formats.model import Index, Schema, ShardEntry, StoredFile

Form = tuple[str, int | None, dict[str, str], str | None]
"""The fields of a `StoredFile`. A tuple is several times quicker to create and to serialize."""

_encode_forms = msgspec.msgpack.Encoder().encode
_decode_forms = msgspec.msgpack.Decoder(list[Form]).decode


def check_shard_count(count: int) -> None:
    if count > MAX_SHARDS:
        raise DatasetError(f"the index has {count:,} shards, and the limit is {MAX_SHARDS:,}")


class IndexBuilder:
    """Keeps no Python object for each shard, since a mount may hold a million for weeks."""

    def __init__(self) -> None:
        self._numbers = array("q")
        self._name_hashes = array("q")
        self._forms = bytearray()
        self._bounds = array("q", [0])
        self._content = hashlib.sha256()
        self._all_have_hashes = True

    def add(
        self, samples: int, stated_size: int, schema_number: int, forms: list[Form], header: int = 0
    ) -> None:
        """Adds the next shard. Its forms are in the order in which to try them.

        `header` is how much the raw shard is thought to have beyond the size in the index.
        """
        raw_size = stated_size + header
        try:
            for number, (name, size, hashes, compression) in enumerate(forms):
                forms[number] = (name := _normalize(name)), size, hashes, compression
                self._name_hashes.append(hash(name))
                if compression is not None and compression.partition(":")[0] not in CODECS:
                    raise ValueError(f"has an unknown compression, {compression!r:.40}")
                if hashes and (unknown := hashes.keys() - ALGORITHMS.keys()):
                    raise ValueError(f"has an unknown kind of hash, {min(unknown)!r:.40}")
                if size is not None and not 0 <= size <= 2 * MAX_SHARD_BYTES:
                    raise _size_error(size)
            name, stored_size, _, _ = forms[0]
            if not 0 <= stated_size <= MAX_SHARD_BYTES:
                raise _size_error(stated_size)
            if samples < 0 or (samples and not header_size(samples) <= raw_size <= MAX_SHARD_BYTES):
                raise ValueError(f"cannot hold {samples} samples in {stated_size} bytes")
        except ValueError as problem:
            shard = len(self._bounds) - 1
            raise DatasetError(f"shard {shard} of the index, {name[:200]!r}, {problem}") from None
        stored_size = -1 if stored_size is None else stored_size
        self._numbers.extend((samples, raw_size, stated_size, stored_size, schema_number))
        self._forms += _encode_forms(forms)
        self._bounds.append(len(self._forms))
        # Loaders keep this hash in their states, so the same index must always give the same one.
        # It covers the name and the size because a selection with a seed depends on them.
        if hashes := forms[-1][2] or forms[0][2]:
            shard_facts = samples, stated_size, forms[-1][0], sorted(hashes.items())
            self._content.update(_encode_forms(shard_facts))
        else:
            self._all_have_hashes = False

    def finish(self, format: str, schemas: Sequence[Schema]) -> Index:
        blob, bounds = self._forms, self._bounds
        numbers = np.frombuffer(self._numbers, np.int64).reshape(-1, 5)
        samples, raw_sizes, stated_sizes, stored_sizes, schema_numbers = numbers.T.copy()
        if (total := samples.sum()) > MAX_SAMPLES:
            raise DatasetError(f"the index has {total:,} samples, and the limit is {MAX_SAMPLES:,}")

        def entry(shard: int) -> ShardEntry:
            forms = [StoredFile(*f) for f in _decode_forms(blob[bounds[shard] : bounds[shard + 1]])]
            raw_hashes = forms[-1].hashes if forms[-1].compression is None else {}
            schema = schemas[schema_numbers[shard]]
            return ShardEntry(int(samples[shard]), int(raw_sizes[shard]), raw_hashes, forms, schema)

        def names() -> list[str]:
            return [_decode_forms(blob[start:stop])[-1][0] for start, stop in pairwise(bounds)]

        tables = samples, raw_sizes, stored_sizes, schemas, schema_numbers
        content = self._content.hexdigest() if self._all_have_hashes else None
        index = Index(format, *tables, entry, names, stated_sizes, content_hash=content)
        hashes = np.sort(np.frombuffer(self._name_hashes, np.int64))
        if repeated_hashes := set(hashes[1:][hashes[1:] == hashes[:-1]].tolist()):
            _check_duplicate_names(index, repeated_hashes)
        return index


def _check_duplicate_names(index: Index, repeated_hashes: set[int]) -> None:
    seen: dict[str, int] = {}
    for shard in range(len(index.samples)):
        for name in (form.name for form in index.entry(shard).forms):
            if name in seen:
                raise DatasetError(
                    f"shards {seen[name]} and {shard} of the index both name the file {name!r}; "
                    "merge again from folders with distinct names, or give the folders as sources"
                )
            if hash(name) in repeated_hashes:
                seen[name] = shard


def _normalize(name: str) -> str:
    """Gives each file one name, so that a duplicate cannot hide behind `./` or `//`."""
    if len(name) > MAX_BASENAME_LENGTH:
        raise ValueError(f"has a name over the limit of {MAX_BASENAME_LENGTH} characters")
    if "\0" in name or not name:
        raise ValueError("does not name a file")
    if name[0] not in "./" and name[-1] != "/" and "/." not in name and "//" not in name:
        return name
    if name.startswith("/") or "://" in name or ".." in name.split("/"):
        raise ValueError("lies outside the source; names must be relative, with no '..'")
    if name.rpartition("/")[2] in ("", "."):
        raise ValueError("names a folder, not a file")
    return posixpath.normpath(name)


def _size_error(size: int) -> ValueError:
    if size < 0:
        return ValueError("has a negative size")
    return ValueError(
        f"has {size:,} bytes, and the limit is 4 GiB, past which its offsets overflow; "
        "write it again in smaller shards"
    )
