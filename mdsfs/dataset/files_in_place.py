"""Shows plain files as a store of MDS shards, for --files."""

import gc
import json
import os
import random
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from operator import attrgetter

import numpy as np

from mdsfs.dataset.finding import Finder, Found, Retry, identities
from mdsfs.dataset.source import version_of
from mdsfs.errors import ChangedError, DamagedError, DatasetError, MissingError, TryAgainError
from mdsfs.formats import file_listing
from mdsfs.formats.file_listing import MAX_FILE_BYTES, SHARD_BYTES, Files, ListedShard
from mdsfs.formats.limits import MAX_INDEX_BYTES
from mdsfs.formats.model import Ints
from mdsfs.options import FILES_PER_DOWNLOAD, Options
from mdsfs.plans.hashing import order_of_files
from mdsfs.stores.checksums import checked
from mdsfs.stores.chunks import clamp
from mdsfs.stores.file_names import refuse_same_paths
from mdsfs.stores.model import Download, FileInfo, Precondition, Store
from mdsfs.stores.sources import reopen_source
from mdsfs.stores.urls import locate

_TRIES = 3
_PAUSE_SECONDS = 0.05

_Piece = bytes | tuple[int, range]
"""Literal bytes, or the number of a file in its shard and a span of that file."""


class FilesStore:
    """`roots` has the folder that each SOURCE's paths begin in."""

    def __init__(self, roots: Sequence[Store], listing: bytes) -> None:
        self._roots = roots
        self._shards = file_listing.read_listing(listing).shards
        self.url = " ".join(dict.fromkeys(root.url for root in roots))
        self.endpoint = max(root.endpoint for root in roots)

    def local_path(self, name: str) -> None:
        return None

    def stat(self, name: str, wanted: Precondition) -> FileInfo:
        """It makes no request. The listing has named each file's version, and `get` insists."""
        shard = self._shards[file_listing.shard_number(name)]
        info = FileInfo(shard.tag, shard.size, None, time.time_ns(), 0)
        return wanted.check(info, f"{self.url}/{name}")

    @contextmanager
    def get(self, name: str, wanted: Precondition, span: range | None = None) -> Iterator[Download]:
        info, shard = self.stat(name, wanted), self._shards[file_listing.shard_number(name)]
        files = _ShardFiles(self._roots, shard.files(), wanted.not_after)
        with closing(files.chunks(clamp(span, shard.size))) as chunks:
            # A large file must not be split into ranges, which would bypass its checksum.
            yield Download(info, chunks, ranged=sum(files.sizes) <= SHARD_BYTES)

    def folders(self) -> list[str]:
        return []

    def below(self, folder: str) -> Store:
        raise MissingError(f"{self.url!r} is read with --files, so it has no folders")

    def pinned(self) -> Mapping[str, str]:
        return {"roots": json.dumps([dict(root.pinned()) for root in self._roots])}

    def any_has_changed(self, requests: int) -> bool:
        """Asks about a few files at random. Listing them all again would cost too much."""
        for shard in random.sample(self._shards, min(requests, len(self._shards))):
            files, number = shard.files(), random.randrange(shard.samples)
            root, wanted = self._roots[files.roots[number]], Precondition(tag=files.tags[number])
            try:
                root.stat(files.paths()[number], wanted)
            except (ChangedError, MissingError):
                return True
        return False


class _ShardFiles:
    """Fetches the files of one shard."""

    def __init__(self, roots: Sequence[Store], files: Files, not_after: int | None) -> None:
        self._files, self._paths, self.sizes = files, files.paths(), files.sizes
        self._stores = [roots[number] for number in files.roots]
        self._not_after = not_after

    def chunks(self, span: range) -> Generator[bytes, None, None]:
        pieces = list(self._pieces(span))
        needed = [piece for piece in pieces if isinstance(piece, tuple)]
        if sum(self.sizes) > SHARD_BYTES:
            for piece in pieces:
                yield from [piece] if isinstance(piece, bytes) else self._stream(*piece)
            return
        # Each shard has threads of its own, so that a stalled one holds up no other.
        requests = ThreadPoolExecutor(FILES_PER_DOWNLOAD)
        try:
            contents, chunk = requests.map(self._read, needed), []
            for piece in pieces:
                chunk.append(piece if isinstance(piece, bytes) else next(contents))
                if isinstance(piece, tuple):
                    yield b"".join(chunk)
                    chunk.clear()
            yield b"".join(chunk)
        finally:
            requests.shutdown(wait=False, cancel_futures=True)

    def _pieces(self, span: range) -> Iterator[_Piece]:
        start = 0
        for piece in self._files.pieces():
            size = len(piece) if isinstance(piece, bytes) else self.sizes[piece]
            if part := range(max(span.start - start, 0), min(span.stop - start, size)):
                yield piece[part.start : part.stop] if isinstance(piece, bytes) else (piece, part)
            start += size

    def _read(self, piece: tuple[int, range]) -> bytes:
        """Tries a few times, since among hundreds of requests some will always fail."""
        for _ in range(_TRIES - 1):
            try:
                return b"".join(self._stream(*piece))
            except (DamagedError, TryAgainError) as error:
                if isinstance(error, TryAgainError) and error.retry_after:
                    raise
                time.sleep(random.uniform(_PAUSE_SECONDS, 2 * _PAUSE_SECONDS))
        return b"".join(self._stream(*piece))

    def _stream(self, number: int, span: range) -> Iterator[bytes]:
        store, path, size = self._stores[number], self._paths[number], self.sizes[number]
        wanted, received = Precondition(self._not_after, self._files.tags[number]), 0
        url = f"{store.url}/{path}"
        try:
            with store.get(path, wanted, None if len(span) == size else span) as download:
                if download.info.size not in (size, None):
                    raise ChangedError
                for chunk in checked(download.chunks, download.checksum):
                    received += len(chunk)
                    yield chunk
            if received != len(span):
                raise DamagedError(f"it has {received:,} bytes in place of {len(span):,}")
        except DamagedError as error:
            raise DamagedError(f"{url!r}: {error}") from None
        except ChangedError:
            raise ChangedError(
                f"{url!r} has changed since it was listed: mount again to get the new one"
            ) from None


