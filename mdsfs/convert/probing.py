"""Looks at the first samples, to choose the columns and to notice text that was rendered before."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mdsfs.convert import columns
from mdsfs.convert.inputs.model import Reading
from mdsfs.convert.recipe import Guess, Recipe
from mdsfs.convert.sections import Section
from mdsfs.convert.settings import Settings
from mdsfs.convert.workers import Workers
from mdsfs.errors import DatasetError, UsageError
from mdsfs.formats.columns import check_column_names
from mdsfs.formats.facts import TOKEN_COLUMN

_BLOCK_BYTES = 256 << 10
_TYPED_BY_MAP = 100
"""Every part runs --map on this many first samples, in one worker."""


def choose_encodings(
    sections: Sequence[Section],
    reading: Reading,
    workers: Workers,
    recipe: Recipe,
    settings: Settings,
    earlier: Mapping[str, str] | None,
) -> dict[str, str]:
    """The `earlier` encodings hold, as long as they take our kinds of values."""
    wanted = _TYPED_BY_MAP if recipe.map else sections[0].spans[0][0].typed_by
    wanted = max(wanted, _TYPED_BY_MAP * bool(recipe.tokenizer))
    guesses: list[Guess] = []
    small = replace(reading, block_bytes=min(reading.block_bytes, _BLOCK_BYTES))
    for placed in (placed for section in sections for placed in section.blocks(small)):
        with placed.locating():
            (found,) = workers.call(placed.place, "guesses", placed.block, wanted - len(guesses))
        if len(guesses := guesses + found) == wanted:
            break
    if recipe.map:
        workers.renew()
    if not (guesses and guesses[0].encodings):
        raise DatasetError("the inputs give no sample, or the first sample has no field")
    spelt = [guess.spelt for guess in guesses if guess.spelt]
    if settings.special_tokens is None and 2 * len(spelt) > len(guesses):
        raise UsageError(
            f"{len(spelt):,} of the first {len(guesses):,} texts spell out a special token, such "
            f"as {spelt[0]!r}. If they were rendered by a template, give --special-tokens parse. "
            "If those are ordinary characters, give --special-tokens text"
        )
    names = sorted(guesses[0].encodings)
    check_column_names(names)
    ours = {
        name: columns.settle([g.encodings[name] for g in guesses if name in g.encodings])
        for name in names
    }

    def agree(name: str, theirs: str) -> bool:
        if name == TOKEN_COLUMN and recipe.tokenizer:
            return ours[name] == theirs
        family = columns.family(ours[name])
        return columns.family(theirs) == family or (theirs, family) == ("json", "arrays")

    if earlier and ours.keys() == earlier.keys() and all(agree(*item) for item in earlier.items()):
        return dict(earlier)
    return ours
