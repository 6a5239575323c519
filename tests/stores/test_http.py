"""Web servers that do what nginx will not."""

import gzip
import random
import socket
import ssl
import subprocess
import threading
import time
from email.utils import formatdate

import pytest
import urllib3

from mdsfs.errors import ChangedError, DeniedError, TryAgainError
from mdsfs.stores import network
from mdsfs.stores.model import Precondition
from tests.rig.environment import wait_until
from tests.rig.needs import need
from tests.stores.sites import one_store, read

DATA = b"0123456789" * 100
PACKED = gzip.compress(DATA)


def test_credentials_do_not_follow_a_redirect_to_another_server(serve):
    other = serve(lambda request: (200, {}, DATA))
    hops = {"/a/file?sig=1": "/b", "/b": f"{other.url}/c"}
    home = serve(lambda request: (307, {"Location": hops[request.path]}, b""))
    source = home.url.replace("//", "//me:pass@") + "/a?sig=1"
    assert read(one_store(source, store_option={"header.x-api-key": "key"}), "file") == DATA
    sent = [(r.headers["Authorization"], r.headers["X-Api-Key"]) for r in home.requests]
    assert sent == [("Basic bWU6cGFzcw==", "key")] * 2
    assert not {"Authorization", "X-Api-Key"} & set(other.requests[0].headers)
    assert other.requests[0].path == "/c"


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        ((302, {"Location": "/again?sig=SECRET"}, b""), DeniedError, "circle"),
        ((302, {"Location": "ftp://127.0.0.1/?sig=SECRET"}, b""), DeniedError, "malformed"),
        ((200, {"Content-Encoding": "compress"}, DATA), DeniedError, "'compress'"),
        ((200, {"Content-Encoding": "gzip"}, DATA), TryAgainError, "/file"),
        ((200, {"Content-Length": 2000}, DATA[:12]), TryAgainError, "cut short"),
        ((206, {"Content-Range": "bytes 0-9/1000"}, DATA[:10]), TryAgainError, "other bytes"),
        ((206, {"Content-Range": "bytes 10-19/1000"}, DATA[:5]), TryAgainError, "5 bytes"),
        ((206, {}, DATA[10:20]), TryAgainError, "other bytes"),
        ((204, {}, b""), DeniedError, "204"),
    ],
)
def test_a_wrong_answer_is_an_error_and_never_wrong_bytes(serve, answer, kind, words):
    with pytest.raises(kind, match=words) as caught:
        read(one_store(serve(lambda request: answer).url), "file", span=range(10, 20))
    assert "SECRET" not in str(caught.value)


def test_a_body_with_no_length_is_read_to_its_end(serve):
    store = one_store(serve(lambda request: (200, {"Content-Length": None}, DATA)).url)
    info = store.stat("file", Precondition())
    assert (info.size, info.tag, info.modified) == (None, "", None)
    assert read(store, "file") == DATA
    assert read(store, "file", span=range(995, 1005)) == DATA[995:]


@pytest.mark.parametrize("date_is_old", [True, False])
def test_a_cdns_cached_answer_gives_the_present_time(serve, date_is_old):
    """Some CDNs replay the origin's Date, and others send their own. Both add an Age."""
    now = time.time()
    written = {"/before": now - 600, "/after": now + 600}

    def answer(request):
        if request.path in written:
            return 200, {"Last-Modified": formatdate(written[request.path], usegmt=True)}, DATA
        return 200, {"Date": formatdate(now - 3600 * date_is_old, usegmt=True), "Age": 3600}, b"{}"

    store = one_store(serve(answer).url)
    as_mounted = Precondition(not_after=store.stat("index.json", Precondition()).now)
    assert read(store, "before", as_mounted) == DATA
    with pytest.raises(ChangedError):
        read(store, "after", as_mounted)


def test_a_gz_file_that_is_labelled_as_gzip_stays_packed(serve):
    def answer(request):
        if "Range" in request.headers:
            span = f"bytes 2-4/{len(PACKED)}"
            return 206, {"Content-Encoding": "gzip", "Content-Range": span}, PACKED[2:5]
        return 200, {"Content-Encoding": "gzip"}, PACKED

    store = one_store(serve(answer).url)
    for name, data in (("shard.mds.gz", PACKED), ("shard.mds", DATA)):
        assert read(store, name) == data
        assert read(store, name, span=range(2, 5)) == data[2:5]


def test_a_server_with_no_listing_says_what_to_do_in_place_of_a_star(serve):
    with pytest.raises(DeniedError, match="name each dataset"):
        one_store(serve(lambda request: (403, {}, b"")).url + "/*")


def test_the_proxy_in_the_environment_is_used(serve, monkeypatch):
    proxy = serve(lambda request: (200, {}, b"by proxy"))
    server = serve(lambda request: (200, {}, b"direct"))
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:pass@"))
    assert read(one_store(server.url), "file") == b"by proxy"
    assert proxy.requests[0].path == f"{server.url}/file"
    assert proxy.requests[0].headers["Proxy-Authorization"] == "Basic bWU6cGFzcw=="
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert read(one_store(server.url), "file") == b"direct"


@pytest.fixture
def tls(tmp_path):
    need("openssl")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key -out certificate"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    return tls


def test_under_tls_what_has_arrived_is_read_at_once_and_nothing_waits_for_more(
    tls, tmp_path, monkeypatch
):
    def answer():
        with tls.wrap_socket(listener.accept()[0], server_side=True) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.recv(4096)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 9999999\r\n\r\n" + data)
            done.wait(60)

    monkeypatch.setattr(network, "read_chunks", lambda read: iter(lambda: read(1 << 20), b""))
    data, done = random.Random(0).randbytes(60_000), threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        url = f"https://127.0.0.1:{listener.getsockname()[1]}/"
        client = urllib3.PoolManager(ca_certs=str(tmp_path / "certificate"), timeout=30)
        response, pieces = client.request("GET", url, preload_content=False), []
        wait_until(lambda: network._arrived(response) > 40_000, "the body to arrive")
        with network.stream_body(response, url) as body:
            while sum(map(len, pieces)) < len(data):
                pieces.append(next(body))
        done.set()
    assert b"".join(pieces) == data
    assert max(map(len, pieces)) > 16 << 10


def test_a_certificate_must_be_trusted(serve, tls, tmp_path, monkeypatch):
    data = DATA * 3000
    server = serve(lambda request: (200, {}, data), tls)
    for source, variable in ((server.url, "SSL_CERT_FILE"), ("s3://bucket", "AWS_CA_BUNDLE")):
        with pytest.raises(DeniedError, match=f"not trusted.*{variable}"):
            read(one_store(source, endpoint_url=server.url), "file")
        with monkeypatch.context() as patch:
            patch.setenv(variable, str(tmp_path / "certificate"))
            assert read(one_store(source, endpoint_url=server.url), "file") == data
