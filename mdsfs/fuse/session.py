"""Runs pyfuse3 on the socket from the relay."""

import socket

import pyfuse3

from mdsfs.fuse.operations import Operations

_SPARE_TASKS = 4
_MAX_TASKS = 1 << 16
"""Each waiting reader has a task, and one more than this would stall all the others."""


def attach(operations: Operations, requests: socket.socket) -> None:
    # libfuse takes such a path for a descriptor that someone else has mounted.
    pyfuse3.init(operations, f"/dev/fd/{requests.fileno()}", set())


async def answer_requests() -> None:
    await pyfuse3.main(_SPARE_TASKS, _MAX_TASKS)
