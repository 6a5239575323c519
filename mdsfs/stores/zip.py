"""A folder inside a ZIP file, which may lie in any other store."""

import io
import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import IO, cast

from mdsfs.errors import DeniedError, MissingError, TryAgainError
from mdsfs.options import Options
from mdsfs.stores.base import BaseStore, Listed
from mdsfs.stores.checksums import Checksum
from mdsfs.stores.chunks import CHUNK_BYTES, clamp, slice_chunks
from mdsfs.stores.model import Download, FileInfo, Precondition
from mdsfs.stores.sources import open_file
from mdsfs.stores.urls import Location

# A member's own header, which its bytes follow:
#   | "PK\3\4" | 22 bytes | name's length: u16 | extra's length: u16 | name | extra |
_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


class ZipStore(BaseStore):
    def __init__(self, location: Location, options: Options) -> None:
        assert location.archive
        super().__init__(location)
        self._archive = _Archive(location.archive, options)
        self.endpoint = self._archive.store.endpoint

    def stat(self, name: str, wanted: Precondition) -> FileInfo:
        file = self.location.below(name)
        return self._file_info(self._member(file), self._archive.stat(), wanted, file.url)

    @contextmanager
    def get(self, name: str, wanted: Precondition, span: range | None = None) -> Iterator[Download]:
        file = self.location.below(name)
        member = self._member(file)
        packed = self._archive.span_of(member)
        needed = clamp(span, member.file_size)
        # A span of a stored member is read directly. All else goes through zipfile's CRC check.
        stored = member.compress_type == zipfile.ZIP_STORED
        direct = stored and span is not None
        in_archive = packed[needed.start : needed.stop] if direct else packed
        with self._archive.get(in_archive) as download:
            info = self._file_info(member, download.info, wanted, file.url)
            chunks = download.chunks if direct else _unpacked(download.chunks, member, file.url)
            if span is not None and not direct:
                chunks = slice_chunks(needed, chunks)
            checksum = Checksum("crc32", member.CRC.to_bytes(4, "big")) if span is None else None
            yield Download(info, chunks, stored and download.ranged, checksum)

    def pinned(self) -> Mapping[str, str]:
        outer = {f"outer.{key}": value for key, value in self._archive.store.pinned().items()}
        return {**super().pinned(), **outer, "tag": self._archive.wanted.tag}

    def restore(self, pinned: Mapping[str, str]) -> None:
        outer = {key[len("outer.") :]: pinned[key] for key in pinned if key.startswith("outer.")}
        self._archive.store = self._archive.store.at(outer["path"])
        self._archive.store.restore(outer)
        self._archive.wanted = Precondition(tag=pinned["tag"])

    def _list(self, prefix: str) -> Iterator[Listed]:
        directory = self._archive.directory()
        for path in directory.children.get(prefix, ()):
            if member := directory.members.get(path):
                yield path, self._file_info(member, directory.info, Precondition(), path)
            else:
                yield path, None

    def _member(self, file: Location) -> zipfile.ZipInfo:
        member = self._archive.directory().members.get(file.path)
        if member is None:
            raise MissingError(f"{file.url!r} does not exist")
        if member.flag_bits & _ENCRYPTED:
            raise DeniedError(f"{file.url!r} is encrypted: pack it again without a password")
        # zipfile inflates the other methods without a bound on memory.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DeniedError(f"{file.url!r} is neither stored nor deflated: pack it with `zip -0`")
        return member

    def _file_info(
        self, member: zipfile.ZipInfo, outer: FileInfo, wanted: Precondition, url: str
    ) -> FileInfo:
        info = replace(outer, tag=f"{member.file_size}-{member.CRC:08x}", size=member.file_size)
        if (info.modified or 0) > info.now:
            # A time in the future proves nothing, and the archive is pinned to one version anyway.
            wanted = Precondition(tag=wanted.tag)
        return wanted.check(info, url)


