"""Reads the index of an MDS dataset, version 2."""

from collections.abc import Mapping
from typing import Annotated, TypeVar

import msgspec
from msgspec import Raw

from mdsfs.errors import DatasetError
from mdsfs.formats.columns import check_column_count, check_column_names, choose_encoding
from mdsfs.formats.encodings.npy import MAX_RANK
from mdsfs.formats.encodings.plain import RawBytes
from mdsfs.formats.framing import Framing
from mdsfs.formats.index_builder import Form, IndexBuilder, check_shard_count
from mdsfs.formats.limits import MAX_SHARD_BYTES
from mdsfs.formats.mds.encodings import mds_encoding
from mdsfs.formats.model import Index

_T = TypeVar("_T")
_NULL = Raw(b"null")
_Size = Annotated[int, msgspec.Meta(ge=1, le=MAX_SHARD_BYTES)]

# This is room for a name, its hashes and any indentation. More could exhaust memory if decoded.
_MAX_FILE_TEXT = 1 << 20


class _Version(msgspec.Struct):
    version: int | float | str | None = None


class _Shard(msgspec.Struct, gc=False):
    """Each `Raw` is an undecoded slice of the index. Decoding all at once would take gigabytes."""

    format: str
    samples: int
    raw_data: Raw
    zip_data: Raw = _NULL
    compression: str | None = None
    version: int = 2
    column_names: Raw = _NULL
    column_encodings: Raw = _NULL
    column_sizes: Raw = _NULL


class _Shards(msgspec.Struct):
    shards: list[_Shard]


class _File(msgspec.Struct, gc=False):
    basename: str
    bytes: int
    hashes: dict[str, str] | None = None


_decode_raw_file = msgspec.json.Decoder(_File).decode
_decode_zip_file = msgspec.json.Decoder(_File | None).decode


def parse_mds(data: bytes, column_dtypes: Mapping[str, str]) -> Index:
    _check_version(msgspec.json.decode(data, type=_Version).version)
    # Count before decoding, so that an index far past the limit takes no memory.
    check_shard_count(data.count(b'"raw_data":'))
    shards = msgspec.json.decode(data, type=_Shards).shards
    check_shard_count(len(shards))
    builder, schemas = IndexBuilder(), _Schemas(column_dtypes)
    for number, shard in enumerate(shards):
        if shard.format != "mds":
            raise DatasetError(
                f"shard {number} of the index is in the {shard.format!r:.40} format, not 'mds'; "
                "write the dataset with MDSWriter"
            )
        _check_version(shard.version)
        try:
            raw_size, forms = _forms(shard)
            builder.add(shard.samples, raw_size, schemas.number_of(shard), forms)
        except msgspec.ValidationError as error:
            raise DatasetError(f"shard {number} of the index is not valid MDS: {error}") from None
    return builder.finish("mds", schemas.distinct)


def _check_version(version: object) -> None:
    if version != 2:
        found = "gives no version" if version is None else f"is of version {version!r:.40}"
        raise DatasetError(f"the index {found}, and mdsfs reads version 2 of MDS")


def _forms(shard: _Shard) -> tuple[int, list[Form]]:
    if len(shard.raw_data) + len(shard.zip_data) > _MAX_FILE_TEXT:
        raise msgspec.ValidationError("its raw_data and zip_data are over the limit of 1 MiB")
    raw = _decode_raw_file(shard.raw_data)
    forms: list[Form] = [(raw.basename, raw.bytes, raw.hashes or {}, None)]
    if shard.compression and (zipped := _decode_zip_file(shard.zip_data)):
        forms.insert(0, (zipped.basename, zipped.bytes, zipped.hashes or {}, shard.compression))
    return raw.bytes, forms


class _Schemas:
    """The distinct schemas of one index. Most shards repeat the text of an earlier one."""

    def __init__(self, column_dtypes: Mapping[str, str]) -> None:
        self.distinct: list[Framing] = []
        self._dtypes = column_dtypes
        self._by_text: dict[tuple[bytes, ...], int] = {}
        self._last_slices: tuple[Raw, ...] = ()
        self._last_number = 0
        self._by_names: dict[tuple[str, ...], int] = {}
        self._columns: dict[str, tuple[str, int | None, RawBytes]] = {}

    def number_of(self, shard: _Shard) -> int:
        slices = (shard.column_names, shard.column_encodings, shard.column_sizes)
        if slices != self._last_slices:
            text = tuple(map(bytes, slices))
            if text not in self._by_text:
                self._by_text[text] = self._parse(*text)
            self._last_slices, self._last_number = slices, self._by_text[text]
        return self._last_number

    def _parse(self, names_text: bytes, encodings_text: bytes, sizes_text: bytes) -> int:
        # A fixed shape has commas of its own, so this bounds the lists only loosely.
        texts = (names_text, encodings_text, sizes_text)
        check_column_count(max(text.count(b",") for text in texts) // MAX_RANK)
        names = _decode_list("column_names", names_text, tuple[str, ...])
        encoding_names = _decode_list("column_encodings", encodings_text, tuple[str, ...])
        sizes = _decode_list("column_sizes", sizes_text, tuple[_Size | None, ...])
        check_column_names(names)
        if not len(names) == len(encoding_names) == len(sizes):
            raise msgspec.ValidationError("its column names, encodings and sizes differ in length")
        encodings = list(map(self._encoding, names, encoding_names, sizes))
        if names not in self._by_names:
            self._by_names[names] = len(self.distinct)
            self.distinct.append(Framing(names, encodings, sizes))
        return self._by_names[names]

    def _encoding(self, name: str, encoding_name: str, size: int | None) -> RawBytes:
        if name not in self._columns:
            check_column_count(len(self._columns) + 1)
            known = mds_encoding(encoding_name, size)
            chosen = choose_encoding(name, encoding_name, known, size, self._dtypes)
            self._columns[name] = (encoding_name, size, chosen)
        first_name, first_size, encoding = self._columns[name]
        if encoding_name != first_name:
            raise DatasetError(
                f"column {name!r} has two encodings, {first_name!r:.80} and {encoding_name!r:.80}; "
                "mount the parts separately"
            )
        if size != first_size:
            raise DatasetError(f"column {name!r} has two sizes, {first_size} and {size}")
        return encoding


def _decode_list(key: str, text: bytes, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.ValidationError as error:
        raise msgspec.ValidationError(f"{key}: {error}") from None
