"""Saves in the journal all that decides which bytes a path has, and opens a dataset from that.

    dataset    a list with an element for each SOURCE and then for each --join, which is a list of
               `_Folder`. With --files, all the SOURCEs have one element.
    earlier    `OpenDataset.earlier_names`
    shard/N    the `ServedVersion` of shard N

All are MessagePack. A change to them needs a new `VERSION` in relay/protocol.py.
"""

from collections.abc import Sequence

import msgspec

from mdsfs.cache.files import FileIdentity
from mdsfs.cache.saved_sources import SavedFolder, SavedSource
from mdsfs.dataset.files_in_place import reopen_files
from mdsfs.dataset.joined import Dataset
from mdsfs.dataset.joined_columns import join_columns
from mdsfs.dataset.parsing import parse_source_index
from mdsfs.dataset.source import Source
from mdsfs.options import Options
from mdsfs.runtime.journal import Journal
from mdsfs.stores.model import Store
from mdsfs.stores.sources import reopen_source


class _Folder(msgspec.Struct, frozen=True):
    saved: SavedFolder
    index_tag: str
    not_after: int
    in_place: bool
    settled: float
    pinned: dict[str, str] | None
    """None if the folder is served from the cache, under --offline."""


class ServedVersion(msgspec.Struct, frozen=True, gc=False):
    """The version of a shard that this mount has served. It never serves another."""

    form: int
    tag: str
    xxh3: str = ""
    checked: FileIdentity | None = None
    """The file that passed the checks."""


class ServedVersions:
    """By shard number. Any thread may use it."""

    def __init__(self, journal: Journal | None) -> None:
        self._journal = journal
        self._versions: dict[int, ServedVersion] = {}

    def get(self, shard: int) -> ServedVersion | None:
        unread = self._journal if shard not in self._versions else None
        if unread is not None and (saved := unread.items().get(f"shard/{shard}")):
            return self._versions.setdefault(shard, _decode_version(saved))
        return self._versions.get(shard)

    def put(self, shard: int, version: ServedVersion) -> None:
        """Call this before any byte of that version is served."""
        if self._journal is not None and version != self.get(shard):
            self._journal.put(f"shard/{shard}", msgspec.msgpack.encode(version))
        self._versions[shard] = version

    def distrust(self, shard: int) -> None:
        """A read of the shard's file has failed, so its next use checks it again."""
        if (version := self.get(shard)) is not None:
            self.put(shard, msgspec.structs.replace(version, checked=None))


_decode_version = msgspec.msgpack.Decoder(ServedVersion).decode


def save_dataset(
    journal: Journal, dataset: Dataset, sources: Sequence[SavedSource], earlier: dict[str, str]
) -> None:
    def folder(saved: SavedFolder, s: Source) -> _Folder:
        pinned = None if s.store is None else dict(s.store.pinned())
        return _Folder(saved, s.index_tag, s.not_after, s.in_place, s.settled, pinned)

    in_order = iter(dataset.all_sources())
    groups = [[folder(saved, next(in_order)) for saved in source.folders] for source in sources]
    journal.put("earlier", msgspec.msgpack.encode(earlier))
    journal.put("dataset", msgspec.msgpack.encode(groups))


def restore_dataset(
    journal: Journal, sources: Sequence[str], options: Options
) -> tuple[Dataset, dict[str, str]] | None:
    """The dataset that an earlier daemon served, if there was one. It makes no request."""
    if (saved := journal.items().get("dataset")) is None:
        return None
    groups = msgspec.msgpack.decode(saved, type=list[list[_Folder]])
    own = groups[: len(groups) - len(options.join)]
    if options.files:
        first = Dataset([_restore_files(sources, own[0], options)])
    else:
        first = Dataset([_restore(*pair, options) for pair in zip(sources, own, strict=True)])
    joined = zip(options.join, groups[len(own) :], strict=True)
    others = [Dataset([_restore(*pair, options)]) for pair in joined]
    dataset = join_columns(first, others, options.join_on)
    return dataset, msgspec.msgpack.decode(journal.items()["earlier"], type=dict[str, str])


def _restore(source: str, folders: list[_Folder], options: Options) -> list[Source]:
    pins = [folder.pinned for folder in folders if folder.pinned is not None]
    return _sources(folders, reopen_source(source, pins, options) if pins else [], options)


def _restore_files(
    sources: Sequence[str], folders: list[_Folder], options: Options
) -> list[Source]:
    stores = [
        reopen_files(sources, folder.pinned, folder.saved.unpack_index(), options)
        for folder in folders
        if folder.pinned is not None
    ]
    return _sources(folders, stores, options)


def _sources(folders: list[_Folder], stores: Sequence[Store], options: Options) -> list[Source]:
    return [
        Source(
            url=folder.saved.url,
            store=stores[number] if stores else None,
            index=parse_source_index(folder.saved.url, folder.saved.unpack_index(), options),
            version=folder.saved.version,
            modified=folder.saved.modified,
            index_tag=folder.index_tag,
            not_after=folder.not_after,
            in_place=folder.in_place,
            settled=folder.settled,
        )
        for number, folder in enumerate(folders)
    ]
