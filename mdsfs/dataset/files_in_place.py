"""Shows plain files as a store of MDS shards, for --files."""

import gc
import json
import os
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from operator import attrgetter

import numpy as np

from mdsfs.dataset.finding import Finder, Found, Retry, identities
from mdsfs.dataset.shard_files import ShardFiles
from mdsfs.dataset.source import version_of
from mdsfs.errors import ChangedError, DatasetError, MissingError
from mdsfs.formats import file_listing
from mdsfs.formats.file_listing import MAX_FILE_BYTES, SHARD_BYTES, Files, ListedShard
from mdsfs.formats.limits import MAX_INDEX_BYTES
from mdsfs.formats.model import Ints
from mdsfs.options import Options
from mdsfs.plans.hashing import order_of_files
from mdsfs.stores.chunks import clamp
from mdsfs.stores.file_names import refuse_same_paths
from mdsfs.stores.model import Download, FileInfo, Precondition, Store
from mdsfs.stores.sources import reopen_source
from mdsfs.stores.urls import locate


class FilesStore(Store):
    """`roots` has the folder that each SOURCE's paths begin in."""

    def __init__(self, roots: Sequence[Store], listing: bytes) -> None:
        self._roots = roots
        self._shards = file_listing.read_listing(listing).shards

    @property
    def url(self) -> str:
        return " ".join(dict.fromkeys(root.url for root in self._roots))

    @property
    def endpoint(self) -> str:
        return max(root.endpoint for root in self._roots)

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
        files = ShardFiles(self._roots, shard.files(), wanted.not_after)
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