@contextmanager
def _without_gc() -> Iterator[None]:
    """The collector would go through millions of new objects again and again, and free none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_gc()
def list_files(
    sources: Sequence[str], options: Options, retry: Retry
) -> tuple[FilesStore, bytes, FileInfo, str]:
    """Returns the store, its index, what it would say of that index, and the version.

    As in `convert --files`, the files of all SOURCEs are shuffled together unless --order is name,
    and one that several of them name is taken once.
    """
    roots: list[Store] = []
    files: list[Found] = []
    root_numbers: list[int] = []
    seen: set[str] = set()
    for number, source in enumerate(sources):
        found = Finder(options, retry, "SOURCE").find(locate(source))[1]
        folder = found[0].store.location.parts
        depth = len(folder) - found[0].path.count("/")
        roots.append(found[0].store.at("/".join(folder[:depth])))
        if len(sources) > 1:
            names = identities(found)
            found = [file for file, name in zip(found, names, strict=True) if name not in seen]
            seen.update(names)
        files += found
        root_numbers += [number] * len(found)
    if len(sources) > 1:
        refuse_same_paths((file.path for file in files), "SOURCE")
    is_local = [root.local_path("") is not None for root in roots]
    order = range(len(files)) if options.order == "name" else order_of_files(len(files))
    shards = list(_shards(files, np.array(order), root_numbers, is_local))
    listing = file_listing.write_listing(shards, max(file.info.changed for file in files))
    if len(listing) > MAX_INDEX_BYTES:
        raise DatasetError(
            f"The list of these {len(files):,} files is over the limit of "
            f"{MAX_INDEX_BYTES >> 30} GiB. Make a dataset of them with `mdsfs convert --files`."
        )
    store = FilesStore(roots, listing)
    infos = [file.info for file in files]
    modified = max(filter(None, map(attrgetter("modified"), infos)), default=0)
    info = replace(min(infos, key=attrgetter("now")), tag="", modified=modified)
    # A file that is uploaded again with the same bytes keeps its tag, so the time does not count.
    described = json.dumps([[root.url for root in roots], [shard.tag for shard in shards]])
    return store, listing, info, version_of(store, described.encode(), replace(info, modified=0))


def _shards(
    files: list[Found], order: Ints, roots: list[int], is_local: list[bool]
) -> Iterator[ListedShard]:
    # Each field is first taken in order, since visiting a million objects at random is slow.
    infos = [file.info for file in files]
    sizes = np.array([-1 if info.size is None else info.size for info in infos], np.int64)
    for number in np.flatnonzero((sizes < 0) | (sizes > MAX_FILE_BYTES))[:1].tolist():
        raise DatasetError(
            f"{files[number].store.url}/{files[number].name} is over the limit of 1 GiB for one "
            "sample, or its store does not tell its size"
        )
    times, root_numbers = np.array([info.modified or 0 for info in infos]), np.array(roots)
    paths, tags = (
        np.array([f.path for f in files], object),
        np.array([i.tag for i in infos], object),
    )
    # A local file's tag has its inode number, on which the nodes of a cluster can differ.
    by_time = np.array(is_local)[root_numbers] | (tags == "")
    for span in file_listing.shard_spans(sizes[order]):
        run = order[span]
        joined, run_tags = os.fsencode("\0".join(paths[run].tolist())), tags[run]
        listed = Files(root_numbers[run].tolist(), joined, sizes[run].tolist(), run_tags.tolist())
        versions = np.where(by_time[run], times[run], run_tags).tolist()
        yield file_listing.listed_shard(listed, versions)


def reopen_files(
    sources: Sequence[str], pinned: Mapping[str, str], listing: bytes, options: Options
) -> FilesStore:
    """The store that `list_files` gave earlier. It makes no request."""
    roots = []
    for source, pins in zip(sources, json.loads(pinned["roots"]), strict=True):
        is_bare_zip = pins["url"].startswith("zip://") and locate(source).archive is None
        roots += reopen_source(f"zip://::{source}" if is_bare_zip else source, [pins], options)
    return FilesStore(roots, listing)
