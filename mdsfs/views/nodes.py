"""The files and folders of the tree, as the FUSE adapter sees them.

A method whose name ends in `_now` runs on the serving loop: it never waits and never fetches,
and returns None when it would have to. The adapter turns any exception into an errno.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

import trio

from mdsfs.errors import BadNameError
from mdsfs.runtime.once import Once
from mdsfs.views.pieces import Extent, FileRun

WHY = ".why"
"""A hidden file in each folder that makes folders on demand: the names it last refused, and why."""
_REFUSALS_KEPT = 64


class File(ABC):
    """A file's bytes never change. The object may be made anew for each request."""

    __slots__ = ()

    @abstractmethod
    def size_now(self) -> int | None: ...

    @abstractmethod
    async def size(self) -> int: ...

    def waits_at_open(self) -> bool:
        """True makes each `open` and `stat` wait for `size`, even though the size is known."""
        return False

    @abstractmethod
    async def read(self, offset: int, size: int) -> bytes:
        """Returns exactly `size` bytes, and tells prefetch. It is never asked past the end."""

    async def describe(self, offset: int) -> Extent | None:
        """Returns the pieces of a bounded range that includes `offset`, for the relay to serve.

        It never fetches. It returns None if that would be needed, or if the file has no pieces.
        """
        return None

    def was_read(self, offset: int, size: int) -> None:
        """Does for prefetch what `read` does, for a read that the relay has served."""
        return


class SizedFile(File):
    """A file whose size is always known."""

    @abstractmethod
    def size_now(self) -> int: ...

    async def size(self) -> int:
        return self.size_now()


class Constant(File):
    """A file whose bytes are in memory."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def size_now(self) -> int:
        return len(self._content)

    async def size(self) -> int:
        return len(self._content)

    async def read(self, offset: int, size: int) -> bytes:
        return self._content[offset : offset + size]


class Lazy(File):
    """A file that is made in a thread when it is first wanted, and is then kept in memory."""

    def __init__(self, make: Callable[[], bytes]) -> None:
        self._make = make
        self._content: bytes | None = None
        self._once = Once()

    def size_now(self) -> int | None:
        return None if self._content is None else len(self._content)

    async def size(self) -> int:
        return len(await self._made())

    async def read(self, offset: int, size: int) -> bytes:
        return (await self._made())[offset : offset + size]

    async def _made(self) -> bytes:
        return await self._once.get(None, lambda: self._content, self._make_and_keep)

    async def _make_and_keep(self) -> bytes:
        self._content = await trio.to_thread.run_sync(self._make)
        return self._content


@dataclass(frozen=True, slots=True)
class Live:
    """A file that is made afresh at each lookup of its name, and so for each open."""

    snapshot: Callable[[], bytes]
    for_user: Callable[[int], bytes] | None = None
    """Takes the place of `snapshot`, and is given the reader's uid."""
    refresh: Callable[[], Awaitable[None]] | None = None
    """Runs before the file is made, for the part of the work that may have to wait."""


class Revised(ABC):
    """A file that may be replaced under its name. Those who have it open keep their revision."""

    @abstractmethod
    async def latest(self) -> int:
        """Returns the current revision's number, within a second."""

    @abstractmethod
    def file(self, revision: int) -> File | None: ...


class Links(ABC):
    """Symbolic links that no listing shows. Several names may share one number."""

    @abstractmethod
    async def find(self, name: str) -> int | None: ...

    @abstractmethod
    def target(self, number: int) -> str: ...


@dataclass(frozen=True, slots=True)
class Naming:
    """How a series spells a number: `prefix`, a fixed number of digits, and `suffix`."""

    digits: int
    suffix: str
    prefix: str = ""


class Series(ABC):
    """Files numbered from 0, for which nothing is kept in memory."""

    stride = 1
    """How far a reader's next file is from its last."""
    is_revised = False
    """Whether `revised` can change, so that the kernel must look a name up each time."""

    def __init__(self, count: int, naming: Naming, *, in_subfolders: bool) -> None:
        self.count = count
        self.naming = naming
        self.in_subfolders = in_subfolders

    @abstractmethod
    def file(self, number: int) -> File | None:
        """Returns None where the series has a gap."""

    def revised(self, number: int) -> int:
        """Returns the number that `file` takes for this name. It changes if the file does."""
        return number

    def listing_now(self, start: int, stop: int) -> Sequence[tuple[int, int | None]]:
        """Returns the number of each file in a short range, and its size if that is known."""
        files = ((number, self.file(number)) for number in range(start, stop))
        return [(number, file.size_now()) for number, file in files if file is not None]

    async def prepare_listing(self, start: int, stop: int) -> None:
        """Waits for whatever it takes to tell which of these files exist."""
        return

    def shards_behind(self, start: int, stop: int) -> Sequence[int]:
        """Returns the shards whose tables would give a listing the sizes that it lacks."""
        return ()

    async def describe(self, number: int) -> FileRun | None:
        """Returns the pieces of this file and of others that are read with it, for the relay.

        It never fetches. It returns None if that would be needed, or if the files are too large
        to describe whole: `File.describe` is for those.
        """
        return None

    def reading(self, numbers: range) -> None:
        """Does for prefetch what `File.read` does, for files of a lane that the relay serves."""
        return


class Lookup(Protocol):
    """The request that a folder is being made for. Its siblings are the folders beside it."""

    uid: int
    gid: int
    pid: int

    def sibling_uses(self) -> dict[str, float]:
        """Returns when each sibling was last used, by the monotonic clock."""

    def drop_sibling(self, name: str) -> None:
        """Frees a sibling's memory, so that its next use has to make it again."""


CURRENT_LOOKUP = ContextVar[Lookup | None]("lookup", default=None)
"""Set while `Folder.on_demand` runs for a reader."""


@dataclass(frozen=True, slots=True)
class Folder:
    children: Mapping[str, "Node"] = field(default_factory=dict)
    unlisted: Mapping[str, "Node"] = field(default_factory=dict)
    series: Series | None = None
    on_demand: Callable[[str], "Folder | Awaitable[Folder] | None"] | None = None
    """Makes a folder that no listing shows, or raises `BadNameError`. If slow, it is async."""
    links: Links | None = None
    refresh: Callable[[], Awaitable[None]] | None = None
    """Runs before a listing, and before a name is found missing. It may add to `children`."""
    weight: int = 1
    """For a folder that is made on demand: its memory, as a multiple of a small plan's."""
    _refusals: dict[str, str] = field(default_factory=dict, init=False, compare=False)

    async def make_child(self, name: str) -> "Node | None":
        if self.on_demand is None:
            return None
        if name == WHY:
            return Live(lambda: json.dumps(self._refusals, indent=2).encode())
        try:
            made = self.on_demand(name)
            return await made if isinstance(made, Awaitable) else made
        except BadNameError as error:
            self._refusals.pop(name, None)
            self._refusals[name] = str(error)
            if len(self._refusals) > _REFUSALS_KEPT:
                del self._refusals[next(iter(self._refusals))]
            raise


Node = Folder | File | Live | Revised
