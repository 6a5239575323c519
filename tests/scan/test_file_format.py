"""The scan file is a stored format. fixture/version-1.scan is of `write_specimen`, and stays."""

import json
import struct
from pathlib import Path

import pytest
import xxhash

from mdsfs.formats.facts import Tokens
from mdsfs.scan.file_format import ScanError, ScanFile, Summary
from mdsfs.scan.finding import outline_of
from mdsfs.scan.reader import Scan
from mdsfs.scan.stored import OwnFile
from tests.scan.specimens import write_specimen
from tests.views.flat import scan, with_opened

FIXTURE = Path(__file__).parent / "fixture" / "version-1.scan"
BAD = 0xFFFF_FFFF


def parse_as_the_manual_says(data):
    """All that does not depend on where and when the dataset was written."""

    def frame(at):
        size, checksum = struct.unpack_from("<QQ", data, at)
        payload = data[at + 16 :][:size]
        assert xxhash.xxh3_64_intdigest(payload) == checksum
        return payload, at + 16 + size

    assert data.startswith(b"MDSFSCAN\1\0\0\0") and data.endswith(b"SCAN-END")
    header = json.loads(frame(12)[0])
    summary = json.loads(frame(int.from_bytes(data[-16:-8], "little"))[0])
    records = []
    for at, tag in zip(summary.pop("records"), summary.pop("tags"), strict=True):
        text, at = frame(at)
        notes = json.loads(text)
        assert notes.pop("tag") == tag
        for optional in ("entry", "first", "xxh3"):
            notes.pop(optional, None)
        for name in notes["sized"]:
            sizes, at = frame(at)
            notes["sizes of " + name] = [*struct.unpack(f"<{len(sizes) // 4}I", sizes)]
        records.append(notes)
    del header["fingerprint"]
    return header, records, summary


def test_a_new_scan_is_written_as_the_fixture_was(tmp_path):
    scan(write_specimen(tmp_path / "data"), tmp_path / "cache", scan_file=str(tmp_path / "new"))
    new = (tmp_path / "new").read_bytes()
    assert parse_as_the_manual_says(new) == parse_as_the_manual_says(FIXTURE.read_bytes())
    assert parse_as_the_manual_says(new)[1][0]["sizes of ids"] == [12, 0, 140, 128]
    assert bytes(tmp_path) not in new


def test_the_fixture_is_still_read(tmp_path):
    async def read(opened):
        with FIXTURE.open("rb") as fixture:
            file = ScanFile.of(fixture)
        opened.dataset.fingerprint = file.header()[0].fingerprint
        stored = OwnFile(FIXTURE).latest()
        return Scan(outline_of(stored, opened.dataset), [stored], opened.dataset)

    found = with_opened(read, write_specimen(tmp_path / "data"), tmp_path / "cache")

    def sizes(shard, column):
        pair = found.sizes(shard, column)
        return pair and (pair.value_sizes.tolist(), pair.file_sizes.tolist())

    assert [sizes(k, "ids") for k in range(4)] == [
        ([12, 0], [140, 128]),
        ([], []),
        None,
        ([BAD], [BAD]),
    ]
    assert [sizes(k, "text")[0] for k in range(4)] == [[5, 0], [], [5], [3]]
    assert sizes(0, "n")[0] == [8, 8]
    assert found.tokens == {"ids": Tokens(smallest=-2, largest=70_000, longest=3, malformed=3)}
    assert found.token_bounds["ids"].tolist() == [0, 12, 12, 12, 12]


def test_every_cut_and_every_changed_byte_is_noticed():
    def read_all(data):
        file = ScanFile(lambda offset, size: data[offset : offset + size], len(data))
        return [*file.records()], file.summary(Summary)

    sound = FIXTURE.read_bytes()
    assert len(read_all(sound)[0]) == 4
    for at in range(len(sound)):
        for damaged in (sound[:at], sound[:at] + bytes([sound[at] ^ 0x81]) + sound[at + 1 :]):
            with pytest.raises(ScanError):
                read_all(damaged)
