"""The piece maps that the relay holds, and the way from an inode to the map that describes it."""

import logging
from bisect import bisect_right
from dataclasses import dataclass, field

from mdsfs.relay.names import FileNames
from mdsfs.relay.protocol import (
    BUCKET,
    BUCKET_KIND,
    FILE_KIND,
    KIND_MASK,
    NUMBER_MASK,
    SLOT_MASK,
    SLOT_SHIFT,
    Message,
)
from mdsfs.relay.warm.piece_map import LentShard, PieceMap

log = logging.getLogger(__name__)

_DESCRIPTORS_A_MAP = 2


@dataclass(slots=True)
class _SortedMaps:
    """The maps of one lane, by first inode, or of one large file, by offset."""

    begins: list[int] = field(default_factory=list)
    maps: list[PieceMap] = field(default_factory=list)

    def add(self, begin: int, piece_map: PieceMap) -> None:
        place = bisect_right(self.begins, begin)
        self.begins.insert(place, begin)
        self.maps.insert(place, piece_map)

    def remove(self, piece_map: PieceMap) -> None:
        place = self.maps.index(piece_map)
        del self.begins[place], self.maps[place]


@dataclass(slots=True)
class KnownFolder:
    """A folder of numbered files, for some of which the relay has maps."""

    names: FileNames
    path: str
    """The path within the mount, with a final slash."""
    stride: int
    lanes: dict[int, _SortedMaps]

    def bucket_path(self, inode: int) -> str:
        return f"{self.path}{(inode & NUMBER_MASK) // BUCKET:06d}"


def bucket_of(inode: int) -> int:
    """Gives the inode of a numbered file's bucket."""
    return inode & SLOT_MASK | BUCKET_KIND | (inode & NUMBER_MASK) // BUCKET


class PieceMaps:
    """The daemon decides which maps are here, and keeps their memory within a limit."""

    def __init__(self, max_descriptors: int) -> None:
        """Shards and maps take descriptors. Without a limit, later messages would lose theirs."""
        self.folders: dict[int, KnownFolder] = {}
        """The key is the folder's slot."""
        self._max_descriptors = max_descriptors
        self._ranges: dict[int, _SortedMaps] = {}
        self._shards: dict[int, LentShard] = {}
        self._by_id: dict[int, PieceMap] = {}

    def clear(self) -> None:
        for folder in self.folders.values():  # Its filled files may keep a folder for long.
            folder.lanes.clear()
        for held in (self.folders, self._ranges, self._shards, self._by_id):
            held.clear()

    def lend(self, message: Message) -> None:
        fields, (file,) = message.fields, message.files
        if not self._has_room():
            return
        shard = LentShard(file, file.fileno(), fields["size"], fields["mtime"])
        self._shards[fields["shard"]] = shard

    def add(self, message: Message) -> PieceMap | None:
        """Gives None if there is no descriptor for it or for a shard. The daemon serves those."""
        fields, (file,) = message.fields, message.files
        if not (all(number in self._shards for number in fields["shards"]) and self._has_room()):
            return None
        piece_map = PieceMap(fields, file, [self._shards[n] for n in fields["shards"]])
        self._by_id[piece_map.id] = piece_map
        inode, stride = piece_map.inode, piece_map.stride
        if not stride:
            self._ranges.setdefault(inode, _SortedMaps()).add(piece_map.offset, piece_map)
            return piece_map
        slot, lane = inode >> SLOT_SHIFT, (inode & NUMBER_MASK) % stride
        if slot not in self.folders:
            names = FileNames(*fields["names"])
            self.folders[slot] = KnownFolder(names, fields["path"], stride, {})
        self.folders[slot].lanes.setdefault(lane, _SortedMaps()).add(inode, piece_map)
        return piece_map

    def _has_room(self) -> bool:
        if len(self._shards) + _DESCRIPTORS_A_MAP * len(self._by_id) < self._max_descriptors:
            return True
        log.warning("Reads are slower than they could be, because `ulimit -n` is too low.")
        return False

    def drop(self, message: Message) -> None:
        """A dropped shard's file is closed once no read is using it."""
        for number in message.fields["shards"]:
            self._shards.pop(number, None)
        if (piece_map := self._by_id.pop(message.fields["table"], None)) is None:
            return
        inode, stride = piece_map.inode, piece_map.stride
        groups = self.folders[inode >> SLOT_SHIFT].lanes if stride else self._ranges
        key = (inode & NUMBER_MASK) % stride if stride else inode
        groups[key].remove(piece_map)
        if not groups[key].maps:
            del groups[key]
        if stride and not groups:
            del self.folders[inode >> SLOT_SHIFT]

    def find_file(self, inode: int) -> tuple[PieceMap, int] | None:
        """Gives the file's map, and the file's index in that map."""
        folder = self.folders.get(inode >> SLOT_SHIFT)
        if folder is None or inode & KIND_MASK != FILE_KIND:
            return None
        lane = folder.lanes.get((inode & NUMBER_MASK) % folder.stride)
        if lane is None or not (place := bisect_right(lane.begins, inode)):
            return None
        piece_map = lane.maps[place - 1]
        index = (inode - piece_map.inode) // folder.stride
        return (piece_map, index) if index < piece_map.count else None

    def find_bytes(
        self, inode: int, offset: int, size: int
    ) -> list[tuple[PieceMap, int, int]] | None:
        """Gives the maps that a read needs, with a start and a stop in each, if all are here."""
        if found := self.find_file(inode):
            start, end = found[0].bytes_of(found[1])
            if start + offset < end:
                return [(found[0], start + offset, min(start + offset + size, end))]
        if (ranges := self._ranges.get(inode)) is None:
            return None
        parts, stop = [], min(offset + size, ranges.maps[0].file_size)
        while offset < stop:
            piece_map = ranges.maps[bisect_right(ranges.begins, offset) - 1]
            end = min(stop, piece_map.offset + piece_map.bounds[-1])
            if not piece_map.offset <= offset < end:
                return None
            parts.append((piece_map, offset - piece_map.offset, end - piece_map.offset))
            offset = end
        return parts
