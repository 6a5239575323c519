"""The patches that tests give to real daemons and relays: see `patching.py`.

Each imports only what it changes, since a relay must not load the daemon's libraries. A process
runs in the folder that holds its mount point.
"""

import os
import sys
import time
from dataclasses import replace
from pathlib import Path


def count_requests():
    from mdsfs.fuse.operations import Operations

    fd = os.open("requests", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def counted(real):
        return lambda *arguments: os.write(fd, b".") and real(*arguments)

    for name in "lookup", "getattr", "read":
        setattr(Operations, name, counted(getattr(Operations, name)))


def note_positions():
    from mdsfs.prefetch.lanes import LanePrefetcher

    real, folder = LanePrefetcher.reading, Path.cwd()

    def reading(self, plan, positions):
        real(self, plan, positions)
        for position in positions:
            (folder / f"heard-{position}").touch()

    LanePrefetcher.reading = reading


def crash_on_poison():
    from mdsfs.fuse.operations import Operations

    real = Operations.lookup

    def lookup(self, parent, name, context):
        return os._exit(70) if name == b"poison" else real(self, parent, name, context)

    Operations.lookup = lookup


def spin_on_spin():
    import trio

    from mdsfs.fuse.operations import Operations

    real = Operations.lookup

    async def lookup(self, parent, name, context):
        while name == b"spin":
            await trio.lowlevel.checkpoint()
        return await real(self, parent, name, context)

    Operations.lookup = lookup


def lack_trio():
    sys.modules["trio"] = None


def send_no_piece_maps():
    from mdsfs.fuse.publishing import Publisher

    Publisher._start = lambda *_: False


def never_be_busy():
    from mdsfs.watch.status import Totals

    Totals.busy = 0


def check_no_checksums():
    from mdsfs.stores import checksums

    checksums.stated_checksum = lambda *_, **__: None


def give_all_sources_one_version():
    from mdsfs.dataset import joined

    real = joined._digest
    joined._digest = lambda words: real(words if len(words[0]) == 32 else [words[0], "a version"])


def rename_parquet_columns():
    from mdsfs.views.parquet import maker

    real = maker.parquet_columns
    maker.parquet_columns = lambda columns: [replace(c, name=c.name + "2") for c in real(columns)]


def hold_lists(gate: Path):
    """Reading a list makes `gate`, and waits for it to go."""
    from mdsfs.views.derived import lists

    real = lists.load_list

    def load_list(*args):
        gate.touch()
        while gate.exists():
            time.sleep(0.01)
        return real(*args)

    lists.load_list = load_list


def hold_row_counts(counted: Path, go: Path):
    """Each count for fit=best adds a word to `counted`, and waits for `go`."""
    from mdsfs.views.derived import documents

    real = documents.count_rows

    def count_rows(*args):
        with counted.open("a") as file:
            file.write("once")
        while not go.exists():
            time.sleep(0.01)
        return real(*args)

    documents.count_rows = count_rows


def stall_shard_1(switch: Path, waiting: Path):
    """While `switch` exists, a read of that shard's file blocks, and makes `waiting`."""
    from mdsfs.fuse.publishing import Publisher

    real_pread, real_preadv = os.pread, os.preadv

    def is_stalled(fd):
        return os.readlink(f"/proc/self/fd/{fd}").endswith("-000001.shard") and switch.exists()

    def pread(fd, *args):
        while is_stalled(fd):
            waiting.touch()
            time.sleep(0.01)
        return real_pread(fd, *args)

    def preadv(fd, *args):
        if is_stalled(fd):
            raise BlockingIOError
        return real_preadv(fd, *args)

    os.pread, os.preadv = pread, preadv
    Publisher._missed = lambda *args: None  # With no tables, the daemon does every read.


def serve_no_socket():
    import trio

    from mdsfs.direct.server import DirectServer

    DirectServer.serve = lambda _: trio.sleep(0)


def lend_no_files():
    from mdsfs.direct import server

    server.open_for = lambda *_: None


def put_pieces_past_the_end():
    from mdsfs.direct import tables

    real = tables.make_table

    def make_table(*given):
        table = real(*given)
        table.pieces[:, 1] += 1 << 30
        return table

    tables.make_table = make_table


def answer_with_a_wrong_secret():
    from mdsfs.views.batches.access import DirectAccess

    real = DirectAccess.redeem
    DirectAccess.redeem = lambda *given: (real(*given)[0], b"0" * 32)


def read_synchronously():
    """The relay takes the kernel for an older one."""
    from mdsfs.relay.kernel import handshake

    handshake.holds_inodes_while_reading = lambda release: False


def limit_fillers(count: int):
    from mdsfs.relay.process import fillers

    fillers.most_fillers = lambda: count


def see_cores(count: int):
    os.sched_getaffinity = lambda _: set(range(count))


def break_the_device(switch: Path):
    from mdsfs.relay.kernel import wire

    real = wire.Device.read

    def read(self):
        if switch.exists():
            self.fd = os.open("/", os.O_RDONLY)
        return real(self)

    wire.Device.read, wire._READ_ATTEMPTS = read, 3


def copy_slowly():
    from mdsfs.relay.warm.answers import WarmReads

    real = WarmReads._send_from_worker

    def send(self, *arguments):
        until = time.monotonic() + 0.2
        while time.monotonic() < until:
            os.urandom(1 << 20)  # Like a copy, this holds no GIL.
        return real(self, *arguments)

    WarmReads._send_from_worker = send
