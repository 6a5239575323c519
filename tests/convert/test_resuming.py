"""However the work is shared or interrupted, the result is the same, and nothing else is harmed."""

import gzip
import itertools
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import xxhash

from mdsfs.convert.output_folder import OutputFolder
from mdsfs.errors import ChangedError, DatasetError, DeniedError, TryAgainError, UsageError
from mdsfs.options import Options
from mdsfs.stores.s3.store import S3Store
from tests.convert.datasets import (
    BYTE_TOKENIZER,
    about,
    files,
    lines,
    read,
    records,
    shards,
    stored,
    write,
)
from tests.rig.command import MDSFS, arguments
from tests.rig.environment import wait_until
from tests.rig.mds import write_mds
from tests.rig.needs import need
from tests.rig.usage import family

STORED = Path(__file__).with_name("stored") / "version-1"
ROWS = records(400)
REPEATING = "f = lambda record: [record] * (record['id'] % 4 + 60 * (record['id'] == 50))"


@pytest.fixture
def source(tmp_path):
    write(tmp_path / "in/a.jsonl", ROWS[:300])
    write(tmp_path / "in/b.jsonl.gz", gzip.compress(lines(ROWS[300:])))
    return tmp_path / "in"


@pytest.fixture
def expected(tmp_path, source, convert):
    convert(source, tmp_path / "expected", shard_size=2048)
    assert read(tmp_path / "expected") == ROWS
    return files(tmp_path / "expected")


def failing_after(monkeypatch, writes):
    left, real = itertools.count(writes, -1), OutputFolder._put

    def write_or_fail(*arguments):
        if next(left) <= 0:
            raise DeniedError("no room")
        return real(*arguments)

    monkeypatch.setattr(OutputFolder, "_put", write_or_fail)


def test_shards_are_full_and_never_over_their_size(tmp_path, expected):
    entries = shards(tmp_path / "expected")
    assert max(entry["raw_data"]["bytes"] for entry in entries) <= 2048
    assert sum(entry["raw_data"]["bytes"] for entry in entries) > 0.85 * 2048 * len(entries)


def test_parts_in_any_order_give_the_same_bytes(source, convert, expected, out):
    missing = [1, 2, 3]
    for part in 3, 1, 2:
        assert not (out / "index.json").exists()
        outcome = convert(source, out, shard_size=2048, part=part, parts=3, workers=part)
        missing.remove(part)
        assert outcome.missing_parts == missing
        assert outcome.shards_written
    assert files(out) == expected
    assert list(out.glob(".mdsfs-convert/*/")) == []
    assert convert(source, out, shard_size=2048, part=1, parts=50).shards_written == 0


def test_a_shard_that_several_threads_compress_has_the_same_bytes(tmp_path, convert):
    source = write(tmp_path / "in.jsonl", [{"text": lines(ROWS).decode()}] * 350)
    for workers in 1, 4:
        convert(source, tmp_path / str(workers), shard_size=64 << 20, workers=workers)
    assert shards(tmp_path / "1")[0]["raw_data"]["bytes"] > 20 << 20
    assert files(tmp_path / "1") == files(tmp_path / "4")


def test_a_failure_at_any_write_is_resumed_to_the_same_bytes(tmp_path, convert, monkeypatch):
    source = write(tmp_path / "in.jsonl", [{"id": n, "text": "x" * 90} for n in range(160)])
    settings = {"shard_size": 1100 * 4, "code": REPEATING}
    total = convert(source, tmp_path / "whole", **settings).shards_written
    # The manifest, a receipt and a shard each, two files beside the index, and the index.
    for writes in range(2 * total + 4):
        out = tmp_path / str(writes)
        with monkeypatch.context() as patch, pytest.raises(DeniedError):
            failing_after(patch, writes)
            convert(source, out, **settings)
        assert not (out / "index.json").exists()
        kept = len(list(out.glob("shard.*")))
        assert convert(source, out, workers=5, **settings).shards_written == total - kept
        assert files(out) == files(tmp_path / "whole")


