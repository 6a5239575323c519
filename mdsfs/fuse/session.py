"""Listens to the relay: pyfuse3 reads the requests on one socket, and we read the other."""

import logging
import socket
from collections.abc import Callable, Mapping

import pyfuse3
import trio

from mdsfs.fuse.operations import Operations
from mdsfs.relay.protocol import Message, receive

log = logging.getLogger(__name__)

_SPARE_TASKS = 4
_MAX_TASKS = 1 << 16
"""Each waiting reader takes a task. Once all are taken, every other reader has to wait too."""


def attach(operations: Operations, requests: socket.socket) -> None:
    # libfuse takes such a path for a descriptor that someone else has mounted.
    pyfuse3.init(operations, f"/dev/fd/{requests.fileno()}", set())


async def answer_requests() -> None:
    await pyfuse3.main(_SPARE_TASKS, _MAX_TASKS)


async def follow_relay(
    messages: socket.socket, handlers: Mapping[str, Callable[[Message], None]]
) -> None:
    """Gives each message to the handler for its kind. Returns when the relay has gone."""
    while True:
        await trio.lowlevel.wait_readable(messages)
        if not isinstance(message := receive(messages), Message):
            return
        try:
            if handler := handlers.get(message.kind):
                handler(message)
        except Exception:
            log.exception("A message from the relay could not be handled.")
