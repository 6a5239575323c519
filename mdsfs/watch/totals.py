"""A mount's totals: this daemon's counters, plus those of earlier daemons and of the relay."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from mdsfs.watch.counters import Counters

COUNTED = (
    "opens",
    "served_bytes",
    "failed_requests",
    "hits",
    "misses",
    "downloads",
    "downloaded_bytes",
    "repeated_downloads",
    "retries",
    "evictions",
)


def busy_seconds(thread_id: int | None = None) -> float:
    """How long a thread, by default the main one, has run or has waited for a core."""
    thread_id = thread_id or os.getpid()
    try:
        running, queued, _ = Path(f"/proc/self/task/{thread_id}/schedstat").read_text().split()
    except OSError:  # A kernel without CONFIG_SCHED_INFO.
        return time.clock_gettime(~thread_id << 3 | 6)  # As pthread_getcpuclockid(3) numbers it.
    return (int(running) + int(queued)) / 1e9


class MountTotals:
    def __init__(
        self,
        counters: Counters,
        earlier: Mapping[str, float] | None = None,
        save: Callable[[Mapping[str, float]], None] = lambda totals: None,
        of_relay: Callable[[], Mapping[str, float]] = dict,
        busy: Callable[[], float] = busy_seconds,
    ) -> None:
        """`earlier` is what the last daemon gave to `save`."""
        self._counters = counters
        self._earlier = earlier or {}
        self._save = save
        self._of_relay = of_relay
        self._busy = busy
        self._lock = threading.Lock()

    def read(self, now: float) -> dict[str, float]:
        """Whatever has been shown is saved, so that no total goes down after a crash."""
        counters = self._counters
        with self._lock:
            own = {name: getattr(counters, name) for name in (*COUNTED, "raw_bytes")}
            # With the waits that have not ended. Otherwise an outage would show no waiting.
            waiting = sum(now - started for started in list(counters.waits.values()))
            own |= {
                "waited_seconds": counters.waited_seconds + waiting,
                "busy_seconds": self._busy(),
                "copying_seconds": 0.0,  # Only the relay has threads that copy.
            }
            daemons = {name: value + self._earlier.get(name, 0) for name, value in own.items()}
            self._save(daemons)
        relay = self._of_relay()
        return {name: value + relay.get(name, 0) for name, value in daemons.items()}
