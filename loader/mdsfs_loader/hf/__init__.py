"""The loader with Hugging Face's transformers, version 4.57 or 5."""

from mdsfs_loader.hf.attention import check_attention
from mdsfs_loader.hf.trainer import Trainer

__all__ = ["Trainer", "check_attention"]
