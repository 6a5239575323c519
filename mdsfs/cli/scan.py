"""`mdsfs scan`."""

from collections.abc import Sequence
from functools import partial

import click

from mdsfs.cli.flags import command, parse_part, part_option, sources_argument, with_options
from mdsfs.cli.output import parts_text, say
from mdsfs.cli.running import run_on_shards, visit_shards
from mdsfs.options import Options
from mdsfs.watch.wording import counted


@command(
    "scan",
    "mdsfs scan s3://bucket/corpus",
    "mdsfs scan s3://bucket/corpus --key id",
    "mdsfs scan s3://bucket/corpus --part 3/8 --scan-file s3://bucket/corpus.scan",
)
@sources_argument
@part_option
@click.option(
    "--key",
    "keys",
    metavar="COLUMN",
    multiple=True,
    help="Also index this text or integer column, for keys/COLUMN/VALUE. Repeatable.",
)
@with_options()
def scan(sources: Sequence[str], part: str, keys: Sequence[str], options: Options) -> None:
    """Record the size of every value and the range of the token ids.

    Mounts then have tokens/*/all.bin and packed/, and list files without fetching shards. An
    interrupted scan resumes where it stopped.
    """
    from mdsfs.scan.scanner import Part, make_scan

    share = Part(*parse_part(part))
    outcome = run_on_shards(
        sources,
        options,
        lambda opened, shards: make_scan(
            opened, shards, share, partial(visit_shards, opened), keys
        ),
    )
    read = f"read {counted(outcome.shards_read, 'shard')};"
    if missing := outcome.missing_parts:
        waits = parts_text(missing, share.parts)
        say(f"{read} the scan at {outcome.url} is incomplete, and waits for {waits}")
    else:
        say(f"{read} the scan at {outcome.url} is complete, and mounts can use it")
    for column, duplicates in outcome.keys.items():
        say(f"indexed {column!r}: {_duplicates_text(duplicates.count, duplicates.examples)}")


def _duplicates_text(count: int, examples: Sequence[tuple[int, int]]) -> str:
    if not count:
        return "no duplicates"
    shown = ", ".join(f"sample {sample} repeats {earlier}" for sample, earlier in examples)
    more = ", ..." * (count > len(examples))
    return f"{counted(count, 'duplicate')} ({shown}{more}); keys/ links to the first of each"
