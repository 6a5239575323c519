"""`mdsfs warm`: fill the cache ahead of a job."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import click

from mdsfs.cli.flags import command, sources_argument, with_options
from mdsfs.cli.output import say
from mdsfs.cli.running import run_on_shards, visit_shards
from mdsfs.errors import CacheError, DamagedError, MdsfsError, UsageError
from mdsfs.options import Options
from mdsfs.watch.wording import counted, size_text

if TYPE_CHECKING:
    from mdsfs.shards.opening import OpenDataset
    from mdsfs.shards.provider import Shards


@command(
    "warm",
    "mdsfs warm s3://bucket/corpus --cache-size 200G",
    "mdsfs warm s3://bucket/corpus --shards 0:100",
)
@sources_argument
@click.option(
    "--shards", "span", metavar="A:B", default=":", help="From shard A up to, but without, B."
)
@with_options()
def warm(sources: Sequence[str], span: str, options: Options) -> None:
    """Fetch shards into the cache, if they all fit."""
    match = re.fullmatch(r"\s*(\d{0,18})\s*:\s*(\d{0,18})\s*", span)
    if not match:
        raise UsageError(f"--shards takes A:B, such as 0:100, 100: or :100, not {span!r}")
    start, stop = int(match[1] or 0), int(match[2]) if match[2] else None
    if stop is not None and stop <= start:
        raise UsageError(f"--shards {start}:{stop} has no shard in it: B is not included")
    run_on_shards(sources, options, partial(_warm, start, stop))


async def _warm(start: int, stop: int | None, opened: "OpenDataset", shards: "Shards") -> None:
    from mdsfs.cache.contents import list_cache
    from mdsfs.dataset.source import is_in_place

    dataset = opened.dataset
    if not opened.options.keep_decrypted and any(s.index.is_encrypted for s in dataset.sources):
        raise UsageError(
            "this dataset is encrypted, so its shards would leave the cache when this command "
            "ends. To leave them on the disk decrypted, give --keep-decrypted here and to the mount"
        )
    if max(start + 1 if start else 0, stop or 0) > dataset.num_shards:
        raise UsageError(
            f"--shards goes past the end: the dataset has {counted(dataset.num_shards, 'shard')}"
        )
    wanted = [k for k in range(start, stop or dataset.num_shards) if dataset.samples[k]]
    total = counted(len(wanted), "shard")
    cached = [k for k in wanted if not is_in_place(dataset.source_of(k), dataset.entry(k))]

    def check_room(need: int) -> None:
        if need > opened.cache.budget:
            raise CacheError(
                f"{total} cannot fit: that takes {size_text(need)}, and the cache's limit is "
                f"{size_text(opened.cache.budget)}. Give --cache-size {-(-need // 1024)}K or more, "
                "or fewer with --shards A:B"
            )

    check_room(need := _room_for(opened, cached))
    check_room(need + await _fetch_scan(opened, wanted, with_keys=(start, stop) == (0, None)))

    async def fetch(number: int) -> None:
        await shards.use(number, lambda shard: None, whole=True)
        shards.release(number)

    if bad := await visit_shards(opened, "warming", wanted, fetch):
        raise MdsfsError(f"{bad:,} of {total} could not be fetched; the others are in the cache")
    versions = {source.version for source in dataset.sources}
    held = sum(s.cached_shards for s in list_cache(opened.cache.root) if s.version in versions)
    if opened.counters.evictions and held < len(cached):
        raise CacheError(
            f"only {held:,} of {total} stayed in the cache: they are larger than the index "
            "suggests. Raise --cache-size"
        )
    say(f"{total} ready; downloaded {size_text(opened.counters.downloaded_bytes)}")


async def _fetch_scan(opened: "OpenDataset", wanted: Sequence[int], *, with_keys: bool) -> int:
    """Caches what --offline needs of the scan, and returns the room that it takes."""
    from mdsfs.scan.live import load_scan
    from mdsfs.scan.live_keys import LiveKeys
    from mdsfs.shards.retry import in_thread

    scans = await load_scan(opened)
    if (scan := await scans.current()) is not None:
        with suppress(DamagedError):  # It is logged, and the shards can be read without it.
            for number in wanted:
                await in_thread(partial(scan.fetch, number))
        if with_keys:
            await LiveKeys(opened, scans).fetch()
    return sum(scans.files.kept.values())


def _room_for(opened: "OpenDataset", wanted: Sequence[int]) -> int:
    from mdsfs.cache.contents import list_cache
    from mdsfs.cache.space import footprint

    sizes = [footprint(int(opened.dataset.raw_sizes[number])) for number in wanted]
    # The cache's own records count against its limit too, but never keep out a lone shard.
    held = sum(source.cached_bytes for source in list_cache(opened.options.cache_dir))
    records = max(0, opened.counters.cache_bytes - held)
    return sum(sizes) + (records if len(sizes) > 1 else 0)
