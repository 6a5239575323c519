"""What the real litdata encrypted opens with its password, and with nothing else."""

import base64
import hashlib
import json
import shutil
import sys
from pathlib import Path

import pytest

from mdsfs.errors import DamagedError, DatasetError, UsageError
from mdsfs.formats.index import parse_index
from tests.formats.mounted import assert_eio, row_of
from tests.formats.oracle import SECRETS, read_folder
from tests.formats.releases import samples
from tests.formats.specimens import chunk, encrypt, pytree, write_litdata
from tests.formats.stored_datasets import KEY_FILE, PASSWORD, RELEASE
from tests.rig.environment import wait_until

VARIABLE = "MDSFS_DECRYPTION_PASSWORD"


@pytest.mark.parametrize("name", ["secret-sample", "secret-chunk-zstd"])
def test_a_wrong_password_stops_the_mount(name, mdsfs, point, tmp_path):
    options = {"decryption_key_file": KEY_FILE, "cache_dir": tmp_path / "cache", "check": False}
    done = mdsfs("mount", RELEASE / name, point, env={VARIABLE: "hunter2"}, **options)
    assert done.returncode == 1 and f"the password in {VARIABLE} is wrong" in done.stderr
    assert "hunter2" not in done.stdout + done.stderr and not list(point.iterdir())


def test_a_restart_and_offline_need_no_store_and_no_secret_is_shown(mount, mdsfs, faulty, tmp_path):
    store = faulty(shutil.copytree(RELEASE / "secret-chunk-zstd", tmp_path / "data"))
    options = {"decryption_key_file": KEY_FILE, "cache_dir": tmp_path / "cache"}
    said = [mdsfs(command, store, env=PASSWORD, **options) for command in ("verify", "scan")]
    trace, with_cr = tmp_path / "trace.json", {VARIABLE: samples.PASSWORD + "\r"}
    served = mount(store, env=with_cr, log_level="debug", trace=trace, **options)
    assert row_of(served, 2)["text"] == samples.text(2)
    store.requests.clear()
    served.kill_daemon()
    assert row_of(served, 1)["id"] == samples.integer(1)
    assert row_of(mount(store, env=PASSWORD, offline=True, **options), 0)["id"] == 7
    fetched = {request.name for request in store.requests if request.method == "GET"}
    assert fetched <= {"chunk-0-1.zstd.bin"}
    wrong = mdsfs("info", store, env={VARIABLE: "x"}, offline=True, check=False, **options)
    assert wrong.returncode == 1 and "is wrong" in wrong.stderr

    said.append(mdsfs("status", served))
    texts = [served.log, json.dumps(served.status()), *(d.stdout + d.stderr for d in said)]
    served.close()
    files = [trace, *(path for path in served.cache_dir.rglob("*") if path.is_file())]
    shown = b"".join([*map(str.encode, texts), *(path.read_bytes() for path in files)])
    salt = json.loads(KEY_FILE.read_text())["salt"]
    key = hashlib.pbkdf2_hmac(
        "sha256", samples.PASSWORD.encode(), base64.urlsafe_b64decode(salt), 480_000
    )
    for secret in (b"correct horse", salt.encode(), key, base64.urlsafe_b64encode(key)):
        assert secret not in shown


def plain_files(cache):
    files = (path for path in cache.rglob("*") if path.is_file())
    return [p for p in files if p.suffix == ".shard" or samples.text(2).encode() in p.read_bytes()]


def test_decrypted_shards_last_as_long_as_a_mount_uses_them(mount, mdsfs, point, tmp_path):
    source, cache = RELEASE / "secret-chunk-zstd", tmp_path / "cache"
    options = {"env": PASSWORD, "decryption_key_file": KEY_FILE, "cache_dir": cache}
    mdsfs("mount", source, point, **options)
    with mount(source, **options) as other:
        assert row_of(other, 2)["text"] == samples.text(2)
        (other / "parquet/000000.parquet").read_bytes()
    mdsfs("restart", point)
    mdsfs("cache", "list", cache_dir=cache)
    assert len(plain_files(cache)) >= 2
    shutil.rmtree(cache)
    (point / "parquet/000001.parquet").read_bytes()
    assert len(plain_files(cache)) >= 2
    mdsfs("unmount", point)
    assert plain_files(cache) == []


