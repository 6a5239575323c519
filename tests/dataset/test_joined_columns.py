"""--join gives each sample its own values from other datasets, or an error."""

import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trio

from mdsfs.errors import MdsfsError
from mdsfs.options import Options
from mdsfs.shards.versions.choice import read_dataset
from mdsfs.shards.versions.updates import has_newer_version
from tests.formats.mounted import assert_eio, row_of
from tests.formats.specimens import chunk, pytree, write_litdata
from tests.formats.stored_datasets import KEY_FILE, PASSWORD, RELEASE
from tests.rig.mds import read_index, write_index, write_mds, write_shard

FIRST = {"caption": "str", "id": "int", "input_ids": "ndarray:uint16"}
OTHER = {"caption": "str", "id": "int32", "latent": "ndarray:float32:2", "score": "float64"}
COUNT = 60


def first_row(n):
    return {"caption": f"old {n}", "id": n, "input_ids": list(range(1, n % 9 + 2))}


def other_row(n):
    return {"caption": f"new {n}" * (n % 3), "id": n, "latent": [n, -n], "score": n / 4}


def write_first(folder, numbers=range(COUNT), **settings):
    return write_mds(folder, FIRST, map(first_row, numbers), **settings)


def write_other(folder, numbers=range(COUNT), columns=OTHER, **settings):
    return write_mds(folder, columns, map(other_row, numbers), **settings)


def rows_of(served, count=COUNT):
    return [row_of(served, n) for n in range(count)]


def opened(*sources, join=(), **options):
    options = Options(join=tuple(map(str, join)), **options)
    return trio.run(read_dataset, list(map(str, sources)), options)


def test_shards_need_not_line_up_and_later_columns_replace_earlier_ones(tmp_path, mount, faulty):
    data = tmp_path / "data"
    write_first(data / "a", range(25), per_shard=[7, 0, 1, 17], compression="zstd")
    write_first(data / "b", range(25, COUNT), per_shard=20)
    write_other(data / "other/0", range(30), per_shard=[3, 0, 2, 25], compression="zstd")
    write_other(data / "other/1", range(30, COUNT), per_shard=4)
    table = pa.table({"id": range(COUNT), "score": [f"s{n}" for n in range(COUNT)]})
    pq.write_table(table, tmp_path / "last.parquet")
    store = faulty(data)
    joins = f"--join={store.url}/other/*", f"--join={tmp_path}/last.parquet"
    served = mount(store / "a", data / "b", *joins, join_on="id")
    assert len(store.gets()) == 2
    truth = [first_row(n) | other_row(n) | {"score": f"s{n}"} for n in range(COUNT)]
    assert rows_of(served, 8) == truth[:8]
    served.kill_daemon()
    assert rows_of(served) == truth
    assert np.load(served.sample("latent", 31)).tolist() == [31, -31]
    described = served.describe()
    assert (described["num_shards"], described["source_counts"]) == (6, [25, 35])
    assert (
        described["columns"]["id"]["encoding"] == "int" and "--join" in described["absent"]["mds"]
    )


def test_a_column_that_some_shards_lack_is_null_for_their_samples(tmp_path, mount):
    other, without = tmp_path / "other", {"id": "int32"}
    entries = [
        write_shard(other, f"{start}.mds", columns, map(other_row, range(start, start + 15)))
        for start, columns in [(0, OTHER), (15, without), (30, without), (45, OTHER)]
    ]
    served = mount(write_first(tmp_path / "a"), join=write_index(other, entries), join_on="id")
    for n, row in enumerate(rows_of(served)):
        expected = dict.fromkeys(OTHER) if 15 <= n < 45 else other_row(n)
        assert dict.fromkeys(OTHER) | row == first_row(n) | expected | {"id": n}
    assert np.load(served.sample("latent", 14)).tolist() == [14, -14]


@pytest.mark.parametrize("replaces", [False, True])
def test_large_shards_and_malformed_samples_keep_their_places(replaces, tmp_path, mount):
    def text(n):
        return f"{n}:" * (n * 7919 % 90_000)

    samples = [pytree(f"{n}".encode(), text(n).encode()) for n in range(COUNT)]
    samples[41] = pytree(b"41")
    first = write_litdata(tmp_path / "a", [0, 0], ["str", "str"], chunk(*samples), COUNT)
    key, name = opened(first).columns
    added = name if replaces else "more"
    rows = [{key: str(n), added: text(n + 1)} for n in range(COUNT)]
    other = write_mds(tmp_path / "b", dict.fromkeys(rows[0], "str"), rows, per_shard=23)
    served = mount(first, join=other, join_on=key)
    assert_eio(served.sample(added, 41, "txt"))
    for n in set(range(COUNT)) - {41}:
        assert row_of(served, n) == {name: text(n)} | rows[n]


