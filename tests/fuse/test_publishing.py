"""With no mount, which piece maps and shards the daemon gives the relay, and takes back."""

import json
import os
import random
import socket
from array import array
from contextlib import suppress
from types import SimpleNamespace

import pytest
import trio
import trio.testing

from mdsfs.errors import MdsfsError
from mdsfs.fuse import publishing
from mdsfs.fuse.inodes import Inodes
from mdsfs.fuse.publishing import Publisher
from mdsfs.relay import protocol
from mdsfs.relay.protocol import FILE_KIND
from mdsfs.relay.warm.piece_maps import PieceMaps
from mdsfs.runtime.journal import MemoryJournal
from mdsfs.views.nodes import Constant, Folder, Naming, Series
from mdsfs.views.pieces import Extent, FilePieces, FileRun, Pieces

PER_SHARD, SHARDS = 100, 300
EXTENT = 16 << 20


class Samples(Series):
    """Each map describes the files of one shard."""

    def __init__(self):
        super().__init__(PER_SHARD * SHARDS, Naming(10, ".bin"), in_subfolders=True)
        self.described, self.reported, self.failure = [], [], None

    def file(self, number):
        return None

    def reading(self, numbers):
        self.reported += numbers

    async def describe(self, number):
        self.described.append(shard := number // PER_SHARD)
        await trio.lowlevel.checkpoint()
        if self.failure:
            raise self.failure
        files = FilePieces.of_files([Pieces.of_shard(shard, 0, 9)] * PER_SHARD)
        return FileRun(shard * PER_SHARD, 1, files)


class Archive(Constant):
    def size_now(self):
        return 10 * EXTENT

    async def size(self):
        return self.size_now()

    async def describe(self, offset):
        return Extent(offset - offset % EXTENT, Pieces.of_shard(offset // EXTENT, 0, EXTENT))


class Rig:
    """Stands for the shards, and passes the publisher's messages to the relay's own `PieceMaps`."""

    def __init__(self, nursery, daemon, relay, file):
        self.now, self.evicted, self.marked, self.on_drop = 0.0, set(), [], None
        self.samples, self.maps = Samples(), PieceMaps(1000)
        self._relay, self._file, self._nursery = relay, file, nursery
        root = Folder({"archive": Archive(b"")}, series=self.samples)
        self.inodes = Inodes(root, MemoryJournal())
        self.publisher = Publisher(self.inodes, self, daemon, nursery, lambda: self.now)

    def lend(self, number, on_drop):
        self.on_drop = on_drop
        if number not in self.evicted:
            return SimpleNamespace(fd=self._file.fileno(), size=9, mtime_ns=0)
        return None

    def mark_read(self, numbers):
        self.marked += numbers

    async def settle(self):
        """Gives the shards whose files the relay then has maps for."""
        while self._nursery.child_tasks:
            await trio.sleep(0.001)
        handlers = {"lend": self.maps.lend, "table": self.maps.add, "drop": self.maps.drop}
        with suppress(BlockingIOError):
            while message := protocol.receive(self._relay):
                handlers[message.kind](message)
        return [n for n in range(SHARDS) if self.maps.find_file(FILE_KIND | n * PER_SHARD)]

    async def miss(self, *numbers):
        for number in numbers:
            self.publisher.missed_file(FILE_KIND | number)
        return await self.settle()

    async def report(self, numbers=(), reads=(), in_order=False):
        inodes = [FILE_KIND | number for number in numbers]
        used = [self.maps.find_file(inode)[0].id for inode in inodes]
        streams = [[inodes[0], inodes[-1], 20]] if in_order else []
        head = json.dumps({"tables": list(dict.fromkeys(used)), "reads": reads, "streams": streams})
        reached = array("Q", [word for inode in inodes for word in (inode, 1)])
        self.publisher.on_report(
            protocol.Message("served", {}, [], head.encode() + b"\n" + reached.tobytes())
        )
        return await self.settle()


def with_rig(scenario):
    async def run():
        daemon, relay = socket.socketpair(type=socket.SOCK_SEQPACKET)
        relay.setblocking(False)
        with daemon, relay, open(os.devnull) as file:
            async with trio.open_nursery() as nursery:
                await scenario(Rig(nursery, daemon, relay, file))

    return lambda: trio.run(run)


@with_rig
async def test_misses_that_come_together_make_one_map(rig):
    assert await rig.miss(250, 251, 252) == rig.samples.described == [2]


@with_rig
async def test_a_reader_in_order_always_finds_its_map_and_leaves_few_behind(rig):
    await rig.miss(0)
    for first in range(0, 1000, 10):
        held = await rig.report(range(first, first + 10), in_order=True)
        assert (first + 10) // PER_SHARD in held and len(held) <= 4
    assert rig.samples.described == list(range(11))
    assert rig.samples.reported == list(range(1000))
    assert set(rig.marked) == set(range(10))


@with_rig
async def test_a_reader_that_jumps_gets_no_map_ahead_and_loses_none(rig):
    for shard in range(5):
        await rig.miss(shard * PER_SHARD)
    for numbers in [0], [490], [210, 470], [330], [450, 120, 495]:
        assert await rig.report(numbers) == list(range(5))


@with_rig
async def test_a_large_file_that_is_read_in_order_gets_its_ranges_ahead(rig):
    inode = (await rig.inodes.child(rig.inodes.slots[0], "archive")).inode

    def extents():
        return [n for n in range(10) if rig.maps.find_bytes(inode, n * EXTENT, 1)]

    rig.publisher.missed_read(inode, 0, 4096)
    await rig.settle()
    for offset in 9 << 20, 1 << 20, 14 << 20:
        await rig.report(reads=[[inode, offset, 4096, 4096]])
    assert extents() == [0]
    for offset in range(0, 5 * EXTENT, 1 << 20):
        await rig.report(reads=[[inode, offset, 1 << 20, 1 << 20]])
    assert extents() == [3, 4, 5, 6]


@with_rig
async def test_the_maps_of_an_evicted_shard_are_withdrawn_and_not_made_again(rig):
    await rig.miss(0)
    assert await rig.miss(100) == [0, 1]
    rig.evicted.add(0)
    rig.on_drop(0)
    assert await rig.miss(0) == [1]


@with_rig
async def test_a_map_that_the_relay_does_not_use_is_sent_again_after_a_while(rig):
    await rig.miss(0)
    rig.maps.clear()
    assert await rig.miss(1) == []
    rig.now += 6
    assert await rig.miss(2) == [0]


@with_rig
async def test_a_map_that_cannot_be_made_is_tried_again_after_a_pause(rig):
    rig.samples.failure = MdsfsError("a damaged shard")
    await rig.miss(0)
    rig.samples.failure = None
    assert await rig.miss(0) == []
    rig.now += 1
    assert await rig.miss(0) == [0]


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_MAPS", 3), ("MAX_LENT", 3), ("MAX_MAP_BYTES", 2000)]
)
def test_at_a_limit_the_map_that_was_used_longest_ago_goes(monkeypatch, limit, value):
    monkeypatch.setattr(publishing, limit, value)

    async def scenario(rig):
        for shard in 10, 20, 30:
            await rig.miss(shard * PER_SHARD)
        await rig.report([10 * PER_SHARD])
        assert await rig.miss(40 * PER_SHARD) == [10, 30, 40]

    with_rig(scenario)()


def test_random_reads_of_more_than_the_relay_holds_make_few_maps(monkeypatch):
    monkeypatch.setattr(publishing, "MAX_MAPS", 3)

    async def scenario(rig):
        rng = random.Random(1)
        for _ in range(200):
            await rig.miss(*rng.sample(range(rig.samples.count), 10))
        assert 3 < len(rig.samples.described) < 20

    with_rig(scenario)()
