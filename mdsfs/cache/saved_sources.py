"""What the cache keeps of a SOURCE, so that --offline can mount its last version.

`sources/HASH.source` is a MessagePack map, as `SavedSource` declares it. HASH is of the SOURCE's
name and its endpoint.
"""

import hashlib
import json
import logging
import os
from contextlib import suppress
from pathlib import Path

import msgspec
import zstandard

from mdsfs.cache.files import open_private
from mdsfs.cache.folder import CacheFolder
from mdsfs.cache.space import on_disk
from mdsfs.errors import CacheError
from mdsfs.formats.index import MAX_INDEX_BYTES
from mdsfs.runtime.default_folders import FORMAT_FOLDER

log = logging.getLogger(__name__)


class SavedFolder(msgspec.Struct, frozen=True):
    url: str
    version: str
    modified: int
    shards: int
    index: bytes
    """One zstd frame, with its checksum."""

    def unpack_index(self) -> bytes:
        with zstandard.ZstdDecompressor().stream_reader(self.index) as stream:
            size = zstandard.frame_content_size(self.index)
            return stream.read(min(size + 1, MAX_INDEX_BYTES))


class SavedSource(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    endpoint: str
    folders: list[SavedFolder]
    earlier_names: dict[str, str] = {}
    """For shards that are not cached, the files of earlier versions that may hold their bytes."""


def pack_index(index: bytes) -> bytes:
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress(index)


def saved_source_path(root: Path, name: str, endpoint: str) -> Path:
    key = hashlib.sha256(json.dumps([name, endpoint]).encode()).hexdigest()[:32]
    return root / FORMAT_FOLDER / "sources" / f"{key}.source"


def read_saved_source(path: Path) -> SavedSource | None:
    """None if it is absent or damaged."""
    with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.msgpack.decode(path.read_bytes(), type=SavedSource)
    return None


def save_source(folder: CacheFolder, source: SavedSource) -> None:
    """Only --offline needs the file, so a failure is only a warning."""
    path = saved_source_path(folder.root, source.name, source.endpoint)
    # One name for all, under the ledger's lock: whatever a crash leaves, the next save replaces.
    temporary = path.with_name("new.part")

    def write() -> None:
        with open_private(temporary, os.O_RDWR | os.O_CREAT | os.O_TRUNC) as file:
            os.posix_fallocate(file.fileno(), 0, len(encoded))
            file.write(encoded)
            os.fsync(file.fileno())
        temporary.rename(path)

    try:
        encoded = msgspec.msgpack.encode(source)
        with folder.ledger() as ledger:
            temporary.unlink(missing_ok=True)
            if read_saved_source(path) != source:
                # Remove the outdated file first, in case writing the new one fails.
                path.unlink(missing_ok=True)
                if not folder.make_room(ledger, on_disk(len(encoded)), write, None):
                    raise CacheError("other downloads hold all its room")
    except (OSError, CacheError, UnicodeEncodeError) as error:
        log.warning(
            "--offline will not work for %r: cannot cache its index: %s", source.name, error
        )
