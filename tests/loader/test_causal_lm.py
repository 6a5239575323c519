"""`causal_lm`, on batches that are written out by hand."""

import pytest

X = -100


def inputs_of(columns, index=(0, 1), **options):
    import torch
    from mdsfs_loader import causal_lm

    batch = {"__index__": torch.tensor(index)}
    for name, rows in columns.items():
        dtype = torch.bool if isinstance(rows[0][0], bool) else torch.int16
        is_list = name == "lengths"
        batch[name] = list(map(torch.tensor, rows)) if is_list else torch.tensor(rows, dtype=dtype)
    inputs = causal_lm(batch, **options)
    assert {inputs[name].dtype for name in ("input_ids", "position_ids", "labels")} == {torch.int64}
    assert inputs.get("cu_seq_lens_q", torch.zeros(1).int()).dtype == torch.int32
    return {k: v.tolist() if torch.is_tensor(v) else v for k, v in inputs.items()}


PACKED = {"tokens": [[5, 6, 7, 8, 9], [1, 2, 3, 0, 0]], "lengths": [[2, 3], [1, 2]]}


def test_positions_restart_and_first_tokens_and_padding_have_no_label(with_torch):
    assert with_torch(inputs_of, PACKED) == {
        "input_ids": PACKED["tokens"],
        "position_ids": [[0, 1, 0, 1, 2], [0, 0, 1, 0, 1]],
        "labels": [[X, 6, X, 8, 9], [X, X, 3, X, X]],
        "use_cache": False,
    }


def test_flatten_gives_one_row_and_its_bounds(with_torch):
    assert with_torch(inputs_of, PACKED, flatten=True) == {
        "input_ids": [[5, 6, 7, 8, 9, 1, 2, 3, 0, 0]],
        "position_ids": [[0, 1, 0, 1, 2, 0, 0, 1, 0, 1]],
        "labels": [[X, 6, X, 8, 9, X, X, 3, X, X]],
        "use_cache": False,
        **dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], [0, 2, 5, 6, 8, 10]),  # noqa: RUF024
        **dict.fromkeys(["max_length_q", "max_length_k"], 3),
        "seq_idx": [[0, 0, 1, 1, 1, 2, 3, 3, 4, 4]],
    }


def test_a_packed_column_of_labels_is_used(with_torch):
    labels = [[X, X, 17, 18, 19], [11, 12, 13, 0, 0]]
    packed = {"labels": labels, "input_ids": PACKED["tokens"], "lengths": PACKED["lengths"]}
    inputs = with_torch(inputs_of, packed)
    assert inputs["input_ids"] == PACKED["tokens"]
    assert inputs["labels"] == [[X, X, X, 18, 19], [X, X, 13, X, X]]


@pytest.mark.parametrize("name", ["loss_mask", "completion_mask", "assistant_masks"])
@pytest.mark.parametrize("kind", [bool, int])
def test_a_token_whose_mask_is_zero_has_no_label(with_torch, name, kind):
    mask = [list(map(kind, row)) for row in ([1, 0, 1, 0, 1], [0, 0, 1, 0, 0])]
    inputs = with_torch(inputs_of, {name: mask} | PACKED)
    assert inputs["input_ids"] == PACKED["tokens"]
    assert inputs["labels"] == [[X, X, X, X, 9], [X, X, 3, X, X]]


@pytest.mark.parametrize(
    ("columns", "index"), [(PACKED, (-1, -1)), (PACKED | {"labels": [[X] * 5] * 2}, (0, 1))]
)
def test_a_batch_with_no_label_says_to_divide_by_one(with_torch, columns, index):
    inputs = with_torch(inputs_of, columns, index)
    assert (inputs["labels"], inputs["num_items_in_batch"]) == ([[X] * 5] * 2, 1)


@pytest.mark.parametrize("name", ["assistant_mask", "label", "Labels"])
def test_a_mask_of_another_name_is_not_ignored(with_torch, name):
    harmless = PACKED | dict.fromkeys(["attention_mask", "weights"], PACKED["tokens"])
    assert with_torch(inputs_of, harmless) == with_torch(inputs_of, PACKED)
    with pytest.raises(AssertionError, match=f"would ignore the column '{name}'"):
        with_torch(inputs_of, harmless | {name: [[1, 0, 1, 0, 1]] * 2})


def test_a_batch_that_is_not_packed_is_refused(with_torch):
    with pytest.raises(AssertionError, match="takes a batch of packed rows"):
        with_torch(inputs_of, {"tokens": PACKED["tokens"]})
