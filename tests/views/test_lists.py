import io
import os
import struct
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trio

from mdsfs.errors import BadNameError
from mdsfs.runtime.journal import MemoryJournal
from mdsfs.views.derived import lists
from mdsfs.views.derived.lists import Lists
from mdsfs.views.nodes import CURRENT_LOOKUP
from mdsfs.watch.counters import Counters
from tests.rig.mds import write_mds
from tests.rig.needs import need
from tests.rig.patching import constant
from tests.views.derived import at, facts_of, refusal

SECRET = "7391"
DATASETS = {"a" * 32: 600, "b" * 32: 1000}
MASK = np.isin(np.arange(1000), [0, 5, 999])


def read(folder, *names, journal=None, lookup=None):
    async def main():
        found = Lists(folder, DATASETS, ["Doc"], journal or MemoryJournal(), Counters())
        CURRENT_LOOKUP.set(lookup)
        return [await found.union(name.split("+")) for name in names]

    return trio.run(main)


def npy(*args, **keys):
    file = io.BytesIO()
    np.save(file, np.array(*args, **keys))
    return file.getvalue()


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO(), row_group_size=300)
    return file.getvalue()


def savetxt(numbers, **keys):
    np.savetxt(file := io.BytesIO(), numbers, **keys)
    return file.getvalue()


@pytest.mark.parametrize("suffix", [".txt", ".csv", ".parquet"])
def test_a_list_of_a_columns_values_is_not_taken_for_sample_numbers(tmp_path, suffix):
    for header in "doc", "sample":
        content = parquet(**{header: [5]}) if suffix == ".parquet" else f'"{header}"\n5\n'.encode()
        (tmp_path / (header + suffix)).write_bytes(content)
    assert read(tmp_path, "sample")[0].numbers.tolist() == [5]
    with pytest.raises(BadNameError, match=r"named after a column of the dataset.*__index__"):
        read(tmp_path, "doc")


def test_every_way_of_saving_a_list_gives_the_same_one(tmp_path):
    files = {
        "plain.txt": b"\n0000000000\n005\n\n0999\n",
        "windows.txt": b"\xef\xbb\xbf999\r\n\r\n 005 \r\n0\r\n5",
        "long.txt": b"999\n5\n0\n\n" * 30_000,
        "plain-array.npy": npy([999, 5, 0, 5]),
        "narrow.npy": npy([0, 5, 999], ">u2"),
        "argwhere.npy": npy([[0], [5], [999]]),
        "floats.npy": npy([0.0, 5.0, 999.0]),
        "mask.npy": npy(MASK),
        "default.txt": savetxt([0, 5, 999], header="__index__"),
        "stated.txt": savetxt([0, 5, 999], fmt="%d", header="fingerprint " + "b" * 32),
        "header.txt": b'\n# the "bad" ones, so far\nsample id\n"0"\n5.0 # spam\n\'999\'\n#7\n',
        "late.txt": b"id\n" + b"5\n" * 40_000 + b"# more\n999.00\n" + b"0\n" * 40_000,
        "bare.csv": b"5\n0\n999\n",
        "sheet.csv": b'\xef\xbb\xbf"# a, note",,\r\n,,\r\n"id",,\r\n0,,\r\n"5",,\r\n999,,\r\n',
        "table.csv": b',text, __index__\n0,"a,\n7,8",0\n\n#1,%b,5.0\n,,\n2,,"999"\n'
        % (b"x" * 200_000),
        "semicolons.csv": b"score;__index__\n0,5;0\n1,5;5\n2;999\n",
        "tabs.txt": b"text\tn\t__index__\na,b\t1\t0\n\t\t5\nc\t2\t999\n",
        "one.parquet": parquet(id=pa.array([999, 5, 0], pa.uint16())),
        "two.parquet": parquet(text=["a"] * 900, __index__=[999.0, 5.0, 0.0] * 300),
        "keep.parquet": parquet(keep=MASK),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    found = read(tmp_path, *(name.partition(".")[0] for name in files))
    assert [each.numbers.tolist() for each in found] == [[0, 5, 999]] * len(files)
    assert len({each.digest for each in found}) == 1


def test_lists_are_read_as_pandas_polars_and_duckdb_save_them(peers, tmp_path):
    peers.run(f"""
        import os, duckdb, pandas, polars
        os.chdir({str(tmp_path)!r})
        table = {{"text": ['a,"b"', "#c\\n7", ""], "__index__": [0, 999, 5]}}
        frame = pandas.DataFrame(table)
        frame.to_csv("a.csv")
        frame.to_parquet("b.parquet")
        frame["__index__"].astype(float).rename("id").to_csv("c.csv", index=False)
        polars.DataFrame(table).write_csv("d.csv")
        polars.DataFrame(table).write_parquet("e.parquet")
        duckdb.sql("COPY (SELECT unnest([0, 999, 5])) TO 'f.csv'")
        duckdb.sql("COPY (SELECT unnest([0, 999, 5])) TO 'g.parquet'")
        pandas.Series([999, 5]).to_csv("unnamed.csv", index=False)
    """)
    assert [each.numbers.tolist() for each in read(tmp_path, *"abcdefg")] == [[0, 5, 999]] * 7
    with pytest.raises(BadNameError, match="sample 0 or the header that pandas gives"):
        read(tmp_path, "unnamed")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b""),
        ("a.txt", b"\n"),
        ("a.npy", npy([])),
        ("a.npy", npy(MASK & False)),
        ("a.csv", b"text,__index__\n"),
        ("a.parquet", parquet(id=[])),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_list_may_be_empty_with_a_warning(tmp_path, caplog, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path, "a")[0].numbers.tolist() == []
    assert f"{name}' is empty" in caplog.text


