"""Puts a reader's next files into the kernel's caches before it asks for them.

A push needs an inode that the kernel knows, and only a lookup or a listing gives it one. Neither
the relay nor the daemon may use its own mount: a thread that waits for its own process's answer
can never be killed. So a third, tiny process lists folders when it is told to, and the relay
answers its listings with exactly the names that come next. One such request stands for many
lookups.
"""

import os
import stat
import subprocess
import sys
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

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

_LISTER = """import os  # mdsfs read-ahead
while paths := os.read(0, 65536):
    for path in paths.split(b"\\0")[:-1]:
        try:
            os.listdir(path)
        except OSError:
            pass
"""
_RESPAWN_SECONDS = 10.0
_SMALL_NAMES, _LARGE_NAMES = 384, 32
"""How many names are announced at a time."""
_FILES_AHEAD = 2
_NEAR = 16
"""A loader's workers take a lane's files in turn, and so open them a little out of order."""
_REMEMBERED = 4096
_MAX_QUEUED = 1 << 14
_FILE_TYPE = stat.S_IFREG >> 12


class ReadAhead:
    def __init__(
        self,
        device: wire.Device,
        maps: PieceMaps,
        pages: PageCache,
        attributes: bytes,
        mount_point: Path,
    ) -> None:
        self.lister_pid = -1
        self._device = device
        self._maps = maps
        self._pages = pages
        self._attributes = attributes
        self._mount_point = os.fsencode(mount_point)
        self._lister: subprocess.Popen[bytes] | None = None
        self._spawn_at = 0.0
        self._to_list: dict[int, list[int]] = {}
        """For each folder's inode, the files that its next listing is to give."""
        self._opened = OrderedDict[int, None]()

    def start(self) -> None:
        """Call it whenever piece maps arrive, and from the main thread."""
        if (self._lister and self._lister.poll() is None) or time.monotonic() < self._spawn_at:
            return
        self._spawn_at, self._lister, self.lister_pid = (
            time.monotonic() + _RESPAWN_SECONDS,
            None,
            -1,
        )
        self._to_list.clear()
        with suppress(OSError):  # Then readers look up their own files.
            self._lister = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _LISTER],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
            assert self._lister.stdin is not None
            os.set_blocking(self._lister.stdin.fileno(), False)
            self.lister_pid = self._lister.pid

    def large_file_opened(self, inode: int, piece_map: PieceMap, index: int) -> None:
        opened, stride = self._opened, piece_map.stride
        opened[inode] = None
        opened.move_to_end(inode)
        if len(opened) > _REMEMBERED:
            opened.popitem(last=False)
        follows, piece_map.last_opened = 0 < index - piece_map.last_opened <= _NEAR, index
        if not (follows and inode - stride in opened) and index not in piece_map.announced:
            return
        self.announce_after(piece_map, index, _LARGE_NAMES)
        if index + _LARGE_NAMES // 2 >= piece_map.count and (
            following := self._maps.find_file(piece_map.inode + piece_map.count * stride)
        ):
            self.announce_after(following[0], following[1] - 1, _LARGE_NAMES)
        for later in range(inode + stride, inode + stride * (_FILES_AHEAD + 1), stride):
            found = self._maps.find_file(later)
            if found and self._is_worth_pushing(later, *found):
                self._pages.push_from_map(later, *found, self._pages.workers)

    def announce_after(self, piece_map: PieceMap, index: int, count: int = _SMALL_NAMES) -> None:
        """Keeps at least half of `count` names ahead of the reader."""
        done = piece_map.announced
        if done.start - 1 <= index < done.stop:
            if index + count // 2 < done.stop:
                return
            begin, start = max(done.start, index - count), done.stop
        else:
            begin = start = index + 1
        stop = min(piece_map.count, start + count)
        piece_map.announced = range(begin, stop)
        folder = self._maps.folders.get(piece_map.inode >> SLOT_SHIFT)
        if folder is None or not folder.names.bucketed or not (self._lister and self._lister.stdin):
            return
        base, stride = piece_map.inode & ~(KIND_MASK | NUMBER_MASK) | BUCKET_KIND, piece_map.stride
        inodes = range(piece_map.inode + start * stride, piece_map.inode + stop * stride, stride)
        while inodes:
            bucket, within = divmod(inodes[0] & NUMBER_MASK, BUCKET)
            fitting = -(-(BUCKET - within) // stride)
            queued = self._to_list.setdefault(base | bucket, [])
            queued += inodes[:fitting]
            del queued[:-_MAX_QUEUED]
            inodes = inodes[fitting:]
            path = b"%b/%b%06d\0" % (self._mount_point, os.fsencode(folder.path), bucket)
            with suppress(OSError):
                os.write(self._lister.stdin.fileno(), path)
        while len(self._to_list) > _NEAR**2:  # The lister may not be allowed into the mount.
            del self._to_list[next(iter(self._to_list))]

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

    def _is_worth_pushing(self, inode: int, piece_map: PieceMap, index: int) -> bool:
        """Not if a quicker worker has just read it."""
        is_there = inode in self._pages.busy or self._pages.holds(inode)
        if is_there or not LARGE < piece_map.size_of(index) <= PUSH_LIMIT:
            return False
        recent = zip(reversed(self._opened), range(2 * _NEAR), strict=False)
        return inode not in self._opened or all(inode != other for other, _ in recent)
