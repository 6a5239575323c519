"""Gives each named file or folder a slot, which is the top of its inode number.

Buckets and numbered files are arithmetic below their folder's slot (relay/protocol.py has the
layout), so nothing is kept for them. A slot lasts for as long as the kernel holds its node, and its
number is never used twice. Slots are in the journal, and a node can always be made again from its
path: so a new daemon serves the same numbers, and this one may drop the nodes of unused plans.
"""

import json
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from mdsfs.errors import MdsfsError
from mdsfs.relay.names import FileNames
from mdsfs.relay.protocol import FILE_KIND, KIND_MASK, MAX_SLOTS, NAMED, NUMBER_MASK, SLOT_SHIFT
from mdsfs.runtime.journal import Journal
from mdsfs.runtime.once import Once
from mdsfs.views.nodes import File, Folder, Node, Series

MAX_ON_DEMAND = 1024
"""The limit on the total weight of folders that are made on demand, such as plans. Past it, the
folder that was looked up longest ago is dropped."""
_KEY, _LAST_KEY = "slot/", "last slot"


@dataclass(eq=False, slots=True)
class Slot:
    number: int
    parent: "Slot | None"
    name: str
    lookups: int = 0
    """The kernel's references. A crash may leave this too high, which only keeps the slot."""
    children: dict[str, "Slot"] = field(default_factory=dict)
    node: Node | None = None
    series: Series | None = None
    names: FileNames | None = None
    used: float = 0.0
    """When a request or a report of the relay last named it, by the monotonic clock."""

    @property
    def inode(self) -> int:
        """The root has slot 0, and so the inode 1 that FUSE prescribes."""
        return self.number << SLOT_SHIFT | NAMED | 1

    @property
    def path(self) -> str:
        """The path within the mount, with a final slash."""
        return f"{self.parent.path}{self.name}/" if self.parent else ""

    def set_node(self, node: Node | None) -> None:
        self.node = node
        self.series = series = node.series if isinstance(node, Folder) else None
        if series is not None:
            naming = series.naming
            self.names = FileNames(
                naming.prefix, naming.digits, naming.suffix, series.in_subfolders
            )


class Inodes:
    def __init__(self, root: Folder, journal: Journal) -> None:
        self.slots = {0: Slot(0, None, "")}
        self.slots[0].set_node(root)
        self._journal = journal
        self._on_demand = OrderedDict[Slot, int]()
        self._weight = 0
        self._once = Once()
        saved = journal.items()
        self._last = int(saved.get(_LAST_KEY, b"0"))
        for number in sorted(int(key[len(_KEY) :]) for key in saved if key.startswith(_KEY)):
            parent, name, lookups = json.loads(saved[f"{_KEY}{number}"])
            self._add(number, self.slots[parent], name).lookups = lookups

    async def slot_of(self, inode: int) -> Slot:
        """Gives the inode's slot, after making its node again if that was dropped."""
        slot = self.slots[inode >> SLOT_SHIFT]
        slot.used = time.monotonic()
        if slot.node is None:
            await self._once.get(slot, lambda: slot.node, lambda: self._make_again(slot))
        return slot

    async def _make_again(self, slot: Slot) -> Node:
        assert slot.parent is not None
        parent = await self.slot_of(slot.parent.inode)
        if (node := await _child_node(parent, slot.name)) is None:
            raise MdsfsError(f"{slot.path!r} was there, and cannot be made again")
        self._give_node(slot, node)
        return node

    def file_now(self, inode: int) -> File | None:
        """Gives None if the inode is not a file, or if its node would have to be made again."""
        if (slot := self.slots.get(inode >> SLOT_SHIFT)) is None:
            return None
        if inode & KIND_MASK == FILE_KIND and slot.series is not None:
            return slot.series.file(inode & NUMBER_MASK)
        return slot.node if inode & KIND_MASK == NAMED and isinstance(slot.node, File) else None

    async def child(self, parent: Slot, name: str) -> Slot | None:
        """Finds a named node, and counts one lookup of it."""
        slot = parent.children.get(name)
        node = (slot and slot.node) or await _child_node(parent, name)
        # If the reader was killed during that wait, the kernel may have forgotten the parent.
        if node is None or parent.number not in self.slots:
            return None
        if (slot := parent.children.get(name)) is None:
            if self._last + 1 == MAX_SLOTS:
                raise MdsfsError("this mount has used up its inode numbers: mount again")
            self._last += 1
            self._journal.put(_LAST_KEY, b"%d" % self._last)
            slot = self._add(self._last, parent, name)
        self._give_node(slot, slot.node or node)
        self._count(slot, 1)
        return slot

    def forget(self, inode: int, lookups: int) -> None:
        slot = self.slots.get(inode >> SLOT_SHIFT)
        if inode & KIND_MASK == NAMED and slot is not None and slot.parent is not None:
            self._count(slot, -lookups)

    def drop_nodes(self, slot: Slot) -> None:
        """Frees the nodes in and below a slot. They are made again when they are needed."""
        _drop_nodes(slot, keep=None)

    def _add(self, number: int, parent: Slot, name: str) -> Slot:
        slot = self.slots[number] = parent.children[name] = Slot(number, parent, name)
        return slot

    def _count(self, slot: Slot, change: int) -> None:
        assert slot.parent is not None
        slot.lookups += change
        if slot.lookups > 0:
            record = json.dumps([slot.parent.number, slot.name, slot.lookups])
            self._journal.put(f"{_KEY}{slot.number}", record.encode())
            return
        # The kernel forgets a folder only after its contents, so any child left is stale.
        for child in list(slot.children.values()):
            self._count(child, -child.lookups)
        del self.slots[slot.number], slot.parent.children[slot.name]
        self._weight -= self._on_demand.pop(slot, 0)
        self._journal.delete(f"{_KEY}{slot.number}")

    def _give_node(self, slot: Slot, node: Node) -> None:
        slot.set_node(node)
        folder = slot.parent and slot.parent.node
        if isinstance(folder, Folder) and slot.name in folder.children:
            return
        self._weight -= self._on_demand.pop(slot, 0)
        self._on_demand[slot] = weight = node.weight if isinstance(node, Folder) else 1
        self._weight += weight
        while self._weight > MAX_ON_DEMAND and len(self._on_demand) > 1:
            oldest, weight = self._on_demand.popitem(last=False)
            self._weight -= weight
            _drop_nodes(oldest, keep=slot)


async def _child_node(parent: Slot, name: str) -> Node | None:
    folder = parent.node
    assert isinstance(folder, Folder)
    if name not in folder.children and folder.refresh:
        await folder.refresh()
    return folder.children.get(name) or folder.unlisted.get(name) or await folder.make_child(name)


def _drop_nodes(slot: Slot, keep: Slot | None) -> None:
    if slot is not keep:
        slot.set_node(None)
        for child in slot.children.values():
            _drop_nodes(child, keep)
