"""Holds back all of a command's requests to a server that has asked us to wait."""

import logging
import re
import time
from collections.abc import Mapping

from mdsfs.errors import TryAgainError
from mdsfs.stores.headers import read_time
from mdsfs.stores.model import SECOND

log = logging.getLogger(__name__)

LONGEST_WAIT_SECONDS = 600
"""Twice the Hugging Face Hub's window. If a server asks for more, we ask it again after this."""


class RateLimits:
    def __init__(self) -> None:
        self._closed_until: dict[str, float] = {}

    def check(self, server: str, url: str) -> None:
        """Raises `TryAgainError`, with the time that is left, while a server's wait lasts."""
        left = self._closed_until.get(server, 0) - time.monotonic()
        if left > 0:
            raise TryAgainError(f"{url!r}: the server's rate limit is used up", retry_after=left)

    def note(self, server: str, url: str, status: int, headers: Mapping[str, str]) -> None:
        """Starts a wait, and raises as `check` does, if a response asks for one."""
        seconds = min(_seconds_asked(status, headers), LONGEST_WAIT_SECONDS)
        if seconds > 0:
            now, until = time.monotonic(), self._closed_until.get(server, 0)
            if until <= now:
                log.warning("%r: HTTP %d. Waiting %g s, as the server asks.", url, status, seconds)
            self._closed_until[server] = max(until, now + seconds)
            self.check(server, url)


def _seconds_asked(status: int, headers: Mapping[str, str]) -> float:
    if status not in (429, 503):
        return 0
    retry_after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after):
        return float(retry_after)
    if moment := read_time(retry_after):
        return (moment - (read_time(headers.get("date", "")) or time.time_ns())) / SECOND
    # RateLimit lists quotas, as in `"api";r=0;t=55`: r requests are left for the next t seconds.
    quotas = [
        dict(re.findall(r";\s*([rt])\s*=\s*([0-9]+)", quota))
        for quota in headers.get("ratelimit", "").split(",")
    ]
    return max((float(one.get("t", 0)) for one in quotas if one.get("r") == "0"), default=0)
