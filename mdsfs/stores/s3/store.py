"""A folder in Amazon S3, or in a store that speaks its protocol."""

import base64
import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import IO, Any

from mdsfs.errors import UsageError
from mdsfs.options import Options
from mdsfs.stores.base import BaseStore, Listed
from mdsfs.stores.headers import has_ranges, range_header, read_file_info, read_span
from mdsfs.stores.model import SECOND, Download, FileInfo, Precondition, QuickGet
from mdsfs.stores.network import stream_body
from mdsfs.stores.s3.session import AmbiguousHeadError, PastTheEndError, session_for
from mdsfs.stores.urls import Location

# Other tools' schemes for S3 servers. Their URLs do not say where the server is.
_ENDPOINTS = {
    "r2": "https://ACCOUNT_ID.r2.cloudflarestorage.com --region auto",
    "oci": "https://NAMESPACE.compat.objectstorage.REGION.oci.customer-oci.com --region REGION",
}
_UNKNOWN_HEADER = {"BadRequest", "InvalidArgument", "InvalidRequest", "NotImplemented"}
_MAX_SINGLE_PUT = 4 << 30


def upload(path: Path, target: Location, options: Options) -> None:
    if not target.parts:
        raise UsageError(f"{target.url!r} names no file")
    with path.open("rb") as file:
        S3Store(target.parent, options).put(target.parts[-1], file)


