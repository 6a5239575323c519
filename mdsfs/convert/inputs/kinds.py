"""Tells each file's kind by its ending, or else by its first bytes, and makes its input."""

import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from posixpath import dirname
from typing import Any

from mdsfs.convert.inputs.delimited import Delimited
from mdsfs.convert.inputs.json_file import JsonFile
from mdsfs.convert.inputs.model import Hints, Input, RecordError
from mdsfs.convert.inputs.stored_file import InputFile
from mdsfs.convert.inputs.streams import content, is_compressed, peek
from mdsfs.convert.inputs.tokens import FlatTokens, Megatron
from mdsfs.convert.inputs.unread import refuse_unread
from mdsfs.convert.inputs.webdataset import WebDataset
from mdsfs.errors import DatasetError, MissingError, UsageError
from mdsfs.stores.file_names import COMPRESSED
from mdsfs.stores.model import Precondition

_RECORDS = re.compile(
    r"\.(?:(?P<json>jsonl?|ndjson|jsonlines)|(?P<parquet>parquet|parq|pq)|(?P<csv>[ct]sv)"
    rf"|(?P<arrow>arrows?|feather|ipc)|(?P<tar>tar|tgz))(?:{COMPRESSED})?$",
    re.IGNORECASE,
)
_TOKENS = re.compile(r"\.(?:(?P<tokens>bin|npy)|(?P<index>idx))$")
_OTHER_ENDING = re.compile(r"\.[a-z][a-z0-9]{0,9}$", re.IGNORECASE)
_MAGIC = re.compile(
    rb"(?P<parquet>PAR1)|(?P<arrow>ARROW1|\xff{4})|(?P<tar>.{257}ustar)"
    rb"|(?P<json>(?:\s|\xef\xbb\xbf)*(?:{\s*(?:[\"}]|\Z)|\[\s*(?:[{\]]|\Z)|\Z))",
    re.DOTALL,
)


def stem_of(name: str) -> str:
    """Two files with one stem are taken for copies of the same records. Datasets store its hash."""
    return _RECORDS.sub("", name)


def may_be_read(name: str) -> bool:
    """Whether a file in a folder has a known ending, or none."""
    bare = re.sub(f"{COMPRESSED}$", "", name, flags=re.IGNORECASE)
    return bool(_RECORDS.search(name) or _TOKENS.search(name) or not _OTHER_ENDING.search(bare))


class Kinds:
    """Makes the inputs of one command."""

    def __init__(self, hints: Hints) -> None:
        self._hints = hints
        self._first_delimited: Delimited | None = None

    def inputs(self, files: Sequence[InputFile]) -> list[Input]:
        files = _as_saved_to_disk(files)
        by_path = {file.path: file for file in files}
        inputs: list[Input] = []
        with ThreadPoolExecutor(files[0].access.at_once if files else 1) as requests:
            unknown = [file for file in files if not self._kind_by_name(file.name)]
            sniffed = requests.map(_kind_by_content, unknown)
            for file in files:
                kind = self._kind_by_name(file.name) or next(sniffed)
                if kind == "index":
                    if f"{file.path[:-4]}.bin" not in by_path:
                        inputs.append(self._megatron(file))
                elif kind == "tokens":
                    inputs.append(self._tokens(file, by_path.get(f"{file.path[:-4]}.idx")))
                else:
                    inputs.append(self._records(kind, file))
        return inputs

    def _kind_by_name(self, name: str) -> str | None:
        if found := _RECORDS.search(name) or _TOKENS.search(name):
            return found.lastgroup
        return "tokens" if self._hints.tokens else None

    def _records(self, kind: str, file: InputFile) -> Input:
        if kind == "json":
            return JsonFile(file)
        if kind == "tar":
            return WebDataset(file)
        if kind == "csv":
            source = Delimited(file, self._hints, self._first_delimited)
            self._first_delimited = self._first_delimited or source
            return source
        try:
            from mdsfs.convert.inputs.arrow import Arrow
            from mdsfs.convert.inputs.parquet import Parquet
        except ImportError:
            raise UsageError(
                f"{kind.title()} needs the extra mdsfs[arrow]: run `pip install pyarrow`"
            ) from None
        return Parquet(file) if kind == "parquet" else Arrow(file)

    def _megatron(self, index: InputFile) -> Input:
        if not (file := _beside(index, ".bin")):
            raise DatasetError(f"{index.url} has no .bin beside it: give a pattern without it")
        return Megatron(file, index, self._hints)

    def _tokens(self, file: InputFile, index: InputFile | None) -> Input:
        if file.name.endswith(".bin") and (index := index or _beside(file, ".idx")):
            return Megatron(file, index, self._hints)
        if not self._hints.tokens:
            raise UsageError(
                f"{file.url} has no index. If it holds flat tokens, give --tokens DTYPE and "
                "--eos ID. To make a sample of each file, add --files"
            )
        if re.search(f"{COMPRESSED}$", file.name):
            raise DatasetError(f"{file.url} is compressed, which flat tokens may not be: unpack it")
        return FlatTokens(file, self._hints)


def _kind_by_content(file: InputFile) -> str:
    try:
        head, _ = peek(content(file))
    except RecordError as error:
        raise DatasetError(f"{file.url}: {error}.") from None
    kind = found.lastgroup if (found := _MAGIC.match(head)) else None
    if kind and not (kind == "parquet" and is_compressed(file)):
        return kind
    refuse_unread(file.url, head)
    raise DatasetError(
        f"{file.url} is not JSON, Parquet, Arrow or tar. If it is a table, name it .csv or .tsv. "
        "If it holds tokens, give --tokens. To make a sample of each file, add --files"
    )


def _beside(file: InputFile, ending: str) -> InputFile | None:
    """The other file of Megatron's pair, where INPUT names only one."""
    name, path, identity = (text[:-4] + ending for text in (file.name, file.path, file.identity))
    try:
        info = file.access.retries(partial(file.store.stat, name, Precondition()))
    except MissingError:
        return None
    return replace(file, name=name, path=path, info=info, identity=identity)


def _as_saved_to_disk(files: Sequence[InputFile]) -> Sequence[InputFile]:
    """Of a folder from `save_to_disk`, takes the files that its state.json names, in its order.

    Its other Arrow files are the caches of later calls of `map` and `shuffle`.
    """
    with_arrow = {dirname(file.path) for file in files if file.name.endswith(".arrow")}
    states = {
        dirname(file.path): file
        for file in files
        if file.name == "state.json" and dirname(file.path) in with_arrow
    }
    if not states:
        return files
    by_path, taken = {file.path: file for file in files}, list[InputFile]()
    for file in files:
        if file.name == "dataset_dict.json":
            if len(splits := _field(file, "splits")) > 1:
                raise DatasetError(
                    f"{file.store.url!r} holds several splits, {splits}: give the folder of one. "
                    "To merge splits, give each as its own INPUT"
                )
        elif file is states.get(dirname(file.path)):
            for entry in _field(file, "_data_files"):
                path = file.path.removesuffix(file.name) + entry["filename"]
                if path not in by_path:
                    raise DatasetError(f"{file.url} names {entry['filename']!r}, which is missing")
                taken.append(by_path[path])
        elif not (dirname(file.path) in states and file.name.endswith(".arrow")):
            taken.append(file)
    return taken


def _field(file: InputFile, name: str) -> list[Any]:
    try:
        return list(json.loads(file.read())[name])
    except (ValueError, KeyError, TypeError):
        raise DatasetError(f"{file.url} is not as `save_to_disk` writes it") from None
