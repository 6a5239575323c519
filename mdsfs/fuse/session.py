"""Mounts a tree, and serves it until it is unmounted."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyfuse3
import trio

from mdsfs.errors import MdsfsError
from mdsfs.fuse.interrupts import Interrupts
from mdsfs.fuse.kernel import raise_limits
from mdsfs.fuse.operations import Operations
from mdsfs.fuse.pump import pump_requests
from mdsfs.mounts import mount_on
from mdsfs.shards.opening import OpenDataset
from mdsfs.shards.provider import Shards
from mdsfs.views.nodes import Folder

_LONGEST_FSNAME = 2048


async def serve(
    root: Folder,
    opened: OpenDataset,
    shards: Shards,
    mountpoint: Path,
    fsname: str,
    ready: Callable[[], None],
) -> None:
    options = {"ro", "default_permissions", "subtype=mdsfs", f"fsname={_escape(fsname)}"}
    if opened.options.allow_other:
        options.add("allow_other")
    interrupts = Interrupts()
    operations = Operations(root, opened, shards, interrupts)

    async def announce() -> None:
        await operations.initialised.wait()
        if mount is not None:
            # Reading far ahead would defeat --range-reads.
            tune = partial(raise_limits, mount, read_ahead=not opened.options.range_reads)
            await trio.to_thread.run_sync(tune, abandon_on_cancel=True)
        ready()

    try:
        pyfuse3.init(operations, str(mountpoint), options)
    except RuntimeError as error:
        raise MdsfsError(
            f"The kernel refused to mount on {mountpoint}. In a container, FUSE needs /dev/fuse "
            "and CAP_SYS_ADMIN; a user needs fusermount3, and write permission on the mount point."
        ) from error
    mount = mount_on(mountpoint)
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(announce)
            nursery.start_soon(interrupts.run)
            await pump_requests()
            nursery.cancel_scope.cancel()
    finally:
        # After a lazy unmount, the path may already belong to our successor.
        pyfuse3.close(unmount=mount_on(mountpoint) == mount)


def _escape(fsname: str) -> str:
    """pyfuse3 takes only ASCII, and libfuse splits at commas, but it reads octal escapes."""
    return "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b",\\" else f"\\{byte:03o}"
        for byte in os.fsencode(fsname)[:_LONGEST_FSNAME]
    )
