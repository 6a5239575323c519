"""Reads the index of a LitData dataset."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
from msgspec import UNSET, Raw

from mdsfs.errors import DatasetError
from mdsfs.formats.arrow_columns import import_arrow
from mdsfs.formats.columns import check_column_count, check_column_names
from mdsfs.formats.compression import codec_of
from mdsfs.formats.conversion import converted
from mdsfs.formats.encodings.arrays import BareArray
from mdsfs.formats.framing import Framing, SizedFraming, header_size
from mdsfs.formats.index_builder import Form, IndexBuilder, check_shard_count
from mdsfs.formats.litdata import arrow_tables, encryption, lists, parquet
from mdsfs.formats.litdata.arrow_tables import Field
from mdsfs.formats.litdata.chunks import unpack_plain
from mdsfs.formats.litdata.data_spec import Path, Tree, column_name, read_data_spec
from mdsfs.formats.litdata.encodings import litdata_encoding
from mdsfs.formats.litdata.tokens import TokenFraming
from mdsfs.formats.litdata.unpacker import Unpacker, may_have_text_ints
from mdsfs.formats.model import Incoming, Index, Ints, Settings, ShardEntry, StoredFile, Unpacked
from mdsfs.formats.probes import PROBED_SHARDS, ProbeNeededError

_MAX_CONFIG_BYTES = 32 << 20
_WHOLLY_COMPRESSED = re.compile(r"\.zstd(:\d+)?\.bin$")
_PYTREES, _TOKENS, _PARQUET = "PyTreeLoader", "TokensLoader", "ParquetLoader"


class _Chunk(msgspec.Struct, gc=False):
    filename: str
    chunk_size: int
    chunk_bytes: int
    dim: Any = None


class _Document(msgspec.Struct):
    chunks: list[_Chunk]
    config: Raw = Raw(b"null")
    keys: Raw = Raw(b"null")
    mdsfs_probe: bytes | None = None
    mdsfs_footers: int | None = None


class _Config(msgspec.Struct):
    data_format: list[str] | None = None
    data_spec: str | None = None
    item_loader: str | None = None
    encryption: Any = UNSET
    """Every release since 0.2.17 writes this key, if only as null."""
    compression: str | None = None
    compression_level: str | None = None
    ipc_compression: str | None = None
    types: Any = None


def parse_litdata(data: bytes, settings: Settings) -> Index:
    check_shard_count(data.count(b'"filename":'))
    document = msgspec.json.decode(data, type=_Document, strict=False)
    chunks = document.chunks
    check_shard_count(len(chunks))
    if len(document.config) > _MAX_CONFIG_BYTES:
        raise DatasetError(f"the index's config is over the limit of {_MAX_CONFIG_BYTES >> 20} MiB")
    config = msgspec.json.decode(document.config, type=_Config | None) or _Config()
    if not chunks and (not config.data_format or config.item_loader == _PARQUET):
        return IndexBuilder().finish("litdata", [])
    if config.item_loader == _PARQUET:
        return _parquet_index(document, settings)

    fields, found_lists, is_bare = _leaves(config, chunks)
    config.compression = codec_of(config.compression, chunks[0].filename if chunks else "")
    decryptor = _decryptor(config, document, settings)
    records = None if is_bare else _records(fields, found_lists, config, document, settings)
    fields = records.fields if records else fields
    schema = _schema(fields, is_bare, before_0_2_17=config.encryption is UNSET)
    text_ints = config.encryption is UNSET and may_have_text_ints(schema)

    # An update by key records a chunk's compressed size where its raw size belongs.
    updated = bytes(document.keys) != b"null"
    hides_size = config.compression and (config.compression_level or updated)
    if decryptor or records or text_ints or hides_size:
        unpacker = Unpacker(decryptor, records, text_ints)
        index = _with_unpack(_estimated_index(chunks, schema, config.compression), unpacker.unpack)
    else:
        index = _plain_index(chunks, schema, config)
    counts = (
        _token_counts(chunks) if is_bare and isinstance(schema.encodings[0], BareArray) else None
    )
    conversions = records.conversions if records else {}
    return replace(
        index, conversions=conversions, token_counts=counts, is_encrypted=bool(decryptor)
    )


def _records(
    leaves: Sequence[Field],
    found_lists: Mapping[Path, Tree],
    config: _Config,
    document: _Document,
    settings: Settings,
) -> arrow_tables.RecordUnpacker | None:
    """Returns what rewrites the samples, if a chunk may be a table or a list is one column."""
    whole = {p: tree for p, tree in found_lists.items() if column_name(p) in settings.named_columns}
    if not arrow_tables.may_hold_tables(leaves, config.types):
        # Before 0.2.17, the name of a serializer did not always tell how a leaf is stored.
        if not whole or config.encryption is UNSET:
            return None
        return arrow_tables.RecordUnpacker(leaves, None, (), whole)
    if config.ipc_compression:
        import_arrow()
    # A sample that is itself a list is never in a table. An encrypted chunk's end tells nothing.
    if found_lists.keys() - {()} and document.chunks and not config.encryption:
        if document.mdsfs_probe is None:
            files = [file for file, _ in _shards_to_probe(document.chunks)]
            probes = [(file.name, partial(lists.probe_layout, file)) for file in files]
            raise ProbeNeededError("learn how it stores lists", probes, fallback=lists.PYTREES)
        if document.mdsfs_probe == lists.TABLES:
            whole = dict(found_lists)
    records = arrow_tables.RecordUnpacker(leaves, config.types, settings.json_columns, whole)
    # An earlier release cached null for an item of a table's list, if that item was asked for as
    # JSON. This gives such shards another name, so that they are converted again.
    for name in (column_name(path) for path in found_lists.keys() - whole.keys()):
        if any(asked.startswith(f"{name}.") for asked in records.conversions):
            records.conversions[name] = "items"
    return records


def _plain_index(chunks: Sequence[_Chunk], schema: Framing, config: _Config) -> Index:
    """Returns the index of chunks that are raw shards, or are so once they are decompressed."""
    builder = IndexBuilder()
    for chunk in chunks:
        size, header = chunk.chunk_bytes, header_size(chunk.chunk_size)
        # Before 0.2.40 the size left out the header. Only some indexes show that they are so old.
        left_out = header if size < header or config.item_loader is None else 0
        stored_size = None if config.compression else size + left_out
        form: Form = chunk.filename, stored_size, {}, config.compression
        builder.add(chunk.chunk_size, size, 0, [form], left_out)
    index = builder.finish("litdata", [schema])

    def entry(shard: int) -> ShardEntry:
        found, stated = index.entry(shard), int(index.stated_sizes[shard])
        (form,) = found.forms
        if form.size is not None:
            other = stated + header_size(found.samples) if form.size == stated else stated
            form = replace(form, other_size=other)
        return replace(found, forms=[form], unpack=partial(unpack_plain, found.samples, stated))

    return replace(index, entry=entry)


def _estimated_index(chunks: Sequence[_Chunk], schema: Framing, compression: str | None) -> Index:
    """Returns the index of chunks whose raw size is known only once they are unpacked."""
    builder = IndexBuilder()
    for chunk in chunks:
        size = chunk.chunk_bytes
        stored_size = None if _WHOLLY_COMPRESSED.search(chunk.filename) else size
        form: Form = chunk.filename, stored_size, {}, compression
        builder.add(chunk.chunk_size, size, 0, [form], max(0, header_size(chunk.chunk_size) - size))
    return replace(builder.finish("litdata", [schema]), exact_raw_sizes=False)


def _with_unpack(index: Index, unpack: Callable[[ShardEntry, Incoming], Unpacked]) -> Index:
    def entry(shard: int) -> ShardEntry:
        found = index.entry(shard)
        (form,) = found.forms
        if form.size is not None:
            form = replace(form, other_size=form.size + header_size(found.samples))
        return converted(replace(found, forms=[form]), unpack)

    return replace(index, entry=entry)


def _parquet_index(document: _Document, settings: Settings) -> Index:
    import_arrow()
    if document.mdsfs_probe is None:
        files = [file for file, _ in _shards_to_probe(document.chunks)]
        probes = [(file.name, partial(parquet.probe_columns, file)) for file in files]
        raise ProbeNeededError("learn its columns", probes)
    shards = parquet.ParquetShards(
        document.mdsfs_probe, settings.json_columns, bool(document.mdsfs_footers)
    )
    index = _with_unpack(_estimated_index(document.chunks, shards.schema, None), shards.unpack)
    format = "parquet" if document.mdsfs_footers else index.format
    return replace(index, format=format, conversions=shards.kinds)


def _decryptor(
    config: _Config, document: _Document, settings: Settings
) -> encryption.Decryptor | None:
    if not config.encryption:
        return None
    keys = encryption.candidate_keys(config.encryption, settings.secrets)
    level = encryption.level_of(config.encryption)
    if document.mdsfs_probe is None and any(chunk.chunk_size for chunk in document.chunks):
        probe = partial(encryption.probe_password, keys, level)
        shards = _shards_to_probe(document.chunks)
        probes = [
            (file.name, partial(probe, file.name, samples)) for file, samples in shards if samples
        ]
        raise ProbeNeededError("check the password", probes)
    return encryption.Decryptor(keys, level, document.mdsfs_probe)


def _shards_to_probe(chunks: Sequence[_Chunk]) -> list[tuple[StoredFile, int]]:
    """Returns the file and the number of samples of the first few chunks, empty ones last."""
    index = _estimated_index(chunks, SizedFraming([], []), None)
    numbers = np.argsort(index.samples == 0, kind="stable")[:PROBED_SHARDS].tolist()
    return [(entry.forms[0], entry.samples) for entry in map(index.entry, numbers)]


def _token_counts(chunks: Sequence[_Chunk]) -> Ints | None:
    counts = [chunk.dim for chunk in chunks]
    counted = all(type(count) is int and 0 <= count < 1 << 32 for count in counts)
    return np.array(counts, np.int64) if counted else None


def _leaves(
    config: _Config, chunks: Sequence[_Chunk]
) -> tuple[Sequence[Field], Mapping[Path, Tree], bool]:
    """Returns a sample's leaves and lists, and whether it is one array with no size before it."""
    if config.item_loader not in (None, _PYTREES, _TOKENS):
        raise DatasetError(
            f"this LitData dataset needs the loader {config.item_loader!r:.80}; "
            f"mdsfs reads what {_PYTREES}, {_TOKENS} and {_PARQUET} read"
        )
    serializers = config.data_format
    # Before 0.2.22 there was no loader to name, and a lone tensor was always stored bare.
    is_lone = config.item_loader is None and len(serializers or ()) == 1
    if serializers and (
        config.item_loader == _TOKENS or (is_lone and serializers[0].startswith("no_header_tensor"))
    ):
        return [Field(("tokens",), serializers[0])], {}, True
    if config.item_loader == _TOKENS or serializers is None or config.data_spec is None:
        raise DatasetError("the index's config lacks its data_format or its data_spec")
    check_column_count(len(serializers))
    paths, found_lists = read_data_spec(config.data_spec)
    if len(paths) != len(serializers):
        raise DatasetError(
            f"the index's data_spec has {len(paths)} leaves, but its data_format {len(serializers)}"
        )
    # The first releases did so for a tensor of any rank, and counted its first axis in `dim`.
    is_bare = is_lone and serializers == ["tensor"] and any(chunk.dim for chunk in chunks)
    return list(map(Field, paths, serializers)), found_lists, is_bare


def _schema(fields: Sequence[Field], is_bare: bool, *, before_0_2_17: bool) -> Framing:
    names = [column_name(field.path) for field in fields]
    check_column_names(names)
    encodings = [litdata_encoding(f.serializer, before_0_2_17=before_0_2_17) for f in fields]
    return TokenFraming(names[0], encodings[0]) if is_bare else SizedFraming(names, encodings)
