"""Tells a folder that is being made on demand who asks for it, and how its siblings are used."""

import json
import math
import socket
from dataclasses import dataclass
from itertools import count

import trio

from mdsfs.fuse.inodes import Inodes, Slot
from mdsfs.relay import protocol

_ANSWER_SECONDS = 3.0
"""An older relay never says which files are open."""


class OpenSlots:
    """Asks the relay which slots have open files, since the daemon is not told of each close."""

    def __init__(self, relay: socket.socket) -> None:
        self._relay = relay
        self._ids = count()
        self._waiting: dict[int, trio.MemorySendChannel[set[int]]] = {}

    async def ask(self) -> set[int] | None:
        """Returns None if the relay does not answer."""
        number = next(self._ids)
        self._waiting[number], answers = trio.open_memory_channel[set[int]](1)
        try:
            protocol.send(self._relay, "handles", {"id": number})
            with trio.move_on_after(_ANSWER_SECONDS):
                return await answers.receive()
            return None
        finally:
            del self._waiting[number]

    def on_answer(self, message: protocol.Message) -> None:
        if (waiting := self._waiting.get(message.fields["id"])) is not None:
            waiting.send_nowait(set(json.loads(message.payload())))


@dataclass(slots=True)
class KernelLookup:
    """The `Lookup` of views/nodes.py."""

    uid: int
    gid: int
    pid: int
    _parent_inode: int
    _inodes: Inodes
    _open_slots: OpenSlots

    async def sibling_uses(self) -> dict[str, float]:
        open_slots = await self._open_slots.ask()

        def last_use(slot: Slot) -> float:
            # If the relay does not say, any folder that the kernel remembers may have open files.
            if open_slots is None or slot.number in open_slots:
                return math.inf
            return max([slot.used, *map(last_use, slot.children.values())])

        return {name: last_use(slot) for name, slot in self._siblings().items()}

    def drop_sibling(self, name: str) -> None:
        self._inodes.drop_nodes(self._siblings()[name])

    def _siblings(self) -> dict[str, Slot]:
        return self._inodes.slots[self._parent_inode >> protocol.SLOT_SHIFT].children
