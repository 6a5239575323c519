"""Turns the INPUTs of the command line into the inputs that they stand for, in order of name."""

import logging
import os
import re
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mdsfs.convert.inputs.json_lines import JsonLines
from mdsfs.convert.inputs.model import Input, Member
from mdsfs.convert.inputs.mounted import DESCRIPTION, Mounted
from mdsfs.convert.inputs.stored_file import InputFile
from mdsfs.convert.inputs.whole_files import WholeFiles
from mdsfs.convert.retries import Retries
from mdsfs.errors import DeniedError, MissingError, UsageError
from mdsfs.options import INDEX_NAME, Options
from mdsfs.plans.hashing import derive_key, permute_with_one_key
from mdsfs.stores.base import BaseStore, Listing
from mdsfs.stores.file_names import is_json_lines, is_parquet, refuse_mixed_splits, refuse_tables
from mdsfs.stores.model import FileInfo, Precondition
from mdsfs.stores.sources import open_file, open_folder
from mdsfs.stores.urls import Location, locate
from mdsfs.watch.wording import counted

log = logging.getLogger(__name__)

_WILDCARD = re.compile(r"[*?[]")
_NAMES_SHOWN = 3
_STATS_QUEUED = 1000
_is_hidden_side_file = re.compile(
    r"\.(git\w*|hg|svn|dvc\w*|cache|huggingface|ipynb_checkpoints|mdsfs-convert|DS_Store|keep"
    r"|_.*|.*\.(crc|sw[op]))",
    re.DOTALL,
).fullmatch
_is_side_file = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog|(md5|sha\d*)sums?|checksums?)(\.(md|txt|rst|cff))?"
    r"|dataset_infos?\.json|thumbs\.db|desktop\.ini|__macosx|__pycache__|.*\.(crc|md5|sha\d*|py)"
    r"|_(success|temporary|(common_)?metadata|(started|committed)_.*)",
    re.IGNORECASE | re.DOTALL,
).fullmatch
"""These, and the hidden ones above, are known to hold no records."""
_ENDING = re.compile(r"\.(jsonl?|ndjson|jsonlines|parquet|parq|pq)(\.(gz|zstd?))?$", re.IGNORECASE)


class _Found(NamedTuple):
    path: str
    store: BaseStore
    name: str
    info: FileInfo | None


def find_inputs(
    texts: Sequence[str], output: str, options: Options, *, whole_files: bool
) -> list[Input]:
    """Gives each file once. `output` is a folder to leave out, in case it lies within an input."""
    inputs: list[Input] = []
    seen: dict[str, Member] = {}
    repeats = 0
    for text in texts:
        for source in _inputs_of(locate(text), output, options, whole_files):
            repeated = {m.identity for m in source.members if m.identity in seen}
            for member in source.members:
                first = seen.setdefault(member.identity, member)
                if os.path.basename(first.url) != os.path.basename(member.url) and not isinstance(
                    source, Mounted
                ):
                    raise UsageError(
                        f"{first.url!r} and {member.url!r} look like two copies of the same "
                        "records: give a pattern that matches only one, or rename one"
                    )
            inputs += without([source], repeated)
            repeats += len(repeated)
    if repeats:
        log.warning("reading once %s that several INPUTs name", counted(repeats, "file"))
    return inputs


def without(inputs: Sequence[Input], identities: Container[str]) -> list[Input]:
    kept: list[Input] = []
    for source in inputs:
        if not any(member.identity in identities for member in source.members):
            kept.append(source)
        elif isinstance(source, WholeFiles) and (
            files := [file for file in source.files if file.identity not in identities]
        ):
            kept.append(WholeFiles(source.name, files, source.at_once))
    return kept


def shuffled(inputs: Sequence[Input]) -> Input:
    """Mixes the files of all inputs, since each is often one class. The order may never change."""
    groups = [source for source in inputs if isinstance(source, WholeFiles)]
    files = [file for group in groups for file in group.files]
    order = permute_with_one_key(derive_key("files"), len(files), np.arange(len(files)))
    name = " ".join(group.name for group in groups)
    return WholeFiles(name, [files[n] for n in order.tolist()], groups[0].at_once)


def _inputs_of(location: Location, output: str, options: Options, whole_files: bool) -> list[Input]:
    if location.url == output:
        raise UsageError(f"{output!r} is both an INPUT and the OUTPUT: give a new folder last")
    if location.scheme == "file" and not whole_files:
        folder = Path(location.url)
        if (folder / DESCRIPTION).is_file() and (folder / "rows").is_dir():
            return [Mounted(folder)]
    finder = _Finder(output, options, whole_files)
    named = finder.single_file(location)
    if named and whole_files and named.name.lower().endswith(".zip"):
        location, named = Location("zip", "", (), archive=location), None
    files = finder.described([named] if named else finder.below(location))
    if whole_files:
        return [WholeFiles(location.url, files, options.max_downloads)]
    return [_parquet(f) if is_parquet(f.name) else JsonLines(f) for f in files]


