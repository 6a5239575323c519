"""Reads and writes the HTTP headers for versions and ranges, for S3 and web servers alike."""

import re
import time
from collections.abc import Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz

from urllib3 import BaseHTTPResponse

from mdsfs.errors import TryAgainError
from mdsfs.stores.chunks import check_length, clamp, slice_chunks
from mdsfs.stores.model import SECOND, FileInfo

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")


def range_header(span: range) -> str:
    return f"bytes={span.start}-{span.stop - 1}"


def read_file_info(headers: Mapping[str, str]) -> FileInfo:
    """`headers` must answer to names in lower case."""
    part = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
    size = part[3] if part else headers.get("content-length", "")
    return FileInfo(
        tag=headers.get("etag", ""),
        size=int(size) if size.isdecimal() else None,
        modified=_read_time(headers.get("last-modified", "")),
        now=_read_time(headers.get("date", "")) or time.time_ns(),
        tick=SECOND,
    )


def read_span(
    response: BaseHTTPResponse,
    body: Iterator[bytes],
    size: int | None,
    span: range | None,
    url: str,
) -> Iterator[bytes]:
    """The bytes that were asked for, whether the server sent just those or the whole file."""
    part = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
    if part or response.status == 206:
        sent = range(int(part[1]), int(part[2]) + 1) if part else None
        if sent is None or sent != (span if size is None else clamp(span, size)):
            raise TryAgainError(f"{url!r}: the server sent other bytes than were asked for")
        return check_length(body, len(sent), url)
    body = check_length(body, size, url)
    return body if span is None else slice_chunks(span, body)


def _read_time(text: str) -> int | None:
    parsed = parsedate_tz(text)
    return mktime_tz(parsed) * SECOND if parsed else None
