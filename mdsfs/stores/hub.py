"""A folder of a dataset on the Hugging Face Hub, pinned to the commit that was read first."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from urllib.parse import quote, unquote, urljoin

import msgspec
from huggingface_hub import constants, get_token
from urllib3 import BaseHTTPResponse

from mdsfs.errors import DeniedError, MdsfsError, StoreError, UsageError
from mdsfs.options import Options
from mdsfs.runtime.memory import MemoryCache
from mdsfs.stores.base import Listed
from mdsfs.stores.headers import read_file_info
from mdsfs.stores.model import SECOND, FileInfo, Precondition
from mdsfs.stores.network import shared, silence_logs, status_error
from mdsfs.stores.settings import store_settings
from mdsfs.stores.urls import Location, locate_endpoint
from mdsfs.stores.web.client import discard
from mdsfs.stores.web.store import WebStore, parse_json

silence_logs("huggingface_hub", "httpx", "httpx2", "httpcore", "httpcore2")

_HUB = "https://huggingface.co"
# The Hub's own refs may be written with their slashes; in any other revision a slash is %2F.
_PATH = re.compile(r"([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(?=/|$)", re.ASCII)
_LOGIN_HINT = "set HF_TOKEN, or run `hf auth login`"
_REDIRECT_CACHE_BYTES = 8 << 20
_LISTED_BYTES = 32 << 20


class _Commit(msgspec.Struct, rename="camel"):
    sha: str
    last_modified: datetime | None = None


class _LargeFile(msgspec.Struct):
    oid: str


class _Entry(msgspec.Struct):
    type: str
    path: str
    oid: str = ""
    size: int | None = None
    lfs: _LargeFile | None = None


@dataclass(frozen=True, slots=True)
class _Redirect:
    """Where the Hub sent us for a file, which is usually a signed URL of its CDN."""

    url: str
    tag: str | None


class HubStore(WebStore):
    def __init__(self, location: Location, options: Options) -> None:
        path = _PATH.match(location.path)
        if location.host != "datasets" or location.login or location.query or not path:
            raise UsageError(f"{location.url!r}: write hf://datasets/OWNER/NAME[@REVISION]/FOLDER")
        super().__init__(location, options)
        settings = store_settings(options, "hf", ["endpoint", "token"])
        self._root = locate_endpoint(settings.get("endpoint") or os.getenv("HF_ENDPOINT") or _HUB)
        self.endpoint = "" if self._root == _HUB else self._root
        self._repository, self._revision = path[1], unquote(path[2] or "main")
        self._api = f"{self._root}/api/datasets/{self._repository}"
        self._folder_start = path.end()
        self._token = settings.get("token")
        self._redirects = shared(options, "hub redirects", _new_redirect_cache)
        # Holds one commit. It is a list so that the stores below this one share it.
        self._commits: list[_Commit] = []
        self._listed = MemoryCache[str, FileInfo](_LISTED_BYTES, cost=lambda info: 500)

    def stat(self, name: str, wanted: Precondition) -> FileInfo:
        """A commit's files never change, so what a listing has said of one still holds."""
        file = self.location.below(name)
        info = self._listed.get(file.path)
        return wanted.check(info, file.url) if info else super().stat(name, wanted)

    def pinned(self) -> Mapping[str, str]:
        return {**super().pinned(), "commit": msgspec.json.encode(self._commit()).decode()}

    def restore(self, pinned: Mapping[str, str]) -> None:
        super().restore(pinned)
        self._commits[:] = [msgspec.json.decode(pinned["commit"], type=_Commit)]

    def _list(self, prefix: str) -> Iterator[Listed]:
        tree = f"{self._api}/tree/{self._commit().sha}"
        # Here, unlike in a file's URL, the Hub's own client escapes the slashes too.
        url = f"{tree}/{self._quoted_path(self.location).replace('/', '%2F')}".removesuffix("/")
        while True:
            page, headers = self._read_page(url, self.location)
            now = read_file_info(headers).now
            for entry in parse_json(page, list[_Entry], self.url):
                path = prefix + entry.path.rpartition("/")[2]
                if entry.type == "directory":
                    yield path + "/", None
                    continue
                if info := self._listed_info(entry, now):
                    self._listed.put(path, info)
                yield path, info
            more = re.search(r'<([^>]+)>;\s*rel="?next', headers.get("link", ""))
            if not more:
                return
            url = urljoin(url, more[1])

    def _listed_info(self, entry: _Entry, now: int) -> FileInfo | None:
        """A file's ETag is its hash in LFS, or else in git. A gated dataset hides the first."""
        digest = entry.lfs.oid if entry.lfs else entry.oid
        if entry.size is None or not re.fullmatch(r"[0-9a-f]+", digest):
            return None
        return FileInfo(f'"{digest}"', entry.size, self._committed(), now, SECOND)

    def _committed(self) -> int | None:
        moment = self._commit().last_modified
        return int(moment.timestamp()) * SECOND if moment else None

    def _commit(self) -> _Commit:
        """A branch may move while we serve it. A commit cannot, so versions never mix."""
        if not self._commits:
            revision = quote(self._revision, safe="")
            url = f"{self._api}/revision/{revision}?expand=sha&expand=lastModified"
            page, _ = self._read_page(url, self.location)
            self._commits.append(parse_json(page, _Commit, self.url))
        return self._commits[0]

    def _quoted_path(self, file: Location) -> str:
        return quote(os.fsencode(file.path[self._folder_start + 1 :]))

    def _file_url(self, file: Location) -> str:
        url = f"{self._root}/datasets/{self._repository}/resolve/{self._commit().sha}"
        return f"{url}/{self._quoted_path(file)}"

    def _sign(self, url: str, file: Location) -> tuple[str, Mapping[str, str]]:
        if not url.startswith(f"{self._root}/"):
            return url, {}
        token = self._token
        if not (token or constants.HF_HUB_DISABLE_IMPLICIT_TOKEN):
            token = self._client.credentials(get_token, file.url, _LOGIN_HINT)
        return url, {"Authorization": f"Bearer {token}"} if token else {}

    def _send(self, method: str, file: Location, headers: Mapping[str, str]) -> BaseHTTPResponse:
        """The Hub limits requests for files, but its CDN does not. So we reuse each redirect."""
        url = self._file_url(file)
        if method == "GET" and (response := self._send_to_redirect(url, file, headers)):
            return response
        if headers:
            # A URL that is signed in answer to a request for a range may hold for no other range.
            head = self._send("HEAD", file, {})
            if _is_busy(head):
                return head
            discard(head)
            response = self._send_to_redirect(url, file, headers)
            return response or super()._send(method, file, headers)
        response = super()._send(method, file, headers)
        if response.status == 200 and response.url:
            self._redirects.put(url, _Redirect(response.url, response.headers.get("x-linked-etag")))
        return response

    def _send_to_redirect(
        self, url: str, file: Location, headers: Mapping[str, str]
    ) -> BaseHTTPResponse | None:
        """Returns None if no redirect is known for `url`, or if it has expired."""
        redirect = self._redirects.get(url)
        if redirect is None:
            return None
        target, secrets = self._sign(redirect.url, file)
        try:
            response = self._client.send("GET", target, file.url, secrets, headers)
        except StoreError:
            self._redirects.drop(url)
            raise
        if response.status not in (200, 206, 416):
            self._redirects.drop(url)
            if not _is_busy(response):
                discard(response)
                return None
        if redirect.tag:
            response.headers["x-linked-etag"] = redirect.tag
        return response

    def _has_exact_tag(self, response: BaseHTTPResponse, info: FileInfo) -> bool:
        """A commit's files never change."""
        return bool(info.tag)

    def _file_info(self, response: BaseHTTPResponse, file: Location) -> FileInfo:
        info = super()._file_info(response, file)
        tag = response.headers.get("x-linked-etag", info.tag).removeprefix("W/")
        return replace(info, tag=tag, modified=self._committed())

    def _error_for(self, response: BaseHTTPResponse, file: Location) -> MdsfsError:
        code = response.headers.get("x-error-code")
        dataset = f"the dataset {self._repository!r}"
        if code == "RevisionNotFound":
            return DeniedError(f"{dataset} has no revision {self._revision!r}")
        if code == "GatedRepo":
            return DeniedError(f"{dataset} is gated: accept its terms, then {_LOGIN_HINT}")
        if response.status == 402:
            return DeniedError(
                f"the Hub asks for payment to serve {dataset} (HTTP 402): "
                "check the plan and the storage quota of its owner's account"
            )
        # To hide private names, the Hub answers 401 for a dataset that does not exist.
        if code == "RepoNotFound" or response.status == 401:
            return DeniedError(f"{dataset} is absent or private: check its name, or {_LOGIN_HINT}")
        return status_error(response.status, file.url, _LOGIN_HINT)


def _is_busy(response: BaseHTTPResponse) -> bool:
    """Such a failure is for the caller to retry, after a pause."""
    return response.status == 429 or response.status >= 500


def _new_redirect_cache() -> MemoryCache[str, _Redirect]:
    return MemoryCache(_REDIRECT_CACHE_BYTES, cost=lambda redirect: len(redirect.url) + 600)
