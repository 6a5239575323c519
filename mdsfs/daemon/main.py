"""The daemon's process, which the relay starts: see relay/protocol.py."""

import faulthandler
import logging
import os
import signal
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import trio

from mdsfs.daemon.serving import serve, try_starting
from mdsfs.daemon.start import Start, receive_start
from mdsfs.daemon.stopping import after_grace, until_signal
from mdsfs.errors import MdsfsError
from mdsfs.mounting.kernel_calls import die_with
from mdsfs.relay import protocol
from mdsfs.relay.kernel import wire
from mdsfs.runtime.memory import use_one_heap
from mdsfs.watch.log import Log, explain

log = logging.getLogger(__name__)

_OOM_SCORE_STEP = 200
"""Makes the kernel pick the daemon before the relay when memory runs out."""


def main(requests_fd: int, messages_fd: int, relay_pid: int) -> NoReturn:
    die_with(relay_pid)
    use_one_heap()
    _leave_signals_to_the_relay()
    with suppress(OSError):
        score = Path("/proc/self/oom_score_adj")
        score.write_text(str(min(1000, int(score.read_text()) + _OOM_SCORE_STEP)))
    requests, messages = (socket.socket(fileno=fd) for fd in (requests_fd, messages_fd))
    requests.set_inheritable(False)
    messages.set_inheritable(False)
    own_log, status = Log(), 0
    own_log.install()

    def leave() -> NoReturn:
        own_log.summarise(older_than=0)
        # An ordinary exit would tear the interpreter down under threads that are in a download.
        os._exit(status)

    try:
        start = receive_start(messages)
        _set_up(start, own_log)
        if start.trial:
            trio.run(try_starting, start, requests, own_log)
            protocol.send(requests, "checked")
            start = receive_start(messages)
        work = partial(serve, start, requests, messages, own_log)
        signals = [protocol.STOP_SIGNAL, *([] if start.for_job else [signal.SIGTERM])]
        trio.run(until_signal, work, lambda _: after_grace(leave), signals)
    except Exception as failure:
        text, status = explain(failure)
        if own_log.is_daemon and not isinstance(failure, MdsfsError):
            log.error("The daemon fails: %s", text, exc_info=failure)
        with suppress(OSError):
            head = wire.REPLY.pack(0, protocol.FAILURE, 0)
            requests.send(head + text.encode(errors="backslashreplace")[: protocol.INLINE_BYTES])
    leave()


def _leave_signals_to_the_relay() -> None:
    # Not SIG_IGN, which programs that we start would inherit.
    for signum in (signal.SIGINT, signal.SIGHUP):
        signal.signal(signum, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _set_up(start: Start, own_log: Log) -> None:
    if start.folder != start.mount_point:  # A daemon must never be inside its own mount.
        with suppress(OSError):
            os.chdir(start.folder)
    if start.for_job:
        for signum in (signal.SIGTERM, signal.SIGQUIT):
            signal.signal(signum, lambda *_: None)
    stacks = 2
    try:
        own_log.configure(start.options.log_level, start.log_file)
        if start.log_file:
            stacks = os.open(start.log_file, os.O_WRONLY | os.O_APPEND)
    except (MdsfsError, OSError) as error:
        if not start.restarts:
            raise
        log.warning("%s", error)  # That is no reason to keep a job waiting.
    if start.restarts:
        own_log.use_daemon_format()
    faulthandler.enable(stacks)
    faulthandler.register(protocol.STACKS_SIGNAL, stacks)
