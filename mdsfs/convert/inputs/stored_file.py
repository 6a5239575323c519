"""One version of an input file, in any store."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import xxhash

from mdsfs.convert.inputs.model import Advance, Member
from mdsfs.convert.inputs.streams import as_file
from mdsfs.errors import ChangedError, DamagedError, DatasetError, TryAgainError
from mdsfs.options import Options
from mdsfs.shards.blocking import Retries
from mdsfs.stores.base import BaseStore
from mdsfs.stores.checksums import Checksum, checked
from mdsfs.stores.model import FileInfo, Precondition
from mdsfs.stores.sources import open_folder
from mdsfs.stores.urls import Location


class DamagedDownload(DatasetError):
    """The bytes that were given are not those that the store has."""


class Access:
    """What the files of one INPUT share, and what a worker needs to open their store again."""

    def __init__(self, location: Location, options: Options, retries: Retries) -> None:
        self.retries, self.at_once = retries, options.max_downloads
        self.pickled = pickle.dumps((location, options))
        self.unchecked: dict[str, tuple[int, str]] = {}
        """By URL, the size and hash of what has come of a download whose checksum is to come."""


@dataclass(frozen=True, slots=True)
class InputFile:
    """It can be sent to a worker, which then reads it over connections of its own."""

    store: BaseStore
    name: str
    path: str
    """Relative to the folder that INPUT names."""
    info: FileInfo
    access: Access
    identity: str
    """See `Member`."""

    def __reduce__(self) -> tuple[Callable[..., "InputFile"], tuple[Any, ...]]:
        folder = self.access.pickled, self.store.location.parts
        return _reopened, (*folder, self.name, self.path, self.info.tag, self.info.size)

    @property
    def url(self) -> str:
        return self.store.location.below(self.name).url

    @property
    def is_local(self) -> bool:
        return self.store.location.scheme == "file"

    @property
    def size(self) -> int:
        """It is 0 if the store does not tell."""
        return self.info.size or 0

    @property
    def version(self) -> str:
        """A local file's tag has its inode number, on which the nodes of a cluster can differ."""
        return f"{self.size}-{self.info.modified if self.is_local else self.info.tag}"

    def read(self, span: range | None = None) -> bytes:
        with suppress(DamagedDownload):
            return b"".join(self.chunks(span, is_held=True))
        return b"".join(self.chunks(span, is_held=True))

    def chunks(
        self, span: range | None = None, advance: Advance | None = None, *, is_held: bool = False
    ) -> Iterator[bytes]:
        """Yields a span, or the whole file, which may raise `DamagedDownload` at its end.

        `is_held` promises that no chunk is used before that end.
        """
        if span == range(self.size):
            span = None
        checksum, chunks = self._download(span)
        if self._lacks_tls and not (checksum and is_held):
            chunks = self._confirmed(chunks, span)
        if checksum:
            chunks = self._checked(chunks, checksum)
            chunks = chunks if is_held else self._noted(chunks)
        for chunk in chunks:
            if advance:
                advance(len(chunk))
            yield chunk

    def begins_with(self, size: int, hashed: str) -> bool:
        """Compares an entry of `Access.unchecked` with a whole download, which is checked."""
        found = xxhash.xxh3_64()
        for chunk in self.chunks(is_held=True):
            found.update(chunk[:size])
            size = max(size - len(chunk), 0)
        return found.hexdigest() == hashed

    def _noted(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        url, size, hashed = self.url, 0, xxhash.xxh3_64()
        for chunk in chunks:
            hashed.update(chunk)
            self.access.unchecked[url] = (size := size + len(chunk)), hashed.hexdigest()
            yield chunk
        self.access.unchecked.pop(url, None)

    @property
    def _lacks_tls(self) -> bool:
        location = self.store.location.archive or self.store.location
        return location.scheme == "http" or self.store.endpoint.lower().startswith("http:")

    def _confirmed(self, chunks: Iterator[bytes], span: range | None) -> Iterator[bytes]:
        """Yields only bytes on which two downloads agree.

        A store has no checksum for a span. That of a whole file comes only at its end, when damage
        costs all the shards that were made of it.
        """
        second, start = as_file(self._download(span)[1]), span.start if span else 0
        for chunk in chunks:
            part = range(start, start := start + len(chunk))
            if (other := second.read(len(chunk))) != chunk:
                third = b"".join(self._download(part)[1])
                if third not in (chunk, other) or len(third) != len(chunk):
                    raise self._damaged(f"three downloads differ from byte {part.start:,} on")
                chunk = third
            yield chunk
        if second.read(1):
            raise self._damaged("two downloads have different lengths")

    def _damaged(self, cause: object) -> DamagedDownload:
        return DamagedDownload(
            f"{self.url!r} arrived damaged: {cause}. Run the command again, and if this recurs, "
            "upload the file again"
        )

    def _checked(self, chunks: Iterator[bytes], checksum: Checksum) -> Iterator[bytes]:
        first, second = xxhash.xxh3_64(), xxhash.xxh3_64()
        try:
            for chunk in checked(chunks, checksum):
                first.update(chunk)
                yield chunk
        except DamagedError as error:
            # An ETag may only look like a checksum, so two downloads that agree are believed.
            if checksum.guesses:
                with suppress(DamagedError):
                    for chunk in checked(self._download(None)[1], checksum):
                        second.update(chunk)
                if first.digest() == second.digest():
                    return
            raise self._damaged(error) from None

    def _download(self, span: range | None) -> tuple[Checksum | None, Iterator[bytes]]:
        """A download that breaks goes on where it stopped."""
        done, wanted, checksum = 0, Precondition(tag=self.info.tag), None
        download = ExitStack()
        body: Iterator[bytes] | None = None

        def next_chunk() -> bytes | None:
            nonlocal body, checksum
            try:
                if body is None:
                    rest = span
                    if done:
                        rest = (span or range(self.size or 1 << 62))[done:]
                    found = download.enter_context(self.store.get(self.name, wanted, rest))
                    body, checksum = found.chunks, found.checksum
                return next(body, None)
            except TryAgainError as error:
                body = None
                download.close()
                # A member of a ZIP file is checked only if it is read in one go.
                if done and self.store.location.archive:
                    raise DatasetError(str(error)) from None
                raise
            except ChangedError:
                raise ChangedError(
                    f"{self.url!r} changed during the conversion: run the command again"
                ) from None

        def chunks(chunk: bytes | None) -> Iterator[bytes]:
            nonlocal done
            with download:
                while chunk is not None:
                    done += len(chunk)
                    yield chunk
                    chunk = self.access.retries(next_chunk)

        first = self.access.retries(next_chunk)
        return checksum, chunks(first)


class OneFile:
    """The part of an `Input` that is the same for every kind of file."""

    typed_by = 1000

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self.members: Sequence[Member] = [file]
        self.name, self.version, self.size = file.url, file.version, file.size


@cache
def _open_store(pickled: bytes) -> tuple[BaseStore, Access]:
    location, options = pickle.loads(pickled)
    retries = Retries(options.fetch_timeout, has_succeeded=True)
    return open_folder(location, options), Access(location, options, retries)


@lru_cache(1 << 14)
def _open_folder(pickled: bytes, parts: tuple[str, ...]) -> tuple[BaseStore, Access]:
    store, access = _open_store(pickled)
    return store.at("/".join(parts)), access


def _reopened(
    pickled: bytes, parts: tuple[str, ...], name: str, path: str, tag: str, size: int | None
) -> InputFile:
    store, access = _open_folder(pickled, parts)
    return InputFile(store, name, path, FileInfo(tag, size, None, 0, 0), access, "")
