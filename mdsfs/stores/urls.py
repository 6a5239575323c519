"""Parses a source as people type it, and gives it a canonical URL that holds no secret."""

import os
import re
from dataclasses import dataclass, field, replace
from urllib.parse import quote, unquote, unquote_to_bytes

from mdsfs.errors import UsageError

# pathlib turns "s3://bucket" into "s3:/bucket".
_SCHEME = re.compile(
    r"([a-z][a-z0-9+.-]*)://|(file|local|dbfs):(?=/)|(s3|r2|oci|gs|az|azure|azure-dl|hf|https?):/",
    re.IGNORECASE,
)
# An unescaped password may hold "/", "?" or "@". We know it by a colon that no port follows.
_LOGIN = re.compile(r"([^/:@\[]*:(?!\d*(?:[/?]|$))[^@]*(?:@[^/?@]*)*|[^/?]*)@", re.DOTALL)
_SYNONYMS = {
    **dict.fromkeys(["s3a", "s3n"], "s3"),
    **dict.fromkeys(["abfs", "abfss", "wasbs", "azure", "azure-dl"], "az"),
    "gcs": "gs",
}
# An access point's ARN stands for a bucket, and has slashes of its own.
_ARN = re.compile(r"arn:[\w-]+:[\w-]+:[\w-]*:\d+:(?:outpost[/:][\w-]+[/:])?accesspoint[/:][\w.-]+")
_INDEX = re.compile(r"index(\.\d+)?\.json")
_WEB_PORTS = {"http": ":80", "https": ":443"}
# In an object's key, "?" is an ordinary character unless "name=" follows it.
_QUERY = re.compile(r"\?(?=[\w.-]+=)")


@dataclass(frozen=True, slots=True)
class Location:
    scheme: str
    """`file` for a path on this machine."""
    host: str
    """The server, the bucket or the container."""
    parts: tuple[str, ...]
    """The path's segments, as the store names them: never percent-encoded."""
    login: str = field(default="", repr=False)
    query: str = field(default="", repr=False)
    archive: "Location | None" = None
    """The file that holds this path, for `zip://`."""

    @property
    def path(self) -> str:
        return "/".join(self.parts)

    @property
    def url(self) -> str:
        """The canonical URL, without the login and the query."""
        if self.archive:
            return f"{self.scheme}://{self.path}::{self.archive.url}"
        if self.scheme == "file":
            return "/" + self.path
        parts = self.parts
        if self.scheme in _WEB_PORTS:
            parts = tuple(quote(os.fsencode(part), safe="*=,:@") for part in parts)
        return "/".join((f"{self.scheme}://{self.host}", *parts))

    @property
    def parent(self) -> "Location":
        return replace(self, parts=self.parts[:-1])

    def below(self, name: str) -> "Location":
        return replace(self, parts=self.parts + _segments(name))


def public_name(source: str) -> str:
    """The canonical URL of a source, which is safe to show anywhere."""
    return locate_source(source).url


def locate_source(source: str) -> Location:
    """The folder that a source means, even if it names the index in that folder."""
    location = locate(source)
    return location.parent if location.parts and _INDEX.fullmatch(location.parts[-1]) else location


def earlier_index(source: str) -> str | None:
    """The index that a source names, if that is one which an append has replaced."""
    found = _INDEX.fullmatch((locate(source).parts or ("",))[-1])
    return found[0] if found and found[1] else None


def locate(text: str) -> Location:
    if not text.strip():
        raise UsageError("a source is empty: give a folder or a URL")
    if "\0" in text:
        raise UsageError("a source holds a NUL character: give a folder or a URL")
    # Spaces around a URL come from pasting it. In a path they may be part of a name.
    found = _SCHEME.match(text.strip())
    if not found:
        return _locate_path(text)
    scheme = (found[1] or found[2] or found[3]).lower()
    scheme = _SYNONYMS.get(scheme, scheme)
    rest = text.strip()[found.end() :]
    if scheme == "file":
        return _locate_path(_unescape(re.sub(r"(?i)^localhost/", "/", rest)))
    if scheme == "local":
        # litdata's mark for a folder on a network drive.
        return _locate_path(rest)
    if scheme == "dbfs":
        return _locate_databricks(rest)
    if scheme == "zip":
        folder, joint, archive = rest.partition("::")
        if not joint:
            raise UsageError("a dataset in a ZIP file is written zip://FOLDER::URL_OF_THE_ZIP")
        return Location(scheme, "", _segments(folder), archive=locate(archive))
    return _locate_url(scheme, rest)


def _locate_path(path: str) -> Location:
    path = os.path.expanduser(path)
    # Dropping "link/.." from the text would name another folder than the kernel finds.
    path = os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)
    return Location("file", "", _segments(path))


def _locate_databricks(path: str) -> Location:
    """Databricks shows its volumes and its file system as local folders on every node."""
    parts = _segments(path)
    return Location("file", "", parts if parts[:1] == ("Volumes",) else ("dbfs", *parts))


def _locate_url(scheme: str, rest: str) -> Location:
    if scheme == "s3" and (arn := _ARN.match(rest)):
        return replace(_locate_url(scheme, "bucket" + rest[arn.end() :]), host=arn[0])
    login = ""
    found = _LOGIN.match(rest)
    # Azure's CONTAINER@ACCOUNT and Oracle's BUCKET@NAMESPACE are not logins.
    if found and (scheme not in ("az", "oci") or ":" in found[1]):
        login, rest = found[1], rest[found.end() :]
    web = scheme in _WEB_PORTS
    rest, *query = rest.split("?", 1) if web else _QUERY.split(rest, 1)
    host, _, path = rest.partition("/")
    parts = _segments(path)
    if web:
        host = host.lower().removesuffix(_WEB_PORTS[scheme])
        parts = tuple(map(_unescape, parts))
    elif scheme == "az" and "." in host and "@" not in host and parts:
        # No container has a dot in its name, so this is ACCOUNT.blob.core.windows.net/CONTAINER.
        host, parts = f"{parts[0]}@{host}", parts[1:]
    return Location(scheme, host, parts, login, "".join(query))


def locate_endpoint(text: str) -> str:
    """The canonical URL of a server."""
    location = locate(text)
    if location.scheme not in _WEB_PORTS or not location.host:
        raise UsageError("an endpoint's URL must start with http:// or https://")
    return location.url


def split_login(login: str) -> tuple[str, str]:
    """Splits `user:password`, and undoes their percent-encoding."""
    user, _, password = login.partition(":")
    return unquote(user), unquote(password)


def _unescape(text: str) -> str:
    return os.fsdecode(unquote_to_bytes(os.fsencode(text)))


def _segments(path: str) -> tuple[str, ...]:
    return tuple(part for part in path.split("/") if part not in ("", "."))
