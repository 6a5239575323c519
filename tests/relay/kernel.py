"""Stands for the kernel and for the daemon, so that the relay's parts run with no mount."""

import itertools
from dataclasses import dataclass

from mdsfs.relay.kernel import wire


@dataclass
class Sent:
    code: int
    """A negated errno, or a notification's code."""
    unique: int
    body: bytes


class FakeDevice(wire.Device):
    def __init__(self):
        self.sent: list[Sent] = []

    def send(self, *buffers):
        data = b"".join(buffers)
        length, code, unique = wire.REPLY.unpack_from(data)
        assert length == len(data)
        self.sent.append(Sent(code, unique, data[wire.REPLY.size :]))
        return True

    write = send

    def answers(self):
        return {sent.unique: sent.code for sent in self.sent if sent.unique}

    def notifications(self):
        return [sent.code for sent in self.sent if not sent.unique]


class ManualWorkers:
    """Does its jobs only when told to."""

    def __init__(self):
        self.jobs = []

    def run(self, work, done):
        self.jobs.append((work, done))

    def finish(self):
        while self.jobs:
            work, done = self.jobs.pop(0)
            done(work())


_uniques = itertools.count(2, 2)


def request(opcode, inode, body=b"", pid=0):
    head = wire.REQUEST.pack(wire.BODY + len(body), opcode, next(_uniques), inode, 0, 0, pid)
    return head + body


def unique_of(data):
    return wire.REQUEST.unpack_from(data)[2]


def reply_to(data, body=b""):
    return wire.REPLY.pack(wire.REPLY.size + len(body), 0, unique_of(data)) + body


def new_counts():
    return memoryview(bytearray(4096)).cast("Q")
