"""status.json: the counters, their recent rates, and a verdict on what limits the readers."""

import json
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass

from mdsfs import __version__
from mdsfs.watch.counters import Counters
from mdsfs.watch.log import Log
from mdsfs.watch.totals import COUNTED, MountTotals
from mdsfs.watch.wording import counted, size_text

log = logging.getLogger(__name__)

RECENT_SECONDS = 10
THRASH_SECONDS = 60
"""Thrashing is judged over a longer time: a slow store delivers few shards in ten seconds."""
THRASH_WARNING_SECONDS = 600

_SHARD_REMEDY = (
    "Raise --max-downloads, or run `mdsfs warm` first. A plan needs a cache of two windows; "
    "for reads in order, raise --prefetch-shards."
)
_RANGE_REMEDY = (
    "With --range-reads, every read is a request to the store. Use more readers and raise "
    "--max-downloads, or leave that option out."
)


@dataclass(frozen=True, slots=True)
class Totals:
    """The counters at one moment, or their increase between two moments."""

    seconds: float
    busy_seconds: float
    copying_seconds: float
    waited_seconds: float
    opens: float
    served_bytes: float
    failed_requests: float
    hits: float
    misses: float
    downloads: float
    downloaded_bytes: float
    raw_bytes: float
    repeated_downloads: float
    retries: float
    evictions: float

    def since(self, earlier: "Totals") -> "Totals":
        before = asdict(earlier)
        return Totals(**{name: value - before[name] for name, value in asdict(self).items()})

    def rate(self, amount: float) -> float:
        return amount / max(self.seconds, 1)

    @property
    def busy(self) -> float:
        """The share of the time that the bottleneck was busy: the loops, or the copying threads."""
        return min(self.rate(max(self.busy_seconds, self.copying_seconds)), 1)


@dataclass(frozen=True, slots=True)
class Verdict:
    name: str
    detail: str


def verdict_for(recent: Totals, minute: Totals, *, range_reads: bool) -> Verdict:
    # A cache that is smaller than the dataset repeats every download once an epoch, which is fine.
    # It is thrashing only if the readers also use far fewer bytes than those shards hold.
    if (
        minute.repeated_downloads >= max(3, minute.downloads / 4)
        and max(minute.raw_bytes, minute.downloaded_bytes) > 2 * minute.served_bytes
    ):
        return Verdict(
            "thrashing the cache",
            f"{minute.repeated_downloads:.0f} of the last {minute.downloads:.0f} downloads "
            "were of shards that it had fetched before. Read in the order of a plan under "
            "shuffled/, or raise --cache-size.",
        )
    if (waiting := recent.rate(recent.waited_seconds)) >= 0.1:
        remedy = (
            "Requests to it are failing: see the last errors."
            if recent.retries or recent.failed_requests
            else _RANGE_REMEDY
            if range_reads
            else _SHARD_REMEDY
        )
        return Verdict(
            "waiting for the store", f"{waiting:.1f} readers wait for a shard on average. {remedy}"
        )
    if recent.busy >= 0.75:
        detail = (
            f"copying files keeps the relay {recent.busy:.0%} busy. Give it more free cores"
            if recent.copying_seconds > recent.busy_seconds
            else f"its serving thread is {recent.busy:.0%} busy. Read batches/ instead of single "
            "samples, leave it a free core"
        )
        return Verdict(
            "limited by the daemon's core", f"{detail}, or spread the readers over several mounts."
        )
    if recent.failed_requests:
        failures = counted(int(recent.failed_requests), "request")
        return Verdict("keeping up", f"but {failures} failed just now: see the last errors.")
    if recent.opens or recent.served_bytes:
        return Verdict("keeping up", f"serving {size_text(recent.rate(recent.served_bytes))}/s.")
    return Verdict("keeping up", "no reader is asking for anything.")


class Status:
    """Builds status.json. Only the serving loop uses it, and calls `tick` about once a second."""

    def __init__(
        self,
        counters: Counters,
        totals: MountTotals,
        daemon_log: Log,
        facts: Mapping[str, object],
        started: float,
        clock: Callable[[], float] = time.monotonic,
        *,
        range_reads: bool = False,
    ) -> None:
        """`facts` are the keys that never change, and `started` is when the mount began."""
        self._counters = counters
        self._totals = totals
        self._log = daemon_log
        self._facts = facts
        self._range_reads = range_reads
        self._clock = clock
        self._started = started
        self._history = deque([self._totals_now()], maxlen=4 * THRASH_SECONDS)
        self._next_warning = 0.0

    def tick(self) -> Verdict:
        now = self._totals_now()
        verdict = self._verdict(now)
        self._history.append(now)
        if verdict.name == "thrashing the cache" and now.seconds >= self._next_warning:
            log.warning("%s: %s", verdict.name, verdict.detail)
            self._next_warning = now.seconds + THRASH_WARNING_SECONDS
        return verdict

    def snapshot(self) -> bytes:
        counters, totals = self._counters, self._totals.read(self._clock())
        now = self._with_transfers(totals)
        recent, verdict = self._increase(now, RECENT_SECONDS), self._verdict(now)
        uses = recent.hits + recent.misses
        status = {
            "verdict": verdict.name,
            "detail": verdict.detail,
            "advice": [*counters.advice.values(), *counters.edited_lists.values()],
            "edited_lists": counters.edited_lists,
            **self._facts,
            "version": __version__,
            "uptime_seconds": round(now.seconds, 1),
            "log": self._log.destination,
            "cache_bytes": counters.cache_bytes,
            "cache_budget": counters.cache_budget,
            **{name: totals[name] for name in COUNTED},
            "waited_seconds": round(now.waited_seconds, 3),
            "waiting_readers": len(counters.waits),
            "recent": {
                "seconds": round(recent.seconds, 1),
                "opens_per_second": round(recent.rate(recent.opens), 1),
                "served_bytes_per_second": round(recent.rate(recent.served_bytes)),
                "downloaded_bytes_per_second": round(recent.rate(recent.downloaded_bytes)),
                "hit_rate": round(recent.hits / uses, 4) if uses else None,
                "waiting_readers": round(recent.rate(recent.waited_seconds), 2),
                "busy": round(recent.busy, 2),
            },
            "transfers": [
                {
                    "shard": transfer.shard,
                    "url": transfer.url,
                    "size": transfer.size,
                    "received": transfer.received,
                    "seconds": round(self._clock() - transfer.started, 1),
                }
                for transfer in list(counters.transfers.values())
            ],
            "last_errors": [asdict(problem) for problem in self._log.problems()],
        }
        return json.dumps(status, indent=2).encode() + b"\n"

    def _totals_now(self) -> Totals:
        return self._with_transfers(self._totals.read(self._clock()))

    def _with_transfers(self, totals: dict[str, float]) -> Totals:
        """Counts unfinished downloads too, or the rate would be zero until a shard is complete."""
        unfinished = sum(transfer.received for transfer in self._counters.transfers.values())
        downloaded = {"downloaded_bytes": totals["downloaded_bytes"] + unfinished}
        return Totals(self._clock() - self._started, **totals | downloaded)

    def _increase(self, now: Totals, seconds: float) -> Totals:
        inside = (past for past in self._history if now.seconds - past.seconds <= seconds)
        return now.since(next(inside, self._history[-1]))

    def _verdict(self, now: Totals) -> Verdict:
        recent, minute = (self._increase(now, span) for span in (RECENT_SECONDS, THRASH_SECONDS))
        return verdict_for(recent, minute, range_reads=self._range_reads)
