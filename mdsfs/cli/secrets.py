"""Keeps passwords and tokens out of the places that other users of the machine can read."""

import ctypes
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from mdsfs.cli.settings import ENV_FILE_VARIABLE, Setting, from_environment, split_sources
from mdsfs.errors import UsageError
from mdsfs.stores.settings import is_secret
from mdsfs.stores.urls import locate

_SECRET_VARIABLE = re.compile(r"\w*(SECRET|_KEY|TOKEN|PASSWORD|CONNECTION_STRING)")
_URL = re.compile(r"[a-z][a-z0-9+.-]*:/.*", re.IGNORECASE | re.DOTALL)
_ASSIGNMENT = re.compile(r"""^[ \t#;]*(\w+)[ \t]*=[ \t"']*(.*?)[ \t\r"']*$""", re.MULTILINE)


def hide_from_command_line(settings: Sequence[Setting]) -> None:
    """Overwrites the secrets in what `ps` shows of this process, and of those that it forks."""
    # Python has its own copy of the arguments. The kernel shows the original, and says where it is.
    with suppress(OSError, IndexError):
        start, end = map(int, Path("/proc/self/stat").read_bytes().rsplit(b")")[-1].split()[45:47])
        words = os.fsdecode(ctypes.string_at(start, end - start)).split("\0") if start else []
        pairs = [setting.text for setting in settings if setting.name == "store_option"]
        hidden = dict.fromkeys(_in_urls([*words, *(s.text for s in settings)]), "")
        hidden |= {pair.replace('"', ""): pair.partition("=")[0] + "=" for pair in pairs}
        if not (hidden and start):
            return
        shown = "\0".join(words).replace('"', "")
        for secret in sorted(hidden, key=len, reverse=True):
            shown = shown.replace(secret, (hidden[secret] + "***")[: len(secret)])
        ctypes.memmove(start, os.fsencode(shown).ljust(end - start, b"\0"), end - start)


def check_env_file(environ: Mapping[str, str]) -> None:
    """The systemd unit names its env file. A key that is commented out there is still a key."""
    if not (path := environ.get(ENV_FILE_VARIABLE)):
        return
    for name, value in _ASSIGNMENT.findall(_text_open_to_others(Path(path))):
        is_key = value and _SECRET_VARIABLE.fullmatch(name)
        if is_key or _in_urls([value]) or _in_settings(from_environment({name: value})):
            raise UsageError(
                f"{path} holds a secret in {name}, and other users can read it: run `chmod 600` "
                "on the file, and replace the secret if they may have seen it"
            )


def check_fstab(source: str, settings: Sequence[Setting]) -> None:
    if secrets := _in_urls([source]) | _in_settings(settings):
        text = _text_open_to_others(Path("/etc/fstab")).replace(r"\040", " ").replace('"', "")
        if any(secret in text for secret in secrets):
            raise UsageError(
                "/etc/fstab holds a password or a token for this mount, and other users can read "
                "it: use the service mdsfs@NAME, whose env file is private"
            )


def _text_open_to_others(path: Path) -> str:
    with suppress(OSError):
        if path.stat().st_mode & 0o044:
            return path.read_text(errors="replace")
    return ""


def _in_settings(settings: Sequence[Setting]) -> set[str]:
    pairs = (s.text.partition("=") for s in settings if s.name == "store_option")
    found = {value for key, _, value in pairs if is_secret(key.strip(), value.strip())}
    return found | _in_urls(setting.text for setting in settings)


def _in_urls(texts: Iterable[str]) -> set[str]:
    """The logins and the queries."""
    found = set()
    for text in texts:
        for url in filter(None, map(_URL.search, [text, *split_sources(text)])):
            with suppress(UsageError):
                place = locate(url[0])
                while place.archive:
                    place = place.archive
                # HDFS takes a user's name, which is no secret.
                found |= {place.query, "" if place.scheme == "hdfs" else place.login}
    return found - {""}
