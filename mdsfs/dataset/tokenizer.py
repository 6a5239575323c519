"""Loads the tokenizer that --tokenizer names, and encodes text or decodes ids with it."""

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from mdsfs.errors import MdsfsError, UsageError

Ends = Mapping[str, int | None]
"""The ids of "bos" and "eos". A key is absent if that cannot be told."""

_FILE = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_CHAT_FILES = ("chat_template.jinja", "special_tokens_map.json", "config.json")
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@(.+))?", re.ASCII)


class TextEncoder:
    """Encodes on one core, with no padding, truncation or dropout, whatever the file asks for.

    Unless `parse` is set, a special token that a text spells out is encoded like other characters.
    """

    def __init__(self, path: Path, *, parse: bool = False) -> None:
        self._path, self._parse = path, parse
        self._tokenizer, self.special = tokenizer, special = _load(path, hide_special=not parse)
        self._vocabulary: dict[str, int] = tokenizer.get_vocab()
        self.size = 1 + max([*self._vocabulary.values(), *special.values()], default=0)
        self._spelling = re.compile("|".join(map(re.escape, sorted(special, key=len)[::-1])))
        self._starts = {text[:2] for text in special}
        self._is_compiled = hasattr(tokenizer, "added_tokens")
        if not self._is_compiled:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
            tokenizer.no_padding()
            tokenizer.no_truncation()
            tokenizer.encode_special_tokens = not parse
            self._encode_batch = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
        else:
            _library().set_max_threads(1)

    def encode(self, text: str, *, with_own_ends: bool = False) -> NDArray[Any]:
        if not self._is_compiled:
            encoded = self._encode_batch([text], add_special_tokens=with_own_ends)[0]
            return np.array(encoded.ids, np.uint32)
        encoded = self._tokenizer.encode(
            text,
            add_special_tokens=with_own_ends,
            encode_special_tokens=not self._parse,
            padding=None,
            truncation=None,
        )
        # Making a list of the ids would take twice as long as finding them.
        return np.from_dlpack(encoded.ids_dlpack)

    def spelt(self, text: str) -> list[str]:
        """The special tokens that a text spells out."""
        for start in self._starts:
            # Python finds one character many times faster than two.
            if start[0] in text and start[-1] in text and start in text:
                return self._spelling.findall(text)
        return []

    def vocabulary_hash(self) -> str:
        """A hash of the ordinary tokens and their ids. Datasets store it, so it may not change."""
        special = set(self.special.values())
        ordinary = sorted((n, text) for text, n in self._vocabulary.items() if n not in special)
        return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(ordinary))

    def own_ends(self) -> Ends:
        """What the tokenizer itself puts first, and the token that it names for the end."""
        ends: dict[str, int | None] = {}
        plain, whole = self.encode("a").tolist(), self.encode("a", with_own_ends=True).tolist()
        for added in 0, 1:
            if whole[added : added + len(plain)] == plain:
                ends.setdefault("bos", whole[0] if added else None)
        tokens = self._vocabulary | self.special
        names = [name for name in _USUAL_END_TOKENS if name in (self.special or tokens)]
        with suppress(OSError, ValueError, KeyError, TypeError):
            named = json.loads(self._path.with_name(_SETTINGS).read_bytes())["eos_token"]
            if named:
                names = [named["content"] if isinstance(named, dict) else named]
        if len(ids := {tokens[name] for name in names if name in tokens}) == 1:
            ends["eos"] = ids.pop()
        return ends


def load_decoder(name: str, *, offline: bool) -> Callable[[list[int]], str]:
    tokenizer, _ = _load(find_tokenizer(name, offline=offline))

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


def find_tokenizer(
    name: str, *, offline: bool = False, with_settings: bool = False, for_chat: bool = False
) -> Path:
    """The last two also download the files that name the end token, and the chat template."""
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
    for other in (_SETTINGS,) * with_settings + _CHAT_FILES * for_chat:
        with suppress(Exception):
            download(other)
    return path


def _library() -> Any:
    try:
        import tokenizers
    except ImportError:
        raise MdsfsError(
            "--tokenizer needs the extra mdsfs[tokenizers]: run `pip install tokenizers`"
        ) from None
    return tokenizers


def _load(path: Path, *, hide_special: bool = False) -> tuple[Any, dict[str, int]]:
    """Returns the tokenizer, and its special tokens with their ids."""
    library, as_parts = _library(), msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
    try:
        parts: dict[str, Any] = as_parts(path.read_text("utf-8-sig"))
        parts["model"] = model = dict[str, Any](as_parts(parts["model"]))
        added = msgspec.json.decode(parts.get("added_tokens", b"[]"))
        special = {token["content"]: token["id"] for token in added if token["special"]}
        if "dropout" in model:
            model["dropout"] = None
        # A Unigram model would find its special tokens in a text, as it finds any other piece.
        if hide_special and "unk_id" in model:
            pieces = msgspec.json.decode(model["vocab"])
            model["vocab"] = [["\0" * (text in special) + text, score] for text, score in pieces]
            parts["added_tokens"] = [token for token in added if not token["special"]]
        loaded = library.Tokenizer.from_str(msgspec.json.encode(parts).decode())
        # Version 1.0 moved the work to a compiled tokenizer. transformers 4 still needs 0.x.
        return loaded.compile() if hasattr(loaded, "compile") else loaded, special
    except OSError:
        raise
    except Exception as error:  # The library raises no more specific type.
        raise MdsfsError(f"{str(path)!r} is not a {_FILE}: {error!s:.200}") from None
