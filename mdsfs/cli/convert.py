"""`mdsfs convert`."""

import os
import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from mdsfs.cli.flags import command, json_flag, parse_part, part_option, with_options
from mdsfs.cli.output import parts_text, say, say_json
from mdsfs.cli.progress import progress
from mdsfs.errors import UsageError
from mdsfs.options import DECLARED, Options, flag_of
from mdsfs.watch.wording import counted, size_text, without_secrets

if TYPE_CHECKING:
    from mdsfs.convert.conversion import Outcome

_STORE_OPTIONS = [name for name, option in DECLARED.items() if option.group == "S3"]
_OTHER_OPTIONS = ["store_option", "fetch_timeout", "max_downloads", "log_level", "log_file"]
_SHARD_SIZES = range(1 << 10, (2 << 30) + 1)


@command(
    "convert",
    "mdsfs convert 'raw/*.jsonl.gz' corpus --tokenizer openai-community/gpt2",
    "mdsfs convert chats.jsonl chats --tokenizer ./my-model --chat messages",
    "mdsfs convert s3://bucket/raw s3://bucket/corpus --map clean:keep_english --part 3/8",
    "mdsfs convert photos.zip photos --files --compression none",
    "mdsfs convert train.bin corpus --tokens uint16 --eos 50256",
)
@click.argument(
    "inputs", metavar="INPUT...", nargs=-1, required=True, type=click.Path(readable=False)
)
@click.argument("output", type=click.Path(readable=False))
@click.option(
    "--tokenizer",
    metavar="FILE|NAME",
    help="Replace the text by input_ids. A tokenizer.json, or a model on the Hub.",
)
@click.option(
    "--text-column",
    metavar="NAME",
    help="The column to tokenize. Default: text, or data with --files.",
)
@click.option(
    "--chat",
    metavar="COLUMN",
    help="Render its messages by the model's template, and store input_ids and labels.",
)
@click.option("--eos", metavar="ID|none", help="Ends each document. Default: the tokenizer's.")
@click.option(
    "--bos", metavar="ID|none", help="Begins each document. Default: what the tokenizer puts first."
)
@click.option(
    "--special-tokens",
    type=click.Choice(["text", "parse"], case_sensitive=False),
    help="What a special token is that a text spells out. Default: text.",
)
@click.option(
    "--tokens",
    metavar="DTYPE",
    type=click.Choice(["uint8", "uint16", "uint32", "int16", "int32", "int64"], False),
    help="Read flat tokens, such as uint16, and cut them into documents after each --eos.",
)
@click.option("--as-text", metavar="A,B", help="Columns of a CSV file that are not numbers.")
@click.option(
    "--quotes",
    type=click.Choice(["parse", "text"], case_sensitive=False),
    help="Whether quotes in CSV or TSV enclose a cell, or are ordinary text. Default: parse.",
)
@click.option("--columns", metavar="A,B", help="Keep only these columns, and the tokens.")
@click.option(
    "--map",
    "function",
    metavar="MODULE:FUNCTION",
    help="Takes a record, and returns or yields none, one or many.",
)
@click.option("--files", is_flag=True, help="Make a sample of each file, with path and data.")
@click.option(
    "--order",
    type=click.Choice(["shuffled", "name"], case_sensitive=False),
    help="Of the files under --files. Default: shuffled.",
)
@click.option(
    "--shard-size", metavar="SIZE", default="64M", help="Before compression. Default: 64M."
)
@click.option(
    "--compression",
    type=click.Choice(["zstd", "none"], case_sensitive=False),
    default="zstd",
    help="Default: zstd.",
)
@click.option(
    "--workers", metavar="N", type=click.IntRange(1, 1024), help="Default: one for each core."
)
@part_option
@click.option("--append", is_flag=True, help="Add to a dataset that has the same columns.")
@json_flag
@with_options(_STORE_OPTIONS + _OTHER_OPTIONS)
def convert(
    inputs: Sequence[str],
    output: str,
    tokenizer: str | None,
    text_column: str | None,
    chat: str | None,
    tokens: str | None,
    as_text: str | None,
    quotes: str | None,
    columns: str | None,
    function: str | None,
    files: bool,
    shard_size: str,
    compression: str,
    workers: int | None,
    part: str,
    append: bool,
    as_json: bool,
    options: Options,
    **settings: str | None,
) -> None:
    """Make an MDS dataset from records, tokens, files or a mount.

    Records are JSON, CSV, Parquet, Arrow or WebDataset. Each INPUT is a file, a pattern or a
    folder, in any store. OUTPUT is a folder or an s3:// URL.
    An interrupted conversion resumes where it stopped.
    """
    from mdsfs.convert.workers import ConvertWorker

    # It does its imports while we do ours.
    click.get_current_context().call_on_close((first := ConvertWorker()).stop)
    from mdsfs.convert import conversion
    from mdsfs.convert.inputs.model import Hints
    from mdsfs.convert.recipe import Recipe
    from mdsfs.dataset.tokenizer import find_tokenizer

    number, parts = parse_part(part)
    typed = {name: value for name, value in settings.items() if value is not None}
    if tokens and (tokenizer is not None or files):
        raise UsageError("--tokens reads tokens as they are: drop --tokenizer and --files")
    eos = _stored_eos(typed.pop("eos", None), tokens) if tokenizer is None else None
    _check_together(tokenizer, text_column, chat, files, typed)
    names = None if columns is None else _names(columns)
    if names == ():
        raise UsageError("--columns names no column")
    path, name = None, ""
    if tokenizer is not None:
        path = find_tokenizer(tokenizer, with_settings=True, for_chat=chat is not None)
        is_local = os.path.exists(local := os.path.abspath(os.path.expanduser(tokenizer)))
        name = os.path.basename(local) if is_local else tokenizer.strip().removesuffix("/")
    request = conversion.Request(
        inputs,
        output,
        Recipe(
            function,
            names,
            path,
            chat or text_column or ("data" if files and not function else "text"),
            chat=chat is not None,
            tokenizer_name=name,
        ),
        whole_files=files,
        shard_size=_shard_size(shard_size),
        compression=None if compression == "none" else compression,
        workers=workers or len(os.sched_getaffinity(0)),
        part=number,
        parts=parts,
        append=append,
        typed=typed,
        hints=Hints(tokens, eos, _names(as_text or ""), quotes),
    )
    show_progress = partial(progress, "converting", in_bytes=True)
    outcome = conversion.convert(request, options, show_progress, first)
    facts = _facts(outcome, options)
    if as_json:
        return say_json(facts)
    wrote = f"wrote {counted(outcome.shards_written, 'shard')};"
    if outcome.passed_over:
        say(f"passed over {counted(outcome.passed_over, 'input')} that the dataset has already")
    if not outcome.dataset:
        waits = parts_text(outcome.missing_parts, parts)
        return say(f"{wrote} {outcome.url} is incomplete, and waits for {waits}")
    if (records := facts["records_in"]) is not None:
        say(f"{counted(records, 'record')} in, {counted(facts['samples_out'], 'sample')} out")
    if lacking := facts["records_with_absent_values"]:
        say(f"{counted(lacking, 'record')} lacked a field that the first records have")
    if spelt := facts["records_with_special_tokens"]:
        assert outcome.finished
        is_parsed = outcome.finished.settings.special_tokens == "parse"
        result = "stored as that token" if is_parsed else "kept as plain text"
        say(f"{counted(spelt, 'record')} spelt out a special token, which was {result}")
    if mended := facts["records_mended"]:
        say(f"{counted(mended, 'record')} had half of a surrogate pair, which became U+FFFD")
    say(
        f"{wrote} {outcome.url} is complete, with {counted(facts['num_samples'], 'sample')} in "
        f"{counted(facts['num_shards'], 'shard')} ({size_text(facts['stored_bytes'])})"
    )
    say("columns: " + ", ".join(f"{name} ({kind})" for name, kind in facts["columns"].items()))
    if (stored := outcome.dataset.about.tokenizer) and stored.eos is not None:
        begins = "" if stored.bos is None else f"begins with bos={stored.bos} and "
        say(f"each document {begins}ends with eos={stored.eos}; pack it as packed/length=4096")
    elif outcome.eos is not None:
        say(f"pack it with eos={outcome.eos}, as in packed/length=4096,eos={outcome.eos}")
    return say(facts["mount_command"])


