"""Timeouts, connection pool sizes and error messages that all the remote stores share."""

import fcntl
import logging
import ssl
import sys
import termios
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import finalize

import urllib3

from mdsfs.errors import DeniedError, MissingError, StoreError, TryAgainError
from mdsfs.options import FILES_PER_DOWNLOAD, Options
from mdsfs.stores.chunks import read_chunks
from mdsfs.stores.model import changed_error

T = TypeVar("T")

_TLS_RECORD_BYTES = 16 << 10

_shared: dict[int, dict[str, Any]] = {}
_sharing = threading.RLock()


def shared(options: Options, name: str, make: Callable[[], T]) -> T:
    """The one object of this name that all the stores of a command share.

    It is dropped together with `options`, so it may keep a copy of them but not a reference.
    """
    with _sharing:
        if id(options) not in _shared:
            _shared[id(options)] = {}
            finalize(options, _shared.pop, id(options))
        objects = _shared[id(options)]
        if name not in objects:
            objects[name] = make()
        found: T = objects[name]
        return found


def stall_seconds(options: Options) -> float:
    """How long to wait on a silent connection, leaving time to try again on a new one."""
    return min(options.fetch_timeout / 3, 30)


def pool_size(options: Options) -> int:
    """Connections to keep: one for each download, and more for the small requests beside them."""
    return (FILES_PER_DOWNLOAD if options.files else 2) * options.max_downloads + 8


def silence_logs(*libraries: str) -> None:
    """Keeps libraries out of our log: they write signed URLs and tokens, even in warnings."""
    for library in libraries:
        logger = logging.getLogger(library)
        logger.setLevel(logging.CRITICAL + 1)
        logger.handlers = [logging.NullHandler()]
        logger.propagate = False


@contextmanager
def stream_body(
    response: urllib3.BaseHTTPResponse, url: str, decode: bool = False
) -> Iterator[Iterator[bytes]]:
    """Gives a response's body in chunks. Leaving it unfinished closes the connection."""

    def read(size: int) -> bytes:
        try:
            # Under TLS, `read1` gives one record, and urllib3 takes longer than decrypting that.
            if not decode and (arrived := _arrived(response)) > 2 * _TLS_RECORD_BYTES:
                # The margin is for the records' own bytes, and for a last one that is incomplete.
                sure = arrived - arrived // 32 - _TLS_RECORD_BYTES
                return response.read(min(sure, size), decode_content=False)
            return response.read1(size, decode_content=decode)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise connection_error(error, url) from None

    try:
        yield read_chunks(read)
    finally:
        response.close()
        response.release_conn()


def _arrived(response: urllib3.BaseHTTPResponse) -> int:
    """Returns how many bytes wait in the socket, if that is under TLS and the body goes on."""
    socket = getattr(response.connection, "sock", None)
    if not response.length_remaining or not isinstance(socket, ssl.SSLSocket):
        return 0
    return int.from_bytes(fcntl.ioctl(socket, termios.FIONREAD, bytes(4)), sys.byteorder)


def status_error(status: int, url: str, remedy: str) -> StoreError:
    """The error for an HTTP status. `remedy` is shown if the request was refused."""
    if status in (404, 410):
        return MissingError(f"{url!r} does not exist")
    if status == 412:
        return changed_error(url)
    if status in (408, 425, 429, 499) or (status >= 500 and status not in (501, 505)):
        return TryAgainError(f"{url!r}: the server answered HTTP {status}")
    return DeniedError(f"{url!r} was refused (HTTP {status}): {remedy}")


def connection_error(error: BaseException, url: str, remedy: str = "") -> StoreError:
    """Describes a failed connection. The library's own message may quote a signed URL."""
    chain = list(_causes(error))
    cause = type(chain[-1]).__name__
    for step in chain:
        if isinstance(step, ssl.SSLCertVerificationError):
            return DeniedError(
                f"{url!r}: the server's certificate is not trusted ({step.verify_message}): "
                "name your authority's certificate in SSL_CERT_FILE, or for S3 in AWS_CA_BUNDLE"
            )
        if getattr(step, "reason", None) == "WRONG_VERSION_NUMBER":
            return TryAgainError(
                f"{url!r}: the server does not speak TLS: try http:// for https://"
            )
        if isinstance(step, TimeoutError):
            cause = "the server fell silent"
        elif isinstance(step, ssl.SSLError):
            cause = f"TLS failed ({getattr(step, 'reason', None)})"
        elif type(step).__module__ in ("builtins", "socket") and getattr(step, "strerror", None):
            cause = str(getattr(step, "strerror", ""))
        elif type(step).__name__ in ("IncompleteRead", "RemoteDisconnected"):
            cause = "the answer was cut short"
    return TryAgainError(f"{url!r}: {cause}" + (f": {remedy}" if remedy else ""))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
