"""Decides whether a conversion may write OUTPUT, and adds its result to the index exactly once.

Any number of runs may be at work, and any may be slow or killed. Every file but the index is named
for its content, and the index is replaced only if it is still the one that was read. A conversion
removes only files of its own, and only once the index has it.
"""

import json
import logging
import posixpath
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import IO, Any

import msgspec
import xxhash
from msgspec.structs import asdict, replace

from mdsfs.convert.inputs.model import Input, Member, digest
from mdsfs.convert.inputs.stored_file import InputFile
from mdsfs.convert.output_folder import NOTES, OutputFolder
from mdsfs.convert.published import (
    Addition,
    Finished,
    Manifest,
    Published,
    hashes_of,
    members_file,
    section_in_version_1,
)
from mdsfs.convert.receipts import Receipts
from mdsfs.errors import DeniedError, UsageError
from mdsfs.formats.facts import TokenizerFacts
from mdsfs.options import INDEX_NAME
from mdsfs.plans.packing_defaults import LOSS_COLUMNS
from mdsfs.scan import beside_index
from mdsfs.scan.file_format import ScanFile

log = logging.getLogger(__name__)

_MANIFEST = re.compile(r"(\d+)\.json")
_BESIDE_INDEX = re.compile(r"index\.(\d+)\.[0-9a-f]{16}\.mdsfs-(scan|inputs)")
_MAX_SEARCH = 1_000_000


