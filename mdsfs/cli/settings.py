"""Reads options from `-o` lists and the environment, and resolves them into `Options`."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mdsfs.errors import UsageError
from mdsfs.options import DECLARED, PASSWORD_VARIABLE, Options, variable_of

# Options to ignore: they are for mount(8) or systemd, or have no effect on a read-only mount.
_IGNORED = re.compile(
    r"ro|rw|defaults|_netdev|nofail|a?sync|dirsync|silent|loud|default_permissions"
    r"|(no)?(auto|dev|suid|exec|users?|owner|group|mand|iversion|(dir|rel|strict)?atime|lazytime)"
    r"|(user|comment)=.*|x-.*",
    re.IGNORECASE,
)
_LIST_ITEM = re.compile(r'(?:"[^"]*"|[^,])+')
# Unlike a plain space, one before a URL or an absolute path is hardly ever part of a name.
_BETWEEN_SOURCES = re.compile(r"\s+(?=/|~/|[A-Za-z][A-Za-z0-9+.-]*://)")
ENV_FILE_VARIABLE = "MDSFS_ENV_FILE"


@dataclass(frozen=True)
class Setting:
    """One value of one option, as it was typed."""

    name: str
    text: str
    spelling: str
    """How the user named the option, for messages."""


def split_sources(listed: str) -> list[str]:
    """The sources in MDSFS_SOURCE or in fstab's first field."""
    return _BETWEEN_SOURCES.split(listed.strip())


def from_lists(lists: Iterable[str], *, sloppy: bool = False) -> list[Setting]:
    """The settings in the arguments of `-o`. `sloppy` ignores unknown names."""
    settings = []
    for item in _split_list(",".join(lists)):
        typed, equals, text = (part.strip() for part in item.partition("="))
        name = typed.lower().lstrip("-").replace("-", "_")
        if name in DECLARED:
            bare_switch = not equals and DECLARED[name].metavar is None
            settings.append(Setting(name, "true" if bare_switch else text, f"-o {name}"))
        elif name == "remount":
            raise UsageError("a live mount's options cannot change: unmount it, and mount it again")
        elif not (sloppy or _IGNORED.fullmatch(item)):
            (nearest,) = difflib.get_close_matches(name, DECLARED, n=1, cutoff=0)
            raise UsageError(f"unknown option {typed!r}; the nearest known one is {nearest}")
    return settings


def from_environment(environ: Mapping[str, str]) -> list[Setting]:
    """An empty variable counts as unset."""
    variables = [("endpoint_url", "S3_ENDPOINT_URL"), *((n, variable_of(n)) for n in DECLARED)]
    return [
        Setting(name, text, variable)
        for name, variable in variables
        if (value := environ.get(variable, "").strip())
        for text in (
            _split_list(value) if DECLARED[name].pairs or DECLARED[name].repeats else [value]
        )
    ]


def misspelt_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Maps each unknown MDSFS_* variable to the known one that it resembles, if any."""
    known = [*(name.upper() for name in DECLARED), "SOURCE", "MOUNTPOINT"]
    known += [name.removeprefix("MDSFS_") for name in (PASSWORD_VARIABLE, ENV_FILE_VARIABLE)]
    return {
        variable: variable_of(nearest)
        for variable in environ
        if variable.startswith("MDSFS_") and (name := variable.removeprefix("MDSFS_")) not in known
        for nearest in difflib.get_close_matches(name.upper(), known, n=1, cutoff=0.8)
    }


def shell_syntax(environ: Mapping[str, str], settings: Sequence[Setting]) -> list[str]:
    """Returns warnings of text that a shell would handle, but an env file or fstab passes on.

    The warnings quote no value, since a value may be a secret.
    """
    values = {setting.spelling: setting.text for setting in settings}
    values |= {
        variable: text
        for variable, text in environ.items()
        if variable.startswith(("MDSFS_", "AWS_", "S3_")) and variable != PASSWORD_VARIABLE
    }
    causes = {
        r"\$(\{|[A-Z_]{2})": "a $VARIABLE, which only a shell expands: write out its value",
        r"\s#": "a # after a space, and an env file keeps that: give a comment its own line",
    }
    return [
        f"{name} is used as it is, but it has {cause}"
        for name, text in values.items()
        for pattern, cause in causes.items()
        if re.search(pattern, text)
    ]


def resolve(settings: Sequence[Setting]) -> Options:
    """A later setting overrides an earlier one. Mappings are merged key by key, and tuples grow."""
    values: dict[str, Any] = {}
    last = {setting.name: setting for setting in settings}
    for setting in settings:
        if DECLARED[setting.name].pairs:
            values.setdefault(setting.name, {}).update([_parse(setting)])
        elif DECLARED[setting.name].repeats:
            so_far = values.get(setting.name, ())
            values[setting.name] = tuple(dict.fromkeys([*so_far, _parse(setting)]))
        elif setting is last[setting.name]:
            values[setting.name] = _parse(setting)
    return Options(**values)


def _split_list(listed: str) -> list[str]:
    """Split at commas, except between double quotes, as mount(8) does."""
    return [item.strip().replace('"', "") for item in _LIST_ITEM.findall(listed) if item.strip()]


def _parse(setting: Setting) -> object:
    option = DECLARED[setting.name]
    if not setting.text.strip():
        raise UsageError(f"{setting.spelling} needs a value")
    try:
        return option.parse(setting.text.strip())
    except ValueError as expected:
        given = "" if option.secret else f", not {setting.text!r}"
        raise UsageError(f"{setting.spelling} takes {expected}{given}") from None