def _check_together(
    tokenizer: str | None,
    text_column: str | None,
    chat: str | None,
    files: bool,
    typed: Mapping[str, str],
) -> None:
    given = {"text_column": text_column, "chat": chat, **typed}
    flags = [flag_of(name) for name, value in given.items() if value is not None]
    if "--order" in flags and not files:
        raise UsageError("--order is for --files. To shuffle records, read shuffled/ in a mount")
    for flag in flags:
        if tokenizer is None and flag != "--order":
            raise UsageError(f"{flag} is for --tokenizer: give that too")
        if chat is not None and flag in ("--text-column", "--bos", "--eos"):
            raise UsageError(f"with --chat, the template decides what is stored: drop {flag}")
    if chat is not None and typed.get("special_tokens") == "text":
        raise UsageError("a chat template parses all special tokens: drop --special-tokens text")


def _names(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def _stored_eos(text: str | None, dtype: str | None) -> int | None:
    """--eos without a tokenizer names the id that the inputs' documents end with already."""
    if text is None and dtype:
        raise UsageError("--tokens needs --eos ID, the token that ends a document, or --eos none")
    if text is None or text.strip().lower() == "none":
        return None
    if not text.strip().isdecimal():
        raise UsageError(f"without --tokenizer, --eos takes a number or none, not {text!r}")
    return int(text)


def _shard_size(text: str) -> int:
    try:
        size = DECLARED["cache_size"].parse(text.strip())
    except ValueError:
        size = 0
    if not isinstance(size, int) or size not in _SHARD_SIZES:
        raise UsageError(f"--shard-size takes a size from 1K to 2G, such as 64M, not {text!r}")
    return size


def _facts(outcome: "Outcome", options: Options) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "url": outcome.url,
        "complete": outcome.dataset is not None,
        "missing_parts": outcome.missing_parts,
        "shards_written": outcome.shards_written,
        "inputs_passed_over": outcome.passed_over,
        "eos": outcome.eos,
    }
    if outcome.dataset is None:
        return facts
    from mdsfs.convert.samples import LACKING, MENDED, READ, SPELT

    shards, finished = outcome.dataset.shards, outcome.finished
    records = finished.records if finished else {}
    return facts | {
        "records_in": records.get(READ),
        "samples_out": finished.samples if finished else 0,
        "records_with_absent_values": records.get(LACKING, 0),
        "records_with_special_tokens": records.get(SPELT, 0),
        "records_mended": records.get(MENDED, 0),
        "num_samples": sum(shard["samples"] for shard in shards),
        "num_shards": len(shards),
        "stored_bytes": sum((s.get("zip_data") or s["raw_data"])["bytes"] for s in shards),
        "columns": outcome.dataset.types,
        "mount_command": _mount_command(outcome.url, options),
    }


def _mount_command(url: str, options: Options) -> str:
    point = "~/mnt/" + shlex.quote(url.rpartition("/")[2])
    flags = []
    for name in () if url.startswith("/") else _STORE_OPTIONS:
        if value := getattr(options, name):
            flags += [flag_of(name)] + [without_secrets(str(value))] * (value is not True)
    return f"mkdir -p {point} && mdsfs mount {shlex.join([*flags, url])} {point}"
