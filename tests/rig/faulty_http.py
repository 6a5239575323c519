"""The HTTP side of a `FaultyStore`: how each answer, and each fault, looks on the wire."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import socket
import struct
import time
from email.utils import formatdate, parsedate_to_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import TCPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

BUCKET = "bucket"

REFUSALS = {
    "500": (500, "InternalError"),
    "503": (503, "SlowDown"),
    "429": (429, "TooManyRequests"),
    "expired": (400, "ExpiredToken"),
    "denied": (403, "AccessDenied"),
    "missing": (404, "NoSuchKey"),
}
BREAKAGES = {
    "reset": "reset the connection, with no answer",
    "silence": "never answer",
    "stall": "send half of the body, then nothing",
    "cut": "send half of the body, then close",
    "short": "send half of the body, with a Content-Length to match",
    "flip": "invert one byte, three quarters of the way through the body",
}


@dataclasses.dataclass
class Request:
    method: str
    name: str
    """The file's path in the folder; empty for a listing."""
    query: dict[str, str]
    headers: dict[str, str]
    """Names are in lower case."""
    time: float
    fault: str | None = None
    status: int | None = None
    sent: int = 0
    """Bytes of a file's body."""


class Server(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False

    def server_bind(self) -> None:
        """Without HTTPServer's look-up of its own name, which may go to DNS."""
        TCPServer.server_bind(self)
        self.server_port = self.server_address[1]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, store, *args):
        self.store = store
        with contextlib.suppress(ConnectionError):
            super().__init__(*args)

    def log_message(self, *_) -> None:
        pass

    def date_time_string(self, timestamp=None) -> str:
        return formatdate(time.time() + self.store.clock_ahead, usegmt=True)

    def do_HEAD(self) -> None:
        self._answer()

    def do_GET(self) -> None:
        self.store._count(+1)
        try:
            self._answer()
        finally:
            self.store._count(-1)

    def _answer(self) -> None:
        store, url = self.store, urlsplit(self.path)
        bucket, _, name = unquote(url.path)[1:].partition("/")
        headers = {key.lower(): value for key, value in self.headers.items()}
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        request = self.seen = Request(self.command, name, query, headers, time.monotonic())
        request.fault = store._fault_for(request)
        store.requests.append(request)
        time.sleep(store.latency)
        if self.command == "GET":
            store._wait_while_held(name, halfway=False)

        if request.fault == "reset":
            self._reset()
        elif request.fault == "silence":
            self._wait_for_hang_up()
        elif request.fault in REFUSALS:
            self._refuse(*REFUSALS[request.fault])
        elif bucket != BUCKET:
            self._refuse(404, "NoSuchBucket")
        elif name and ".." not in name.split("/") and (store.folder / name).is_file():
            with (store.folder / name).open("rb") as file:
                self._send_file(file)
        elif store.absent_status == 403:
            self._refuse(403, "AccessDenied")
        elif name:
            self._refuse(404, "NoSuchKey")
        else:
            self._list(query)

    def _reset(self) -> None:
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        # The server's own shutdown would send a polite FIN first.
        os.close(self.connection.detach())
        self.close_connection = True

    def _wait_for_hang_up(self) -> None:
        self.connection.settimeout(300)
        with contextlib.suppress(OSError):
            self.connection.recv(1)
        self.close_connection = True

    def _begin(self, status: int, size: int, headers: dict[str, str]) -> None:
        self.seen.status = status
        self.send_response(status)
        for name, value in {"Content-Length": str(size), **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_xml(self, status: int, text: str) -> None:
        body = f'<?xml version="1.0" encoding="UTF-8"?>\n{text}'.encode()
        self._begin(status, len(body), {"Content-Type": "application/xml"})
        if self.command == "GET":
            self.wfile.write(body)

    def _refuse(self, status: int, code: str) -> None:
        self._send_xml(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>")

    def _list(self, query: dict[str, str]) -> None:
        prefix, folder, names = query.get("prefix", ""), self.store.folder, set()
        for path in folder.rglob("*"):
            key = str(path.relative_to(folder))
            if path.is_file() and key.startswith(prefix):
                end = key.find("/", len(prefix)) if query.get("delimiter") else -1
                names.add(key if end < 0 else key[: end + 1])
        start = int(query.get("continuation-token", 0))
        stop = start + min(self.store.page_size, int(query.get("max-keys", 1000)))
        spell = quote if query.get("encoding-type") == "url" else escape
        parts = [
            f"<CommonPrefixes><Prefix>{spell(name)}</Prefix></CommonPrefixes>"
            if name.endswith("/")
            else f"<Contents><Key>{spell(name)}</Key></Contents>"
            for name in sorted(names)[start:stop]
        ]
        parts.append(f"<KeyCount>{len(parts)}</KeyCount>")
        parts.append(f"<IsTruncated>{str(stop < len(names)).lower()}</IsTruncated>")
        if stop < len(names):
            parts.append(f"<NextContinuationToken>{stop}</NextContinuationToken>")
        if spell is quote:
            parts.append("<EncodingType>url</EncodingType>")
        self._send_xml(200, f"<ListBucketResult>{''.join(parts)}</ListBucketResult>")

    def _send_file(self, file) -> None:
        asked, stat = self.seen.headers, os.fstat(file.fileno())
        tag = _tag(file.name, stat.st_ino, stat.st_ctime_ns)
        if "if-match" in asked:
            changed = asked["if-match"].strip('"') not in (tag, "*")
        else:
            since = asked.get("if-unmodified-since")
            changed = since and int(stat.st_mtime) > parsedate_to_datetime(since).timestamp()
        if changed:
            return self._refuse(412, "PreconditionFailed")

        headers = {
            "ETag": f'"{tag}"',
            "Last-Modified": formatdate(int(stat.st_mtime), usegmt=True),
            "Accept-Ranges": "bytes",
        }
        start, stop = 0, stat.st_size
        wanted = "" if self.store.ranges == "ignored" else asked.get("range", "")
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", wanted):
            start, stop = int(span[1]), min(stop, int(span[2] or stop) + 1)
            start += self.store.ranges == "shifted"
            if start >= stop:
                return self._refuse(416, "InvalidRange")
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{stat.st_size}"
        size = (stop - start) // 2 if self.seen.fault == "short" else stop - start
        self._begin(206 if span else 200, size, headers)
        if self.command == "GET":
            file.seek(start)
            self._send_body(bytearray(file.read(size)))
        return None

    def _send_body(self, body: bytearray) -> None:
        fault, half = self.seen.fault, len(body) // 2
        if len(body) > self.store.cut_after:
            fault, half = "cut", self.store.cut_after
        if fault == "flip" and body:
            body[len(body) * 3 // 4] ^= 0xFF
        if not self._pour(memoryview(body)[:half]):
            return
        self.store._wait_while_held(self.seen.name, halfway=True)
        if fault == "stall":
            self._wait_for_hang_up()
        elif fault == "cut":
            self.close_connection = True
        else:
            self._pour(memoryview(body)[half:])

    def _pour(self, data: memoryview) -> bool:
        step = int(min(1 << 20, self.store.rate / 20 + 1))
        while data:
            size = self.store._wait_to_send(self.seen.sent, step)
            piece, data = data[:size], data[size:]
            time.sleep(len(piece) / self.store.rate)
            if self.store._down:
                self._reset()
                return False
            self.seen.sent += len(piece)
            self.wfile.write(piece)
        return True


@functools.lru_cache(maxsize=4096)
def _tag(path: str, _inode: int, _changed: int) -> str:
    return hashlib.md5(Path(path).read_bytes()).hexdigest()
