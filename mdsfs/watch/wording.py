"""How sizes and untrusted text are shown to a person."""

import re

# Azure's CONTAINER@ACCOUNT and Oracle's BUCKET@NAMESPACE are not logins, and group 1 keeps them.
_URL_USER = re.compile(r"(\b(?:az|abfss?|oci)://[\w.$-]+@)(?![^/\s]*@)|(?<=://)[^/\s]+@")
_URL_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]+", re.IGNORECASE)


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} PiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """Escape control characters, so that the text cannot drive a terminal or forge a log line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def without_secrets(text: str) -> str:
    """Remove logins and query strings from URLs, which an argument or an exception may quote."""
    return _URL_QUERY.sub(r"\1", _URL_USER.sub(r"\1", text))
