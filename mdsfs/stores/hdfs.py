"""A folder in HDFS, through Hadoop's client if it is installed, and otherwise hdfs-native."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import pyarrow  # type: ignore[import-untyped]
from pyarrow import fs

from mdsfs.errors import DeniedError, MissingError, StoreError, TryAgainError, UsageError
from mdsfs.options import Options
from mdsfs.stores.base import BaseStore, Listed
from mdsfs.stores.blocking_calls import BlockingCalls
from mdsfs.stores.chunks import CHUNK_BYTES, check_length, clamp
from mdsfs.stores.model import SECOND, Download, FileInfo, Precondition
from mdsfs.stores.network import stall_seconds
from mdsfs.stores.settings import store_settings
from mdsfs.stores.urls import Location, split_login

T = TypeVar("T")

_NO_RETRIES = {
    "dfs.client.max.block.acquire.failures": "1",
    "ipc.client.connect.max.retries": "0",
    "ipc.client.connect.max.retries.on.timeouts": "0",
}
_TIMEOUTS = ("dfs.client.socket-timeout", "ipc.client.connect.timeout", "ipc.client.rpc-timeout.ms")
_SET_UP = "set JAVA_HOME, HADOOP_HOME and CLASSPATH=$(hadoop classpath --glob)"

_starting = threading.Lock()
_no_hadoop = threading.Event()


class HdfsStore(BaseStore):
    def __init__(self, location: Location, options: Options) -> None:
        super().__init__(location)
        self._cluster = _Cluster(location, options)

    def stat(self, name: str, wanted: Precondition) -> FileInfo:
        file = self.location.below(name)

        def describe(hdfs: Any) -> Any:
            entry = hdfs.get_file_info(f"/{file.path}")
            if entry.type == fs.FileType.NotFound:
                # pyarrow reports every failure so, even an outage. Opening raises the true cause.
                hdfs.open_input_file(f"/{file.path}").close()
                raise TryAgainError(f"{file.url!r}: HDFS did not describe it")
            return entry

        entry = self._cluster.call(describe, file)
        if not entry.is_file:
            raise MissingError(f"{file.url!r} is not a file")
        # libhdfs gives whole seconds, and never the cluster's clock.
        modified = entry.mtime_ns // SECOND * SECOND
        now = int(time.time()) * SECOND
        info = FileInfo(f"{entry.size}-{entry.mtime_ns}", entry.size, modified, now, SECOND)
        return wanted.check(info, file.url)

    @contextmanager
    def get(self, name: str, wanted: Precondition, span: range | None = None) -> Iterator[Download]:
        file = self.location.below(name)
        info = self.stat(name, wanted)
        needed = clamp(span, info.size or 0)
        stream = self._cluster.call(lambda hdfs: hdfs.open_input_file(f"/{file.path}"), file)

        def chunks() -> Iterator[bytes]:
            for start in needed[::CHUNK_BYTES]:
                yield read(start)
            # HDFS looks blocks up by path as it reads, so check again that the file is the same.
            self.stat(name, Precondition(tag=info.tag))

        def read(start: int) -> bytes:
            size = min(CHUNK_BYTES, needed.stop - start)
            return bytes(self._cluster.call(lambda _: stream.read_at(size, start), file))

        try:
            yield Download(info, check_length(chunks(), len(needed), file.url), ranged=True)
        finally:
            with suppress(StoreError):
                self._cluster.call(lambda _: stream.close(), file)

    def _list(self, prefix: str) -> list[Listed]:
        selector = fs.FileSelector(f"/{self.location.path}")
        entries = self._cluster.call(lambda hdfs: hdfs.get_file_info(selector), self.location)
        return [(prefix + one.base_name + "/" * (not one.is_file), None) for one in entries]


class _Cluster:
    def __init__(self, location: Location, options: Options) -> None:
        settings = store_settings(options, "hdfs", ["user", "kerb_ticket", "*.*"])
        host, _, port = location.host.partition(":")
        if port and not port.isdecimal():
            raise UsageError(f"{location.url!r}: write hdfs://HOST:PORT/FOLDER, or hdfs:///FOLDER")
        timeouts = dict.fromkeys(_TIMEOUTS, str(int(stall_seconds(options) * 1000)))
        self._arguments = {
            "host": f"hdfs://{host}" if host not in ("", "default") else "default",
            # With port 0 the host may be the name of a highly available service.
            "port": int(port or 0),
            "user": settings.pop("user", split_login(location.login)[0]) or None,
            "kerb_ticket": settings.pop("kerb_ticket", None),
            "extra_conf": _NO_RETRIES | timeouts | settings,
        }
        self._calls = BlockingCalls(options)
        self._hdfs: Any = None

    def call(self, work: Callable[[Any], T], file: Location) -> T:
        try:
            return self._calls.run(lambda: work(self._connect()), repr(file.url))
        except TryAgainError:
            # hdfs-native has no timeout for the NameNode, and would wait on that connection again.
            if _no_hadoop.is_set():
                self._hdfs = None
            raise
        except (FileNotFoundError, NotADirectoryError):
            raise MissingError(f"{file.url!r} does not exist") from None
        except PermissionError:
            raise DeniedError(
                f"{file.url!r} was refused: run kinit, or give --store-option user=NAME"
            ) from None
        except pyarrow.ArrowInvalid:
            raise DeniedError(f"{file.url!r} is not a path that HDFS accepts") from None
        except (OSError, pyarrow.ArrowException) as error:
            raise TryAgainError(f"{file.url!r}: HDFS failed ({type(error).__name__})") from None

    def _connect(self) -> Any:
        with _starting:
            hdfs = self._hdfs
            if hdfs is None:
                hdfs = _hadoop_client(self._arguments) or _native_client(self._arguments)
                self._hdfs = hdfs
            return hdfs


def _hadoop_client(arguments: dict[str, Any]) -> Any:
    """Gives None if this machine has no JVM or no libhdfs."""
    # pyarrow looks for those libraries only once. If asked again, it acts as if it had found them.
    if _no_hadoop.is_set():
        return None
    # Without -Xrs the JVM takes over SIGTERM, SIGINT and SIGHUP, and we cannot unmount.
    jvm_options = os.environ.get("LIBHDFS_OPTS", "").split()
    if "-Xrs" not in jvm_options:
        os.environ["LIBHDFS_OPTS"] = " ".join([*jvm_options, "-Xrs"])
    try:
        return fs.HadoopFileSystem(**arguments)
    except OSError as error:
        if str(error).startswith("Unable to load lib"):
            _no_hadoop.set()
            return None
        # Connecting only loads libhdfs and the JVM, and reads Hadoop's configuration.
        raise DeniedError(
            f"cannot start the Hadoop client: check the host's name, and {_SET_UP}"
        ) from None


def _native_client(arguments: dict[str, Any]) -> Any:
    try:
        from mdsfs.stores.hdfs_native import NativeClient
    except ImportError:
        raise DeniedError(
            f"there is no HDFS client: run {sys.executable} -m pip install hdfs-native, "
            f"or for Hadoop's own client, {_SET_UP}"
        ) from None
    return NativeClient(**arguments)
