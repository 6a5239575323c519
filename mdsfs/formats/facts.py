"""What `mdsfs convert` records about a dataset, under the top-level key `mdsfs` of its index."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from mdsfs.errors import DatasetError

VERSION = 1
TOKEN_COLUMN = "input_ids"
"""The column that `TokenizerFacts` describe."""


class TokenizerFacts(msgspec.Struct, frozen=True):
    name: str
    """The name on the Hub, or the file's base name."""
    size: int
    """The number of ids."""
    special: dict[str, int]
    vocabulary: str
    """A hash of the ordinary tokens and their ids, so a base model and its chat variant agree."""
    bos: int | None
    """The id that begins every stored document."""
    eos: int | None
    """The id that ends every stored document."""

    def without_ends(self) -> "TokenizerFacts":
        return replace(self, bos=None, eos=None)


class _Facts(msgspec.Struct):
    version: int
    tokenizer: msgspec.Raw = msgspec.Raw(b"null")


def parse_tokenizer_facts(text: msgspec.Raw) -> TokenizerFacts | None:
    """`text` is the value of the key `mdsfs`. Raises `DatasetError`."""
    try:
        facts = msgspec.json.decode(text, type=_Facts)
        if facts.version != VERSION:
            raise DatasetError(
                f"the index's key 'mdsfs' is of version {facts.version}, and this release reads "
                f"version {VERSION}: upgrade mdsfs"
            )
        found: TokenizerFacts | None = _decode_tokenizer(facts.tokenizer)
    except msgspec.ValidationError as error:
        raise DatasetError(f"the index's key 'mdsfs' is not valid: {error}") from None
    return found


_decode_tokenizer = msgspec.json.Decoder(TokenizerFacts | None).decode


def common_facts(each: Sequence[TokenizerFacts | None]) -> TokenizerFacts | None:
    """Returns what holds for several sources together. None stands for one that says nothing.

    Tokenizers with one vocabulary may differ in their special tokens, so the largest is named.
    """
    known = [facts for facts in each if facts]
    if len({facts.vocabulary for facts in known}) != 1:
        return None
    largest = max(known, key=lambda facts: facts.size)
    bos, eos = {facts and facts.bos for facts in each}, {facts and facts.eos for facts in each}
    return replace(
        largest,
        special={text: id for facts in (*known, largest) for text, id in facts.special.items()},
        bos=largest.bos if len(bos) == 1 else None,
        eos=largest.eos if len(eos) == 1 else None,
    )
