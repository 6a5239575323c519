"""`mdsfs run`: a mount that lasts as long as one command."""

import logging
import os
import resource
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import click

from mdsfs.cli.flags import Command, with_options
from mdsfs.cli.job import JOB_SIGNALS, run_command
from mdsfs.cli.mount import lock_for, mount_unless_served, places_argument, split_places
from mdsfs.errors import MdsfsError
from mdsfs.mounting import mountpoint
from mdsfs.mounting.kernel_calls import die_with
from mdsfs.mounting.namespace import enter_private_namespace
from mdsfs.mounting.sharing import MountUser
from mdsfs.options import DECLARED, Options
from mdsfs.relay.process.signals import GRACE_SECONDS, die_of

log = logging.getLogger(__name__)


class _WithCommand(Command):
    """Keeps the words after `--` apart from the sources, which click does not."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.params["words"] = args[cut + 1 :]
        return super().parse_args(ctx, args[:cut])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


@click.command(
    "run",
    cls=_WithCommand,
    epilog="\b\nExample:\n  mdsfs run s3://bucket/corpus /tmp/corpus -- python train.py",
)
@places_argument
@click.option("--shared", is_flag=True, help="Make an ordinary mount, which other jobs can use.")
@with_options(DECLARED)
def run(places: Sequence[str], words: Sequence[str], shared: bool, options: Options) -> int:
    """Mount a dataset, run a command, and unmount.

    Only the command sees the mount, which serves until the command ends, whatever signals the job
    gets. The exit status is the command's. The mount point is made if it is missing.
    """
    if not words:
        raise click.UsageError("Give the command to run after `--`.")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    sources, target = split_places(places)
    path = mountpoint.locate(target)
    mountpoint.create(path)
    is_private = not (shared or mountpoint.live_mount_on(path)) and _go_private(path, options)
    with lock_for(path, options) as lock:
        prepare = partial(_prepare_relay, os.getpid(), is_private=is_private)
        relay = mount_unless_served(sources, path, options, lock, for_job=prepare)
        try:
            user = MountUser(path, relay)
        except OSError:
            if relay:
                mountpoint.unmount(path, lazy=True)
            raise
    try:
        status = run_command(words)
    except OSError as error:
        log.error("cannot run %s: %s", words[0], error.strerror)
        status = 127 if isinstance(error, FileNotFoundError) else 126  # As shells have it.
    try:
        with lock_for(path, options):
            if user.leave() and relay:
                _await_relay(relay)
    except (MdsfsError, OSError) as error:
        log.warning("%s", error)  # The job's own outcome matters more.
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the command's.
        die_of(-status)
    return status


def _go_private(path: Path, options: Options) -> bool:
    with lock_for(path, options):
        mountpoint.clear_dead_mounts(path)  # A user namespace may not unmount what it inherits.
    try:
        enter_private_namespace()
    except OSError as error:
        log.warning(
            "cannot mount in a private namespace (%s), so this is an ordinary mount, as with "
            "--shared; a job that is killed will leave it behind",
            error.strerror,
        )
        return False
    return True


def _prepare_relay(job: int, *, is_private: bool) -> None:
    """Makes the relay deaf to signals: a job that is told to stop needs it for its last steps."""
    if os.getppid() != job:
        return  # The job was killed while we mounted, so the relay is about to stop itself.
    for signum in JOB_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
    if is_private:
        die_with(job)


def _await_relay(relay: int) -> None:
    """Not for long: a process that the command has left behind may still have a file open."""
    deadline = time.monotonic() + 2 * GRACE_SECONDS
    with suppress(ChildProcessError):
        while not os.waitpid(relay, os.WNOHANG)[0] and time.monotonic() < deadline:
            time.sleep(0.01)
