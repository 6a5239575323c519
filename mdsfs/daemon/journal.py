"""The journal of a mount: a log of records in a memory file, which the relay holds open.

    record:  length of the key (u32) | length of the value (i64; -1 deletes) | key | value

A record that a crash cut short is passed over.
"""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from io import FileIO
from struct import Struct

from mdsfs.relay.protocol import memory_file

_LOG = "journal"
_HEAD = Struct("<Iq")
_SLACK_BYTES = 1 << 20


class _Log(Mapping[str, bytes]):
    """Values are read when they are asked for, since an index can be large."""

    def __init__(self, file: FileIO) -> None:
        self.fd = file.fileno()
        self.end = self.live_bytes = 0
        self._file = file
        self._places: dict[str, tuple[int, int]] = {}
        total = os.fstat(self.fd).st_size
        while self.end + _HEAD.size <= total:
            key_size, size = _HEAD.unpack(os.pread(self.fd, _HEAD.size, self.end))
            if self.end + _HEAD.size + key_size + max(size, 0) > total:
                break
            self._note(os.pread(self.fd, key_size, self.end + _HEAD.size), size)
        self._is_torn = self.end < total

    def __getitem__(self, key: str) -> bytes:
        start, size = self._places[key]
        return os.pread(self.fd, size, start)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._places))

    def __len__(self) -> int:
        return len(self._places)

    def append(self, key: str, value: bytes | None) -> None:
        name, size = key.encode(errors="surrogatepass"), -1 if value is None else len(value)
        if self._is_torn:
            os.ftruncate(self.fd, self.end)
        parts = [_HEAD.pack(len(name), size), name, value or b""]
        self._is_torn = True
        if os.pwritev(self.fd, parts, self.end) != sum(map(len, parts)):
            raise MemoryError("there is no room for the journal")
        self._is_torn = False
        self._note(name, size)

    def _note(self, name: bytes, size: int) -> None:
        key, head = name.decode(errors="surrogatepass"), _HEAD.size + len(name)
        if replaced := self._places.get(key):
            self.live_bytes -= head + replaced[1]
        if size < 0:
            self._places.pop(key, None)
        else:
            self._places[key] = self.end + head, size
            self.live_bytes += head + size
        self.end += head + max(size, 0)


class RelayJournal:
    def __init__(self, kept: Mapping[str, FileIO], keep: Callable[[str, int], None]) -> None:
        """`kept` are the files that the relay holds for earlier daemons; `keep` gives it one."""
        self._kept = dict(kept)
        self._keep = keep
        self._lock = threading.Lock()
        self._log = _Log(self._kept.pop(_LOG) if _LOG in kept else memory_file(_LOG))
        keep(_LOG, self._log.fd)

    def items(self) -> Mapping[str, bytes]:
        return self._log

    def put(self, key: str, value: bytes) -> None:
        self._append(key, value)

    def delete(self, key: str) -> None:
        self._append(key, None)

    def files(self) -> Mapping[str, int]:
        return {key.removeprefix("file/"): file.fileno() for key, file in self._kept.items()}

    def put_file(self, key: str, fd: int) -> None:
        self._kept[f"file/{key}"] = FileIO(os.dup(fd))
        self._keep(f"file/{key}", fd)

    def _append(self, key: str, value: bytes | None) -> None:
        with self._lock:
            self._log.append(key, value)
            if self._log.end > 2 * self._log.live_bytes + _SLACK_BYTES:
                compact = _Log(memory_file(_LOG))
                for record in self._log.items():
                    compact.append(*record)
                self._keep(_LOG, compact.fd)
                self._log = compact


class TrialJournal(RelayJournal):
    """Reads the journal of a daemon that is still serving, and saves nothing."""

    def __init__(self, kept: Mapping[str, FileIO]) -> None:
        super().__init__(kept, lambda key, fd: None)

    def _append(self, key: str, value: bytes | None) -> None:
        pass
