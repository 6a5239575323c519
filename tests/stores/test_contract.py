"""What every store promises, checked against a server of its kind."""

import dataclasses
import json
import logging
import random
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mdsfs.errors import ChangedError, DamagedError, DeniedError, MissingError, TryAgainError
from mdsfs.options import Options
from mdsfs.stores.checksums import checked
from mdsfs.stores.model import Precondition
from mdsfs.stores.sources import reopen_source
from tests.rig.corpus import Corpus
from tests.rig.environment import ACCESS_KEY, SECRET_KEY, environment_with
from tests.stores.sites import SITES, read

BIG = random.Random(0).randbytes(2_300_000)
ODD = "a b+c%20d#é&=;'"
FILES = {
    "data/big": BIG,
    "data/small": b"0123456789" * 10,
    "data/empty": b"",
    "data/deep/er/file": b"deep",
    f"data/{ODD}/{ODD}.mds": b"odd",
    "data-too/file": b"beside",
    **{f"many/{name}/part/file": name.encode() for name in ("b", "a2", "a10", "A", "c", ".hidden")},
    "many/a-file": b"",
}
LINKED = [name for name in SITES if name not in ("local", "zip-local", "hdfs-stand-in")]


def only(*names):
    """Deselects in place of a second parametrisation, which would start each server again."""

    def mark(test):
        test.sites = names
        return test

    return mark


@pytest.fixture(scope="module", params=SITES)
def site(request, isolated, tmp_path_factory):
    with SITES[request.param](tmp_path_factory.mktemp(request.param)) as started:
        started.put(FILES)
        yield started


@pytest.fixture
def link(site):
    site.link.faults = 0
    yield site.link
    site.link.fault = None


@pytest.fixture(autouse=True)
def no_secret_is_logged(caplog):
    caplog.set_level(logging.DEBUG)
    yield
    assert_no_secret("\n".join(record.getMessage() for record in caplog.get_records("call")))


def assert_no_secret(text):
    assert "SECRET" not in text
    assert SECRET_KEY not in text


def failure(kind, call, *args):
    with pytest.raises(kind) as caught:
        call(*args)
    assert_no_secret("".join(traceback.format_exception(caught.value.with_traceback(None))))
    return str(caught.value)


def test_a_file_arrives_whole_in_chunks_of_a_megabyte_at_most(site):
    store = site.open()
    with store.get("big", Precondition()) as download:
        chunks = list(download.chunks)
    assert b"".join(chunks) == BIG
    assert all(0 < len(chunk) <= 1 << 20 for chunk in chunks)
    assert read(store, "empty") == b""
    assert read(store, "deep/er/file") == b"deep"


@only("moto", "minio", "gcs", "azure", "hub", "zip-local", "zip-http")
def test_a_changed_bit_fails_the_checksum_that_the_store_states(site):
    with site.open().get("big", Precondition()) as download:
        assert b"".join(checked(download.chunks, download.checksum)) == BIG
    with pytest.raises(DamagedError):
        list(checked(iter([BIG[:-1], bytes([BIG[-1] ^ 1])]), download.checksum))


def test_stat_and_get_describe_the_same_version(site):
    store = site.open()
    for name in ("big", "small", "empty"):
        info = store.stat(name, Precondition())
        assert info.size == len(FILES[f"data/{name}"]) or "/gzip/" in store.url
        assert abs(info.now / 1e9 - time.time()) < 30
        if site.sees_changes:
            assert info.tag
            assert 0 <= (info.now + info.tick - info.modified) / 1e9 < 300
        for span in (None, range(3, 5)):
            with store.get(name, Precondition(tag=info.tag, not_after=info.now), span) as download:
                assert (download.info.tag, download.info.modified) == (info.tag, info.modified)
                assert download.info.size in (info.size, None) or info.size is None


