"""Reads the index that mosaicml-streaming writes, version 2, for MDS or for text shards."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Annotated, TypeVar

import msgspec
from msgspec import Raw

from mdsfs.errors import DatasetError
from mdsfs.formats.columns import check_column_count, check_column_names
from mdsfs.formats.compression import codec_of
from mdsfs.formats.conversion import converted
from mdsfs.formats.encodings.npy import MAX_RANK
from mdsfs.formats.facts import parse_facts
from mdsfs.formats.framing import Framing, header_size
from mdsfs.formats.index_builder import Form, IndexBuilder, check_shard_count
from mdsfs.formats.limits import MAX_SHARD_BYTES
from mdsfs.formats.mds.absent import with_true_types
from mdsfs.formats.mds.encodings import mds_encoding
from mdsfs.formats.mds.text_shards import TextShards
from mdsfs.formats.model import Index, Settings, ShardEntry

_FORMATS = ("mds", "json", "csv", "tsv", "xsv")
_SEPARATORS = {"json": None, "csv": ",", "tsv": "\t"}
_T = TypeVar("_T")
_NULL = Raw(b"null")
_Size = Annotated[int, msgspec.Meta(ge=1, le=MAX_SHARD_BYTES)]

# This is room for a name, its hashes and any indentation. More could exhaust memory if decoded.
_MAX_FILE_TEXT = 1 << 20


class _Head(msgspec.Struct):
    version: int | float | str | None = None
    mdsfs: Raw = _NULL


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
    columns: Raw = _NULL
    newline: str = "\n"
    separator: str | None = None


class _Shards(msgspec.Struct):
    shards: list[_Shard]


class _File(msgspec.Struct, gc=False):
    basename: str
    bytes: int
    hashes: dict[str, str] | None = None


_decode_raw_file = msgspec.json.Decoder(_File, strict=False).decode
_decode_zip_file = msgspec.json.Decoder(_File | None, strict=False).decode


def parse_mds(data: bytes, settings: Settings) -> Index:
    head = msgspec.json.decode(data, type=_Head)
    _check_version(head.version)
    # Count before decoding, so that an index far past the limit takes no memory.
    check_shard_count(data.count(b'"raw_data":'))
    shards = msgspec.json.decode(data, type=_Shards, strict=False).shards
    check_shard_count(len(shards))
    builder, schemas = IndexBuilder(), _Schemas(settings.json_columns)
    for number, shard in enumerate(shards):
        if shard.format not in _FORMATS:
            raise DatasetError(
                f"shard {number} of the index is in the {shard.format!r:.40} format; "
                f"mdsfs reads {', '.join(_FORMATS)}"
            )
        _check_version(shard.version)
        try:
            size, forms = _forms(shard)
            header = 0 if shard.format == "mds" else header_size(shard.samples)
            builder.add(shard.samples, size, schemas.number_of(shard), forms, header)
        except (msgspec.ValidationError, ValueError) as error:
            raise DatasetError(f"shard {number} of the index is not valid: {error}") from None
    formats = "+".join(sorted({shard.format for shard in shards})) or "mds"
    index = builder.finish(formats, schemas.distinct)
    if head.mdsfs != _NULL:
        index = replace(index, facts=parse_facts(head.mdsfs))
        if index.facts.columns or index.facts.absent_booleans:
            index = with_true_types(index, schemas.distinct)
    return _with_text_shards(index, schemas.text, settings.json_columns) if schemas.text else index


def _with_text_shards(
    index: Index, text: Mapping[int, TextShards], json_columns: Container[str]
) -> Index:
    def entry(shard: int) -> ShardEntry:
        found = index.entry(shard)
        if (shards := text.get(int(index.schema_numbers[shard]))) is None:
            return found
        as_stored = replace(found, raw_size=int(index.stated_sizes[shard]))
        return replace(converted(as_stored, shards.unpack), raw_size=found.raw_size)

    names = (column.name for shards in text.values() for column in shards.schema.columns)
    conversions = {name: "json" for name in names if name in json_columns}
    return replace(index, entry=entry, exact_raw_sizes=False, conversions=conversions)


def _check_version(version: object) -> None:
    if version not in (2, "2"):
        found = "gives no version" if version is None else f"is of version {version!r:.40}"
        raise DatasetError(f"the index {found}, and mdsfs reads version 2 of MDS")


def _forms(shard: _Shard) -> tuple[int, list[Form]]:
    if len(shard.raw_data) + len(shard.zip_data) > _MAX_FILE_TEXT:
        raise msgspec.ValidationError("its raw_data and zip_data are over the limit of 1 MiB")
    raw = _decode_raw_file(shard.raw_data)
    forms: list[Form] = [(raw.basename, raw.bytes, raw.hashes or {}, None)]
    zipped = None if shard.compression is None else _decode_zip_file(shard.zip_data)
    if zipped and (codec := codec_of(shard.compression, zipped.basename)):
        forms.insert(0, (zipped.basename, zipped.bytes, zipped.hashes or {}, codec))
    return raw.bytes, forms


class _Schemas:
    """The distinct schemas of one index. Most shards repeat the text of an earlier one."""

    def __init__(self, json_columns: Container[str]) -> None:
        self.distinct: list[Framing] = []
        self.text: dict[int, TextShards] = {}
        """The converter for each schema that is not of MDS shards."""
        self._json_columns = json_columns
        self._by_text: dict[tuple[object, ...], int] = {}
        self._by_content: dict[tuple[object, ...], int] = {}
        self._last_slices: tuple[object, ...] = ()
        self._last_number = 0
        self._names: set[str] = set()

    def number_of(self, shard: _Shard) -> int:
        slices = shard.column_names, shard.column_encodings, shard.column_sizes, shard.columns
        delimiters = shard.format, shard.newline, shard.separator
        if (slices, delimiters) != self._last_slices:
            text = tuple(map(bytes, slices))
            if (key := (text, delimiters)) not in self._by_text:
                # A fixed shape has commas of its own, so this bounds the lists only loosely.
                check_column_count(max(part.count(b",") for part in text) // MAX_RANK)
                self._by_text[key] = self._parse(shard)
            self._last_slices, self._last_number = (slices, delimiters), self._by_text[key]
        return self._last_number

    def _parse(self, shard: _Shard) -> int:
        if shard.format == "json":
            columns = _decode("columns", shard.columns, dict[str, str])
            names, encodings = tuple(columns), tuple(columns.values())
        else:
            names = _decode("column_names", shard.column_names, tuple[str, ...])
            encodings = _decode("column_encodings", shard.column_encodings, tuple[str, ...])
        sizes: tuple[int | None, ...] = (None,) * len(names)
        if shard.format == "mds":
            sizes = _decode("column_sizes", shard.column_sizes, tuple[_Size | None, ...])
        check_column_names(names)
        self._names.update(names)
        check_column_count(len(self._names))
        if not len(names) == len(encodings) == len(sizes):
            raise ValueError("its column names, encodings and sizes differ in length")
        key = names, encodings, sizes, shard.format, shard.newline, shard.separator
        if key not in self._by_content:
            self._by_content[key] = len(self.distinct)
            if shard.format == "mds":
                self.distinct.append(Framing(names, [*map(mds_encoding, encodings, sizes)], sizes))
            else:
                self._add_text(shard, dict(zip(names, encodings, strict=True)))
        return self._by_content[key]

    def _add_text(self, shard: _Shard, columns: Mapping[str, str]) -> None:
        separator = _SEPARATORS.get(shard.format, shard.separator or "")
        shards = TextShards(columns, shard.newline, separator, self._json_columns)
        self.text[len(self.distinct)] = shards
        self.distinct.append(shards.schema)


def _decode(key: str, text: Raw, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(text, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise msgspec.ValidationError(f"{key}: {error}") from None
