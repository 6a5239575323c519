"""The receipts of an unfinished conversion, by which any run on any machine can go on with it.

This is a stored format: docs/formats.md describes it.

    SECTION.NUMBER.PARENT.HASH[.last|.empty]     a frame of `Receipt`, then the shard's scan record
    SECTION.NUMBER.VERSION[.last|.empty]         the same in version 1

HASH covers PARENT and the shard, and is in the shard's name too, so a name never gets other bytes.
PARENT is the HASH before it, or else the section's version. Two runs of one section, whose --map
gives them different samples, thus leave two chains of receipts, and either chain is complete alone.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import msgspec

from mdsfs.convert.booleans import Held
from mdsfs.convert.inputs.model import digest
from mdsfs.convert.output_folder import NOTES, OutputFolder
from mdsfs.convert.sections import Unchecked
from mdsfs.convert.shards import Counts, FullShard, Position, ShardFormat
from mdsfs.errors import MissingError
from mdsfs.formats.encodings.arrays import reader_of
from mdsfs.scan.file_format import ScanError, ScanFile, json_frame

_LAST, _EMPTY = ".last", ".empty"
_NO_PARENT = "0" * 16
_NAME = re.compile(r"(\d+)\.(\d+)\.([0-9a-f]{16})(?:\.([0-9a-f]{16}))?(\.last|\.empty|)")


class Receipt(msgspec.Struct, frozen=True):
    entry: dict[str, Any] | None
    """The shard's entry in the index, or None for a section that gave no sample."""
    following: Position | None
    counts: Counts | None = None
    """Version 1 has none."""
    types: dict[str, str] = {}
    """The true encoding of each column, where the entry does not give it."""
    held: Held = {}
    unchecked: Unchecked | None = None
    """Runs read ahead differently, so this can differ under one name. Each run's is valid."""


@dataclass(frozen=True)
class Link:
    """What a receipt's name tells."""

    name: str
    number: int
    parent: str
    hash: str
    shard: str | None
    """Its name without the compression's ending."""
    is_last: bool


Chain = list[Link]


def is_whole(chain: Chain) -> bool:
    return bool(chain) and chain[-1].is_last


class Receipts:
    def __init__(self, folder: OutputFolder, conversion: str) -> None:
        self._folder = folder
        self.path = f"{NOTES}/{conversion}"

    def links(self) -> list[Link]:
        found = filter(None, map(_NAME.fullmatch, sorted(self._folder.names(self.path))))
        return list(map(_link, found))

    def chains(self, versions: Sequence[str]) -> list[Chain]:
        """For each section, the chain that has come furthest. Every run chooses the same."""
        links = self.links()
        stored = {name.removesuffix(".zstd") for name in self._folder.names()}
        children = defaultdict(list)
        for link in links:
            if link.shard is None or link.shard in stored:
                children[link.parent].append(link)

        def furthest(version: str) -> Chain:
            chains: list[Chain] = [[]]
            while not any(map(is_whole, chains)) and (
                longer := [[*c, n] for c in chains for n in children[c[-1].hash if c else version]]
            ):
                chains = longer
            return max(chains, key=is_whole)

        return list(map(furthest, versions))

    def add(
        self, shard: FullShard, format: ShardFormat, section: int, number: int, before: Future[str]
    ) -> str:
        """Stores a shard once the one `before` it is stored, and returns its HASH."""
        place = f"{section:05d}.{number:05d}"
        content, entry, record, ending = None, None, b"", _EMPTY
        types: dict[str, str] = {}
        held: Held = {}
        if shard.samples:
            content, entry, types, record, held = format.finish(shard)
            ending = "" if shard.following else _LAST
        parent = before.result()
        hashed = digest([parent, entry, shard.following])
        if entry:
            for key, suffix in ("raw_data", ""), ("zip_data", ".zstd"):
                if entry[key]:
                    entry[key]["basename"] = name = f"shard.{place}.{hashed}.mds{suffix}"
        # The receipt comes first, so that `remove` finds every shard.
        receipt = json_frame(
            Receipt(entry, shard.following, shard.counts, types, held, shard.unchecked)
        )
        self._folder.create(f"{self.path}/{place}.{parent}.{hashed}{ending}", receipt + record)
        if content:
            self._folder.create(name, content)
        shard.release()
        return hashed

    def read(self, link: Link) -> tuple[Receipt, bytes]:
        """Returns the receipt and the scan record."""
        path = f"{self.path}/{link.name}"
        if (content := self._folder.read(path)) == b"" and link.shard is None:
            return Receipt(None, None), b""  # As version 1 wrote it.
        try:
            receipt, end = ScanFile(reader_of(content or b""), len(content or b"")).decode(
                0, Receipt
            )
        except ScanError:
            raise MissingError(f"{self._folder.url}/{path} is damaged: remove it") from None
        return receipt, (content or b"")[end:]

    def disown(self, section: int) -> None:
        """Makes every run convert a section again, since its shards may be wrong.

        Another run may yet publish them, so a receipt that no chain leads to stays for `remove`.
        """
        place = f"{section:05d}."
        for link in self.links():
            if link.name.startswith(place) and link.parent != _NO_PARENT:
                kept = f"{place}{link.number:05d}.{_NO_PARENT}.{link.hash}"
                self._folder.create(f"{self.path}/{kept}", b"")
                self._folder.remove([f"{self.path}/{link.name}"])

    def remove(self, published: Collection[str]) -> None:
        """Also removes the shards of changed inputs and of other chains."""
        if names := self._folder.names(self.path):
            links = map(_link, filter(None, map(_NAME.fullmatch, names)))
            unused = {link.shard for link in links}.difference(published)
            self._folder.remove(
                n for n in self._folder.names() if n.removesuffix(".zstd") in unused
            )
            self._folder.remove(f"{self.path}/{name}" for name in names)
        self._folder.remove_if_empty(self.path)


def _link(found: re.Match[str]) -> Link:
    section, number, parent, hashed, ending = found.groups()
    shard = f"shard.{section}.{number}.{hashed}.mds"
    if not hashed:
        version, shard = parent, f"shard.{section}.{number}.mds"
        parent = digest([version, int(number) - 1]) if int(number) else version
        hashed = digest([version, int(number)])
    return Link(
        found[0], int(number), parent, hashed, shard * (ending != _EMPTY) or None, bool(ending)
    )