def test_a_sample_out_of_place_is_an_error_for_its_shard(tmp_path, mount, mdsfs):
    numbers = list(range(COUNT))
    numbers[23], numbers[24] = 24, 23
    first = write_first(tmp_path / "a")
    options = {"join": write_other(tmp_path / "b", numbers, OTHER | {"id": "int"}), "join_on": "id"}
    served = mount(first, **options)
    assert row_of(served, 19) == first_row(19) | other_row(19)
    assert_eio(served.sample("latent", 23))
    assert "sample 23 has 23 in 'id', but 24 in" in served.log
    done = mdsfs("verify", first, check=False, cache_dir=served.cache_dir, **options)
    assert done.returncode == 1 and "sample 23 has" in done.stderr


def test_a_joined_shard_that_was_replaced_is_an_error(tmp_path, mount):
    other = write_other(tmp_path / "b")
    served = mount(write_first(tmp_path / "a"), join=other, join_on="id")
    path = other / "shard.00003.mds"
    path.write_bytes(path.read_bytes().replace(b"new", b"NEW"))
    served.kill_daemon()
    assert_eio(served.sample("caption", 31, "txt"))
    assert "b/shard.00003.mds' has changed" in served.log


def test_the_cache_and_scans_keep_joins_apart(tmp_path, mount, mdsfs, faulty):
    data, options = tmp_path / "data", {"cache_dir": tmp_path / "cache", "join_on": "id"}
    write_first(data / "a", hashes=["xxh3_64"])
    store = faulty(data)
    options["join"] = (store / "b").url
    identities = [opened((store / "a").url, endpoint_url=store.endpoint)]
    for text in "x", "longer":
        rows = [{"id": n, "caption": text * n} for n in range(COUNT)]
        columns = {"id": "int", "caption": "str"}
        write_mds(data / "b", columns, rows, per_shard=COUNT, hashes=["xxh3_64"])
        store.clock_ahead += 2
        store.requests.clear()
        mdsfs("scan", store / "a", **options)
        assert len(store.gets("b/*.mds")) == 2
        with mount(store / "a", offline=True, **options) as served:
            assert served.sample("caption", 59, "txt").stat().st_size == 59 * len(text)
            assert [row["caption"] for row in rows_of(served)] == [r["caption"] for r in rows]
        joined = {"join": [options["join"]], "join_on": "id", "endpoint_url": store.endpoint}
        identities.append(opened((store / "a").url, **joined))
    assert rows_of(mount(store / "a", cache_dir=options["cache_dir"]), 2)[1] == first_row(1)
    for identity in "source_fingerprints", "content_fingerprints":
        assert len({getattr(each, identity)()[0] for each in identities} - {None}) == 3
    assert len({each.fingerprint for each in identities}) == 3
    asked = Options(join=(options["join"],), endpoint_url=store.endpoint)
    assert not trio.run(has_newer_version, [(store / "a").url], identities[2], asked)
    write_other(data / "b")
    (data / "b/index.json").touch()
    os.utime(data / "b/index.json", (0, 0))
    assert trio.run(has_newer_version, [(store / "a").url], identities[2], asked)


def test_a_dataset_made_from_a_mount_needs_no_column_to_match(tmp_path, mount, mdsfs):
    first = write_first(tmp_path / "a", hashes=["xxh3_64"])
    served, script = mount(first), tmp_path / "make.py"
    script.write_text("def score(record):\n    return {'score': record['id'] * 2}\n")
    making = {"map": f"{script}:score", "workers": 1}
    mdsfs("convert", served, tmp_path / "scores", **making)
    mdsfs("convert", served / "shuffled/seed=1", tmp_path / "shuffled", **making)
    copy = shutil.copytree(first, tmp_path / "copy")
    joined = mount(copy, join=tmp_path / "scores")
    assert rows_of(joined) == [first_row(n) | {"score": 2 * n} for n in range(COUNT)]
    assert opened(tmp_path / "scores", join=[first]).columns.keys() == {"score", *FIRST}
    changed = write_first(tmp_path / "changed", range(COUNT)[::-1], hashes=["xxh3_64"])
    for source, other in (first, "shuffled"), (changed, "scores"):
        with pytest.raises(MdsfsError, match=r"Nothing shows .* --join-on COLUMN"):
            opened(source, join=[tmp_path / other])
    refusal = mdsfs("mount", copy, joined, check=False).stderr
    assert f"joined with {tmp_path}/scores" in refusal


def test_plain_text_of_an_encrypted_join_leaves_the_cache(tmp_path, mount):
    options = {"env": PASSWORD, "decryption_key_file": KEY_FILE}
    secret = mount(RELEASE / "secret-sample", **options)
    rows = rows_of(secret, secret.describe()["num_samples"])
    first = write_mds(tmp_path / "a", {"text": "str"}, rows, per_shard=1)
    with mount(first, join=RELEASE / "secret-sample", join_on="text", **options) as served:
        assert rows_of(served, len(rows)) == rows
        assert list(served.cache_dir.rglob("*.shard"))
    assert not list(served.cache_dir.rglob("*.shard"))


