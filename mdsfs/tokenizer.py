"""Loads the tokenizer that --tokenizer names, and encodes text or decodes ids with it."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdsfs.errors import MdsfsError, UsageError

_FILE = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@(.+))?", re.ASCII)


class TextEncoder:
    """Encodes on one core, and adds, pads and truncates nothing, whatever the file asks for.

    A special token that is spelt out in a text is encoded like any other characters.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._tokenizer = path, _load(path)
        tokenizer = self._tokenizer
        largest = max(tokenizer.get_vocab().values(), default=0)
        self.dtype = np.dtype("<u2" if largest < 1 << 16 else "<u4")
        self._is_compiled = hasattr(tokenizer, "added_tokens")
        if not self._is_compiled:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
            tokenizer.no_padding()
            tokenizer.no_truncation()
            tokenizer.encode_special_tokens = True
            self._encode_batch = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
        else:
            _library().set_max_threads(1)

    def encode(self, text: str) -> NDArray[Any]:
        if not self._is_compiled:
            return np.array(self._encode_batch([text], add_special_tokens=False)[0].ids, self.dtype)
        encoded = self._tokenizer.encode(
            text,
            add_special_tokens=False,
            encode_special_tokens=True,
            padding=None,
            truncation=None,
        )
        # Making a list of the ids would take twice as long as finding them.
        return np.from_dlpack(encoded.ids_dlpack).astype(self.dtype)

    def eos(self) -> int | None:
        """The end token that the model's settings name, or else its only one of a usual name."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            named = json.loads(self._path.with_name(_SETTINGS).read_bytes())["eos_token"]
            found: int | None = self._tokenizer.token_to_id(
                named["content"] if isinstance(named, dict) else named
            )
            return found
        ids: set[int] = set(map(self._tokenizer.token_to_id, _USUAL_END_TOKENS)) - {None}
        return ids.pop() if len(ids) == 1 else None


def load_decoder(name: str, *, offline: bool) -> Callable[[list[int]], str]:
    tokenizer = _load(find_tokenizer(name, offline=offline))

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


def find_tokenizer(name: str, *, offline: bool = False, with_settings: bool = False) -> Path:
    """`with_settings` also downloads the file that names the end token, if the model has one."""
    _library()
    path = Path(os.path.expanduser(name))
    if name and path.exists():
        return path / _FILE if path.is_dir() else path
    on_hub = _HUB_NAME.fullmatch(name.strip().removesuffix("/"))
    if not on_hub or name.lower().endswith(".json"):
        raise UsageError(f"--tokenizer {name!r}: there is no such file")
    from huggingface_hub import hf_hub_download

    download = partial(hf_hub_download, on_hub[1], revision=on_hub[2], local_files_only=offline)
    try:
        path = Path(download(_FILE))
    except Exception as error:  # Its HTTP library's errors come through, and vary by release.
        cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise MdsfsError(
            f"--tokenizer {name!r} is no file, and the Hub gave no {_FILE} for it: {cause} "
            "For a gated model, set HF_TOKEN."
        ) from None
    if with_settings:
        with suppress(Exception):
            download(_SETTINGS)
    return path


def _library() -> Any:
    try:
        import tokenizers
    except ImportError:
        raise MdsfsError(
            "--tokenizer needs the extra mdsfs[tokenizers]: run `pip install tokenizers`"
        ) from None
    return tokenizers


def _load(path: Path) -> Any:
    library = _library()
    try:
        loaded = library.Tokenizer.from_str(path.read_text("utf-8-sig"))
        # Version 1.0 moved the work to a compiled tokenizer. transformers 4 still needs 0.x.
        return loaded.compile() if hasattr(loaded, "compile") else loaded
    except OSError:
        raise
    except Exception as error:  # The library raises no more specific type.
        raise MdsfsError(f"{str(path)!r} is not a {_FILE}: {error!s:.200}") from None
