"""The inputs of a causal language model, from a batch of packed rows."""

import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs_loader.columns import INDEX

IGNORED = -100
_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
_LIKE_A_MASK = re.compile(r"(?!attention_mask$|special_tokens_mask$).*(mask|label)", re.IGNORECASE)


def causal_lm(batch: Mapping[str, Any], flatten: bool = False) -> dict[str, Any]:
    """Turns a batch of a `packed/` folder into the arguments of a transformers model.

    The result has `input_ids`, `position_ids` that restart with each document, `labels`, and
    `use_cache=False`, without which transformers lets documents attend to each other. The labels
    are the packed column `labels` if there is one, and otherwise the tokens. They are not shifted.
    The label is -100 for padding, for each document's first token, for all of a stand-in batch,
    and wherever `loss_mask`, `completion_mask` or `assistant_masks` is 0.

    `flatten` joins the rows into one, and adds the documents' bounds, which flash attention
    needs, and each token's document as `seq_idx`, which state-space and convolution layers need.

    It gives numpy arrays for a batch of those, and otherwise tensors.
    """
    given = _tokens(batch)
    for name in batch.keys() - {"labels", *_MASKS}:
        if _LIKE_A_MASK.match(name) and batch[name] is not given:
            raise ValueError(
                f"causal_lm would ignore the column {name!r}. In your transform, rename it to "
                "'labels' or 'loss_mask' if it says which tokens to train on, or else pop it."
            )
    convert: Any = (
        np.asarray if isinstance(given, np.ndarray) else import_module("torch").from_numpy
    )
    tokens = _array(given).astype(np.int64)
    labels = _array(batch["labels"]).astype(np.int64) if "labels" in batch else tokens.copy()
    for name in _MASKS:
        if name in batch:
            labels[_array(batch[name]) == 0] = IGNORED
    width, sizes = tokens.shape[1], []
    for row, row_labels in zip(batch["lengths"], labels, strict=True):
        lengths = row.tolist()
        sizes += lengths
        if (used := sum(lengths)) < width:  # The padding counts as one more document.
            sizes.append(width - used)
            row_labels[used:] = IGNORED
    bounds = np.cumsum([0, *sizes])
    counting = np.arange(width)
    positions = np.concatenate([counting[:size] for size in sizes])
    labels.put(bounds[:-1], IGNORED)
    if INDEX in batch and _array(batch[INDEX])[0] < 0:
        labels[:] = IGNORED

    shape = (1, -1) if flatten else tokens.shape
    inputs: dict[str, Any] = {
        "input_ids": convert(tokens.reshape(shape)),
        "position_ids": convert(positions.reshape(shape)),
        "labels": convert(labels.reshape(shape)),
        "use_cache": False,
    }
    if flatten:
        inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = convert(bounds.astype(np.int32))
        inputs["max_length_q"] = inputs["max_length_k"] = max(sizes)
        numbers = np.arange(len(sizes), dtype=np.int32).repeat(sizes)
        inputs["seq_idx"] = convert(numbers.reshape(shape))
    if (labels == IGNORED).all():  # The mean of no losses would be NaN.
        inputs["num_items_in_batch"] = 1
    return inputs


def _array(value: Any) -> NDArray[Any]:
    return value if isinstance(value, np.ndarray) else value.numpy()


def _tokens(batch: Mapping[str, Any]) -> Any:
    """Returns `input_ids`, or else the first packed column."""
    if isinstance(batch.get("lengths"), list):
        for name in "input_ids", *(name for name in batch if name not in _MASKS):
            if getattr(rows := batch.get(name), "ndim", None) == 2:
                return rows
    raise ValueError(
        "causal_lm takes a batch of packed rows, from a folder such as packed/length=4096; "
        f"this batch has {', '.join(batch)}"
    )
