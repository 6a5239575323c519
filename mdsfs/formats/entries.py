"""Checks what an index says of each shard, and packs it into a few flat tables."""

import posixpath
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import msgspec
import numpy as np

from mdsfs.errors import DatasetError
from mdsfs.formats.compression import CODECS
from mdsfs.formats.hashes import ALGORITHMS
from mdsfs.formats.limits import MAX_BASENAME_LENGTH, MAX_SAMPLES, MAX_SHARD_BYTES, MAX_SHARDS
from mdsfs.formats.model import Index, Schema, ShardEntry, StoredFile

Form = tuple[str, int | None, dict[str, str], str | None]
"""The fields of a `StoredFile`. A tuple is several times quicker to make and to pack."""

_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(list[Form]).decode


def check_shard_count(count: int) -> None:
    if count > MAX_SHARDS:
        raise DatasetError(f"the index has {count:,} shards, and the limit is {MAX_SHARDS:,}")


class Entries:
    """Keeps no Python object for a shard, since a mount holds these tables for weeks."""

    def __init__(self) -> None:
        self._numbers = array("q")
        self._name_hashes = array("q")
        self._packed = bytearray()
        self._bounds = array("q", [0])

    def add(self, samples: int, raw_size: int, schema_number: int, forms: list[Form]) -> None:
        """The next shard. Its forms come in the order in which to try them."""
        shard = len(self._bounds) - 1
        for number, (name, size, hashes, compression) in enumerate(forms):
            if not _is_tidy(name):
                name = _tidy(name, shard)
                forms[number] = (name, size, hashes, compression)
            self._name_hashes.append(hash(name))
            if compression is not None and compression.partition(":")[0] not in CODECS:
                raise _refusal(shard, name, f"has an unknown compression, {compression!r:.40}")
            if hashes and (unknown := hashes.keys() - ALGORITHMS.keys()):
                raise _refusal(shard, name, f"has an unknown kind of hash, {min(unknown)!r:.40}")
            if size is not None and not 0 <= size <= 2 * MAX_SHARD_BYTES:
                raise _oversize(shard, name, size)
        name, stored_size, _, _ = forms[0]
        if not 0 <= raw_size <= MAX_SHARD_BYTES:
            raise _oversize(shard, name, raw_size)
        if samples < 0 or (samples and 4 * (samples + 2) > raw_size):
            raise _refusal(shard, name, f"cannot hold {samples} samples in {raw_size} bytes")
        stored_size = -1 if stored_size is None else stored_size
        self._numbers.extend((samples, raw_size, stored_size, schema_number))
        self._packed += _pack(forms)
        self._bounds.append(len(self._packed))

    def finish(
        self,
        format: str,
        schemas: Sequence[Schema],
        unpack: Callable[[int, Iterator[bytes]], tuple[int, Iterator[bytes]]] | None = None,
    ) -> Index:
        """`unpack` is an `Unpack` that first takes the shard's count of samples."""
        packed, bounds = self._packed, self._bounds
        numbers = np.frombuffer(self._numbers, np.int64).reshape(-1, 4)
        samples, raw_sizes, stored_sizes, schema_numbers = numbers.T.copy()
        if (total := samples.sum()) > MAX_SAMPLES:
            raise DatasetError(f"the index has {total:,} samples, and the limit is {MAX_SAMPLES:,}")

        def entry(shard: int) -> ShardEntry:
            forms = [StoredFile(*f) for f in _unpack(packed[bounds[shard] : bounds[shard + 1]])]
            raw_hashes = forms[-1].hashes if forms[-1].compression is None else {}
            schema = schemas[schema_numbers[shard]]
            count, raw_size = int(samples[shard]), int(raw_sizes[shard])
            unpacker = partial(unpack, count) if unpack else None
            return ShardEntry(count, raw_size, raw_hashes, forms, schema, unpacker)

        index = Index(
            format,
            samples,
            raw_sizes,
            stored_sizes,
            schemas,
            schema_numbers,
            entry,
            exact_raw_sizes=not unpack,
        )
        hashes = np.sort(np.frombuffer(self._name_hashes, np.int64))
        if suspects := set(hashes[1:][hashes[1:] == hashes[:-1]].tolist()):
            _refuse_repeats(index, suspects)
        return index


def _refuse_repeats(index: Index, suspects: set[int]) -> None:
    seen: dict[str, int] = {}
    for shard in range(len(index.samples)):
        for name in (form.name for form in index.entry(shard).forms):
            if name in seen:
                raise DatasetError(
                    f"shards {seen[name]} and {shard} of the index both name the file {name!r}; "
                    "merge again from folders with distinct names, or give the folders as sources"
                )
            if hash(name) in suspects:
                seen[name] = shard


def _is_tidy(name: str) -> bool:
    return (
        0 < len(name) <= MAX_BASENAME_LENGTH
        and name[0] not in "./"
        and name[-1] != "/"
        and "/." not in name
        and "//" not in name
        and "\0" not in name
    )


def _tidy(name: str, shard: int) -> str:
    """One spelling for each file, or a repeat could hide behind `./`."""
    if name.startswith("/") or "://" in name or ".." in name.split("/"):
        raise _refusal(shard, name, "lies outside the source; names must be relative, with no '..'")
    if len(name) > MAX_BASENAME_LENGTH:
        raise _refusal(
            shard, name, f"has a name over the limit of {MAX_BASENAME_LENGTH} characters"
        )
    if "\0" in name or name.rpartition("/")[2] in ("", "."):
        raise _refusal(shard, name, "does not name a file")
    return posixpath.normpath(name)


def _oversize(shard: int, name: str, size: int) -> DatasetError:
    if size < 0:
        return _refusal(shard, name, "has a negative size")
    return _refusal(
        shard,
        name,
        f"has {size:,} bytes, and the limit is 4 GiB, past which its offsets wrap round; "
        "write it again in smaller shards",
    )


def _refusal(shard: int, name: str, fault: str) -> DatasetError:
    return DatasetError(f"shard {shard} of the index, {name[:200]!r}, {fault}")
