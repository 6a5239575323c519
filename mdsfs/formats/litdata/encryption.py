"""Decrypts what litdata's FernetEncryption and RSAEncryption wrote. No message holds a secret.

At the `sample` level, each sample of a chunk is one token. At the `chunk` level, the whole chunk
is. With RSA, a token is one block of OAEP with SHA-256. With Fernet, it is the URL-safe base64 of:

    80 | u64 time | 16 bytes of IV | AES-128-CBC of the content | HMAC-SHA256 of all that
"""

import hashlib
import hmac
import json
import re
import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any, Protocol

from mdsfs.errors import DamagedError, DatasetError, UsageError
from mdsfs.formats.byte_stream import ByteStream
from mdsfs.formats.conversion import build_shard, collect
from mdsfs.formats.framing import header_size
from mdsfs.formats.litdata.chunks import decompressed_stream, take_offsets
from mdsfs.formats.model import Unpacked
from mdsfs.formats.probes import OpenFile

_TOKEN_START = b"gAAAA"
_ROUNDS = 480_000
_WRONG_PASSWORD = (
    "the password in MDSFS_DECRYPTION_PASSWORD is wrong for this dataset, or "
    "--decryption-key-file is not the file that was saved with it"
)
_NOT_ENCRYPTED = "it is not encrypted as the index says"
_UNREADABLE = "it cannot be decrypted: it is damaged, or has another key"


class Key(Protocol):
    """Its methods raise `DamagedError`."""

    digest: bytes
    """Tells this key from others. The cache keeps it, so it gives nothing away."""
    start_size: int
    """How much of a token `decrypt_start` needs."""

    def decrypt(self, token: bytes) -> bytes: ...

    def decrypt_start(self, start: bytes) -> bytes:
        """Returns the content's first bytes. With another key, they are wrong or there are none."""


Keys = Callable[[], Iterator[Key]]


def level_of(encryption: Any) -> str:
    """Returns what the index says is encrypted."""
    if (level := _stated(encryption, "level")) not in ("sample", "chunk"):
        raise DatasetError(f"the level of encryption, {level!r:.40}, is not 'sample' or 'chunk'")
    return level


def candidate_keys(encryption: Any, secrets: Callable[[], tuple[bytes, str]]) -> Keys:
    """Returns a generator of the keys to try. Each takes a good part of a second to derive."""
    algorithm = _stated(encryption, "algorithm")
    if algorithm not in ("fernet", "rsa"):
        raise DatasetError(
            f"this dataset is encrypted with {algorithm!r:.40}, and mdsfs decrypts Fernet and RSA"
        )
    writer = "RSAEncryption" if algorithm == "rsa" else "FernetEncryption"
    key_file, password = secrets()
    if not key_file or not (password or algorithm == "rsa"):
        missing = "MDSFS_DECRYPTION_PASSWORD is not set" if key_file else "no key file was given"
        raise DatasetError(
            f"this dataset is encrypted, and {missing}. Give --decryption-key-file the file that "
            f"{writer}.save wrote, and put its password in MDSFS_DECRYPTION_PASSWORD"
        )
    try:
        import cryptography.fernet  # noqa: F401
    except ImportError:
        raise DatasetError(
            "this dataset needs the extra mdsfs[encryption]: run `pip install cryptography`"
        ) from None
    # A line ending from an environment file may have become part of the password.
    passwords = list(dict.fromkeys([password, password.strip()]))
    try:
        return (_rsa_keys if algorithm == "rsa" else _fernet_keys)(key_file, passwords)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise UsageError(
            f"--decryption-key-file takes the JSON file that {writer}.save wrote; "
            "this is another file"
        ) from None


def probe_password(keys: Keys, level: str, name: str, samples: int, open_file: OpenFile) -> bytes:
    """Finds the key that decrypts the start of a chunk, and returns a digest that identifies it."""
    expected = struct.pack("<II", samples, header_size(samples)) if level == "chunk" else b""
    for key in keys():
        with open_file(name, None) as chunks:
            stream = decompressed_stream(chunks)
            if level == "chunk":
                token = stream.take(key.start_size)
            else:
                first, second = take_offsets(stream, samples)[:2].tolist()
                token = stream.take(second - first)
        if level == "sample" and not token:
            return b""  # A table, which litdata leaves unencrypted.
        start = key.decrypt_start(token[: key.start_size])
        if start.startswith(expected) if expected else _opens(key, token):
            return key.digest
    raise DatasetError(_WRONG_PASSWORD)


