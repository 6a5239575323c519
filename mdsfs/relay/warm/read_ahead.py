"""Puts a reader's next files into the kernel's caches before the reader asks for them.

A push needs an inode that the kernel knows, and only a lookup or a listing gives it one. So the
relay has another process list the folder, and answers that listing with exactly the names that
come next. We call that announcing the names. One such request stands for many lookups.
"""

import stat
from collections.abc import Callable

from mdsfs.relay.kernel import wire
from mdsfs.relay.protocol import (
    BUCKET,
    BUCKET_KIND,
    KIND_MASK,
    LARGE,
    NUMBER_MASK,
    PUSH_LIMIT,
    SLOT_SHIFT,
)
from mdsfs.relay.warm.page_cache import PageCache
from mdsfs.relay.warm.piece_map import PieceMap
from mdsfs.relay.warm.piece_maps import PieceMaps

_SMALL_NAMES, _LARGE_NAMES = 384, 32
"""How many names of small files, and of large ones, are announced at a time."""
_LARGE_FILES_AHEAD = 2
_MAX_QUEUED_NAMES = 1 << 14
_MAX_QUEUED_FOLDERS = 256
"""The queues would grow for ever if the lister may not enter the mount."""
_FILE_TYPE = stat.S_IFREG >> 12


class ReadAhead:
    def __init__(
        self,
        device: wire.Device,
        maps: PieceMaps,
        pages: PageCache,
        attributes: bytes,
        have_listed: Callable[[str], None],
    ) -> None:
        """`have_listed` takes a folder's path within the mount, and never waits."""
        self._device = device
        self._maps = maps
        self._pages = pages
        self._attributes = attributes
        self._have_listed = have_listed
        self._to_list: dict[int, list[int]] = {}
        """For each folder's inode, the files that its next listing is to give."""

    def opened(self, inode: int, piece_map: PieceMap, index: int) -> None:
        """A reader goes in order if the file before this one in its lane was opened recently.

        That need not be the very last open, because a loader's workers overtake each other.
        """
        stride, recent = piece_map.stride, piece_map.recent_opens
        is_in_order = inode - stride in recent
        recent.append(inode)
        if not is_in_order and index not in piece_map.announced:
            return
        if piece_map.size_of(index) <= LARGE:
            self._announce_after(piece_map, index, _SMALL_NAMES)
            following = index + 1
            if is_in_order and following < piece_map.count and not piece_map.is_pushed[following]:
                self._pages.push_small(inode + stride, piece_map, following)
            return
        self._announce_after(piece_map, index, _LARGE_NAMES)
        if index + _LARGE_NAMES // 2 >= piece_map.count and (
            next_map := self._maps.find_file(piece_map.inode + piece_map.count * stride)
        ):
            self._announce_after(next_map[0], next_map[1] - 1, _LARGE_NAMES)
        for later in range(inode + stride, inode + stride * (_LARGE_FILES_AHEAD + 1), stride):
            # A file is not worth pushing if another loader worker has just read it.
            if later in recent or later in self._pages.busy or self._pages.holds(later):
                continue
            found = self._maps.find_file(later)
            if found and LARGE < found[0].size_of(found[1]) <= PUSH_LIMIT:
                self._pages.push_in_worker(later, *found)

    def list_names(self, data: bytes, unique: int, folder_inode: int) -> None:
        """Answers one of the lister's requests."""
        _, offset, room = wire.READ_IN.unpack_from(data, wire.BODY)
        queued, entries = self._to_list.pop(folder_inode, []), []
        if queued and (folder := self._maps.folders.get(folder_inode >> SLOT_SHIFT)):
            pattern, find, rest = folder.names.pattern, self._maps.find_file, self._attributes
            length = len(pattern % 0)
            entry = wire.listed_entry(length)
            fitting = room // entry.size
            for inode in queued[:fitting]:
                if (found := find(inode)) and (size := found[0].size_of(found[1])):
                    offset += 1
                    entries.append(
                        entry.pack(
                            *(inode, wire.FOR_EVER, wire.FOR_EVER, inode, size, size + 511 >> 9),
                            *(rest, inode, offset, length, _FILE_TYPE),
                            pattern % (inode & NUMBER_MASK),
                        )
                    )
            if queued[fitting:]:
                self._to_list[folder_inode] = queued[fitting:]
        self._device.reply(unique, b"".join(entries))

    def _announce_after(self, piece_map: PieceMap, index: int, count: int) -> None:
        """Announces `count` more names, unless half that many are already ahead of the reader."""
        announced = piece_map.announced
        if announced.start - 1 <= index < announced.stop:
            if index + count // 2 < announced.stop or announced.stop == piece_map.count:
                return
            remembered_from, start = max(announced.start, index - count), announced.stop
        else:
            remembered_from = start = index + 1
        stop = min(piece_map.count, start + count)
        piece_map.announced = range(remembered_from, stop)
        folder = self._maps.folders.get(piece_map.inode >> SLOT_SHIFT)
        if folder is None or not folder.names.bucketed:
            return
        first, stride = piece_map.inode, piece_map.stride
        base = first & ~(KIND_MASK | NUMBER_MASK) | BUCKET_KIND
        inodes = range(first + start * stride, first + stop * stride, stride)
        while inodes:
            bucket, within = divmod(inodes[0] & NUMBER_MASK, BUCKET)
            in_bucket = -(-(BUCKET - within) // stride)
            queued = self._to_list.setdefault(base | bucket, [])
            queued += inodes[:in_bucket]
            del queued[:-_MAX_QUEUED_NAMES]
            inodes = inodes[in_bucket:]
            self._have_listed(f"{folder.path}{bucket:06d}")
        while len(self._to_list) > _MAX_QUEUED_FOLDERS:
            del self._to_list[next(iter(self._to_list))]
