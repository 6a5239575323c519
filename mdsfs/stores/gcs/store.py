"""A folder in Google Cloud Storage, through its JSON API."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

import google.auth
import google.oauth2.credentials
import msgspec
from google.auth.transport.requests import Request
from google.oauth2 import service_account
from urllib3 import BaseHTTPResponse

from mdsfs.errors import MdsfsError, MissingError, TryAgainError
from mdsfs.options import Options
from mdsfs.stores.base import Listed
from mdsfs.stores.gcs.settings import GOOGLE, GcsSettings
from mdsfs.stores.headers import read_file_info
from mdsfs.stores.model import SECOND, Download, FileInfo, Precondition, changed_error
from mdsfs.stores.network import silence_logs, stall_seconds, status_error
from mdsfs.stores.urls import Location
from mdsfs.stores.web.store import WebStore, own_encoding, parse_json

silence_logs("google", "google.auth")

_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_only"]
_LISTED_FIELDS = (
    "prefixes,items(name,generation,size,timeCreated,md5Hash,contentEncoding),nextPageToken"
)
_LOGIN_HINT = (
    "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`, "
    "or give --store-option token=anon if the bucket is public"
)
_PAYER_HINT = "if the bucket charges its readers, give --store-option user_project=PROJECT"


class _Object(msgspec.Struct, rename="camel"):
    generation: str | int
    size: str | int
    time_created: datetime
    name: str = ""
    md5_hash: str = ""
    content_encoding: str | None = None


class _Page(msgspec.Struct, rename="camel"):
    items: list[_Object] = msgspec.field(default_factory=list)
    prefixes: list[str] = msgspec.field(default_factory=list)
    next_page_token: str = ""


class GcsStore(WebStore):
    def __init__(self, location: Location, options: Options) -> None:
        super().__init__(location, options)
        settings = GcsSettings.of(location, options)
        self._root = settings.root
        self.endpoint = "" if self._root == GOOGLE else self._root
        self._objects = f"/storage/v1/b/{quote(location.host, safe='')}/o"
        self._login = _Login(settings.token, options)
        self._parameters = {"userProject": settings.user_project} if settings.user_project else {}

    def stat(self, name: str, wanted: Precondition) -> FileInfo:
        return self._describe(self.location.below(name), wanted)[0]

    @contextmanager
    def get(self, name: str, wanted: Precondition, span: range | None = None) -> Iterator[Download]:
        file = self.location.below(name)
        info, generation = self._describe(file, wanted)
        if span is not None and info.size is not None and span.start >= min(span.stop, info.size):
            yield Download(info, iter(()))
            return
        # A generation never changes, so asking for it gives the bytes that were just described.
        store = self.below("")
        store._parameters = {**self._parameters, "generation": generation}
        try:
            with WebStore.get(store, name, Precondition(), span) as download:
                # This endpoint honours Range, but does not offer that with Accept-Ranges.
                ranged = download.ranged or (span is None and bool(info.size))
                yield replace(download, info=info, ranged=ranged)
        except MissingError:
            raise changed_error(file.url) from None

    def _list(self, prefix: str) -> Iterator[Listed]:
        query = {"prefix": prefix, "delimiter": "/", "fields": _LISTED_FIELDS}
        while True:
            text, headers = self._read_page(self._url(self._objects, query), self.location)
            page = parse_json(text, _Page, self.url)
            answer = read_file_info(headers)
            yield from ((path, None) for path in page.prefixes)
            for item in page.items:
                yield item.name, _info_of(item, self.location.below(item.name), answer)
            if not page.next_page_token:
                return
            query["pageToken"] = page.next_page_token

    def _describe(self, file: Location, wanted: Precondition) -> tuple[FileInfo, str]:
        """Returns the object's description and its generation."""
        page, headers = self._read_page(self._url(self._object(file), {}), file)
        found = parse_json(page, _Object, file.url)
        info = _info_of(found, file, read_file_info(headers))
        return wanted.check(info, file.url), str(found.generation)

    def _send(self, method: str, file: Location, headers: Mapping[str, str]) -> BaseHTTPResponse:
        # Unless gzip is accepted, Google unpacks an object that is labelled so.
        return super()._send(method, file, {**headers, "Accept-Encoding": "gzip"})

    def _has_exact_tag(self, response: BaseHTTPResponse, info: FileInfo) -> bool:
        return True

    def _file_url(self, file: Location) -> str:
        return self._url(f"/download{self._object(file)}", {"alt": "media"})

    def _object(self, file: Location) -> str:
        return f"{self._objects}/{quote(os.fsencode(file.path), safe='')}"

    def _url(self, path: str, query: Mapping[str, str]) -> str:
        return f"{self._root}{path}?{urlencode({**query, **self._parameters}, quote_via=quote)}"

    def _sign(self, url: str, file: Location) -> tuple[str, Mapping[str, str]]:
        return url, self._client.credentials(self._login.headers, file.url, _LOGIN_HINT)

    def _error_for(self, response: BaseHTTPResponse, file: Location) -> MdsfsError:
        if response.status == 401 and self._client.has_succeeded:
            self._login.forget()
            return TryAgainError(f"{file.url!r}: the credentials have expired, so renew them")
        if response.status == 404 and not self._client.has_succeeded:
            return MissingError(f"{file.url!r} does not exist, or its bucket does not")
        remedy = _PAYER_HINT if response.status == 400 else _LOGIN_HINT
        return status_error(response.status, file.url, remedy)


def _info_of(found: _Object, file: Location, answer: FileInfo) -> FileInfo:
    """`answer` describes the response in which the object was described."""
    encoded = found.content_encoding not in (None, "", "identity", own_encoding(file))
    return replace(
        answer,
        # A composed object has no MD5.
        tag=found.md5_hash or str(found.generation),
        size=None if encoded else int(found.size),
        # Not `updated`, which also changes with labels and access lists.
        modified=int(found.time_created.timestamp()) * SECOND,
    )


class _Login:
    """`token` is "anon", a key file, an access token, or empty for Google's default credentials."""

    def __init__(self, token: str, options: Options) -> None:
        self._token = token
        self._request = partial(Request(), timeout=stall_seconds(options))
        self._credentials: Any = None
        self._lock = threading.Lock()

    def headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        if self._token.lower() != "anon":
            with self._lock:
                credentials = self._credentials = self._credentials or self._find()
                if not credentials.valid:
                    credentials.refresh(self._request)
                credentials.apply(headers)
        return headers

    def forget(self) -> None:
        self._credentials = None

    def _find(self) -> Any:
        if not self._token:
            return google.auth.default(_SCOPES)[0]
        path = os.path.expanduser(self._token)
        if os.path.isfile(path) or path.endswith(".json"):
            return service_account.Credentials.from_service_account_file(path, scopes=_SCOPES)  # type: ignore[no-untyped-call]
        return google.oauth2.credentials.Credentials(self._token)  # type: ignore[no-untyped-call]
