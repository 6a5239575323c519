"""Turns the INPUTs of the command line into the inputs that they stand for, in order of name."""

import logging
import os
import re
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path

from mdsfs.convert.inputs.delimited import Delimited
from mdsfs.convert.inputs.kinds import Kinds, may_be_read, stem_of
from mdsfs.convert.inputs.model import Hints, Input, Member
from mdsfs.convert.inputs.mounted import DESCRIPTION, Mounted
from mdsfs.convert.inputs.stored_file import Access, InputFile
from mdsfs.convert.inputs.tokens import FlatTokens, Tokens
from mdsfs.convert.inputs.whole_files import WholeFiles
from mdsfs.dataset.finding import Finder, identities
from mdsfs.errors import UsageError
from mdsfs.options import INDEX_NAME, Options
from mdsfs.plans.hashing import order_of_files
from mdsfs.shards.blocking import Retries
from mdsfs.stores.base import BaseStore, Listing
from mdsfs.stores.file_names import refuse_held_out_among_others, refuse_same_paths, refuse_tables
from mdsfs.stores.urls import Location, locate
from mdsfs.watch.wording import counted

log = logging.getLogger(__name__)

_is_side_file = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog|(md5|sha\d*)sums?|checksums?)(\.(md|txt|rst|cff))?"
    r"|dataset_infos?\.json|thumbs\.db|desktop\.ini|__macosx|__pycache__|.*\.(crc|md5|sha\d*|py)"
    r"|_(success|temporary|(common_)?metadata|(started|committed)_.*)",
    re.IGNORECASE | re.DOTALL,
).fullmatch
"""These are known to hold no records."""


def find_inputs(
    texts: Sequence[str], output: str, options: Options, hints: Hints, *, whole_files: bool
) -> list[Input]:
    """Gives each file once. `output` is a folder to leave out, in case it lies within an input."""
    inputs: list[Input] = []
    seen: dict[str, Member] = {}
    repeats, kinds = 0, None if whole_files else Kinds(hints)
    for text in texts:
        for source in _inputs_of(locate(text), output, options, kinds):
            repeated = {m.identity for m in source.members if m.identity in seen}
            for member in source.members:
                if (first := seen.setdefault(member.identity, member)) is member:
                    continue
                if isinstance(source, Mounted):
                    if first.version != member.version:
                        raise UsageError(
                            f"{first.url!r} and {member.url!r} share a source: mount it only once"
                        )
                elif os.path.basename(first.url) != os.path.basename(member.url):
                    raise UsageError(
                        f"{first.url!r} and {member.url!r} look like two copies of the same "
                        "records: give a pattern that matches only one, or rename one"
                    )
            inputs += without([source], repeated)
            repeats += len(repeated)
    if repeats:
        log.warning("reading once %s that several INPUTs name", counted(repeats, "file"))
    if len(groups := [source for source in inputs if isinstance(source, WholeFiles)]) > 1:
        refuse_same_paths((file.path for group in groups for file in group.files), "INPUT")
    _check_hints(hints, inputs)
    return inputs


def without(inputs: Sequence[Input], identities: Container[str]) -> list[Input]:
    kept: list[Input] = []
    for source in inputs:
        if not any(member.identity in identities for member in source.members):
            kept.append(source)
        elif isinstance(source, WholeFiles) and (
            files := [file for file in source.files if file.identity not in identities]
        ):
            kept.append(WholeFiles(source.name, files))
    return kept


def shuffled(inputs: Sequence[Input]) -> Input:
    """Mixes the files of all inputs, since each is often one class."""
    groups = [source for source in inputs if isinstance(source, WholeFiles)]
    files = [file for group in groups for file in group.files]
    name = " ".join(group.name for group in groups)
    return WholeFiles(name, [files[n] for n in order_of_files(len(files))])


def _check_hints(hints: Hints, inputs: Sequence[Input]) -> None:
    for is_given, kind, use in (
        (hints.tokens, FlatTokens, "--tokens is for flat tokens, with no .idx beside them"),
        (hints.eos is not None, Tokens, "--eos is for --tokenizer, --tokens or Megatron's files"),
        (hints.as_text or hints.quotes, Delimited, "--as-text and --quotes are for CSV and TSV"),
    ):
        if is_given and not any(isinstance(source, kind) for source in inputs):
            raise UsageError(use)


def _inputs_of(
    location: Location, output: str, options: Options, kinds: Kinds | None
) -> list[Input]:
    """Without `kinds`, each file is a record."""
    whole_files = kinds is None
    if location.url == output:
        raise UsageError(f"{output!r} is both an INPUT and the OUTPUT: give a new folder last")
    if location.scheme == "file" and not whole_files:
        folder = Path(location.url)
        if (folder / DESCRIPTION).is_file() and (folder / "rows").is_dir():
            return [Mounted(folder)]
    retries = Retries(options.fetch_timeout)
    # This turns on the stores' quick way to fetch many small files.
    options = replace(options, files=whole_files)
    finder = (Finder if whole_files else _RecordFinder)(options, retries, "INPUT", output)
    location, found = finder.find(location)
    files, access = [], Access(found[0].store.location, options, retries)
    for (path, store, name, info), identity in zip(found, identities(found), strict=True):
        stem = name if whole_files else stem_of(name)
        files.append(InputFile(store, name, path, info, access, identity.removesuffix(name) + stem))
    return kinds.inputs(files) if kinds else [WholeFiles(location.url, files)]


class _RecordFinder(Finder):
    """Finds the files that hold records."""

    opens_zip = False

    def takes(self, name: str) -> bool:
        return not _is_side_file(name)

    def check_folder(self, store: BaseStore, listing: Listing) -> None:
        paths = [f"{name}/" for name in listing.folders]
        if "metadata" in listing.folders:
            paths += [f"metadata/{n}" for n in self._retry(store.below("metadata").listing).files]
        refuse_tables(store.url, paths)

    def check_paths(
        self, url: str, paths: list[str], pattern: Sequence[str], hidden: list[str]
    ) -> None:
        if any(os.path.basename(path) == INDEX_NAME for path in paths):
            raise UsageError(
                f"{url!r} holds an {INDEX_NAME}. If it is a dataset, mount it and convert the "
                "mount. If not, give a pattern that leaves that file out"
            )
        # Spark and Hadoop keep their own files under names that begin with an underscore.
        asks_for_those = any(part.startswith("_") for part in pattern)
        others = [
            path
            for path in paths
            if not may_be_read(os.path.basename(path))
            or ("/_" in f"/{path}" and not asks_for_those)
        ]
        if others == paths:
            raise UsageError(
                f"{url!r} has no file of records, such as .jsonl, .parquet, .csv or .tar: "
                "add --files to make a sample of each file"
            )
        self.refuse_left_out(url, hidden + others, "'*.jsonl'")
        records = [path for path in paths if os.path.basename(path) != "dataset_dict.json"]
        refuse_held_out_among_others(url, records, "INPUT")
