"""A piece map gives the bytes that its pieces say, or nothing, with no mount."""

import errno
import os
import random
from io import FileIO

import numpy as np
import pytest

from mdsfs.fuse.piece_maps import encode
from mdsfs.relay.warm.piece_map import RECORD, LentShard, PieceMap
from mdsfs.relay.warm.small_reads import SmallReads
from mdsfs.views.pieces import LITERAL, ZEROS, FileTable, Pieces

SHARD_BYTES = 200_000


def lend(path):
    file = FileIO(path)
    return LentShard(file, file.fileno(), path.stat().st_size, path.stat().st_mtime_ns)


class Case:
    def __init__(self, folder, seed):
        rng = self.rng = random.Random(seed)
        numbers = rng.sample(range(500), rng.choice([1, 1, 4]))
        content = {number: rng.randbytes(SHARD_BYTES) for number in [*numbers, LITERAL]}
        content[ZEROS] = bytes(SHARD_BYTES)
        sources = [*numbers, LITERAL, *[ZEROS] * (seed % 3 == 0)]
        self.expected, files = [], []
        for _ in range(12):
            rows = [
                (rng.choice(sources), rng.randrange(150_000), rng.choice([0, 1, 128, 5000, 40_000]))
                for _ in range(rng.choice([1, 2, 2, 2, 30]))
            ]
            files.append(Pieces(np.array(rows), content[LITERAL]))
            self.expected.append(b"".join(content[s][at : at + size] for s, at, size in rows))
        encoded = encode(FileTable.of_files(files).merged(), whole_files=True)
        self.paths = [folder / str(number) for number in encoded.shards]
        for number, path in zip(encoded.shards, self.paths, strict=True):
            path.write_bytes(content[number])
        fields = {"id": 0, "inode": 0, "stride": 1, "offset": 0, "file_size": 0}
        shards = list(map(lend, self.paths))
        self.piece_map = PieceMap(fields | {"arrays": encoded.arrays}, encoded.payload, shards)


@pytest.mark.parametrize("seed", range(24))
def test_every_way_of_reading_gives_the_pieces_bytes(tmp_path, seed):
    case, small = Case(tmp_path, seed), SmallReads()
    piece_map = case.piece_map
    for shard in piece_map.shards:
        shard.can_ask_not_to_wait = False  # The test's folder may be on any filesystem.
    for index, expected in enumerate(case.expected):
        assert piece_map.size_of(index) == len(expected)
        if not expected:
            continue
        assert b"".join(piece_map.read_file(index)) == expected
        base, start = piece_map.bytes_of(index)[0], case.rng.randrange(len(expected))
        stop = case.rng.randrange(start, len(expected)) + 1
        assert b"".join(piece_map.read(base + start, base + stop)) == expected[start:stop]
        stop = min(stop, start + 9000)
        small._quick._slow_until = 0
        assert small.of_map(piece_map, base + start, base + stop) == expected[start:stop]
        if (
            piece_map.records
            and (record := RECORD.unpack_from(piece_map.records, index * RECORD.size))[0]
        ):
            size, header_at, header_size, source, at = record
            body = os.pread(piece_map.shards[source].fd, size - header_size, at)
            assert bytes(piece_map.literal[header_at:][:header_size]) + body == expected


def alter(path):
    with path.open("r+b") as file:
        file.write(b"altered")
    os.utime(path, ns=(0, 1))


@pytest.mark.parametrize("damage", [alter, lambda path: os.truncate(path, 0), os.remove])
def test_a_shard_that_is_evicted_or_altered_gives_nothing(tmp_path, damage):
    case = Case(tmp_path, 1)
    for path in case.paths:
        damage(path)
    piece_map = case.piece_map
    stored = [n for n in range(piece_map.count) if piece_map.size_of(n)]
    stored = [n for n in stored if max(piece_map.pieces(*piece_map.bytes_of(n)))[0] >= 0]
    assert stored
    for index in stored:
        assert (
            piece_map.read_file(index) is None
            and piece_map.read(*piece_map.bytes_of(index)) is None
        )
    assert SmallReads().of_shard(piece_map.shards[0], 0, 9) is None


def test_a_shard_that_the_disk_cannot_stat_gives_nothing(tmp_path, monkeypatch):
    shard, small = Case(tmp_path, 1).piece_map.shards[0], SmallReads()
    assert small.of_shard(shard, 0, 9) is not None

    def fstat(fd):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as failing:
        failing.setattr(os, "fstat", fstat)
        assert small.of_shard(shard, 0, 9) is None
