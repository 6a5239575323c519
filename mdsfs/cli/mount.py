"""`mdsfs mount`, `unmount` and `restart`, and the helper that mount(8) calls."""

import faulthandler
import logging
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import click

from mdsfs.cache.decrypted import remove_decrypted
from mdsfs.cli.flags import command, command_log, load_options, with_options
from mdsfs.cli.secrets import check_fstab
from mdsfs.cli.settings import from_lists, split_sources
from mdsfs.errors import MdsfsError, UsageError
from mdsfs.mounting import mountpoint
from mdsfs.mounting.descriptor import take_descriptor
from mdsfs.mounting.lock import MountLock, mount_pin
from mdsfs.mounting.sharing import keep_after_jobs
from mdsfs.options import DECLARED, Options
from mdsfs.relay.process.signals import GRACE_SECONDS
from mdsfs.relay.protocol import IGNORED_SIGNALS
from mdsfs.runtime.default_folders import default_log_files
from mdsfs.stores.urls import public_name
from mdsfs.watch.wording import printable

log = logging.getLogger(__name__)

_LOCK_TIMEOUTS, _LOCK_SECONDS = 10, 5
"""Another rank's mount may take this many times --fetch-timeout, and a little more."""
_JUST_READ_SECONDS = 10

places_argument = click.argument(
    "places", metavar="SOURCE... MOUNTPOINT", nargs=-1, type=click.Path(readable=False)
)


def split_places(places: Sequence[str]) -> tuple[Sequence[str], str]:
    """The sources and the mount point, from the arguments or else from the environment."""
    if not places:
        source, target = (
            os.environ.get(f"MDSFS_{n}", "").strip() for n in ("SOURCE", "MOUNTPOINT")
        )
        places = [*split_sources(source), target] if source and target else []
    if len(places) < 2:
        raise click.UsageError(
            "Give a SOURCE and a MOUNTPOINT, or set MDSFS_SOURCE and MDSFS_MOUNTPOINT."
        )
    return places[:-1], places[-1]


@command(
    "mount",
    "mdsfs mount s3://bucket/corpus ~/corpus --cache-size 50G",
    "mdsfs mount 's3://bucket/parts/*' ./extra ~/corpus -f",
)
@places_argument
@click.option("-f", "--foreground", is_flag=True, help="Stay until it is unmounted or stopped.")
@with_options(DECLARED)
def mount(places: Sequence[str], foreground: bool, options: Options) -> int:
    """Mount a dataset on an empty folder.

    A SOURCE is a folder, URL or pattern that holds an MDS or LitData dataset, or Parquet files.
    With --files, it may hold any files. Several sources make one dataset, in the order given.

    Returns once the mount serves. With no arguments, it takes MDSFS_SOURCE and MDSFS_MOUNTPOINT.
    A MOUNTPOINT of /dev/fd/N is a descriptor of /dev/fuse that another program has mounted.
    """
    return _mount(*split_places(places), options, foreground=foreground)


@command("unmount", "mdsfs unmount ~/corpus")
@click.argument("target", metavar="MOUNTPOINT", type=click.Path(readable=False))
@click.option("--lazy", is_flag=True, help="Detach a busy mount now. Its open files keep working.")
def unmount(target: str, lazy: bool) -> None:
    """Unmount a dataset. Its cache stays."""
    path = mountpoint.locate(target)
    mountpoint.our_mount_on(path)
    pin = mount_pin(path)
    idle = pin.seconds_since_reading()
    with pin.awaiting_relay(0 if lazy else 2 * GRACE_SECONDS):
        mountpoint.unmount(path, lazy=lazy)
        pin.remove()
    if idle < _JUST_READ_SECONDS:
        log.warning(
            "a job was reading %s %.0f s ago. If it still runs, mount the dataset again.",
            path,
            idle,
        )


@command("restart", "mdsfs restart ~/corpus")
@click.argument("target", metavar="MOUNTPOINT", type=click.Path(readable=False))
def restart(target: str) -> None:
    """Replace a mount's daemon, as after an upgrade.

    The new daemon runs the code that is now installed, and readers only pause. If it cannot
    start, the old one goes on serving.
    """
    path = mountpoint.locate(target)
    mountpoint.our_mount_on(path)
    mountpoint.restart_daemon(path)


