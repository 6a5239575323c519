"""`mdsfs cache list` and `mdsfs cache clear`."""

import click

from mdsfs.cli.flags import command, with_options
from mdsfs.cli.output import say, say_table
from mdsfs.options import Options
from mdsfs.watch.wording import size_text


@command("list", "mdsfs cache list --cache-dir /nvme/mdsfs")
@with_options(["cache_dir"])
def list_sources(options: Options) -> None:
    """Show what the cache holds of each source."""
    from mdsfs.cache.contents import list_cache

    found = list_cache(options.cache_dir)
    rows = [
        (
            source.url or _describe_unnamed(source.version),
            f"{source.cached_shards:,}"
            + ("" if source.shards is None else f" of {source.shards:,}"),
            size_text(source.cached_bytes),
        )
        for source in found
    ]
    if rows:
        say_table([("source", "shards", "size"), *rows])
    total = sum(source.cached_bytes for source in found)
    say(f"{size_text(total)} of shards in {options.cache_dir}")


def _describe_unnamed(version: str) -> str:
    from mdsfs.cache.files import PARQUET_PREFIX, SCAN_PREFIX

    kinds = {PARQUET_PREFIX: "(Parquet files)", SCAN_PREFIX: "(blocks of a scan)"}
    return kinds.get(version[: len(SCAN_PREFIX)], "(a version that has been replaced)")


@command("clear", "mdsfs cache clear")
@with_options(["cache_dir"])
def clear(options: Options) -> None:
    """Delete the cached shards and indexes.

    What `mdsfs scan` made stays, and a live mount fetches again what it needs.
    """
    from mdsfs.cache.contents import clear_cache

    say(f"freed {size_text(clear_cache(options.cache_dir))} in {options.cache_dir}")


cache = click.Group(
    "cache",
    commands=[list_sources, clear],
    help="List or clear the cache.",
    epilog="\b\nExample:\n  mdsfs cache list",
)
