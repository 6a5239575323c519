"""Every option, declared once. Its flag, `-o name=value` and `MDSFS_NAME` all come from here."""

import grp
import os
import pwd
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from mdsfs.runtime.default_folders import default_cache_dir

INDEX_NAME = "index.json"
PASSWORD_VARIABLE = "MDSFS_DECRYPTION_PASSWORD"
"""It has no flag, because every user of a machine can see a command line."""
FILES_PER_DOWNLOAD = 16
"""With --files, how many files of a shard are requested at a time."""
LOG_LEVELS = ("debug", "info", "warning", "error")


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([kmgtp])i?)?b?", text.lower())
    if not match:
        raise ValueError("a size such as 50G, 512MiB or 1.5T")
    return int(Decimal(match[1]) * 1024 ** " kmgtp".index(match[2] or " "))


def _integer(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (re.fullmatch(r"\d{1,20}", text) and low <= int(text) <= high):
            raise ValueError(f"a whole number from {low} to {high}")
        return int(text)

    return parse


def _seconds(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *s?", text.lower())
    if not (match and 0 < float(match[1]) <= 86400):
        raise ValueError("a number of seconds above 0, and at most 86400")
    return float(match[1])


def parse_switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("true or false")
    return text.lower() in ("1", "true", "yes", "on")


def _path(text: str) -> Path:
    # Absolute, because a background daemon changes its working directory.
    return Path(os.path.expanduser(text)).absolute()


def _mode(text: str) -> int:
    if not re.fullmatch(r"(0o?)?[0-7]{3}", text):
        raise ValueError("an octal mode such as 440 or 0555")
    return int(text, 8)


def _account(kind: str, look_up: Callable[[str], tuple[Any, ...]]) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            return _integer(0, 2**32 - 2)(text) if text.isdecimal() else int(look_up(text)[2])
        except KeyError:
            raise ValueError(f"a number, or the name of a {kind} on this machine") from None

    return parse


def _pair(text: str, split: Callable[[str, str], tuple[str, str, str]]) -> tuple[str, str]:
    key, equals, value = split(text, "=")
    if not (key.strip() and equals):
        raise ValueError("a name and a value, joined by =")
    return key.strip(), value.strip()


def _store_option(text: str) -> tuple[str, str]:
    return _pair(text, str.partition)


def _column_dtype(text: str) -> tuple[str, str]:
    column, dtype = _pair(text, str.rpartition)
    return column, dtype.lower()


def _index_name(text: str) -> str:
    parts = [part for part in text.split("/") if part not in ("", ".")]
    if not parts or ".." in parts or text.startswith("/") or "://" in text:
        raise ValueError("the name of a file in the source's folder, such as train.json")
    return "/".join(parts)


def _log_level(text: str) -> str:
    level = "warning" if text.lower() == "warn" else text.lower()
    if level not in LOG_LEVELS:
        raise ValueError(f"one of {', '.join(LOG_LEVELS)}")
    return level


def _addressing_style(text: str) -> str:
    if text.lower() not in ("auto", "path", "virtual"):
        raise ValueError("auto, path or virtual")
    return text.lower()


def _order(text: str) -> str:
    if text.lower() not in ("shuffled", "name"):
        raise ValueError("shuffled or name")
    return text.lower()


def _address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([^]]+)\]|([^:/]+)):(\d{1,5})", text)
    if not (match and 0 < int(match[3]) < 65536):
        raise ValueError("a host and a port, such as 127.0.0.1:9400 or 0.0.0.0:9400")
    return match[1] or match[2], int(match[3])


@dataclass(frozen=True)
class Option:
    group: str
    help: str
    metavar: str | None = None
    """None for a switch."""
    parse: Callable[[str], object] = parse_switch
    """For bad text it raises `ValueError`, with a phrase that describes the valid values."""
    pairs: bool = False
    """The option may be repeated, and each use adds one pair to a mapping."""
    repeats: bool = False
    """The option may be repeated, and each use adds one value to a tuple."""
    secret: bool = False


