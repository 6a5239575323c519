"""The adapter's logic, with no kernel."""

import errno
from types import SimpleNamespace

import pytest
import trio
from pyfuse3 import FUSEError

from mdsfs.fuse.attributes import PLACEHOLDER
from mdsfs.fuse.inodes import MAX_ON_DEMAND, Inodes
from mdsfs.fuse.interrupts import Interrupts
from mdsfs.fuse.operations import Operations
from mdsfs.options import Options
from mdsfs.views.nodes import Constant, Folder
from mdsfs.watch.counters import Counters

ROOT = 1
CONTEXT = SimpleNamespace(pid=0)


class Cold(Constant):
    def size_now(self):
        return None

    async def size(self):
        return super().size_now()

    async def open(self):
        return None


class Short(Cold):
    async def read(self, offset, size):
        return b"?"


class Buggy(Cold):
    async def size(self):
        raise KeyError("a bug")


def call(method, *args):
    return trio.run(method, *args)


def serving(**children):
    opened = SimpleNamespace(
        counters=Counters(), options=Options(), dataset=SimpleNamespace(modified=0)
    )
    return Operations(Folder(children), opened, None, Interrupts())


def test_a_placeholder_is_never_cached_and_never_given_for_an_open_file():
    operations = serving(cold=Cold(b"12345"))
    entry = call(operations.lookup, ROOT, b"cold", CONTEXT)
    assert (entry.st_size, entry.attr_timeout) == (PLACEHOLDER, 0)
    inode = entry.st_ino
    assert call(operations.getattr, inode, CONTEXT).st_size == 5
    handle = call(operations.open, inode, 0, CONTEXT).fh
    assert call(operations.lookup, ROOT, b"cold", CONTEXT).st_size == 5
    assert call(operations.read, handle, 3, 100) == b"45"


def test_a_bug_or_a_short_answer_in_a_view_is_eio():
    operations = serving(short=Short(b"12345"), buggy=Buggy(b""))
    short = call(operations.lookup, ROOT, b"short", CONTEXT).st_ino
    buggy = call(operations.lookup, ROOT, b"buggy", CONTEXT).st_ino
    handle = call(operations.open, short, 0, CONTEXT).fh
    for request in [(operations.read, handle, 0, 5), (operations.getattr, buggy, CONTEXT)]:
        with pytest.raises(FUSEError) as failure:
            call(*request)
        assert failure.value.errno == errno.EIO


def test_an_inode_lasts_while_the_kernel_holds_it_and_is_never_used_again():
    inodes = Inodes(Folder())
    root = inodes.slots[0]
    first = inodes.child(root, "a", Folder())
    assert inodes.child(root, "a") is first
    inodes.forget(first.inode, 1)
    assert first.number in inodes.slots
    inodes.forget(first.inode, 1)
    assert list(inodes.slots) == [0]
    assert inodes.child(root, "b", Folder()).inode != first.inode


def test_the_folder_longest_unused_is_the_surplus_one():
    inodes = Inodes(Folder())
    for name in [*range(MAX_ON_DEMAND), 0]:
        inodes.child(inodes.slots[0], str(name), Folder())
    assert inodes.surplus() is None
    inodes.child(inodes.slots[0], "one more", Folder())
    assert inodes.surplus().name == "1"
