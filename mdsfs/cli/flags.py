"""Turns the declared options into a command's flags, and lists them by group in its help."""

import functools
import logging
import os
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import click

from mdsfs.cli.secrets import check_env_file, hide_from_command_line
from mdsfs.cli.settings import (
    Setting,
    from_environment,
    from_lists,
    misspelt_variables,
    resolve,
    shell_syntax,
)
from mdsfs.errors import UsageError
from mdsfs.options import DECLARED, Options, flag_of
from mdsfs.watch.log import Log

log = logging.getLogger(__name__)

_DATASET_OPTIONS = [n for n in DECLARED if DECLARED[n].group != "Mount" and n != "metrics_addr"]
"""The options of a command that reads a dataset without mounting it."""


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if record := isinstance(parameter, click.Option) and parameter.get_help_record(ctx):
                option = DECLARED.get(parameter.name or "")
                groups.setdefault(option.group if option else "Options", []).append(record)
        for title, rows in groups.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def command(name: str, *examples: str) -> Callable[[Callable[..., int | None]], click.Command]:
    """Turns a function into a command. The function may return an exit status."""
    epilog = "\n  ".join(("\b\nExample:", *examples))
    return click.command(name, cls=Command, epilog=epilog)


sources_argument = click.argument(
    "sources", metavar="SOURCE...", nargs=-1, required=True, type=click.Path(readable=False)
)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
part_option = click.option(
    "--part",
    metavar="K/N",
    default="1/1",
    help="Do the Kth of N shares of the work, counting from 1. The last to finish joins them.",
)


def parse_part(part: str) -> tuple[int, int]:
    from mdsfs.scan.file_format import MAX_PARTS

    found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", part)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= MAX_PARTS:
        raise UsageError(
            f"--part {part!r} is not K/N, such as 3/8, with K from 1 to N and N up to {MAX_PARTS:,}"
        )
    return int(found[1]), int(found[2])


def with_options(
    names: Collection[str] = _DATASET_OPTIONS,
) -> Callable[[Callable[..., int | None]], Callable[..., int | None]]:
    """Adds these flags and `-o`, and passes their values to the function as `options`."""

    def decorate(function: Callable[..., int | None]) -> Callable[..., int | None]:
        @functools.wraps(function)
        def resolved(listed: Sequence[str], **arguments: Any) -> int | None:
            flags = [
                Setting(name, str(text), flag_of(name))
                for name in names
                for text in arguments.pop(name)
            ]
            return function(options=load_options([*from_lists(listed), *flags]), **arguments)

        for name in reversed(list(names)):
            _flag(name)(resolved)
        return click.option(
            "-o",
            "listed",
            metavar="NAME=VALUE,...",
            multiple=True,
            help="Any of the options below, such as cache_dir=/tmp/c. "
            "Each is also a variable, such as MDSFS_CACHE_DIR.",
        )(resolved)

    return decorate


def load_options(settings: Sequence[Setting]) -> Options:
    """Combine the settings with the environment's variables, and configure the log from them."""
    hide_from_command_line(settings)
    check_env_file(os.environ)
    # These come early, because the same text may be why an option is refused.
    for warning in shell_syntax(os.environ, settings):
        log.warning("%s", warning)
    options = resolve([*from_environment(os.environ), *settings])
    command_log().configure(options.log_level, options.log_file)
    for variable, nearest in misspelt_variables(os.environ).items():
        raise UsageError(f"{variable} is not an option: write {nearest}, or unset it")
    return options


def command_log() -> Log:
    found: Log = click.get_current_context().obj
    return found


def _flag(name: str) -> Callable[[Callable[..., Any]], object]:
    option = DECLARED[name]
    if option.metavar is None:
        return click.option(
            flag_of(name),
            is_flag=True,
            help=option.help,
            callback=lambda context, parameter, given: ["true"] if given else [],
        )
    # The type only tells the shell to complete a path: the option's own parser checks the value.
    is_path = option.metavar in ("DIR", "FILE", "PATH|URL")
    return click.option(
        flag_of(name),
        metavar=option.metavar,
        multiple=True,
        help=option.help,
        type=click.Path(readable=False) if is_path else str,
    )
