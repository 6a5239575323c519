"""`dataset.json`: what is in the mount."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from mdsfs.dataset.joined import Dataset
from mdsfs.formats.columns import folder_name
from mdsfs.formats.facts import TOKEN_COLUMN, TokenizerFacts, common_facts
from mdsfs.formats.model import Column, Ints

LAYOUT = 1


def describe(dataset: Dataset) -> dict[str, Any]:
    firsts = dataset.firsts[dataset.first_shards].tolist()
    return {
        "layout": LAYOUT,
        "format": dataset.format,
        "fingerprint": dataset.fingerprint,
        "source_fingerprints": dataset.source_fingerprints(),
        "content_fingerprints": dataset.content_fingerprints(),
        "num_samples": dataset.num_samples,
        "num_shards": dataset.num_shards,
        "sources": [
            {"url": source.url, "first": first, "count": stop - first}
            for source, first, stop in zip(dataset.sources, firsts, firsts[1:], strict=False)
        ],
        "columns": describe_columns(dataset.columns),
        "tokenizer": msgspec.to_builtins(tokenizer_of(dataset, dataset.columns, dataset.firsts)),
        "absent": absent_views(dataset),
    }


def tokenizer_of(
    dataset: Dataset, columns: Mapping[str, Column], firsts: Ints
) -> TokenizerFacts | None:
    """Returns what holds for the tokens of a view with these columns and these rows."""
    if TOKEN_COLUMN not in columns:
        return None
    return common_facts([source.index.tokenizer for source in dataset.sources_with(firsts)])


def describe_columns(columns: Mapping[str, Column]) -> dict[str, Any]:
    return {name: _describe_column(column) for name, column in columns.items()}


def json_bytes(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def absent_views(dataset: Dataset) -> dict[str, str]:
    """Returns the folders that other datasets have and this one lacks, each with the reason."""
    absent = {}
    if dataset.format != "mds":
        absent["mds"] = f"it shows MDS shards as they are stored, and these are {dataset.format}"
    elif any(source.index.conversions for source in dataset.sources):
        absent["mds"] = "it shows shards as they are stored, and --column-dtype converts these"
    for name, column in dataset.columns.items():
        if column.encoding.is_array and column.encoding.dtype is None:
            absent[f"tokens/{folder_name(name)}"] = (
                "each array has a dtype of its own: if they are integers, give one that holds "
                f"them all, such as --column-dtype {name}=int64"
            )
    return absent


def _describe_column(column: Column) -> dict[str, Any]:
    encoding = column.encoding
    facts: dict[str, Any] = {"encoding": encoding.name}
    if encoding.dtype is not None:
        facts["dtype"] = encoding.dtype.name
    if encoding.is_array and encoding.shape is not None:
        facts["shape"] = list(encoding.shape)
    folder = folder_name(column.name).replace("{", "{{").replace("}", "}}")
    facts["path"] = f"samples/{folder}/{{bucket:06d}}/{{index:010d}}.{encoding.extension}"
    return facts
