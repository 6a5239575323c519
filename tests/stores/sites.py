"""Each store, set up on a server of its kind. Every secret here holds the word SECRET."""

import base64
import contextlib
import dataclasses
import functools
import json
import os
import shutil
import sys
import zipfile
from collections.abc import Callable
from urllib.parse import quote

import pytest
import urllib3

from mdsfs.options import Options
from mdsfs.stores.model import Precondition
from mdsfs.stores.sources import open_source
from tests.rig.environment import TOOLS, free_port
from tests.rig.needs import need
from tests.rig.s3 import minio_server, moto_server
from tests.stores import hub
from tests.stores.network import Link, in_thread, program

AZURITE = TOOLS / "azurite/node_modules/.bin/azurite-blob"
AZURE_KEY = base64.b64encode(base64.b64decode("SECRETSECRET") * 4).decode()

_MULTIPART = (
    b"----\r\nContent-Type: application/json\r\n\r\n%b\r\n"
    b"----\r\nContent-Transfer-Encoding: base64\r\n\r\n%b\r\n------\r\n"
)
_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off; absolute_redirect off; autoindex on;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
    uwsgi_temp_path t; scgi_temp_path t;
    server {
        listen 127.0.0.1:PORT;
        location /plain/ { alias files/; }
        location /bare/ {
            alias files/; max_ranges 0; etag off; add_header Last-Modified "";
            if ($request_method = HEAD) { return 405; }
        }
        location /no-etag/ { alias files/; etag off; }
        location /moved/ { return 302 http://$http_host/plain$rest; }
        location /gzip/ {
            proxy_pass http://127.0.0.1:PORT/squeezed/; proxy_http_version 1.1;
            proxy_set_header Accept-Encoding gzip; proxy_max_temp_file_size 0;
        }
        location /squeezed/ { alias files/; gzip on; gzip_types *; gzip_min_length 1; }
        location /password/ { alias files/; auth_basic x; auth_basic_user_file users; }
        location /signed/ { alias files/; if ($args != "e=1&s=SECRET%2B") { return 403; } }
    }
    map $request_uri $rest { ~^/moved(?<tail>.*) $tail; }
}
"""


@dataclasses.dataclass
class Site:
    source: str
    """With {} where a folder's path goes."""
    put: Callable[[dict[str, bytes]], None]
    options: dict = dataclasses.field(default_factory=dict)
    link: Link | None = None
    sees_changes: bool = True
    keeps_old_version: bool = False
    escape: Callable[[str], str] = str
    wrong_secret: dict | None = None
    """Changes to this site that get it refused."""
    patch: Callable[[], None] | None = None

    def url(self, folder):
        return self.source.format(self.escape(folder))

    def stores(self, folder, **options):
        return open_source(self.url(folder), Options(**self.options | options))

    def open(self, folder="data", **options):
        return one_store(self.url(folder), **self.options | options)


