"""Replaces a sample's text, or its conversation, by tokens."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mdsfs.convert import columns
from mdsfs.convert.chat import ChatEncoder
from mdsfs.convert.inputs.model import Record, RecordError
from mdsfs.convert.settings import Settings
from mdsfs.dataset.tokenizer import Ends, TextEncoder
from mdsfs.formats.facts import TOKEN_COLUMN, TokenizerFacts


class Texts:
    """Its methods change the sample that they are given, and raise `RecordError`."""

    MADE: tuple[str, ...] = (TOKEN_COLUMN,)
    _FLAG = "--text-column (or with --chat, if it holds messages)"

    def __init__(self, path: Path, column: str) -> None:
        self._column, self.version = column, ""
        self._encoder: Callable[[bool], TextEncoder] = cache(lambda p: TextEncoder(path, parse=p))
        self._plain = self._encoder(False)
        self._use_size(self._plain.size)

    def facts(self, name: str) -> TokenizerFacts:
        plain = self._plain
        return TokenizerFacts(name, self._size, plain.special, plain.vocabulary_hash(), None, None)

    def own_ends(self) -> Ends:
        return self._plain.own_ends()

    def look_at(self, sample: Record) -> str | None:
        """Only removes the text, and returns a special token that it spells out."""
        return next(iter(self._plain.spelt(self._text(sample))), None)

    def tokenize(self, sample: Record, settings: Settings) -> bool:
        """Returns whether the text spells out a special token."""
        text, parse = self._text(sample), settings.special_tokens == "parse"
        try:
            ids = self._encoder(parse).encode(text)
        except columns.MISFITS:
            raise self._not_text(text) from None
        except Exception as error:  # The library raises no more specific type.
            raise RecordError(f"the tokenizer failed ({error!s:.200})") from None
        has_bos, has_eos = settings.bos is not None, settings.eos is not None
        if (spelt := self._plain.spelt(text)) and parse:
            # Text that was rendered already may bring its own ends.
            has_bos &= ids[:1].tolist() != [settings.bos]
            has_eos &= ids[-1:].tolist() != [settings.eos]
        elif spelt:
            self._check_is_plain(ids, spelt)
        sample[TOKEN_COLUMN] = stored = np.empty(has_bos + len(ids) + has_eos, self._dtype)
        stored[has_bos : has_bos + len(ids)] = ids
        if has_bos:
            stored[0] = settings.bos
        if has_eos:
            stored[-1] = settings.eos
        return bool(spelt)

    def _use_size(self, size: int) -> None:
        self._size, self._dtype = size, np.dtype("<u2" if size <= 1 << 16 else "<u4")
        self.encodings = {TOKEN_COLUMN: f"ndarray:{self._dtype.name}"}

    def _take(self, sample: Record) -> Any:
        if self._column not in sample:
            raise columns.lacks(self._column, sample, f"Name the right field with {self._FLAG}")
        value = sample.pop(self._column)
        for name in self.MADE:
            if name in sample:
                raise RecordError(
                    f"it has a field {name!r} already. Drop --tokenizer, or leave it out with "
                    "--columns"
                )
        return value

    def _text(self, sample: Record) -> str:
        if isinstance(text := self._take(sample), str):
            return text
        try:
            return str(text, "utf-8-sig")
        except (TypeError, UnicodeError):
            raise self._not_text(text) from None

    def _not_text(self, value: object) -> RecordError:
        remedy = "Mend or drop the record with --map"
        if isinstance(value, list):
            remedy = f"For a list of messages, give --chat {self._column}"
        return RecordError(
            f"the text, {self._column!r}, is {columns.shown(value)}, which is not valid Unicode "
            f"text. {remedy}"
        )

    def _check_is_plain(self, ids: Any, spelt: list[str]) -> None:
        """A model of whole words has no other way to write the token. It may call it unknown."""
        for text in set(spelt):
            if "unk" not in text.lower() and self._plain.special[text] in ids:
                raise RecordError(
                    f"the tokenizer cannot write {text!r} as plain text. Mend the record with "
                    "--map, or give --special-tokens parse"
                )


class Chats(Texts):
    MADE = (TOKEN_COLUMN, "labels")
    OPTIONAL = ("tools", "system")
    _FLAG = "--chat"

    def __init__(self, path: Path, column: str) -> None:
        super().__init__(path, column)
        self._chat = ChatEncoder(path)
        self.version = self._chat.version
        self._use_size(max(self._size, self._chat.size))
        self.encodings["labels"] = "ndarray:int32"

    def own_ends(self) -> Ends:
        return {"bos": None, "eos": None}

    def look_at(self, sample: Record) -> None:
        self._conversation(sample)

    def tokenize(self, sample: Record, settings: Settings) -> bool:
        parse = settings.special_tokens == "parse"
        ids, sample["labels"], spelt = self._chat.encode(*self._conversation(sample), parse=parse)
        sample[TOKEN_COLUMN] = ids.astype(self._dtype)
        return spelt

    def _conversation(self, sample: Record) -> tuple[Any, Any, Any]:
        return self._take(sample), sample.pop("tools", None), sample.pop("system", None)
