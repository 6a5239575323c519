"""A user of the cache that runs in this process, and a dataset whose true bytes are known."""

import inspect
import itertools
import math
import os
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import trio
import zstandard
from trio.testing import MockClock

from mdsfs.options import Options
from mdsfs.shards.opening import open_dataset, open_shards
from mdsfs.watch.counters import Counters
from tests.rig.corpus import Corpus
from tests.rig.environment import wait_until
from tests.rig.mds import read_index


class Data:
    """A written corpus. `raw[k]` is shard k, decompressed."""

    def __init__(self, corpus: Corpus, folder: Path, **settings):
        self.corpus, self.folder = corpus, corpus.write(folder, **settings)
        self.files = [
            folder / (e["zip_data"] or e["raw_data"])["basename"] for e in read_index(folder)
        ]
        self.raw = [
            zstandard.decompress(f.read_bytes()) if f.suffix == ".zstd" else f.read_bytes()
            for f in self.files
        ]

    def room_for(self, shards: int) -> int:
        """A --cache-size that holds so many of these shards, and the cache's own small files."""
        return shards * (max(map(len, self.raw)) + 5120) + 6 * 4096


class Client:
    """`open_shards` on a trio loop in a thread of its own, with blocking methods."""

    def __init__(self, source, journal=None, **options):
        self._journal, self._clock = journal, MockClock(rate=1)
        if hasattr(source, "endpoint"):
            source, options["endpoint_url"] = source.url, source.endpoint
        self.counters, opened = Counters(), Future()
        self._thread = threading.Thread(
            target=trio.run,
            args=(self._main, str(source), Options(**options), opened),
            kwargs={"clock": self._clock},
            daemon=True,
        )
        self._thread.start()
        self.shards = opened.result(60)

    async def _main(self, source, options, opened):
        self._token, self._stop = trio.lowlevel.current_trio_token(), trio.Event()
        try:
            async with (
                open_dataset(
                    [source], options, self.counters, journal=self._journal
                ) as self.opened,
                open_shards(self.opened) as shards,
                trio.open_nursery() as self.nursery,
            ):
                self.dataset = self.opened.dataset
                opened.set_result(shards)
                await self._stop.wait()
                self.nursery.cancel_scope.cancel()
        except Exception as error:
            opened.set_exception(error)

    def call(self, function, *args):
        """Run a plain or an asynchronous function on the loop."""
        run = (
            trio.from_thread.run
            if inspect.iscoroutinefunction(function)
            else trio.from_thread.run_sync
        )
        return run(function, *args, trio_token=self._token)

    def start(self, number: int, span: range | None = None) -> Future:
        """Begin to read a whole raw shard, or a span of it."""
        future = Future()

        def work(shard):
            return shard.read(*((span.start, len(span)) if span else (0, shard.entry.raw_size)))

        async def read():
            try:
                future.set_result(await self.shards.use(number, work, whole=span is None))
            except Exception as error:
                future.set_exception(error)

        self.call(self.nursery.start_soon, read)
        return future

    def read(self, number: int, span: range | None = None) -> bytes:
        return self.start(number, span).result(60)

    def prefetch(self, *numbers: int) -> None:
        self.call(self.shards.claim, "prefetch", numbers)
        self.call(self.shards.prefetch, numbers)

    def stop_clock(self) -> None:
        """From now on, pauses and deadlines pass only through `pass_time`."""
        self.call(setattr, self._clock, "rate", 0)

    def pass_time(self, seconds: float) -> None:
        self.call(self._clock.jump, seconds)

    def loads(self) -> list:
        """The `WantedShard` of each load that is under way."""
        return self.call(lambda: [load.wanted for load in self.shards._loads._loads.values()])

    def waiting_for(self, cause: str) -> int:
        """How many loads have found that they must wait, for a cause that has these words."""
        return sum(cause in wanted.deadline.cause for wanted in self.loads())

    def can_wait(self, seconds: float) -> bool:
        """Whether no load's deadline is that near. A moment passes, so that pauses can end."""
        self.pass_time(0.1)
        later = self._clock.current_time() + seconds
        return all(wanted.deadline.scope.deadline > later for wanted in self.loads())

    def close(self) -> None:
        if self._thread.is_alive():
            self.call(self._stop.set)
            self._thread.join(30)
            assert not self._thread.is_alive()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def send_up_to(store, size: int, downloader: Client) -> None:
    """Let about so much of shard 0 arrive. The client holds a burst back until a byte follows."""
    limits = itertools.count(size)

    def has_arrived():
        store.limit_bodies(next(limits))
        downloader.pass_time(0.1)
        transfer = downloader.counters.transfers.get(0)
        return transfer and transfer.received >= size

    wait_until(has_arrived, f"{size} bytes")


def trickle(store, size: int, downloader: Client, *others: Client) -> None:
    """Send shard 0 in tenths, 40 s apart on stopped clocks: three times the default deadline."""
    for tenths in range(1, 10):
        send_up_to(store, size * tenths // 10, downloader)
        for client in downloader, *others:
            wait_until(lambda c=client: c.can_wait(41), "progress to renew each deadline")
            client.pass_time(40)
    store.limit_bodies(math.inf)


def cached(cache_dir: Path) -> dict[int, Path]:
    """The published shards, by number, as docs/formats.md names them."""
    return {int(p.stem.split("-")[1]): p for p in sorted(cache_dir.glob("v1/shards/*.shard"))}


def litter(cache_dir: Path) -> list[Path]:
    """The files that a cache at rest has no use for."""
    files = (path for path in cache_dir.rglob("*") if path.is_file() and path.name != "ledger")
    return [f for f in files if f.suffix not in (".shard", ".source") or not f.stat().st_size]


def fetched(store) -> list[int]:
    """The shards that a `FaultyStore` was asked for, in order."""
    return [int(request.name.split(".")[1]) for request in store.gets()]


def replace(path: Path, content: bytes, *, later: float = 2) -> None:
    """Upload other bytes. An S3 store's times are whole seconds, so they are dated `later`."""
    fresh = path.with_name("upload")
    fresh.write_bytes(content)
    os.utime(fresh, (time.time() + later,) * 2)
    fresh.rename(path)