def test_real_workers_share_one_gzip_file_and_die_with_a_killed_command(tmp_path, mdsfs, convert):
    source = write(tmp_path / "in.jsonl.gz", gzip.compress(lines(ROWS * 3)))
    (tmp_path / "slow.py").write_text(
        "import os, time\n"
        "def f(record):\n"
        "    print('noise', open(f'pids/{os.getpid()}', 'a').write('.'))\n"
        "    while record['id'] == 399 and os.path.exists('hold'): time.sleep(0.05)\n"
        "    return record\n"
    )
    (tmp_path / "pids").mkdir()
    (tmp_path / "hold").touch()
    words = arguments("convert", source, "out", map="slow:f", shard_size="4kb")
    with subprocess.Popen([MDSFS, *words, "--workers=2"], cwd=tmp_path) as running:
        try:
            wait_until(lambda: len(list(tmp_path.glob("out/.mdsfs-convert/*/0*.*.*"))) > 2)
            workers = set(family(running.pid)) - {running.pid}
            # One more has looked at the first records, and is gone.
            wait_until(lambda: set(map(int, os.listdir(tmp_path / "pids"))) > workers)
        finally:
            running.send_signal(signal.SIGKILL)
    assert len(workers) == 2

    def is_gone(pid):
        try:
            return not Path(f"/proc/{pid}/cmdline").read_bytes()
        except OSError:
            return True

    wait_until(lambda: all(map(is_gone, workers)))
    assert not (tmp_path / "out/index.json").exists()
    (tmp_path / "hold").unlink()
    facts = json.loads(mdsfs(*words, workers=1, json=True, cwd=tmp_path).stdout)
    assert facts["num_samples"] == 1200
    assert 0 < facts["shards_written"] < facts["num_shards"]
    convert(source, tmp_path / "whole", shard_size=4096)
    assert stored(tmp_path / "out") == stored(tmp_path / "whole")


def test_a_disk_that_fills_leaves_no_index(source, convert, expected, out):
    need("root")
    out.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100k", "none", out], check=True)
    try:
        with pytest.raises(DeniedError, match="No space left"):
            convert(source, out, shard_size=2048)
        assert not (out / "index.json").exists()
        subprocess.run(["mount", "-o", "remount,size=9m", out], check=True)
        convert(source, out, shard_size=2048)
        assert files(out) == expected
    finally:
        subprocess.run(["umount", "-l", out], check=True)


def test_parts_at_once_write_the_same_bytes_to_s3(tmp_path, source, minio, expected, out):
    bucket = minio.upload(source, prefix="raw").url.split("/")[2]
    urls = f"s3://{bucket}/raw/*", f"s3://{bucket}/out/"
    words = arguments("convert", *urls, shard_size="2K", endpoint_url=minio.endpoint, workers=1)
    parts = [subprocess.Popen([MDSFS, *words, f"--part={k}/2"]) for k in (1, 2)]
    assert [part.wait(100) for part in parts] == [0, 0]
    listed = minio.client.list_objects_v2(Bucket=bucket, Prefix="out/")["Contents"]
    for key in (one["Key"] for one in listed):
        write(tmp_path / key, minio.client.get_object(Bucket=bucket, Key=key)["Body"].read())
    assert stored(out) == stored(tmp_path / "expected")
    assert len(files(out)) == len(expected)
    assert list(out.glob(".mdsfs-convert/*/")) == []


def test_a_store_that_fails_for_a_while_is_waited_for(source, convert, minio, monkeypatch):
    real, calls = S3Store.put, itertools.count()

    def put(store, name, content, *condition):
        if next(calls) % 3 < 2:
            content.read(10)
            raise TryAgainError("the server answered 503")
        return real(store, name, content, *condition)

    monkeypatch.setattr(S3Store, "put", put)
    bucket = minio.new_bucket()
    outcome = convert(source, f"s3://{bucket}", options=Options(endpoint_url=minio.endpoint))
    index = minio.client.get_object(Bucket=bucket, Key="index.json")["Body"].read()
    assert index == outcome.dataset.content


