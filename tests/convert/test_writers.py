"""Runs at once, whose writes are held and pass each other, never lose, repeat or damage data."""

import itertools
import json
import random
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import xxhash

from mdsfs.convert import output_folder
from mdsfs.convert.output_folder import OutputFolder
from mdsfs.errors import DeniedError, MdsfsError, TryAgainError, UsageError
from mdsfs.options import Options
from mdsfs.stores.s3.store import S3Store
from tests.convert.datasets import read, write
from tests.rig.command import MDSFS

RANDOM_MAP = "import os\nf = lambda record: record | {'noise': 'x' * os.urandom(1)[0]}"
"""Two runs of it cut their shards at different records."""
STORES = ["local", "local with no locks", "s3", "s3 ignoring conditions", "s3 denying conditions"]


class Output:
    """Reads OUTPUT with no code of ours."""

    def __init__(self, folder, server=None):
        self.folder, self.server = folder, server
        self.bucket = server and server.new_bucket()
        self.url = f"s3://{self.bucket}" if server else folder
        self.options = Options(endpoint_url=server and server.endpoint)
        self._seen = {}

    def get(self, name):
        if not self.server:
            return (self.folder / name).read_bytes() if (self.folder / name).exists() else None
        try:
            return self.server.client.get_object(Bucket=self.bucket, Key=name)["Body"].read()
        except self.server.client.exceptions.NoSuchKey:
            return None

    def verify(self):
        """Returns all the files that the index names, and the index."""
        if not (content := self.get("index.json")):
            return {}
        index, found = json.loads(content), {"index.json": content}
        for file in (shard["zip_data"] for shard in index["shards"]):
            name = file["basename"]
            found[name] = shard = self.get(name)
            assert shard, f"{name} is missing"
            assert xxhash.xxh3_64_hexdigest(shard) == file["hashes"]["xxh3_64"]
            assert self._seen.setdefault(name, shard) == shard
        assert all(map(self.get, index["mdsfs"]["scans"]))
        return found

    def ids(self, scratch):
        for name, content in self.verify().items():
            write(scratch / name, content)
        return Counter(row["id"] for row in read(scratch))


@pytest.fixture(params=STORES)
def output(request, tmp_path, monkeypatch):
    kind, put = request.param, S3Store.put

    def careless_put(store, name, content, replacing):
        if replacing is not None and "denying" in kind:
            raise DeniedError("HTTP 501")
        return put(store, name, content)

    def no_flock(*_):
        raise OSError("not implemented")

    if "conditions" in kind:
        monkeypatch.setattr(S3Store, "put", careless_put)
    if "no locks" in kind:
        monkeypatch.setattr(output_folder, "fcntl", SimpleNamespace(flock=no_flock, LOCK_EX=0))
    quick = SimpleNamespace(monotonic=time.monotonic, sleep=lambda t: time.sleep(t / 10))
    monkeypatch.setattr(output_folder, "time", quick)
    return Output(tmp_path / "out", request.getfixturevalue("minio") if "s3" in kind else None)


def hold_writes(monkeypatch, output, seed):
    """Holds a write until others have passed it, and checks the dataset after each that counts."""
    chance, passed, moved = random.Random(seed), [0], threading.Condition()
    put, remove = OutputFolder._put, OutputFolder.remove

    def held_put(folder, name, *arguments):
        with moved:
            goal = passed[0] + chance.choice([5, 20] if name == "index.json" else [0, 0, 0, 2, 40])
            moved.wait_for(lambda: passed[0] >= goal, timeout=0.1)
        written = put(folder, name, *arguments)
        with moved:
            passed[0] += 1
            moved.notify_all()
        if name == "index.json":
            output.verify()
        return written

    def checked_remove(folder, names):
        remove(folder, names := list(names))
        if any(name.startswith(("shard", "index")) for name in names):
            output.verify()

    monkeypatch.setattr(OutputFolder, "_put", held_put)
    monkeypatch.setattr(OutputFolder, "remove", checked_remove)


def at_once(calls):
    """Whether each ended well."""

    def succeeds(call):
        try:
            return bool(call())
        except MdsfsError:
            return False

    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(succeeds, calls))


def rows(name, count=10):
    return [{"id": f"{name}{n}", "text": "t" * 100} for n in range(count)]


def once(names, count=10):
    return Counter(row["id"] for name in names for row in rows(name, count))


@pytest.mark.parametrize("seed", range(2))
def test_appends_at_once_are_each_in_the_dataset_once(tmp_path, convert, output, monkeypatch, seed):
    def append(names):
        paths = [tmp_path / f"{name}.jsonl" for name in names]
        settings = {"code": RANDOM_MAP, "shard_size": 2048, "options": output.options}
        return lambda: convert(*paths, output.url, append=True, **settings)

    for name in "abcdez":
        write(tmp_path / f"{name}.jsonl", rows(name))
    commands = ["a", "b", "b", "c", "cd", "e"]
    convert(tmp_path / "z.jsonl", tmp_path / "loads the map", code=RANDOM_MAP)
    first = "z" * seed
    if first:
        append(first)()
    hold_writes(monkeypatch, output, seed)
    ended_well = at_once(list(map(append, commands)))
    # Only the two that share an input have a reason to fail.
    assert [*ended_well[:3], ended_well[3] or ended_well[4], ended_well[5]] == [True] * 5
    added = set("".join(itertools.compress(commands, ended_well)) + first)
    assert output.ids(tmp_path / "first") == once(added)
    for names in commands:
        append(names)()
    assert output.ids(tmp_path / "second") == once("abcde" + first)
    revision = json.loads(output.get("index.json"))["mdsfs"]["revision"]
    kept = [json.loads(output.get(f"index.{n}.json")) for n in range(1, revision)]
    assert [index["mdsfs"]["revision"] for index in kept] == list(range(1, revision))


