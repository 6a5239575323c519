"""The tables that the relay holds, and the way from an inode to the one that has it."""

from bisect import bisect_right
from dataclasses import dataclass

from mdsfs.relay.names import FileNames
from mdsfs.relay.protocol import FILE_KIND, KIND_MASK, NUMBER_MASK, SLOT_SHIFT, Message
from mdsfs.relay.warm.piece_map import LentShard, Table


class _Shelf:
    """Tables in the order of where they begin."""

    __slots__ = ("begins", "tables")

    def __init__(self) -> None:
        self.begins: list[int] = []
        self.tables: list[Table] = []

    def add(self, begin: int, table: Table) -> None:
        place = bisect_right(self.begins, begin)
        self.begins.insert(place, begin)
        self.tables.insert(place, table)

    def remove(self, table: Table) -> None:
        place = self.tables.index(table)
        del self.begins[place], self.tables[place]


@dataclass(slots=True)
class TabledFolder:
    names: FileNames
    path: str
    """Within the mount, with a final slash."""
    stride: int
    lanes: dict[int, _Shelf]


class Tables:
    """The daemon decides what is here, and keeps it within a limit."""

    def __init__(self) -> None:
        self.folders: dict[int, TabledFolder] = {}
        """By slot."""
        self._ranges: dict[int, _Shelf] = {}
        self._shards: dict[int, LentShard] = {}
        self._by_id: dict[int, Table] = {}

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
        table = Table(fields, message.payload(), [self._shards[n] for n in fields["shards"]])
        self._by_id[table.id] = table
        if not table.stride:
            self._ranges.setdefault(table.inode, _Shelf()).add(table.offset, table)
            return
        slot, number = table.inode >> SLOT_SHIFT, table.inode & NUMBER_MASK
        if slot not in self.folders:
            names = FileNames(*fields["names"])
            self.folders[slot] = TabledFolder(names, fields["path"], table.stride, {})
        self.folders[slot].lanes.setdefault(number % table.stride, _Shelf()).add(table.inode, table)

    def drop(self, message: Message) -> None:
        """A shard's file closes once no read is using it."""
        for number in message.fields["shards"]:
            self._shards.pop(number, None)
        if (table := self._by_id.pop(message.fields["table"], None)) is None:
            return
        slot = table.inode >> SLOT_SHIFT
        shelves = self.folders[slot].lanes if table.stride else self._ranges
        key = (table.inode & NUMBER_MASK) % table.stride if table.stride else table.inode
        shelves[key].remove(table)
        if not shelves[key].tables:
            del shelves[key]
        if table.stride and not shelves:
            del self.folders[slot]

    def find_file(self, inode: int) -> tuple[Table, int] | None:
        """Gives the file's table, and its place there."""
        folder = self.folders.get(inode >> SLOT_SHIFT)
        if folder is None or inode & KIND_MASK != FILE_KIND:
            return None
        shelf = folder.lanes.get((inode & NUMBER_MASK) % folder.stride)
        if shelf is None or not (place := bisect_right(shelf.begins, inode)):
            return None
        table = shelf.tables[place - 1]
        index = (inode - table.inode) // folder.stride
        return (table, index) if index < table.count else None

    def find_bytes(self, inode: int, offset: int, size: int) -> list[tuple[Table, int, int]] | None:
        """Gives the ranges of tables that a read is made of, unless one is missing."""
        if found := self.find_file(inode):
            start, end = found[0].bytes_of(found[1])
            if start + offset < end:
                return [(found[0], start + offset, min(start + offset + size, end))]
        if (shelf := self._ranges.get(inode)) is None:
            return None
        parts, stop = [], min(offset + size, shelf.tables[0].file_size)
        while offset < stop:
            table = shelf.tables[bisect_right(shelf.begins, offset) - 1]
            end = min(stop, table.offset + table.bounds[-1])
            if not table.offset <= offset < end:
                return None
            parts.append((table, offset - table.offset, end - table.offset))
            offset = end
        return parts
