"""Logins, pages and failures that the emulators lack, as each vendor's documentation gives them."""

import contextlib
import json
import os
import select
import socket
import sys
import threading
import time
from urllib.parse import parse_qsl, urlsplit

import pytest

from mdsfs.errors import ChangedError, DeniedError, TryAgainError, UsageError
from mdsfs.stores.model import Precondition
from tests.rig.environment import wait_until
from tests.stores.sites import one_store, read

OBJECT = {"generation": "7", "size": "4", "timeCreated": "2025-01-01T00:00:00.500Z"}


def as_json(value):
    return 200, {"Content-Type": "application/json"}, json.dumps(value).encode()


def query(request):
    return dict(parse_qsl(urlsplit(request.path).query))


def gcs_at(server, **settings):
    return one_store("gs://bucket/data", store_option={"endpoint_url": server.url, **settings})


def azure_at(server, login="SharedAccessSignature=sig=1"):
    text = f"BlobEndpoint={server.url}/account;{login}"
    return one_store("az://container/data", store_option={"connection_string": text})


def test_gcs_logs_in_with_a_key_file_and_again_when_the_token_is_refused(
    serve, tmp_path, monkeypatch
):
    from cryptography.hazmat.primitives import serialization as pem
    from cryptography.hazmat.primitives.asymmetric import rsa

    issued, revoked = [], []

    def answer(request):
        if request.path == "/token":
            issued.append(f"token-{len(issued)}")
            return as_json({"access_token": issued[-1], "expires_in": 3600})
        if request.headers["Authorization"].removeprefix("Bearer ") not in {*issued} - {*revoked}:
            return 401, {}, b""
        return as_json(OBJECT)

    server = serve(answer)
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()
    )
    account = {"type": "service_account", "client_email": "a@example.invalid", "project_id": "p"}
    account |= {"private_key": key.decode(), "token_uri": f"{server.url}/token"}
    (tmp_path / "key.json").write_text(json.dumps(account))
    by_option = gcs_at(server, token=str(tmp_path / "key.json"))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    for store in (by_option, gcs_at(server)):
        before = len(issued)
        assert (
            store.stat("file", Precondition()).tag == store.stat("file", Precondition()).tag == "7"
        )
        revoked += issued
        with pytest.raises(TryAgainError):
            store.stat("file", Precondition())
        assert store.stat("file", Precondition()).size == 4
        assert len(issued) == before + 2


def test_gcs_without_credentials_says_how_to_log_in(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    with pytest.raises(DeniedError, match=r"no credentials.*token=anon"):
        read(gcs_at(serve(None)), "file")


def test_gcs_asks_for_the_generation_that_it_was_told_of(serve):
    server = serve(lambda request: (404, {}, b"") if "alt" in query(request) else as_json(OBJECT))
    with pytest.raises(ChangedError):
        read(gcs_at(server, token="anon", user_project="payer"), "file")
    assert query(server.requests[1]) == {"alt": "media", "generation": "7", "userProject": "payer"}
    assert "Authorization" not in server.requests[1].headers


def test_gcs_can_be_split_and_resumed_though_it_does_not_offer_ranges(serve):
    def answer(request):
        if "alt" not in query(request):
            return as_json(OBJECT)
        if request.headers["Range"] == "bytes=1-2":
            return 206, {"Content-Range": "bytes 1-2/4"}, b"at"
        return 200, {}, b"data"

    store = gcs_at(serve(answer), token="anon")
    # The last answer ignores its range, as a proxy might.
    for span, ranged, content in (
        (None, True, b"data"),
        (range(1, 3), True, b"at"),
        (range(2, 3), False, b"t"),
    ):
        with store.get("file", Precondition(), span) as download:
            assert (download.ranged, b"".join(download.chunks)) == (ranged, content)


def test_gcs_lists_every_page(serve, monkeypatch):
    pages = {
        None: {"prefixes": ["data/b/"], "nextPageToken": "+/="},
        "+/=": {"nextPageToken": "last"},
        "last": {"prefixes": ["data/a/"]},
    }
    server = serve(lambda request: as_json(pages[query(request).get("pageToken")]))
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url.removeprefix("http://"))
    assert one_store("gs://bucket/data").folders() == ["a", "b"]


