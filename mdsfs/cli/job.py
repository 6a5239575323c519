"""Runs a job's command, and passes on to it just the signals that it has not had already.

A signal does not say who else got it. A terminal signals a process group, `kill` one process, and
Slurm either of those or every process of the job, depending on the site. So an idle process, the
witness, stands beside the command: a signal that reached the witness has reached the command too.
A second witness, outside our process group, stands in for a command that has left that group.
"""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mdsfs.mounting.kernel_calls import die_with

JOB_SIGNALS = frozenset(
    signal.Signals[f"SIG{name}"] for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2")
)
_SPREAD_SECONDS = 0.25
"""How long a sender may take to go through all the processes of a job."""
_ASK_SECONDS = 0.01
# The real-time signal SIGRTMIN + n asks whether n has just come. The kernel delivers it after n.
# Its command line does not mention mdsfs, so that `pkill -f mdsfs` does not hit a witness too.
_WITNESS = """import os, signal, time
came = {}
while number := signal.sigwait(signal.valid_signals()):
    if number < signal.SIGRTMIN:
        came[number] = time.monotonic()
    else:
        os.write(1, b"%d" % (came.pop(number - signal.SIGRTMIN, -9) > time.monotonic() - 2))
"""


class _Witness:
    def __init__(self, *, in_our_group: bool) -> None:
        parent = os.getpid()

        def prepare() -> None:
            die_with(parent)
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())

        self._process = subprocess.Popen(
            ["/proc/self/exe", "-I", "-S", "-c", _WITNESS],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=not in_our_group,
            preexec_fn=prepare,
        )

    def got(self, signum: int) -> bool:
        assert self._process.stdout is not None
        self._process.send_signal(signal.SIGRTMIN + signum)
        return self._process.stdout.read(1) == b"1"

    def end(self) -> None:
        self._process.kill()
        self._process.wait()


def run_command(words: Sequence[str]) -> int:
    """Gives the exit status, as `subprocess` does. The job's signals stay blocked afterwards."""
    awaited, parent = {*JOB_SIGNALS, signal.SIGCHLD}, os.getpid()
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def prepare() -> None:
        die_with(parent)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, awaited)

    # The command keeps our inherited descriptors: MPI's launchers pass one to each task.
    command = subprocess.Popen(words, env=_first_environment(), close_fds=False, preexec_fn=prepare)
    inside, outside = _Witness(in_our_group=True), _Witness(in_our_group=False)
    try:
        while (status := _reap(command.pid)) is None:
            if (signum := signal.sigwait(awaited)) == signal.SIGCHLD:
                continue
            has_left = os.getpgid(command.pid) != os.getpgrp()
            has_it = _reaches(outside if has_left else inside, signum)
            (inside if has_left else outside).got(signum)  # Asking makes a witness forget it.
            signal.sigtimedwait([signum], 0)  # A repeat counts once: Slurm sends SIGTERM twice.
            if not has_it:
                with suppress(PermissionError):  # It has become another user, as sudo does.
                    os.kill(command.pid, signum)
        return status
    finally:
        inside.end()
        outside.end()


def _reaches(witness: _Witness, signum: int) -> bool:
    for _ in range(round(_SPREAD_SECONDS / _ASK_SECONDS)):
        time.sleep(_ASK_SECONDS)
        if witness.got(signum):
            return True
    return False


def _reap(command: int) -> int | None:
    """Reaps every child that has ended, since a container's first process inherits orphans."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == command:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _first_environment() -> dict[bytes, bytes]:
    """Without what Python and mdsfs have set for themselves, such as OPENBLAS_NUM_THREADS."""
    entries = (
        entry.partition(b"=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0")
    )
    return {name: value for name, equals, value in entries if name and equals}
