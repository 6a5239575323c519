"""Tells a folder that is being made on demand who asks for it, and how its siblings are used."""

import json
import math
import socket
from dataclasses import dataclass
from itertools import count

import trio

from mdsfs.fuse.inodes import Inodes, Slot
from mdsfs.relay import protocol

_ASK_AGAIN_SECONDS = 1.0
"""The relay drops a message that does not fit into the socket."""


class OpenSlots:
    """Asks the relay which slots have open files, since the daemon is not told of each close."""

    def __init__(self, relay: socket.socket) -> None:
        self._relay = relay
        self._ids = count()
        self._waiting: dict[int, trio.MemorySendChannel[set[int]]] = {}

    async def ask(self) -> set[int]:
        number = next(self._ids)
        self._waiting[number], answers = trio.open_memory_channel[set[int]](math.inf)
        try:
            while True:
                protocol.send(self._relay, "handles", {"id": number})
                with trio.move_on_after(_ASK_AGAIN_SECONDS):
                    return await answers.receive()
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
            if slot.number in open_slots:
                return math.inf
            return max([slot.used, *map(last_use, slot.children.values())])

        return {name: last_use(slot) for name, slot in self._siblings().items()}

    def drop_sibling(self, name: str) -> None:
        self._inodes.drop_nodes(self._siblings()[name])

    def _siblings(self) -> dict[str, Slot]:
        return self._inodes.slots[self._parent_inode >> protocol.SLOT_SHIFT].children
