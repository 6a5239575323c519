"""The choices that a resumed conversion and --append take over from the run that began."""

from collections.abc import Mapping
from typing import Any

import msgspec

from mdsfs.dataset.tokenizer import Ends
from mdsfs.errors import UsageError
from mdsfs.formats.facts import TokenizerFacts

_SHOWN_TOKENS = 20


class Settings(msgspec.Struct, frozen=True):
    """The defaults are what version 1 of the format did."""

    bos: int | None = None
    eos: int | None = None
    special_tokens: str | None = "text"
    """None is as "text", but the user has not said so."""
    order: str = "name"

    @property
    def effect(self) -> list[object]:
        """Equal for two settings that give the same samples."""
        return [self.bos, self.eos, self.special_tokens == "parse", self.order]


def choose_settings(
    typed: Mapping[str, str],
    fixed: Mapping[str, Any],
    usual: Mapping[str, Any],
    tokenizer: TokenizerFacts | None,
    own_ends: Ends,
) -> Settings:
    """A setting is what OUTPUT has `fixed`, or else what the user `typed`, or else the `usual`."""
    chosen: dict[str, Any] = {"special_tokens": None, "order": "shuffled", **usual, **typed}
    for end in ("bos", "eos") if tokenizer else ():
        assert tokenizer
        if end in typed:
            chosen[end] = _token(end, typed[end], tokenizer, own_ends)
        elif end not in fixed:
            if end not in own_ends:
                place = "begins" if end == "bos" else "ends"
                raise UsageError(
                    f"{tokenizer.name!r} does not say which token {place} a document: give "
                    f"--{end} ID, or --{end} none. {_special_tokens(tokenizer)}"
                )
            chosen[end] = own_ends[end]
    for name in fixed.keys() & typed.keys():
        if chosen[name] != fixed[name]:
            flag = "--" + name.replace("_", "-")
            raise UsageError(
                f"OUTPUT was begun with {flag} {'none' if fixed[name] is None else fixed[name]}: "
                f"leave out {flag} to go on in that way, or convert into a new folder"
            )
    return Settings(**chosen | dict(fixed))


def _token(end: str, text: str, tokenizer: TokenizerFacts, own_ends: Ends) -> int | None:
    if (text := text.strip()).lower() == "none":
        return None
    token = int(text) if text.isdecimal() else tokenizer.special.get(text)
    allowed = {*tokenizer.special.values(), *own_ends.values()} - {None} or range(tokenizer.size)
    if token is None or token not in allowed:
        raise UsageError(
            f"--{end} {text!r} is not a special token of {tokenizer.name!r}. "
            + _special_tokens(tokenizer)
        )
    return token


def _special_tokens(tokenizer: TokenizerFacts) -> str:
    tokens = [f"{token} {text!r}" for text, token in tokenizer.special.items()]
    shown = ", ".join(tokens[:_SHOWN_TOKENS]) + ", ..." * (len(tokens) > _SHOWN_TOKENS)
    return f"Its special tokens are: {shown or 'none'}"
