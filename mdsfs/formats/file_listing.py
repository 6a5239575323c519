"""The index of a mount with --files. The cache keeps it, so it is a stored format.

It is the 8 bytes `MDSFLIST`, and then a MessagePack map, as `Listing` declares it. It describes
raw MDS shards that exist in no store. Each holds a run of files:

    u32 N | N+1 u32 offsets | for each file: u32 size of data | u32 size of path | data | path
"""

import os
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import msgspec
import numpy as np
import xxhash

from mdsfs.errors import DatasetError
from mdsfs.formats.framing import Framing, header_size
from mdsfs.formats.index_builder import IndexBuilder, check_shard_count
from mdsfs.formats.mds.encodings import mds_encoding
from mdsfs.formats.model import Index, Ints, bounds_of

MAGIC = b"MDSFLIST"
MAX_FILE_BYTES = 1 << 30

# Plans depend on where shards end, so these two may never change. The shards are small because a
# reader waits for every file of one, and each file is a request.
SHARD_BYTES = 16 << 20
SHARD_FILES = 512

_SIZES = struct.Struct("<II")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Files(msgspec.Struct, array_like=True, gc=False):
    """The files of one shard, in the order of its samples."""

    roots: list[int]
    """For each file, the number of the SOURCE that it lies in."""
    joined_paths: bytes
    """Separated by NUL. A name on a disk need not be valid UTF-8."""
    sizes: list[int]
    tags: list[str]

    def paths(self) -> list[str]:
        return os.fsdecode(self.joined_paths).split("\0")

    def path_values(self) -> list[bytes]:
        """Returns the stored values of the column `path`."""
        return _SURROGATE.sub("\ufffd", os.fsdecode(self.joined_paths)).encode().split(b"\0")

    def offsets(self) -> Ints:
        path_sizes = np.fromiter(map(len, self.path_values()), np.int64)
        return header_size(len(self.sizes)) + bounds_of(path_sizes + self.sizes + _SIZES.size)

    def pieces(self) -> Iterator[bytes | int]:
        """Yields the shard in order: literal bytes, and the number of each file in its place."""
        yield struct.pack("<I", len(self.sizes)) + self.offsets().astype("<u4").tobytes()
        for number, path in enumerate(self.path_values()):
            yield from (_SIZES.pack(self.sizes[number], len(path)), number, path)


class ListedShard(msgspec.Struct, array_like=True, gc=False):
    samples: int
    size: int
    tag: str
    """A hash of its files' paths and versions."""
    encoded: msgspec.Raw
    """Its `Files`. A mount would need a gigabyte to hold millions of them decoded."""

    def files(self) -> Files:
        return msgspec.msgpack.decode(self.encoded, type=Files)


class Listing(msgspec.Struct):
    version: Literal[1]
    shards: list[ListedShard]
    changed: int = 0
    """The latest ctime of a local file. One can be replaced by another of its size and mtime."""


def shard_spans(sizes: Ints) -> Iterator[slice]:
    """Cuts files of these sizes into shards. A file that is larger than a shard gets its own."""
    bounds, start = bounds_of(sizes), 0
    while start < len(sizes):
        fitting = int(bounds.searchsorted(bounds[start] + SHARD_BYTES, "right")) - 1
        stop = max(start + 1, min(fitting, start + SHARD_FILES))
        yield slice(start, stop)
        start = stop


def listed_shard(files: Files, versions: Sequence[str | int]) -> ListedShard:
    described = msgspec.msgpack.encode([files.roots, files.joined_paths, files.sizes, versions])
    tag, encoded = xxhash.xxh3_128_hexdigest(described), msgspec.msgpack.encode(files)
    return ListedShard(len(files.sizes), int(files.offsets()[-1]), tag, msgspec.Raw(encoded))


def write_listing(shards: list[ListedShard], changed: int = 0) -> bytes:
    return MAGIC + msgspec.msgpack.encode(Listing(1, shards, changed))


def read_listing(data: bytes) -> Listing:
    try:
        return msgspec.msgpack.decode(memoryview(data)[len(MAGIC) :], type=Listing)
    except msgspec.DecodeError as error:
        raise DatasetError(
            f"the list of files is damaged, or of a later release: {error}"
        ) from None


def shard_file(number: int) -> str:
    return f"files.{number:06d}.mds"


def shard_number(name: str) -> int:
    return int(name.split(".")[1])


def parse_listing(data: bytes) -> Index:
    listing, builder = read_listing(data), IndexBuilder()
    check_shard_count(len(shards := listing.shards))
    for number, shard in enumerate(shards):
        builder.add(shard.samples, shard.size, 0, [(shard_file(number), shard.size, {}, None)])
    encodings = [mds_encoding("bytes", None), mds_encoding("str", None)]
    index = builder.finish("mds", [Framing(["data", "path"], encodings, [None, None])])
    # Copies on several nodes differ in their ctimes, so it names cached shards, not the dataset.
    return replace(
        index,
        conversions={"data": str(listing.changed)} if listing.changed else {},
        paths=lambda: (path.decode() for shard in shards for path in shard.files().path_values()),
    )
