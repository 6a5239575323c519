"""The log: where its lines go, how they look, and how repeats are summarised."""

import logging
import logging.handlers
import os
import re
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from mdsfs.errors import MdsfsError, UsageError
from mdsfs.watch.wording import printable, without_secrets

if sys.version_info < (3, 11):
    from exceptiongroup import BaseExceptionGroup

MAX_LOG_BYTES = 8 << 20
SUMMARY_SECONDS = 60
DISTINCT_LINES = 10
"""How many different lines one call site may log in a summary period. The rest are counted."""

_LONG_WORD = re.compile(r"(\S{40})\S{100,}(\S{60})")
"""A problem is cut short, and a plan's path alone could fill it, leaving no room for the cause."""
_SYSLOG_PRIORITY = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3, "CRITICAL": 2}


@dataclass(frozen=True, slots=True)
class Problem:
    time: str
    level: str
    message: str


@dataclass(slots=True)
class _CallSite:
    """What one call site has logged in the current summary period."""

    started: float
    last: logging.LogRecord
    shown: set[str] = field(default_factory=set)
    suppressed: int = 0


class Log(logging.Handler):
    """Writes short messages to standard error, and dated lines after `use_daemon_format`."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock = clock
        self._problems: deque[Problem] = deque(maxlen=10)
        self._sites: dict[tuple[str, int], _CallSite] = {}
        self._file: logging.handlers.RotatingFileHandler | None = None
        self._journal = _stderr_is_journal()
        self.is_daemon = False

    def install(self) -> None:
        # Other libraries' logs are dropped, because botocore and urllib3 log signed requests.
        logging.getLogger().addHandler(logging.NullHandler())
        logging.raiseExceptions = False
        for name in ("mdsfs", "pyfuse3"):
            logging.getLogger(name).addHandler(self)

    def configure(self, level: str, path: Path | None) -> None:
        logging.getLogger("mdsfs").setLevel(level.upper())
        if path is None:
            return
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = _LogFile(path, maxBytes=MAX_LOG_BYTES, backupCount=1, encoding="utf-8")
        except OSError as error:
            raise MdsfsError(
                f"cannot write the log {path}: {error.strerror}; give --log-file another path"
            ) from None

    def use_daemon_format(self) -> None:
        self.is_daemon = True

    @property
    def destination(self) -> str:
        if self._file:
            return self._file.baseFilename
        if self._journal:
            return f"journalctl _SYSTEMD_INVOCATION_ID={os.environ.get('INVOCATION_ID', '')}"
        return "standard error"

    @property
    def path(self) -> str | None:
        return self._file.baseFilename if self._file else None

    def add_problems(self, others: Iterable[Problem]) -> None:
        """Takes in those of the relay and of earlier daemons."""
        merged = sorted(dict.fromkeys([*others, *self._problems]), key=lambda problem: problem.time)
        self._problems = deque(merged, self._problems.maxlen)

    def problems(self) -> list[Problem]:
        """The last warnings and errors, oldest first."""
        return list(self._problems)

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno > logging.DEBUG and not getattr(record, "always", False):
            location = (record.pathname, record.lineno)
            site = self._sites.setdefault(location, _CallSite(self._clock(), record))
            if message in site.shown or len(site.shown) >= DISTINCT_LINES:
                site.suppressed += 1
                site.last = logging.makeLogRecord({**vars(record), "exc_info": None})
                return
            site.shown.add(message)
        self._write(record, message)

    def summarise(self, older_than: float = SUMMARY_SECONDS) -> None:
        """Log how many lines each call site had suppressed, and start a new period for it."""
        self.acquire()
        try:
            for location, site in list(self._sites.items()):
                if (age := self._clock() - site.started) < older_than:
                    continue
                del self._sites[location]
                if site.suppressed:
                    summary = f"{site.suppressed:,} more like this in {age:.0f} s"
                    self._write(site.last, f"{summary}: {site.last.getMessage()}")
        finally:
            self.release()

    def _write(self, record: logging.LogRecord, message: str) -> None:
        lines = [message]
        if record.exc_info and record.exc_info[1]:
            report = "".join(traceback.format_exception(record.exc_info[1]))
            lines += [f"  {line}" for line in report.splitlines()]
        lines = [printable(without_secrets(line)) for line in lines]
        level = record.levelname.lower()
        when = datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="seconds")
        if record.levelno >= logging.WARNING:
            self._problems.append(Problem(when, level, _LONG_WORD.sub(r"\1...\2", lines[0])[:500]))
        dated = f"{when} {level}: " + "\n".join(lines)
        if self._file:
            self._file.handle(logging.makeLogRecord({"msg": dated}))
            if self.is_daemon:
                return
        if self._journal:
            text = "\n".join(f"<{_SYSLOG_PRIORITY[record.levelname]}>{line}" for line in lines)
        elif self.is_daemon or record.levelno == logging.DEBUG:
            text = dated
        elif record.levelno >= logging.WARNING:
            text = ("mdsfs: warning: " if level == "warning" else "mdsfs: ") + "\n".join(lines)
        else:
            return
        try:
            print(text, file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


class _LogFile(logging.handlers.RotatingFileHandler):
    def shouldRollover(self, record: logging.LogRecord) -> int:
        # It may have been deleted, or renamed by logrotate or by the mount's other process.
        if self.stream and not self._is_in_place(self.stream.fileno()):
            Path(self.baseFilename).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.stream.close()
            self.stream = self._open()
        return super().shouldRollover(record)

    def _is_in_place(self, fd: int) -> bool:
        try:
            return os.path.samestat(os.fstat(fd), os.stat(self.baseFilename))
        except FileNotFoundError:
            return False


def explain(failure: BaseException) -> tuple[str, int]:
    """A line for the user, and the exit status."""
    # trio wraps a task's failure in one group per nursery. The first failure caused the rest.
    while isinstance(failure, BaseExceptionGroup):
        failure = failure.exceptions[0]
    if isinstance(failure, MdsfsError):
        return str(failure), 2 if isinstance(failure, UsageError) else 1
    if isinstance(failure, OSError):
        file = f"{failure.filename}: " if failure.filename else ""
        return f"{file}{failure.strerror or failure}", 1
    logging.getLogger(__name__).debug("the traceback of the next error", exc_info=failure)
    return f"unexpected {failure!r}; this is a bug, and --log-level debug shows where", 1


def _stderr_is_journal() -> bool:
    # Child processes inherit the variable, so systemd.exec(5) says to compare it with the stream.
    if "JOURNAL_STREAM" not in os.environ:
        return False
    stderr = os.fstat(2)
    return os.environ["JOURNAL_STREAM"] == f"{stderr.st_dev}:{stderr.st_ino}"
