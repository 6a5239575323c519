"""Builds the daemon from its parts, and serves the relay's requests."""

import json
import logging
import os
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import trio

from mdsfs import __version__
from mdsfs.daemon.journal import RelayJournal, TrialJournal
from mdsfs.daemon.reporting import Reporter
from mdsfs.daemon.start import Start
from mdsfs.dataset.joined import Dataset
from mdsfs.direct.server import DirectServer
from mdsfs.errors import MdsfsError
from mdsfs.fuse.inodes import Inodes
from mdsfs.fuse.operations import Operations
from mdsfs.fuse.publishing import Publisher
from mdsfs.fuse.session import answer_requests, attach, follow_relay
from mdsfs.relay import protocol
from mdsfs.relay.kernel.wire import Appearance
from mdsfs.relay.process.background import detach_from_terminal
from mdsfs.runtime.journal import Journal
from mdsfs.runtime.memory import trim_heap
from mdsfs.scan.live import load_scan
from mdsfs.shards.opening import OpenDataset, open_dataset, open_shards
from mdsfs.stores.urls import public_name
from mdsfs.views.context import Context
from mdsfs.views.tree import build_tree
from mdsfs.watch.counters import Counters
from mdsfs.watch.log import Log
from mdsfs.watch.trace import Trace
from mdsfs.watch.wording import counted

log = logging.getLogger(__name__)

_TRIM_EVERY_SECONDS = 5.0


@dataclass(frozen=True)
class _Parts:
    opened: OpenDataset
    operations: Operations
    publisher: Publisher
    reporter: Reporter
    direct: DirectServer


async def try_starting(start: Start, requests: socket.socket, own_log: Log) -> None:
    """Does all that `serve` does before it is ready, and changes nothing."""
    async with _open(start, requests, own_log, TrialJournal(start.kept), Trace(None)) as parts:
        parts.reporter.serve_metrics()
        attach(parts.operations, requests)


async def serve(
    start: Start, requests: socket.socket, messages: socket.socket, own_log: Log
) -> None:
    def keep(key: str, fd: int) -> None:
        protocol.send(requests, "keep", {"key": key}, descriptors=[fd])

    journal = RelayJournal(start.kept, keep)
    async with _open(start, requests, own_log, journal, _open_trace(start)) as parts:
        dataset = parts.opened.dataset
        parts.reporter.serve_metrics()
        attach(parts.operations, requests)
        # After this, a shard that is replaced will look newer than the mount to its store.
        await trio.sleep(max(0, dataset.settled - time.monotonic()))
        own_log.use_daemon_format()
        if start.in_background:
            detach_from_terminal()
        protocol.send(requests, "ready", payload=json.dumps(_facts(start, dataset)).encode())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(parts.direct.serve)
            nursery.start_soon(parts.reporter.run, requests)
            nursery.start_soon(parts.reporter.watch_for_a_newer_version)
            handlers = {
                "served": parts.publisher.on_report,
                "abandoned": parts.operations.waits.abandon,
            }
            nursery.start_soon(follow_relay, messages, handlers)
            nursery.start_soon(_trim_for_ever)
            await answer_requests()
            nursery.cancel_scope.cancel()


@asynccontextmanager
async def _open(
    start: Start, requests: socket.socket, own_log: Log, journal: Journal, trace: Trace
) -> AsyncIterator[_Parts]:
    def pin_times(fingerprint: str, times: list[int]) -> list[int]:
        return (
            list(start.pinned["moments"])
            if start.pinned.get("fingerprint") == fingerprint
            else times
        )

    counters = Counters()
    async with open_dataset(
        start.sources, start.options, counters, trace, journal=journal, pin_times=pin_times
    ) as opened:
        scans = await load_scan(opened, start.sources)
        async with (
            open_shards(opened, scans) as shards,
            trio.open_nursery() as nursery,
        ):
            reporter = Reporter(start, opened, own_log, journal)
            context = Context(opened, shards, scans, nursery)
            root = build_tree(context, reporter.status.snapshot)
            appearance = _appearance(start, opened.dataset)
            inodes = Inodes(root, journal)
            publisher = Publisher(inodes, shards, requests, nursery)
            operations = Operations(
                inodes, publisher, shards, counters, appearance, journal, requests
            )
            yield _Parts(
                opened, operations, publisher, reporter, DirectServer(context, start.read_only)
            )
            nursery.cancel_scope.cancel()


async def _trim_for_ever() -> None:
    while True:
        await trio.sleep(_TRIM_EVERY_SECONDS)
        await trio.to_thread.run_sync(trim_heap)


def _open_trace(start: Start) -> Trace:
    try:
        return Trace(start.options.trace, keep_last=bool(start.restarts))
    except MdsfsError as error:
        if not start.restarts:
            raise
        log.warning("%s", error)
        return Trace(None)


def _appearance(start: Start, dataset: Dataset) -> Appearance:
    options = start.options
    return Appearance(
        uid=os.getuid() if options.uid is None else options.uid,
        gid=os.getgid() if options.gid is None else options.gid,
        file_mode=options.file_mode,
        dir_mode=options.dir_mode,
        modified_ns=dataset.modified,
        total_bytes=int(dataset.raw_sizes.sum()),
        total_files=dataset.num_samples,
    )


def _facts(start: Start, dataset: Dataset) -> dict[str, object]:
    names = " ".join(map(public_name, start.sources))
    size = f"{counted(dataset.num_samples, 'sample')} in {counted(dataset.num_shards, 'shard')}"
    return {
        "fingerprint": dataset.fingerprint,
        "moments": [source.not_after for source in dataset.all_sources()],
        "appearance": _appearance(start, dataset),
        "greeting": f"mdsfs {__version__} serves {names} on {start.mount_point}: {size}, "
        f"fingerprint {dataset.fingerprint}",
    }