def test_azure_lists_every_page(serve):
    pages = {
        None: ("<Name>data/b/</Name>", "<NextMarker>2!+=</NextMarker>"),
        "2!+=": ('<Name Encoded="true">data%2Fa%EF%BF%BF%2F</Name>', "<NextMarker />"),
    }

    def answer(request):
        name, marker = pages[query(request).get("marker")]
        page = f"<Blobs><BlobPrefix>{name}</BlobPrefix></Blobs>{marker}"
        return 200, {}, f"\ufeff<EnumerationResults>{page}</EnumerationResults>".encode()

    assert azure_at(serve(answer)).folders() == ["a\uffff", "b"]


def test_azure_keeps_an_identitys_token_until_it_is_refused(serve, monkeypatch):
    from azure import identity
    from azure.core.credentials import AccessToken

    issued = []

    class Identity:
        def __init__(self, **settings):
            pass

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def get_token(self, scope):
            issued.append(scope)
            return AccessToken(f"token-{len(issued)}", int(time.time()) + 3600)

    monkeypatch.setattr(identity, "DefaultAzureCredential", Identity)
    statuses = iter([200, 200, 401, 200])
    server = serve(lambda request: (next(statuses), {}, b"data"))
    store = azure_at(server, login="AccountName=account")
    assert read(store, "a") == read(store, "b") == b"data"
    with pytest.raises(TryAgainError):
        read(store, "c")
    assert read(store, "c") == b"data"
    sent = [request.headers["Authorization"] for request in server.requests]
    assert sent == ["Bearer token-1"] * 3 + ["Bearer token-2"]
    assert set(issued) == {"https://storage.azure.com/.default"}


@pytest.mark.parametrize(
    ("code", "remedy"),
    [("AuthorizationPermissionMismatch", "Blob Data Reader"), ("AuthorizationFailure", "firewall")],
)
def test_azure_says_what_a_valid_login_lacks(serve, code, remedy):
    store = azure_at(serve(lambda request: (403, {"x-ms-error-code": code}, b"")))
    with pytest.raises(DeniedError, match=remedy) as caught:
        store.stat("file", Precondition())
    assert "az login" not in str(caught.value)


def test_azure_finds_the_account_in_the_url_first(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "usual")
    assert one_store("az://container").endpoint == "https://usual.blob.core.windows.net"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", "AccountName=usual;AccountKey=AAAA")
    named = one_store("abfs://container@named.dfs.core.chinacloudapi.cn/data")
    assert named.endpoint == "https://named.blob.core.chinacloudapi.cn"
    with pytest.raises(UsageError, match="malformed"):
        one_store("az://container", store_option={"connection_string": "nonsense"})


@pytest.fixture
def hadoop(monkeypatch):
    """Gives `client` in the place of pyarrow's, and records what it was made with."""
    from pyarrow import fs

    made = []

    def install(client):
        monkeypatch.setattr(fs, "HadoopFileSystem", lambda **given: made.append(given) or client)
        return made

    return install


@pytest.mark.parametrize(
    ("error", "kind"), [(PermissionError, DeniedError), (ConnectionRefusedError, TryAgainError)]
)
def test_hdfs_does_not_take_every_failure_for_an_absent_file(hadoop, error, kind):
    from pyarrow import fs

    class Client:
        def get_file_info(self, path):
            return fs.FileInfo(path, fs.FileType.NotFound)

        def open_input_file(self, path):
            raise error

    made = hadoop(Client())
    store = one_store("hdfs://me@node:8020/a", store_option={"dfs.Some.key": "1"}, fetch_timeout=9)
    with pytest.raises(kind):
        store.stat("file", Precondition())
    assert (made[0]["host"], made[0]["port"], made[0]["user"]) == ("hdfs://node", 8020, "me")
    assert {("dfs.Some.key", "1"), ("dfs.client.socket-timeout", "3000")} <= made[0][
        "extra_conf"
    ].items()


