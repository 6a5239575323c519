"""`mdsfs mount`, `mdsfs unmount`, and the helper that mount(8) calls."""

import faulthandler
import os
import re
from collections.abc import Sequence

import click

from mdsfs.cli.flags import command, command_log, load_options, with_options
from mdsfs.daemon import mountpoint
from mdsfs.daemon.service import Service
from mdsfs.errors import UsageError
from mdsfs.options import DECLARED, Options, from_lists
from mdsfs.stores.urls import public_name
from mdsfs.watch.log import default_log_file
from mdsfs.watch.wording import printable

# Unlike a plain space, one before a URL or an absolute path is hardly ever part of a name.
_BETWEEN_SOURCES = re.compile(r"\s+(?=/|~/|[A-Za-z][A-Za-z0-9+.-]*://)")


def split_sources(listed: str) -> list[str]:
    """The sources in MDSFS_SOURCE or in fstab's first field."""
    return _BETWEEN_SOURCES.split(listed.strip())


@command(
    "mount",
    "mdsfs mount s3://bucket/corpus ~/corpus --cache-size 50G",
    "mdsfs mount 's3://bucket/parts/*' ./extra ~/corpus -f",
)
@click.argument("places", metavar="SOURCE... MOUNTPOINT", nargs=-1, type=click.Path(readable=False))
@click.option("-f", "--foreground", is_flag=True, help="Stay until it is unmounted or stopped.")
@with_options(DECLARED)
def mount(places: Sequence[str], foreground: bool, options: Options) -> int:
    """Mount a dataset on an empty folder.

    Returns once the mount serves. A SOURCE is a folder or a URL that holds index.json; several
    are joined in order. With no arguments, it takes MDSFS_SOURCE and MDSFS_MOUNTPOINT.
    """
    if not places:
        source, target = (
            os.environ.get(f"MDSFS_{n}", "").strip() for n in ("SOURCE", "MOUNTPOINT")
        )
        places = [*split_sources(source), target] if source and target else []
    if len(places) < 2:
        raise click.UsageError(
            "Give a SOURCE and a MOUNTPOINT, or set MDSFS_SOURCE and MDSFS_MOUNTPOINT."
        )
    return _mount(places[:-1], places[-1], options, foreground=foreground)


@command("unmount", "mdsfs unmount ~/corpus")
@click.argument("target", metavar="MOUNTPOINT", type=click.Path(readable=False))
@click.option("--lazy", is_flag=True, help="Detach a busy mount now. Its open files keep working.")
def unmount(target: str, lazy: bool) -> None:
    """Unmount a dataset. Its cache stays."""
    path = mountpoint.locate(target)
    mountpoint.our_mount_on(path)
    mountpoint.unmount(path, lazy=lazy)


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
    # For umount, fusermount3 and a profile's credential_process. HOME is found through passwd.
    os.environ.setdefault("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
    options = load_options(from_lists(listed, sloppy=sloppy))
    sources = split_sources(source)
    if verbose:
        click.echo(printable(f"mounting {' '.join(map(public_name, sources))} on {target}"))
    return 0 if fake else _mount(sources, target, options, foreground=False)


def _mount(sources: Sequence[str], target: str, options: Options, *, foreground: bool) -> int:
    path = mountpoint.locate(target)
    names = [public_name(source) for source in sources]
    if str(path) in names:
        raise UsageError("the source and the mount point are one folder; choose an empty folder")
    with mountpoint.take_turn(path) as turn:
        if mountpoint.already_serves(path, names, options):
            click.echo(
                printable(f"{path} already serves this dataset, with its own options"), err=True
            )
            return 0
        mountpoint.check_free(path, options)
        if foreground:
            faulthandler.enable()  # The watchdog's SIGABRT then shows where the loop was stuck.
            service, detach = Service(os.environ), None
        else:
            from mdsfs.daemon.background import fork_daemon

            if not options.log_file:
                command_log().configure(options.log_level, default_log_file(path))
            service, detach = Service({}), fork_daemon()

        def on_ready() -> None:
            turn.close()
            if detach:
                detach()

        from mdsfs.daemon.serving import Daemon

        Daemon(sources, path, options, command_log(), service, on_ready).run()
    return 0
