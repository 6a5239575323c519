"""The index in OUTPUT, with what convert records in it under the key `mdsfs`.

This is a stored format: docs/formats.md describes it.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import zstandard
from msgspec.structs import replace

from mdsfs.convert.inputs.model import Input, Member, digest
from mdsfs.convert.output_folder import OutputFolder
from mdsfs.convert.settings import Settings
from mdsfs.convert.shards import encodings_of
from mdsfs.errors import MissingError
from mdsfs.formats import facts
from mdsfs.formats.facts import Facts, Origin, ScanTotals, TokenizerFacts
from mdsfs.formats.index import parse_index
from mdsfs.options import INDEX_NAME
from mdsfs.scan.beside_index import Contents, add_up, stated_totals
from mdsfs.scan.file_format import ScanError

Entry = dict[str, Any]

_SHARD_OF_VERSION_1 = re.compile(r"shard\.(\d{5,})\.\d{5,}\.mds(?:\.zstd)?")


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """What a conversion is. It lies in a file of its own from before the first shard."""

    version: int = 2
    command: str
    """A hash of the arguments that decide the result, which tells one conversion from another."""
    inputs: str
    """A hash of the versions of the input files and of --map's module."""
    tokenizer: str
    """A hash of its file."""
    settings: Settings = Settings()
    first_section: int = 0
    """Version 1 numbered the sections on from those of the dataset."""


class Finished(Manifest, frozen=True, kw_only=True):
    id: str
    members: str
    """The file that lists the input files, as `members_file` makes it."""
    samples: int
    records: dict[str, int]
    """As in `Counts`. It is empty if version 1 began the conversion."""


class About(Facts, frozen=True):
    conversions: tuple[Finished, ...] = ()


@dataclass(frozen=True)
class Addition:
    """What a conversion adds to the index."""

    shards: Sequence[Entry]
    types: Mapping[str, str]
    absent_booleans: Sequence[set[str]]
    """For each shard, the columns that have some."""
    origins: Sequence[Origin]
    records: dict[str, int]
    tokenizer: TokenizerFacts | None
    made_from: tuple[str, ...] | None


class Published:
    """The index as it was at one moment. `content` is None if there was none."""

    def __init__(self, folder: OutputFolder) -> None:
        self._folder, self.content = folder, folder.read(INDEX_NAME)
        try:
            self.index: dict[str, Any] = {"shards": [], "version": 2}
            if self.content is not None:
                self.index = json.loads(self.content)
            self.shards: list[Entry] = self.index["shards"]
            if any(shard["format"] != "mds" for shard in self.shards) or self.index["version"] != 2:
                raise ValueError
            self.names = {shard["raw_data"]["basename"] for shard in self.shards}
            if self.index.get("mdsfs", {}).get("version", facts.VERSION) != facts.VERSION:
                raise folder.refusal("was written by a later release of mdsfs", "upgrade this one")
            self.about = msgspec.convert(self.index.get("mdsfs", {}), About)
        except (ValueError, KeyError, TypeError, AttributeError, msgspec.ValidationError):
            raise folder.refusal(
                f"holds an {INDEX_NAME} that is not MDS", "give a new folder"
            ) from None
        self.conversions = {finished.id: finished for finished in self.about.conversions}
        self._last_section = max(map(section_in_version_1, self.names), default=-1)

    @cached_property
    def types(self) -> dict[str, str]:
        """The true encoding of each column."""
        stored = {name: e for shard in self.shards for name, e in encodings_of(shard).items()}
        return stored | self.about.columns

    def complete_columns(self) -> set[str]:
        """Those that have a value in every sample."""
        lists = {tuple(shard["column_names"]) for shard in self.shards}
        return {name for name in self.types if all(name in names for names in lists)} - {
            *self.about.columns
        }

    def has(self, conversion: str, manifest: Manifest) -> bool:
        by_version_1 = manifest.version == 1 and manifest.first_section <= self._last_section
        return conversion in self.conversions or by_version_1

    def members(self) -> dict[str, str]:
        """The `hashes_of` each input file that is recorded."""
        found: dict[str, str] = {}
        for finished in self.about.conversions:
            if (content := self._folder.read(finished.members)) is None:
                raise self._folder.refusal(
                    f"lacks {finished.members}, which lists its inputs", "copy that file too"
                )
            found |= dict(line.split() for line in content.decode().splitlines())
        return found

    def extended(
        self, finished: Finished, added: Addition, scans: Sequence[str], records: Contents
    ) -> bytes:
        """The next index. Raises `DatasetError` if it would not mount.

        `records` are those of the new shards, in the last of `scans`.
        """
        earlier, total = self.about.inputs, sum(shard["samples"] for shard in self.shards)
        if sum(origin.samples for origin in earlier) != total:
            earlier = (Origin(None, total),)
        stored = {item for shard in added.shards for item in encodings_of(shard).items()}
        differing = {name: added.types[name] for name, e in stored if e != added.types[name]}
        absent = {name: list(shards) for name, shards in self.about.absent_booleans.items()}
        for number, names in enumerate(added.absent_booleans, len(self.shards)):
            for name in names:
                absent.setdefault(name, []).append(number)
        about = About(
            revision=1 if self.content is None else self.about.revision + 1,
            tokenizer=self.about.tokenizer if self.shards else added.tokenizer,
            columns=self.about.columns | differing,
            absent_booleans=absent,
            made_from=None if self.shards else added.made_from,
            inputs=(*earlier, *added.origins),
            scans=tuple(dict.fromkeys([*self.about.scans, *scans])),
            conversions=(*self.about.conversions, finished),
        )

        def encoded(about: About) -> bytes:
            changed = {"shards": [*self.shards, *added.shards], "mdsfs": msgspec.to_builtins(about)}
            return json.dumps(self.index | changed, sort_keys=True).encode()

        index = parse_index(encoded(about), {})
        before = stated_totals(parse_index(self.content, {})) if self.content else None
        # Earlier shards may have no totals. A mount then reads their records, if they have any.
        with suppress(ScanError):
            files = {about.scans.index(scans[-1]): records}
            about = replace(about, totals=add_up(index, files, before or ScanTotals()))
        return encoded(about)


def raw_shard(entry: Entry, folder: OutputFolder) -> bytes:
    name = (entry["zip_data"] or entry["raw_data"])["basename"]
    if (content := folder.read(name)) is None:
        raise MissingError(f"{folder.url}/{name} is gone: run this command again")
    return zstandard.decompress(content) if entry["zip_data"] else content


def section_in_version_1(shard: str) -> int:
    """Returns -1 for any other name."""
    return int(found[1]) if (found := _SHARD_OF_VERSION_1.fullmatch(shard)) else -1


def hashes_of(member: Member) -> tuple[str, str]:
    return digest(member.identity), digest(member.version)


def members_file(inputs: Iterable[Input]) -> bytes:
    members = (member for source in inputs for member in source.members)
    return "".join("{} {}\n".format(*hashes_of(member)) for member in members).encode()