def test_a_span_gives_what_a_slice_would(site):
    store, end = site.open(), len(BIG)
    spans = [(0, 1), (7, 7), (1000, 1_500_000), (end - 1, end), (end - 5, end + 5), (end, end + 5)]
    for start, stop in spans:
        assert read(store, "big", span=range(start, stop)) == BIG[start:stop], (start, stop)
    assert read(store, "empty", span=range(4)) == b""


def test_a_download_says_whether_it_can_be_split(site, request):
    name = request.node.callspec.params["site"]
    cannot = ("http-bare", "http-gzip", "zip-local", "zip-http-bare")
    with site.open().get("big", Precondition(), range(5, 9)) as download:
        # With no ETag it depends on the file's age.
        assert download.ranged == (name not in cannot) or name == "http-no-etag"


def test_odd_letters_work_in_folders_and_names(site):
    assert read(site.open(), f"{ODD}/{ODD}.mds") == b"odd"
    assert read(site.open().below(ODD), f"{ODD}.mds") == b"odd"
    assert read(site.open(f"data/{ODD}"), f"{ODD}.mds") == b"odd"


def test_an_absent_file_is_missing_and_the_message_names_it(site):
    store = site.open()
    assert "absent" in failure(MissingError, store.stat, "absent", Precondition())
    assert "absent" in failure(MissingError, read, store, "absent")
    failure(MissingError, read, site.open("nowhere"), "big")
    failure(MissingError, read, store, "deep")


def test_folders_are_listed_and_a_star_matches_them_in_order(site):
    assert site.open().folders() == [ODD, "deep"]
    found = [read(store, "file") for store in site.stores("many/*/part")]
    assert found == [b"A", b"a10", b"a2", b"b", b"c"]
    assert [read(store, "file") for store in site.stores("m*/a*/*")] == [b"a10", b"a2"]
    failure(MissingError, site.stores, "many/z*")


def test_a_listing_names_the_files_and_agrees_with_stat(site):
    store = site.open("many/a2/part")
    assert site.open("many/a2").listing().files == {}
    ((name, listed),) = store.listing().files.items()
    found = store.stat(name, Precondition())
    assert name == "file"
    assert listed or store.location.scheme not in ("s3", "gs", "az", "hf")
    assert listed is None or dataclasses.replace(listed, now=found.now) == found
    assert list(site.open().below(ODD).listing().files) == [f"{ODD}.mds"]


def test_a_folder_has_one_spelling_with_no_secret_in_it(site):
    spellings = ("data/deep", "data/deep/", "data//deep/index.json")
    stores = [site.open().below("deep"), *map(site.open, spellings)]
    assert len({(store.url, store.endpoint) for store in stores}) == 1
    assert_no_secret(stores[0].url + stores[0].endpoint + repr(stores[0]))
    assert (stores[0].local_path("file") is not None) == stores[0].url.startswith("/")


def test_many_threads_share_a_store(site):
    store, starts = site.open(), range(0, 24_000, 1000)
    with ThreadPoolExecutor(8) as pool:
        got = list(pool.map(lambda n: read(store, "big", span=range(n, n + 999)), starts))
    assert got == [BIG[n : n + 999] for n in starts]


def test_a_download_that_is_left_spoils_no_other(site):
    store = site.open()
    for _ in range(3):
        with store.get("big", Precondition()) as download:
            next(download.chunks)
        assert read(store, "small") == FILES["data/small"]


@only(*(name for name in SITES if name != "http-bare"))
def test_versions_never_mix(site):
    site.put({"versions/file": b"old"})
    store = site.open("versions")
    old = store.stat("file", Precondition())
    time.sleep(old.tick / 1e9 + 0.02)
    site.put({"versions/file": b"new"})
    guards = [Precondition(tag=old.tag), Precondition(not_after=old.now)][: 1 + site.sees_changes]
    later = site.open("versions")
    for guard in guards:
        if site.keeps_old_version:
            assert read(store, "file", guard) == b"old"
        elif site.sees_changes:
            failure(ChangedError, read, store, "file", guard)
            failure(ChangedError, store.stat, "file", guard)
        else:
            failure(TryAgainError, read, store, "file", guard)
        failure(ChangedError, read, later, "file", guard, range(1, 2))
        failure(ChangedError, later.stat, "file", guard)
    # A tag decides alone.
    assert (
        read(later, "file", Precondition(old.now, later.stat("file", Precondition()).tag)) == b"new"
    )


