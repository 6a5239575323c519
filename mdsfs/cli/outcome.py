"""Runs a command, and turns its result or its error into a message and an exit status."""

import logging
import sys
from collections.abc import Sequence
from contextlib import suppress

import click

from mdsfs.watch.log import Log, explain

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
    if isinstance(failure, click.exceptions.NoArgsIsHelpError):
        failure.show()
        return 2
    if isinstance(failure, click.UsageError):
        command = failure.ctx.command_path if failure.ctx else "mdsfs"
        log.error("%s See `%s --help`.", failure.format_message(), command)
        return 2
    text, status = explain(failure)
    log.error("%s", text)
    return status
