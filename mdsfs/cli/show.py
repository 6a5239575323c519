"""`mdsfs show`: one sample, for a person to read."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mdsfs.cli.flags import command, json_flag, sources_argument, with_options
from mdsfs.cli.output import say, say_json, say_table
from mdsfs.cli.running import run_on_shards
from mdsfs.errors import MdsfsError, UsageError
from mdsfs.options import Options
from mdsfs.watch.wording import counted

if TYPE_CHECKING:
    from mdsfs.cli.sample import Sample
    from mdsfs.dataset.origins import SampleOrigin
    from mdsfs.shards.opening import OpenDataset
    from mdsfs.shards.provider import Shards


@command(
    "show",
    "mdsfs show /mnt/corpus/packed/length=4096/shuffled/seed=7 --sample 12345",
    "mdsfs show s3://bucket/corpus --sample 12345 --tokenizer openai-community/gpt2",
)
@sources_argument
@click.option("--sample", metavar="N", required=True, help="Its number, as in a batch's __index__.")
@click.option(
    "--tokenizer",
    metavar="FILE|NAME",
    type=click.Path(readable=False),
    help="Decode the token columns with this tokenizer.json, or this model's on the Hub.",
)
@json_flag
@with_options()
def show(
    sources: Sequence[str], sample: str, tokenizer: str | None, as_json: bool, options: Options
) -> None:
    """Print one sample or packed row, and where it came from.

    Give the dataset's sources, or one folder of a live mount. This fetches the sample's shard.
    """
    from mdsfs.dataset.tokenizer import find_tokenizer

    # Other commands print numbers with commas, and file names have them with leading zeros.
    if not re.fullmatch(r"\d{1,18}|\d{1,3}([,_]\d{3}){1,5}", sample.strip()):
        raise UsageError(f"--sample takes a sample's number, counting from 0, not {sample!r}")
    file = None if tokenizer is None else find_tokenizer(tokenizer, offline=options.offline)
    found = _read(sources, int(re.sub(r"\D", "", sample)), options)
    decoded = {} if file is None else _decoded(found, file)
    if as_json:
        say_json(found.as_json() | ({} if file is None else {"decoded": decoded}))
        return
    if found.origin:
        say_table(_origin_rows(found.origin))
    else:
        say(f"row {found.number}, of {counted(len(found.documents), 'document')}")
        texts = next(iter(decoded.values()), None)
        for place, document in enumerate(found.documents):
            say()
            say_table([*_origin_rows(document.origin), ("tokens", f"{document.length:,}")])
            _say_indented(texts[place] if texts else "")
        decoded = {}
    for value in found.values:
        description, text = value.as_text()
        _say_block(f"{value.column}: {description}", text)
        if value.column in decoded:
            texts = decoded[value.column]
            _say_block(
                f"{value.column}, decoded", texts if isinstance(texts, str) else "\n".join(texts)
            )


def _read(sources: Sequence[str], number: int, options: Options) -> "Sample":
    from mdsfs.cli.paths.samples import read_mounted_sample
    from mdsfs.cli.paths.steps import open_path, top_of

    mounted = top_of(sources[0]) if len(sources) == 1 else None
    # These two folders of a mount are sources in their own right.
    if mounted and mounted[1][:1] not in (("mds",), ("parquet",)):
        return read_mounted_sample(open_path(sources[0]), number)
    return run_on_shards(sources, options, partial(_fetch, number))


async def _fetch(number: int, opened: "OpenDataset", shards: "Shards") -> "Sample":
    from mdsfs.cli.sample import check_number, read_sample

    dataset = opened.dataset
    check_number(number, dataset.num_samples, "sample")
    return await shards.use(dataset.locate(number)[0], partial(read_sample, dataset, number))


def _decoded(sample: "Sample", file: Path) -> dict[str, str | list[str]]:
    from mdsfs.dataset.tokenizer import TextEncoder, load_decoder
    from mdsfs.formats.facts import TOKEN_COLUMN, UNKNOWN_VOCABULARY

    if (
        (recorded := sample.tokenizer)
        and recorded.vocabulary != UNKNOWN_VOCABULARY
        and any(value.column == TOKEN_COLUMN for value in sample.values)
        and recorded.vocabulary != TextEncoder(file).vocabulary_hash()
    ):
        raise MdsfsError(
            f"this sample was tokenized with {recorded.name!r:.200}, and --tokenizer has another "
            "vocabulary, so the text would be wrong: give that tokenizer, or none"
        )
    return sample.decoded(load_decoder(str(file), offline=True))


def _origin_rows(origin: "SampleOrigin") -> list[tuple[str, str]]:
    rows = [
        ("sample", str(origin.sample)),
        ("source", f"{origin.source} (its sample {origin.sample_in_source})"),
        ("shard", f"{origin.shard}, {origin.shard_file} (its row {origin.row})"),
    ]
    if origin.input is not None:
        rows.append(("input", f"{origin.input} (its sample {origin.sample_in_input})"))
    return rows


def _say_block(title: str, text: str) -> None:
    say()
    say(title)
    _say_indented(text)


def _say_indented(text: str) -> None:
    """The indent keeps a dataset's text from passing for a line of ours."""
    for line in text.split("\n") if text else ():
        say(f"  {line}")
