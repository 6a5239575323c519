"""The base of every store that fetches files with a plain HTTP GET."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import msgspec
from urllib3 import BaseHTTPResponse

from mdsfs.errors import DeniedError, MdsfsError, TryAgainError
from mdsfs.options import Options
from mdsfs.stores.base import BaseStore
from mdsfs.stores.checksums import Checksum, Guesses, stated_checksum
from mdsfs.stores.headers import has_ranges, range_header, read_file_info, read_span
from mdsfs.stores.model import Download, FileInfo, Precondition
from mdsfs.stores.network import stream_body
from mdsfs.stores.urls import Location
from mdsfs.stores.web.client import WebClient, discard

T = TypeVar("T")

_MAX_PAGE_BYTES = 64 << 20
# Servers label a stored x.gz as gzip-encoded too. Then the compressed bytes are the file.
_OWN_ENCODING = {"gz": "gzip", "br": "br", "zstd": "zstd", "zst": "zstd"}


class WebStore(BaseStore):
    def __init__(self, location: Location, options: Options) -> None:
        super().__init__(location)
        self._client = WebClient(options)
        self._guesses = Guesses()

    def _file_url(self, file: Location) -> str:
        """The URL from which a file's bytes come."""
        return file.url

    @abstractmethod
    def _sign(self, url: str, file: Location) -> tuple[str, Mapping[str, str]]:
        """Adds credentials to a URL, or returns them as headers. `file` is for messages."""

    @abstractmethod
    def _error_for(self, response: BaseHTTPResponse, file: Location) -> MdsfsError:
        """What a failed request means, and its remedy."""

    def stat(self, name: str, wanted: Precondition) -> FileInfo:
        file = self.location.below(name)
        response = self._send("HEAD", file, {})
        # Some servers have no HEAD, and a signature may be good for GET alone.
        if response.status in (400, 401, 403, 404, 405, 501):
            discard(response)
            response = self._send("GET", file, {})
        discard(self._require_success(response, file))
        return wanted.check(self._file_info(response, file), file.url)

    @contextmanager
    def get(self, name: str, wanted: Precondition, span: range | None = None) -> Iterator[Download]:
        file = self.location.below(name)
        response = None if span is not None and not span else self._open(file, span)
        if response is None:
            yield self._empty_download(name, wanted, span)
            return
        with stream_body(response, file.url, decode=bool(transit_encoding(response, file))) as body:
            info = wanted.check(self._file_info(response, file), file.url)
            chunks = read_span(response, body, info.size, span, file.url)
            ranged = has_ranges(response, span) and info.size is not None
            checksum = self._checksum(response, file, info) if span is None else None
            yield Download(info, chunks, ranged and self._has_exact_tag(response, info), checksum)

    def restore(self, pinned: Mapping[str, str]) -> None:
        self._client.has_succeeded = True

    def _send(self, method: str, file: Location, headers: Mapping[str, str]) -> BaseHTTPResponse:
        url, secrets = self._sign(self._file_url(file), file)
        return self._client.send(method, url, file.url, secrets, headers)

    def _open(self, file: Location, span: range | None) -> BaseHTTPResponse | None:
        """Starts a download. Returns None if the span starts past the file's end."""
        response = self._send("GET", file, {"Range": range_header(span)} if span else {})
        if span and response.status in (206, 416) and transit_encoding(response, file):
            # The server applied the range to the compressed bytes, so ask for the whole file.
            discard(response)
            return self._open(file, None)
        if span and response.status == 416:
            discard(response)
            return None
        self._require_success(response, file)
        encoding = transit_encoding(response, file)
        if encoding and encoding not in response.CONTENT_DECODERS:
            discard(response)
            raise DeniedError(f"{file.url!r} comes in the encoding {encoding!r}: turn that off")
        return response

    def _require_success(self, response: BaseHTTPResponse, file: Location) -> BaseHTTPResponse:
        if response.status in (200, 203, 206):
            return response
        discard(response)
        raise self._error_for(response, file)

    def _read_page(self, url: str, file: Location) -> tuple[bytes, Mapping[str, str]]:
        """Fetches a listing or a file's description, and returns it with its headers."""
        url, secrets = self._sign(url, file)
        response = self._client.send("GET", url, file.url, secrets)
        page = bytearray()
        with stream_body(self._require_success(response, file), file.url, decode=True) as chunks:
            for chunk in chunks:
                page += chunk
                if len(page) > _MAX_PAGE_BYTES:
                    limit = _MAX_PAGE_BYTES >> 20
                    raise DeniedError(f"{file.url!r}: the listing is over {limit} MiB")
        return bytes(page), response.headers

    def _checksum(
        self, response: BaseHTTPResponse, file: Location, info: FileInfo
    ) -> Checksum | None:
        if transit_encoding(response, file):
            return None  # It would be that of the compressed bytes.
        over_tls = (response.url or "").startswith("https:")
        return stated_checksum(response.headers, info.size, self._guesses, over_tls=over_tls)

    def _has_exact_tag(self, response: BaseHTTPResponse, info: FileInfo) -> bool:
        """Whether any change of the bytes changes the tag. HTTP calls that a strong validator."""
        if etag := response.headers.get("etag"):
            return not etag.startswith("W/")
        # A file that was written within the last tick could be written again with the same time.
        return info.modified is not None and info.modified + info.tick < info.now

    def _file_info(self, response: BaseHTTPResponse, file: Location) -> FileInfo:
        info = read_file_info(response.headers)
        # For an answer that they compress, nginx marks the ETag weak and Apache adds a suffix.
        tag = re.sub(r'^W/|-(gzip|br|zstd)(?="$)', "", info.tag)
        size = None if transit_encoding(response, file) else info.size
        return replace(info, tag=tag or str(info.modified or ""), size=size)


def parse_json(page: bytes, shape: type[T], url: str) -> T:
    try:
        return msgspec.json.decode(page, type=shape)
    except (msgspec.DecodeError, UnicodeError):
        raise TryAgainError(f"{url!r}: the answer is not the store's: check the endpoint") from None


def transit_encoding(response: BaseHTTPResponse, file: Location) -> str:
    """The compression that must be undone to get the file, if any."""
    encoding = response.headers.get("content-encoding", "").lower().removeprefix("x-")
    return "" if encoding in ("identity", own_encoding(file)) else encoding


def own_encoding(file: Location) -> str | None:
    """The Content-Encoding that the file's extension implies."""
    return _OWN_ENCODING.get(file.path.rpartition(".")[2])
