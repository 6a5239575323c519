"""A bounded trace in Chrome's JSON format, which Perfetto opens."""

import itertools
import json
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from mdsfs.errors import MdsfsError

log = logging.getLogger(__name__)

MAX_TRACE_BYTES = 32 << 20
_END = b"\n]\n"


class Trace:
    """Writes each span when it ends, replacing the file's closing bracket and adding a new one.

    The file is therefore always valid JSON, even after a crash. A full file is renamed to FILE.1.
    """

    def __init__(
        self, path: Path | None, limit: int = MAX_TRACE_BYTES, *, keep_last: bool = False
    ) -> None:
        """`keep_last` moves the trace of a daemon that has ended to FILE.1."""
        self._path = path
        self._limit = limit
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        if path is not None:
            try:
                if keep_last and path.exists():
                    path.replace(f"{path}.1")
                self._start_file(path)
            except OSError as error:
                raise MdsfsError(
                    f"cannot write the trace {path}: {error.strerror}; give --trace another file"
                ) from None

    def span(self, name: str, category: str, **args: object) -> AbstractContextManager[None]:
        return nullcontext() if self._path is None else self._span(name, category, args)

    @contextmanager
    def _span(self, name: str, category: str, args: dict[str, object]) -> Iterator[None]:
        started = time.monotonic_ns() // 1000
        try:
            yield
        except BaseException as error:
            args["ended_by"] = type(error).__name__
            raise
        finally:
            # The format's "async" events are used because trio's tasks overlap on one thread.
            shared = {"name": name, "cat": category, "id": next(self._ids)}
            self._append(
                _event(**shared, ph="b", ts=started, args=args),
                _event(**shared, ph="e", ts=time.monotonic_ns() // 1000),
            )

    def _start_file(self, path: Path) -> None:
        head = b"[\n" + _event(name="process_name", ph="M", args={"name": "mdsfs"})
        path.write_bytes(head + _END)
        self._length = len(head)

    def _append(self, *events: bytes) -> None:
        added = b",\n".join([b"", *events])
        with self._lock:
            if self._path is None:
                return
            try:
                if self._length + len(added) + len(_END) > self._limit:
                    self._path.replace(f"{self._path}.1")
                    self._start_file(self._path)
                with self._path.open("r+b") as file:
                    file.seek(self._length)
                    file.write(added + _END)
                self._length += len(added)
            except OSError as error:
                log.warning("the trace %s ends here: %s", self._path, error.strerror)
                self._path = None


def _event(**fields: object) -> bytes:
    return json.dumps({**fields, "pid": os.getpid(), "tid": os.getpid()}, default=str).encode()
