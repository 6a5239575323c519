"""The interface that every store offers to the rest of mdsfs."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from mdsfs.errors import ChangedError
from mdsfs.stores.checksums import Checksum

SECOND = 10**9

QuickGet = Callable[[str, str], Awaitable[bytes | None]]
"""For asyncio. Takes a file's name and tag, and returns its checked bytes, or None to ask `get`."""


# It is not frozen, which would add a second to each million files that are listed.
@dataclass(unsafe_hash=True, slots=True)
class FileInfo:
    """What a store reports about one version of a file. Times are in nanoseconds since 1970."""

    tag: str
    """Differs between versions: an ETag, or a size and a time. Empty if the store has neither."""
    size: int | None
    modified: int | None
    now: int
    """The time of the answer, by the store's clock if it reports one, and otherwise by ours."""
    tick: int
    """The resolution of `modified` and `now`. Two changes within one tick have the same time."""
    changed: int = 0
    """The ctime of a local file, which unlike `modified` cannot be set."""


@dataclass(frozen=True, slots=True)
class Precondition:
    """The version that a request asks for. A store raises `ChangedError` for any other.

    With a tag, `not_after` is ignored, so that the same bytes still match if uploaded again.
    """

    not_after: int | None = None
    tag: str = ""

    def check(self, info: FileInfo, url: str) -> FileInfo:
        """Returns `info` if it matches. We check, as some servers ignore conditional headers."""
        is_newer = self.not_after is not None and (info.modified or 0) > self.not_after
        if info.tag != self.tag if self.tag else is_newer:
            raise changed_error(url)
        return info


@dataclass(frozen=True, slots=True)
class Download:
    info: FileInfo
    """Describes the whole file, even if only a span was requested."""
    chunks: Iterator[bytes]
    """At most a megabyte each, as they arrive. A truncated body raises `TryAgainError`.

    Read them to the end, because some stores check the version or the length last.
    """
    ranged: bool = False
    """Whether the file can be fetched in spans: each costs only its own bytes, and `info.tag`
    is sure to differ if the file changes between them."""
    checksum: Checksum | None = None
    """What the store states of the whole file, unless a span was requested. See `checked`."""


class Store(Protocol):
    """One folder of files. Calls block, may come from many threads, and never retry.

    Every failure is one of the four kinds of `StoreError`, and its message holds no secret.
    """

    @property
    def url(self) -> str:
        """The folder's canonical URL, without credentials or a final slash."""

    @property
    def endpoint(self) -> str:
        """The server, if the URL alone does not identify it. Otherwise an empty string."""

    def local_path(self, name: str) -> Path | None:
        """Where the file can be read in place, if the store is a folder of this machine."""

    def stat(self, name: str, wanted: Precondition) -> FileInfo: ...

    def get(
        self, name: str, wanted: Precondition, span: range | None = None
    ) -> AbstractContextManager[Download]:
        """Downloads the file, or a span of its bytes. Like a slice, a span stops at the end."""

    def quick_get(self) -> QuickGet | None:
        """A way to fetch a few hundred small files with less CPU, if the store has one."""
        return None

    def folders(self) -> list[str]:
        """The names of the folders directly below this one, sorted."""

    def below(self, folder: str) -> "Store":
        """The store of a folder below this one. The two share their connections."""

    def pinned(self) -> Mapping[str, str]:
        """What `reopen_source` needs to reach the same version again. It holds no secret."""


def changed_error(url: str) -> ChangedError:
    return ChangedError(f"{url!r} has changed since it was mounted: mount again to get the new one")
