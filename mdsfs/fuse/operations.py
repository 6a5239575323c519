"""Answers the kernel's requests from the tree. The one place that picks an errno.

`lookup` and `readdir` never wait, since they hold their folder's lock in the kernel. They give a
placeholder for a size that is not at hand, and `default_permissions` then makes the kernel ask
`getattr`, which may wait, before anyone can see it.
"""

import errno
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import pyfuse3
import trio
from pyfuse3 import EntryAttributes, FileInfo, FUSEError, ReaddirToken, RequestContext

from mdsfs.errors import BadNameError, MdsfsError
from mdsfs.fuse.attributes import Attributes
from mdsfs.fuse.inodes import (
    BUCKET_KIND,
    FILE_KIND,
    KIND_MASK,
    NAMED,
    NUMBER_MASK,
    SLOT_SHIFT,
    Inodes,
    Slot,
)
from mdsfs.fuse.interrupts import Interrupts
from mdsfs.fuse.pushes import Pushes
from mdsfs.shards.opening import OpenDataset
from mdsfs.shards.provider import Shards
from mdsfs.views.nodes import BUCKET, Constant, File, Folder, Live

log = logging.getLogger(__name__)

_LISTED_AT_ONCE = 256
_LISTING_PATIENCE = 0.25
_LISTING_SHARDS = 16
_LIVE_GRAIN = 4096


@dataclass(slots=True)
class _Opened:
    file: File
    size: int
    handles: int = 1


