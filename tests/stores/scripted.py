"""An HTTP server that answers as a test tells it to, for what no real server does on demand."""

import contextlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.stores.network import in_thread


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        status, headers, body = self.server.answer(self)
        self.send_response_only(status)
        headers = {"Date": self.date_time_string(), **headers}
        for name, value in {"Content-Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            with contextlib.suppress(OSError):
                self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def scripted(answer, tls=None):
    """`answer(request)` gives a status, headers and a body. The server has `url` and `requests`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.answer, server.requests = answer, []
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    with in_thread(server) as port:
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
        yield server
