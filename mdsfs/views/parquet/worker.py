"""The processes that make Parquet files, and the daemon's handle on one.

For each job, the daemon sends a descriptor of the raw shard and the `Job`. The worker answers with
the file's bytes in blocks, and then with None or an error.
"""

import io
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from mdsfs.errors import MdsfsError
from mdsfs.runtime.workers import Channel, GoneError, Worker
from mdsfs.views.parquet.columns import Job

_BLOCK = 1 << 20


class WorkerDiedError(MdsfsError):
    """It crashed, or was killed, perhaps for lack of memory."""


class ParquetWorker:
    """Starts its process when it is needed. Its methods block, and are for one thread at a time."""

    def __init__(self) -> None:
        self._running: Worker | None = None

    def convert(
        self, job: Job, fd: int, timeout: float, check_cancelled: Callable[[], None]
    ) -> Iterator[bytes]:
        """Yields the Parquet file of the raw shard at `fd`. `timeout` is for each block."""

        def waiting(seconds: float) -> None:
            check_cancelled()
            if seconds > timeout:
                raise MdsfsError(f"the Parquet writer made no progress for {timeout:g} s")

        if self._running is None or self._running.process.poll() is not None:
            self.stop()
            self._running = Worker(serve, in_background=True)
        worker = self._running
        try:
            worker.send(job, fd)
            while isinstance(reply := worker.receive(waiting), bytes):
                check_cancelled()
                yield reply
            if reply is not None:
                raise reply
        except GoneError:
            self.stop()
            status = worker.process.returncode
            raise WorkerDiedError(f"the Parquet writer died with status {status}") from None
        except BaseException:
            self.stop()  # It may be in the middle of the job.
            raise

    def stop(self) -> None:
        if self._running is not None:
            self._running.stop()
            self._running = None


class _Sender(io.RawIOBase):
    def __init__(self, daemon: Channel) -> None:
        self._daemon = daemon

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._daemon.send(block := bytes(memoryview(data)[:_BLOCK]))
        return len(block)


def _read(fd: int, offset: int, size: int) -> bytes:
    data = os.pread(fd, size, offset)
    if len(data) != size:
        raise MdsfsError("the shard was evicted while it was being converted")
    return data


def _run_job(job: Job, fd: int, daemon: Channel) -> MdsfsError | None:
    try:
        from mdsfs.views.parquet.writer import write_parquet
    except ImportError as error:
        return MdsfsError(
            f"parquet/ needs the extra mdsfs[arrow]: run `pip install pyarrow` ({error})"
        )
    try:
        with io.BufferedWriter(_Sender(daemon), _BLOCK) as output:
            write_parquet(job, partial(_read, fd), output)
    except MdsfsError as error:
        return error
    except Exception as error:
        return MdsfsError(f"cannot make its Parquet file: {error!r}")
    return None


def serve(daemon: Channel) -> None:
    while True:
        fd = daemon.receive_fd()
        error = _run_job(daemon.receive(), fd, daemon)
        os.close(fd)
        daemon.send(error)