class Operations(pyfuse3.Operations):
    supports_dot_lookup = False

    def __init__(
        self, root: Folder, opened: OpenDataset, shards: Shards, interrupts: Interrupts
    ) -> None:
        super().__init__()
        self.initialised = trio.Event()
        self._shards = shards
        self._dataset, self._counters = opened.dataset, opened.counters
        self._interrupts = interrupts
        self._inodes = Inodes(root)
        self._slots = self._inodes.slots
        self._attributes = Attributes(opened.options, opened.dataset.modified)
        # A file's handle is its inode. Only a live file needs one of its own for each open.
        self._opened: dict[int, _Opened] = {}
        self._live_handles = count(KIND_MASK, 1 << SLOT_SHIFT)
        self._pushes = Pushes(opened.counters)

    def init(self) -> None:
        self.initialised.set()

    async def lookup(self, parent_inode: int, name: bytes, ctx: RequestContext) -> EntryAttributes:
        try:
            found = await self._find(parent_inode, name)
        except BadNameError as error:
            log.warning("There is no %r: %s", self._path(parent_inode) + os.fsdecode(name), error)
            found = None
        except Exception as error:
            raise self._failure(error, parent_inode) from None
        if found is None:
            raise FUSEError(errno.ENOENT)
        return found

    async def forget(self, inode_list: Sequence[tuple[int, int]]) -> None:
        for inode, lookups in inode_list:
            self._pushes.forget(inode)
            self._inodes.forget(inode, lookups)

    async def getattr(self, inode: int, ctx: RequestContext) -> EntryAttributes:
        try:
            node = self._node(inode)
            if isinstance(node, Live):
                return self._attributes.file(inode, len(_snapshot(node)), lasting=False)
            if not isinstance(node, File):
                return self._attributes.folder(inode)
            size = self._size_now(inode, node)
            if size is None:
                with self._interrupts.watching(ctx.pid):
                    size = await node.size()
            return self._attributes.file(inode, size)
        except Exception as error:
            raise self._failure(error, inode) from None

    async def open(self, inode: int, flags: int, ctx: RequestContext) -> FileInfo:
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC):
            raise FUSEError(errno.EROFS)
        try:
            node = self._node(inode)
            if isinstance(node, Live):
                handle, snapshot = next(self._live_handles), _snapshot(node)
                self._opened[handle] = _Opened(Constant(snapshot), len(snapshot))
                return FileInfo(fh=handle, direct_io=True, keep_cache=False)
            assert isinstance(node, File)
            content = None
            if size := self._pushes.kept_size(inode):
                node.open_again()
            elif (content := node.open_now()) is not None:
                size = len(content)
            else:
                with self._interrupts.watching(ctx.pid):
                    content = await node.open()
                    size = await node.size() if content is None else len(content)
            self._counters.opens += 1
            if (opened := self._opened.get(inode)) is not None:
                opened.handles += 1
            else:
                self._opened[inode] = _Opened(node, size)
                if content:
                    self._pushes.push(inode, content)
            return FileInfo(fh=inode)
        except Exception as error:
            raise self._failure(error, inode) from None

    async def read(self, fh: int, off: int, size: int) -> bytes:
        try:
            opened = self._opened[fh]
            size = min(size, opened.size - off)
            if size <= 0:
                return b""
            data = await opened.file.read(off, size)
            if len(data) != size:
                # The kernel would take a short answer for the end of the file.
                raise MdsfsError(f"the view gave {len(data)} bytes for {size} at {off}")
        except Exception as error:
            raise self._failure(error, fh) from None
        if fh & KIND_MASK != KIND_MASK:
            self._counters.served_bytes += size
        return data

    async def release(self, fh: int) -> None:
        if (opened := self._opened.get(fh)) is not None:
            opened.handles -= 1
            if not opened.handles:
                del self._opened[fh]
                self._pushes.closed(fh)

    async def opendir(self, inode: int, ctx: RequestContext) -> int:
        """Open the cached shards behind a bucket, so that its listing can carry true sizes.

        That saves a request for each file. This call holds no lock, so it may wait a moment.
        """
        if inode & KIND_MASK == BUCKET_KIND:
            try:
                series = self._slots[inode >> SLOT_SHIFT].series
                assert series is not None
                start = (inode & NUMBER_MASK) * BUCKET
                behind = series.shards_behind(start, min(start + BUCKET, series.count))
                await self._shards.open_cached(behind[:_LISTING_SHARDS], _LISTING_PATIENCE)
            except Exception as error:
                raise self._failure(error, inode) from None
        return inode

    async def readdir(self, fh: int, start_id: int, token: ReaddirToken) -> None:
        def reply(name: bytes, attributes: EntryAttributes, next_id: int) -> bool:
            return pyfuse3.readdir_reply(token, name, attributes, next_id)

        try:
            self._list(fh, start_id, reply)
        except Exception as error:
            raise self._failure(error, fh) from None

    async def releasedir(self, fh: int) -> None:
        """An open folder has no state."""

    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        """A full disk, of the size of the raw dataset."""
        facts = pyfuse3.StatvfsData()
        facts.f_bsize = facts.f_frsize = 4096
        facts.f_blocks = max(1, -(-int(self._dataset.raw_sizes.sum()) // 4096))
        facts.f_files = self._dataset.num_samples
        facts.f_namemax = 255
        return facts

    def _node(self, inode: int) -> File | Folder | Live | None:
        """None for a bucket."""
        slot, kind = self._slots[inode >> SLOT_SHIFT], inode & KIND_MASK
        if kind == FILE_KIND and slot.series is not None:
            opened = self._opened.get(inode)
            return slot.series.file(inode & NUMBER_MASK) if opened is None else opened.file
        return slot.node if kind == NAMED else None

    def _size_now(self, inode: int, file: File) -> int | None:
        size = self._held_size(inode)
        return file.size_now() if size is None else size

    def _held_size(self, inode: int) -> int | None:
        """A placeholder would mislead an open file's reader, and drop a kept file's pages."""
        opened = self._opened.get(inode)
        return (self._pushes.kept_size(inode) or None) if opened is None else opened.size

    async def _find(self, parent: int, name: bytes) -> EntryAttributes | None:
        slot = self._slots[parent >> SLOT_SHIFT]
        series, base = slot.series, slot.number << SLOT_SHIFT
        in_bucket = parent & KIND_MASK == BUCKET_KIND
        if series is not None:
            if series.bucketed and not in_bucket:
                if len(name) == 6 and name.isdigit() and int(name) * BUCKET < series.count:
                    return self._attributes.folder(base | BUCKET_KIND | int(name))
            elif (number := slot.number_of(name)) is not None:
                if in_bucket and number // BUCKET != parent & NUMBER_MASK:
                    return None
                file, inode = series.file(number), base | FILE_KIND | number
                if file is None:
                    return None
                return self._attributes.file(inode, self._size_now(inode, file))
        if in_bucket:
            return None
        text, made = os.fsdecode(name), None
        if isinstance(slot.node, Folder) and text not in slot.children:
            made = await slot.node.make_child(text)
        child = self._inodes.child(slot, text, made)
        if (surplus := self._inodes.surplus()) is not None and surplus.parent is not None:
            # In a thread of pyfuse3's, as it needs the lock that this very lookup holds.
            entry = surplus.parent.inode, os.fsencode(surplus.name)
            pyfuse3.invalidate_entry_async(*entry, ignore_enoent=True)
        return None if child is None else self._describe(child)

    def _describe(self, slot: Slot) -> EntryAttributes:
        if isinstance(slot.node, Folder):
            return self._attributes.folder(slot.inode)
        size = self._size_now(slot.inode, slot.node) if isinstance(slot.node, File) else None
        return self._attributes.file(slot.inode, size)

    def _list(
        self, inode: int, start: int, reply: Callable[[bytes, EntryAttributes, int], bool]
    ) -> None:
        """Places in a listing: `.`, `..`, the named nodes, then the buckets or the files."""
        slot = self._slots[inode >> SLOT_SHIFT]
        assert isinstance(slot.node, Folder)
        in_bucket = inode & KIND_MASK == BUCKET_KIND
        parent = slot if in_bucket else slot.parent or slot
        for place, (name, dot) in islice(
            enumerate([(b".", inode), (b"..", parent.inode)]), start, 2
        ):
            if not reply(name, self._attributes.folder(dot), place + 1):
                return
        named = {} if in_bucket else slot.node.children
        for place, child_name in islice(enumerate(named, 2), max(0, start - 2), None):
            child = self._inodes.child(slot, child_name)
            assert child is not None
            if not reply(os.fsencode(child_name), self._describe(child), place + 1):
                self._inodes.forget(child.inode, 1)
                return
        first = 2 + len(named)
        for number, name, attributes in self._numbered(slot, inode, max(0, start - first)):
            if not reply(name, attributes, first + number + 1):
                return

    def _numbered(
        self, slot: Slot, inode: int, start: int
    ) -> Iterator[tuple[int, bytes, EntryAttributes]]:
        series, base = slot.series, slot.number << SLOT_SHIFT
        if series is None:
            return
        stop = series.count
        if inode & KIND_MASK == BUCKET_KIND:
            first = (inode & NUMBER_MASK) * BUCKET
            start, stop = max(start, first), min(stop, first + BUCKET)
        elif series.bucketed:
            for bucket in range(start, -(-stop // BUCKET)):
                yield bucket, b"%06d" % bucket, self._attributes.folder(base | BUCKET_KIND | bucket)
            return
        for run in range(start, stop, _LISTED_AT_ONCE):
            for number, size in series.listing_now(run, min(stop, run + _LISTED_AT_ONCE)):
                child = base | FILE_KIND | number
                if size is None:
                    size = self._held_size(child)
                yield number, slot.pattern % number, self._attributes.file(child, size)

    def _failure(self, error: Exception, inode: int) -> FUSEError:
        """Any exception but this one would end the mount."""
        if isinstance(error, InterruptedError):
            return FUSEError(errno.EINTR)
        self._counters.failed_requests += 1
        if isinstance(error, MdsfsError):
            log.error("A read fails: %s", error)
        else:
            log.error("A request for %r failed unforeseen.", self._path(inode), exc_info=error)
        return FUSEError(errno.EIO)

    def _path(self, inode: int) -> str:
        """The nearest named node's, with a final slash."""
        path, slot = "", self._slots.get(inode >> SLOT_SHIFT)
        while slot is not None and slot.parent is not None:
            path, slot = f"{slot.name}/{path}", slot.parent
        return path


def _snapshot(node: Live) -> bytes:
    """Padded, so that the size that `stat` gave a moment ago is still true."""
    text = node.snapshot().rstrip()
    return text.ljust((len(text) // _LIVE_GRAIN + 1) * _LIVE_GRAIN - 1) + b"\n"
