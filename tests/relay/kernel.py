"""Stands for the kernel and for the daemon, so that the relay's parts run with no mount."""

import itertools
import json
import mmap
import os
import threading
from array import array
from dataclasses import dataclass
from io import FileIO
from types import SimpleNamespace

import numpy as np

from mdsfs.fuse.piece_maps import encode
from mdsfs.options import Options
from mdsfs.relay import protocol
from mdsfs.relay.fill import filler
from mdsfs.relay.kernel import wire
from mdsfs.relay.router import Router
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
    fd = os.open(os.devnull, os.O_RDONLY)
    """It is always ready, so the router's poll returns at once."""

    def __init__(self):
        self.sent: list[Sent] = []
        self.inbox = []

    def read(self):
        return self.inbox.pop() if self.inbox else b""

    def send(self, *buffers):
        data = b"".join(buffers)
        length, code, unique = wire.REPLY.unpack_from(data)
        assert length == len(data)
        self.sent.append(Sent(code, unique, data[wire.REPLY.size :]))
        return True

    write = send

    def answers(self):
        return {sent.unique: sent.code for sent in self.sent}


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


class Relay:
    """The real router, between stand-ins for the kernel's caches, the fillers and the daemon.

    Its files are named `%010d.bin`. A fill is done when `fill` is called, by the real `Pusher`.
    """

    def __init__(self):
        self.device, self.counts, self.requests = FakeDevice(), new_counts(), 0
        self.names: dict[int, tuple[int, int, bool]] = {}
        """For each file's number, its node, its size, and whether the name is valid."""
        self.pages: dict[int, dict[int, bytes]] = {}
        self.orders, self.orders_done, self.pushed, self.forwarded = [], [], [], []
        self._lookups, self._reports, self._stores = {}, [], protocol.memory_file("stores")
        self.pusher = filler.Pusher(self._stores.fileno())
        fillers = SimpleNamespace(send=self._take_order, tick=lambda: None, busy_seconds=lambda: 0)
        self.router = Router(
            *(self.device, threading.Lock(), self.counts, wire.Appearance(0, 0, 0, 0, 0, 0, 0)),
            *(fillers, Options(), None, lambda: None),
            kernel_checks=True,
            skips_opens=True,
        )
        in_the_loop = SimpleNamespace(run=lambda work, done: done(work()))
        self.router._warm._workers_for = lambda _: in_the_loop
        self.router.connect(
            SimpleNamespace(
                send_request=lambda data: self.forwarded.append(data) or True,
                send=lambda kind, fields, payload: self._reports.append(payload),
            )
        )
        self.forwarded.clear()

    def lend(self, number, path):
        about = {"shard": number, "size": path.stat().st_size, "mtime": path.stat().st_mtime_ns}
        self.router.on_message(protocol.Message("lend", about, [FileIO(path)], b""))

    def describe(self, files, literal=b"", first=0, stride=1):
        """Each file is a list of pieces: a source, a start and a size."""
        pieces = [Pieces(np.array(rows), literal) for rows in files]
        encoded = encode(FilePieces.of_files(pieces).merged())
        fields = {
            **{"id": first, "inode": FIRST_FILE + first, "stride": stride, "path": "folder/"},
            **{"names": ["", 10, ".bin", True], "offset": 0, "file_size": 0},
            **{"shards": encoded.shards, "arrays": encoded.arrays},
        }
        file = protocol.payload_file(encoded.payload).detach()
        self.router.on_message(protocol.Message("table", fields, [file], b""))

    def bucket(self, number):
        return SLOT | protocol.BUCKET_KIND | number

    def ask(self, data):
        """Gives the answer's body, or None if there is none yet."""
        self.requests += 1
        self.device.inbox.append(data)
        self.router.serve()
        last = self.device.sent[-1:]
        return last[0].body if last and last[0].unique == unique_of(data) else None

    def ask_to_read(self, node, offset, size):
        self.ask(data := request(wire.READ, node, wire.READ_IN.pack(0, offset, size)))
        return unique_of(data)

    def read(self, node, offset, size):
        return self.ask(request(wire.READ, node, wire.READ_IN.pack(0, offset, size)))

    def read_file(self, number):
        """Reads as the kernel would. Gives None if a request was not answered at once."""
        if not self.names.get(number, [False])[-1]:
            bucket = self.bucket(number // protocol.BUCKET)
            if not (entry := self.ask(request(wire.LOOKUP, bucket, b"%010d.bin\0" % number))):
                return None
            self._link(number, wire.ENTRY.unpack(entry))
        node, size, _ = self.names[number]
        pages, offsets = self.pages.setdefault(node, {}), range(0, size, mmap.PAGESIZE)
        if missing := [offset for offset in offsets if offset not in pages]:
            wanted = missing[-1] + mmap.PAGESIZE - missing[0]
            if (content := self.read(node, missing[0], wanted)) is None:
                return None
            self._store(node, missing[0], content, size)
        return b"".join(map(pages.get, offsets))

    def forget(self, number):
        node = self.names.pop(number)[0]
        self.pages.pop(node, None)
        self.ask(request(wire.FORGET, node, wire.NUMBER.pack(self._lookups.pop(node))))

    def listing(self, bucket, offset):
        """One page of entries, as Linux 6.1 asks for. Gives each one's number, offset and entry."""
        asked = wire.READ_IN.pack(0, offset, 4096)
        body, found = self.ask(request(wire.READDIRPLUS, self.bucket(bucket), asked)), []
        for at in range(0, len(body), 168):
            entry = wire.ENTRY.unpack_from(body, at)
            inode, following, length, _ = wire.DIRECTORY_ENTRY.unpack_from(body, at + 128)
            assert body[at + 152 :][:length] == b"%010d.bin" % (inode - FIRST_FILE)
            assert entry[3] == inode and entry[5] == -(-entry[4] // 512)
            found.append((inode - FIRST_FILE, following, entry))
        return found

    def fill(self, before_pushing=lambda: None):
        while self.orders:
            order, fds, done = self.orders.pop(0)
            for name in order.get("drop", ()):
                self.pages.pop(self.names[int(name[:10])][0], None)
            if "drop" not in order:
                sizes = self._list(order, order["hide"])
                before_pushing()
                is_intact = self.pusher.push(order, fds)
                self._take_stores(sizes)
                if is_intact:
                    self._list(order, order["show"])
            self.orders_done.append(order)
            done(True)

    def reported(self):
        """The numbers of the files that the daemon is told the readers have come to."""
        self.router._report()
        numbers = []
        for head, _, pairs in (report.partition(b"\n") for report in self._reports):
            assert json.loads(head)
            reached = array("Q", pairs)
            for inode, files in zip(reached[::2], reached[1::2], strict=True):
                numbers += range(inode - FIRST_FILE, inode - FIRST_FILE + files)
        return numbers

    def _take_order(self, order, fds, done):
        return len(self.orders) < 2 and not self.orders.append((order, fds, done))

    def _list(self, order, offset):
        """Gives the size of each node that no reader can reach."""
        hidden = {}
        while entries := self.listing(int(order["path"][-6:]), offset):
            offset = entries[-1][1]
            for number, _, entry in entries:
                if entry[0]:
                    self._link(number, entry)
                    hidden |= {} if entry[1] else {entry[0]: entry[4]}
        return hidden

    def _link(self, number, entry):
        node, name_valid, _, _, size, *_ = entry
        if self.names.get(number, [node])[0] != node:
            self.forget(number)
        self.names[number] = node, size, bool(name_valid)
        self._lookups[node] = self._lookups.get(node, 0) + 1

    def _take_stores(self, hidden):
        self._stores.seek(0)
        stream, at, nodes = self._stores.readall(), 0, set()
        self._stores.truncate(self._stores.seek(0))
        while at < len(stream):
            length, code, unique, node, offset, size = filler._STORE.unpack_from(stream, at)
            assert (length, code, unique) == (40 + size, 4, 0)
            if at + length > len(stream):  # A mapped shard was emptied.
                break
            self._store(node, offset, stream[at + 40 : at + length], hidden[node])
            nodes.add(node)
            at += length
        self.pushed += nodes

    def _store(self, node, offset, content, file_size):
        """The kernel keeps only the pages that come whole."""
        assert offset % mmap.PAGESIZE == 0 and offset + len(content) <= file_size
        for at in range(0, len(content), mmap.PAGESIZE):
            page = content[at : at + mmap.PAGESIZE]
            if len(page) == mmap.PAGESIZE or offset + at + len(page) == file_size:
                self.pages.setdefault(node, {})[offset + at] = page
