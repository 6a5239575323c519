"""With no mount, the relay gives the bytes that a piece map's pieces say, or nothing."""

import errno
import os
import random
from pathlib import Path

import pytest

from mdsfs.relay.kernel import wire
from mdsfs.relay.protocol import LARGE, LITERAL, ZEROS
from mdsfs.relay.warm import mappings
from tests.relay.kernel import FIRST_FILE, WarmRelay, request, unique_of

SHARD_BYTES = 200_000


class Case(WarmRelay):
    def __init__(self, folder, rng, shards=1, **settings):
        super().__init__(**settings)
        self.paths = {number: folder / str(number) for number in rng.sample(range(500), shards)}
        self.content = {number: rng.randbytes(SHARD_BYTES) for number in [*self.paths, LITERAL]}
        self.content[ZEROS] = bytes(SHARD_BYTES)
        for number, path in self.paths.items():
            path.write_bytes(self.content[number])
            self.lend(number, path)

    def give(self, files):
        """Gives the bytes that each file should have."""
        self.piece_map = self.describe(files, self.content[LITERAL])
        return [b"".join(self.content[s][at : at + n] for s, at, n in rows) for rows in files]

    def give_file_of(self, pieces, size=100):
        sources = list(self.paths) * pieces
        return self.give([[(sources[n], n * 7919 % 150_000, size) for n in range(pieces)]])[0]

    def read(self, number, offset, size):
        inode = FIRST_FILE + number
        data = request(wire.READ, inode, wire.READ_IN.pack(inode, offset, size))
        self.warm.read(data, unique_of(data), inode)
        self.workers.finish()
        return next((s.body for s in self.device.sent if s.unique == unique_of(data)), None)

    def mapped(self):
        listed = Path("/proc/self/maps").read_text()
        return {number for number, path in self.paths.items() if f"{path}\n" in listed}


@pytest.mark.parametrize("seed", range(24))
def test_pushes_and_reads_give_the_pieces_bytes(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    case = Case(tmp_path, rng, shards=rng.choice([1, 1, 4]))
    if seed % 4 == 0:  # There is room to map one shard, or none.
        monkeypatch.setattr(mappings, "MAX_MAPPED_BYTES", rng.choice([0, SHARD_BYTES]))
    sources = [*case.paths, LITERAL, *[ZEROS] * (seed % 3 == 0)]

    def pieces(count, sizes):
        return [
            (rng.choice(sources), rng.randrange(150_000), rng.choice(sizes)) for _ in range(count)
        ]

    files = [pieces(rng.choice([1, 2, 2, 30]), [1, 128, 5000, 40_000]) for _ in range(10)]
    # More pieces than one system call takes, and more than that within one page.
    files += [pieces(2500, [1, 128, 3000]), pieces(3000, [1]) + pieces(40, [40_000])]
    for number, expected in enumerate(case.give(files)):
        opening = case.open(number)
        case.workers.finish()
        assert (case.device.answers()[opening], case.cached(number)) == (0, expected)
        for size in 9000, 1 << 20:
            offset = rng.randrange(len(expected))
            assert case.read(number, offset, size) == expected[offset : offset + size]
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
    case.open(0)
    assert case.read(0, 0, 1 << 20) is None
    assert (len(case.forwarded), case.device.answers(), case.cached(0)) == (2, {}, None)


@pytest.mark.parametrize("damage", [alter, empty, os.remove])
@pytest.mark.parametrize("after_parts", [1, 3])
def test_a_shard_that_changes_during_a_push_leaves_nothing_in_the_page_cache(
    tmp_path, damage, after_parts
):
    case, damaged = Case(tmp_path, random.Random(1), shards=2), []
    case.give_file_of(2500)

    def after_store():
        if len(case.device.sent) == after_parts:
            damaged.append(case.mapped())
            damage(max(case.paths.values()))

    case.device.after_store = after_store
    opens = {case.open(0), case.open(0)}
    case.workers.finish()
    assert damaged == [set(case.paths)]
    assert (case.device.answers(), case.cached(0)) == ({}, None)
    assert set(map(unique_of, case.forwarded)) == opens


def test_a_shard_that_the_disk_cannot_stat_is_left_to_the_daemon(tmp_path, monkeypatch):
    case = Case(tmp_path, random.Random(1))
    assert case.give_file_of(1) == case.read(0, 0, 999)

    def fstat(fd):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as failing:
        failing.setattr(os, "fstat", fstat)
        assert case.read(0, 0, 999) is None


def test_a_shard_stays_mapped_only_while_pushes_use_it(tmp_path):
    case = Case(tmp_path, random.Random(1), shards=2)
    first, second = case.paths
    case.give([[(first, 0, LARGE + 1)], [(first, 0, 9)], [(second, 0, LARGE + 1)]])
    for number, expected in (0, {first}), (2, {second}), (1, set()):
        case.open(number)
        case.workers.finish()
        case.copier.mappings.drop_unused()
        assert case.mapped() == expected


def test_mappings_keep_to_a_tenth_of_a_cgroups_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(mappings, "cgroup_memory_limit", lambda: 15 * SHARD_BYTES)
    case = Case(tmp_path, random.Random(1), shards=2)
    for number, expected in enumerate(case.give([[(n, 0, LARGE + 1)] for n in case.paths])):
        case.open(number)
        case.workers.finish()
        assert case.cached(number) == expected
    assert len(case.mapped()) == 1


def test_past_its_share_of_descriptors_the_relay_leaves_files_to_the_daemon(tmp_path, caplog):
    case = Case(tmp_path, random.Random(1), shards=3, max_shards=2)
    case.give_file_of(3)
    case.open(0)
    assert len(case.forwarded) == 1 and "ulimit -n" in caplog.text
