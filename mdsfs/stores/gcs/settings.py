"""The settings of a gs:// source. They decide which of the two Google stores reads it."""

import os
from dataclasses import dataclass, field

from mdsfs.errors import UsageError
from mdsfs.options import Options
from mdsfs.stores.settings import store_settings
from mdsfs.stores.urls import Location, locate_endpoint

GOOGLE = "https://storage.googleapis.com"


@dataclass(frozen=True, slots=True)
class GcsSettings:
    root: str
    token: str = field(repr=False)
    user_project: str

    @classmethod
    def of(cls, location: Location, options: Options) -> "GcsSettings":
        if location.login or location.query or not location.host:
            raise UsageError(f"{location.url!r}: write gs://BUCKET/FOLDER, without credentials")
        given = store_settings(options, "gs", ["endpoint_url", "token", "user_project"])
        emulator = os.environ.get("STORAGE_EMULATOR_HOST", "")
        emulator = f"http://{emulator}" if emulator and "://" not in emulator else emulator
        return cls(
            root=locate_endpoint(given.get("endpoint_url") or emulator or GOOGLE),
            token=given.get("token", "anon" if emulator else ""),
            user_project=given.get("user_project", ""),
        )

    @property
    def uses_hmac_keys(self) -> bool:
        """mosaicml-streaming's variables count only if no other login has been named."""
        named = self.token or self.user_project or os.getenv("GOOGLE_APPLICATION_CREDENTIALS")
        return bool(os.getenv("GCS_KEY") and os.getenv("GCS_SECRET") and not named)
