"""The Prometheus metrics. Each scrape reads the counters, so they add no work to a file read."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mdsfs.errors import MdsfsError
from mdsfs.watch.counters import Counters
from mdsfs.watch.totals import MountTotals


class Metrics(Collector):
    def __init__(self, counters: Counters, totals: MountTotals, restarts: int) -> None:
        self._counters = counters
        self._totals = totals
        self._restarts = restarts

    def collect(self) -> Iterator[Metric]:
        now = self._counters
        totals = self._totals.read(time.monotonic()) | {"restarts": self._restarts}
        for name, meaning in (
            ("opens", "Files opened."),
            ("served_bytes", "Bytes given to the kernel."),
            ("failed_requests", "Requests that were answered with EIO."),
            ("hits", "Uses of a shard that did not wait for a download."),
            ("misses", "Uses of a shard that waited for a download."),
            ("downloads", "Shards downloaded."),
            ("downloaded_bytes", "Bytes downloaded."),
            ("repeated_downloads", "Shards downloaded once more."),
            ("retries", "Requests to the store that were tried again."),
            ("evictions", "Shards evicted from the cache."),
            ("waited_seconds", "Time spent waiting."),
            ("restarts", "Times that the daemon was replaced."),
            ("busy_seconds", "Time the serving thread ran or was ready to run."),
            ("copying_seconds", "The same for the relay's copying, for each core that it may use."),
        ):
            yield CounterMetricFamily(f"mdsfs_{name}", meaning, value=totals[name])
        for name, level, meaning in (
            ("cache_bytes", now.cache_bytes, "Disk space that the cache uses."),
            ("cache_budget_bytes", now.cache_budget, "Disk space that the cache may use."),
            ("transfers", len(now.transfers), "Downloads in progress."),
            ("waiting_readers", len(now.waits), "Readers that are waiting for a shard."),
        ):
            yield GaugeMetricFamily(f"mdsfs_{name}", meaning, value=level)


def serve_metrics(metrics: Metrics, host: str, port: int) -> None:
    """Serve the metrics from a thread that ends with the process."""
    registry = CollectorRegistry()
    registry.register(metrics)
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        raise MdsfsError(
            f"cannot serve metrics at {host}:{port}: {error.strerror}; "
            "give --metrics-addr another address"
        ) from None
