"""With no mount, which names and files the relay gives the kernel ahead of a reader."""

import random

import pytest

from mdsfs.relay.kernel import wire
from mdsfs.relay.protocol import BUCKET, BUCKET_KIND, LARGE, LITERAL, PUSH_LIMIT, ZEROS
from tests.relay.kernel import FIRST_FILE, SLOT, WarmRelay, request, unique_of

SMALL = 100


class Folder(WarmRelay):
    def add(self, count, size, first=0, stride=1):
        self.describe([[(LITERAL, 0, size)]] * count, bytes(size), first, stride)
        return self

    def read(self, *numbers):
        """Gives the other files that were pushed meanwhile."""
        self.device.sent.clear()
        for number in numbers:
            self.open(number)
            self.workers.finish()
            self.pages.release(FIRST_FILE + number)
            self.workers.finish()
        return [number for number in self.pushed() if number not in numbers]

    def pushed(self):
        stores = [sent.body for sent in self.device.sent if sent.code == wire.NOTIFY_STORE]
        return [wire.NUMBER.unpack_from(body)[0] - FIRST_FILE for body in stores]

    def listing(self, bucket=0, room=4096):
        """Gives the number and the size of each file that the lister is told of."""
        inode, found, entry = SLOT | BUCKET_KIND | bucket, [], wire.listed_entry(14)
        while True:
            data = request(wire.READDIRPLUS, inode, wire.READ_IN.pack(inode, len(found), room))
            self.ahead.list_names(data, unique_of(data), inode)
            if not (body := self.device.sent[-1].body):
                return found
            assert len(body) <= room
            for file, _, _, _, size, *_, name in entry.iter_unpack(body):
                assert name.rstrip(b"\0") == b"%010d.bin" % (file - FIRST_FILE)
                found.append((file - FIRST_FILE, size))


def test_a_reader_in_order_gets_each_name_once_and_before_it_asks():
    folder, names = Folder().add(1000, SMALL), []
    assert folder.read(0) == folder.listed == []
    for number in range(1, 999):
        assert folder.read(number) == [number + 1]
        names += folder.listing()
        assert names[-1][0] >= min(999, number + 100)
    assert names == [(number, SMALL) for number in range(2, 1000)]
    assert len(folder.listed) <= 3


@pytest.mark.parametrize("size", [SMALL, LARGE + 1])
def test_a_random_reader_gets_nothing_ahead(size):
    folder = Folder().add(1000, size)
    assert folder.read(*random.Random(1).sample(range(0, 1000, 2), 60)) == folder.listed == []


def test_each_lane_is_followed_by_itself_and_across_buckets():
    folder, start = Folder(), BUCKET - 12
    for lane in range(3):
        folder.add(6, LARGE + 1, first=start + lane, stride=3)
    assert folder.read(start, start + 1, start + 2) == []
    assert folder.read(start + 4) == [start + 7, start + 10]
    assert folder.listed == ["folder/000000", "folder/000001"]
    names = [[number - start for number, _ in folder.listing(bucket)] for bucket in (0, 1)]
    assert names == [[7, 10], [13, 16]]


def test_large_files_are_pushed_ahead_into_the_next_map():
    folder = Folder().add(3, LARGE + 1).add(5, LARGE + 1, first=3)
    assert folder.read(0, 1) == [2, 3]
    assert [number for number, _ in folder.listing()] == list(range(2, 8))
    assert folder.read(2, 3) == [4, 5]


def test_workers_that_overtake_each_other_have_each_file_pushed_once():
    folder = Folder().add(12, LARGE + 1)
    folder.read(0, 2, 1, 4, 3, 5, 8, 7, 6, 9, 11, 10)
    assert sorted(folder.pushed()) == list(range(12))
    assert folder.listed


def test_a_file_that_is_open_or_too_large_is_not_pushed_ahead():
    folder = Folder()
    folder.describe([[(ZEROS, 0, size)] for size in [LARGE + 1] * 3 + [PUSH_LIMIT + 1]])
    folder.pages.open(1, FIRST_FILE + 2)
    assert folder.read(0, 1) == [] and folder.listed
