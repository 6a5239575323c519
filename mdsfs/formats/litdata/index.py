"""Reads the index of a LitData dataset."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from mdsfs.errors import DatasetError
from mdsfs.formats.columns import check_column_count, check_column_names, choose_encoding
from mdsfs.formats.framing import header_size
from mdsfs.formats.index_builder import Form, IndexBuilder, check_shard_count
from mdsfs.formats.litdata import arrow_tables
from mdsfs.formats.litdata.arrow_tables import Field
from mdsfs.formats.litdata.chunks import decompressed_stream, unpack_samples
from mdsfs.formats.litdata.data_spec import column_name, leaf_paths
from mdsfs.formats.litdata.encodings import litdata_encoding
from mdsfs.formats.litdata.framing import PytreeFraming, TokenFraming
from mdsfs.formats.model import Index, Schema, Unpacked

_MAX_CONFIG_BYTES = 32 << 20
_WHOLLY_COMPRESSED = re.compile(r"\.zstd(:\d+)?\.bin$")
_PYTREES, _TOKENS = "PyTreeLoader", "TokensLoader"


class _Chunk(msgspec.Struct, gc=False):
    filename: str
    chunk_size: int
    chunk_bytes: int
    dim: Any = None


class _Document(msgspec.Struct):
    chunks: list[_Chunk]
    config: Raw = Raw(b"null")
    keys: Raw = Raw(b"null")


class _Config(msgspec.Struct):
    data_format: list[str] | None = None
    data_spec: str | None = None
    item_loader: str | None = None
    encryption: Any = None
    compression: str | None = None
    compression_level: str | None = None
    ipc_compression: str | None = None
    types: Any = None


def parse_litdata(data: bytes, column_dtypes: Mapping[str, str]) -> Index:
    check_shard_count(data.count(b'"filename":'))
    document = msgspec.json.decode(data, type=_Document)
    check_shard_count(len(document.chunks))
    if len(document.config) > _MAX_CONFIG_BYTES:
        raise DatasetError(f"the index's config is over the limit of {_MAX_CONFIG_BYTES >> 20} MiB")
    config = msgspec.json.decode(document.config, type=_Config | None) or _Config()
    builder = IndexBuilder()
    if not document.chunks and not config.data_format:
        return builder.finish("litdata", [])

    tokens = _holds_tokens(config)
    fields = _leaves(config, tokens)
    unpack: Callable[[int, Iterator[bytes]], Unpacked] | None = None
    if not tokens and arrow_tables.may_hold_tables(fields, config.types):
        if config.ipc_compression:
            arrow_tables.import_arrow()
        records = arrow_tables.RecordUnpacker(fields, config.types)
        fields, unpack = records.fields, records.unpack
    elif config.compression and (config.compression_level or bytes(document.keys) != b"null"):
        # An update by key records a chunk's compressed size where its raw size belongs.
        unpack = _unpack

    for chunk in document.chunks:
        raw_size = chunk.chunk_bytes
        whole = _WHOLLY_COMPRESSED.search(chunk.filename) if unpack else config.compression
        # A chunk that must be unpacked counts as compressed, so that it is never read in place.
        compression = config.compression or ("zstd" if unpack else None)
        form: Form = (chunk.filename, None if whole else raw_size, {}, compression)
        if unpack and whole:
            raw_size = max(raw_size, header_size(chunk.chunk_size))
        builder.add(chunk.chunk_size, raw_size, 0, [form])
    index = builder.finish("litdata", [_schema(fields, tokens, column_dtypes)], unpack)
    counts = [chunk.dim for chunk in document.chunks]
    counted = tokens and fields[0].serializer.startswith("no_header_")
    counted = counted and all(type(n) is int and 0 <= n < 1 << 32 for n in counts)
    stated = np.array([chunk.chunk_bytes for chunk in document.chunks], np.int64)
    return replace(
        index, stated_sizes=stated, token_counts=np.array(counts, np.int64) if counted else None
    )


def _unpack(samples: int, chunks: Iterator[bytes]) -> Unpacked:
    return unpack_samples(decompressed_stream(chunks), samples)


def _holds_tokens(config: _Config) -> bool:
    """Tells a dataset of tokens from one of pytrees, and refuses any other kind."""
    if config.encryption:
        raise DatasetError("this LitData dataset is encrypted, which mdsfs does not support")
    if config.item_loader == "ParquetLoader":
        raise DatasetError(
            "this LitData index is of Parquet files, which mdsfs does not read; "
            "convert them with litdata.optimize"
        )
    if config.item_loader is None:  # Old indexes do not say, and litdata goes by this rule.
        serializers = config.data_format or []
        return len(serializers) == 1 and serializers[0].startswith("no_header_tensor")
    if config.item_loader not in (_PYTREES, _TOKENS):
        raise DatasetError(
            f"this LitData dataset needs the loader {config.item_loader!r:.80}; "
            f"mdsfs reads what {_PYTREES} and {_TOKENS} wrote"
        )
    return config.item_loader == _TOKENS


def _leaves(config: _Config, tokens: bool) -> Sequence[Field]:
    serializers = config.data_format
    if tokens and serializers:
        return [Field(("tokens",), serializers[0])]
    if tokens or serializers is None or config.data_spec is None:
        raise DatasetError("the index's config lacks its data_format or its data_spec")
    check_column_count(len(serializers))
    paths = leaf_paths(config.data_spec)
    if len(paths) != len(serializers):
        raise DatasetError(
            f"the index's data_spec has {len(paths)} leaves, but its data_format {len(serializers)}"
        )
    return list(map(Field, paths, serializers))


def _schema(fields: Sequence[Field], tokens: bool, dtypes: Mapping[str, str]) -> Schema:
    names = [column_name(field.path) for field in fields]
    check_column_names(names)
    encodings = []
    for name, field in zip(names, fields, strict=True):
        known = litdata_encoding(field.serializer)
        encodings.append(choose_encoding(name, field.serializer, known, None, dtypes))
    return TokenFraming(names[0], encodings[0]) if tokens else PytreeFraming(names, encodings)
