"""Tells a folder that is being made on demand who asks for it, and how its siblings are used."""

from dataclasses import dataclass

from mdsfs.fuse.inodes import Inodes, Slot
from mdsfs.relay import protocol


@dataclass(slots=True)
class KernelLookup:
    """The `Lookup` of views/nodes.py."""

    uid: int
    gid: int
    pid: int
    _parent_inode: int
    _inodes: Inodes

    def sibling_uses(self) -> dict[str, float]:
        def last_use(slot: Slot) -> float:
            return max([slot.used, *map(last_use, slot.children.values())])

        return {name: last_use(slot) for name, slot in self._siblings().items()}

    def drop_sibling(self, name: str) -> None:
        self._inodes.drop_nodes(self._siblings()[name])

    def _siblings(self) -> dict[str, Slot]:
        return self._inodes.slots[self._parent_inode >> protocol.SLOT_SHIFT].children
