"""The piece maps that the relay holds, and the way from an inode to the one that has it."""

from bisect import bisect_right
from dataclasses import dataclass

from mdsfs.relay.names import FileNames
from mdsfs.relay.protocol import FILE_KIND, KIND_MASK, NUMBER_MASK, SLOT_SHIFT, Message
from mdsfs.relay.warm.piece_map import LentShard, PieceMap


class _Shelf:
    """Tables in the order of where they begin."""

    __slots__ = ("begins", "maps")

    def __init__(self) -> None:
        self.begins: list[int] = []
        self.maps: list[PieceMap] = []

    def add(self, begin: int, piece_map: PieceMap) -> None:
        place = bisect_right(self.begins, begin)
        self.begins.insert(place, begin)
        self.maps.insert(place, piece_map)

    def remove(self, piece_map: PieceMap) -> None:
        place = self.maps.index(piece_map)
        del self.begins[place], self.maps[place]


@dataclass(slots=True)
class MappedFolder:
    names: FileNames
    path: str
    """Within the mount, with a final slash."""
    stride: int
    lanes: dict[int, _Shelf]


class PieceMaps:
    """The daemon decides what is here, and keeps it within a limit."""

    def __init__(self) -> None:
        self.folders: dict[int, MappedFolder] = {}
        """By slot."""
        self._ranges: dict[int, _Shelf] = {}
        self._shards: dict[int, LentShard] = {}
        self._by_id: dict[int, PieceMap] = {}

    def clear(self) -> None:
        for held in (self.folders, self._ranges, self._shards, self._by_id):
            held.clear()

    def lend(self, message: Message) -> None:
        fields, (file,) = message.fields, message.files
        self._shards[fields["shard"]] = LentShard(
            file, file.fileno(), fields["size"], fields["mtime"]
        )

    def add(self, message: Message) -> None:
        fields = message.fields
        if not all(number in self._shards for number in fields["shards"]):
            return  # It came when we had no descriptor to spare.
        piece_map = PieceMap(fields, message.payload(), [self._shards[n] for n in fields["shards"]])
        self._by_id[piece_map.id] = piece_map
        if not piece_map.stride:
            self._ranges.setdefault(piece_map.inode, _Shelf()).add(piece_map.offset, piece_map)
            return
        slot, number = piece_map.inode >> SLOT_SHIFT, piece_map.inode & NUMBER_MASK
        if slot not in self.folders:
            names = FileNames(*fields["names"])
            self.folders[slot] = MappedFolder(names, fields["path"], piece_map.stride, {})
        self.folders[slot].lanes.setdefault(number % piece_map.stride, _Shelf()).add(
            piece_map.inode, piece_map
        )

    def drop(self, message: Message) -> None:
        """A shard's file closes once no read is using it."""
        for number in message.fields["shards"]:
            self._shards.pop(number, None)
        if (piece_map := self._by_id.pop(message.fields["table"], None)) is None:
            return
        slot = piece_map.inode >> SLOT_SHIFT
        shelves = self.folders[slot].lanes if piece_map.stride else self._ranges
        key = (
            (piece_map.inode & NUMBER_MASK) % piece_map.stride
            if piece_map.stride
            else piece_map.inode
        )
        shelves[key].remove(piece_map)
        if not shelves[key].maps:
            del shelves[key]
        if piece_map.stride and not shelves:
            del self.folders[slot]

    def find_file(self, inode: int) -> tuple[PieceMap, int] | None:
        """Gives the file's piece map, and its place there."""
        folder = self.folders.get(inode >> SLOT_SHIFT)
        if folder is None or inode & KIND_MASK != FILE_KIND:
            return None
        shelf = folder.lanes.get((inode & NUMBER_MASK) % folder.stride)
        if shelf is None or not (place := bisect_right(shelf.begins, inode)):
            return None
        piece_map = shelf.maps[place - 1]
        index = (inode - piece_map.inode) // folder.stride
        return (piece_map, index) if index < piece_map.count else None

    def find_bytes(
        self, inode: int, offset: int, size: int
    ) -> list[tuple[PieceMap, int, int]] | None:
        """Gives the ranges of piece maps that a read is made of, unless one is missing."""
        if found := self.find_file(inode):
            start, end = found[0].bytes_of(found[1])
            if start + offset < end:
                return [(found[0], start + offset, min(start + offset + size, end))]
        if (shelf := self._ranges.get(inode)) is None:
            return None
        parts, stop = [], min(offset + size, shelf.maps[0].file_size)
        while offset < stop:
            piece_map = shelf.maps[bisect_right(shelf.begins, offset) - 1]
            end = min(stop, piece_map.offset + piece_map.bounds[-1])
            if not piece_map.offset <= offset < end:
                return None
            parts.append((piece_map, offset - piece_map.offset, end - piece_map.offset))
            offset = end
        return parts
