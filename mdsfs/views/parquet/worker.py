"""The processes that make Parquet files, and the daemon's handle on one.

A thread would share the GIL with the serving loop, and would leave pyarrow's memory, or its crash,
to the daemon. For each job, the daemon sends the `Job` and a descriptor of the raw shard. The
worker answers with the file's bytes in blocks, then an empty block, then None or an error.
"""

import io
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any

from mdsfs.errors import MdsfsError
from mdsfs.views.parquet.columns import Job

_BLOCK = 1 << 20
_POLL_SECONDS = 0.1
_NICENESS = 5
_BOOTSTRAP = (
    f"import sys; sys.path = [*filter(None, sys.path), {str(Path(__file__).parents[3])!r}]\n"
    f"import {__name__} as worker; worker.serve(int(sys.argv[1]))"
)
"""It finds mdsfs even where that is not installed, and imports nothing from the working folder."""


class WorkerDiedError(MdsfsError):
    """It crashed, or was killed, perhaps for lack of memory."""


class Worker:
    """Starts its process when it is needed. Its methods block, and are for one thread at a time."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def convert(
        self, job: Job, fd: int, timeout: float, check_cancelled: Callable[[], None]
    ) -> Iterator[bytes]:
        """Yields the Parquet file of the raw shard at `fd`. `timeout` is for each block."""
        if self._running is None or self._running[0].poll() is not None:
            self._running = _start()
        process, connection = self._running
        try:
            connection.send(job)
            send_handle(connection, fd, process.pid)
            while block := _receive(connection, timeout, check_cancelled):
                yield block
            if (error := connection.recv()) is not None:
                raise error
        except (EOFError, OSError):
            self.stop()
            raise WorkerDiedError(
                f"the Parquet writer died with status {process.returncode}"
            ) from None
        except BaseException:
            self.stop()  # It may be in the middle of the job.
            raise

    def stop(self) -> None:
        if self._running is not None:
            (process, connection), self._running = self._running, None
            process.kill()
            process.wait()
            connection.close()


def _start() -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            cwd="/",
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
            start_new_session=True,
        )
    return process, ours


def _receive(connection: Connection, timeout: float, check_cancelled: Callable[[], None]) -> bytes:
    deadline = time.monotonic() + timeout
    while not connection.poll(_POLL_SECONDS):
        check_cancelled()
        if time.monotonic() > deadline:
            raise MdsfsError(f"the Parquet writer made no progress for {timeout:g} s")
    check_cancelled()
    return connection.recv_bytes()


class _Sender(io.RawIOBase):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        block = memoryview(data)[:_BLOCK]
        if block:
            self._connection.send_bytes(block)
        return len(block)


def _read(fd: int, offset: int, size: int) -> bytes:
    data = os.pread(fd, size, offset)
    if len(data) != size:
        raise MdsfsError("the shard was evicted while it was being converted")
    return data


def _run_job(job: Job, fd: int, connection: Connection) -> MdsfsError | None:
    try:
        from mdsfs.views.parquet.writer import write_parquet
    except ImportError as error:
        return MdsfsError(
            f"parquet/ needs the extra mdsfs[arrow]: run `pip install pyarrow` ({error})"
        )
    try:
        with io.BufferedWriter(_Sender(connection), _BLOCK) as output:
            write_parquet(job, partial(_read, fd), output)
    except MdsfsError as error:
        return error
    except Exception as error:
        return MdsfsError(f"cannot make its Parquet file: {error!r}")
    return None


def serve(socket_fd: int) -> None:
    connection = Connection(socket_fd)
    os.nice(_NICENESS)
    with suppress(EOFError, OSError):  # The daemon has gone.
        while True:
            job, fd = connection.recv(), recv_handle(connection)
            error = _run_job(job, fd, connection)
            os.close(fd)
            connection.send_bytes(b"")
            connection.send(error)
