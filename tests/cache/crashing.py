"""Makes a process die by kill -9 just after a chosen system call on the cache."""

import itertools
import os
import signal
import threading
from collections.abc import Callable, Collection

CALLS = ("open", "flock", "posix_fallocate", "pwrite", "truncate", "rename", "unlink", "utime")


def die_after(count: int, calls: Collection[str], armed: Callable[[], bool] = lambda: True) -> None:
    """Watches the threads that start from now on, as they do all work on the cache folder."""
    seen = itertools.count(1)

    def watch(frame, event, function):
        if event != "c_return" or function.__name__ not in calls or not armed():
            return
        while frame.f_code.co_filename.endswith(
            ("pathlib.py", "pathlib/_local.py", "pathlib/__init__.py")
        ):
            frame = frame.f_back
        package = os.path.dirname(frame.f_code.co_filename)
        if package.endswith(("mdsfs/cache", "mdsfs/shards")) and next(seen) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.setprofile(watch)


def read_and_die(count: int, source: str, options: dict) -> None:
    from tests.shards.client import Client

    die_after(count, CALLS)
    with Client(source, **options) as client:
        client.read(2)


def die_once_armed(call: str, count: int, switch: str) -> None:
    """For a daemon: the file `switch` arms it, and is gone again before the next one starts."""
    if os.path.exists(switch):
        os.remove(switch)
    die_after(count, [call], lambda: os.path.exists(switch))
