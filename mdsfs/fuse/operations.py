"""Answers the requests that the relay forwards. The one place that picks an errno.

Files are never opened here, and the relay gives a read its inode for a handle. So any daemon can go
on with what another began. A snapshot is a new inode at each lookup, with its bytes in the journal.

A file's `lookup` never waits for a shard: a second reader of the same name would wait behind it in
the kernel, and could not be killed. It gives a placeholder for a size that is not known yet, and
`default_permissions` then makes the kernel ask `getattr`, which may wait, before anyone can see it.
Only a name whose very existence takes work, such as a key or a selection, waits in `lookup`.
"""

import errno
import logging
import os
import socket
import time
from collections.abc import Iterator, Sequence
from itertools import islice

import pyfuse3
from pyfuse3 import EntryAttributes, FUSEError, ReaddirToken, RequestContext

from mdsfs.errors import AbsentError, BadNameError, MdsfsError, ReplacedError
from mdsfs.fuse.abandoning import Waits
from mdsfs.fuse.attributes import Attributes
from mdsfs.fuse.inodes import Inodes, Slot
from mdsfs.fuse.lookups import KernelLookup
from mdsfs.fuse.publishing import Publisher
from mdsfs.relay import protocol
from mdsfs.relay.kernel.wire import Appearance
from mdsfs.relay.names import FileNames
from mdsfs.relay.protocol import (
    BUCKET,
    BUCKET_KIND,
    FILE_KIND,
    KIND_MASK,
    MAX_FILLED_BYTES,
    NAMED,
    NUMBER_MASK,
    SLOT_SHIFT,
    SNAPSHOT_KIND,
)
from mdsfs.runtime.journal import Journal
from mdsfs.shards.provider import Shards
from mdsfs.views.nodes import CURRENT_LOOKUP, File, Folder, Live, Node, Revised
from mdsfs.watch.counters import Counters

log = logging.getLogger(__name__)

_BUCKET_NAMES = FileNames("", 6, "", bucketed=False)
_LISTED_AT_ONCE = 256
_LISTING_WAIT_SECONDS = 0.25
_LISTING_SHARDS = 16
_SNAPSHOT_GRAIN = 4096
_LOOKUPS_WITHOUT_READ = 100
"""After this many lookups with no read, the user seems to want nothing but sizes."""
_MIN_BYTES_FOR_A_MAP = 256 << 10
"""A smaller file is read with too few requests to be worth a piece map of its own."""


