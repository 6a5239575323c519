"""With no mount, which files the relay has filled ahead of its readers, and which it never does."""

import random

import pytest

from mdsfs.relay.fill import fills, streams
from mdsfs.relay.kernel import handshake, wire
from mdsfs.relay.protocol import (
    BUCKET,
    LARGE,
    LITERAL,
    MAX_FILLED_BYTES,
    OPENS,
    SERVED_BYTES,
    ZEROS,
)
from tests.relay.kernel import FIRST_FILE, Relay, request

SMALL = 100
CONTENT = random.Random(0).randbytes(4 * LARGE)


class Folder(Relay):
    def add(self, count, size=SMALL, first=0, stride=1):
        numbers = range(first, first + count * stride, stride)
        self.describe([[(LITERAL, n % LARGE, size)] for n in numbers], CONTENT, first, stride)
        self.size = size
        return self

    def read_all(self, numbers):
        """Gives those whose reads the relay heard of."""
        heard = []
        for number in numbers:
            before = self.requests
            assert self.read_file(number) == CONTENT[number % LARGE :][: self.size]
            heard += [number] * (self.requests != before)
            self.fill()
        return heard

    def filled(self):
        return sum(order.get("count", 0) for order in self.orders_done)

    def dropped(self):
        return [int(name[:10]) for order in self.orders_done for name in order.get("drop", ())]


def in_turns(count, workers, batch, rng):
    """The order in which a data loader's workers might come to the files."""
    batches = [list(range(start, start + batch)) for start in range(0, count, batch)]
    while batches:
        yield (chosen := rng.choice(batches[:workers])).pop(0)
        if not chosen:
            batches.remove(chosen)


def test_a_reader_in_order_is_hardly_heard_and_all_its_files_are_counted_and_reported():
    folder = Folder().add(15_000)
    heard = folder.read_all(range(15_000))
    assert len(heard) < 200 and folder.filled() == 15_000 - 16
    assert (folder.counts[OPENS], folder.counts[SERVED_BYTES]) == (15_000, 15_000 * SMALL)
    assert folder.reported() == list(range(15_000))


@pytest.mark.parametrize(("workers", "batch"), [(2, 256), (12, 256), (8, 4)])
def test_workers_that_take_batches_in_turn_have_each_file_filled_once(workers, batch):
    folder = Folder().add(20_480)
    heard = folder.read_all(in_turns(20_480, workers, batch, random.Random(workers)))
    assert len(heard) < 1000 and 19_500 < folder.filled() <= 20_480


