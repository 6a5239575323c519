"""Finds out whether a model keeps the documents of a packed row apart."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from mdsfs_loader.causal import causal_lm

_WIDTH = 16
_LENGTHS = ([8, 3, 5], [11, 5])
"""The documents of the two rows."""
_16_BIT = (torch.bfloat16, torch.float16)
_HYBRID_REMEDY = (
    "Its state-space or convolution layers keep documents apart only by seq_idx, and only with the "
    "mamba-ssm and causal-conv1d kernels on a GPU. Install those, and give flatten=True to "
    "causal_lm and to check_attention. If it still leaks, train on padded documents instead."
)


class CannotCheckError(TypeError):
    """The model does not take the batches of `causal_lm` with no labels, or gives no logits."""


def check_attention(model: torch.nn.Module, *, flatten: bool = False) -> None:
    """Raises RuntimeError if, in the batches of `causal_lm`, a token sees what it should not.

    It changes a few tokens of a tiny batch, and checks that earlier tokens and other documents keep
    their logits. Give it the same `flatten` as `causal_lm`, and call it on every rank, once the
    model is on its device. It leaves the model as it was.
    """
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), _uncompiled():
            original = _logits(model, range(0), flatten)
            later, first = (_logits(model, span, flatten) for span in (range(2, 8), range(8)))
    finally:
        for module, is_training in modes.items():
            module.training = is_training

    name = type(model).__name__
    config = getattr(getattr(model, "module", model), "config", None)
    attention = getattr(config, "_attn_implementation", None) or "its own"
    effect = _distance(first[:8], original[:8])
    if not effect > 0:
        warnings.warn(f"cannot check {name}: its logits do not depend on its tokens", stacklevel=2)
        return
    # A dense model gives the very same logits. Experts get other tokens, and so may round them
    # differently. But a state-space or convolution layer can leak less than that rounding.
    is_hybrid = any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
    has_experts = any("expert" in name.lower() for name, _ in model.named_parameters())
    # Autocast may hand back float32, so the values tell the precision, and not their dtype.
    is_16_bit = any(original.equal(original.to(kind).to(original)) for kind in _16_BIT)
    is_16_bit = is_16_bit or any(each.itemsize < 4 for each in model.parameters())
    limit = effect * (0.02 if has_experts and is_16_bit and not is_hybrid else 1e-4)
    if _distance(later[:2], original[:2]) > limit:
        raise RuntimeError(
            f"in {name}, with {attention} attention, a token sees later tokens. Use a causal model "
            "(an encoder needs is_decoder=True), and pass it no attention mask of your own."
        )
    if _distance(first[8:_WIDTH], original[8:_WIDTH]) > limit:
        if is_hybrid:
            remedy = _HYBRID_REMEDY
        elif "flash" in attention and not flatten:
            remedy = (
                "Flash attention keeps them apart only in a batch of one row: give flatten=True "
                "to causal_lm and to check_attention."
            )
        else:
            remedy = (
                "The model takes no bounds from position_ids. Upgrade transformers, try another "
                "attn_implementation, or train on documents that are padded and not packed."
            )
        raise RuntimeError(
            f"in {name}, with {attention} attention, a token sees other documents. {remedy}"
        )


def _uncompiled() -> AbstractContextManager[Any]:
    """Code that was compiled for a tiny batch first would get slower kernels, for any shape."""
    set_stance = getattr(torch.compiler, "set_stance", None)  # torch 2.6 has it.
    return nullcontext() if set_stance is None else set_stance("force_eager")


def _logits(model: torch.nn.Module, changed: range, flatten: bool) -> torch.Tensor:
    """Returns the logits of each token of both rows. The ids are small, to fit any vocabulary."""
    tokens = 3 + torch.arange(2 * _WIDTH, device="cpu") % 6
    tokens[changed.start : changed.stop] += 6
    batch = {"input_ids": tokens.view(2, _WIDTH), "lengths": list(map(torch.tensor, _LENGTHS))}
    device = next(model.parameters()).device
    inputs: dict[str, Any] = {
        key: value.to(device) if isinstance(value, torch.Tensor) else value
        for key, value in causal_lm(batch, flatten).items()
        if key != "labels"
    }
    name = type(model).__name__
    try:
        logits: torch.Tensor = model(**inputs).logits.flatten(0, 1)
    except NotImplementedError as error:
        if "seq_idx" not in str(error):
            raise
        raise RuntimeError(f"in {name}, a token sees other documents. {_HYBRID_REMEDY}") from error
    except (TypeError, AttributeError) as error:
        raise CannotCheckError(f"cannot check the attention of {name}: {error}") from error
    return logits


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    """Returns the root mean square of the differences. A model may rule out a token with -inf."""
    differences = (first.float() - second.float()).nan_to_num(0, 0, 0)
    return float(differences.square().mean().sqrt())
