"""`mdsfs status`: a mount's status.json, for a person."""

import os
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import click

from mdsfs.cli.flags import command, json_flag
from mdsfs.cli.output import say, say_json, say_table
from mdsfs.mounting import mountpoint
from mdsfs.mounting.table import mount_on
from mdsfs.watch.wording import counted, size_text


@command("status", "mdsfs status ~/corpus", "mdsfs status ~/corpus --json | jq .verdict")
@click.argument("target", metavar="MOUNTPOINT", type=click.Path(readable=False))
@json_flag
def status(target: str, as_json: bool) -> None:
    """Say whether a mount keeps up, and if not, why."""
    path = mountpoint.locate(target)
    if (mount := mount_on(path)) and mount.fstype == "autofs":
        os.statvfs(path)  # Unlike stat, this makes systemd mount it.
    mountpoint.our_mount_on(path)
    found = mountpoint.read_status(path)
    if as_json:
        say_json(found)
        return
    say(f"{found['verdict']}: {found['detail']}")
    say()
    say_table(list(_rows(found)))


def _rows(found: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    recent = found["recent"]
    uses = found["hits"] + found["misses"]
    yield from _listed("source", found["sources"])
    yield "fingerprint", found["fingerprint"]
    yield (
        "mount",
        f"mdsfs {found['version']}, pid {found['pid']}, "
        f"up {timedelta(seconds=int(found['uptime_seconds']))}, {recent['busy']:.0%} busy",
    )
    yield "restarts", f"{found['restarts']:,}; the daemon is now pid {found['daemon_pid']}"
    yield (
        "read rate",
        f"{recent['opens_per_second']:,.0f} files/s, "
        f"{size_text(recent['served_bytes_per_second'])}/s; "
        f"in all {counted(found['opens'], 'file')}, {size_text(found['served_bytes'])}",
    )
    overall = found["hits"] / uses if uses else None
    yield "hit rate", f"{_share(recent['hit_rate'])}; in all {_share(overall)}"
    yield (
        "waiting",
        f"{counted(found['waiting_readers'], 'reader')}; in all {found['waited_seconds']:,.1f} s",
    )
    yield (
        "cache",
        f"{size_text(found['cache_bytes'])} of {size_text(found['cache_budget'])} in "
        f"{found['cache_dir']}; {counted(found['evictions'], 'eviction')}",
    )
    yield (
        "downloads",
        f"{size_text(recent['downloaded_bytes_per_second'])}/s; "
        f"in all {counted(found['downloads'], 'shard')} ({found['repeated_downloads']:,} "
        f"repeated), {size_text(found['downloaded_bytes'])}",
    )
    yield from _listed("under way", [_transfer(transfer) for transfer in found["transfers"]])
    yield "retries", f"{found['retries']:,}; {counted(found['failed_requests'], 'failed request')}"
    yield "log", found["log"]
    yield from _listed("advice", found["advice"])
    errors = [f"{e['time']} {e['level']}: {e['message']}" for e in found["last_errors"]]
    yield from _listed("last errors", errors or ["none"])


def _listed(label: str, lines: list[str]) -> Iterator[tuple[str, str]]:
    return (("" if number else label, line) for number, line in enumerate(lines))


def _share(share: float | None) -> str:
    return "no reads" if share is None else f"{share:.1%}"


def _transfer(transfer: Mapping[str, Any]) -> str:
    whole = f" of {size_text(transfer['size'])}" if transfer["size"] else ""
    return (
        f"shard {transfer['shard']}: {size_text(transfer['received'])}{whole} "
        f"in {transfer['seconds']:.0f} s from {transfer['url']}"
    )
