"""One shard that is being looked for, and the rules on which version of it will do."""

from dataclasses import dataclass, field, replace

from mdsfs.cache.doubts import Doubts
from mdsfs.cache.files import HeldFile
from mdsfs.cache.folder import CacheFolder
from mdsfs.dataset.joined import Dataset
from mdsfs.errors import ChangedError, DamagedError
from mdsfs.shards.retry import Patience
from mdsfs.shards.shard import FileShard
from mdsfs.shards.tables import Tables
from mdsfs.stores.model import Guard, Stamp, Store
from mdsfs.watch.trace import Trace


@dataclass(frozen=True, slots=True)
class Known:
    """The version of a shard that this process serves, and will serve until it ends."""

    form: int
    tag: str
    xxh3: str = ""
    checked: tuple[int, int, int] | None = None
    """The identity of the file that was found sound."""


@dataclass(slots=True)
class Holdings:
    """What all of a process's targets have in common."""

    dataset: Dataset
    folder: CacheFolder
    trace: Trace
    tables: Tables = field(default_factory=Tables)
    known: dict[int, Known] = field(default_factory=dict)
    raw_sizes: dict[int, int] = field(default_factory=dict)
    """As last seen, of shards whose index gives only an estimate."""
    doubts: Doubts = field(init=False)

    def __post_init__(self) -> None:
        self.doubts = Doubts(self.folder)

    def stem(self, number: int) -> str:
        """A shard's name in the cache. The index's own names never reach the disk."""
        source, within = self.dataset.within_source(number)
        return f"{source.version}-{within:06d}"


class Target:
    def __init__(
        self, held: Holdings, number: int, scanned_tag: str | None, patience: Patience
    ) -> None:
        self.held = held
        self.number = number
        self.scanned_tag = scanned_tag
        self.patience = patience
        self.source = held.dataset.source_of(number)
        self.entry = held.dataset.entry(number)
        if number in held.raw_sizes:
            self.learn_size(held.raw_sizes[number])
        self.stem = held.stem(number)
        self.name = self.stem + ".shard"
        self.passed_over: tuple[int, int, int] | None = None
        """The identity of a cached file that holds another version."""
        self._steps = 0

    @property
    def store(self) -> Store:
        assert self.source.store is not None, "nothing asks the store under --offline"
        return self.source.store

    @property
    def known(self) -> Known | None:
        return self.held.known.get(self.number)

    def remember(self, known: Known) -> None:
        self.held.known[self.number] = known

    def learn_size(self, raw_size: int) -> None:
        self.held.raw_sizes[self.number] = raw_size
        self.entry = replace(self.entry, raw_size=raw_size)

    def url(self, form: int = 0) -> str:
        return f"{self.source.url}/{self.entry.forms[form].name}"

    def guard(self, form: int) -> Guard:
        known = self.known
        return Guard(self.source.not_after, known.tag if known and known.form == form else "")

    def check_stamp(self, form: int, stamp: Stamp) -> None:
        self.check_size(form, stamp.size)
        if self.scanned_tag not in (None, stamp.tag):
            raise ChangedError(
                f"{self.url(form)!r} is not the file that was scanned. Run `mdsfs scan` again."
            )

    def check_size(self, form: int, size: int | None) -> None:
        expected = self.entry.forms[form].size
        if size is not None and expected is not None and size != expected:
            raise DamagedError(
                f"{self.url(form)!r} has {size:,} bytes, but the index says {expected:,}"
            )

    def step(self) -> None:
        """Checking a large file is progress too."""
        self._steps += 1
        if self._steps % 32 == 0:
            self.patience.moved()

    def opened(self, file: HeldFile, tag: str, *, cached: bool, prompt: bool = True) -> FileShard:
        tables = self.held.tables
        return FileShard(self.number, self.entry, tag, tables, file, cached=cached, prompt=prompt)