def test_a_source_reopens_as_it_was_without_a_request(site):
    site.put({"again/1/file": b"one", "again/2/file": b"two"})
    stores = site.stores("again/*")
    tags = [store.stat("file", Precondition()).tag for store in stores]
    pins = json.dumps([store.pinned() for store in stores])
    assert_no_secret(pins)

    connections = site.link and site.link.connections
    again = reopen_source(site.url("again/*"), json.loads(pins), Options(**site.options))
    assert connections == (site.link and site.link.connections)
    assert [(s.url, s.endpoint) for s in again] == [(s.url, s.endpoint) for s in stores]
    assert read(again[1], "file", Precondition(tag=tags[1])) == b"two"

    if site.keeps_old_version:
        site.put({"again/1/file": b"new"})
        again = reopen_source(site.url("again/*"), json.loads(pins), Options(**site.options))
        assert read(again[0], "file") == b"one"


@only("minio", "http-password", "http-signed", "azure", "hub")
def test_wrong_credentials_are_denied(site):
    # A store for each, as MinIO hangs up unannounced after a refusal, which reads as "try again".
    wrong = dataclasses.replace(site, **site.wrong_secret)
    failure(DeniedError, read, wrong.open(), "small")
    failure(DeniedError, wrong.open().stat, "small", Precondition())
    failure(DeniedError, wrong.open().folders)


@only(*LINKED)
def test_a_fault_is_met_once_and_the_next_try_works(site, link):
    store = site.open()
    read(store, "big", span=range(1))
    for link.fault in ("503", "429", "reset", "cut"):
        link.faults = 0
        failure(TryAgainError, read, store, "big")
        if link.fault != "cut":
            failure(TryAgainError, store.stat, "big", Precondition())
        assert link.faults == 1 + (link.fault != "cut"), link.fault
    link.fault = None
    assert read(store, "big") == BIG


@only("minio", "http-plain", "http-gzip", "zip-http", "gcs", "azure", "hub")
def test_silence_ends_by_itself(site, link):
    store = site.open(fetch_timeout=1.5)
    for link.fault in ("stall", "silence"):
        assert "silent" in failure(TryAgainError, read, store, "big")


@only("minio", "http-plain", "http-gzip", "zip-http", "gcs", "azure", "hub")
def test_a_link_that_turns_slow_shows_progress(site, link):
    link.fault = "slow"
    with site.open().get("big", Precondition()) as download:
        # Waiting for a full megabyte would take minutes.
        got = b"".join(next(download.chunks) for _ in range(12))
    assert got == BIG[: len(got)]
    assert len(got) < 1 << 20


@only("local", "minio", "http-bare", "http-gzip", "zip-http", "gcs", "azure", "hub")
def test_a_mount_serves_the_writers_input(site, mount, tmp_path):
    check_mount(site, mount, tmp_path)


@only("hdfs-stand-in", "http-password")
def test_a_mount_that_reads_by_ranges_serves_the_writers_input(site, mount, tmp_path):
    check_mount(site, mount, tmp_path, range_reads=True)


def check_mount(site, mount, folder, **options):
    corpus = Corpus(shards=2, per_shard=10)
    corpus.write(folder / "0")
    corpus.write(folder / "1", compression=None)
    site.put({f"mds/{p.relative_to(folder)}": p.read_bytes() for p in folder.glob("*/*")})
    options |= site.options
    pairs = [f"--store-option={k}={v}" for k, v in options.pop("store_option", {}).items()]
    mounted = mount(site.url("mds/*"), *pairs, log_level="debug", patch=site.patch, **options)
    for index in range(2 * len(corpus)):
        expected = corpus.tokens(index % len(corpus))
        np.testing.assert_array_equal(np.load(mounted.sample("input_ids", index)), expected)
    shown = [mounted / "dataset.json", mounted / "status.json", *mounted.cache_dir.rglob("*")]
    for path in filter(lambda path: path.is_file(), shown):
        assert_no_secret(str(path) + path.read_text("latin-1"))
    with open("/proc/self/mountinfo") as table:
        assert_no_secret("".join(line for line in table if str(mounted.path) in line))
    assert_no_secret(mounted.log)


