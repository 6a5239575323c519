"""Looks at the first samples, to choose the columns and to notice text that was rendered before."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from mdsfs.convert import columns
from mdsfs.convert.inputs.model import Reading
from mdsfs.convert.recipe import Guess, Recipe, is_wanted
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
    earlier: Mapping[str, str],
    required: Container[str],
) -> dict[str, str]:
    """The `earlier` encodings hold, as long as they take our kinds of values.

    The inputs must have those of them that are `required`. The others need not appear.
    """
    wanted = _TYPED_BY_MAP if recipe.map else sections[0].spans[0][0].typed_by
    wanted = max(wanted, _TYPED_BY_MAP * bool(recipe.tokenizer))
    guesses: list[Guess] = []
    small = replace(reading, block_bytes=min(reading.block_bytes, _BLOCK_BYTES))
    for placed in (placed for section in sections for placed in section.blocks(small)):
        whole = {*earlier}.union(*(guess.encodings for guess in guesses))
        with placed.locating():
            (found,) = workers.call(
                placed.place, "guesses", placed.block, wanted - len(guesses), whole
            )
        if len(guesses := guesses + found) == wanted:
            break
    if recipe.map:
        workers.renew()
    names = sorted({name for guess in guesses for name in guess.encodings})
    for name in sorted(set(recipe.columns or ()) - {recipe.text_column} if guesses else ()):
        if not any(is_wanted(found, {name}) for found in names):
            raise DatasetError(f"the first records have no field {name!r}: check --columns")
    spelt = [guess.spelt for guess in guesses if guess.spelt]
    if settings.special_tokens is None and 2 * len(spelt) > len(guesses):
        raise UsageError(
            f"{len(spelt):,} of the first {len(guesses):,} texts spell out a special token, such "
            f"as {spelt[0]!r}. If they were rendered by a template, give --special-tokens parse. "
            "If those are ordinary characters, give --special-tokens text"
        )
    check_column_names(names)
    each = {name: [g.encodings[name] for g in guesses if name in g.encodings] for name in names}
    # A field that has had no value yet gets its type where it first has one.
    ours = {name: columns.settle(each[name]) for name in names if {*each[name]} != {columns.ABSENT}}
    if not ours:
        raise DatasetError("the inputs give no sample, or the first samples have no value")

    def agrees(name: str, theirs: str) -> bool:
        if name not in ours:
            return name in names or name not in required
        if name == TOKEN_COLUMN and recipe.tokenizer:
            return ours[name] == theirs
        family = columns.family(ours[name])
        return columns.family(theirs) == family or theirs == "json"

    if not all(agrees(*item) for item in earlier.items()):
        raise UsageError(
            f"--append needs the dataset's columns, {dict(earlier)}, but the inputs give {ours}: "
            "match them with --columns or --map"
        )
    return {**earlier, **{name: ours[name] for name in ours if name not in earlier}}
