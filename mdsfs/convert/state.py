"""What a conversion keeps in OUTPUT, so that any run on any machine can go on with it.

This is a stored format, of version 1: docs/convert.md describes it.

    shard.SECTION.NUMBER.mds[.zstd]
    .mdsfs-convert/FIRST.json     a `Manifest` for each conversion, named for its first section
    .mdsfs-convert/FIRST/SECTION.NUMBER.VERSION[.last|.empty]     a receipt for each shard

A receipt is written after its shard, and is a frame of `Receipt` and then the shard's scan record.
Its name tells all that a run needs to see what is left to do. Receipts go once the index is there.
"""

import json
import logging
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any

import msgspec

from mdsfs.convert.output_folder import OutputFolder
from mdsfs.convert.shards import Position
from mdsfs.errors import DatasetError, DeniedError, MissingError, UsageError
from mdsfs.formats.encodings.arrays import reader_of
from mdsfs.formats.limits import MAX_SHARDS
from mdsfs.formats.model import Schema
from mdsfs.options import INDEX_NAME
from mdsfs.scan import beside_index
from mdsfs.scan.file_format import ScanError, ScanFile, json_frame

log = logging.getLogger(__name__)

VERSION = 1
FOLDER = ".mdsfs-convert"
LAST, EMPTY = ".last", ".empty"

_MANIFEST = re.compile(r"\d+\.json")
_RECEIPT = re.compile(r"(\d+)\.(\d+)\.([0-9a-f]+)(\.last|\.empty|)")

Index = dict[str, Any]


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    command: str
    """A hash of the arguments that decide the result, which tells one conversion from another."""
    inputs: str
    """A hash of the versions of the input files and of --map's module."""
    tokenizer: str
    first_section: int = 0


class Receipt(msgspec.Struct, frozen=True):
    entry: dict[str, Any]
    following: Position | None


@dataclass(frozen=True)
class Done:
    """How far a section has come."""

    receipts: list[str]
    is_whole: bool


def shard_name(section: int, number: int) -> str:
    return f"shard.{section:05d}.{number:05d}.mds"


def _sections_of(names: Iterable[str]) -> set[int]:
    return {int(found[1]) for name in names if (found := beside_index.SHARD_NAME.fullmatch(name))}


def _shard_names(index: Index | None) -> list[str]:
    return [shard["raw_data"]["basename"] for shard in index["shards"]] if index else []


