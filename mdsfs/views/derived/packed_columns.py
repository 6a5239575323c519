"""Chooses the columns that a packing takes, and checks that it leaves no data behind unasked."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mdsfs.errors import BadNameError
from mdsfs.formats.facts import TOKEN_COLUMN, Tokens
from mdsfs.formats.model import Column
from mdsfs.plans.names import quote_names
from mdsfs.plans.packing import PackingName
from mdsfs.plans.packing_defaults import LABELS, LOSS_COLUMNS, Dtypes
from mdsfs.scan.token_columns import token_dtypes
from mdsfs.views.dataset_view import DatasetView

_ATTENTION_MASK = "attention_mask"
_LIKE_A_MASK = re.compile(r"(?!attention_mask$|special_tokens_mask$).*(mask|label)", re.IGNORECASE)
_DECLARE = "for tokens that are bytes, JSON or arrays of no fixed dtype, mount with --column-dtype"


def packed_columns(view: DatasetView, name: PackingName) -> Dtypes:
    """Returns their dtypes, the token column first. Raises `BadNameError`."""
    tokens = token_dtypes(view.columns.values())
    numbers = {n: dtype for n, c in view.columns.items() if (dtype := _array_dtype(c)) is not None}
    for_loss = [
        column
        for column in LOSS_COLUMNS
        if column in view.columns and _may_be_array(view.columns[column]) and _has(view, column)
    ]
    names = list(name.columns)
    if not names and name.partial and len(tokens) == 1:
        names = list(tokens)
    elif not names and TOKEN_COLUMN in tokens and _has(view, TOKEN_COLUMN):
        names = [TOKEN_COLUMN, *(column for column in for_loss if column in numbers)]
    elif not names and len(tokens) == 1:
        names = list(tokens)
    _check_names(view, names, tokens, numbers, for_loss)
    if not name.partial:
        _check_none_left(names, [column for column in for_loss if column not in names], numbers)
        _check_no_other_mask(view, (column for column in numbers if column not in names))
    _check_sources(view, names, name.partial)
    return {column: numbers[column] for column in names}


def check_no_padding(view: DatasetView, packed: Dtypes, scanned: Mapping[str, Tokens]) -> None:
    """A tokenizer that pads marks the padding with 0 in `attention_mask`."""
    if _ATTENTION_MASK in view.columns and _ATTENTION_MASK not in packed:
        found = scanned.get(_ATTENTION_MASK)
        if found and found.smallest == 0 and _has(view, _ATTENTION_MASK):
            raise BadNameError(
                f"{_ATTENTION_MASK} has zeros, so the documents are padded, and the padding would "
                "be packed too: tokenize without padding, or remove it with `mdsfs convert --map`. "
                "To pack it all the same, add partial=true"
            )


def _array_dtype(column: Column) -> np.dtype[Any] | None:
    dtype = column.encoding.dtype
    return (
        dtype if column.encoding.is_array and dtype is not None and dtype.kind in "iufb" else None
    )


def _may_be_array(column: Column) -> bool:
    """False for a number or a text, such as the label of a whole document."""
    encoding = column.encoding
    return encoding.is_array or (encoding.dtype is None and encoding.extension != "txt")


def _has(view: DatasetView, column: str) -> bool:
    """A selection shows the columns of the sources that it leaves out, too."""
    return not view.count or bool(view.dataset.shards_with(column)[np.diff(view.firsts) > 0].any())


def _check_names(
    view: DatasetView,
    names: Sequence[str],
    tokens: Dtypes,
    numbers: Dtypes,
    for_loss: Sequence[str],
) -> None:
    if not tokens:
        raise BadNameError(f"no column here holds arrays of integers; {_DECLARE} NAME=DTYPE")
    choices = f"the token columns are {quote_names(list(tokens))}"
    if not names:
        key = "+".join(["columns=NAME", *for_loss]) if for_loss else "column=NAME"
        raise BadNameError(f"say which column to pack, with {key}: {choices}")
    for place, name in enumerate(names):
        hint = f"; {_DECLARE}" if name in view.columns else ""
        if place == 0 and name not in tokens:
            raise BadNameError(f"there is no token column {name!r} here: {choices}{hint}")
        if name not in numbers:
            raise BadNameError(
                f"there is no column {name!r} of arrays of numbers here: those columns are "
                f"{quote_names(list(numbers))}{hint}"
            )


def _check_none_left(names: Sequence[str], left: Sequence[str], numbers: Mapping[str, Any]) -> None:
    if not left:
        return
    if untyped := [column for column in left if column not in numbers]:
        dtype = "int32" if untyped[0] == LABELS else "uint8"
        remedy = f"mount with --column-dtype {untyped[0]}={dtype}, which makes it an array"
    elif names[0] == TOKEN_COLUMN and set(names[1:]) <= set(LOSS_COLUMNS):
        remedy = "leave out the keys column and columns"
    else:
        remedy = f"give columns={'+'.join([*names, *left])}"
    raise BadNameError(
        f"this packing leaves {quote_names(left)} behind, so prompts would be trained on: "
        f"{remedy}. If that is what you want, add partial=true"
    )


def _check_no_other_mask(view: DatasetView, left: Iterable[str]) -> None:
    for name in left:
        if _LIKE_A_MASK.match(name) and _has(view, name):
            raise BadNameError(
                f"this packing leaves {name!r} behind. If that column says which tokens to train "
                f"on, rename it to {LABELS} or loss_mask with `mdsfs convert --map`, or name it in "
                "the key columns and apply it yourself. If it does not, add partial=true"
            )


def _check_sources(view: DatasetView, names: Sequence[str], partial: bool) -> None:
    """With `partial`, a shard may lack all of the columns, but never just some."""
    dataset = view.dataset
    has = np.array([dataset.shards_with(name) for name in names])
    lacking = (np.diff(view.firsts) > 0) & ~has.all(axis=0)
    has_some = np.asarray(has.any(axis=0))
    if len(shards := np.flatnonzero(lacking & has_some if partial else lacking)):
        shard = int(shards[0])
        remedy = "leave it out with select/sources=N or select/except=LIST"
        if not has_some[shard]:
            remedy += ", or add partial=true to pack only the shards that have the column"
        raise BadNameError(
            f"shard {shard}, of {dataset.source_of(shard).url!r}, lacks the column "
            f"{names[int(has[:, shard].argmin())]!r}: {remedy}"
        )