def test_decrypted_shards_go_after_a_crash_or_a_command_unless_they_are_to_be_kept(
    mount, mdsfs, tmp_path
):
    source, cache = RELEASE / "secret-sample", tmp_path / "cache"
    options = {"env": PASSWORD, "decryption_key_file": KEY_FILE, "cache_dir": cache}
    crashed = mount(source, **options)
    assert row_of(crashed, 2)["text"] == samples.text(2)
    daemon = crashed.daemon_pid
    crashed.kill()
    wait_until(lambda: not list(Path(f"/proc/{daemon}").glob("task/*/fd/*")), "the daemon to end")
    assert plain_files(cache)
    mdsfs("verify", RELEASE / "../litdata-0.2.12/labelled", cache_dir=cache)
    assert plain_files(cache) == []
    mdsfs("show", source, sample=2, **options)
    assert "--keep-decrypted" in mdsfs("warm", source, check=False, **options).stderr
    assert plain_files(cache) == []
    mdsfs("warm", source, keep_decrypted=True, **options)
    mdsfs("cache", "list", cache_dir=cache)
    assert plain_files(cache)


def test_a_changed_byte_fails_only_its_shard(mount, tmp_path):
    folder = shutil.copytree(RELEASE / "secret-sample", tmp_path / "data")
    stored = bytearray((folder / "chunk-0-1.bin").read_bytes())
    stored[-30] ^= 2
    (folder / "chunk-0-1.bin").write_bytes(stored)
    served = mount(folder, env=PASSWORD, decryption_key_file=KEY_FILE)
    assert_eio(served.sample("text", 4, "txt"))
    assert "cannot be decrypted" in served.log and row_of(served, 0)["text"] == "plain"


@pytest.mark.parametrize(
    ("name", "secrets", "error", "cause"),
    [
        ("secret-sample", (b"", "pw"), DatasetError, "no key file was given"),
        ("secret-sample", (SECRETS[0], ""), DatasetError, f"{VARIABLE} is not set"),
        ("secret-sample", (b'{"password": "pw"}', "pw"), UsageError, "this is another file$"),
        ("secret-sample", (b"\xff pw", "pw"), UsageError, "this is another file$"),
        ("record-rsa", SECRETS, UsageError, "RSAEncryption.save wrote; this is another file$"),
    ],
)
def test_a_refusal_names_what_is_missing(name, secrets, error, cause):
    with pytest.raises(error, match=cause):
        parse_index((RELEASE / name / "index.json").read_bytes(), {}, lambda: secrets)


def test_a_chunk_that_is_not_encrypted_as_its_index_says_is_damaged(tmp_path):
    config = {"encryption": {"algorithm": "fernet", "level": "sample"}}
    stored = chunk(encrypt(pytree(b"a")), pytree(b"in the clear"))
    with pytest.raises(DamagedError, match="cannot be decrypted"):
        read_folder(write_litdata(tmp_path / "d", 0, ["str"], stored, 2, **config))


def test_encryption_without_cryptography_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(DatasetError, match=r"mdsfs\[encryption\]"):
        parse_index((RELEASE / "secret-sample/index.json").read_bytes(), {}, lambda: SECRETS)


WRITE_WITH_RSA = """
    import sys
    from litdata.streaming.writer import BinaryWriter
    from litdata.utilities.encryption import RSAEncryption
    import numpy as np, os

    os.chdir(sys.argv[1])
    RSAEncryption("hunter2").save("other.json")
    key = RSAEncryption("hunter2")
    key.save("key.json")
    key.save_keys("private.pem", "public.pem")
    for key.level, compression in ("sample", None), ("sample", "zstd"), ("chunk", None):
        os.mkdir(folder := f"{key.level}-{compression}")
        whole = {"compression": compression, "compression_level": "chunk"} if compression else {}
        writer = BinaryWriter(folder, chunk_size=2, encryption=key, **whole)
        for n in range(5):
            writer[n] = {"id": n, "x": np.arange(n + 1, dtype=np.int16)}
        writer.done()
        writer.merge()
"""


def test_rsa_opens_with_either_saved_form_of_its_key_and_with_no_other(
    tmp_path, peers, mount, mdsfs
):
    peers.run(WRITE_WITH_RSA, tmp_path)
    sources = [tmp_path / name for name in ("sample-None", "sample-zstd", "chunk-None")]
    # The JSON holds its own password, and the PEM does not.
    for name, env in ("key.json", {}), ("private.pem", {VARIABLE: "hunter2\r"}):
        with mount(*sources, decryption_key_file=tmp_path / name, env=env) as served:
            served.kill_daemon()
            rows = [row_of(served, n) for n in range(15)]
            assert rows == [{"id": n, "x": list(range(n + 1))} for n in range(5)] * 3
        assert not list(served.cache_dir.rglob("*.shard"))
    for source, name, password, cause in [
        (sources[0], "other.json", "hunter2", "is not the file that was saved with it"),
        (sources[2], "other.json", "hunter2", "is not the file that was saved with it"),
        (sources[0], "private.pem", "hunter3", f"the password in {VARIABLE} is wrong"),
        (sources[0], "public.pem", "hunter2", "this is another file"),
    ]:
        options = {"decryption_key_file": tmp_path / name, "env": {VARIABLE: password}}
        refusal = mdsfs("info", source, check=False, **options).stderr
        assert cause in refusal and "hunter" not in refusal
