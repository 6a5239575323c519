"""The hdfs-native library, which needs no JVM, behind the few calls of pyarrow's that we use."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import hdfs_native
from pyarrow import fs  # type: ignore[import-untyped]

from mdsfs.errors import DeniedError

_DEFAULT_PORT = 8020
# Enough to try each NameNode of a highly available service. The library's own defaults would go
# on for minutes, where our retry policy should decide.
_QUICK_FAILOVER = {
    "dfs.client.failover.max.attempts": "5",
    "dfs.client.failover.sleep.base.millis": "50",
    "dfs.client.failover.sleep.max.millis": "200",
}
# Most failures are a RuntimeError, whose text names the library's kind and the server's exception.
_DENIED = re.compile(r"AccessControlException|AuthorizationException|^(GSSAPIError|NoSASL)")
_MISSING = re.compile(r"FileNotFoundException|ParentNotDirectoryException")

_users_given: set[str] = set()


class NativeClient:
    """Takes the arguments of pyarrow's HadoopFileSystem."""

    def __init__(
        self,
        host: str,
        port: int,
        user: str | None,
        kerb_ticket: str | None,
        extra_conf: dict[str, str],
    ) -> None:
        if user:
            # The library takes the user only from the environment, which all sources share.
            if _users_given - {user}:
                raise DeniedError("without Hadoop's client, all HDFS sources must have one user")
            _users_given.add(user)
            os.environ["HADOOP_USER_NAME"] = user
        if host == "default":
            urls: list[str | None] = [None]
        else:
            # As in Hadoop, a bare name is a service in the configuration, or else a host.
            urls = [f"{host}:{port}"] if port else [host, f"{host}:{_DEFAULT_PORT}"]
        for url in urls:
            try:
                settings = _QUICK_FAILOVER | extra_conf
                self._client = hdfs_native.Client(url, settings, kerberos_cache=kerb_ticket)
                return
            except RuntimeError as error:
                problem = error
        raise DeniedError(
            f"cannot start the HDFS client ({problem}): write hdfs://HOST:PORT/FOLDER, "
            "or set HADOOP_CONF_DIR to the folder of core-site.xml"
        )

    def get_file_info(self, wanted: Any) -> Any:
        """Describes a path, or lists the folder that a FileSelector names."""
        with _as_os_errors():
            if isinstance(wanted, str):
                return _describe(self._client.get_file_info(wanted))
            return [_describe(status) for status in self._client.list_status(wanted.base_dir)]

    def open_input_file(self, path: str) -> "_File":
        with _as_os_errors():
            return _File(self._client.read(path))


class _File:
    def __init__(self, reader: hdfs_native.FileReader) -> None:
        self._reader = reader

    def read_at(self, size: int, start: int) -> bytes:
        # The library panics at a range past the end, and a replaced file may be shorter.
        size = min(size, self._reader.size - start)
        with _as_os_errors():
            return self._reader.read_range(start, size) if size > 0 else b""

    def close(self) -> None:
        """The library holds no connection between reads."""


def _describe(status: hdfs_native.FileStatus) -> Any:
    kind = fs.FileType.Directory if status.isdir else fs.FileType.File
    modified = status.modification_time * 1_000_000
    return fs.FileInfo(status.path, kind, size=status.length, mtime_ns=modified)


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if _DENIED.search(str(error)):
            raise PermissionError from None
        if _MISSING.search(str(error)):
            raise FileNotFoundError from None
        raise OSError from None