def test_zeros_and_ones_of_another_length_are_refused_too(tmp_path):
    (tmp_path / "a.txt").write_text("0\n1\n1\n")
    with pytest.raises(BadNameError, match="it is a mask"):
        read(tmp_path, "a")


def test_a_table_gives_way_to_a_list_of_its_name_and_parquet_needs_pyarrow(tmp_path, monkeypatch):
    for name, content in {"a.txt": b"1", "a.csv": b"2", "a.parquet": b"", "b.parquet": b""}.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert read(tmp_path, "a")[0].numbers.tolist() == [1]
    with pytest.raises(BadNameError, match="pip install pyarrow"):
        read(tmp_path, "b")


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.txt", b"1\n7391\n", "past the end"),
        ("a.txt", b"-7391\n", "negative"),
        ("a.txt", b"1\n" * 50_000 + b"\npassword 7391\n", "line 50002"),
        ("a.txt", b"7.391e+02\n", "one whole number a line"),
        ("a.txt", b"id\n1\n7.391e+06\n", "line 3 whose exponent hides its last digits"),
        ("a.txt", b"id\nname7391\n", "line 2"),
        ("a.txt", b"7391x\n", "line 1"),
        ("a.txt", b"1\nnan\n", "line 2"),
        ("a.txt", b"1\n2,7391\n", "line 2"),
        ("a.txt", b"1,2,7391\n", "several columns"),
        ("a.txt", savetxt(MASK, fmt="%d"), "is a mask"),
        ("a.txt", b"# fingerprint 7391\n1\n", "states a fingerprint"),
        ("a.txt", b"1\n" * 40_000 + b"#Fingerprint: 7391\n", "states a fingerprint"),
        ("a.txt", b"# fingerprint %b\n600\n" % (b"A" * 32), "below 600"),
        ("a.csv", b'"0"\n7391\n', "begins with 0"),
        ("a.csv", b",0\n0,7391\n", "index=False"),
        ("a.csv", b"text,__index__\na,1\n7391,\n", "line 3"),
        ("a.csv", b"text,__index__\na,1\n7391\n", "line 3"),
        ("a.csv", b"text,__index__\na,1\nb,7,391\n", "line 3"),
        ("a.csv", b'__index__,text\n1,"a\n2,7391\n', "line 3"),
        ("a.csv", b"id\n1\n#N/A\n", "line 3"),
        ("a.csv", b"id\n1\n#DIV/0!,\n", "line 3"),
        ("a.parquet", b"7391", "not a complete Parquet file"),
        ("a.parquet", parquet(**{SECRET: [1], "b": [2]}), "several columns"),
        ("a.parquet", parquet(id=[1, None]), "null"),
        ("a.parquet", parquet(id=[SECRET]), "array of integers"),
        ("a.parquet", parquet(id=MASK[:600].astype(int)), "is a mask"),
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
        ("a.npy", npy([True, False]), "one entry for each of the mount's 1,000 samples"),
        ("a.npy", npy(MASK, "u1"), "np.flatnonzero"),
        ("a.npy", npy([7391.0], "f4"), "array of integers"),
        ("a.npy", npy([7391.5]), "not a whole number"),
        ("a.npy", npy([np.inf]), "past the end"),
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
    journal = MemoryJournal()
    (tmp_path / "d.txt").write_text("1")
    read(tmp_path, "b", "c", journal=journal)
    (tmp_path / "b.txt").unlink()
    with pytest.raises(BadNameError, match="a mount keeps at most"):
        read(tmp_path, "b+d", journal=journal)
    read(tmp_path, "d", "c", journal=journal)
    assert not [key for key in journal.items() if key.startswith(("list/b", "list numbers/b"))]


