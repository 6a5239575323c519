"""Reads and writes the HTTP headers for versions and ranges, for S3 and web servers alike."""

import re
import time
from collections.abc import Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz

from urllib3 import BaseHTTPResponse

from mdsfs.errors import BadRangeError, TryAgainError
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
        modified=read_time(headers.get("last-modified", "")),
        now=_server_time(headers),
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
    other_bytes = BadRangeError(f"{url!r}: the server sent other bytes than were asked for")
    part = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
    if part or response.status == 206:
        sent = range(int(part[1]), int(part[2]) + 1) if part else None
        if sent is None or sent != (span if size is None else clamp(span, size)):
            raise other_bytes
        if (length := response.headers.get("content-length")) not in (None, str(len(sent))):
            raise BadRangeError(f"{url!r}: {length} bytes were offered in place of {len(sent)}")
        # A body that falls short of a correct Content-Length has been cut, and can be resumed.
        return check_length(body, len(sent), url, TryAgainError if length else BadRangeError)
    if span and span.start and size == len(span):
        # Labelled as the whole file, but it has just the span's size. We cannot tell which it is.
        raise other_bytes
    body = check_length(body, size, url)
    return body if span is None else slice_chunks(span, body)


def has_ranges(response: BaseHTTPResponse, span: range | None) -> bool:
    """Whether the server answered this request with a range or, if it had none, offers them."""
    if span is None:
        return response.headers.get("accept-ranges", "").lower() == "bytes"
    return "content-range" in response.headers


def read_time(text: str) -> int | None:
    try:
        parsed = parsedate_tz(text)
        return mktime_tz(parsed) * SECOND if parsed else None
    except (ValueError, OverflowError):
        return None


def _server_time(headers: Mapping[str, str]) -> int:
    """The present time by the server's clock, also when a CDN replays an old response.

    Some CDNs keep the origin's Date, and others send today's. Both add an Age, so Date plus Age
    may lie in the future, where it would hide a change. Our own clock limits it.
    """
    ours = time.time_ns()
    date = read_time(headers.get("date", "")) or ours
    age = re.match(r"[0-9]{1,10}", headers.get("age", ""))
    return max(date, min(date + int(age[0]) * SECOND, ours)) if age else date
