"""Tells from their names which files hold records, and which must not be read as one dataset.

The checks take a folder's URL, and paths below it. A path that ends in a slash is a folder.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from posixpath import splitext

from mdsfs.errors import DatasetError

is_parquet = re.compile(r".*\.(parquet|parq|pq)", re.IGNORECASE | re.DOTALL).fullmatch
COMPRESSED = r"\.(?:gz|zstd?|bz2|xz)"
is_json_lines = re.compile(
    rf".*\.(jsonl?|ndjson|jsonlines)({COMPRESSED})?", re.IGNORECASE | re.DOTALL
).fullmatch

# These are the words by which Hugging Face's `datasets` finds splits.
_SPLIT = re.compile(
    r"(?<![^-._ =/0-9])"
    r"(?:(?P<train>train|training)|(?P<validation>validation|valid|val|dev)"
    r"|(?P<test>test|testing|eval|evaluation))"
    r"(?![^-._ /0-9])",
    re.IGNORECASE,
)
_TABLE = re.compile(
    r"(?:^|/)(?:(?P<Delta>_delta_log/)|(?P<Hudi>\.hoodie/)"
    r"|(?P<Iceberg>metadata/[^/]*\.metadata\.json(\.gz)?$))"
)
_TABLE_READERS = {"Delta": "deltalake", "Hudi": "Spark", "Iceberg": "pyiceberg"}


def refuse_tables(url: str, paths: Iterable[str]) -> None:
    """Raises `DatasetError` if a path, which may be hidden, belongs to the log of a table."""
    for path in paths:
        if (found := _TABLE.search(path)) and (kind := found.lastgroup):
            table = f"{url}/{path[: found.start()]}".rstrip("/")
            raise DatasetError(
                f"{table!r} is a table in the {kind} format, whose files also hold rows that were "
                f"deleted or replaced. Export it to plain Parquet with {_TABLE_READERS[kind]}, "
                "and give that."
            )


def refuse_mixed_splits(url: str, paths: Iterable[str], argument: str) -> None:
    """Raises `DatasetError` if the paths are of several splits. `argument` is SOURCE or INPUT."""
    if len(by_splits := splits_of(paths)) > 1:
        # The first is the training split, if there is one.
        order = sorted(by_splits, key=lambda splits: (splits != ("train",), splits))
        first, second = (f"{url}/{_pattern(by_splits[splits])}" for splits in order[:2])
        names = ", ".join(dict.fromkeys(name for splits in order for name in splits))
        raise DatasetError(
            f"{url!r} holds several splits ({names}), which would be read as one dataset. "
            f"For one split, give {first!r}. To merge splits, give each as its own {argument}, "
            f"as in {first!r} {second!r}."
        )


def refuse_held_out_among_others(url: str, paths: Collection[str], argument: str) -> None:
    """As `refuse_mixed_splits`, but a file that names no split counts as one for training."""
    refuse_mixed_splits(url, paths, argument)
    for splits, named in splits_of(paths).items():
        if "train" not in splits and (others := {*paths} - {*named}):
            raise DatasetError(
                f"{url!r} holds {min(named)!r}, which is named as a {splits[0]} split, beside "
                f"{min(others)!r}, and they would be read as one dataset. Give a file or a pattern "
                f"that leaves out one kind. To merge them, give each as its own {argument}."
            )


def refuse_same_paths(paths: Iterable[str], argument: str) -> None:
    """A sample's `path` begins below its INPUT or SOURCE, so it could lose its class's folder."""
    for path, count in Counter(paths).most_common(1):
        if count > 1:
            raise DatasetError(
                f"{count} files would have the path {path!r}. Give the folder above them as one "
                f"{argument}, or a pattern in quotes, so that the paths keep their folders"
            )


def splits_of(paths: Iterable[str]) -> dict[tuple[str, ...], list[str]]:
    """Groups the paths that name any split by the splits that they name."""
    found = defaultdict(list)
    for path in paths:
        if splits := sorted({word.lastgroup or "" for word in _SPLIT.finditer(path)}):
            found[tuple(splits)].append(path)
    return found


def _pattern(paths: Sequence[str]) -> str:
    """Returns a pattern that keeps what these paths share, and the word for their split."""
    parts = []
    for names in zip(*(path.rstrip("/").split("/") for path in paths), strict=False):
        first, word = names[0], _SPLIT.search(names[0])
        if len(set(names)) == 1:
            parts.append(first)
            continue
        start, ending = first[: word.end()] if word else "", splitext(first)[1]
        if word and not all(name.startswith(start) for name in names):
            start = "*" + word[0]
        parts.append(start + "*" + ending * all(name.endswith(ending) for name in names))
    return "/".join(parts)