def test_the_jvm_is_told_to_leave_our_signals_alone_before_it_starts(monkeypatch, tmp_path):
    from pyarrow import fs

    seen = []

    def start(**arguments):
        seen.append(os.environ["LIBHDFS_OPTS"])
        return fs.LocalFileSystem()

    monkeypatch.setattr(fs, "HadoopFileSystem", start)
    monkeypatch.setenv("LIBHDFS_OPTS", "-Xmx1g")
    for _ in range(2):
        one_store(f"hdfs://{tmp_path}").folders()
    assert seen == ["-Xmx1g -Xrs"] * 2


def test_a_call_that_hangs_in_hdfs_ends_and_leaves_few_threads(hadoop):
    released, calls = threading.Event(), []

    class Client:
        def get_file_info(self, path):
            calls.append(path)
            released.wait(60)

    hadoop(Client())
    store = one_store("hdfs:///a", fetch_timeout=0.03, max_downloads=1)
    for _ in range(30):
        with pytest.raises(TryAgainError, match="no answer"):
            store.stat("file", Precondition())
    released.set()
    assert 0 < len(calls) <= 20


@pytest.fixture
def no_hadoop(hadoop, monkeypatch):
    """pyarrow finds no JVM. Like the real one, it says so only the first time."""
    from pyarrow import fs

    from mdsfs.stores import hdfs, hdfs_native

    causes = iter(["Unable to load libjvm"])

    def start(**arguments):
        raise OSError(next(causes, "HDFS connection failed"))

    monkeypatch.setattr(fs, "HadoopFileSystem", start)
    monkeypatch.setattr(hdfs, "_no_hadoop", threading.Event())
    monkeypatch.setattr(hdfs_native, "_users_given", set())
    for variable in ("HADOOP_HOME", "HADOOP_CONF_DIR", "HADOOP_USER_NAME"):
        monkeypatch.setenv(variable, "/absent")


def test_hdfs_with_neither_client_says_how_to_get_one(no_hadoop, monkeypatch):
    monkeypatch.setitem(sys.modules, "mdsfs.stores.hdfs_native", None)
    with pytest.raises(DeniedError, match=r"pip install hdfs-native.*HADOOP_HOME"):
        read(one_store("hdfs:///a"), "file")


def test_a_hadoop_client_that_is_set_up_wrongly_is_not_passed_over(no_hadoop):
    from pyarrow import fs

    with pytest.raises(OSError, match="Unable to load"):
        fs.HadoopFileSystem()
    with pytest.raises(DeniedError, match="cannot start the Hadoop client"):
        read(one_store("hdfs:///a"), "file")


def test_hdfs_native_gives_the_user_and_leaves_a_silent_connection(isolated, no_hadoop):
    store = one_store("hdfs://somebody@127.0.0.1/a", fetch_timeout=0.6)

    def connects_anew():
        with pytest.raises(TryAgainError, match="no answer"):
            store.stat("file", Precondition())
        return select.select([name_node], [], [], 0)[0]

    with socket.create_server(("127.0.0.1", 8020)) as name_node, contextlib.ExitStack() as stack:
        for _ in range(2):
            wait_until(connects_anew, "a new connection")
            connection = stack.enter_context(name_node.accept()[0])
            assert b"somebody" in connection.recv(64, socket.MSG_WAITALL)
    with pytest.raises(DeniedError, match="one user"):
        read(one_store("hdfs://another@127.0.0.1/a"), "file")
    with pytest.raises(DeniedError, match="HADOOP_CONF_DIR"):
        read(one_store("hdfs:///a"), "file")
