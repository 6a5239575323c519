"""The daemon's life, from an empty mount point to an empty mount point."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NoReturn

import trio

from mdsfs import __version__
from mdsfs.daemon import mountpoint
from mdsfs.daemon.heap import trim_for_ever, use_one_heap
from mdsfs.daemon.service import Service
from mdsfs.daemon.stopping import after_grace, until_signal
from mdsfs.fuse.session import serve
from mdsfs.mounts import Mount, mount_on
from mdsfs.options import Options
from mdsfs.scan.reader import load_scan
from mdsfs.shards.opening import open_dataset, open_shards
from mdsfs.stores.urls import public_name
from mdsfs.views.context import Context
from mdsfs.views.tree import build_tree
from mdsfs.watch.counters import Counters
from mdsfs.watch.log import Log
from mdsfs.watch.status import Status
from mdsfs.watch.trace import Trace
from mdsfs.watch.wording import counted

log = logging.getLogger(__name__)


class Daemon:
    def __init__(
        self,
        sources: Sequence[str],
        path: Path,
        options: Options,
        daemon_log: Log,
        service: Service,
        on_ready: Callable[[], None],
    ) -> None:
        self._sources = sources
        self._names = [public_name(source) for source in sources]
        self._path = path
        self._options = options
        self._log = daemon_log
        self._service = service
        self._on_ready = on_ready
        self._mount: Mount | None = None
        """Set once it serves."""

    def run(self) -> None:
        """Returns after an unmount or a signal to stop."""
        use_one_heap()
        trio.run(until_signal, self._serve, self._on_signal)

    async def _serve(self) -> None:
        options, counters = self._options, Counters()
        if options.metrics_addr:
            from mdsfs.watch.metrics import serve_metrics

            serve_metrics(counters, *options.metrics_addr)
        async with AsyncExitStack() as stack:
            trace, pin = Trace(options.trace), self._service.pin
            opened = await stack.enter_async_context(
                open_dataset(self._sources, options, counters, trace, pin_times=pin)
            )
            dataset = opened.dataset
            scan = await load_scan(opened)
            shards = await stack.enter_async_context(
                open_shards(opened, scan.tag if scan else None)
            )
            status = Status(
                counters, self._log, self._names, dataset.fingerprint, options.cache_dir
            )

            def ready() -> None:
                self._mount = mount_on(self._path)
                self._log.use_daemon_format()
                log.info(
                    "mdsfs %s serves %s on %s: %s in %s, fingerprint %s",
                    __version__,
                    " ".join(self._names),
                    self._path,
                    counted(dataset.num_samples, "sample"),
                    counted(dataset.num_shards, "shard"),
                    dataset.fingerprint,
                )
                self._service.notify("READY=1")
                self._on_ready()
                nursery.start_soon(self._watch, status)
                nursery.start_soon(trim_for_ever)

            # After this, a shard that is replaced will look newer than the mount to its store.
            await trio.sleep(max(0, dataset.settled - time.monotonic()))
            async with trio.open_nursery() as nursery:
                context = Context(dataset, shards, options, counters, scan, nursery)
                root = build_tree(context, status.snapshot)
                await serve(root, opened, shards, self._path, " ".join(self._names), ready)
                nursery.cancel_scope.cancel()
            self._stop("it was unmounted")

    async def _watch(self, status: Status) -> None:
        """On the serving loop, so that the watchdog starves exactly when the readers do."""
        watchdog = self._service.watchdog_seconds
        while True:
            verdict = status.tick()
            self._log.summarise()
            self._service.notify(f"STATUS={verdict.name}", *(["WATCHDOG=1"] if watchdog else []))
            await trio.sleep(min(1, watchdog / 4) or 1)

    def _on_signal(self, signum: int) -> None:
        self._stop(f"it got signal {signum}")

    def _stop(self, reason: str) -> None:
        after_grace(self._leave)
        self._service.notify("STOPPING=1")
        if self._mount:  # Before that, the signal may be systemd's, for a restart that timed out.
            self._service.unpin()
        log.info("stopping, because %s", reason)

    def _leave(self) -> NoReturn:
        try:
            if self._mount and mount_on(self._path) == self._mount:
                mountpoint.unmount(self._path, lazy=True)
            self._log.summarise(older_than=0)
        finally:
            os._exit(0)