def _put_in(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@contextlib.contextmanager
def _linked(port):
    link = Link(port)
    with in_thread(link) as near:
        yield link, f"127.0.0.1:{near}"


@contextlib.contextmanager
def local(folder):
    yield Site(f"{folder}/{{}}", functools.partial(_put_in, folder))


@contextlib.contextmanager
def s3(start, folder):
    if start is minio_server:
        need("minio")
    with start(folder) as server, _linked(int(server.endpoint.split(":")[2])) as (link, host):
        bucket = server.new_bucket()

        def put(files):
            for name, data in files.items():
                server.client.put_object(Bucket=bucket, Key=name, Body=data)

        options = {"endpoint_url": f"http://user:SECRET@{host}"}
        wrong = {"options": options | {"no_sign_request": True}} if start is minio_server else None
        yield Site(f"s3://{bucket}/{{}}", put, options, link, wrong_secret=wrong)


@contextlib.contextmanager
def nginx(manner, folder):
    binary = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    need(binary, "nginx: run scripts/setup --all")
    port = free_port()
    (folder / "nginx.conf").write_text(_NGINX.replace("PORT", str(port)))
    (folder / "users").write_text("me:{PLAIN}SECRET/é@\n")
    command = [binary, "-e", "stderr", "-p", folder, "-c", "nginx.conf"]
    with program(command, port, folder), _linked(port) as (link, host):
        login = f"me:{quote('SECRET/é@', safe='')}@" * (manner == "password")
        query = "?e=1&s=SECRET%2B" * (manner == "signed")
        source = f"http://{login}{host}/{manner}/{{}}{query}"
        yield Site(
            source,
            functools.partial(_put_in, folder / "files"),
            link=link,
            sees_changes=manner != "bare",
            escape=functools.partial(quote, safe="/*"),
            wrong_secret={"source": source.replace("SECRET", "SECRET2")} if login + query else None,
        )


@contextlib.contextmanager
def zipped(outer, method, folder):
    with outer(folder) as site:
        members = {}

        def put(files):
            members.update(files)
            with zipfile.ZipFile(folder / "new.zip", "w", method, compresslevel=1) as archive:
                for name, data in members.items():
                    with archive.open(name, "w", force_zip64=True) as member:
                        member.write(data)
            site.put({"all.zip": (folder / "new.zip").read_bytes()})

        source = "zip://{}::" + site.url("all.zip")
        yield Site(source, put, site.options, site.link, site.sees_changes)


@contextlib.contextmanager
def gcs(folder):
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory", "--quiet"]
    command += ["--host=127.0.0.1", f"--port={port}", "--default-bucket=bucket"]
    with program(command, port, folder), _linked(port) as (link, host):

        def put(files):
            for name, data in files.items():
                url = f"http://127.0.0.1:{port}/upload/storage/v1/b/bucket/o?uploadType=multipart"
                # The emulator fails on an empty body, so an empty file cannot go as plain media.
                parts = [json.dumps({"name": name}).encode(), base64.b64encode(data)]
                body = _MULTIPART % tuple(parts)
                kind = {"Content-Type": "multipart/related; boundary=--"}
                done = urllib3.request("POST", url, body=body, headers=kind)
                assert done.status == 200

        settings = {"endpoint_url": f"http://{host}", "token": "SECRET"}
        yield Site("gs://bucket/{}", put, {"store_option": settings}, link)


@contextlib.contextmanager
def azure(folder):
    from azure.storage.blob import BlobServiceClient

    need(AZURITE.exists(), "Azurite: run scripts/setup --all")
    port = free_port()
    command = ["env", f"AZURITE_ACCOUNTS=account:{AZURE_KEY}", AZURITE, "--disableTelemetry"]
    command += ["--blobHost", "127.0.0.1", "--blobPort", str(port), "--inMemoryPersistence"]
    # The version check is for the SDK that uploads, which may be newer than Azurite.
    command += ["--silent", "--skipApiVersionCheck"]

    def login(host, key=AZURE_KEY):
        return f"AccountName=account;AccountKey={key};BlobEndpoint=http://{host}/account"

    with program(command, port, folder), _linked(port) as (link, host):
        service = BlobServiceClient.from_connection_string(login(f"127.0.0.1:{port}"))
        container = service.create_container("container")

        def put(files):
            for name, data in files.items():
                container.upload_blob(name, data, overwrite=True)

        wrong = {"store_option": {"connection_string": login(host, "SECRETAA")}}
        options = {"store_option": {"connection_string": login(host)}}
        site = Site("az://container/{}", put, options, link, wrong_secret={"options": wrong})
        site.service, site.host = service, host
        yield site


@contextlib.contextmanager
def hugging_face(folder):
    server = hub.Hub()
    with (
        in_thread(server) as port,
        _linked(port) as (link, host),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("HF_ENDPOINT", f"http://{host}")
        patch.setenv("HF_TOKEN", hub.TOKEN)
        wrong = {"options": {"store_option": {"token": "hf_SECRET2"}}}
        source = f"hf://datasets/{hub.REPOSITORY}/{{}}"
        site = Site(source, server.commit, link=link, keeps_old_version=True, wrong_secret=wrong)
        site.hub = server
        yield site


@contextlib.contextmanager
def hdfs(folder):
    from tests.stores import hadoop

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAND_IN_HDFS", str(folder))
        patch.setattr(hadoop.fs, "HadoopFileSystem", hadoop.stand_in)
        yield Site(
            "hdfs://me@name-node:8020/{}", functools.partial(_put_in, folder), patch=hadoop.install
        )


_MANNERS = ("plain", "bare", "no-etag", "moved", "gzip", "password", "signed")
SITES = {
    "local": local,
    "moto": functools.partial(s3, moto_server),
    "minio": functools.partial(s3, minio_server),
    **{f"http-{manner}": functools.partial(nginx, manner) for manner in _MANNERS},
    "zip-local": functools.partial(zipped, local, zipfile.ZIP_DEFLATED),
    "zip-http": functools.partial(zipped, functools.partial(nginx, "signed"), zipfile.ZIP_STORED),
    "zip-http-bare": functools.partial(
        zipped, functools.partial(nginx, "bare"), zipfile.ZIP_DEFLATED
    ),
    "gcs": gcs,
    "azure": azure,
    "hub": hugging_face,
    "hdfs-stand-in": hdfs,
}


def read(store, name, guard=None, span=None):
    with store.get(name, guard or Precondition(), span) as download:
        return b"".join(download.chunks)


def one_store(source, **options):
    (store,) = open_source(str(source), Options(**options))
    return store
