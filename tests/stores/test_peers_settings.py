"""The URLs and variables of mosaicml-streaming and litdata."""

import base64
import hashlib
from urllib.parse import parse_qsl, urlsplit

import pytest

from mdsfs.errors import ChangedError, DeniedError, UsageError
from mdsfs.stores.model import Precondition
from mdsfs.stores.urls import public_name
from tests.stores.sites import AZURE_KEY, one_store, read

FILE = (200, {"ETag": '"1"'}, b"data")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("azure://container/a/b", "az://container/a/b"),
        ("azure-dl://container/a/", "az://container/a"),
        ("AZURE://me.blob.core.windows.net/box/a", "az://box@me.blob.core.windows.net/a"),
        ("azure-dl://me.dfs.core.windows.net/box", "az://box@me.dfs.core.windows.net"),
        ("wasbs://box@me.blob.core.windows.net/a", "az://box@me.blob.core.windows.net/a"),
        ("local:/data/a%20b/", "/data/a%20b"),
        ("local:///data/a", "/data/a"),
        ("dbfs:/Volumes/catalog/schema/a", "/Volumes/catalog/schema/a"),
        ("dbfs:///mnt/a", "/dbfs/mnt/a"),
    ],
)
def test_a_peers_url_means_one_of_ours(typed, meant):
    assert public_name(typed) == meant


@pytest.mark.parametrize("source", ["r2://bucket/a", "oci://bucket@namespace/a", "oci://bucket/a"])
def test_r2_and_oci_are_read_through_s3_and_never_from_aws(serve, source, monkeypatch):
    server = serve(lambda request: FILE)
    assert read(one_store(source, endpoint_url=server.url), "b") == b"data"
    assert server.requests[0].path == "/bucket/a/b"
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with pytest.raises(UsageError, match=r"--endpoint-url https://(ACCOUNT_ID\.r2|NAMESPACE)\."):
        one_store(source)


@pytest.mark.parametrize(
    ("source", "way"),
    [
        ("hf://buckets/me/box/a b", "'s3://box/a b' --endpoint-url https://s3.hf.co/me "),
        ("hf://buckets", "s3://BUCKET --endpoint-url https://s3.hf.co/OWNER "),
        ("dbfs:/mnt/a", "'/dbfs/mnt/a', which exists only on Databricks"),
        ("sftp://host/a", "sshfs"),
    ],
)
def test_a_url_that_we_cannot_read_gives_the_way_that_works(source, way):
    with pytest.raises(UsageError) as caught:
        one_store(source)
    assert way in str(caught.value)


def test_streamings_list_of_buckets_to_pay_for_covers_only_those(serve, monkeypatch):
    monkeypatch.setenv("MOSAICML_STREAMING_AWS_REQUESTER_PAYS", "first, second,")
    server = serve(lambda request: FILE)
    for bucket in ("first", "second", "third"):
        read(one_store(f"s3://{bucket}", endpoint_url=server.url), "file")
    payers = [request.headers["x-amz-request-payer"] for request in server.requests]
    assert payers == ["requester", "requester", None]


def test_streamings_azure_variables_rank_below_ours(monkeypatch):
    def login(source="azure://box/a", **settings):
        store = one_store(source, store_option=settings)
        account = store._account
        return urlsplit(store.endpoint).hostname.partition(".")[0], account._key

    monkeypatch.setenv("AZURE_ACCOUNT_NAME", "theirs")
    monkeypatch.setenv("AZURE_ACCOUNT_ACCESS_KEY", AZURE_KEY)
    assert login() == login("azure://theirs.blob.core.windows.net/box") == ("theirs", AZURE_KEY)
    query, _ = one_store("azure://box/a")._account.sign()
    assert dict(parse_qsl(query))["sp"] == "rl"

    assert login(account_key="AAAA") == ("theirs", "AAAA")
    assert login(sas_token="sig=1") == ("theirs", "")
    assert login(connection_string="AccountName=ours;AccountKey=AAAA") == ("ours", "AAAA")
    assert login("az://box@ours") == login(account_name="ours") == ("ours", "")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "ours")
    assert login() == ("ours", "")


@pytest.fixture
def hmac_keys(monkeypatch):
    monkeypatch.setenv("GCS_KEY", "GOOGKEY")
    monkeypatch.setenv("GCS_SECRET", "SECRET")


def test_googles_hmac_keys_sign_requests_and_give_the_json_apis_tag(serve, hmac_keys):
    md5 = base64.b64encode(hashlib.md5(b"data").digest()).decode()
    headers = {
        "ETag": '"1"',
        "x-goog-generation": "7",
        "x-goog-hash": f"crc32c=AAAAAA==, md5={md5}",
    }
    server = serve(lambda request: (200, headers, b"data"))
    settings = {"store_option": {"endpoint_url": server.url}, "no_sign_request": True}
    store = one_store("gs://bucket/a", **settings)

    assert store.stat("b", Precondition()).tag == md5
    assert read(store, "b", Precondition(tag=md5)) == b"data"
    assert (store.url, server.requests[1].path) == ("gs://bucket/a", "/bucket/a/b")
    assert "Credential=GOOGKEY/" in server.requests[1].headers["Authorization"]
    headers["x-goog-hash"] = "crc32c=AAAAAA=="
    assert store.stat("b", Precondition()).tag == "7"
    with pytest.raises(ChangedError):
        read(store, "b", Precondition(tag=md5))


def test_googles_hmac_keys_rank_below_a_token_and_are_named_when_refused(serve, hmac_keys):
    server = serve(lambda request: (403, {}, b"<Error><Code>InvalidAccessKeyId</Code></Error>"))
    settings = {"endpoint_url": server.url}
    with pytest.raises(DeniedError, match="GCS_KEY and GCS_SECRET"):
        one_store("gs://bucket", store_option=settings).stat("file", Precondition())
    with pytest.raises(DeniedError):
        read(one_store("gs://bucket", store_option=settings | {"token": "ours"}), "file")
    assert server.requests[-1].headers["Authorization"] == "Bearer ours"
