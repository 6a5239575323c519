"""A folder on a web server."""

from collections.abc import Mapping
from contextlib import suppress
from html.parser import HTMLParser
from urllib.parse import urljoin

from urllib3 import BaseHTTPResponse

from mdsfs.errors import DeniedError, MdsfsError, MissingError, UsageError
from mdsfs.options import Options
from mdsfs.stores.base import Listed
from mdsfs.stores.network import status_error
from mdsfs.stores.settings import store_settings
from mdsfs.stores.urls import Location, locate
from mdsfs.stores.web.client import basic_login, discard
from mdsfs.stores.web.store import WebStore

_LOGIN_HINT = (
    "check the URL's password or signature, which must be good for the whole folder, "
    "or set MDSFS_STORE_OPTION=header.Authorization=VALUE"
)


class HttpStore(WebStore):
    def __init__(self, location: Location, options: Options) -> None:
        if not location.host:
            raise UsageError(f"{location.url!r} names no host")
        super().__init__(location, options)
        self._query = f"?{location.query}" if location.query else ""
        self._secrets = {"Authorization": basic_login(location.login)} if location.login else {}
        for key, value in store_settings(options, "http", ["header.*"]).items():
            self._secrets[key.removeprefix("header.").title()] = value

    def _list(self, prefix: str) -> list[Listed]:
        """Reads the links in the server's own HTML listing, if it has one."""
        links = _Links(f"{self.url}/")
        page, _ = self._read_page(f"{self.url}/", self.location)
        links.feed(page.decode(errors="replace"))
        return [(link.path + end, None) for link, end in links.found if link.parent.url == self.url]

    def _sign(self, url: str, file: Location) -> tuple[str, Mapping[str, str]]:
        return url + self._query, self._secrets

    def _send(self, method: str, file: Location, headers: Mapping[str, str]) -> BaseHTTPResponse:
        response = super()._send(method, file, headers)
        # A server may redirect to a listing or its front page, whose HTML is not the file.
        if response.status < 300 and (response.url or "").partition("?")[0].endswith("/"):
            discard(response)
            raise MissingError(f"{file.url!r} is not a file")
        return response

    def _error_for(self, response: BaseHTTPResponse, file: Location) -> MdsfsError:
        if file == self.location and response.status in (403, 405):
            return DeniedError(f"{file.url!r} has no listing: name each dataset in place of a *")
        return status_error(response.status, file.url, _LOGIN_HINT)


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.found: list[tuple[Location, str]] = []
        """Each link's target, and a slash if it is a folder."""
        self._page = page

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        href = dict(attrs).get("href") or ""
        if tag == "a" and not href.startswith("#"):
            with suppress(ValueError, UsageError):
                self.found.append((locate(urljoin(self._page, href)), "/" * href.endswith("/")))
