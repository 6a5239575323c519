"""The stores, all on loopback: MinIO behind TLS, a proxy that slows it down, and nginx."""

import contextlib
import math
import select
import socket
import socketserver
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from tests.rig.environment import ACCESS_KEY, SECRET_KEY, free_port
from tests.rig.programs import listens, running
from tests.rig.s3 import MINIO

LIMITED = "limited store"
"""30 ms a request, and 40 MB/s for each connection: see `limited`."""


def make_certificate(folder: Path) -> Path:
    """litdata's downloader speaks only TLS, and refuses a server that shows a CA's certificate."""
    folder.mkdir()
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        "-keyout private.key -out public.crt -subj /CN=127.0.0.1 "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "public.crt"


@contextlib.contextmanager
def minio(objects: Path, certificate: Path, log: Path) -> Iterator[str]:
    port = free_port()
    command = [MINIO, "server", objects, "--address", f"127.0.0.1:{port}", "--quiet"]
    command += ["--certs-dir", certificate.parent]
    env = {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_SCANNER_SPEED": "slowest",
    }
    with running(command, log, lambda: listens(port), env):
        yield f"https://127.0.0.1:{port}"


@contextlib.contextmanager
def nginx(root: Path, folder: Path, rules: str = "") -> Iterator[str]:
    port = free_port()
    temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            log_format sizes '$uri $body_bytes_sent';
            access_log off; sendfile on; {"".join(f"{name}_temp_path t;" for name in temporary)}
            server {{ listen 127.0.0.1:{port}; root "{root}"; {rules} }}
        }}""")
    command = ["/usr/sbin/nginx", "-e", "stderr", "-p", folder, "-c", folder / "nginx.conf"]
    with running(command, folder / "nginx.log", lambda: listens(port)):
        yield f"http://127.0.0.1:{port}"


def _pass_answers(source: socket.socket, sink: socket.socket, rate: float) -> None:
    """At `rate` bytes a second. After a pause, it catches up on 10 ms at most."""
    due, block = 0.0, memoryview(bytearray(1 << 18))
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while size := source.recv_into(block):
            due = max(due, time.monotonic() - 0.01) + size / rate
            if (pause := due - time.monotonic()) > 0:
                time.sleep(pause)
            sink.sendall(block[:size])
    for end in source, sink:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def _pass_requests(source: socket.socket, sink: socket.socket, seconds: float) -> None:
    """Holds back each burst but the first, which opens the TLS handshake."""
    delay = 0.0
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 20):
            if delay:
                time.sleep(delay)
                if select.select([source], [], [], 0)[0]:
                    data += source.recv(1 << 20)
            sink.sendall(data)
            delay = seconds
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def delayed(endpoint: str, seconds: float, rate: float = math.inf) -> Iterator[str]:
    """Another endpoint of the same MinIO, with a latency, and a rate for each connection."""

    def serve(client: socket.socket, *_) -> None:
        with socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2]))) as store:
            answers = threading.Thread(target=_pass_answers, args=(store, client, rate))
            answers.daemon = True
            answers.start()
            _pass_requests(client, store, seconds)
            answers.join()

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 256

    with Server(("127.0.0.1", 0), serve) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield f"https://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def limited(endpoint: str) -> contextlib.AbstractContextManager[str]:
    return delayed(endpoint, 0.03, 40e6)
