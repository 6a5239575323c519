"""Fills in a packing's keys from the columns that it takes, and from what its sources store."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mdsfs.errors import BadNameError
from mdsfs.formats.facts import TokenizerFacts, common_facts
from mdsfs.plans.packing import Figures, Packing, PackingName

LABELS = "labels"
LOSS_COLUMNS = (LABELS, "loss_mask", "completion_mask", "assistant_masks")
"""The columns that say which tokens are trained on."""

Dtypes = Mapping[str, np.dtype[Any]]
Tokenizers = Mapping[str, TokenizerFacts | None]
"""What each source, by its URL, says of the token column."""

_IGNORED_LABEL = -100
_SPECIAL_SHOWN = 8


def fill_in(name: PackingName, dtypes: Dtypes, tokenizers: Tokenizers) -> Packing:
    """`dtypes` has the packed columns, the token column first. Raises `BadNameError`."""
    columns = list(dtypes)
    fit = name.fit or ("best" if len(columns) > 1 and not name.columns else "cut")
    if name.long != "cut" and fit != "best":
        raise BadNameError(f"long={name.long} needs fit=best")
    for key, figures in ("bos", name.bos), ("eos", name.eos), ("pad", name.pad):
        _check_count(key, figures, columns)
    bos, eos = _end("bos", name.bos, tokenizers), _end("eos", name.eos, tokenizers)
    # Such a name had rows before labels and masks had numbers of their own, and must keep them.
    spells_out_columns = name.columns and 1 not in (len(name.bos), len(name.eos))
    if name.pad:
        pad = name.pad
    elif spells_out_columns and None in (tokenizers.values() or [None]):
        pad = eos or (0,) * len(columns)
    else:
        pad = _for_columns("pad", eos or (0,), columns)

    def complete(key: str, figures: Figures) -> Figures:
        figures = _for_columns(key, figures, columns) if len(figures) == 1 else figures
        _check_dtypes(key, figures, dtypes)
        return figures

    ends = complete("bos", bos), complete("eos", eos), complete("pad", pad)
    return Packing(name.length, *ends, fit, name.long, name.seed, name.version)


def _end(key: str, given: Figures, tokenizers: Tokenizers) -> Figures:
    """Returns the `bos` or `eos` that every document will have, whether stored or added."""
    by_id = {getattr(facts, key, None): url for url, facts in tokenizers.items()}
    stored = {id: url for id, url in by_id.items() if id is not None}
    if given:
        for id, url in stored.items():
            if id != given[0]:
                remedy = f"give {key}={id}, or leave {key} out"
                if len(by_id) > 1:
                    remedy = f"give {key}={id}" if len(stored) == 1 else _apart(by_id)
                raise BadNameError(
                    f"the documents of {url!r} are stored with the {key} {id}, not {given[0]}: "
                    f"{remedy}"
                )
        if not stored and (facts := common_facts(list(tokenizers.values()))):
            _check_special(key, given[0], facts)
        return given
    if key == "eos" and stored and None in by_id:
        id, url = next(iter(stored.items()))
        add = f"only if both have the same tokenizer, give eos={id} to add it there"
        remedy = add if len(stored) == 1 else _apart(by_id)
        raise BadNameError(
            f"the documents of {url!r} are stored with the eos {id}, and those of "
            f"{by_id[None]!r} with none that is known: {remedy}"
        )
    return tuple(stored) if len(by_id) == 1 else ()


def _apart(by_id: Mapping[Any, str]) -> str:
    if None in by_id:
        return "the other sources differ too, so pack them apart with select/sources=N"
    return "the sources differ in it, so leave that key out"


def _check_special(key: str, id: float, facts: TokenizerFacts) -> None:
    """An id past the tokenizer's last may be a token that the user has added."""
    if 0 <= id < facts.size and id not in facts.special.values():
        tokens = [f"{number} for {text!r:.40}" for text, number in facts.special.items()]
        shown = ", ".join(tokens[:_SPECIAL_SHOWN]) + ", ..." * (len(tokens) > _SPECIAL_SHOWN)
        raise BadNameError(
            f"{key}={id} is an ordinary token of the tokenizer {facts.name!r:.200}, whose special "
            f"ids are: {shown or 'none'}"
        )


def _for_columns(key: str, figures: Figures, columns: Sequence[str]) -> Figures:
    """Gives labels and masks their numbers for the token `figures[0]`. Only `eos` is trained on."""
    token = figures[0]
    found = [token]
    for place, column in enumerate(columns[1:], 1):
        if column == LABELS:
            found.append(token if key == "eos" else _IGNORED_LABEL)
        elif column in LOSS_COLUMNS:
            found.append(int(key == "eos"))
        else:
            found.append(figures[place] if place < len(figures) else 0)
    return tuple(found)


def _check_count(key: str, figures: Figures, columns: Sequence[str]) -> None:
    is_enough = len(figures) == 1 and set(columns[1:]) <= set(LOSS_COLUMNS)
    if figures and len(figures) != len(columns) and not is_enough:
        raise BadNameError(
            f"{key} takes one figure for each packed column, so {len(columns)} here, not "
            f"{len(figures)}: two columns look like columns=input_ids+weights,pad=0+0"
        )


def _check_dtypes(key: str, figures: Figures, dtypes: Dtypes) -> None:
    for figure, (column, dtype) in zip(figures, dtypes.items(), strict=False):
        if dtype.kind == "f":
            high: int | float = float(np.finfo(dtype).max)
            low, what = -high, "numbers"
        elif dtype.kind == "b":
            low, high, what = 0, 1, "whole numbers"
        else:
            low, high, what = np.iinfo(dtype).min, np.iinfo(dtype).max, "ids"
        if not low <= figure <= high or (dtype.kind != "f" and isinstance(figure, float)):
            remedy = f"; mount with --column-dtype {LABELS}=int64" * (column == LABELS)
            raise BadNameError(
                f"{key}={figure} does not fit the dtype of {column!r}: {dtype.name} holds "
                f"the {what} from {low} to {high}{remedy}"
            )