@pytest.mark.parametrize("seed", range(2))
def test_each_part_twice_at_once_gives_each_sample_once(
    tmp_path, convert, output, monkeypatch, seed
):
    source = write(tmp_path / "in.jsonl", [row | {"text": "t" * 400} for row in rows("a", 40)])
    convert(source, tmp_path / "loads the map", code=RANDOM_MAP)
    code = {"code": RANDOM_MAP, "shard_size": 1024, "options": output.options, "parts": 2}
    hold_writes(monkeypatch, output, seed)
    calls = [lambda k=k: convert(source, output.url, part=k, **code) for k in (1, 2, 1, 2)]
    assert at_once(calls) == [True] * 4
    assert output.ids(tmp_path / "copy") == once("a", 40)


def test_of_two_conversions_into_one_folder_one_wins(tmp_path, convert, output, monkeypatch):
    paths = {name: write(tmp_path / f"{name}.jsonl", rows(name)) for name in "ab"}
    hold_writes(monkeypatch, output, 0)
    calls = [lambda p=p: convert(p, output.url, options=output.options) for p in paths.values()]
    (winner,) = itertools.compress(paths, at_once(calls))
    assert output.ids(tmp_path / "first") == once(winner)
    convert(*paths.values(), output.url, options=output.options, append=True)
    assert output.ids(tmp_path / "second") == once("ab")


def test_a_late_copy_of_a_run_leaves_published_files_alone(tmp_path, convert, out, monkeypatch):
    source, put, seen = write(tmp_path / "in.jsonl", rows("a")), OutputFolder._put, {}

    def identities():
        return {path.name: path.stat().st_ino for path in out.glob("[!.]*")}

    def overtaken_put(folder, name, *arguments):
        if name.startswith("shard") and not seen:
            seen["started"] = 0
            convert(source, out)
            seen.clear()
            seen.update(identities())
        return put(folder, name, *arguments)

    monkeypatch.setattr(OutputFolder, "_put", overtaken_put)
    assert convert(source, out).dataset
    assert identities() == seen


def test_an_index_whose_answer_is_lost_is_not_added_to_twice(tmp_path, convert, minio, monkeypatch):
    output, put, lost = Output(None, minio), S3Store.put, []

    def unanswered_put(store, name, *arguments):
        written = put(store, name, *arguments)
        if name == "index.json" and written:
            lost.append(name)
            raise TryAgainError("the connection was reset")
        return written

    monkeypatch.setattr(S3Store, "put", unanswered_put)
    for name in "ab":
        source = write(tmp_path / f"{name}.jsonl", rows(name))
        convert(source, output.url, options=output.options, append=True)
    assert len(lost) == 2
    assert output.ids(tmp_path / "copy") == once("ab")


def test_the_lock_of_a_killed_run_is_named(tmp_path, convert, minio, monkeypatch):
    output, source = Output(None, minio), write(tmp_path / "a.jsonl", rows("a"))
    minio.client.put_object(Bucket=output.bucket, Key=".mdsfs-convert/lock.0123", Body=b"")
    monkeypatch.setattr(output_folder, "_LOCK_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(UsageError, match=r"remove .*lock\.0123"):
        patch.setattr(OutputFolder, "_honours_conditions", False)
        convert(source, output.url, options=output.options)
    assert convert(source, output.url, options=output.options).shards_written == 0


def test_six_commands_append_at_once(tmp_path, out):
    paths = [write(tmp_path / f"{name}.jsonl", rows(name)) for name in "abcdef"]
    runs = [subprocess.Popen([MDSFS, "convert", path, out, "--append"]) for path in paths]
    assert [run.wait(100) for run in runs] == [0] * 6
    assert Counter(row["id"] for row in read(out)) == once("abcdef")


def test_a_bucket_with_object_lock_takes_a_dataset(tmp_path, convert, minio):
    minio.client.create_bucket(Bucket="locked", ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
    minio.client.put_object_lock_configuration(
        Bucket="locked", ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )
    output = Output(None, minio)
    output.bucket = "locked"
    for name in "ab":
        source = write(tmp_path / f"{name}.jsonl", rows(name))
        convert(source, "s3://locked", options=output.options, append=True)
    assert output.ids(tmp_path / "copy") == once("ab")


def test_a_denied_write_names_the_permission(tmp_path, convert, minio):
    bucket = minio.new_bucket()
    arns = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    allowed = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    policy = {"Version": "2012-10-17", "Statement": [allowed | {"Resource": arns}]}
    minio.client.put_bucket_policy(Bucket=bucket, Policy=json.dumps(policy))
    options = Options(endpoint_url=minio.endpoint, no_sign_request=True)
    with pytest.raises(DeniedError, match="s3:PutObject"):
        convert(write(tmp_path / "a.jsonl", rows("a")), f"s3://{bucket}", options=options)