@only("minio")
def test_a_mount_reads_googles_urls_with_hmac_keys(site, mount, tmp_path, monkeypatch):
    """MinIO checks the signatures, as Google's S3 endpoint does."""
    monkeypatch.setenv("GCS_KEY", ACCESS_KEY)
    monkeypatch.setenv("GCS_SECRET", SECRET_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "for another store")
    google = dataclasses.replace(
        site, source=site.source.replace("s3:", "gs:"), options={"store_option": site.options}
    )
    check_mount(google, mount, tmp_path)


@only("azure")
def test_azure_takes_a_signature_in_the_url_the_environment_or_an_option(site, monkeypatch):
    from azure.storage.blob import generate_container_sas

    key = site.service.credential.account_key
    signature = generate_container_sas(
        "account", "container", key, permission="r", expiry="2100-01-01T00:00:00Z"
    )
    where = (
        f"AccountName=account;SharedAccessSignature=sig=x;BlobEndpoint=http://{site.host}/account"
    )
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", where)
    bare = dataclasses.replace(site, options={})
    failure(DeniedError, read, bare.open(), "small")
    abfs = f"abfss://container@account.dfs.core.windows.net/{{}}?{signature}"
    stores = [
        bare.open(store_option={"sas_token": signature}),
        dataclasses.replace(bare, source=abfs).open(),
    ]
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", f"?{signature}")
    for store in [*stores, bare.open()]:
        assert store.endpoint == f"http://{site.host}/account"
        assert read(store, "small") == FILES["data/small"]
        assert "sig=" not in store.url


@only("azure")
def test_azure_reads_a_public_container_and_names_an_absent_one(site):
    site.service.create_container("public", public_access="blob").upload_blob("data/a", b"open")
    anonymous = site.wrong_secret["options"]["store_option"] | {"anon": "True"}
    public = dataclasses.replace(site, source="az://public/{}")
    assert read(public.open(store_option=anonymous), "a") == b"open"
    absent = dataclasses.replace(site, source="az://absent/{}").open()
    assert "no container 'absent'" in failure(DeniedError, read, absent, "a")


@only("hub")
def test_the_hub_serves_the_revision_that_is_named(site):
    def at(revision):
        source = site.source.replace("/{}", f"@{revision}/{{}}")
        return dataclasses.replace(site, source=source).open()

    for ref in ("v1", "refs/pr/3", "a/b"):
        sha = site.hub.commit({"data/file": ref.encode()}, ref)
        for revision in (sha, ref.replace("/", "%2F"), ref.replace("a/b", sha)):
            assert read(at(revision), "file") == ref.encode()
    assert "no revision 'v2'" in failure(DeniedError, read, at("v2"), "file")
    site.hub.gated = True
    try:
        assert "accept its terms" in failure(DeniedError, read, site.open(), "small")
    finally:
        site.hub.gated = False


@only("hub")
def test_the_hubs_own_client_understands_the_stand_in(site):
    code = """if True:
        import huggingface_hub as hf
        name, kind = "owner/corpus", {"repo_type": "dataset"}
        file = hf.get_hf_file_metadata(hf.hf_hub_url(name, "data/big", **kind))
        assert hf.dataset_info(name, revision="main").sha == file.commit_hash
        print(file.size, file.etag, len(list(hf.list_repo_tree(name, "many", **kind))))"""
    env = environment_with({"HF_HUB_OFFLINE": None})
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    tag = site.open().stat("big", Precondition()).tag.strip('"')
    assert done.stdout.split() == [str(len(BIG)), tag, "7"], done.stderr
