"""Fetches small files through obstore, for --files. boto3 holds the GIL for 2 ms a request.

Only a plain success is taken from here. After anything else the caller asks boto3, so credentials,
redirects and errors still have one implementation. We copy where and how boto3 sent a request.
"""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from botocore.credentials import ReadOnlyCredentials

from mdsfs.stores.urls import Location

_MAX_BYTES = 16 << 20
_FAILURES_BEFORE_PAUSE = 200
"""In a row. That is more than are under way at once, so one brief outage does not reach it."""
_PAUSE_SECONDS = 60


@dataclass(frozen=True)
class _Route:
    url: str
    """Of the bucket, whichever the style of addressing."""
    region: str
    pays: bool


class SmallFiles:
    """Any thread may call `learn`. `ca_bundle` names the certificates that boto3 trusts."""

    def __init__(self, seconds: float, ca_bundle: str | None) -> None:
        self._seconds, self._ca_bundle = timedelta(seconds=seconds), ca_bundle
        self._routes: dict[str, _Route] = {}
        self._failures, self._paused_until = 0, 0.0
        self._client: Callable[..., Any] = lru_cache(maxsize=16)(self._make_client)

    def learn(self, file: Location, request: Any) -> None:
        """Takes the request by which boto3 has just fetched this file, or listed its bucket."""
        url, is_listing, _ = request.url.partition("?list-type=")
        url, ending = (url.rstrip("/"), "") if is_listing else (url, "/" + quote(file.path))
        signature = request.headers.get("Authorization", b"")
        # Directory buckets and some access points are signed in other ways.
        scope = re.search(rb"^AWS4-HMAC-SHA256 .*?/\d{8}/([^/]*)/s3/aws4_request", signature)
        if url.endswith(ending) and (scope or not signature):
            region = scope[1].decode() if scope else "us-east-1"
            pays = "x-amz-request-payer" in request.headers
            self._routes[file.host] = _Route(url.removesuffix(ending), region, pays)

    async def get(self, file: Location, tag: str, keys: ReadOnlyCredentials | None) -> bytes | None:
        """Returns the whole file if it has this tag, and is small."""
        if (route := self._routes.get(file.host)) is None or time.monotonic() < self._paused_until:
            return None
        try:
            answer = await self._client(route, keys).get_async(file.path, options={"if_match": tag})
            facts = answer.meta
            if facts["size"] > _MAX_BYTES or facts["e_tag"] != tag:
                return None
            content: bytes = (await answer.bytes_async()).to_bytes()
        except Exception:  # Its errors are of many types, and may quote a signed URL.
            self._failures += 1
            if self._failures >= _FAILURES_BEFORE_PAUSE:
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
            return None
        self._failures = 0
        return content

    def _make_client(self, route: _Route, keys: ReadOnlyCredentials | None) -> Any:
        from obstore.store import S3Store  # It needs Python 3.11.

        def credentials() -> Any:
            assert keys
            names = {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key}
            return names | {"token": keys.token, "expires_at": None}

        # Each of these is given, or obstore would take it from the environment.
        config: Any = {
            "endpoint": route.url,
            "aws_endpoint_url_s3": route.url,
            "virtual_hosted_style_request": True,
            "region": route.region,
            "request_payer": route.pays,
            "skip_signature": keys is None,
        }
        settings: Any = {"allow_http": True, "timeout": self._seconds}
        if self._ca_bundle:
            settings["root_certificate"] = Path(self._ca_bundle).read_bytes()
        return S3Store(
            "bucket",
            config=config,
            client_options=settings,
            retry_config={"max_retries": 0},
            credential_provider=credentials if keys else None,
        )
