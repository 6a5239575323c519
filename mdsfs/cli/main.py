"""The entry points. They reset SIGINT before any slow import, so Ctrl-C prints no traceback."""

import os
import signal
import sys


def main() -> None:
    _run("mdsfs")


def mount_helper() -> None:
    _run("mount.mdsfs")


def _run(program: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # We do no linear algebra, and the threads that numpy starts for it spin on every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from mdsfs.cli.app import COMMANDS
    from mdsfs.cli.outcome import exit_status

    # A normal exit would shut the interpreter down while threads may still be stuck in a download.
    os._exit(exit_status(COMMANDS[program], program, sys.argv[1:]))