class Decryptor:
    """`digest` is what `probe_password` returned, if there was anything to check."""

    def __init__(self, keys: Keys, level: str, digest: bytes | None) -> None:
        key = next((key for key in keys() if not digest or key.digest == digest), None)
        if key is None:
            raise DatasetError(_WRONG_PASSWORD)
        self.level = level
        self.decrypt = key.decrypt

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


def _stated(encryption: Any, name: str) -> str:
    return str(encryption.get(name) if isinstance(encryption, dict) else None).lower()


def _opens(key: Key, token: bytes) -> bool:
    try:
        key.decrypt(token)
    except DamagedError:
        return False
    return True


def _fernet_keys(key_file: bytes, passwords: list[str]) -> Keys:
    salt = urlsafe_b64decode(json.loads(key_file)["salt"])
    return lambda: (_FernetKey(_derive_key(password, salt)) for password in passwords)


@lru_cache(maxsize=2)
def _derive_key(password: str, salt: bytes) -> bytes:
    """The cache spares a dataset of many folders from deriving the key for each."""
    return hashlib.pbkdf2_hmac("sha256", password.encode(errors="surrogateescape"), salt, _ROUNDS)


class _FernetKey:
    start_size = 56

    def __init__(self, key: bytes) -> None:
        self._key = key
        self.digest = hmac.digest(key, b"mdsfs password check", "sha256")

    def decrypt(self, token: bytes) -> bytes:
        from cryptography.fernet import Fernet, InvalidToken

        try:
            return Fernet(urlsafe_b64encode(self._key)).decrypt(token)
        except InvalidToken:
            raise DamagedError(_UNREADABLE) from None

    def decrypt_start(self, start: bytes) -> bytes:
        """Decrypts 16 bytes without checking the HMAC, which would need the whole chunk."""
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        with suppress(ValueError, struct.error):
            _, iv, block = struct.unpack("9s16s16sx", urlsafe_b64decode(start))
            if start.startswith(_TOKEN_START):
                cipher = Cipher(algorithms.AES(self._key[16:]), modes.CBC(iv))
                return cipher.decryptor().update(block)
        raise DamagedError(_NOT_ENCRYPTED)


def _rsa_keys(key_file: bytes, passwords: list[str]) -> Keys:
    """Takes the JSON of `save`, which has the password too, or the private PEM of `save_keys`."""
    if not re.search(rb"\A\W*BEGIN [A-Z ]*PRIVATE KEY", key_file):
        saved = json.loads(key_file)
        key_file = saved["private_key"].encode()
        passwords = [*passwords, saved.get("password") or ""]
    return lambda: filter(None, (_load_rsa_key(key_file, text) for text in [*passwords, ""]))


@lru_cache(maxsize=4)
def _load_rsa_key(pem: bytes, password: str) -> Key | None:
    from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    with suppress(ValueError, TypeError):
        key = load_pem_private_key(pem, password.encode(errors="surrogateescape") or None)
        return _RsaKey(key) if isinstance(key, RSAPrivateKey) else None
    return None


class _RsaKey:
    def __init__(self, key: Any) -> None:
        from cryptography.hazmat.primitives.asymmetric.padding import MGF1, OAEP
        from cryptography.hazmat.primitives.hashes import SHA256

        self._key, self._padding = key, OAEP(MGF1(SHA256()), SHA256(), label=None)
        self.start_size = (key.key_size + 7) // 8
        self.digest = hashlib.sha256(hex(key.public_key().public_numbers().n).encode()).digest()

    def decrypt(self, token: bytes) -> bytes:
        try:
            return bytes(self._key.decrypt(token, self._padding))
        except ValueError:
            raise DamagedError(_UNREADABLE) from None

    def decrypt_start(self, start: bytes) -> bytes:
        with suppress(DamagedError):
            return self.decrypt(start)
        return b""
