"""Picks out the --store-option settings that apply to one kind of store."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from mdsfs.errors import UsageError
from mdsfs.options import Options, parse_switch
from mdsfs.stores.urls import locate_source

_STORES = ("az", "gs", "hdfs", "hf", "http")
_SECRET_KEY = re.compile(r"token|key|secret|passw|connection.string|authorization|cookie", re.I)


def is_secret(key: str, value: str) -> bool:
    """Google's `token` may also be "anon", or the name of a key file."""
    return bool(_SECRET_KEY.search(key)) and not re.fullmatch(r"(?i)|anon|.*\.json", value)


def check_one_recipient(sources: Sequence[str], options: Options) -> None:
    """A key with no store's name before it goes to every source, so a secret could go astray."""
    for key, value in options.store_option.items():
        if is_secret(key, value) and key.partition(".")[0].lower() not in _STORES:
            places = (place.archive or place for place in map(locate_source, sources))
            servers = {
                place.host if place.scheme.startswith("http") else f"{place.scheme}://"
                for place in places
                if place.scheme.removesuffix("s") == "http" or place.scheme in _STORES
            }
            if len(servers) > 1:
                raise UsageError(
                    f"--store-option {key} would be sent to each of {', '.join(sorted(servers))}: "
                    f"name the kind of store that is to get it, as in hf.{key} or http.{key}"
                )


def store_settings(options: Options, store: str, known: Sequence[str]) -> dict[str, str]:
    """Takes both KEY and STORE.KEY. The second form keeps a secret away from other stores."""
    bare, own = {}, {}
    for key, value in options.store_option.items():
        prefix, dot, rest = key.partition(".")
        if not dot or prefix.lower() not in _STORES:
            bare[key] = value
        elif prefix.lower() == store:
            own[rest] = value
    # Keys with dots are Hadoop's or HTTP headers, and keep their spelling.
    settings = {
        key if "." in key else key.lower().replace("-", "_"): value
        for key, value in (bare | own).items()
    }
    for key in settings:
        if not any(fnmatchcase(key, pattern) for pattern in known):
            raise UsageError(
                f"{store}:// has no --store-option {key!r}: it has {', '.join(known)}; "
                "write STORE.KEY=VALUE for one that belongs to another store"
            )
    return settings


def is_on(settings: dict[str, str], key: str) -> bool:
    try:
        return parse_switch(settings.get(key, "false").strip())
    except ValueError as expected:
        raise UsageError(f"--store-option {key} must be {expected}") from None
