"""`mdsfs show`: one sample, for a person to read."""

import re
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import click

from mdsfs.cli.flags import command, json_flag, sources_argument, with_options
from mdsfs.cli.output import say, say_json, say_table
from mdsfs.cli.running import run_on_shards
from mdsfs.errors import UsageError
from mdsfs.options import Options
from mdsfs.watch.wording import counted

if TYPE_CHECKING:
    from mdsfs.cli.sample import Sample
    from mdsfs.shards.opening import OpenDataset
    from mdsfs.shards.provider import Shards


@command(
    "show",
    "mdsfs show s3://bucket/corpus --sample 12345",
    "mdsfs show s3://bucket/corpus --sample 12345 --tokenizer openai-community/gpt2",
)
@sources_argument
@click.option(
    "--sample", metavar="N", required=True, help="Its number, as in rows/ and in __index__."
)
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
    """Print one sample, with its source and shard. This fetches its shard."""
    from mdsfs.tokenizer import load_decoder

    # Other commands print numbers with commas, and file names have them with leading zeros.
    if not re.fullmatch(r"\d{1,18}|\d{1,3}([,_]\d{3}){1,5}", sample.strip()):
        raise UsageError(f"--sample takes a sample's number, counting from 0, not {sample!r}")
    decode = None if tokenizer is None else load_decoder(tokenizer, offline=options.offline)
    found = run_on_shards(sources, options, partial(_fetch, int(re.sub(r"\D", "", sample))))
    decoded = {} if decode is None else found.decoded(decode)
    if as_json:
        say_json(found.as_json() | ({} if decode is None else {"decoded": decoded}))
        return
    say_table(
        [
            ("sample", str(found.number)),
            ("source", f"{found.source} (its sample {found.number_in_source})"),
            ("shard", f"{found.shard}, {found.shard_file} (its row {found.row})"),
        ]
    )
    for value in found.values:
        description, text = value.as_text()
        _say_block(f"{value.column}: {description}", text)
        if value.column in decoded:
            texts = decoded[value.column]
            _say_block(
                f"{value.column}, decoded", texts if isinstance(texts, str) else "\n".join(texts)
            )


async def _fetch(number: int, opened: "OpenDataset", shards: "Shards") -> "Sample":
    from mdsfs.cli.sample import read_sample

    dataset = opened.dataset
    if number >= dataset.num_samples:
        raise UsageError(
            f"there is no sample {number}: the dataset has "
            f"{counted(dataset.num_samples, 'sample')}, numbered from 0"
        )
    return await shards.use(dataset.locate(number)[0], partial(read_sample, dataset, number))


def _say_block(title: str, text: str) -> None:
    """The indent keeps a dataset's text from passing for a line of ours."""
    say()
    say(title)
    for line in text.split("\n") if text else ():
        say(f"  {line}")
