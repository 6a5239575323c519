"""A bare client of the direct socket, which can also misbehave."""

import array
import json
import os
import socket
from pathlib import Path


def grant(folder) -> dict:
    return json.loads(Path(folder, ".direct").read_bytes())


def connect(name: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(60)
    connection.connect(f"\0{name}")
    return connection


def answer(connection: socket.socket, message: bytes) -> tuple[bytes, list[int]]:
    """The answer is empty if the daemon has closed the connection."""
    try:
        connection.send(message)
        return socket.recv_fds(connection, 1 << 16, 253)[:2]
    except ConnectionError:
        return b"", []


def admitted(folder) -> socket.socket:
    given = grant(folder)
    connection = connect(given["socket"])
    assert answer(connection, given["loader"].encode())[0] == given["daemon"].encode()
    return connection


def request(*batches, reached=0, waits=False, held=(), room=1 << 30) -> bytes:
    words = [reached, waits, room, room, len(held), *held]
    for batch in batches:
        for number, span in enumerate(batch, 1):
            words += [*span, number == len(batch)]
    return array.array("q", words).tobytes()


def first_shard(folder) -> int | None:
    """The descriptor that is lent for the folder's first sample."""
    with admitted(folder) as connection:
        _, descriptors = answer(connection, request([[0, 0, 1]]))
    if descriptors:
        os.close(descriptors.pop(0))
    return descriptors[0] if descriptors else None


def can_write(fd: int) -> bool:
    try:
        os.close(os.open(f"/proc/self/fd/{fd}", os.O_RDWR))
    except OSError:
        return False
    return True
