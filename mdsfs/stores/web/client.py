"""One HTTP client for every store that is reached over HTTP, S3 aside.

gcsfs, adlfs, huggingface_hub and fsspec's HTTP client each retry on their own, or hold a whole
block in memory before they give any of it. So vendors' libraries supply only the credentials.
"""

import threading
import urllib.request
from collections.abc import Callable, Mapping
from typing import TypeVar
from urllib.parse import urljoin

import urllib3
from urllib3.util import Url, parse_url

from mdsfs import __version__
from mdsfs.errors import DeniedError, MdsfsError, TryAgainError
from mdsfs.options import Options
from mdsfs.stores.blocking_calls import BlockingCalls
from mdsfs.stores.network import connection_error, pool_size, shared, silence_logs, stall_seconds
from mdsfs.stores.rate_limits import RateLimits
from mdsfs.stores.urls import split_login

T = TypeVar("T")

silence_logs("urllib3")

_MAX_REDIRECTS = 10
_DRAIN_BYTES = 64 << 10
_PLAIN_HEADERS = {"User-Agent": f"mdsfs/{__version__}", "Accept-Encoding": "identity"}


class WebClient:
    def __init__(self, options: Options) -> None:
        self.has_succeeded = False
        self._options = options
        self._calls = BlockingCalls(options)
        self._limits = shared(options, "web rate limits", RateLimits)
        self._proxies = urllib.request.getproxies()
        self._pools: dict[str | None, urllib3.PoolManager] = {}
        self._lock = threading.Lock()

    def send(
        self,
        method: str,
        url: str,
        name: str,
        secrets: Mapping[str, str],
        headers: Mapping[str, str] | None = None,
    ) -> urllib3.BaseHTTPResponse:
        """Follows redirects, and returns the last response with its body unread.

        `secrets` are headers that only the first host may see. `name` stands for `url` in messages.
        """
        linked: dict[str, str] = {}
        try:
            home = parse_url(url)
            for _ in range(_MAX_REDIRECTS):
                target = parse_url(url)
                own = secrets if _may_see_secrets(home, target) else {}
                server = target.netloc or ""
                self._limits.check(server, name)
                response = self._pool(target).urlopen(
                    method,
                    url,
                    redirect=False,
                    headers=_PLAIN_HEADERS | {**own, **(headers or {})},
                    preload_content=False,
                    decode_content=False,
                )
                if response.status in (429, 503):
                    discard(response)
                    self._limits.note(server, name, response.status, response.headers)
                location = response.get_redirect_location()
                if not location:
                    response.url = url
                    response.headers.update(linked)
                    self.has_succeeded |= response.status < 300
                    return response
                # The Hub names a file's version in its redirect; the CDN behind it has other names.
                if tag := response.headers.get("x-linked-etag"):
                    linked["x-linked-etag"] = tag
                discard(response)
                url = urljoin(url, location)
        except ValueError:
            raise DeniedError(f"{name!r}: a URL or a header is malformed") from None
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise connection_error(error, name) from None
        raise DeniedError(f"{name!r}: the server redirects in a circle")

    def credentials(self, find: Callable[[], T], name: str, remedy: str) -> T:
        """Asks a vendor's library for credentials. Its errors may hold secrets, so we hide them."""
        try:
            return self._calls.run(find, f"the credentials for {name!r}")
        except MdsfsError:
            raise
        except Exception as error:
            # A provider that worked before may be down for a moment.
            kind = TryAgainError if self.has_succeeded else DeniedError
            raise kind(f"no credentials for {name!r} ({type(error).__name__}): {remedy}") from None

    def _pool(self, target: Url) -> urllib3.PoolManager:
        proxy = self._proxies.get(target.scheme or "")
        if proxy and urllib.request.proxy_bypass(target.netloc or ""):
            proxy = None
        with self._lock:
            if proxy not in self._pools:
                self._pools[proxy] = _new_pool(proxy, self._options)
            return self._pools[proxy]


def discard(response: urllib3.BaseHTTPResponse) -> None:
    """Closes a response. A short body is read first, so that its connection can be reused."""
    length = response.length_remaining
    if length is not None and length <= _DRAIN_BYTES:
        response.drain_conn()
    response.close()
    response.release_conn()


def basic_login(login: str) -> str:
    """The value of an Authorization header, from a URL's `user:password`."""
    made = urllib3.make_headers(basic_auth=":".join(split_login(login)).encode().decode("latin-1"))
    return made["authorization"]


def _may_see_secrets(home: Url, target: Url) -> bool:
    upgraded = (target.scheme, target.port, home.port) == ("https", None, None)
    same = (target.scheme, target.port) == (home.scheme, home.port)
    return target.host == home.host and (same or upgraded)


def _new_pool(proxy: str | None, options: Options) -> urllib3.PoolManager:
    size, seconds = pool_size(options), stall_seconds(options)
    if proxy is None:
        return urllib3.PoolManager(maxsize=size, timeout=seconds, retries=False)
    url = parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = {"Proxy-Authorization": basic_login(url.auth)} if url.auth else None
    return urllib3.ProxyManager(
        url.url, proxy_headers=login, maxsize=size, timeout=seconds, retries=False
    )
