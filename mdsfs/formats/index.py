"""Recognises an index's format, or explains why the file is not an index."""

from codecs import BOM_UTF8
from collections.abc import Callable, Mapping

import msgspec

from mdsfs.errors import DatasetError
from mdsfs.formats.limits import MAX_INDEX_BYTES
from mdsfs.formats.mds.index import parse_mds
from mdsfs.formats.model import Index

__all__ = ["MAX_INDEX_BYTES", "parse_index"]


def _parse_litdata(data: bytes, column_dtypes: Mapping[str, str]) -> Index:
    """The import is here so that it does not slow the start of an MDS mount."""
    from mdsfs.formats.litdata.index import parse_litdata

    return parse_litdata(data, column_dtypes)


# The parser of each format, under a top-level key that only that format has.
_FORMATS: Mapping[str, Callable[[bytes, Mapping[str, str]], Index]] = {
    "shards": parse_mds,
    "chunks": _parse_litdata,
}

_Keys = msgspec.defstruct("_Keys", [(key, msgspec.Raw, msgspec.Raw()) for key in _FORMATS])


def parse_index(data: bytes, column_dtypes: Mapping[str, str]) -> Index:
    """Raises `DatasetError`, or `UsageError` for a dtype that its column cannot take."""
    if len(data) > MAX_INDEX_BYTES:
        raise DatasetError(f"the index is over the limit of {MAX_INDEX_BYTES >> 30} GiB")
    data = data.removeprefix(BOM_UTF8)
    try:
        keys = msgspec.json.decode(data, type=_Keys)
        for key, parse in _FORMATS.items():
            if len(getattr(keys, key)):
                return parse(data, column_dtypes)
    except RecursionError:
        raise DatasetError("the index is nested too deeply, past the limit of 500 levels") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DatasetError(f"the index {_explain_bad_json(data, error)}") from None
    raise DatasetError("the index is neither MDS nor LitData: it has no 'shards' or 'chunks'")


def _explain_bad_json(data: bytes, error: Exception) -> str:
    start = data[:4096].lstrip()
    if not start:
        return "is empty; was its upload finished?"
    if start.startswith(b"<"):
        return "is an HTML or XML page, not JSON; check the URL, and that it needs no login"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself; run `git lfs pull`"
    if isinstance(error, msgspec.ValidationError):
        return f"is neither MDS nor LitData: {error}"
    if "truncated" in str(error):
        return f"is cut short after {len(data):,} bytes; upload it again"
    return f"is not JSON in UTF-8: {error}"
