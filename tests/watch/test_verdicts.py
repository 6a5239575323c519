"""On real mounts: each verdict appears when its condition is caused, and the outputs agree."""

import json
import os
import random
import subprocess
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.rig import patches
from tests.rig.corpus import Corpus
from tests.rig.environment import ROOT, free_port, wait_until
from tests.rig.mds import write_mds

CORPUS = Corpus(shards=12, per_shard=100, mean_tokens=500)


def metrics_of(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as answer:
        families = text_string_to_metric_families(answer.read().decode())
    return {sample.name: sample.value for family in families for sample in family.samples}


def test_keeping_up_and_what_the_metrics_and_the_trace_say(mount, mdsfs, faulty, tmp_path):
    store, port = faulty(CORPUS.write(tmp_path / "data")), free_port()
    store.inject("503")
    trace = tmp_path / "trace.json"
    mounted = mount(store, metrics_addr=f"127.0.0.1:{port}", trace=trace, prefetch_shards=0)
    # Backwards, since bytes that are read ahead count as served too.
    read = sum(len(mounted.value("input_ids", i).read_bytes()) for i in range(149, 49, -1))
    wait_until(lambda: mounted.status()["verdict"] == "keeping up")
    # The share of the time spent waiting is judged over a period that moves, so it can rise again.
    wait_until(lambda: mdsfs("status", mounted).stdout.startswith("keeping up: "))
    status = json.loads(mdsfs("status", mounted, json=True).stdout)
    metrics = metrics_of(port)
    truth = {
        "opens": 100,
        "served_bytes": read,
        "downloads": 2,
        "retries": 1,
        "downloaded_bytes": sum(get.sent for get in store.gets()),
    }
    assert {name: status[name] for name in truth} == truth
    assert {name: metrics[f"mdsfs_{name}_total"] for name in truth} == truth
    page = (ROOT / "docs/formats.md").read_text()
    assert [name for name in metrics if not name.startswith("mdsfs_") or name not in page] == []
    assert [key for key in [*status, *status["recent"]] if f"`{key}`" not in page] == []

    spans = {
        (e["name"], e["args"].get("shard")) for e in json.loads(trace.read_text()) if e["ph"] == "b"
    }
    assert spans >= {(name, shard) for name in ("fetch", "wait") for shard in (0, 1)}
    assert any("decompress" in name for name, _ in spans)

    (tmp_path / "other").mkdir()
    taken = mdsfs("mount", store, tmp_path / "other", metrics_addr=f"127.0.0.1:{port}", check=False)
    assert taken.returncode == 1
    assert "--metrics-addr" in taken.stderr


def test_waiting_for_the_store(mount, mdsfs, faulty, tmp_path):
    store = faulty(CORPUS.write(tmp_path / "data"))
    mounted = mount(store)
    with store.hold(halfway=True):
        reader = subprocess.Popen(["cat", mounted.value("id", 300)], stdout=subprocess.PIPE)
        wait_until(lambda: mounted.status()["verdict"] == "waiting for the store")
        shown = mdsfs("status", mounted).stdout
    assert reader.communicate(timeout=30)[0].decode() == CORPUS.name(300)
    assert shown.startswith("waiting for the store: ")
    assert "s3://bucket/shard.00003.mds.zstd" in shown


def test_thrashing_the_cache(mount, faulty, tmp_path):
    mounted = mount(faulty(CORPUS.write(tmp_path / "data")), cache_size="600K")
    for i in random.Random(0).sample(range(len(CORPUS)), 50):
        assert mounted.value("input_ids", i).read_bytes() == CORPUS.tokens(i).tobytes()
    assert mounted.status()["verdict"] == "thrashing the cache"
    wait_until(lambda: "shuffled/" in mounted.log, "the warning")


def test_thrashing_is_judged_by_the_size_of_shards_once_decompressed(mount, faulty, tmp_path):
    rows = ({"text": f"{i:04d}" * 1000} for i in range(600))
    data = write_mds(tmp_path / "data", {"text": "str"}, rows, per_shard=50, compression="zstd")
    mounted = mount(faulty(data), cache_size="600K")
    for i in random.Random(0).sample(range(600), 50):
        assert mounted.value("text", i).read_text() == f"{i:04d}" * 1000
    status = mounted.status()
    assert status["downloaded_bytes"] < status["served_bytes"]
    assert status["verdict"] == "thrashing the cache"


def test_limited_by_the_daemons_core(mount, tmp_path):
    """One endless request keeps the daemon busy, however little CPU the readers get."""
    mounted = mount(CORPUS.write(tmp_path / "data", compression=None), patch=patches.spin_on_spin)
    with subprocess.Popen(["stat", mounted / "rows/spin"]) as reader:
        try:
            wait_until(lambda: mounted.status()["verdict"] == "limited by the daemon's core")
        finally:
            reader.kill()


def test_the_relays_work_counts_as_busy_too(mount, tmp_path):
    port = free_port()
    mounted = mount(CORPUS.write(tmp_path / "data"), metrics_addr=f"127.0.0.1:{port}")

    def run_time(pid):
        return sum(map(int, Path(f"/proc/{pid}/schedstat").read_text().split()[:2])) / 1e9

    def counted_for_the_relay():
        return metrics_of(port)["mdsfs_busy_seconds_total"] - run_time(daemon)

    daemon, before, ran = mounted.daemon_pid, run_time(mounted.pid), 0
    counted = counted_for_the_relay()
    while ran < 0.5:
        os.statvfs(mounted)  # Unlike a sample, which the kernel keeps, this reaches the relay.
        ran = run_time(mounted.pid) - before
    wait_until(lambda: counted_for_the_relay() > counted + 0.4, "the relay's time to be counted")


@pytest.mark.parametrize("folder", [".", "shuffled/seed=1,window=64"])
def test_a_killed_reader_no_longer_waits_and_its_shards_are_not_fetched(
    folder, mount, faulty, tmp_path
):
    corpus = Corpus(shards=64, per_shard=4, mean_tokens=20)
    store = faulty(corpus.write(tmp_path / "data"))
    mounted = mount(store, max_downloads=4)
    with store.hold(halfway=True):
        batch = mounted / folder / "batches/256/000000/0000000000.safetensors"
        with subprocess.Popen(["cat", batch]) as reader:
            wait_until(lambda: len(store.gets()) == 4 and mounted.status()["waiting_readers"])
            reader.kill()
        wait_until(lambda: not mounted.status()["transfers"], "the downloads to end")
        assert mounted.status()["waiting_readers"] == 0
    assert mounted.value("input_ids", 255).read_bytes() == corpus.tokens(255).tobytes()
    assert mounted.status()["downloads"] == 1 and len(store.gets()) <= 4 + 4 + 1