class Operations(pyfuse3.Operations):
    supports_dot_lookup = False

    def __init__(
        self,
        inodes: Inodes,
        publisher: Publisher,
        shards: Shards,
        counters: Counters,
        appearance: Appearance,
        journal: Journal,
        relay: socket.socket,
    ) -> None:
        super().__init__()
        self.waits = Waits()
        self._shards = shards
        self._counters = counters
        self._journal = journal
        self._relay = relay
        self._inodes = inodes
        self._publisher = publisher
        self._attributes = Attributes(appearance)
        self._sizes_since_download: int | None = None
        """Counts the lookups after a `stat` that needed a shard, until a file is read."""

    async def lookup(self, parent_inode: int, name: bytes, ctx: RequestContext) -> EntryAttributes:
        lookup = KernelLookup(ctx.uid, ctx.gid, ctx.pid, parent_inode, self._inodes)
        token = CURRENT_LOOKUP.set(lookup)
        try:
            found = await self._find(parent_inode, name, ctx)
        except BadNameError as error:
            log.warning("There is no %r: %s", self._path(parent_inode) + os.fsdecode(name), error)
            found = None
        except Exception as error:
            raise self._failure(error, parent_inode) from None
        finally:
            CURRENT_LOOKUP.reset(token)
        if found is None:
            raise FUSEError(errno.ENOENT)
        return found

    async def forget(self, inode_list: Sequence[tuple[int, int]]) -> None:
        for inode, lookups in inode_list:
            if inode & KIND_MASK == SNAPSHOT_KIND:
                self._journal.delete(f"snapshot/{inode}")
            else:
                self._inodes.forget(inode, lookups)

    async def getattr(self, inode: int, ctx: RequestContext) -> EntryAttributes:
        try:
            if inode & KIND_MASK == SNAPSHOT_KIND:
                return self._attributes.file(inode, len(self._snapshot(inode)))
            node = await self._node(inode)
            if isinstance(node, File):
                misses = self._counters.misses
                if (size := node.size_now()) is None or node.waits_at_open():
                    with self.waits.of(ctx.pid):
                        size = await node.size()
                if self._counters.misses != misses and self._sizes_since_download is None:
                    self._sizes_since_download = 0
                return self._attributes.file(inode, size)
            if isinstance(node, bytes):
                return self._attributes.link(inode, node)
            return self._attributes.folder(inode)
        except Exception as error:
            raise self._failure(error, inode, can_look_again=True) from None

    async def readlink(self, inode: int, ctx: RequestContext) -> bytes:
        try:
            target = await self._node(inode)
            assert isinstance(target, bytes)
            return target
        except Exception as error:
            raise self._failure(error, inode) from None

    async def read(self, fh: int, off: int, size: int) -> bytes:
        try:
            if fh & KIND_MASK == SNAPSHOT_KIND:
                data = self._snapshot(fh)[off : off + size]
            else:
                with self.waits.of(fh, off, size):
                    data = await self._read_file(fh, off, size)
            if len(data) <= protocol.INLINE_BYTES:
                return data
            protocol.send(self._relay, "data", {"read": [fh, off, size]}, data)
        except Exception as error:
            raise self._failure(error, fh) from None
        raise FUSEError(errno.EIO)  # The relay has answered by now, unless it lost that message.

    async def opendir(self, inode: int, ctx: RequestContext) -> int:
        """Opens the cached shards behind a bucket, so that its listing can carry true sizes.

        That saves a request for each file. This call holds no lock, so it may wait a moment.
        """
        if inode & KIND_MASK == BUCKET_KIND:
            try:
                series = (await self._inodes.slot_of(inode)).series
                assert series is not None
                start = (inode & NUMBER_MASK) * BUCKET
                stop = min(start + BUCKET, series.count)
                with self.waits.of(ctx.pid):
                    await series.prepare_listing(start, stop)
                behind = series.shards_behind(start, stop)
                await self._shards.open_cached(behind[:_LISTING_SHARDS], _LISTING_WAIT_SECONDS)
            except Exception as error:
                raise self._failure(error, inode) from None
        return inode

    async def readdir(self, fh: int, start_id: int, token: ReaddirToken) -> None:
        try:
            await self._list(fh, start_id, token)
        except Exception as error:
            raise self._failure(error, fh) from None

    async def _node(self, inode: int) -> Node | bytes | None:
        """Gives the inode's node, or a link's target, or None for a bucket."""
        slot, kind = await self._inodes.slot_of(inode), inode & KIND_MASK
        node, number = slot.node, inode & NUMBER_MASK
        if kind != FILE_KIND:
            return node if kind == NAMED else None
        if isinstance(node, Folder) and node.links:
            return os.fsencode(node.links.target(number))
        files = node if isinstance(node, Revised) else slot.series
        if files is None or (file := files.file(number)) is None:
            # A lookup does not wait for the shard, which may since have shown a value to be absent.
            kind_of_error = AbsentError if slot.series else MdsfsError
            raise kind_of_error(f"a file in {slot.path!r} was there, and cannot be made again")
        return file

    async def _take_snapshot(self, live: Live, uid: int) -> EntryAttributes:
        if live.refresh:
            await live.refresh()
        # The number comes from the clock, so that no earlier daemon has given out the same one.
        turns, number = divmod(time.monotonic_ns(), NUMBER_MASK + 1)
        inode = turns << SLOT_SHIFT | SNAPSHOT_KIND | number
        content = _padded(live.for_user(uid) if live.for_user else live.snapshot())
        self._journal.put(f"snapshot/{inode}", content)
        return self._attributes.file(inode, len(content), revised=True)

    def _snapshot(self, inode: int) -> bytes:
        return self._journal.items()[f"snapshot/{inode}"]

    async def _read_file(self, inode: int, offset: int, size: int) -> bytes:
        file = await self._node(inode)
        assert isinstance(file, File)
        self._sizes_since_download = None
        if (file_size := file.size_now()) is None:
            file_size = await file.size()
        size = min(size, file_size - offset)
        if size <= 0:
            return b""
        data = await file.read(offset, size)
        series = self._inodes.slots[inode >> SLOT_SHIFT].series if inode & KIND_MASK else None
        is_in_a_lane = series is not None and series.in_subfolders
        if is_in_a_lane and not offset:
            self._publisher.missed_file(inode)
        if file_size > (MAX_FILLED_BYTES if is_in_a_lane else _MIN_BYTES_FOR_A_MAP):
            self._publisher.missed_read(inode, offset, size)
        if len(data) != size:
            # The kernel would take a short answer for the end of the file.
            raise MdsfsError(f"the view gave {len(data)} bytes for {size} at {offset}")
        self._counters.served_bytes += size
        return data

    async def _find(self, parent: int, name: bytes, ctx: RequestContext) -> EntryAttributes | None:
        slot = await self._inodes.slot_of(parent)
        series, base = slot.series, slot.number << SLOT_SHIFT
        in_bucket = parent & KIND_MASK == BUCKET_KIND
        if series is not None and slot.names is not None:
            if series.in_subfolders and not in_bucket:
                bucket = _BUCKET_NAMES.number_of(name)
                if bucket is not None and bucket * BUCKET < series.count:
                    return self._attributes.folder(base | BUCKET_KIND | bucket)
            elif (number := slot.names.number_of(name)) is not None and number < series.count:
                if in_bucket and number // BUCKET != parent & NUMBER_MASK:
                    return None
                number = series.revised(number)
                self._count_size()
                if (file := series.file(number)) is None:
                    return None
                inode = base | FILE_KIND | number
                size, lasting = file.size_now(), not file.waits_at_open()
                return self._attributes.file(
                    inode, size, lasting=lasting, revised=series.is_revised
                )
        if isinstance(slot.node, Folder) and (links := slot.node.links):
            with self.waits.of(ctx.pid):  # No other lookup waits for a download.
                number = await links.find(os.fsdecode(name))
            if number is None:
                return None
            return self._attributes.link(
                base | FILE_KIND | number, os.fsencode(links.target(number))
            )
        child = None if in_bucket else await self._inodes.child(slot, os.fsdecode(name))
        if child is not None and isinstance(child.node, Revised):
            return self._describe(child, await child.node.latest())
        if child is not None and isinstance(child.node, Live):
            return await self._take_snapshot(child.node, ctx.uid)
        return None if child is None else self._describe(child)

    def _count_size(self) -> None:
        if self._sizes_since_download is not None:
            self._sizes_since_download += 1
            if self._sizes_since_download == _LOOKUPS_WITHOUT_READ:
                self._counters.advice["sizes"] = (
                    "Shards were fetched only for their files' sizes, for example by `ls -l` or "
                    "`ls --color`. After `mdsfs scan`, sizes need no shard."
                )

    def _describe(self, slot: Slot, revision: int | None = None) -> EntryAttributes:
        if isinstance(slot.node, Folder):
            return self._attributes.folder(slot.inode)
        if isinstance(slot.node, Revised):
            inode = slot.number << SLOT_SHIFT | FILE_KIND | (revision or 0)
            file = None if revision is None else slot.node.file(revision)
            return self._attributes.file(inode, file.size_now() if file else None, revised=True)
        if isinstance(slot.node, File):
            return self._attributes.file(slot.inode, slot.node.size_now())
        return self._attributes.file(SNAPSHOT_KIND, None)

    async def _list(self, inode: int, start: int, token: ReaddirToken) -> None:
        """Places in a listing: `.`, `..`, the named nodes, then the buckets or the files."""
        reply = pyfuse3.readdir_reply
        slot = await self._inodes.slot_of(inode)
        assert isinstance(slot.node, Folder)
        in_bucket = inode & KIND_MASK == BUCKET_KIND
        parent = slot if in_bucket else slot.parent or slot
        dots = [(b".", inode), (b"..", parent.inode)]
        for place, (name, dot) in islice(enumerate(dots), start, 2):
            if not reply(token, name, self._attributes.folder(dot), place + 1):
                return
        if slot.node.refresh and not start:
            await slot.node.refresh()
        named = [] if in_bucket else list(slot.node.children)
        for place, child_name in islice(enumerate(named, 2), max(0, start - 2), None):
            child = await self._inodes.child(slot, child_name)
            assert child is not None
            if not reply(token, os.fsencode(child_name), self._describe(child), place + 1):
                self._inodes.forget(child.inode, 1)
                return
        first = 2 + len(named)
        for number, name, attributes in self._numbered(slot, inode, max(0, start - first)):
            if not reply(token, name, attributes, first + number + 1):
                return

    def _numbered(
        self, slot: Slot, inode: int, start: int
    ) -> Iterator[tuple[int, bytes, EntryAttributes]]:
        series, base = slot.series, slot.number << SLOT_SHIFT
        if series is None or slot.names is None:
            return
        stop = series.count
        if inode & KIND_MASK == BUCKET_KIND:
            first = (inode & NUMBER_MASK) * BUCKET
            start, stop = max(start, first), min(stop, first + BUCKET)
        elif series.in_subfolders:
            for bucket in range(start, -(-stop // BUCKET)):
                attributes = self._attributes.folder(base | BUCKET_KIND | bucket)
                yield bucket, _BUCKET_NAMES.pattern % bucket, attributes
            return
        for run in range(start, stop, _LISTED_AT_ONCE):
            for number, size in series.listing_now(run, min(stop, run + _LISTED_AT_ONCE)):
                inode = base | FILE_KIND | series.revised(number)
                attributes = self._attributes.file(inode, size, revised=series.is_revised)
                yield number, slot.names.pattern % number, attributes

    def _failure(self, error: Exception, inode: int, *, can_look_again: bool = False) -> FUSEError:
        """Any exception but a FUSEError would make pyfuse3 end the daemon."""
        if isinstance(error, FUSEError):
            return error
        if isinstance(error, AbsentError):
            return FUSEError(errno.ENOENT)  # Its lookup could not wait for the shard.
        if can_look_again and isinstance(error, ReplacedError):
            return FUSEError(errno.ESTALE)  # The kernel then looks the name up again.
        self._counters.failed_requests += 1
        if isinstance(error, MdsfsError):
            log.error("A read fails: %s", error)
        else:
            log.error("A request for %r failed unforeseen.", self._path(inode), exc_info=error)
        return FUSEError(errno.EIO)

    def _path(self, inode: int) -> str:
        """Gives the inode's path, or its folder's for a numbered file."""
        slot = self._inodes.slots.get(inode >> SLOT_SHIFT)
        return slot.path if slot else ""


def _padded(snapshot: bytes) -> bytes:
    """The text is padded, so that the size that `stat` gave a moment ago is still true."""
    text = snapshot.rstrip()
    return text.ljust((len(text) // _SNAPSHOT_GRAIN + 1) * _SNAPSHOT_GRAIN - 1) + b"\n"