def test_a_mended_input_is_converted_again_and_the_rest_is_kept(
    tmp_path, source, convert, out, caplog
):
    write(source / "c.jsonl", [*ROWS[:200], {"id": "x"}])
    with pytest.raises(DatasetError, match=r"c\.jsonl, line 201"):
        convert(source, out, shard_size=2048)
    write(source / "c.jsonl", ROWS[100:110])
    outcome = convert(source, out, shard_size=2048)
    assert "inputs have changed" in caplog.text
    assert outcome.shards_written < len(shards(out)) / 2
    assert read(out) == ROWS + ROWS[100:110]
    convert(source, tmp_path / "whole", shard_size=2048)
    assert files(out) == files(tmp_path / "whole")

    write(source / "c.jsonl", ROWS[:10])
    with pytest.raises(UsageError, match="have changed since"):
        convert(source, out, shard_size=2048)
    with pytest.raises(UsageError, match=r"c\.jsonl' already, but that has changed since"):
        convert(source, out, shard_size=2048, append=True)


def test_an_input_that_changes_during_the_run_stops_it(tmp_path, convert, out):
    source = write(tmp_path / "in.jsonl", ROWS)
    code = f"f = lambda record: open({str(source)!r}, 'a').write('\\n') and record"
    with pytest.raises(ChangedError, match="changed during the conversion"):
        convert(source, out, code=code)


@pytest.mark.parametrize("name", ["notes.txt", "shard.00000.00000.mds.zstd", "index.json", "a/b"])
@pytest.mark.parametrize("append", [False, True])
def test_a_folder_with_other_files_is_refused_untouched(source, convert, out, name, append):
    write(out / name, b"mine")
    with pytest.raises(UsageError, match="holds"):
        convert(source, out, append=append)
    assert files(out, "**/*") == {name: b"mine"}


def test_another_command_is_refused_unless_nothing_was_written(tmp_path, source, convert, out):
    with pytest.raises(DatasetError, match="line 2"):
        convert(write(tmp_path / "bad.jsonl", [{"a": 1}, {"a": "b"}]), out)
    convert(source, out, shard_size=2048, part=1, parts=2)
    with pytest.raises(UsageError, match="unfinished conversion with other arguments"):
        convert(source, out, shard_size=2048, columns=("id",))
    convert(source, out, shard_size=2048)
    with pytest.raises(UsageError, match="--append"):
        convert(source, out, shard_size=4096)
    assert read(out) == ROWS


def test_append_replaces_only_the_index_and_happens_once(
    tmp_path, source, convert, out, monkeypatch
):
    convert(source, out)
    before, more = files(out), write(tmp_path / "more.jsonl", records(50, seed=1))
    with pytest.raises(UsageError, match="needs the dataset's columns"):
        convert(more, out, append=True, columns=("id",))
    with pytest.raises(DatasetError, match="line 1: the field 'id'"):
        convert(more, out, append=True, code="f = lambda record: record | {'id': 0.5}")
    assert files(out) == before
    with monkeypatch.context() as patch, pytest.raises(DeniedError):
        failing_after(patch, 3)
        convert(more, out, append=True)
    assert files(out).items() > before.items()
    for _ in range(2):
        convert(more, out, append=True)
        assert read(out) == ROWS + records(50, seed=1)
    after = files(out)
    assert {name for name in before if after[name] != before[name]} == {"index.json"}
    assert after["index.1.json"] == before["index.json"]
    assert about(out)["revision"] == 2


def test_an_append_that_fails_at_the_index_is_resumed_to_the_same_bytes(
    tmp_path, source, convert, out, monkeypatch
):
    more = write(tmp_path / "more.jsonl", records(50, seed=1))
    for folder in out, tmp_path / "whole":
        convert(source, folder)
    convert(more, tmp_path / "whole", append=True)
    with monkeypatch.context() as patch, pytest.raises(DeniedError):
        failing_after(patch, 6)  # The manifest, a receipt, its shard, and three beside the index.
        convert(more, out, append=True)
    assert read(out) == ROWS
    convert(more, out, append=True)
    assert files(out) == files(tmp_path / "whole")


def test_append_takes_the_encodings_of_another_writer(tmp_path, convert, out):
    old, new = [{"n": 1, "ids": [2]}], [{"n": 3, "ids": [4, 5]}]
    write_mds(out, {"n": "uint8", "ids": "ndarray:int32"}, old, hashes=["xxh3_64"])
    convert(write(tmp_path / "in.jsonl", new), out, append=True)
    assert read(out) == old + new
    assert shards(out)[1]["column_encodings"] == shards(out)[0]["column_encodings"]