class S3Store(BaseStore):
    def __init__(self, location: Location, options: Options) -> None:
        if location.login or location.query:
            raise UsageError(
                f"{location.url!r}: an s3:// URL takes no credentials or parameters: "
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or use --profile"
            )
        if not location.host:
            raise UsageError(f"{location.url!r} names no bucket: write s3://BUCKET/FOLDER")
        super().__init__(location)
        self.session = session_for(options)
        self.endpoint = self.session.endpoint
        if location.scheme in _ENDPOINTS and not self.endpoint:
            raise UsageError(
                f"{location.url!r} is read through S3: give its S3 keys in AWS_ACCESS_KEY_ID and "
                f"AWS_SECRET_ACCESS_KEY, and add --endpoint-url {_ENDPOINTS[location.scheme]}"
            )

    def stat(self, name: str, wanted: Precondition) -> FileInfo:
        file = self.location.below(name)
        try:
            with self.session.request(file) as client:
                answer = client.head_object(**self._arguments(file, wanted))
        except AmbiguousHeadError:
            # The answer to HEAD has no body. GET tells an expired token from a missing bucket.
            try:
                with self._get(file, wanted, range(1)) as download:
                    return download.info
            except PastTheEndError:
                with self._get(file, wanted, None) as download:
                    return download.info
        return wanted.check(self._file_info(answer["ResponseMetadata"]["HTTPHeaders"]), file.url)

    @contextmanager
    def get(self, name: str, wanted: Precondition, span: range | None = None) -> Iterator[Download]:
        file = self.location.below(name)
        if span is None or span:
            try:
                with self._get(file, wanted, span) as download:
                    self.session.fetched(file)
                    yield download
                return
            except PastTheEndError:
                pass
        yield self._empty_download(name, wanted, span)

    def quick_get(self) -> QuickGet | None:
        return self.session.quick_get(self.location)

    def restore(self, pinned: Mapping[str, str]) -> None:
        self.session.buckets_reached.add(self.location.host)

    def put(self, name: str, content: IO[bytes], replacing: str | None = None) -> bool:
        """Writes a file from the start of `content`. It appears whole or not at all.

        `replacing` is the tag that the file must have, or "" if it must not exist. Returns False
        if the server finds otherwise. Some servers ignore the condition, and some deny it.
        """
        file = self.location.below(name)
        bucket, extra = _bucket(file), self.session.payer(file)
        size = content.seek(0, os.SEEK_END)
        content.seek(0)
        # Object Lock demands a checksum. MD5 is the one that every server takes, except for AWS's
        # directory buckets, and AWS's own uploads in parts.
        with self.session.request(file) as client:
            # The parts of an upload that is killed stay in the bucket, unseen but paid for.
            if size > _MAX_SINGLE_PUT:
                extra |= {} if self.endpoint else {"ChecksumAlgorithm": "CRC32"}
                client.upload_fileobj(content, bucket, file.path, ExtraArgs=extra)
                return True
            if not bucket.endswith("--x-s3"):
                extra["ContentMD5"] = _md5(content)
            if replacing is not None:
                extra |= {"IfMatch": replacing} if replacing else {"IfNoneMatch": "*"}
            try:
                client.put_object(Bucket=bucket, Key=file.path, Body=content, **extra)
            except client.exceptions.ClientError as error:
                if error.response["Error"]["Code"] in ("PreconditionFailed", "NoSuchKey"):
                    return False
                raise
        return True

    def remove(self, name: str) -> None:
        file = self.location.below(name)
        with self.session.request(file) as client:
            client.delete_object(**self._arguments(file, Precondition()))

    def _list(self, prefix: str) -> list[Listed]:
        found: list[Listed] = []
        bucket, payer = _bucket(self.location), self.session.payer(self.location)
        with self.session.request(self.location) as client:
            pages = client.get_paginator("list_objects_v2").paginate(
                Bucket=bucket, Prefix=prefix, Delimiter="/", **payer
            )
            for page in pages:
                now = read_file_info(page["ResponseMetadata"]["HTTPHeaders"]).now
                found += [(entry["Prefix"], None) for entry in page.get("CommonPrefixes", ())]
                found += [
                    (file["Key"], _listed_info(file, now)) for file in page.get("Contents", ())
                ]
        self.session.fetched(self.location)
        return found

    @contextmanager
    def _get(self, file: Location, wanted: Precondition, span: range | None) -> Iterator[Download]:
        arguments = self._arguments(file, wanted)
        if span is not None:
            arguments["Range"] = range_header(span)
        with self.session.request(file) as client:
            answer = client.get_object(**arguments) if span else self._get_whole(client, arguments)
        # Entering the body gives urllib3's response. We need its read1, because the body's own
        # read waits for the whole amount, which would hide the progress of a slow link.
        body: Any = answer["Body"]
        with body as response, stream_body(response, file.url) as chunks:
            info = wanted.check(self._file_info(response.headers), file.url)
            # Ranges are part of S3's protocol, though not every server says so in a header.
            ranged = (span is None or has_ranges(response, span)) and bool(info.tag and info.size)
            checksum = None if span else self.session.checksum(response.headers, info.size)
            chunks = read_span(response, chunks, info.size, span, file.url)
            yield Download(info, chunks, ranged, checksum)

    def _get_whole(self, client: Any, arguments: Mapping[str, Any]) -> Any:
        """S3 states a checksum only if it is asked to. Some other servers refuse to be asked."""
        if self.session.asks_for_checksums:
            try:
                return client.get_object(**arguments, ChecksumMode="ENABLED")
            except client.exceptions.ClientError as error:
                if error.response.get("Error", {}).get("Code") not in _UNKNOWN_HEADER:
                    raise
        answer = client.get_object(**arguments)
        self.session.asks_for_checksums = False
        return answer

    def _arguments(self, file: Location, wanted: Precondition) -> dict[str, Any]:
        names = {"Bucket": _bucket(file), "Key": file.path}
        return {**names, **self.session.payer(file), **self._conditions(wanted)}

    def _conditions(self, wanted: Precondition) -> dict[str, Any]:
        if wanted.tag:
            return {"IfMatch": wanted.tag}
        if wanted.not_after is None:
            return {}
        moment = datetime.fromtimestamp(wanted.not_after // SECOND, timezone.utc)
        return {"IfUnmodifiedSince": moment}

    def _file_info(self, headers: Mapping[str, str]) -> FileInfo:
        return read_file_info(headers)


def _md5(content: IO[bytes]) -> str:
    md5 = hashlib.md5(usedforsecurity=False)
    while chunk := content.read(1 << 20):
        md5.update(chunk)
    content.seek(0)
    return base64.b64encode(md5.digest()).decode()


def _listed_info(file: Mapping[str, Any], now: int) -> FileInfo | None:
    """Some servers list no ETag, or one without the quotes that it has in a header."""
    if not (file.get("ETag", "").startswith('"') and {"Size", "LastModified"} <= file.keys()):
        return None
    modified = int(file["LastModified"].timestamp()) * SECOND
    return FileInfo(file["ETag"], file["Size"], modified, now, SECOND)


def _bucket(location: Location) -> str:
    """Drops the namespace from Oracle's BUCKET@NAMESPACE, since the endpoint names it."""
    return location.host.partition("@")[0]
