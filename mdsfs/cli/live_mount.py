"""Checks that a live mount serves what a later `mdsfs mount` or `mdsfs run` asks for."""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from mdsfs.errors import MdsfsError
from mdsfs.mounting import mountpoint
from mdsfs.mounting.kernel_calls import die_with
from mdsfs.mounting.table import Mount
from mdsfs.options import Options, flag_of, public_options
from mdsfs.stores.urls import public_name

_MUST_AGREE = {
    *("allow_other", "uid", "gid", "file_mode", "dir_mode"),
    *("lists_dir", "column_dtype", "index_name", "files", "order", "join_on"),
}
"""These decide who may read, and what they read."""
_MUST_BE_ASKED_FOR = {"offline", "range_reads", "keep_decrypted"}
"""A mount with one of these is less safe than one without."""
_REMEDY = "run `mdsfs unmount` on it between jobs, or choose another mount point"


def check_same(
    mount: Mount, sources: Sequence[str], options: Options, *, is_new: bool
) -> list[str]:
    """Raises unless it does. Returns the other options that were given and that it lacks.

    A mount `is_new` if it was made while this command waited, as by another rank of the job.
    """
    from mdsfs.stores.sources import endpoints_of

    # Not the mount table, which has only the start of a long list of sources.
    path, status = mount.path, mountpoint.read_status(mount.path)
    busy = f"the mount point {path} is busy: it serves {mount.source}"
    if status["sources"] != [public_name(source) for source in sources]:
        raise MdsfsError(f"{busy}; {_REMEDY}")
    if (joins := status.get("joins", [])) != [public_name(other) for other in options.join]:
        raise MdsfsError(f"{busy} joined with {', '.join(joins) or 'nothing'}; {_REMEDY}")
    if not options.offline and status["endpoints"] != endpoints_of(sources, options):
        theirs = ", ".join(status["endpoints"]) or "the store's default one"
        raise MdsfsError(f"{busy} from another endpoint, {theirs}; {_REMEDY}")
    if "options" not in status:
        raise MdsfsError(f"{busy} with an earlier release of mdsfs; {_REMEDY}")
    live, asked = status["options"], public_options(options)
    differing = [name for name in {**live, **asked} if live.get(name) != asked.get(name)]
    if refused := [n for n in differing if n in _MUST_AGREE | (_MUST_BE_ASKED_FOR - asked.keys())]:
        differences = (
            f"{flag_of(name)} is {live.get(name, 'not given')} there, and "
            f"{asked.get(name, 'not given')} here"
            for name in refused
        )
        raise MdsfsError(f"{busy} with other options: {'; '.join(differences)}; {_REMEDY}")
    served = status["fingerprint"]
    if options.expect_fingerprint not in (None, served):
        raise MdsfsError(
            f"{path} serves the version with fingerprint {served}, not "
            f"{options.expect_fingerprint}; {_REMEDY}"
        )
    if not (is_new or options.offline or options.expect_fingerprint):
        _check_version(mount, served, sources, options)
    for problem in status["edited_lists"].values():
        raise MdsfsError(f"{path}: {problem}")
    return [flag_of(name) for name in differing if name in asked.keys() - {"expect_fingerprint"}]


def _check_version(mount: Mount, served: str, sources: Sequence[str], options: Options) -> None:
    keep = f"to go on with the mounted version, add --expect-fingerprint {served}"
    # In a process of its own: the threads that it leaves would take the signals of `mdsfs run`.
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, fork, die_with, (os.getpid(),)) as pool:
        try:
            latest = pool.submit(_latest_fingerprint, sources, options).result()
        except MdsfsError as error:
            raise MdsfsError(
                f"cannot tell whether {mount.path} is up to date: {str(error).rstrip('.')}; {keep}"
            ) from None
    if latest != served:
        raise MdsfsError(
            f"the dataset has changed since {mount.path} was mounted, and now has the fingerprint "
            f"{latest}; {_REMEDY}; {keep}"
        )


def _latest_fingerprint(sources: Sequence[str], options: Options) -> str:
    import trio

    from mdsfs.shards.versions.choice import read_dataset

    return trio.run(partial(read_dataset, sources, options)).fingerprint
