"""Changes a real relay or daemon before it starts.

A patch is a function with no arguments, or a `partial`, from a module other than a test's. It gets
to the other process as a pickle. `patches.py` has those of the tests.
"""

import importlib
import pickle
from functools import partial
from pathlib import Path


def constant(module, name: str, value):
    """Gives a patch that sets one of a module's constants."""
    assert hasattr(module, name)
    return partial(_set, module.__name__, name, value)


def _set(module: str, name: str, value) -> None:
    setattr(importlib.import_module(module), name, value)


def save(path: Path, patch) -> None:
    """`patch` is one patch, or a list of them."""
    path.write_bytes(pickle.dumps(patch if isinstance(patch, list) else [patch]))


def apply(path: str) -> None:
    for patch in pickle.loads(Path(path).read_bytes()):
        patch()
