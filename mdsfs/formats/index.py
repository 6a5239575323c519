"""Recognises an index's format, or explains why the file is not an index."""

import hashlib
import json
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping
from dataclasses import replace

import msgspec

from mdsfs.errors import DatasetError
from mdsfs.formats.column_dtypes import JSON, apply_dtypes, check_dtypes
from mdsfs.formats.columns import common_encoding, conflict_remedy
from mdsfs.formats.file_listing import MAGIC, parse_listing
from mdsfs.formats.limits import MAX_INDEX_BYTES
from mdsfs.formats.mds.index import parse_mds
from mdsfs.formats.model import Encoding, Index, Settings

__all__ = ["MAX_INDEX_BYTES", "parse_index"]


def _parse_litdata(data: bytes, settings: Settings) -> Index:
    """The import is here so that it does not slow the start of an MDS mount."""
    from mdsfs.formats.litdata.index import parse_litdata

    return parse_litdata(data, settings)


# The name and the parser of each format, under a top-level key that only that format has.
_FORMATS: Mapping[str, tuple[str, Callable[[bytes, Settings], Index]]] = {
    "shards": ("MDS", parse_mds),
    "chunks": ("LitData", _parse_litdata),
}

_Keys = msgspec.defstruct("_Keys", [(key, msgspec.Raw, msgspec.Raw()) for key in _FORMATS])


def parse_index(
    data: bytes,
    column_dtypes: Mapping[str, str],
    secrets: Callable[[], tuple[bytes, str]] = lambda: (b"", ""),
) -> Index:
    """Raises `DatasetError`, `ProbeNeededError`, or `UsageError` for a wrong option."""
    if len(data) > MAX_INDEX_BYTES:
        raise DatasetError(f"the index is over the limit of {MAX_INDEX_BYTES >> 30} GiB")
    dtypes = check_dtypes(column_dtypes)
    json_columns = frozenset(name for name in dtypes if dtypes[name] == JSON)
    settings = Settings(json_columns, frozenset(dtypes), secrets)
    index = apply_dtypes(_parse(data.removeprefix(BOM_UTF8), settings), dtypes)
    _check_encodings_agree(index)
    if not index.conversions:
        return index
    digest = hashlib.sha256(json.dumps(sorted(index.conversions.items())).encode()).hexdigest()
    return replace(index, variant="-" + digest[:16])


def _parse(data: bytes, settings: Settings) -> Index:
    if data.startswith(MAGIC):
        return parse_listing(data)
    invalid = "is neither MDS nor LitData"
    try:
        keys = msgspec.json.decode(data, type=_Keys)
        for key, (format, parse) in _FORMATS.items():
            if len(getattr(keys, key)):
                invalid = f"is not valid {format}"
                return parse(data, settings)
    except RecursionError:
        raise DatasetError("the index is nested too deeply, past the limit of 500 levels") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DatasetError(f"the index {_explain_bad_json(data, error, invalid)}") from None
    raise DatasetError(f"the index {invalid}: it has no 'shards' or 'chunks'")


def _check_encodings_agree(index: Index) -> None:
    found: dict[str, Encoding] = {}
    for column in (column for schema in index.schemas for column in schema.columns):
        first, second = found.setdefault(column.name, column.encoding), column.encoding
        if first is not second and common_encoding(first, second) is None:
            conflict = f"two encodings, {first.name!r:.80} and {second.name!r:.80}"
            if first.name == second.name:
                conflict = f"two sizes, {first.value_size} and {second.value_size}"
            raise DatasetError(
                f"column {column.name!r} has {conflict}, in different shards. "
                + conflict_remedy(column.name, first, second)
            )


def _explain_bad_json(data: bytes, error: Exception, invalid: str) -> str:
    start = data[:4096].lstrip()
    if not start:
        return "is empty; was its upload finished?"
    if start.startswith(b"<"):
        return "is an HTML or XML page, not JSON; check the URL, and that it needs no login"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself; run `git lfs pull`"
    if isinstance(error, msgspec.ValidationError):
        return f"{invalid}: {error}"
    if "truncated" in str(error):
        return f"is cut short after {len(data):,} bytes; upload it again"
    return f"is not JSON in UTF-8: {error}"