class State:
    """Sections are numbered from 0 in the methods' arguments, and from FIRST in the folder."""

    def __init__(self, folder: OutputFolder, wanted: Manifest, *, append: bool) -> None:
        """Refuses a folder that is not this conversion's to write. It writes nothing yet."""
        self._folder, self._append = folder, append
        # Other parts may be at work. If we see a shard of theirs, we will see its manifest too.
        names = folder.names() - {FOLDER, "lost+found"}
        manifests = [self._manifest(n) for n in folder.names(FOLDER) if _MANIFEST.fullmatch(n)]
        self.index = self._read_index()
        indexed = _sections_of(_shard_names(self.index))
        finished = [m for m in manifests if m.first_section <= max(indexed, default=-1)]
        begun = next((m for m in manifests if m not in finished), None)
        ours = next((m for m in manifests if m.command == wanted.command), None)
        first = 1 + max(indexed | _sections_of(names), default=-1)
        if earlier := ours or begun:
            first = earlier.first_section
        self.manifest = msgspec.structs.replace(wanted, first_section=first)
        self._receipts = f"{FOLDER}/{first:05d}"
        self._found = ours
        self.is_finished = ours in finished
        if self.is_finished:
            if ours != self.manifest:
                raise self._refusal(
                    "was made from these inputs, but they or --map's module have changed since",
                    "convert into a new folder, or --append only the new files",
                )
            return
        if begun and not ours and max(_sections_of(names), default=-1) >= first:
            undo = f"remove {self._receipts}* and the shards from {shard_name(first, 0)} on"
            remedy = undo if self.index else "remove the folder"
            raise self._refusal(
                "holds an unfinished conversion with other arguments",
                f"run that command again to finish it, or {remedy}",
            )
        if self.index is None:
            if ours:
                names = {n for n in names - {beside_index.NAME} if not _sections_of([n])}
            if names:
                raise self._refusal(f"holds {min(names)!r}", "give a new or an empty folder")
        elif not append:
            raise self._refusal("holds a dataset", "give a new folder, or add to it with --append")
        elif beside_index.NAME in names and not manifests:
            with tempfile.TemporaryFile() as copy:
                self._copy_earlier_records(copy)  # It refuses a file that is not ours.
        if wanted.tokenizer and {m.tokenizer for m in finished} - {"", wanted.tokenizer}:
            raise self._refusal("was made with another tokenizer", "convert into a new folder")

    def begin(self) -> None:
        if self._found != self.manifest:
            if self._found:
                log.warning("the inputs have changed since the last run: converting those again")
            self._write(f"{self._receipts}.json", msgspec.json.encode(self.manifest))

    def progress(self, versions: Sequence[str], clean: range = range(0)) -> list[Done]:
        """What is done of the sections with these versions.

        Outdated receipts in `clean` are removed, as their shards are about to be written over.
        """
        valid: dict[int, dict[int, str]] = defaultdict(dict)
        outdated = []
        receipts, stored = self._folder.names(self._receipts), self._folder.names()
        for found in filter(None, map(_RECEIPT.fullmatch, receipts)):
            section, number = int(found[1]) - self.manifest.first_section, int(found[2])
            raw = shard_name(int(found[1]), number)
            if section < len(versions) and found[3] == versions[section]:
                if stored & {raw, f"{raw}.zstd"} or found[4] == EMPTY:
                    valid[section][number] = found[0]
            elif section in clean:
                outdated.append(f"{self._receipts}/{found[0]}")
        self._folder.remove(outdated)
        return [_done(valid[section]) for section in range(len(versions))]

    def name_of(self, section: int, number: int) -> str:
        return shard_name(self.manifest.first_section + section, number)

    def add_shard(self, name: str, content: bytes | memoryview) -> None:
        self._check_owner()
        self._write(name, content)

    def add_receipt(
        self, section: int, number: int, version: str, ending: str, content: bytes
    ) -> None:
        section += self.manifest.first_section
        self._write(f"{self._receipts}/{section:05d}.{number:05d}.{version}{ending}", content)

    def read_receipt(self, name: str) -> tuple[Receipt, bytes]:
        """Returns the receipt and the scan record."""
        path = f"{self._receipts}/{name}"
        content = self._folder.read(path) or b""
        try:
            receipt, end = ScanFile(reader_of(content), len(content)).decode(0, Receipt)
        except ScanError:
            raise MissingError(f"{self._folder.url}/{path} is damaged: remove it") from None
        return receipt, content[end:]

    def check_finished(self) -> bool:
        """Looks whether another part has written the index in the meantime."""
        self.index = self._read_index()
        self.is_finished = (
            max(_sections_of(_shard_names(self.index)), default=-1) >= self.manifest.first_section
        )
        return self.is_finished

    def finish(self, done: Sequence[Done], schema: Schema) -> None:
        """Writes what lies beside the index, and then the index."""
        names = [name for one in done for name in one.receipts if not name.endswith(EMPTY)]
        entries = []
        if len(names) + len(_shard_names(self.index)) > MAX_SHARDS:
            raise DatasetError(f"there would be over {MAX_SHARDS:,} shards: raise --shard-size")
        with tempfile.TemporaryFile() as records, ThreadPoolExecutor(self._folder.at_once) as reads:
            recorded: set[str] = set()
            if self._copy_earlier_records(records):
                # A run that ended just before it wrote the index has left our records there too.
                earlier = ScanFile.of(records, beside_index.MAGIC).records(with_frames=False)
                recorded = {record.notes.entry for record in earlier}
            else:
                records.write(beside_index.opening(schema))
            for start in range(0, len(names), 64):
                for receipt, record in reads.map(self.read_receipt, names[start : start + 64]):
                    entries.append(receipt.entry)
                    if receipt.entry["raw_data"]["hashes"][beside_index.HASH] not in recorded:
                        records.write(record)
            self._check_owner()
            unused = self._shards_without(entries)
            if self.check_finished():
                return
            self._folder.remove(unused)
            if self.index and not self._append:
                raise self._refusal(
                    "has been given an index by another program", "give a new folder"
                )
            self._folder.write(beside_index.NAME, records, self._receipts)
        index = self.index or {"shards": [], "version": 2}
        index["shards"] += entries
        self._write(INDEX_NAME, json.dumps(index, sort_keys=True).encode())
        self.index, self.is_finished = index, True

    def clean_up(self) -> None:
        try:
            self._folder.remove_folder(self._receipts)
        except (DeniedError, OSError) as error:
            log.warning("%s is no longer needed, but cannot be removed: %s", self._receipts, error)

    def _write(self, name: str, content: bytes | memoryview) -> None:
        self._folder.write(name, content, self._receipts)

    def _shards_without(self, entries: Sequence[dict[str, Any]]) -> list[str]:
        """The shards that an earlier run made of inputs that have changed since."""
        used = {entry["raw_data"]["basename"] for entry in entries}
        return [
            name
            for name in self._folder.names()
            if max(_sections_of([name]), default=-1) >= self.manifest.first_section
            and name.removesuffix(".zstd") not in used
        ]

    def _check_owner(self) -> None:
        if self._manifest(f"{self.manifest.first_section:05d}.json") != self.manifest:
            raise self._refusal(
                "has been taken over by a run with other arguments or changed inputs",
                "give every part the same command",
            )

    def _copy_earlier_records(self, target: IO[bytes]) -> bool:
        if not (self.index and self._folder.read_into(beside_index.NAME, target)):
            return False
        try:
            target.seek(target.truncate(beside_index.undamaged_size(target)))
        except ScanError as error:
            raise self._refusal(f"has an {beside_index.NAME} that {error}", "remove it") from None
        return True

    def _manifest(self, name: str) -> Manifest:
        try:
            fields = json.loads(self._folder.read(f"{FOLDER}/{name}") or b"")
            if fields["version"] != VERSION:
                raise self._refusal("was written by a later release of mdsfs", "upgrade this one")
            return msgspec.convert(fields, Manifest)
        except (ValueError, KeyError, TypeError, msgspec.ValidationError):
            raise self._refusal(f"has a damaged {FOLDER}/{name}", "give a new folder") from None

    def _read_index(self) -> Index | None:
        if (content := self._folder.read(INDEX_NAME)) is None:
            return None
        try:
            index: Index = json.loads(content)
            if any(shard["format"] != "mds" for shard in index["shards"]) or index["version"] != 2:
                raise ValueError
            _shard_names(index)
        except (ValueError, KeyError, TypeError):
            raise self._refusal(
                f"holds an {INDEX_NAME} that is not MDS", "give a new folder"
            ) from None
        return index

    def _refusal(self, problem: str, remedy: str) -> UsageError:
        return UsageError(f"{self._folder.url} {problem}: {remedy}")


def receipt_bytes(entry: dict[str, Any], following: Position | None, record: bytes) -> bytes:
    return json_frame(Receipt(entry, following)) + record


def _done(receipts: dict[int, str]) -> Done:
    """Only receipts that follow one another from the first count."""
    names: list[str] = []
    while name := receipts.get(len(names)):
        names.append(name)
        if name.endswith((LAST, EMPTY)):
            return Done(names, True)
    return Done(names, False)