class _Directory:
    """`info` describes the ZIP file."""

    def __init__(self, members: Iterable[zipfile.ZipInfo], info: FileInfo) -> None:
        self.members = {_path(member): member for member in members if not member.is_dir()}
        self.info = info

    @cached_property
    def children(self) -> dict[str, list[str]]:
        """The paths directly in each folder. A folder's path ends in a slash, or is empty."""
        found: dict[str, list[str]] = {"": []}
        for path in filter(None, self.members):
            while (folder := path[: path.rfind("/", 0, -1) + 1]) not in found:
                found[folder], path = [path], folder
            found[folder].append(path)
        return found


class _Archive:
    """Pinned to the version whose directory was read, since the offsets are wrong in any other."""

    def __init__(self, location: Location, options: Options) -> None:
        self.store, self._name = open_file(location, options)
        self._url = location.url
        self.wanted = Precondition()
        self._directory: _Directory | None = None
        self._starts: dict[int, int] = {}
        self._lock = threading.Lock()

    def stat(self) -> FileInfo:
        return self.store.stat(self._name, self.wanted)

    def get(self, span: range | None) -> AbstractContextManager[Download]:
        return self.store.get(self._name, self.wanted, span)

    def read(self, span: range) -> bytes:
        with self.get(span) as download:
            return b"".join(download.chunks)

    def directory(self) -> _Directory:
        with self._lock:
            if self._directory is None:
                self._directory = self._read_directory()
            return self._directory

    def span_of(self, member: zipfile.ZipInfo) -> range:
        offset = member.header_offset
        if offset not in self._starts:
            header = self.read(range(offset, offset + _HEADER.size)) if offset >= 0 else b""
            magic, name, extra = _HEADER.unpack(header.ljust(_HEADER.size))
            if magic != b"PK\3\4":
                raise DeniedError(f"{self._url!r} is damaged: its directory points at no file")
            self._starts[offset] = offset + _HEADER.size + name + extra
        return range(self._starts[offset], self._starts[offset] + member.compress_size)

    def _read_directory(self) -> _Directory:
        try:
            info = self.stat()
        except MissingError as error:
            # A MissingError would be taken to mean a file inside the archive.
            raise DeniedError(f"there is no ZIP file: {error}") from None
        self.wanted = Precondition(tag=info.tag)
        size = info.size
        if size is None:
            with self.get(None) as download:
                size = sum(map(len, download.chunks))
        try:
            with zipfile.ZipFile(_RemoteFile(self, size)) as archive:
                return _Directory(archive.infolist(), info)
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            raise DeniedError(f"{self._url!r} is not a ZIP file, or is cut short") from None


class _RemoteFile(io.RawIOBase):
    """Presents the archive to zipfile as a seekable file. Each read is one request."""

    def __init__(self, archive: _Archive, size: int) -> None:
        self._archive, self._size, self._position = archive, size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("before the file's start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        span = range(self._position, self._size)[: None if size is None or size < 0 else size]
        self._position += len(span)
        return self._archive.read(span)


class _ChunkFile:
    """Presents chunks to ZipExtFile as a file. It accepts reads that return less than asked."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, b""

    def read(self, size: int) -> bytes:
        chunk = self._rest or next(self._chunks, b"")
        self._rest = chunk[size:]
        return chunk[:size]

    def seekable(self) -> bool:
        return False


def _unpacked(chunks: Iterator[bytes], member: zipfile.ZipInfo, url: str) -> Iterator[bytes]:
    try:
        with zipfile.ZipExtFile(cast(IO[bytes], _ChunkFile(chunks)), "r", member) as file:
            while chunk := file.read1(CHUNK_BYTES):
                yield chunk
    except (zipfile.BadZipFile, zlib.error, EOFError):
        raise TryAgainError(f"{url!r} does not match its CRC in the ZIP file") from None


def _path(member: zipfile.ZipInfo) -> str:
    name = member.orig_filename
    if not member.flag_bits & _UTF8_NAME:
        # zipfile reads an unmarked name as code page 437; zip on Linux and macOS writes its bytes.
        name = os.fsdecode(name.encode("cp437"))
    return "/".join(part for part in name.split("/") if part not in ("", "."))