@dataclass(frozen=True)
class Options:
    cache_dir: Annotated[
        Path,
        Option("Cache", "Default: ~/.cache/mdsfs, or /var/cache/mdsfs for root.", "DIR", _path),
    ] = field(default_factory=default_cache_dir)
    cache_size: Annotated[
        int | None,
        Option("Cache", "Such as 50G or 1.5T. Default: a share of the free disk.", "SIZE", _size),
    ] = None
    prefetch_shards: Annotated[
        int,
        Option("Cache", "Shards to fetch ahead; 0 is off. Default: 4.", "N", _integer(0, 1024)),
    ] = 4
    copy_local: Annotated[
        bool, Option("Cache", "Cache a local source's raw shards too: for NFS and Lustre.")
    ] = False
    offline: Annotated[
        bool, Option("Cache", "Trust the last cached version, and never ask the store.")
    ] = False
    endpoint_url: Annotated[
        str | None, Option("S3", "For MinIO, R2 and other S3 servers.", "URL", str, secret=True)
    ] = None
    region: Annotated[str | None, Option("S3", "The bucket's region.", "NAME", str)] = None
    profile: Annotated[str | None, Option("S3", "A profile in ~/.aws.", "NAME", str)] = None
    no_sign_request: Annotated[bool, Option("S3", "Read a public bucket without keys.")] = False
    requester_pays: Annotated[bool, Option("S3", "Agree to pay for the requests.")] = False
    addressing_style: Annotated[
        str | None,
        Option("S3", "Where the bucket goes: auto, path or virtual.", "STYLE", _addressing_style),
    ] = None
    force_path_style: Annotated[bool, Option("S3", "The same as --addressing-style path.")] = False
    store_option: Annotated[
        Mapping[str, str],
        Option(
            "Other stores",
            "A setting of the store. Repeatable. Give a secret in MDSFS_STORE_OPTION.",
            "KEY=VALUE",
            _store_option,
            pairs=True,
            secret=True,
        ),
    ] = field(default_factory=dict, repr=False)
    fetch_timeout: Annotated[
        float,
        Option(
            "Fetching", "Fail after this long without progress. Default: 120.", "SECONDS", _seconds
        ),
    ] = 120.0
    max_downloads: Annotated[
        int, Option("Fetching", "Downloads at a time. Default: 8.", "N", _integer(1, 256))
    ] = 8
    range_reads: Annotated[
        bool,
        Option("Fetching", "Fetch only the parts of raw shards that are read. Checks no hash."),
    ] = False
    allow_other: Annotated[
        bool, Option("Mount", "Let other users read, subject to the files' owner and modes.")
    ] = False
    uid: Annotated[
        int | None,
        Option("Mount", "The files' owner. Default: you.", "USER", _account("user", pwd.getpwnam)),
    ] = None
    gid: Annotated[
        int | None,
        Option("Mount", "Their group. Default: yours.", "GROUP", _account("group", grp.getgrnam)),
    ] = None
    file_mode: Annotated[int, Option("Mount", "In octal. Default: 444.", "MODE", _mode)] = 0o444
    dir_mode: Annotated[int, Option("Mount", "In octal. Default: 555.", "MODE", _mode)] = 0o555
    lists_dir: Annotated[
        Path | None, Option("Mount", "The folder of the lists that select/ can name.", "DIR", _path)
    ] = None
    files: Annotated[
        bool,
        Option("Dataset", "SOURCE is a folder, pattern or ZIP of any files: each is a sample."),
    ] = False
    order: Annotated[
        str | None,
        Option("Dataset", "Of the --files: shuffled, the default, or name.", "ORDER", _order),
    ] = None
    join: Annotated[
        tuple[str, ...],
        Option(
            "Dataset",
            "Add the columns of another dataset with the same samples. Repeatable.",
            "PATH|URL",
            str,
            repeats=True,
        ),
    ] = field(default=(), repr=False)
    join_on: Annotated[
        str | None,
        Option("Dataset", "A column that must be equal in the joined datasets.", "COLUMN", str),
    ] = None
    column_dtype: Annotated[
        Mapping[str, str],
        Option(
            "Dataset",
            "Read a column as arrays of a dtype, such as tokens=int64, or as json. Repeatable.",
            "NAME=DTYPE",
            _column_dtype,
            pairs=True,
        ),
    ] = field(default_factory=dict)
    index_name: Annotated[
        str, Option("Dataset", "The index's file. Default: index.json.", "NAME", _index_name)
    ] = INDEX_NAME
    decryption_key_file: Annotated[
        Path | None,
        Option("Dataset", f"LitData's saved key. Set {PASSWORD_VARIABLE} too.", "FILE", _path),
    ] = None
    keep_decrypted: Annotated[
        bool, Option("Dataset", "Leave decrypted shards in the cache, as for warm and --offline.")
    ] = False
    scan_file: Annotated[
        str | None, Option("Dataset", "The scan's location. Default: the cache.", "PATH|URL", str)
    ] = None
    expect_fingerprint: Annotated[
        str | None,
        Option("Dataset", "Refuse any other version. `mdsfs info` shows it.", "HEX", str.lower),
    ] = None
    log_level: Annotated[
        str,
        Option("Watching", "debug, info, warning or error. Default: info.", "LEVEL", _log_level),
    ] = "info"
    log_file: Annotated[Path | None, Option("Watching", "Log to this file.", "FILE", _path)] = None
    metrics_addr: Annotated[
        tuple[str, int] | None,
        Option("Watching", "Serve Prometheus metrics here.", "HOST:PORT", _address),
    ] = None
    trace: Annotated[
        Path | None, Option("Watching", "Write a trace that Perfetto opens.", "FILE", _path)
    ] = None


_hints = get_type_hints(Options, include_extras=True)
DECLARED: Mapping[str, Option] = {f.name: _hints[f.name].__metadata__[0] for f in fields(Options)}


def public_options(options: Options) -> dict[str, str]:
    """Each option that differs from its default and can hold no secret, as it would be typed."""

    def text(option: Option, value: Any) -> str:
        if option.pairs:
            return ",".join(f"{key}={value[key]}" for key in sorted(value))
        if option.metavar == "HOST:PORT":
            return "{}:{}".format(*value)
        return f"{value:o}" if option.metavar == "MODE" else "on" if value is True else str(value)

    given, defaults = vars(options), vars(Options())
    return {
        name: text(option, given[name])
        for name, option in DECLARED.items()
        if given[name] != defaults[name] and not option.secret and option.metavar != "PATH|URL"
    }


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return "MDSFS_" + name.upper()