class State:
    def __init__(self, folder: OutputFolder, command: str, *, append: bool, in_parts: bool) -> None:
        """Refuses a folder that is not this conversion's to write. It writes nothing yet."""
        self._folder, self._command, self._append = folder, command, append
        # Other runs may be at work. If we see a shard of theirs, we will see its manifest too.
        names = folder.names() - {NOTES, "lost+found"}
        listed = [found[1] for found in map(_MANIFEST.fullmatch, folder.names(NOTES)) if found]
        self.dataset = dataset = Published(folder)
        manifests = {id: self._read_manifest(id) for id in listed if id not in dataset.conversions}
        self._finished: dict[str, Manifest] = {
            id: manifests.pop(id) for id in sorted(manifests) if dataset.has(id, manifests[id])
        } | dataset.conversions
        self._same = {id: m for id, m in self._finished.items() if m.command == command}
        # One command can append again and again, as its pattern matches more files. The name is
        # in decimal so that release 0.3.0 reads the manifest, and refuses to add to the dataset.
        self.id = f"{int(digest([command, len(self._same)]), 16):020d}"
        self.id = next((id for id, m in manifests.items() if m.command == command), self.id)
        self.receipts = Receipts(folder, self.id)
        folder.scratch = self.receipts.path
        self.has_unrecorded = False
        """Whether `known` could not find the inputs of a conversion of version 1."""
        self._found = manifests.pop(self.id, None)
        self.begun = self._found if self._found and self.receipts.links() else None
        """This conversion's manifest, if it has stored anything."""
        self._has_scan_of_version_1 = beside_index.NAME in names and bool(dataset.shards)

        if self._same and not append:
            self.begun = next(iter(self._same.values()))
        elif dataset.content is not None and not append:
            raise self._holds_a_dataset()
        elif dataset.content is None:
            if listed:
                names = {name for name in names if not _is_ours(name)}
            if names:
                raise folder.refusal(f"holds {min(names)!r}", "give a new or an empty folder")
        # Parts that were given different commands would wait for each other for ever.
        if not (self._found or self._same) and (in_parts or not append):
            for other in manifests:
                if Receipts(folder, other).links():
                    undo = f"remove {NOTES}/{other}*" if dataset.shards else "remove the folder"
                    raise folder.refusal(
                        "holds an unfinished conversion with other arguments",
                        f"run that command again to finish it, or {undo}",
                    )

    @property
    def is_of_version_1(self) -> bool:
        return bool(self.begun and self.begun.version == 1)

    def fixed_settings(self) -> dict[str, Any]:
        fixed = asdict(self.begun.settings) if self.begun else {}
        if fixed.get("special_tokens", "") is None:
            del fixed["special_tokens"]
        if self.dataset.shards and self._append:
            stored = self.dataset.about.tokenizer
            fixed |= {"bos": stored and stored.bos, "eos": stored and stored.eos}
        return fixed

    def usual_settings(self) -> dict[str, Any]:
        """Those of the conversion that began the dataset."""
        for first in self._finished.values():
            chosen = first.settings.special_tokens if first.version > 1 else None
            return {"order": first.settings.order, "special_tokens": chosen}
        return {}

    def known(self, inputs: Sequence[Input], map_version: str) -> set[str]:
        """The identities of the input files that --append passes over. Refuses a changed one."""
        if not self._append:
            return set()
        known = self._recorded([member for source in inputs for member in source.members])
        for id, manifest in self._finished.items():
            if id not in self.dataset.conversions:
                run = _inputs_with_digest(inputs, map_version, manifest.inputs)
                if id in self._same and not run:
                    raise self._changed_since()
                self.has_unrecorded |= not run
                known |= {member.identity for source in run for member in source.members}
        return known

    def adopt(self, wanted: Manifest) -> bool:
        """Returns whether the dataset has this conversion already."""
        self.manifest = wanted
        if self._same and not self._append:
            if not any(_same_result(wanted, finished) for finished in self._same.values()):
                raise self._changed_since()
            return True
        if self.begun and self.is_of_version_1:
            self.manifest = replace(self.begun, inputs=wanted.inputs)
        return False

    def check_fits(self, encodings: Mapping[str, str], tokenizer: TokenizerFacts | None) -> None:
        """Refuses samples that would make the dataset untrue to what it says of itself."""
        if not self.dataset.shards:
            return
        for name, theirs in self.dataset.types.items():
            if encodings.get(name, theirs) != theirs:
                raise self._folder.refusal(
                    f"now has the column {name!r} as {theirs}, not {encodings[name]}",
                    "run this command again",
                )
        if added := (encodings.keys() - self.dataset.types.keys()) & set(LOSS_COLUMNS):
            raise self._folder.refusal(
                f"has no column {min(added)!r}, so it could not be packed with the new samples",
                "convert into a new folder",
            )
        finished = *self._finished.values(), *self.dataset.conversions.values()
        files = {manifest.tokenizer for manifest in (*finished, self.manifest)} - {""}
        stored = self.dataset.about.tokenizer
        if stored:
            fits = tokenizer and replace(tokenizer, name=stored.name) == stored
        else:
            fits = not tokenizer or tokenizer == tokenizer.without_ends()
        if self.manifest.tokenizer and len(files) > 1:
            raise self._folder.refusal(
                "was made with another tokenizer", "convert into a new folder"
            )
        if not fits:
            raise self._folder.refusal(
                f"has tokens {_described(stored)}, but the inputs give tokens "
                + _described(tokenizer),
                "convert into a new folder, and mount both",
            )

    def begin(self) -> None:
        if self._found != self.manifest:
            if self.begun and self.begun.inputs != self.manifest.inputs:
                log.warning("the inputs have changed since the last run: converting those again")
            self._folder.write(f"{self.receipts.path}.json", msgspec.json.encode(self.manifest))

    def check_finished(self) -> bool:
        """Looks whether another run of this command has written the index in the meantime."""
        self.dataset = Published(self._folder)
        finished = self.dataset.conversions.get(self.id)
        if finished and not _same_result(finished, self.manifest):
            raise self._folder.refusal(
                "has just been finished by a run that found other inputs or settings",
                "run this command again, with --append",
            )
        return self.dataset.has(self.id, self.manifest)

    def publish(
        self, inputs: Sequence[Input], added: Addition, scan: tuple[IO[bytes], str]
    ) -> None:
        """Writes what lies beside the index, and then the index. `scan` comes with its hash."""
        members = members_file(inputs)
        scan_name = f"index.{self.id}.{scan[1]}.mdsfs-scan"
        finished = Finished(
            **asdict(self.manifest),
            id=self.id,
            members=f"index.{self.id}.{xxhash.xxh3_64_hexdigest(members)}.mdsfs-inputs",
            samples=sum(shard["samples"] for shard in added.shards),
            records=added.records,
        )
        scans = [beside_index.NAME] * self._has_scan_of_version_1 + [scan_name]
        scan[0].flush()
        contents = beside_index.Contents.of(ScanFile.of(scan[0], beside_index.MAGIC))
        self._folder.create(scan_name, scan[0])
        self._folder.create(finished.members, members)
        while not self.check_finished():
            old = self.dataset.content
            if old is not None and not self._append:
                raise self._holds_a_dataset()
            if self._recorded([member for source in inputs for member in source.members]):
                raise self._folder.refusal(
                    "has just been given some of these inputs by another run",
                    "run this command again, to add the rest",
                )
            self.check_fits(added.types, added.tokenizer)
            new = self.dataset.extended(finished, added, scans, contents)
            if old is not None:
                self._folder.create(kept := f"index.{self.dataset.about.revision}.json", old)
                if self._folder.read(kept) != old:
                    raise self._folder.refusal(
                        f"holds a {kept} that is not a copy of {INDEX_NAME}", "rename it"
                    )
            self._folder.replace(INDEX_NAME, old, new)

    def discard(self) -> None:
        """Removes the shards of this conversion, which every run of it will refuse to publish."""
        if not self.check_finished():
            self.receipts.remove(self.dataset.names)

    def clean_up(self) -> None:
        """Removes what the finished conversions of this command no longer need."""
        about = self.dataset.about
        ours = self._same | {c.id: c for c in about.conversions if c.command == self._command}
        used = {*self.dataset.names, *about.scans, *(c.members for c in about.conversions)}
        firsts = [manifest.first_section for manifest in ours.values() if manifest.version == 1]

        def is_unused(name: str) -> bool:
            if found := _BESIDE_INDEX.fullmatch(name):
                return found[1] in ours and name not in used
            # Version 1 wrote a shard before its receipt, and had one conversion at a time.
            is_late = self.id in ours and any(section_in_version_1(name) >= n for n in firsts)
            return is_late and name.removesuffix(".zstd") not in used

        try:
            self._folder.remove(filter(is_unused, self._folder.names()))
            for id in list(ours)[-1:]:
                Receipts(self._folder, id).remove(self.dataset.names)
        except (DeniedError, OSError) as error:
            log.warning("files that are no longer needed cannot be removed: %s", error)

    def _recorded(self, members: Sequence[Member]) -> set[str]:
        known: set[str] = set()
        recorded = self.dataset.members()
        versions = set(recorded.values())
        names = {posixpath.basename(origin.url or "") for origin in self.dataset.about.inputs}
        for member in members if recorded else ():
            identity, version = hashes_of(member)
            was_moved = version in versions and posixpath.basename(member.url) in names
            if identity not in recorded and was_moved and isinstance(member, InputFile):
                raise self._folder.refusal(
                    f"has the samples of a file with the name, size and version of {member.url!r}",
                    "leave it out if it has only moved, or else rename it",
                )
            if recorded.get(identity, version) != version:
                raise self._folder.refusal(
                    f"has the samples of {member.url!r} already, but that has changed since, or "
                    "is another copy",
                    "give only the new data, under a new name, or convert into a new folder",
                )
            if identity in recorded:
                known.add(member.identity)
        return known

    def _read_manifest(self, id: str) -> Manifest:
        try:
            fields = json.loads(self._folder.read(f"{NOTES}/{id}.json") or b"")
            if fields["version"] not in (1, 2):
                raise self._folder.refusal(
                    "was written by a later release of mdsfs", "upgrade this one"
                )
            return msgspec.convert(fields, Manifest)
        except (ValueError, KeyError, TypeError, msgspec.ValidationError):
            raise self._folder.refusal(
                f"has a damaged {NOTES}/{id}.json", "give a new folder"
            ) from None

    def _holds_a_dataset(self) -> UsageError:
        return self._folder.refusal(
            "holds a dataset", "give a new folder, or add to it with --append"
        )

    def _changed_since(self) -> UsageError:
        return self._folder.refusal(
            "was made from these inputs, but they, --map or the options have changed since",
            "convert into a new folder, or --append only the new files",
        )