def acl(*entries):
    """Each entry is a tag, permissions and an id, between the owner's and those for others."""
    entries = [(1, 6, 0), *entries, (32, 0, 0)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)


@pytest.mark.parametrize(
    ("mode", "owner", "group", "entries", "allowed"),
    [
        (0o600, 1, 1, [], False),
        (0o600, 5000, 1, [], True),
        (0o640, 1, 6000, [], True),
        (0o640, 1, 1, [], False),
        (0o604, 1, 1, [], True),
        (0o604, 1, 6000, [], False),
        (0o600, 1, 1, [(2, 4, 5000), (4, 0, 0), (16, 4, 0)], True),
        (0o600, 1, 1, [(4, 0, 0), (8, 4, 6000), (16, 4, 0)], True),
        (0o600, 1, 1, [(2, 4, 5000), (4, 0, 0), (16, 0, 0)], False),
        (0o600, 1, 6000, [(2, 4, 77), (4, 0, 0), (16, 4, 0)], False),
        (0o600, 1, 6000, [(2, 0, 5000), (4, 4, 0), (16, 4, 0)], False),
    ],
)
def test_who_may_use_a_list_first_is_who_the_kernel_lets_read_it(
    tmp_path, mode, owner, group, entries, allowed
):
    need("root")
    (path := tmp_path / "a.txt").write_text("1")
    os.chown(path, owner, group)
    path.chmod(mode)
    if entries:
        os.setxattr(path, "system.posix_acl_access", acl(*entries))
    tmp_path.chmod(0o755)
    assert (run_as_guest(tmp_path, "cat", "a.txt").returncode == 0) == allowed
    lookup = SimpleNamespace(uid=5000, gid=6000, pid=0)
    with nullcontext() if allowed else pytest.raises(BadNameError, match="readable by user 5000"):
        assert read(tmp_path, "a", lookup=lookup)[0].numbers.tolist() == [1]


def run_as_guest(folder, *command, groups=()):
    """It starts in `folder`, so it needs no way through the test's private folders."""
    ids = ["--reuid=5000", "--regid=6000", f"--groups={','.join(map(str, [6000, *groups]))}"]
    return subprocess.run(["setpriv", *ids, *command], cwd=folder, capture_output=True, timeout=60)


@pytest.fixture
def sources(tmp_path):
    return [
        write_mds(tmp_path / f"source{count}", {"n": "int"}, [{"n": count}] * count)
        for count in (10, 20)
    ]


def test_an_edited_list_stops_new_jobs_and_not_its_readers(mount, mdsfs, sources, tmp_path):
    def refusals():
        commands = ["mount", sources[0], mounted], ["run", sources[0], mounted, "--", "true"]
        done = [
            mdsfs(*words, env={"MDSFS_LISTS_DIR": str(tmp_path)}, check=False) for words in commands
        ]
        return [d.returncode == 1 and "the list 'a' has changed" in d.stderr for d in done]

    (tmp_path / "a.txt").write_text("3\n1\n")
    mounted = mount(sources[0], lists_dir=tmp_path)
    assert np.load(mounted / "select/list=a/order.npy").tolist() == [1, 3]
    (tmp_path / "a.txt").write_text("1\n3\n# saved again\n")
    assert refusals() == [False, False]
    (tmp_path / "a.txt").write_text("1\n4\n")
    mounted.kill_daemon()
    assert refusals() == [True, True]
    assert np.load(mounted / "select/list=a,seed=1/order.npy").tolist() == [1, 3]
    (tmp_path / "a.txt").rename(tmp_path / "b.txt")
    assert mounted.status()["edited_lists"] == {}
    np.save(tmp_path / "a.npy", [2])
    assert list(mounted.status()["edited_lists"]) == ["a"]


