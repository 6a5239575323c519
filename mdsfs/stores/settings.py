"""Picks out the --store-option settings that apply to one kind of store."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from mdsfs.errors import UsageError
from mdsfs.options import Options, parse_switch

_STORES = ("az", "gs", "hdfs", "hf", "http")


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
