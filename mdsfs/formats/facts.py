"""What `mdsfs convert` records about a dataset, under the top-level key `mdsfs` of its index."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec.structs import replace

from mdsfs.errors import DatasetError

VERSION = 1
TOKEN_COLUMN = "input_ids"
"""The column that `TokenizerFacts` describe."""
UNKNOWN_VOCABULARY = ""
"""That of tokens of which only the ends are known. They mix with any others."""

Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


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


class Origin(msgspec.Struct, frozen=True):
    """Consecutive samples that came from one input of `mdsfs convert`, or from unknown ones."""

    url: str | None
    samples: int


class Tokens(msgspec.Struct, frozen=True):
    """One token column, of a shard or of the whole dataset."""

    smallest: int | None
    largest: int | None
    longest: Count
    """The most tokens in one value."""
    malformed: Count | None
    """The first sample whose value is malformed."""


class ScanTotals(msgspec.Struct, frozen=True):
    """The summary of the files in `Facts.scans`. The lists have an element for each shard."""

    shards: str = ""
    """The `Index.content_hash` that it holds for."""
    dtypes: dict[str, str | None] = {}
    files: list[Count] = []
    """The place in `Facts.scans` of the file that has the shard's record."""
    records: list[Count] = []
    """Where in that file the record starts."""
    tokens: dict[str, Tokens] = {}
    token_bytes: dict[str, list[Count]] = {}


class Facts(msgspec.Struct, frozen=True):
    version: int = VERSION
    revision: int = 1
    """Counts the appends. The index of an earlier revision N is kept as `index.N.json`."""
    tokenizer: TokenizerFacts | None = None
    inputs: tuple[Origin, ...] = ()
    scans: tuple[Annotated[str, msgspec.Meta(pattern=r"^index\.[\w.-]+$")], ...] = ()
    """The files beside the index that together hold what a scan would find."""
    columns: dict[str, str] = {}
    """The true encoding of each column that some shards store in another: see `mds.absent`."""
    absent_booleans: dict[str, list[Count]] = {}
    """For each JSON column of booleans, the shards that have a null in it. That null is absent."""
    made_from: tuple[str, ...] | None = None
    """Set if each sample came from that of the same number at the top of a mount.

    It has that mount's fingerprint, and its content fingerprints joined by commas, or else "".
    """
    totals: ScanTotals | None = None


class _Version(msgspec.Struct):
    version: int


def parse_facts(text: msgspec.Raw) -> Facts:
    """`text` is the value of the key `mdsfs`. Raises `DatasetError`."""
    try:
        if (version := msgspec.json.decode(text, type=_Version).version) != VERSION:
            raise DatasetError(
                f"the index's key 'mdsfs' is of version {version}, and this release reads "
                f"version {VERSION}: upgrade mdsfs"
            )
        return msgspec.json.decode(text, type=Facts)
    except msgspec.ValidationError as error:
        raise DatasetError(f"the index's key 'mdsfs' is not valid: {error}") from None


def common_facts(each: Sequence[TokenizerFacts | None]) -> TokenizerFacts | None:
    """Returns what holds for several sources together. None stands for one that says nothing.

    Tokenizers with one vocabulary may differ in their special tokens, so the largest is named.
    """
    known = [facts for facts in each if facts]
    if not known or len({facts.vocabulary for facts in known} - {UNKNOWN_VOCABULARY}) > 1:
        return None
    largest = max(known, key=lambda facts: facts.size)
    bos, eos = {facts and facts.bos for facts in each}, {facts and facts.eos for facts in each}
    return replace(
        largest,
        special={text: id for facts in (*known, largest) for text, id in facts.special.items()},
        bos=largest.bos if len(bos) == 1 else None,
        eos=largest.eos if len(eos) == 1 else None,
    )