def test_append_refuses_another_tokenizer(tmp_path, source, convert, out):
    convert(source / "a.jsonl", out, tokenizer=BYTE_TOKENIZER)
    other = write(
        tmp_path / "other.json", BYTE_TOKENIZER.read_bytes().replace(b"endoftext", b"end")
    )
    with pytest.raises(UsageError, match="another tokenizer"):
        convert(source / "b.jsonl.gz", out, tokenizer=other, append=True)


def test_an_unfinished_conversion_of_version_1_is_finished(tmp_path, convert, out, monkeypatch):
    """Its hashes cover the input's URL and version, so the test gives it the same ones."""
    monkeypatch.setattr("mdsfs.convert.inputs.stored_file.InputFile.version", "stored")
    shutil.copytree(STORED / "unfinished", out)
    monkeypatch.chdir(STORED)
    outcome = convert("/proc/self/cwd/input.jsonl", out, shard_size=1024, tokenizer=BYTE_TOKENIZER)
    assert 0 < outcome.shards_written < len(shards(out))
    assert read(out) == read(STORED / "finished")
    assert about(out)["tokenizer"] is None
    assert len(list(out.glob("shard.*"))) == len(shards(out))
    again = convert("/proc/self/cwd/input.jsonl", out, shard_size=1024, tokenizer=BYTE_TOKENIZER)
    assert again.shards_written == 0

    write(out / ".mdsfs-convert/7.json", [{"version": 3}])
    with pytest.raises(UsageError, match="later release"):
        convert("input.jsonl", out, append=True)


def test_append_adds_only_the_files_that_are_new(tmp_path, source, convert, out):
    convert(source / "a.jsonl", out)
    assert convert(source, out, append=True).passed_over == 1
    write(source / "0.jsonl", records(5, seed=1))
    assert convert(source, out, append=True).passed_over == 2
    before = files(out)
    assert convert(source / "*", out, append=True).passed_over == 3
    assert files(out) == before
    assert read(out) == ROWS + records(5, seed=1)
    assert [origin["samples"] for origin in about(out)["inputs"]] == [300, 100, 5]
    with pytest.raises(UsageError, match="another copy"):
        convert(write(source / "b.jsonl", ROWS[300:]), out, append=True)


def test_append_adds_only_the_new_files_of_a_folder_of_files(tmp_path, convert, out):
    write(tmp_path / "in/cats/1", b"1")
    convert(tmp_path / "in/cats", out, whole_files=True)
    write(tmp_path / "in/cats/2", b"2")
    assert convert(tmp_path / "in", out, whole_files=True, append=True).passed_over == 1
    assert [row["data"] for row in read(out)] == [b"1", b"2"]


def test_append_knows_the_inputs_of_version_1(tmp_path, convert, out, monkeypatch):
    monkeypatch.setattr("mdsfs.convert.inputs.stored_file.InputFile.version", "stored")
    shutil.copytree(STORED / "finished", out)
    monkeypatch.chdir(tmp_path)
    shutil.copy(STORED / "input.jsonl", tmp_path)
    write(tmp_path / "a.jsonl", [{"id": 99, "text": "new"}])
    outcome = convert("/proc/self/cwd/*.jsonl", out, tokenizer=BYTE_TOKENIZER, append=True)
    assert outcome.passed_over == 1
    assert read(out) == [*read(STORED / "finished"), {"id": 99, "input_ids": list(b"new")}]
    assert about(out)["tokenizer"] is None


@pytest.mark.parametrize(
    "limit", ["formats.index_builder.MAX_SAMPLES", "formats.index.MAX_INDEX_BYTES"]
)
def test_an_append_that_would_not_mount_is_refused(
    tmp_path, source, convert, out, monkeypatch, limit
):
    convert(source, out)
    index = (out / "index.json").read_bytes()
    monkeypatch.setattr(f"mdsfs.{limit}", len(ROWS) if "SAMPLES" in limit else len(index))
    with pytest.raises(DatasetError, match="limit"):
        convert(write(tmp_path / "more.jsonl", ROWS[:1]), out, append=True)
    assert (out / "index.json").read_bytes() == index


