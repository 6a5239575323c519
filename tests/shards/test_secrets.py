"""No credential reaches a log, an error, a file of the mount, the mount table or the cache."""

import contextlib
import math
from pathlib import Path

import pytest

MARK = "hunter2"


@pytest.mark.parametrize("way", ["keys", "password", "signed query", "endpoint password"])
def test_a_secret_appears_nowhere(way, data, store, mount, mdsfs, cache_dir, tmp_path):
    with_login = store.endpoint.replace("//", f"//user:{MARK}@")
    source, options = {
        "keys": (store, {}),
        "password": (f"{with_login}/bucket", {}),
        "signed query": (f"{store.http_url}?X-Amz-Signature={MARK}&sig={MARK}", {}),
        "endpoint password": (store, {"endpoint_url": with_login}),
    }[way]
    keys = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
    options |= {"env": dict.fromkeys(keys, MARK), "log_level": "debug", "cache_dir": cache_dir}
    mounted = mount(source, trace=tmp_path / "trace", fetch_timeout=1, prefetch_shards=0, **options)
    faults = ["denied", "missing", "expired", "flip", "reset"]
    for number, fault in enumerate(faults):
        store.inject(fault, f"shard.{number:05d}.*", times=math.inf)
    failures = 0
    for number in range(len(faults) + 1):
        failures += 1
        with contextlib.suppress(OSError):
            mounted.value("input_ids", number * 20).read_bytes()
            failures -= 1
    assert failures == len(faults)

    shown = {name: (mounted / name).read_text() for name in ("dataset.json", "status.json")}
    shown["mount table"] = Path("/proc/self/mountinfo").read_text()
    mounted.close()
    shown |= {"log": mounted.log, "trace": (tmp_path / "trace").read_text()}
    store.inject("denied", "index.json")
    failed = mdsfs("info", source, check=False, **options)
    assert failed.returncode == 1
    shown["error"] = failed.stdout + failed.stderr
    for path in cache_dir.rglob("*"):
        shown[path] = f"{path} {path.read_bytes() if path.is_file() else ''}"
    assert [place for place, text in shown.items() if MARK in text] == []