@pytest.mark.parametrize(
    ("count", "columns", "key", "cause"),
    [
        (COUNT - 1, OTHER, "id", "has 59 samples, so it cannot be joined to a dataset of 60"),
        (COUNT, OTHER, None, "Nothing shows"),
        (COUNT, OTHER, "score", "must be a column of both .* share 'caption', 'id'"),
        (COUNT, FIRST, "id", "would replace the token column 'input_ids'"),
        (COUNT, {"id": "int"}, "id", "over the limit of 4 GiB. Swap"),
    ],
)
def test_refusals(count, columns, key, cause, tmp_path):
    rows = [first_row(n) | other_row(n) for n in range(count)]
    other = write_mds(tmp_path / "b", columns, rows, per_shard=5)
    if "GiB" in cause:
        entries = read_index(other)
        for entry in entries:
            entry["raw_data"]["bytes"] = 3 << 30
        write_index(other, entries)
    with pytest.raises(MdsfsError, match=cause):
        opened(write_first(tmp_path / "a"), join=[other], join_on=key)


@pytest.mark.parametrize(
    ("key_of", "per_shard"),
    [(lambda n: max(n // 10 * 10, n % 10), 1), (lambda n: n % 20, 20), (lambda n: min(n, 58), 20)],
    ids=["label", "row in its shard", "one repeat"],
)
def test_a_key_must_tell_samples_apart(key_of, per_shard, tmp_path, mount):
    rows = [{"id": key_of(n), "n": n} for n in range(COUNT)]
    first = write_mds(tmp_path / "a", {"id": "int"}, rows, per_shard=per_shard)
    other = write_mds(tmp_path / "b", {"id": "int", "n": "int"}, rows, per_shard=7)
    served = mount(first, join=other, join_on="id")
    with pytest.raises(OSError, match="Input/output"):
        rows_of(served)
    assert "have one value in 'id', so it cannot show" in served.log


def test_a_mistake_in_the_first_samples_fails_the_mount(tmp_path, mount):
    paths = [f"{n}.jpg" for n in range(12)]
    (tmp_path / "photos").mkdir()
    for path in paths:
        (tmp_path / "photos" / path).write_text(path)

    def table(name, paths):
        columns = {"path": paths, "data": [b""] * 12, "caption": [p.upper() for p in paths]}
        pq.write_table(pa.table(columns), tmp_path / f"{name}.parquet")
        return {"files": True, "join": tmp_path / f"{name}.parquet", "join_on": "path"}

    for options, cause in [
        (table("sorted", sorted(paths)), "never reorders: .* add --order name"),
        (table("natural", paths) | {"order": "name"}, 'sample 2 has "10.jpg" .* but "2.jpg"'),
        (
            table("natural", paths) | {"join_on": "data"},
            "0 and 11 have one value in 'data'",
        ),
    ]:
        with pytest.raises(AssertionError, match=cause):
            mount(tmp_path / "photos", **options)
    served = mount(tmp_path / "photos", order="name", **table("sorted", sorted(paths)))
    assert [row["caption"] for row in rows_of(served, 12)] == sorted(map(str.upper, paths))


def test_a_key_may_repeat_where_the_joined_values_do(tmp_path, mount):
    rows = [{"id": n % 9, "text": "x" * (n % 9), "n": n} for n in range(COUNT)]
    first = write_mds(tmp_path / "a", {"id": "int", "n": "int"}, rows, per_shard=20)
    other = write_mds(tmp_path / "b", {"id": "int", "text": "str"}, rows, per_shard=7)
    assert rows_of(mount(first, join=other, join_on="id")) == rows


@pytest.mark.parametrize("counted_by", ["convert", "scan", "scan file of a copy"])
def test_a_join_is_packed_with_the_counts_of_the_first_dataset(counted_by, tmp_path, mount, mdsfs):
    first, options = write_first(tmp_path / "a"), {"cache_dir": tmp_path / "cache"}
    if counted_by == "convert":
        mdsfs("convert", mount(first), first := tmp_path / "converted", shard_size="1K", workers=1)
    else:
        options |= {"scan_file": tmp_path / "scan"} if "file" in counted_by else {}
        mdsfs("scan", first, **options)
    if "copy" in counted_by:
        shutil.copytree(first.rename(tmp_path / "old"), first)
    rows = [other_row(n) | {"more": [n] * (n % 4 + 1)} for n in range(COUNT)]
    other = write_mds(tmp_path / "b", OTHER | {"more": "ndarray:int32"}, rows, per_shard=7)
    plain, served = mount(first, **options), mount(first, join=other, join_on="id", **options)

    def packed(top, name):
        paths = sorted((top / f"packed/length=16,{name}/rows").glob("*/*"))
        return [path.read_bytes() for path in paths]

    served.kill_daemon()
    for fit in "fit=cut", "fit=best":
        assert packed(served, fit) == packed(plain, fit) != []
    for n in range(COUNT):
        assert served.sample("caption", n, "txt").read_text() == rows[n]["caption"]
    assert "is not used" not in served.log
    assert os.listdir(served / "tokens/more") and not packed(served, "column=more")
    if "copy" not in counted_by:
        mdsfs("scan", first, join=other, join_on="id", **options)
        assert packed(served, "column=more")
