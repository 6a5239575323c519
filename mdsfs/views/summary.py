"""`dataset.json`: what is in the mount."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from mdsfs.dataset.joined import Dataset
from mdsfs.dataset.source import Source
from mdsfs.formats.columns import folder_name
from mdsfs.formats.facts import TOKEN_COLUMN, UNKNOWN_VOCABULARY, TokenizerFacts, common_facts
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
        "source_revisions": revisions_of(dataset.given),
        "num_samples": dataset.num_samples,
        "source_counts": group_sizes(dataset.firsts, dataset.groups),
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


def absent_for_tokens(
    dataset: Dataset, columns: Mapping[str, Column], firsts: Ints
) -> dict[str, str]:
    """Returns why a view has no `packed/` or `tokens/`, if its sources' vocabularies differ."""
    sources = dataset.sources_with(firsts) if TOKEN_COLUMN in columns else ()
    by_vocabulary: dict[str, str] = {}
    for source in sources:
        if (facts := source.index.tokenizer) and facts.vocabulary != UNKNOWN_VOCABULARY:
            by_vocabulary.setdefault(facts.vocabulary, f"{facts.name!r:.200} in {source.url!r}")
    if len(by_vocabulary) < 2:
        return {}
    first, second, *_ = by_vocabulary.values()
    reason = (
        f"the sources' tokenizers have different vocabularies, {first} and {second}: "
        "take one of them with select/sources=N, or mount them apart"
    )
    return dict.fromkeys(("packed", "tokens"), reason)


def revisions_of(given: Sequence[Sequence[Source]]) -> list[int | None]:
    """A SOURCE that matches several folders has no one revision."""
    return [sources[0].index.facts.revision if len(sources) == 1 else None for sources in given]


def group_sizes(bounds: Ints, groups: Sequence[range]) -> list[int]:
    """`bounds` bounds each shard's samples or tokens. Returns how many each SOURCE has."""
    return [int(bounds[shards.stop] - bounds[shards.start]) for shards in groups]


def describe_columns(columns: Mapping[str, Column]) -> dict[str, Any]:
    return {name: _describe_column(column) for name, column in columns.items()}


def json_bytes(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def absent_views(dataset: Dataset) -> dict[str, str]:
    """Returns the folders that other datasets have and this one lacks, each with the reason."""
    absent = absent_for_tokens(dataset, dataset.columns, dataset.firsts)
    if dataset.format != "mds":
        absent["mds"] = f"it shows MDS shards as they are stored, and these are {dataset.format}"
    elif dataset.joins:
        absent["mds"] = "it shows shards as they are stored, and --join adds columns to these"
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
