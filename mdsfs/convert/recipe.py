"""What the command line asks the workers to do to each record, and what they find out first."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mdsfs.convert.tokenizing import Chats, Texts
from mdsfs.dataset.tokenizer import Ends
from mdsfs.formats.facts import TokenizerFacts


@dataclass(frozen=True)
class Recipe:
    map: str | None
    columns: tuple[str, ...] | None
    tokenizer: Path | None
    text_column: str
    """It holds the messages if `chat` is set."""
    chat: bool = False
    tokenizer_name: str = ""

    @property
    def kept(self) -> set[str] | None:
        """The fields that go on to the tokenizer and the shards, or None for all."""
        if self.columns is None:
            return None
        if not self.tokenizer:
            return set(self.columns)
        return set(self.columns) - set((Chats if self.chat else Texts).MADE) | {self.text_column}

    @property
    def needed(self) -> set[str] | None:
        """`kept`, and the fields that are used if a record has them."""
        return self.kept and self.kept | set(Chats.OPTIONAL * self.chat)


@dataclass(frozen=True)
class Loaded:
    """What only a process that has loaded the recipe can tell."""

    version: str
    """Changes with --map's module, and with the chat template."""
    tokenizer: TokenizerFacts | None
    own_ends: Ends


@dataclass(frozen=True)
class Columns:
    """What the first records, or the dataset, have settled."""

    encodings: Mapping[str, str]
    """In the order of the shards."""
    may_widen: bool
    """Whether a column of integers may still become one of floats."""


class Guess(NamedTuple):
    encodings: dict[str, str]
    """The encoding that suits each value of one sample."""
    spelt: str | None
    """A special token that its text spells out."""


def is_wanted(name: str, wanted: Container[str]) -> bool:
    """The name of a struct stands for all its fields."""
    return name in wanted or ("." in str(name) and is_wanted(name.rpartition(".")[0], wanted))
