"""What a daemon tells of the mount: the status, the metrics, and its sign of life to the relay."""

import json
import logging
import os
import random
import socket
from collections.abc import Mapping
from typing import TypeVar

import msgspec
import trio

from mdsfs.daemon.start import Start
from mdsfs.errors import MdsfsError
from mdsfs.options import public_options
from mdsfs.relay import protocol
from mdsfs.runtime.journal import Journal
from mdsfs.shards.opening import OpenDataset
from mdsfs.shards.versions.updates import has_newer_version
from mdsfs.stores.urls import public_name
from mdsfs.watch.log import Log, Problem
from mdsfs.watch.status import Status
from mdsfs.watch.totals import MountTotals

log = logging.getLogger(__name__)
T = TypeVar("T")

VERSION_CHECK_SECONDS = 900
_TOTALS, _PROBLEMS, _ENDPOINTS = "totals", "problems", "endpoints"


def _inherited(saved: Mapping[str, bytes], key: str, kind: type[T]) -> T:
    """What the last daemon saved, or an empty `kind`. The mount can do without it."""
    try:
        return msgspec.convert(json.loads(saved[key]), kind) if key in saved else kind()
    except (ValueError, msgspec.ValidationError) as error:
        log.warning("The last daemon's %s cannot be read, and start afresh: %s", key, error)
        return kind()


class Reporter:
    def __init__(self, start: Start, opened: OpenDataset, own_log: Log, journal: Journal) -> None:
        self._start = start
        self._counters = opened.counters
        self._dataset = opened.dataset
        self._log = own_log
        self._journal = journal
        saved = journal.items()
        earlier = _inherited(saved, _PROBLEMS, list[Problem])
        own_log.add_problems([*earlier, *start.problems])
        self._totals = MountTotals(
            opened.counters,
            _inherited(saved, _TOTALS, dict[str, int | float]),
            self._save,
            self._of_relay,
        )
        dataset = opened.dataset
        if _ENDPOINTS not in saved:  # A later daemon would have to open the stores for them.
            endpoints = {s.store.endpoint for s in dataset.sources if s.store} - {""}
            journal.put(_ENDPOINTS, json.dumps(sorted(endpoints)).encode())
        facts = {
            "sources": [public_name(source) for source in start.sources],
            "joins": [public_name(source) for source in start.options.join],
            "endpoints": json.loads(journal.items()[_ENDPOINTS]),
            "index_name": start.options.index_name,
            "options": public_options(start.options),
            "fingerprint": dataset.fingerprint,
            "pid": start.relay_pid,
            "daemon_pid": os.getpid(),
            "restarts": start.restarts,
            "cache_dir": str(start.options.cache_dir),
        }
        self.status = Status(
            opened.counters,
            self._totals,
            own_log,
            facts,
            start.began,
            range_reads=start.options.range_reads,
        )

    def serve_metrics(self) -> None:
        if not (address := self._start.options.metrics_addr):
            return
        from mdsfs.watch.metrics import Metrics, serve_metrics

        if self._start.trial:  # The old daemon still has the port.
            return
        try:
            serve_metrics(Metrics(self._counters, self._totals, self._start.restarts), *address)
        except MdsfsError as error:
            if not self._start.restarts:
                raise
            log.warning("%s", error)  # That is no reason to keep a job waiting.

    async def run(self, requests: socket.socket) -> None:
        """On the serving loop, so that it falls silent exactly when the readers starve."""
        saved: list[Problem] = []
        while True:
            verdict = self.status.tick()
            self._log.summarise()
            if (problems := self._log.problems()) != saved:
                saved = problems
                self._journal.put(_PROBLEMS, json.dumps(msgspec.to_builtins(problems)).encode())
            served = self._counters.served_bytes
            protocol.send(requests, "alive", {"verdict": verdict.name, "served_bytes": served})
            await trio.sleep(1)

    async def watch_for_a_newer_version(self) -> None:
        start = self._start
        while True:
            # At random times, so that the nodes of a cluster do not all ask at once.
            await trio.sleep(VERSION_CHECK_SECONDS * random.uniform(0.5, 1.5))
            if await has_newer_version(start.sources, self._dataset, start.options):
                self._counters.advice["version"] = (
                    "The store has a newer version of this dataset. This mount keeps to the old "
                    "one; to serve the new one, unmount it between jobs and mount it again."
                )
                return

    def _save(self, totals: Mapping[str, float]) -> None:
        self._journal.put(_TOTALS, json.dumps(totals).encode())

    def _of_relay(self) -> dict[str, float]:
        counts = self._start.counts
        return {
            "opens": counts[protocol.OPENS],
            "served_bytes": counts[protocol.SERVED_BYTES],
            "hits": counts[protocol.HITS],
            "failed_requests": counts[protocol.FAILED_REQUESTS],
            "busy_seconds": counts[protocol.BUSY_NS] / 1e9,
            "copying_seconds": counts[protocol.COPYING_NS] / 1e9,
        }
