"""info, warm, verify and cache: the commands that mount nothing."""

import contextlib
import json
import math
import os
import pty
import re
import signal
import subprocess

import numpy as np

from tests.rig.command import MDSFS, arguments
from tests.rig.corpus import Corpus
from tests.rig.environment import environment_with, wait_until
from tests.rig.mds import read_index, write_mds


def test_info_reads_only_the_index_and_its_advice_works(mdsfs, mount, faulty, corpus, data):
    store = faulty(data)
    said = mdsfs("info", store).stdout
    described = json.loads(mdsfs("info", store, json=True).stdout)
    assert store.gets() == []
    assert "120 in 6 shards" in said
    raw = sum(shard["raw_data"]["bytes"] for shard in read_index(data))
    assert f"{raw / 1024:.1f} KiB" in said

    smallest = re.search(r"--cache-size (\w+)", said)[1]
    mounted = mount(store, cache_size=smallest, expect_fingerprint=described["fingerprint"])
    assert mounted.describe() == described
    for i in range(0, len(corpus), 19):
        sample = eval(said.splitlines()[-1].strip(), {"numpy": np, "mount": mounted.path, "i": i})
        assert np.array_equal(sample, corpus.tokens(i))


def test_info_shows_an_odd_column_name_as_text(mdsfs, tmp_path):
    name = "a\x1b[2J\n{b}'"
    said = mdsfs("info", write_mds(tmp_path, {name: "str"}, [{name: "x"}])).stdout
    assert r"a\x1b[2J\n{b}'" in said
    assert "\x1b" not in said


def test_warm_fills_the_cache_that_list_shows_and_clear_empties(
    mdsfs, mount, faulty, corpus, data, tmp_path
):
    store, cache = faulty(data), tmp_path / "cache"
    done = mdsfs("warm", store, shards="1:3", cache_dir=cache)
    assert "warming: 2 of 2 shards\n" in done.stderr
    assert sorted(get.name for get in store.gets()) == [f"shard.0000{n}.mds.zstd" for n in (1, 2)]
    assert re.search(r"s3://bucket +2 of 6", mdsfs("cache", "list", cache_dir=cache).stdout)

    mdsfs("warm", store, cache_dir=cache)
    assert len(store.gets()) == 6
    with store.outage(), mount(store, cache_dir=cache, offline=True) as mounted:
        assert mounted.value("input_ids", 119).read_bytes() == corpus.tokens(119).tobytes()

    (cache / "mine.txt").write_text("not the cache's")
    assert "freed" in mdsfs("cache", "clear", cache_dir=cache).stdout
    assert not list(cache.rglob("*.shard"))
    assert (cache / "mine.txt").exists()


def test_warm_refuses_what_cannot_fit_and_names_a_size_that_can(mdsfs, faulty, data, tmp_path):
    store, cache = faulty(data), tmp_path / "cache"
    refused = mdsfs("warm", store, cache_size="100K", cache_dir=cache, check=False)
    assert (refused.returncode, store.gets()) == (1, [])
    enough = re.search(r"--cache-size (\w+)", refused.stderr)[1]
    mdsfs("warm", store, cache_size=enough, cache_dir=cache)
    assert len(list(cache.rglob("*.shard"))) == 6
    past = mdsfs("warm", store, shards="5:7", cache_dir=cache, check=False)
    assert past.returncode == 2
    assert "6 shards" in past.stderr


def test_raw_local_shards_need_no_room(mdsfs, corpus, tmp_path):
    data = corpus.write(tmp_path / "raw", compression=None)
    assert "6 shards ready" in mdsfs("warm", data, cache_size="1K", cache_dir=tmp_path / "c").stdout


