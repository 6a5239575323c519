"""Runs a command, and turns its result or its error into a message and an exit status."""

import logging
import sys
from collections.abc import Sequence
from contextlib import suppress

import click

from mdsfs.errors import MdsfsError, UsageError
from mdsfs.watch.log import Log

log = logging.getLogger(__name__)


def exit_status(command: click.Command, program: str, arguments: Sequence[str]) -> int:
    handler = Log()
    handler.install()
    try:
        status = command.main(arguments, program, standalone_mode=False, obj=handler) or 0
    except SystemExit as request:  # click raises it after completion or a closed pipe.
        status = request.code or 0
    except Exception as failure:
        status = _report(failure)
    handler.summarise(older_than=0)
    with suppress(OSError):
        sys.stdout.flush()
    return int(status)


def _report(failure: BaseException) -> int:
    # trio wraps a task's failure in one group per nursery. The first failure caused the rest.
    while isinstance(failure, BaseExceptionGroup):
        failure = failure.exceptions[0]
    if isinstance(failure, click.exceptions.NoArgsIsHelpError):
        failure.show()
        return 2
    if isinstance(failure, click.UsageError):
        command = failure.ctx.command_path if failure.ctx else "mdsfs"
        log.error("%s See `%s --help`.", failure.format_message(), command)
        return 2
    if isinstance(failure, MdsfsError):
        log.error("%s", failure)
        return 2 if isinstance(failure, UsageError) else 1
    if isinstance(failure, OSError):
        log.error(
            "%s%s", f"{failure.filename}: " if failure.filename else "", failure.strerror or failure
        )
        return 1
    log.debug("the traceback of the next error", exc_info=failure)
    log.error("unexpected %r; this is a bug, and --log-level debug shows where", failure)
    return 1