def test_counts_do_not_depend_on_parts_or_interruptions(source, convert, out, monkeypatch):
    settings = {"shard_size": 2048, "code": REPEATING}
    with monkeypatch.context() as patch, pytest.raises(DeniedError):
        failing_after(patch, 31)
        convert(source, out, **settings)
    convert(source, out, part=2, parts=2, **settings)
    finished = convert(source, out, part=1, parts=2, **settings).finished
    assert (finished.records["read"], finished.samples) == (400, 660)
    assert [origin["samples"] for origin in about(out)["inputs"]] == [510, 150]


def test_what_version_2_stored_is_finished_and_known(convert, tmp_path, monkeypatch):
    monkeypatch.setattr("mdsfs.convert.inputs.stored_file.InputFile.version", "stored")
    monkeypatch.setattr("os.path.realpath", lambda path, **_: path)
    monkeypatch.chdir(STORED)
    shutil.copytree(STORED.with_name("version-2"), tmp_path, dirs_exist_ok=True)
    source, settings = "/proc/self/cwd/input.jsonl", {"tokenizer": BYTE_TOKENIZER}
    assert convert(source, tmp_path / "unfinished", shard_size=1024, **settings).shards_written == 2
    assert read(tmp_path / "unfinished") == read(tmp_path / "finished")
    assert about(tmp_path / "unfinished")["tokenizer"] == about(tmp_path / "finished")["tokenizer"]
    assert convert(source, tmp_path / "finished", append=True, **settings).passed_over == 1


def test_append_refuses_a_moved_file_and_labels_that_the_dataset_lacks(tmp_path, convert, out):
    convert(write(tmp_path / "a/0.jsonl", [{"input_ids": [1]}]), out)
    (tmp_path / "a").rename(tmp_path / "b")
    with pytest.raises(UsageError, match="if it has only moved"):
        convert(tmp_path / "b", out, append=True)
    labelled = write(tmp_path / "1.jsonl", [{"input_ids": [1], "labels": [1]}])
    with pytest.raises(UsageError, match="no column 'labels'"):
        convert(labelled, out, append=True)


def test_append_knows_the_inputs_of_version_1_around_a_newer_one(tmp_path, convert, out):
    paths = [write(tmp_path / f"in/{name}.jsonl", [{"id": 1, "input_ids": [2]}]) for name in "abc"]
    for path, seconds in zip(paths, (1, 9, 2), strict=True):
        os.utime(path, (seconds, seconds))
    shutil.copytree(STORED / "finished", out)
    manifest = json.loads((out / ".mdsfs-convert/00000.json").read_text())
    old = [(str(p), f"{p.stat().st_size}-{p.stat().st_mtime_ns}") for p in paths[::2]]
    manifest["inputs"] = xxhash.xxh3_64_hexdigest(json.dumps(["", old]).encode())
    write(out / ".mdsfs-convert/00000.json", [manifest])
    assert convert(tmp_path / "in", out, append=True).passed_over == 2


@pytest.mark.parametrize("modified", [1, 10**9], ids=["old", "copied later"])
def test_append_finds_an_input_of_version_1_by_its_samples(tmp_path, convert, out, modified):
    shutil.copytree(STORED / "finished", out)
    os.utime(out / ".mdsfs-convert/00000.json", (2, 2))
    before, given = files(out), {"tokenizer": BYTE_TOKENIZER, "append": True}
    rows = list(map(json.loads, (STORED / "input.jsonl").read_text().splitlines()))
    old = write(tmp_path / "in/b.jsonl", rows[5:])
    new = write(tmp_path / "in/a.jsonl", [rows[0], {"id": 99, "text": "new"}])
    for path in old, new:
        os.utime(path, (modified, modified))
    with pytest.raises(UsageError, match=r"has samples of '.*/b\.jsonl' already"):
        convert(tmp_path / "in", out, **given)
    assert files(out) == before
    convert(new, out, **given)
    assert len(read(out)) == len(rows) + 2
