"""Loads the tokenizer that --tokenizer names, and decodes ids with it."""

import os
import re
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

from mdsfs.errors import MdsfsError, UsageError

_FILE = "tokenizer.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@(.+))?", re.ASCII)


def load_decoder(name: str, *, offline: bool) -> Callable[[list[int]], str]:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise MdsfsError(
            "--tokenizer needs the extra mdsfs[tokenizers]: run `pip install tokenizers`"
        ) from None

    path = _find(name, offline)
    try:
        loaded: Any = Tokenizer.from_str(path.read_text("utf-8-sig"))
        # Version 1.0 moved decoding to a compiled tokenizer. transformers 4 still needs 0.x.
        tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
    except OSError:
        raise
    except Exception as error:  # The library raises no more specific type.
        raise MdsfsError(f"{str(path)!r} is not a {_FILE}: {error!s:.200}") from None

    def is_known(token: int) -> bool:
        return 0 <= token < 1 << 32 and tokenizer.id_to_token(token) is not None

    def decode(ids: list[int]) -> str:
        """The library would silently drop an id that it does not know, which hides a wrong one."""
        return "".join(
            tokenizer.decode(list(run), skip_special_tokens=False)
            if known
            else "".join(f"<id {token}>" for token in run)
            for known, run in groupby(ids, is_known)
        )

    return decode


def _find(name: str, offline: bool) -> Path:
    path = Path(os.path.expanduser(name))
    if name and path.exists():
        return path / _FILE if path.is_dir() else path
    on_hub = _HUB_NAME.fullmatch(name.strip().removesuffix("/"))
    if not on_hub or name.lower().endswith(".json"):
        raise UsageError(f"--tokenizer {name!r}: there is no such file")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(on_hub[1], _FILE, revision=on_hub[2], local_files_only=offline))
    except Exception as error:  # Its HTTP library's errors come through, and vary by release.
        cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise MdsfsError(
            f"--tokenizer {name!r} is no file, and the Hub gave no {_FILE} for it: {cause} "
            "For a gated model, set HF_TOKEN."
        ) from None