@command(
    "mount.mdsfs", "mount -t mdsfs s3://bucket/corpus /mnt/corpus -o cache_size=50G,allow_other"
)
@click.argument("source")
@click.argument("target", metavar="MOUNTPOINT")
@click.option("-o", "listed", metavar="OPTIONS", multiple=True, help="See `mdsfs mount --help`.")
@click.option("-s", "sloppy", is_flag=True, help="Pass over unknown options.")
@click.option("-f", "fake", is_flag=True, help="Check the options, and mount nothing.")
@click.option("-v", "verbose", is_flag=True, help="Say what is being mounted.")
@click.option("-n", is_flag=True, expose_value=False, help="Ignored: there is no mtab to write.")
@click.option("-t", metavar="TYPE", expose_value=False, help="Ignored.")
def helper(
    source: str, target: str, listed: Sequence[str], sloppy: bool, fake: bool, verbose: bool
) -> int:
    """The helper that mount(8) runs for the type mdsfs."""
    # For fusermount3 and a profile's credential_process. HOME is found through passwd.
    os.environ.setdefault("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
    settings = from_lists(listed, sloppy=sloppy)
    options = load_options(settings)
    check_fstab(source, settings)
    sources = split_sources(source)
    if verbose:
        click.echo(printable(f"mounting {' '.join(map(public_name, sources))} on {target}"))
    return 0 if fake else _mount(sources, target, options, foreground=False)


def _mount(sources: Sequence[str], target: str, options: Options, *, foreground: bool) -> int:
    for signum in IGNORED_SIGNALS:  # Also while we wait for the relay to start.
        signal.signal(signum, signal.SIG_IGN)
    device = take_descriptor(target)
    path = mountpoint.locate(target) if device is None else Path(target)
    with lock_for(path, options) as lock:
        if not mount_unless_served(
            sources, path, options, lock, foreground=foreground, device=device
        ):
            keep_after_jobs(path)
            click.echo(printable(f"{path} already serves this dataset"), err=True)
    return 0


def lock_for(path: Path, options: Options) -> MountLock:
    return MountLock(path, _LOCK_TIMEOUTS * options.fetch_timeout + _LOCK_SECONDS)


def mount_unless_served(
    sources: Sequence[str],
    path: Path,
    options: Options,
    lock: MountLock,
    *,
    foreground: bool = False,
    device: int | None = None,
    for_job: Callable[[], None] | None = None,
) -> int | None:
    """Gives the pid of the new relay, if one was needed. The relay itself never returns from here.

    `device` is a descriptor that is already mounted. `for_job` marks the mount of `mdsfs run`, and
    is called in the relay once it has mounted.
    """
    from mdsfs.mounting.version_guard import VersionGuard
    from mdsfs.relay.process.background import fork_to_background
    from mdsfs.relay.process.lifecycle import MountRequest, Relay
    from mdsfs.relay.process.service import Service

    names = [public_name(source) for source in sources]
    if str(path) in names:
        raise UsageError("the source and the mount point are one folder; choose an empty folder")
    if mount := mountpoint.live_mount_on(path):
        from mdsfs.cli.live_mount import check_same

        if ignored := check_same(mount, sources, options, is_new=mount != lock.found):
            log.warning("%s keeps its own %s until it is mounted again", path, ", ".join(ignored))
        return None
    service = Service(os.environ if foreground else {})
    versions = VersionGuard(path, names, service.pin_file)
    if device is None:
        mountpoint.check_free(path, options)
    detach = None
    if foreground:
        faulthandler.enable()  # The watchdog's SIGABRT then shows where the relay was stuck.
    else:
        if not options.log_file:
            _log_to_default_file(path, options)
        forked = fork_to_background()
        if isinstance(forked, int):
            return forked
        detach = forked

    def on_mounted() -> None:
        if for_job:
            for_job()
        if detach:
            lock.leave_to_parent()
            detach()
        else:
            lock.release()

    request = MountRequest(sources, names, path, options, not foreground, device, bool(for_job))
    try:
        Relay(request, command_log(), service, versions, on_mounted).run()
    finally:
        remove_decrypted(options.cache_dir)
    raise SystemExit(0)


def _log_to_default_file(path: Path, options: Options) -> None:
    """If even the cache cannot take the log, the daemon is about to say what is wrong with it."""
    for file in default_log_files(path, options.cache_dir):
        with suppress(MdsfsError):
            return command_log().configure(options.log_level, file)
    return None
