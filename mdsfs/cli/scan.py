"""`mdsfs scan`."""

import re
from collections.abc import Sequence
from functools import partial

import click

from mdsfs.cli.flags import command, sources_argument, with_options
from mdsfs.cli.output import say
from mdsfs.cli.running import run_on_shards, visit_shards
from mdsfs.errors import UsageError
from mdsfs.options import Options
from mdsfs.watch.wording import counted

_SHOWN_PARTS = 10


@command(
    "scan",
    "mdsfs scan s3://bucket/corpus",
    "mdsfs scan s3://bucket/corpus --key id",
    "mdsfs scan s3://bucket/corpus --part 3/8 --scan-file s3://bucket/corpus.scan",
)
@sources_argument
@click.option(
    "--part",
    metavar="K/N",
    default="1/1",
    help="Do the Kth of N shares of the work, counting from 1. The last to finish joins them.",
)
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
    from mdsfs.scan.file_format import MAX_PARTS
    from mdsfs.scan.scanner import Part, make_scan

    found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", part)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= MAX_PARTS:
        raise UsageError(
            f"--part {part!r} is not K/N, such as 3/8, with K from 1 to N and N up to {MAX_PARTS:,}"
        )
    share = Part(int(found[1]), int(found[2]))
    outcome = run_on_shards(
        sources,
        options,
        lambda opened, shards: make_scan(
            opened, shards, share, partial(visit_shards, opened), keys
        ),
    )
    read = f"read {counted(outcome.shards_read, 'shard')};"
    if missing := outcome.missing_parts:
        shown = ", ".join(f"{number}/{share.parts}" for number in missing[:_SHOWN_PARTS])
        more = f" and {len(missing) - _SHOWN_PARTS:,} more" * (len(missing) > _SHOWN_PARTS)
        say(f"{read} the scan at {outcome.url} is incomplete, and waits for {shown}{more}")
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
