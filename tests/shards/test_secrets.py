"""No credential reaches a log, an error, a file of the mount, the mount table or the cache."""

import contextlib
import math
from pathlib import Path

import pytest

from mdsfs.cli.secrets import check_env_file
from mdsfs.errors import UsageError
from tests.rig.command import MDSFS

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
    shown |= {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in mounted.pids}
    mounted.close()
    shown |= {"log": mounted.log, "trace": (tmp_path / "trace").read_text()}
    store.inject("denied", "index.json")
    failed = mdsfs("info", source, check=False, **options)
    assert failed.returncode == 1
    shown["error"] = failed.stdout + failed.stderr
    for path in cache_dir.rglob("*"):
        shown[path] = f"{path} {path.read_bytes() if path.is_file() else ''}"
    assert [place for place, text in shown.items() if MARK in text] == []


def test_no_process_of_a_job_shows_a_secret_that_was_typed(store, mdsfs, point):
    typed = [
        f"{store.http_url.replace('//', f'//me:1{MARK}@')}?sig=2{MARK}",
        *("--store-option", f"header.Authorization=Bearer 3{MARK}"),
        f'-ocache_size=1G,store_option="header.X-Key=4{MARK},é"',
    ]
    look = (
        f"cat /proc/$PPID/cmdline /proc/$(grep -Po '\"pid\": \\K\\d+' {point}/status.json)/cmdline"
    )
    shown = mdsfs("run", *typed, point, "--", "sh", "-c", look).stdout
    assert MARK not in shown
    assert shown.count("header.Authorization=***") == shown.count(f"{MDSFS}\0run\0") == 2
    assert store.requests[0].headers["authorization"] == f"Bearer 3{MARK}"


@pytest.mark.parametrize(
    ("line", "is_secret"),
    [
        (f"AWS_SECRET_ACCESS_KEY={MARK}", True),
        (f'#HF_TOKEN="{MARK}"\r', True),
        (f"MDSFS_SOURCE=/data https://me:{MARK}@host/corpus", True),
        (f"MDSFS_STORE_OPTION=anon=false,az.sas_token={MARK}", True),
        ("#AWS_SECRET_ACCESS_KEY=\nAWS_WEB_IDENTITY_TOKEN_FILE=/run/token", False),
        ("MDSFS_STORE_OPTION=token=anon\nMDSFS_SOURCE=hdfs://me@host/corpus", False),
    ],
)
def test_an_env_file_with_a_secret_must_be_private(line, is_secret, tmp_path):
    (file := tmp_path / "corpus.env").write_text(f"MDSFS_MOUNTPOINT=/mnt/corpus\n{line}\n")
    file.chmod(0o600)
    check_env_file({"MDSFS_ENV_FILE": str(file)})
    file.chmod(0o644)
    refusal = pytest.raises(UsageError, match=f"^(?!.*{MARK}).*chmod 600")
    with refusal if is_secret else contextlib.nullcontext():
        check_env_file({"MDSFS_ENV_FILE": str(file)})


def test_a_secret_is_not_sent_to_two_servers_unasked(data, store, faulty, mdsfs):
    other, header = faulty(data.folder), f"header.Authorization={MARK}"
    refused = mdsfs("info", store.http_url, other.http_url, store_option=header, check=False)
    assert refused.returncode == 2 and "http.header.Authorization" in refused.stderr
    assert store.requests == other.requests == []
    mdsfs("info", store.http_url, other.http_url, store_option=f"http.{header}")
