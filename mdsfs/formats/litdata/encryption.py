"""Decrypts what litdata's FernetEncryption wrote. No message holds a password, a salt or a key.

At the `sample` level, each sample of a chunk is one Fernet token. At the `chunk` level, the whole
chunk is. A token is the URL-safe base64 of:

    80 | u64 time | 16 bytes of IV | AES-128-CBC of the content | HMAC-SHA256 of all that
"""

import hashlib
import hmac
import json
import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

from mdsfs.errors import DamagedError, DatasetError, UsageError
from mdsfs.formats.conversion import build_shard, collect
from mdsfs.formats.framing import header_size
from mdsfs.formats.litdata.chunks import ByteStream, decompressed_stream, take_offsets
from mdsfs.formats.model import Unpacked
from mdsfs.formats.probes import OpenFile

Keys = Callable[[], Iterator[bytes]]

_TOKEN_START = b"gAAAA"
_ROUNDS = 480_000
_WRONG_PASSWORD = (
    "the password in MDSFS_DECRYPTION_PASSWORD is wrong for this dataset, or "
    "--decryption-key-file is not the file that was saved with it"
)


def level_of(encryption: Any) -> str:
    """Returns what the index says is encrypted, and refuses any algorithm but Fernet."""
    described = encryption if isinstance(encryption, dict) else {}
    algorithm, level = (str(described.get(key)).lower() for key in ("algorithm", "level"))
    if algorithm != "fernet":
        name = "RSA" if algorithm == "rsa" else f"{algorithm!r:.40}"
        raise DatasetError(f"this dataset is encrypted with {name}, and mdsfs decrypts only Fernet")
    if level not in ("sample", "chunk"):
        raise DatasetError(f"the level of encryption, {level!r:.40}, is not 'sample' or 'chunk'")
    return level


def candidate_keys(key_file: bytes, password: str) -> Keys:
    """Returns a generator of the keys to try. Each takes a good part of a second to derive."""
    if not key_file or not password:
        missing = "MDSFS_DECRYPTION_PASSWORD is not set" if key_file else "no key file was given"
        raise DatasetError(
            f"this dataset is encrypted, and {missing}. Give --decryption-key-file the file that "
            "FernetEncryption.save wrote, and put its password in MDSFS_DECRYPTION_PASSWORD"
        )
    _import_fernet()
    try:
        salt = urlsafe_b64decode(json.loads(key_file)["salt"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UsageError(
            "--decryption-key-file takes the JSON file that FernetEncryption.save wrote, "
            "with its 'salt'; this is another file"
        ) from None
    # A line ending from an environment file may have become part of the password.
    passwords = dict.fromkeys([password, password.strip()])
    return lambda: (_derive_key(candidate, salt) for candidate in passwords)


def probe_password(keys: Keys, level: str, name: str, samples: int, open_file: OpenFile) -> bytes:
    """Finds the key that decrypts the start of a chunk, and returns a digest that identifies it."""
    with open_file(name, None) as chunks:
        stream = decompressed_stream(chunks)
        if level == "chunk":
            token = stream.take(56)
        else:
            first, second = take_offsets(stream, samples)[:2].tolist()
            token = stream.take(second - first)
    if level == "sample" and not token:
        return b""  # A table, which litdata leaves unencrypted.
    if not token.startswith(_TOKEN_START):
        raise DamagedError("it is not encrypted as the index says")
    header = struct.pack("<II", samples, header_size(samples))
    for key in keys():
        if _first_block(key, token).startswith(header) if level == "chunk" else _opens(key, token):
            return _digest(key)
    raise DatasetError(_WRONG_PASSWORD)


class Decryptor:
    """`digest` is what `probe_password` returned, if there was anything to check."""

    def __init__(self, keys: Keys, level: str, digest: bytes | None) -> None:
        key = next((key for key in keys() if not digest or _digest(key) == digest), None)
        if key is None:
            raise DatasetError(_WRONG_PASSWORD)
        self.level = level
        self._key = key

    def decrypt(self, token: bytes) -> bytes:
        return _decrypt(self._key, token)

    def decrypt_samples(
        self, stream: ByteStream, samples: int, progress: Callable[[], None]
    ) -> Unpacked:
        offsets = take_offsets(stream, samples)
        bounds, body = (offsets - offsets[0]).tolist(), collect(stream.rest())
        if bounds[-1] != len(body):
            raise DamagedError(f"its samples take {len(body)} bytes, but its offsets {bounds[-1]}")

        def decrypted() -> Iterator[bytes]:
            return (self.decrypt(body[start:stop]) for start, stop in pairwise(bounds))

        return build_shard(samples, decrypted, progress)


def _import_fernet() -> Any:
    try:
        from cryptography import fernet
    except ImportError:
        raise DatasetError(
            "this dataset needs the extra mdsfs[encryption]: run `pip install cryptography`"
        ) from None
    return fernet


@lru_cache(maxsize=2)
def _derive_key(password: str, salt: bytes) -> bytes:
    """The cache spares a dataset of many folders from deriving the key for each."""
    return hashlib.pbkdf2_hmac("sha256", password.encode(errors="surrogateescape"), salt, _ROUNDS)


def _digest(key: bytes) -> bytes:
    return hmac.digest(key, b"mdsfs password check", "sha256")


def _decrypt(key: bytes, token: bytes) -> bytes:
    fernet = _import_fernet()
    try:
        return bytes(fernet.Fernet(urlsafe_b64encode(key)).decrypt(token))
    except fernet.InvalidToken:
        raise DamagedError("it cannot be decrypted: it is damaged, or has another key") from None


def _opens(key: bytes, token: bytes) -> bool:
    try:
        _decrypt(key, token)
    except DamagedError:
        return False
    return True


def _first_block(key: bytes, start_of_token: bytes) -> bytes:
    """Decrypts 16 bytes without checking the HMAC, which would need the whole chunk."""
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    try:
        _, iv, block = struct.unpack("9s16s16sx", urlsafe_b64decode(start_of_token))
    except (ValueError, struct.error):
        raise DamagedError("it is not encrypted as the index says") from None
    return Cipher(algorithms.AES(key[16:]), modes.CBC(iv)).decryptor().update(block)
