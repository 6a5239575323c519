"""With no mount, the relay gives the bytes that a piece map's pieces say, or nothing."""

import errno
import mmap
import os
import random
from pathlib import Path

import pytest

from mdsfs.relay.fill import filler
from mdsfs.relay.protocol import LITERAL, ZEROS
from tests.relay.kernel import FIRST_FILE, Relay

SHARD_BYTES = 200_000
RUN_UP = 700
"""A reader of so many tiny files has the files after them filled, and few of those are marks."""


class Case(Relay):
    def __init__(self, folder, rng, shards=1, max_descriptors=100):
        super().__init__()
        self.router._maps._max_descriptors = max_descriptors
        self.paths = {number: folder / str(number) for number in rng.sample(range(500), shards)}
        self.content = {number: rng.randbytes(SHARD_BYTES) for number in [*self.paths, LITERAL]}
        self.content[ZEROS] = bytes(SHARD_BYTES)
        for number, path in self.paths.items():
            path.write_bytes(self.content[number])
            self.lend(number, path)

    def give(self, files):
        """Gives the bytes that each file should have."""
        self.describe(files, self.content[LITERAL], first=RUN_UP)
        return [b"".join(self.content[s][at : at + n] for s, at, n in rows) for rows in files]

    def give_file_of(self, pieces, size=100):
        sources = list(self.paths) * pieces
        return self.give([[(sources[n], n * 7919 % 150_000, size) for n in range(pieces)]])[0]

    def order_fills(self):
        """Call it before `give`."""
        self.describe([[(ZEROS, 0, 1)]] * RUN_UP)
        for number in range(RUN_UP):
            self.read_file(number)
            self.fill()

    def mapped(self):
        listed = Path("/proc/self/maps").read_text()
        return {number for number, path in self.paths.items() if f"{path}\n" in listed}


@pytest.mark.parametrize("seed", range(24))
def test_fills_and_reads_give_the_pieces_bytes(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    case = Case(tmp_path, rng, shards=rng.choice([1, 1, 4]))
    if seed % 4 == 0:  # There is room to map one shard, or none.
        monkeypatch.setattr(filler, "_MAX_MAPPED_BYTES", rng.choice([0, SHARD_BYTES]))
    sources = [*case.paths, LITERAL, *[ZEROS] * (seed % 3 == 0)]

    def pieces(count, sizes):
        return [
            (rng.choice(sources), rng.randrange(150_000), rng.choice(sizes)) for _ in range(count)
        ]

    files = [pieces(rng.choice([1, 2, 2, 30]), [1, 128, 5000, 40_000]) for _ in range(10)]
    # More pieces than one system call takes, and more than that within one page.
    files += [pieces(2500, [1, 128, 3000]), pieces(3000, [1]) + pieces(40, [40_000])]
    case.order_fills()
    contents = case.give(files)
    case.fill()
    for number, expected in enumerate(contents, RUN_UP):
        pushed = len(case.pages.get(case.names[number][0], ()))
        assert pushed >= len(expected) // mmap.PAGESIZE - 1
        assert case.read_file(number) == expected
        for size in 9000, 1 << 20:
            offset = rng.randrange(len(expected))
            assert case.read(FIRST_FILE + number, offset, size) == expected[offset : offset + size]
    assert not case.forwarded


def alter(path):
    with path.open("r+b") as file:
        file.write(bytes(SHARD_BYTES))
    os.utime(path, ns=(0, 1))


def empty(path):
    os.truncate(path, 0)


@pytest.mark.parametrize("damage", [alter, empty, os.remove])
@pytest.mark.parametrize("pieces", [1, 20, 3000])
def test_a_shard_that_was_evicted_or_altered_is_left_to_the_daemon(tmp_path, damage, pieces):
    case = Case(tmp_path, random.Random(1))
    case.give_file_of(pieces)
    damage(*case.paths.values())
    assert case.read_file(RUN_UP) is None and len(case.forwarded) == 1


@pytest.mark.parametrize("damage", [alter, empty, os.remove])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_shard_that_changes_during_a_fill_leaves_its_files_hidden(tmp_path, damage, is_mapped):
    case = Case(tmp_path, random.Random(1), shards=2)
    case.order_fills()
    case.give_file_of(2500)
    if is_mapped:
        assert case.pusher.push(*case.orders[0][:2]) and case.mapped() == set(case.paths)
    case._take_stores = lambda _: None
    case.fill(before_pushing=lambda: damage(max(case.paths.values())))
    assert case.names[RUN_UP][-1] is False
    assert case.read_file(RUN_UP) is None and len(case.forwarded) == 1


def test_a_shard_that_the_disk_cannot_stat_is_left_to_the_daemon(tmp_path, monkeypatch):
    case = Case(tmp_path, random.Random(1))
    assert case.give_file_of(1) == case.read(FIRST_FILE + RUN_UP, 0, 999)

    def fstat(fd):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as failing:
        failing.setattr(os, "fstat", fstat)
        assert case.read(FIRST_FILE + RUN_UP, 0, 999) is None


def test_a_shard_stays_mapped_only_while_fills_use_it(tmp_path):
    case = Case(tmp_path, random.Random(1), shards=2)
    case.order_fills()
    case.give_file_of(2)
    case.fill()
    for expected in set(case.paths), set():
        case.pusher.mappings.drop_unused()
        assert case.mapped() == expected


def test_past_its_share_of_descriptors_the_relay_leaves_files_to_the_daemon(tmp_path, caplog):
    case = Case(tmp_path, random.Random(1), shards=3, max_descriptors=2)
    case.give_file_of(3)
    assert case.read_file(RUN_UP) is None
    assert len(case.forwarded) == 1 and "ulimit -n" in caplog.text


def test_filled_files_keep_no_shard_open_once_their_daemon_is_replaced(tmp_path):
    case = Case(tmp_path, random.Random(1))
    case.order_fills()
    case.give_file_of(1)
    case.fill()

    def open_shards():
        return {path.resolve() for path in Path("/proc/self/fd").iterdir()} & {*case.paths.values()}

    for _ in range(2):
        case.pusher.mappings.drop_unused()
    assert open_shards()
    case.router.connect(case.router._daemon)
    assert not open_shards()
