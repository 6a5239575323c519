"""On real mounts: each verdict appears when its condition is caused, and the outputs agree."""

import json
import random
import subprocess
import sys
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.rig.corpus import Corpus
from tests.rig.environment import ROOT, free_port, wait_until

CORPUS = Corpus(shards=12, per_shard=100, mean_tokens=500)

HAMMER = """
import os, sys
while True:
    os.statvfs(sys.argv[1])
"""


def test_keeping_up_and_what_the_metrics_and_the_trace_say(mount, mdsfs, faulty, tmp_path):
    store, port = faulty(CORPUS.write(tmp_path / "data")), free_port()
    store.inject("503")
    trace = tmp_path / "trace.json"
    mounted = mount(store, metrics_addr=f"127.0.0.1:{port}", trace=trace, prefetch_shards=0)
    # Backwards, since bytes that are read ahead count as served too.
    read = sum(len(mounted.value("input_ids", i).read_bytes()) for i in range(149, 49, -1))
    wait_until(lambda: mounted.status()["verdict"] == "keeping up")

    assert mdsfs("status", mounted).stdout.startswith("keeping up: ")
    status = json.loads(mdsfs("status", mounted, json=True).stdout)
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as answer:
        families = text_string_to_metric_families(answer.read().decode())
    metrics = {sample.name: sample.value for family in families for sample in family.samples}
    truth = {
        "opens": 100,
        "served_bytes": read,
        "downloads": 2,
        "retries": 1,
        "downloaded_bytes": sum(get.sent for get in store.gets()),
    }
    assert {name: status[name] for name in truth} == truth
    assert {name: metrics[f"mdsfs_{name}_total"] for name in truth} == truth
    page = (ROOT / "docs/commands.md").read_text()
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


def test_limited_by_the_daemons_core(mount, tmp_path):
    mounted = mount(CORPUS.write(tmp_path / "data", compression=None))
    # Unlike a sample, which the kernel keeps, each statvfs reaches the daemon.
    readers = [subprocess.Popen([sys.executable, "-c", HAMMER, mounted]) for _ in range(4)]
    try:
        wait_until(lambda: mounted.status()["verdict"] == "limited by the daemon's core")
    finally:
        for reader in readers:
            reader.kill()
            reader.wait()
