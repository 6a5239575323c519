"""An S3 and plain HTTP server on loopback that serves a folder, and goes wrong on demand."""

import contextlib
import dataclasses
import functools
import math
import random
import re
import threading
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from tests.rig.command import Remote
from tests.rig.faulty_http import BREAKAGES, BUCKET, REFUSALS, Handler, Request, Server

SHARDS = "*.mds*"


@dataclasses.dataclass
class _Rule:
    fault: str
    pattern: str
    times: float
    method: str | None
    chance: float


class FaultyStore:
    """Serves `folder` as `.url` (s3://bucket) at `.endpoint`, and as `.http_url`.

    Use it in `with`. It can be given as a source to `mount` and `mdsfs`, as can `store / "sub"`.
    Files are read at each request, so replacing one replaces the object. Patterns are fnmatch's,
    over a file's path in the folder. The attributes below can be set at any time.

    It runs in this process's threads. A page fault holds the GIL, so touch a mapping of bytes
    that are yet to be fetched only in a subprocess.
    """

    latency = 0.0
    """Seconds before each answer."""
    rate = math.inf
    """Bytes a second, for each body."""
    absent_status = 404
    """403 is what S3 says to those who may not list the bucket; it refuses listings too."""
    clock_ahead = 0.0
    """Seconds by which the Date header runs ahead, so that a test need not wait."""
    page_size = 1000
    cut_after = math.inf
    """Every body is cut after so many bytes."""
    ranges = "right"
    """Or "ignored", though they are advertised; or "shifted", to start one byte late."""

    def __init__(self, folder: Path, seed: int = 0, address=("127.0.0.1", 0)):
        self.folder = Path(folder)
        self.requests: list[Request] = []
        self.expired_keys: set[str] = set()
        """Requests signed with one of these access keys get ExpiredToken."""
        self.most_at_once = 0
        """The most GETs that were ever being answered at one time."""
        self._rules: list[_Rule] = []
        self._holds: list[tuple[str, bool]] = []
        self._random = random.Random(seed)
        self._changed = threading.Condition()
        self._active = 0
        self._body_limit = math.inf
        self._down = self._closed = False
        self._server = Server(address, functools.partial(Handler, self))
        self.endpoint = f"http://{address[0]}:{self._server.server_port}"
        self.url = f"s3://{BUCKET}"
        self.http_url = f"{self.endpoint}/{BUCKET}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __truediv__(self, name: str) -> Remote:
        return Remote(self.url, self.endpoint) / name

    def inject(self, fault: str, pattern=SHARDS, *, times=1, method="GET", chance=1.0) -> None:
        """Meet the next `times` matching requests with one of `REFUSALS` or `BREAKAGES`.

        `times` may be math.inf, and `method` None for any. Earlier faults go first.
        """
        assert fault in REFUSALS or fault in BREAKAGES, fault
        with self._changed:
            self._rules.append(_Rule(fault, pattern, times, method, chance))

    def limit_bodies(self, size: float) -> None:
        """Keep each body waiting once so many of its bytes are sent, until this is raised."""
        with self._changed:
            self._body_limit = size
            self._changed.notify_all()

    def heal(self) -> None:
        """Forget the faults that are still to come."""
        with self._changed:
            self._rules.clear()

    @contextlib.contextmanager
    def hold(self, pattern=SHARDS, *, halfway=False) -> Iterator[None]:
        """Keep matching GETs waiting until the block ends: before the answer, or in mid-body."""
        self._holds.append((pattern, halfway))
        try:
            yield
        finally:
            with self._changed:
                self._holds.remove((pattern, halfway))
                self._changed.notify_all()

    @contextlib.contextmanager
    def outage(self) -> Iterator[None]:
        """Reset every request, and every body under way, until the block ends."""
        self._down = True
        try:
            yield
        finally:
            self._down = False

    def gets(self, pattern=SHARDS) -> list[Request]:
        """The GETs so far of matching files; by default, of MDS shards."""
        return [r for r in self.requests if r.method == "GET" and fnmatchcase(r.name, pattern)]

    def heads(self, pattern=SHARDS) -> list[Request]:
        return [r for r in self.requests if r.method == "HEAD" and fnmatchcase(r.name, pattern)]

    def close(self) -> None:
        with self._changed:
            self._closed = self._down = True
            self._changed.notify_all()
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> "FaultyStore":
        return self

    def __exit__(self, *_) -> None:
        self.close()

    def _fault_for(self, request: Request) -> str | None:
        if self._down:
            return "reset"
        key = re.search(r"Credential=([^/]+)/", request.headers.get("authorization", ""))
        if key and key[1] in self.expired_keys:
            return "expired"
        with self._changed:
            for rule in self._rules:
                if (
                    rule.times > 0
                    and rule.method in (None, request.method)
                    and fnmatchcase(request.name, rule.pattern)
                    and self._random.random() < rule.chance
                ):
                    rule.times -= 1
                    return rule.fault
        return None

    def _wait_while_held(self, name: str, halfway: bool) -> None:
        def free() -> bool:
            return not any(h == halfway and fnmatchcase(name, p) for p, h in self._holds)

        with self._changed:
            self._changed.wait_for(lambda: self._closed or free())

    def _wait_to_send(self, sent: int, size: int) -> int:
        """How many of the next `size` bytes of a body may be sent, once any may."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or sent < self._body_limit)
            return size if self._closed else min(size, self._body_limit - sent)

    def _count(self, step: int) -> None:
        with self._changed:
            self._active += step
            self.most_at_once = max(self.most_at_once, self._active)