@pytest.mark.parametrize(("count", "size"), [(3000, SMALL), (400, LARGE + 1)])
def test_nothing_is_filled_for_a_reader_that_jumps_or_goes_backwards(count, size):
    folder = Folder().add(count, size)
    folder.read_all(random.Random(1).sample(range(count), count * 3 // 4))
    folder.read_all(range(count - 1, -1, -1))
    assert not folder.orders_done


def test_workers_that_take_large_files_in_turn_have_them_filled():
    folder = Folder().add(1000, LARGE + 1)
    assert len(folder.read_all(in_turns(1000, 4, 1, random.Random(1)))) < 200


def test_only_the_lanes_that_are_read_are_filled_and_across_buckets_and_maps():
    folder, start = Folder(), BUCKET - 601
    for lane in range(3):
        folder.add(300, first=start + lane, stride=3).add(300, first=start + 900 + lane, stride=3)
    lane = range(start + 1, start + 1800, 3)
    assert len(folder.read_all(lane)) < 120
    assert sorted(folder.names) == list(lane)


def test_a_stream_that_has_come_to_the_last_map_goes_on_when_the_next_arrives():
    folder = Folder().add(500)
    folder.read_all(range(490))
    folder.add(500, first=500).fill()
    assert set(range(500, 1000)) <= set(folder.names)


def test_a_slow_reader_is_heard_at_each_file_and_has_few_ahead():
    folder = Folder().add(5000)
    folder.read_all(range(16))
    for number in range(16, 200):
        folder.router.each_second()
        assert folder.read_all([number]) == [number] or number < 100
    assert max(folder.names) < 230


def test_large_files_are_filled_and_kept_only_up_to_their_share_of_memory(monkeypatch):
    monkeypatch.setattr("mdsfs.relay.router.cgroup_memory_limit", lambda: 8 * 100 * 2 * LARGE)
    folder = Folder().add(1000, 2 * LARGE)
    for number in range(1000):
        folder.read_all([number])
        assert max(folder.names) <= number + 100
        assert max(folder.dropped(), default=0) <= max(0, number - 60)
    assert sorted(folder.dropped())[:850] == list(range(4, 854))


def test_large_files_stay_from_their_second_reading(monkeypatch):
    monkeypatch.setattr("mdsfs.relay.router.MAX_BYTES_AHEAD", 100 * 2 * LARGE)
    folder = Folder().add(600, 2 * LARGE)
    heard = [len(folder.read_all(range(600))) for _ in range(3)]
    assert 0 < heard[0] < 200 and 0 < heard[1] < 200 and heard[2] == 0


def test_a_file_that_is_empty_or_too_large_is_not_pushed():
    folder, sizes = Folder(), [SMALL] * 30 + [0, SMALL, MAX_FILLED_BYTES + 1] + [SMALL] * 900
    folder.describe([[(ZEROS, 0, size)] for size in sizes])
    for number in range(30):
        folder.read_file(number)
        folder.fill()
    assert 30 not in folder.names and {31, 32, 33} <= set(folder.names)
    assert not folder.pages.get(folder.names[32][0])


def test_files_that_the_kernel_has_lost_are_filled_again_under_new_nodes():
    folder = Folder().add(5000)
    folder.read_all(range(1000))
    folder.pages.clear()
    assert len(folder.read_all(range(1000, 5000))) < 150
    assert len(folder.pushed) == len(set(folder.pushed))


def test_a_fill_is_remembered_only_while_the_kernel_knows_one_of_its_files():
    folder = Folder().add(2000)
    folder.read_all(range(2000))
    for number in range(1999):
        folder.forget(number)
    folder.pages.clear()
    assert folder.read_all([1999]) == [1999] and len(folder.router._fills._known) == 1
    folder.forget(1999)
    assert not folder.router._fills._known and not folder.router._fills._in_bucket


def test_a_reader_that_catches_up_waits_for_the_fill_but_not_for_long(monkeypatch):
    folder = Folder().add(5000)
    for number in range(16):
        folder.read_file(number)
    waiting = folder.ask_to_read(FIRST_FILE + 16, 0, 4096)
    assert waiting not in folder.device.answers()
    folder.fill()
    assert folder.device.answers()[waiting] == 0

    while folder.read_file(number := number + 1):
        pass
    monkeypatch.setattr(fills, "_PATIENCE_SECONDS", -1)
    folder.router.tick()
    assert all(folder.read_file(later) for later in range(number, 5000))
    assert len(folder.router._fills._queue) < 20


def test_a_listing_from_a_guessed_offset_or_in_another_folder_gives_nothing():
    folder = Folder().add(100)
    for number in range(16):
        folder.read_file(number)
    offset = folder.orders[0][0]["show"]
    assert not folder.listing(1, offset) and not folder.listing(0, offset ^ 1 << 40)
    assert folder.listing(0, offset)


def test_filling_pauses_when_no_filler_can_reach_the_folder():
    folder = Folder().add(1000)
    for number in range(16):
        folder.read_file(number)
    while folder.orders:
        folder.orders.pop(0)[2](True)
    assert folder.read_all(range(16, 1000)) == list(range(16, 1000)) and not folder.orders_done


def test_a_readers_own_listing_leaves_filled_files_alone():
    folder = Folder().add(100)
    entry = wire.ENTRY.pack(FIRST_FILE + 50, 9, 9, FIRST_FILE + 50, SMALL, 1, bytes(64))
    entry += wire.DIRECTORY_ENTRY.pack(FIRST_FILE + 50, 1, 8, 8) + b"12345678"

    def listed_node():
        folder.ask(
            data := request(wire.READDIRPLUS, folder.bucket(0), wire.READ_IN.pack(0, 0, 999))
        )
        unique = wire.REQUEST.unpack_from(data)[2]
        folder.router.on_message(wire.REPLY.pack(wire.REPLY.size + len(entry), 0, unique) + entry)
        return wire.NUMBER.unpack_from(folder.device.sent[-1].body)[0]

    assert listed_node() == FIRST_FILE + 50
    folder.read_all(range(20))
    assert listed_node() == 0


def test_idle_streams_and_old_lanes_are_forgotten(monkeypatch):
    monkeypatch.setattr(streams, "_MAX_LANES", 2)
    folder = Folder()
    for lane in range(4):
        folder.add(100, first=lane, stride=4).read_all(range(lane, 80, 4))
    assert len(folder.router._streams._streams) == 2
    monkeypatch.setattr(streams, "_IDLE_SECONDS", -1)
    folder.router.each_second()
    assert not folder.router._streams._streams


@pytest.mark.parametrize(
    ("release", "is_safe"),
    [
        ("5.15.0-160-generic", False),
        ("6.12.63", False),
        ("6.12.64+deb13-amd64", True),
        ("6.14.0-37-aws", False),
        ("6.18.3", True),
        ("6.19.0-rc1", True),
        ("7.0", True),
    ],
)
def test_reads_are_asynchronous_only_on_kernels_that_hold_their_inodes(release, is_safe):
    assert handshake.holds_inodes_while_reading(release) == is_safe