def test_warm_shows_a_bar_on_a_terminal_and_ctrl_c_ends_it(faulty, data, tmp_path):
    store = faulty(data)
    screen, terminal = pty.openpty()
    with store.hold("shard.00005*", halfway=True):
        command = subprocess.Popen(
            [MDSFS, *arguments("warm", store, cache_dir=tmp_path / "cache")],
            stderr=terminal,
            env=environment_with({"TERM": "xterm", "COLUMNS": 100}),
        )
        os.close(terminal)
        shown = bytearray()
        wait_until(lambda: shown.extend(os.read(screen, 65536)) or b"5 of 6" in shown)
        command.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):
            while piece := os.read(screen, 65536):
                shown += piece
        assert command.wait(10) == -signal.SIGINT
    os.close(screen)
    assert b"Traceback" not in shown
    assert b"\x1b[?25h" in shown, "the cursor is shown again"


def test_verify_names_every_bad_shard_even_if_a_good_copy_is_cached(mdsfs, tmp_path, faulty):
    data = Corpus(16, 3, 50).write(tmp_path / "data", hashes=["sha1"])
    store, cache = faulty(data), tmp_path / "cache"
    mdsfs("warm", store, cache_dir=cache)
    assert "none is bad" in mdsfs("verify", store, cache_dir=cache).stdout

    store.inject("flip", "shard.00001*", times=math.inf)
    (data / "shard.00002.mds.zstd").write_bytes(b"cut")
    for number in range(4, 16):
        (data / f"shard.{number:05d}.mds.zstd").unlink()
    done = mdsfs("verify", store, cache_dir=cache, fetch_timeout=3, check=False)
    assert done.returncode == 1
    assert {int(n) for n in re.findall(r"shard\.(\d+)", done.stderr)} == {1, 2, *range(4, 16)}
    assert "14 of 16 shards failed" in done.stderr


def test_verify_lists_the_samples_of_a_missing_shard_and_a_run_goes_on(mdsfs, mount, tmp_path):
    data, lists = Corpus(4, 3, 50).write(tmp_path / "data"), tmp_path / "lists"
    lists.mkdir()
    assert "wrote 0 samples" in mdsfs("verify", data, bad_list=lists / "none.txt").stdout
    (data / "shard.00002.mds.zstd").unlink()
    done = mdsfs("verify", data, bad_list=lists / "bad.txt", check=False)
    assert done.returncode == 1
    assert "samples 6 to 8" in done.stderr and "select/except=bad" in done.stderr
    served = mount(data, lists_dir=lists)
    stated = f"# fingerprint {served.describe()['fingerprint']}"
    assert (lists / "bad.txt").read_text().splitlines() == [stated, "6", "7", "8"]
    rows = sorted((served / "select/except=bad/rows/000000").iterdir())
    kept = [served / f"rows/000000/{n:010d}.json" for n in (0, 1, 2, 3, 4, 5, 9, 10, 11)]
    assert [row.read_bytes() for row in rows] == [row.read_bytes() for row in kept]
    assert ".txt" in mdsfs("verify", data, bad_list=lists / "bad.npy", check=False).stderr


def test_verify_lists_only_the_samples_whose_values_are_malformed(mdsfs, tmp_path):
    samples = [{"x": b"\4\11 not an array" if n == 4 else np.arange(3)} for n in range(6)]
    data = write_mds(tmp_path / "data", {"x": "ndarray:int64"}, samples, per_shard=3)
    assert mdsfs("verify", data, bad_list=tmp_path / "bad.txt", check=False).returncode == 1
    assert (tmp_path / "bad.txt").read_text().splitlines()[1:] == ["4"]


def test_verify_lists_no_shard_that_the_store_did_not_send(mdsfs, tmp_path, faulty):
    store = faulty(Corpus(2, 1, 5).write(tmp_path / "data"))
    store.inject("503", "shard.00001*", times=math.inf)
    done = mdsfs("verify", store, fetch_timeout=1, bad_list=tmp_path / "bad.txt", check=False)
    assert done.returncode == 1 and not (tmp_path / "bad.txt").exists()


def test_verify_gives_up_on_a_store_that_is_down(mdsfs, tmp_path, faulty):
    store = faulty(Corpus(100, 1, 5).write(tmp_path / "data"))
    store.inject("503", times=math.inf)
    done = mdsfs("verify", store, fetch_timeout=1, check=False)
    assert done.returncode == 1
    assert "not answering" in done.stderr
    assert len({get.name for get in store.gets()}) < 30
