import io
import os

import numpy as np
import pytest
import trio

from mdsfs.errors import BadNameError
from mdsfs.journal import MemoryJournal
from mdsfs.views.derived import lists
from mdsfs.views.derived.lists import Lists

SECRET = "7391"


def read(folder, *names, journal=None):
    async def main():
        async with trio.open_nursery() as nursery:
            found = Lists(folder, 1000, journal or MemoryJournal(), {}, nursery)
            nursery.cancel_scope.cancel()
        return [await found.get(name) for name in names]

    return trio.run(main)


def npy(*args, **keys):
    file = io.BytesIO()
    np.save(file, np.array(*args, **keys))
    return file.getvalue()


def test_every_way_of_saving_a_list_gives_the_same_one(tmp_path):
    files = {
        "plain.txt": b"\n0000000000\n005\n\n0999\n",
        "windows.txt": b"\xef\xbb\xbf999\r\n\r\n 005 \r\n0\r\n5",
        "long.txt": b"999\n5\n0\n\n" * 30_000,
        "plain-array.npy": npy([999, 5, 0, 5]),
        "narrow.npy": npy([0, 5, 999], ">u2"),
        "argwhere.npy": npy([[0], [5], [999]]),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    found = read(tmp_path, *(name[:-4] for name in files))
    assert [each.numbers.tolist() for each in found] == [[0, 5, 999]] * len(files)
    assert len({each.digest for each in found}) == 1


@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", b""), ("a.txt", b"\n"), ("a.npy", npy([]))]
)
def test_a_list_may_be_empty(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path, "a")[0].numbers.tolist() == []


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.txt", b"1\n7391\n", "past the end"),
        ("a.txt", b"-7391\n", "negative"),
        ("a.txt", b"1\n" * 50_000 + b"\npassword 7391\n", "line 50002"),
        ("a.txt", b"7.391e+02\n", 'fmt="%d"'),
        ("a.txt", b"7391" * 9, "past the end"),
        ("a.txt", b"%d" % (2**64 + 5), "past the end"),
        ("a.txt", b"5 7391\n", "line 1"),
        ("a.txt", b"1" + b" " * 100_000 + b"2\n", "line 1"),
        ("a.txt", "7391\n".encode("utf-16"), "in UTF-8"),
        ("a.npy", b"7391\n", "not a .npy file"),
        ("a.npy", npy([1]).replace(b"<i8", b"7391"), "not a .npy file"),
        ("a.npy", npy([2**63 + 7391], "u8"), "past the end"),
        ("a.npy", npy([1, 2])[:-1], "ends before its last number"),
        ("a.npy", npy([1]).replace(b"(1,), }" + b" " * 9, b"(7391000000,), }"), "the limit"),
        ("a.npy", npy([True, False]), "np.flatnonzero"),
        ("a.npy", npy([7391.0]), "array of integers"),
        ("a.npy", npy([[1, 2], [3, 4]]), "flat array"),
        ("a.npy", npy([{SECRET}], object), "array of integers"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_bad_list_is_refused_without_quoting_it(tmp_path, name, content, reason):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadNameError, match=reason) as caught:
        read(tmp_path, "a")
    assert SECRET not in str(caught.value).replace(str(tmp_path), "").replace(",", "")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("../outside", "plain file name"),
        (".hidden", "plain file name"),
        ("a\0", "plain file name"),
        ("a" * 254, "has neither"),
        ("soft", "symbolic link"),
        ("hard", "hard link"),
        ("pipe", "not a regular file"),
        ("folder", "Is a directory"),
        ("huge", "limit of 1 GiB"),
        ("both", "remove one"),
        ("both.txt", "leave out the extension"),
    ],
)
def test_only_one_plain_file_in_the_folder_is_a_list(tmp_path, name, reason):
    folder, outside = tmp_path / "lists", tmp_path / "outside.txt"
    (folder / "folder.txt").mkdir(parents=True)
    for path in (
        outside,
        *(folder / n for n in (".hidden.txt", "both.txt", "both.npy", "huge.txt")),
    ):
        path.write_text("1\n")
    (folder / "soft.txt").symlink_to(outside)
    os.link(outside, folder / "hard.txt")
    os.mkfifo(folder / "pipe.txt")
    os.truncate(folder / "huge.txt", 2**30 + 1)
    with pytest.raises(BadNameError, match=reason):
        read(folder, name)


def test_a_list_needs_the_option_and_its_folder(tmp_path):
    with pytest.raises(BadNameError, match="mount with --lists-dir"):
        read(None, "a")
    with pytest.raises(BadNameError, match="is not a folder"):
        read(tmp_path / "missing", "a")


def test_a_refused_list_can_be_mended_and_an_accepted_one_never_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(lists, "_JOURNAL_STEP", 2)
    journal = MemoryJournal()
    (tmp_path / "a.txt").write_text("1000")
    with pytest.raises(BadNameError):
        read(tmp_path, "a", journal=journal)
    for content in ("10\n30\n20", "20"):
        (tmp_path / "a.txt").write_text(content)
        assert read(tmp_path, "a", journal=journal)[0].numbers.tolist() == [10, 20, 30]


@pytest.mark.parametrize("limit", ["MAX_LISTS", "MAX_NUMBERS"])
def test_the_limits_count_all_of_a_mounts_lists(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(lists, limit, 2)
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text("1")
    assert len(read(tmp_path, "a", "b", "a")) == 3
    with pytest.raises(BadNameError, match="a mount keeps at most"):
        read(tmp_path, "a", "b", "c")
