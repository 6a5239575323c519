"""The end of a cached shard's file, which says what the file holds.

    the raw shard | a JSON object, padded with spaces to 1,023 bytes | the mark, for --offline

They share a file, so that one rename publishes both. During the download, the first eight bytes
of the trailer count the bytes received, for the processes that wait for it.
"""

import os

import msgspec

from mdsfs.errors import CacheError

TRAILER_SIZE = 1024
# Both marks are white space to JSON. The files of release 0.1.0 end in a space.
CONFIRMED = b"\n"
UNCONFIRMED = b"\t"


class Trailer(msgspec.Struct, frozen=True):
    name: str
    """The file's own name, so that a file that was renamed is not mistaken for another shard."""
    form: int
    """Which of the shard's forms was fetched."""
    tag: str
    xxh3: str


def write_trailer(fd: int, raw_size: int, trailer: Trailer) -> None:
    encoded = msgspec.json.encode(trailer)
    if len(encoded) >= TRAILER_SIZE:
        raise CacheError(f"the store's ETag of {len(trailer.tag)} characters is too long to keep")
    os.pwrite(fd, encoded.ljust(TRAILER_SIZE - 1) + CONFIRMED, raw_size)


def read_trailer(fd: int, raw_size: int) -> Trailer | None:
    """None if it is damaged or unreadable, or does not end the file."""
    try:
        encoded = os.pread(fd, TRAILER_SIZE + 1, raw_size)
        return msgspec.json.decode(encoded, type=Trailer) if len(encoded) == TRAILER_SIZE else None
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def write_progress(fd: int, raw_size: int, received: int) -> None:
    os.pwrite(fd, received.to_bytes(8, "little"), raw_size)


def read_progress(fd: int) -> int:
    place = os.fstat(fd).st_size - TRAILER_SIZE
    count = int.from_bytes(os.pread(fd, 8, place), "little") if place >= 0 else 0
    return count if count < 1 << 40 else 0  # Anything larger is the finished trailer's text.
