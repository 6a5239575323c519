"""A folder in Google Cloud Storage, read with HMAC keys. Only Google's S3 endpoint takes those."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mdsfs.options import Options
from mdsfs.stores.base import BaseStore, Listed
from mdsfs.stores.gcs.settings import GOOGLE, GcsSettings
from mdsfs.stores.model import FileInfo, Precondition
from mdsfs.stores.network import shared
from mdsfs.stores.s3.session import Keys, Session
from mdsfs.stores.s3.store import S3Store
from mdsfs.stores.urls import Location


class GcsHmacStore(S3Store):
    def __init__(self, location: Location, options: Options) -> None:
        root = GcsSettings.of(location, options).root
        BaseStore.__init__(self, location)
        self.endpoint = "" if root == GOOGLE else root
        # The command's S3 options are meant for its s3:// sources.
        own = Options(
            endpoint_url=root,
            region="auto",
            addressing_style="path",
            fetch_timeout=options.fetch_timeout,
            max_downloads=options.max_downloads,
        )
        keys = Keys(os.environ["GCS_KEY"], os.environ["GCS_SECRET"], "GCS_KEY and GCS_SECRET")
        self.session = shared(options, "gs", lambda: Session(own, keys))

    def _list(self, prefix: str) -> list[Listed]:
        """The listing has ETags, which our tags are not."""
        return [(path, None) for path, _ in super()._list(prefix)]

    def _conditions(self, wanted: Precondition) -> dict[str, Any]:
        """If-Match takes an ETag, which our tag is not. The response's own tag is still checked."""
        return {} if wanted.tag else super()._conditions(wanted)

    def _file_info(self, headers: Mapping[str, str]) -> FileInfo:
        """Has the JSON API's tag, so that a cache and a scan hold with either kind of login."""
        info = super()._file_info(headers)
        md5 = re.search(r"md5=([^,\s]+)", headers.get("x-goog-hash", ""))
        return replace(info, tag=md5[1] if md5 else headers.get("x-goog-generation", info.tag))
