"""Finds the checksum that a store states for a file, and checks a download against it."""

import hashlib
import re
from base64 import b64decode
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from mdsfs.errors import DamagedError

_DIGEST_BYTES = {"crc32": 4, "crc32c": 4, "crc64nvme": 8, "sha256": 32, "sha1": 20, "md5": 16}
"""The fastest come first."""
_USUAL_PART_MIB = (8, 16, 5, 50, 64, 100, 15, 10, 32, 128)
"""What boto3, the AWS CLI and other tools cut an upload into, the most common first."""
_WRONG_GUESSES = 3


@dataclass(slots=True)
class Guesses:
    """What has come of one server's values that only look like checksums, such as its ETags."""

    mismatches: set[tuple[bytes, bytes]] = field(default_factory=set)
    """Each stated digest that a download did not have, with the digest that it had."""
    wrong_in_a_row: Counter[tuple[str, int]] = field(default_factory=Counter)
    """By algorithm and part size. Each wrong guess costs a download, so we stop after a few."""


@dataclass(frozen=True, slots=True)
class Checksum:
    algorithm: str
    digest: bytes
    part_size: int = 0
    """If it is set, `digest` is that of the digests of the file's parts."""
    guesses: Guesses | None = None
    """Set if the value may be something else. Then two downloads that agree are believed."""


def stated_checksum(
    headers: Mapping[str, str], size: int | None, guesses: Guesses, *, over_tls: bool
) -> Checksum | None:
    """The cheapest checksum in the answer to a request for a whole file."""
    stored_as = headers.get("x-goog-stored-content-encoding", "identity")
    if stored_as not in ("identity", headers.get("content-encoding")):
        return None  # Google has unpacked the file, and describes the packed one.
    for algorithm, digest, parts, is_certain in _candidates(headers, over_tls):
        if len(digest) != _DIGEST_BYTES[algorithm]:
            continue
        if is_certain and not parts:
            return Checksum(algorithm, digest)
        # S3 tells into how many parts an upload was cut, but not how large they were.
        part_size = _likely_part_size(size or 0, parts) if parts else 0
        if part_size is not None and guesses.wrong_in_a_row[algorithm, part_size] < _WRONG_GUESSES:
            return Checksum(algorithm, digest, part_size, guesses)
    return None


def _candidates(
    headers: Mapping[str, str], over_tls: bool
) -> Iterator[tuple[str, bytes, int, bool]]:
    """Yields an algorithm, a digest, a number of parts or 0, and whether it is a checksum."""
    google = dict(re.findall(r"(\w+)=([^,\s]+)", headers.get("x-goog-hash", "")))
    for algorithm in _DIGEST_BYTES:
        text = headers.get(f"x-amz-checksum-{algorithm}") or google.get(algorithm, "")
        encoded, _, parts = text.partition("-")
        if parts or headers.get("x-amz-checksum-type") != "COMPOSITE":
            with suppress(ValueError):
                yield algorithm, b64decode(encoded), int(parts or 0), True
    with suppress(ValueError):
        yield "md5", b64decode(headers.get("content-md5", "")), 0, True
    # The Hub's tag for a large file is its SHA-256. For a small one it may be git's own hash.
    if found := re.fullmatch(r'"([0-9a-f]{64})"', headers.get("x-linked-etag", "")):
        yield "sha256", bytes.fromhex(found[1]), 0, False
    # MD5 is slow, and TLS already guards the bytes on their way. With a key from KMS or from the
    # customer, the ETag is never an MD5.
    has_own_key = "kms" in headers.get("x-amz-server-side-encryption", "") or (
        "x-amz-server-side-encryption-customer-algorithm" in headers
    )
    found = re.fullmatch(r'"?([0-9a-fA-F]{32})(?:-(\d{1,5}))?"?', headers.get("etag", ""))
    if found and not (over_tls or has_own_key):
        yield "md5", bytes.fromhex(found[1]), int(found[2] or 0), False


def _likely_part_size(size: int, parts: int) -> int | None:
    if parts == 1 and size:
        return 1 << 62
    fitting = (mib << 20 for mib in _USUAL_PART_MIB if -(-size // (mib << 20)) == parts)
    return next(fitting, None)


def checked(chunks: Iterator[bytes], checksum: Checksum | None) -> Iterator[bytes]:
    """Passes on a whole file's chunks. After the last, it raises if they have another checksum."""
    if checksum is None:
        yield from chunks
        return
    algorithm, part_size, guesses = checksum.algorithm, checksum.part_size, checksum.guesses
    running = _ByParts(algorithm, part_size) if part_size else _start(algorithm)
    for chunk in chunks:
        running.update(chunk)
        yield chunk
    found = running.digest()
    if guesses and (checksum.digest, found) in guesses.mismatches:
        guesses.wrong_in_a_row[algorithm, part_size] += 1
    elif found != checksum.digest:
        if guesses:
            guesses.mismatches.add((checksum.digest, found))
        raise DamagedError(
            f"its {algorithm} is {found.hex()}, but the store says {checksum.digest.hex()}"
        )
    elif guesses:
        guesses.wrong_in_a_row[algorithm, part_size] = 0


class _Running(Protocol):
    def update(self, data: bytes, /) -> None: ...

    def digest(self) -> bytes: ...


def _start(algorithm: str) -> _Running:
    if algorithm.startswith("crc"):
        return _Crc(algorithm)
    return hashlib.new(algorithm, usedforsecurity=False)


class _Crc:
    def __init__(self, algorithm: str) -> None:
        import anycrc  # type: ignore[import-untyped]
        from fastcrc import crc32

        # fastcrc is four times as fast and holds no GIL, but it has no CRC64-NVME.
        fast = {"crc32": crc32.iso_hdlc, "crc32c": crc32.iscsi}
        self._extend = fast.get(algorithm) or anycrc.Model("CRC64-NVME").calc
        self._size = _DIGEST_BYTES[algorithm]
        self._value = 0

    def update(self, data: bytes) -> None:
        self._value = self._extend(data, self._value)

    def digest(self) -> bytes:
        return self._value.to_bytes(self._size, "big")


class _ByParts:
    def __init__(self, algorithm: str, part_size: int) -> None:
        self._algorithm, self._part_size = algorithm, part_size
        self._whole, self._part = _start(algorithm), _start(algorithm)
        self._room = part_size

    def update(self, data: bytes) -> None:
        while len(data) > self._room:
            self._part.update(data[: self._room])
            self._whole.update(self._part.digest())
            data = data[self._room :]
            self._part, self._room = _start(self._algorithm), self._part_size
        self._part.update(data)
        self._room -= len(data)

    def digest(self) -> bytes:
        """Call it only once."""
        self._whole.update(self._part.digest())
        return self._whole.digest()