def test_a_new_loader_refuses_an_edited_list(mount, peers, sources, tmp_path):
    (tmp_path / "a.txt").write_text("1")
    mounted = mount(sources[0], lists_dir=tmp_path)
    assert (mounted / "select/except=a").is_dir()
    (tmp_path / "a.txt").write_text("2\n")
    with pytest.raises(AssertionError, match=r"ValueError: .* the list 'a' has changed"):
        peers.run(f"from mdsfs_loader import Loader; Loader('{mounted}/select/except=a', 1)")


def test_another_users_private_list_cannot_be_read_through_the_mount(mount, sources, tmp_path):
    need("root")
    (path := tmp_path / "private.txt").write_text("3\n")
    os.chown(path, 5001, 7000)
    path.chmod(0o640)
    mounted = mount(sources[0], lists_dir=tmp_path, allow_other=True)
    command = "cat", "select/list=private/order.npy"
    assert b"No such file" in run_as_guest(mounted, *command).stderr
    assert "is not readable by user 5000" in mounted.log
    assert np.load(io.BytesIO(run_as_guest(mounted, *command, groups=[7000]).stdout)) == [3]


def test_a_list_is_tied_to_its_sources_and_several_lists_are_joined(mount, sources, tmp_path):
    fingerprint = facts_of(mount(sources[0]) / ".")["fingerprint"]
    np.savetxt(tmp_path / "a.txt", [1, 2], fmt="%d", header=f"fingerprint {fingerprint}")
    np.save(tmp_path / "b.npy", [2, 25])
    np.save(tmp_path / "both.npy", [1, 2, 25])
    np.save(tmp_path / "mask.npy", np.arange(10) == 2)
    longer = mount(*sources, lists_dir=tmp_path)
    assert np.load(longer / "select/list=a+b/order.npy").tolist() == [1, 2, 25]
    assert np.load(longer / "select/list=a+b,except=mask/order.npy").tolist() == [1, 25]
    several, one = (facts_of(longer / f"select/except={names}") for names in ("b+a", "both"))
    assert (several["num_samples"], several["selection"]["except"]) == (27, ["a", "b"])
    assert several["fingerprint"] == one["fingerprint"]
    swapped = mount(*sources[::-1], lists_dir=tmp_path)
    assert "states a fingerprint that is not" in refusal(swapped, "select/except=a")


def test_the_deleted_list_that_was_used_longest_ago_makes_room_and_its_name_stays_refused(
    mount, sources, tmp_path
):
    for number, name in enumerate("abcde"):
        (tmp_path / f"{name}.txt").write_text(str(number))
    patch = constant(lists, "MAX_LISTS", 3)
    mounted = mount(sources[0], lists_dir=tmp_path, patch=patch)

    def samples(name):
        return np.load(mounted / f"select/list={name}/order.npy").tolist()

    with open(mounted / "select/list=a/shuffled/seed=1/order.npy", "rb") as held:
        assert [samples("b"), samples("c")] == [[1], [2]]
        assert "delete the files of lists" in refusal(mounted, "select/list=d")
        for name in "abc":
            (tmp_path / f"{name}.txt").unlink()
        assert np.load(held).tolist() == [0]
        held.seek(0)
        at(mounted / "select/list=b", "rows", 0, "json").read_bytes()
        assert samples("d") == [3]
        (tmp_path / "c.txt").write_text("9")
        mounted.kill_daemon()
        os.posix_fadvise(held.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert np.load(held).tolist() == [0]
    assert "was dropped to make room" in refusal(mounted, "select/except=c")
    with pytest.raises(FileNotFoundError):
        at(mounted / "select/list=c", "rows", 0, "json").read_bytes()
    assert np.load(mounted / "select/list=b,seed=1/order.npy").tolist() == [1]
