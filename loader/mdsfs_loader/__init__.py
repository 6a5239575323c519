"""A loader for PyTorch, JAX and numpy, of datasets that mdsfs has mounted.

The public names are `Loader`, `causal_lm`, and `Trainer` and `check_attention` in the module `hf`.
"""

from mdsfs_loader.causal import causal_lm
from mdsfs_loader.loader import Loader

__all__ = ["Loader", "causal_lm"]
__version__ = "0.4.0"
