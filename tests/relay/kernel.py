"""Stands for the kernel and for the daemon, so that the relay's parts run with no mount."""

import itertools
import mmap
import os
from dataclasses import dataclass
from io import FileIO
from types import SimpleNamespace

import numpy as np

from mdsfs.fuse.piece_maps import encode
from mdsfs.relay import protocol
from mdsfs.relay.kernel import wire
from mdsfs.relay.kernel.forwarding import Forwarder
from mdsfs.relay.warm.answers import WarmReads
from mdsfs.relay.warm.copying import Copier
from mdsfs.relay.warm.page_cache import PageCache
from mdsfs.relay.warm.piece_maps import PieceMaps
from mdsfs.relay.warm.read_ahead import ReadAhead
from mdsfs.views.pieces import FilePieces, Pieces

SLOT = 5 << protocol.SLOT_SHIFT
FIRST_FILE = SLOT | protocol.FILE_KIND


@dataclass
class Sent:
    code: int
    """A negated errno, or a notification's code."""
    unique: int
    body: bytes


class FakeDevice(wire.Device):
    def __init__(self):
        self.sent: list[Sent] = []
        self.pages: dict[int, bytearray] = {}
        """What the page cache holds of each inode."""
        self.after_store = lambda: None

    def send_from(self, vector):
        """The real kernel follows the addresses, so that a bad one fails as it would on a mount."""
        with protocol.memory_file("device") as file:
            written = wire.Device(file.fileno()).send_from(vector)
            if written != sum(vector[1::2]):
                return -1
            self.send(os.pread(file.fileno(), written, 0))
        return written

    def send(self, *buffers):
        data = b"".join(buffers)
        length, code, unique = wire.REPLY.unpack_from(data)
        assert length == len(data)
        self.sent.append(Sent(code, unique, data[wire.REPLY.size :]))
        if not unique and code == wire.NOTIFY_INVAL_INODE:
            self.pages.pop(wire.INVALIDATE.unpack(data)[3], None)
        elif not unique:
            inode, offset, size = wire.STORE.unpack_from(data)[3:]
            content = self.pages.setdefault(inode, bytearray())
            assert offset % mmap.PAGESIZE == 0 and offset <= len(content)
            content[offset : offset + size] = data[wire.STORE.size :]
            self.after_store()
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


class WarmRelay:
    """The parts of the relay that serve from piece maps, joined as the router joins them."""

    def __init__(self, max_shards=100):
        device, counts, attributes = FakeDevice(), new_counts(), bytes(64)
        self.device, self.workers, self.forwarded, self.listed = device, ManualWorkers(), [], []
        self.copier, self.maps = Copier(device), PieceMaps(max_shards)
        self.pages = PageCache(device, self.copier, lambda _: self.workers, counts)
        self.ahead = ReadAhead(device, self.maps, self.pages, attributes, self.listed.append)
        self.forwarder = Forwarder(device, self.pages.open, counts, 60)
        self.forwarder.connect(lambda data: self.forwarded.append(data) or True, None)
        self.forwarded.clear()
        self.warm = WarmReads(
            *(device, counts, self.maps, self.copier, lambda _: self.workers, self.pages),
            *(self.ahead, attributes, self.forwarder),
        )

    def lend(self, number, path):
        about = {"shard": number, "size": path.stat().st_size, "mtime": path.stat().st_mtime_ns}
        self.maps.lend(SimpleNamespace(fields=about, files=[FileIO(path)]))

    def describe(self, files, literal=b"", first=0, stride=1):
        """Each file is a list of pieces: a source, a start and a size. Gives the map."""
        pieces = [Pieces(np.array(rows), literal) for rows in files]
        encoded = encode(FilePieces.of_files(pieces).merged())
        fields = {
            **{"id": first, "inode": FIRST_FILE + first, "stride": stride, "path": "folder/"},
            **{"names": ["", 10, ".bin", True], "offset": 0, "file_size": 0},
            **{"shards": encoded.shards, "arrays": encoded.arrays},
        }
        self.maps.add(protocol.Message("table", fields, [], encoded.payload))
        found = self.maps.find_file(FIRST_FILE + first)
        return found and found[0]

    def open(self, number):
        """Gives the request's id."""
        data = request(wire.OPEN, FIRST_FILE + number)
        self.warm.open(data, unique_of(data), FIRST_FILE + number)
        return unique_of(data)

    def cached(self, number):
        return self.device.pages.get(FIRST_FILE + number)
