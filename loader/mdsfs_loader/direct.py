"""Reads a mount's cached shards directly, and its batch files where that cannot be done.

On any doubt, a batch is read as a file. That is also how the loader learns of an error.
"""

import json
import logging
import os
import time
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from pathlib import Path

from mdsfs_loader.batches import Batch, Batcher
from mdsfs_loader.connection import PROTOCOL, Connection, Queue
from mdsfs_loader.files import BatchFiles
from mdsfs_loader.folder import Folder, MountWatch
from mdsfs_loader.frameworks import Numpy
from mdsfs_loader.memory import check_allowed
from mdsfs_loader.schedule import Spans

log = logging.getLogger("mdsfs_loader")

_VARIABLE = "MDSFS_LOADER_DIRECT"
_SPELLINGS = dict.fromkeys(("", "true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_ROWS_ASKED, _BATCHES_ASKED = 16384, 2048
_MAX_FILES_BETWEEN_TRIES = 32
_SHOW_USE_SECONDS = 3.0


class DirectReads:
    """It keeps nothing open between iterations, so it can be sent to a worker."""

    def __init__(self, folder: Folder, batch_size: int) -> None:
        text = os.environ.get(_VARIABLE, "")
        if (is_wanted := _SPELLINGS.get(text.strip().lower())) is None:
            raise ValueError(f"{_VARIABLE} must be true or false, not {text!r}")
        self.files_in_a_row = 0
        self._is_wanted = is_wanted
        self._folder = folder
        self._files = BatchFiles(folder, batch_size)
        self._at_once = min(-(-_ROWS_ASKED // batch_size), _BATCHES_ASKED)

    def is_in_use(self, files_in_a_row: int) -> bool:
        """A few files in a row mean only that a shard was evicted, or the daemon replaced."""
        if self._is_wanted and files_in_a_row <= 2 * _MAX_FILES_BETWEEN_TRIES:
            with suppress(OSError, ValueError), closing(self._connect()):
                return True
        return False

    def read(
        self, batches: Iterable[Spans], framework: Numpy, together: int
    ) -> Generator[Batch, None, None]:
        """Up to `together` batches share the memory of each column."""
        queue, connection, failures = Queue(iter(batches), self._at_once), None, 0
        batcher = Batcher(self._files.types, framework)
        watch, shown_at = MountWatch(self._folder), time.monotonic()
        try:
            while queue.upcoming(0, 1):
                try:
                    if self._is_wanted:
                        connection = connection or self._connect()
                    for batch in connection.read(queue, batcher, together) if connection else ():
                        self.files_in_a_row = failures = 0
                        yield batch
                        if time.monotonic() > shown_at + _SHOW_USE_SECONDS:
                            self._show_use()
                            shown_at = time.monotonic()
                except (OSError, ValueError) as error:
                    log.debug("Reading a batch file of %s: %s", self._folder.path, error)
                    if connection:
                        connection.close()
                    connection = None
                for spans in queue.upcoming(0, min(failures // 2 + 1, _MAX_FILES_BETWEEN_TRIES)):
                    queue.popleft()
                    self.files_in_a_row += 1
                    rows = self._files.read_batch(spans, watch)
                    yield from batcher.batches(rows, [len(rows.indexes)])
                failures += 1
        finally:
            watch.close()
            if connection:
                connection.close()

    def _show_use(self) -> None:
        """Looks up a name that is never cached, since direct reads leave the mount looking idle.

        An automount would then expire, and the folder's lists would be the first to be dropped.
        """
        os.stat(f"{self._files.path}/.direct")

    def _connect(self) -> Connection:
        check_allowed()
        grant = json.loads(Path(self._files.path, ".direct").read_bytes())
        if grant["protocol"] != PROTOCOL:
            raise ValueError(f"the mount speaks protocol {grant['protocol']}")
        self._folder.check_version()  # Other data may have been mounted there.
        return Connection(grant, self._files.types)
