"""Inode numbers, with no state for a sample or a bucket.

    | slot: 27 bits | kind: 2 bits | number: 34 bits |

Each named node that the kernel holds has a slot, and no slot is ever used twice. The buckets and
the files of a folder's series are numbers under that folder's slot. The kernel forgets a folder
only after all that is below it, so counting its lookups of the named nodes is enough.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count
from os import fsencode

from mdsfs.views.nodes import Folder, Node, Series

SLOT_SHIFT = 36
NAMED, BUCKET_KIND, FILE_KIND = (kind << 34 for kind in range(3))
KIND_MASK = 3 << 34
NUMBER_MASK = (1 << 34) - 1

MAX_ON_DEMAND = 1024
"""Past so many plans and batch sizes, the kernel is asked to forget the oldest."""


@dataclass(eq=False, slots=True)
class Slot:
    number: int
    node: Node
    parent: "Slot | None"
    name: str
    lookups: int = 0
    children: dict[str, "Slot"] = field(default_factory=dict)
    series: Series | None = None
    pattern: bytes = b""
    """Spells the names of the series, by the % operator."""
    digits: slice = field(default_factory=lambda: slice(0))
    """Where in such a name the number stands."""

    def __post_init__(self) -> None:
        if isinstance(self.node, Folder) and self.node.series is not None:
            self.series = self.node.series
            naming = self.series.naming
            prefix, suffix = fsencode(naming.prefix), fsencode(naming.suffix)
            number = b"%%0%dd" % naming.digits
            self.pattern = prefix.replace(b"%", b"%%") + number + suffix.replace(b"%", b"%%")
            self.digits = slice(len(prefix), len(prefix) + naming.digits)

    @property
    def inode(self) -> int:
        """The root's, in slot 0, is the 1 that FUSE prescribes."""
        return self.number << SLOT_SHIFT | NAMED | 1

    def number_of(self, name: bytes) -> int | None:
        """The number in the series that this name is the one spelling of."""
        digits = name[self.digits]
        if self.series is None or not digits.isdigit():
            return None
        number = int(digits)
        return number if number < self.series.count and name == self.pattern % number else None


class Inodes:
    def __init__(self, root: Folder) -> None:
        self.slots = {0: Slot(0, root, None, "")}
        self._numbers = count(1)
        self._on_demand: OrderedDict[Slot, None] = OrderedDict()

    def child(self, parent: Slot, name: str, on_demand: Folder | None = None) -> Slot | None:
        """Find a named node, or take the one made on demand, and count one lookup of it."""
        slot = parent.children.get(name)
        folder = parent.node
        assert isinstance(folder, Folder)
        node = folder.children.get(name)
        if slot is None:
            made = node or on_demand
            if made is None:
                return None
            slot = parent.children[name] = Slot(next(self._numbers), made, parent, name)
            self.slots[slot.number] = slot
        if node is None:
            self._on_demand[slot] = None
            self._on_demand.move_to_end(slot)
        slot.lookups += 1
        return slot

    def surplus(self) -> Slot | None:
        """A folder that the kernel should forget. Open files below it go on working."""
        if len(self._on_demand) <= MAX_ON_DEMAND:
            return None
        return self._on_demand.popitem(last=False)[0]

    def forget(self, inode: int, lookups: int) -> None:
        slot = self.slots.get(inode >> SLOT_SHIFT)
        if inode & KIND_MASK != NAMED or slot is None or slot.parent is None:
            return
        slot.lookups -= lookups
        if slot.lookups <= 0:
            del self.slots[slot.number], slot.parent.children[slot.name]
            self._on_demand.pop(slot, None)