class _Finder:
    def __init__(self, output: str, options: Options, whole_files: bool) -> None:
        self._output, self._options, self._whole_files = output, options, whole_files
        self._hidden: list[str] = []
        """The hidden files and folders that were passed, and may hold data."""
        self._retries = Retries(options.fetch_timeout)
        self._refusal: DeniedError | None = None

    def single_file(self, location: Location) -> _Found | None:
        try:
            store, name = open_file(location, self._options)
            info = self._retries(partial(store.stat, name, Precondition()))
            # Azure, and some tools for S3, mark a folder with an empty object of the same name.
            is_marker = info.size == 0 and any(self._matches(store.below(name), "", ()))
            return None if is_marker else _Found(name, store, name, info)
        except DeniedError as error:
            # S3 denies a missing key to some users, and a folder is a missing key.
            self._refusal = error
        except (MissingError, UsageError):
            pass
        return None

    def below(self, location: Location) -> list[_Found]:
        """The files in a folder or, if there is no folder of that name, those of a pattern."""
        parts = location.parts
        plain = next((n for n, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
        for start in dict.fromkeys([len(parts), plain]):
            store = open_folder(replace(location, parts=parts[:start]), self._options)
            self._hidden.clear()
            if found := {one.path: one for one in self._matches(store, "", parts[start:])}:
                files = [found[path] for path in sorted(found, key=os.fsencode)]
                return self._checked(files, store.url, parts[start:])
        raise self._refusal or MissingError(f"there is no file at {location.url!r}")

    def described(self, found: Sequence[_Found]) -> list[InputFile]:
        # A link to a folder leads to the same files. A link to a file is a file of its own.
        real = cache(lambda url: os.path.realpath(url) if url.startswith("/") else url)

        def describe(one: _Found) -> InputFile:
            info = one.info or self._retries(partial(one.store.stat, one.name, Precondition()))
            stem = one.name if self._whole_files else _ENDING.sub("", one.name)
            identity = f"{real(one.store.url)}/{stem}"
            return InputFile(one.store, one.name, one.path, info, self._retries, identity)

        if all(one.info or one.store.location.scheme == "file" for one in found):
            return list(map(describe, found))
        with ThreadPoolExecutor(self._options.max_downloads) as requests:
            batches = (found[n : n + _STATS_QUEUED] for n in range(0, len(found), _STATS_QUEUED))
            return [file for batch in batches for file in requests.map(describe, batch)]

    def _matches(self, store: BaseStore, path: str, pattern: Sequence[str]) -> Iterator[_Found]:
        """A folder that matches the whole pattern gives every file below it that is not hidden."""
        if store.url == self._output:
            return
        listing = Listing([], {})
        with suppress(MissingError):
            listing = self._retries(store.listing)
        part, *rest = pattern or ["*"]
        if part == "**" and rest:
            yield from self._matches(store, path, rest)
            rest = list(pattern)

        def matches(name: str) -> bool:
            if name == part:
                return True
            if name.startswith(".") and not part.startswith("."):
                self._hidden += [path + name] * (not _is_hidden_side_file(name))
                return False
            return fnmatchcase(name, part) and (self._whole_files or not _is_side_file(name))

        if not self._whole_files:
            self._refuse_table(store, listing)
        for name in filter(matches, listing.folders):
            yield from self._matches(store.below(name), f"{path}{name}/", rest)
        for name in () if rest else filter(matches, listing.files):
            yield _Found(path + name, store, name, listing.files[name])

    def _refuse_table(self, store: BaseStore, listing: Listing) -> None:
        paths = [f"{name}/" for name in listing.folders]
        if "metadata" in listing.folders:
            paths += [f"metadata/{n}" for n in self._retries(store.below("metadata").listing).files]
        refuse_tables(store.url, paths)

    def _checked(self, found: list[_Found], url: str, pattern: Sequence[str]) -> list[_Found]:
        """Refuses a folder or a pattern that has data which would be left out, or merged."""
        paths = [one.path for one in found]
        # A pattern leaves out hidden files on purpose, as it does in a shell.
        left_out = [] if pattern else self._hidden
        remedy = "give a pattern, such as '*'"
        if not self._whole_files:
            if any(one.name == INDEX_NAME for one in found):
                raise UsageError(
                    f"{url!r} holds an {INDEX_NAME}. If it is a dataset, mount it and convert the "
                    "mount. If not, give a pattern that leaves that file out"
                )
            # Spark and Hadoop keep their own files under names that begin with an underscore.
            asks_for_those = any(part.startswith("_") for part in pattern)
            others = [
                path
                for path in paths
                if not (is_parquet(path) or is_json_lines(path))
                or ("/_" in f"/{path}" and not asks_for_those)
            ]
            if others == paths:
                raise UsageError(
                    f"{url!r} has no file that ends in .jsonl or .parquet: "
                    "add --files to make a sample of each file"
                )
            left_out, remedy = left_out + others, "give a pattern, such as '*.jsonl'"
        if left_out:
            names = ", ".join(map(repr, left_out[:_NAMES_SHOWN]))
            raise UsageError(
                f"{url!r} may hold data that would be left out: "
                f"{names + ', ...' * (len(left_out) > _NAMES_SHOWN)}. To convert only the rest, "
                f"{remedy}. To convert these too, name each as its own INPUT"
            )
        if self._whole_files:
            # Only the top folders can be splits. Further down, test_tube.jpg is just a sample.
            paths = sorted({path.partition("/")[0] + "/" for path in paths if "/" in path})
        refuse_mixed_splits(url, paths, "INPUT")
        return found


def _parquet(file: InputFile) -> Input:
    try:
        from mdsfs.convert.inputs.parquet import Parquet
    except ImportError:
        raise UsageError(
            "Parquet needs the extra mdsfs[arrow]: run `pip install pyarrow`"
        ) from None
    return Parquet(file)