def inputs_digest(inputs: Sequence[Input], map_version: str) -> str:
    return deque(_digests(map(_pair, inputs), map_version), maxlen=1)[0]


def _pair(source: Input) -> bytes:
    return json.dumps([source.name, source.version]).encode()


def _digests(pairs: Iterable[bytes], map_version: str) -> Iterator[str]:
    """Hashes the JSON of `[map_version, pairs]`, with no pair, with the first, and so on."""
    begun = xxhash.xxh3_64(f"[{json.dumps(map_version)}, [".encode())
    for number, pair in enumerate(chain([b""], pairs)):
        begun.update(b", " * (number > 1) + pair)
        (whole := begun.copy()).update(b"]]")
        yield whole.hexdigest()


def _inputs_with_digest(inputs: Sequence[Input], map_version: str, wanted: str) -> Sequence[Input]:
    """Finds the inputs that have this `inputs_digest`, which is all that version 1 recorded.

    It tries each run of consecutive inputs, and then all but the newest few.
    """
    pairs = list(map(_pair, inputs))
    for start in range(min(len(pairs), 1 + _MAX_SEARCH // len(pairs))):
        for stop, found in enumerate(_digests(pairs[start:], map_version), start):
            if found == wanted:
                return inputs[start:stop]
    files = [m for source in inputs for m in source.members[:1] if isinstance(m, InputFile)]
    times = {file.url: file.info.modified or 0 for file in files}
    for newest in sorted(set(times.values()), reverse=True)[: _MAX_SEARCH // 10 // len(inputs)]:
        older = [source for source in inputs if times.get(source.name, 0) < newest]
        if inputs_digest(older, map_version) == wanted:
            return older
    return []


def _same_result(one: Manifest, other: Manifest) -> bool:
    return (one.inputs, one.settings.effect) == (other.inputs, other.settings.effect)


def _is_ours(name: str) -> bool:
    beside = name == beside_index.NAME or _BESIDE_INDEX.fullmatch(name)
    return bool(beside or beside_index.SHARD_NAME.fullmatch(name))


def _described(tokenizer: TokenizerFacts | None) -> str:
    if not tokenizer:
        return "of an unknown tokenizer"
    return f"of {tokenizer.name!r} with bos {tokenizer.bos} and eos {tokenizer.eos}"
