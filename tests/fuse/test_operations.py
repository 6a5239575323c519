"""The adapter's logic, with no kernel."""

import errno
import socket
from types import SimpleNamespace

import pytest
import trio
from pyfuse3 import FUSEError

from mdsfs.fuse.attributes import PLACEHOLDER
from mdsfs.fuse.inodes import MAX_ON_DEMAND, Inodes
from mdsfs.fuse.operations import Operations
from mdsfs.fuse.publishing import Publisher
from mdsfs.relay.kernel.wire import ROOT, Appearance
from mdsfs.runtime.journal import MemoryJournal
from mdsfs.views.nodes import Constant, Folder, Live
from mdsfs.watch.counters import Counters

CONTEXT = SimpleNamespace(uid=0, gid=0, pid=0)


class Cold(Constant):
    def size_now(self):
        return None

    async def size(self):
        return Constant.size_now(self)


class Short(Cold):
    async def read(self, offset, size):
        return b"?"


class Buggy(Cold):
    async def size(self):
        raise KeyError("a bug")


def call(method, *args):
    return trio.run(method, *args)


def serving(journal=None, **children):
    appearance, relay = Appearance(0, 0, 0o444, 0o555, 0, 0, 0), socket.socket(socket.AF_UNIX)
    journal = journal or MemoryJournal()
    inodes = Inodes(Folder(children), journal)
    return Operations(
        inodes, Publisher(inodes, None, relay, None), None, Counters(), appearance, journal, relay
    )


def endless_folder(name=""):
    return Folder({"name": Constant(name.encode())}, on_demand=endless_folder)


def test_a_placeholder_is_never_cached():
    operations = serving(cold=Cold(b"12345"))
    entry = call(operations.lookup, ROOT, b"cold", CONTEXT)
    assert (entry.st_size, entry.attr_timeout) == (PLACEHOLDER, 0)
    inode = entry.st_ino
    assert call(operations.getattr, inode, CONTEXT).st_size == 5
    assert call(operations.read, inode, 3, 100) == b"45"


def test_a_bug_or_a_short_answer_in_a_view_is_eio():
    operations = serving(short=Short(b"12345"), buggy=Buggy(b""))
    short = call(operations.lookup, ROOT, b"short", CONTEXT).st_ino
    buggy = call(operations.lookup, ROOT, b"buggy", CONTEXT).st_ino
    for request in [(operations.read, short, 0, 5), (operations.getattr, buggy, CONTEXT)]:
        with pytest.raises(FUSEError) as failure:
            call(*request)
        assert failure.value.errno == errno.EIO


def test_the_next_daemon_reads_this_ones_files_and_snapshots_until_they_are_forgotten():
    journal = MemoryJournal()
    first = serving(journal, cold=Cold(b"12345"), live=Live(lambda: b"then"))
    inodes = [call(first.lookup, ROOT, name, CONTEXT).st_ino for name in (b"live", b"cold")]
    second = serving(journal, cold=Cold(b"12345"), live=Live(lambda: b"now"))
    assert [call(second.read, inode, 0, 4) for inode in inodes] == [b"then", b"1234"]
    call(second.forget, [(inodes[0], 1)])
    assert not [key for key in journal.items() if key.startswith("snapshot")]


def test_an_inode_lasts_while_the_kernel_holds_it_and_is_never_used_again():
    journal = MemoryJournal()
    inodes = Inodes(endless_folder(), journal)
    first = call(inodes.child, inodes.slots[0], "a")
    assert call(inodes.child, inodes.slots[0], "a") is first
    inodes.forget(first.inode, 1)
    inodes = Inodes(endless_folder(), journal)
    assert first.number in inodes.slots
    inodes.forget(first.inode, 1)
    inodes = Inodes(endless_folder(), journal)
    assert list(inodes.slots) == [0]
    assert call(inodes.child, inodes.slots[0], "b").inode != first.inode


def test_no_slot_is_made_below_one_that_was_forgotten_during_the_lookup():
    async def slow_folder(name):
        inodes.forget(parent.inode, 1)
        return Folder()

    journal = MemoryJournal()
    root = Folder({"parent": Folder(on_demand=slow_folder)})
    inodes = Inodes(root, journal)
    parent = call(inodes.child, inodes.slots[0], "parent")
    assert call(inodes.child, parent, "child") is None
    assert list(Inodes(root, journal).slots) == [0]


def test_the_folder_longest_unused_is_dropped_and_made_again_when_it_is_needed():
    async def scenario():
        inodes = Inodes(endless_folder(), MemoryJournal())
        root = inodes.slots[0]
        for name in [*range(MAX_ON_DEMAND), 0]:
            await inodes.child(root, str(name))
        file = await inodes.child(root.children["1"], "name")
        await inodes.child(root, "one more")
        assert [slot.path for slot in inodes.slots.values() if not slot.node] == ["1/", "1/name/"]
        assert await (await inodes.slot_of(file.inode)).node.read(0, 9) == b"1"

    trio.run(scenario)
