"""Turns numpy's arrays into the loop's own, and puts them on its device.

torch is imported only where it is asked for.
"""

import pickle
import sys
import zlib
from collections.abc import Callable, MutableMapping, Sequence
from copy import copy
from importlib import import_module
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

BFLOAT16 = "E"
"""The character that ml_dtypes gives to this dtype, which numpy itself lacks."""


class Numpy:
    def array(self, content: NDArray[Any], dtype: str) -> Any:
        """Returns the same memory as a flat array of that dtype."""
        return content.view(import_module("ml_dtypes").bfloat16 if dtype == BFLOAT16 else dtype)

    def split(self, array: Any, lengths: list[int]) -> Sequence[Any]:
        bounds = list(accumulate(lengths, initial=0))
        return list(map(array.__getitem__, map(slice, bounds, bounds[1:])))

    def seed(self) -> int:
        """Returns what the user's seeding has set, without drawing a random number."""
        return zlib.crc32(pickle.dumps(np.random.get_state()))


class Torch(Numpy):
    def __init__(self, move: Callable[[Any], Any] | None = None) -> None:
        import_module("torch")
        self._move = move

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that was spawned imports torch as it starts, and so gets to seed it."""
        return Torch, (self._move,)

    def array(self, content: NDArray[Any], dtype: str) -> Any:
        torch = sys.modules["torch"]
        if dtype == BFLOAT16:
            tensor = torch.from_numpy(content.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(content.view(dtype))
        return tensor if self._move is None else self._move(tensor)

    def split(self, array: Any, lengths: list[int]) -> Sequence[Any]:
        # This is "unsafe" only for autograd, and takes two thirds of the time of `split`.
        parts: Sequence[Any] = array.unsafe_split_with_sizes(lengths)
        return parts

    def seed(self) -> int:
        return int(sys.modules["torch"].initial_seed())


def check_framework(framework: str, device: object, pin_memory: bool) -> None:
    if framework not in ("torch", "numpy"):
        raise ValueError(f"framework must be 'torch' or 'numpy', not {framework!r}")
    if framework == "numpy":
        if device is not None or pin_memory:
            raise ValueError("device and pin_memory are for framework='torch' only")
        return
    try:
        torch = import_module("torch")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        message = "torch is not installed: install it, or give the Loader framework='numpy'"
        raise ModuleNotFoundError(message, name="torch") from None
    if not hasattr(torch, "uint32"):  # Tokens are stored as uint16 and uint32.
        raise ImportError(f"the loader needs torch 2.3 or later, not {torch.__version__}")
    if device is not None:
        torch.device(device)


def mover(device: Any, pin_memory: bool) -> Callable[[Any], Any] | None:
    """Returns what takes a tensor to where the loop wants it, or None if it is there already."""
    if device is None and not pin_memory:
        return None
    import torch

    device = torch.device("cpu" if device is None else device)
    if device.type == "cpu":
        can_pin = pin_memory and getattr(torch, "accelerator", torch.cuda).is_available()
        return _pinned if can_pin else None
    if device.type not in ("cuda", "xpu"):
        return lambda value: _sent(value, device, non_blocking=False)
    # The copy joins the current stream, so the loop does not wait for it and its kernels do. torch
    # reuses pinned memory only after the copies from it have ended.
    return lambda value: _sent(_pinned(value), device, non_blocking=True)


def moved(value: Any, move: Callable[[Any], Any]) -> Any:
    """Moves the tensors in whatever a transform has returned."""
    if isinstance(value, MutableMapping):
        other = copy(value)
        other.update({key: moved(item, move) for key, item in value.items()})
        return other
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))([moved(item, move) for item in value])
    return move(value)


def _pinned(value: Any) -> Any:
    is_on_cpu = getattr(value, "is_cpu", True)
    return value.pin_memory() if is_on_cpu and hasattr(value, "pin_memory") else value


def _sent(value: Any, device: Any, non_blocking: bool) -> Any:
    return value.to(device, non_blocking=non_blocking) if hasattr(value, "to") else value
