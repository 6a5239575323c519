"""`mdsfs verify`: check every shard at its source."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mdsfs.cli.flags import command, sources_argument, with_options
from mdsfs.cli.output import say
from mdsfs.cli.running import run_on_shards, visit_shards
from mdsfs.errors import CacheError, MdsfsError, TryAgainError, UsageError
from mdsfs.options import Options
from mdsfs.watch.wording import counted

if TYPE_CHECKING:
    from mdsfs.shards.opening import OpenDataset
    from mdsfs.shards.provider import Shards


@command(
    "verify",
    "mdsfs verify s3://bucket/corpus",
    "mdsfs verify s3://bucket/corpus --bad-list lists/bad.txt",
)
@sources_argument
@click.option(
    "--bad-list",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the samples that cannot be read to this .txt file, as a list for select/except=.",
)
@with_options()
def verify(sources: Sequence[str], bad_list: Path | None, options: Options) -> None:
    """Check every shard, and name the bad ones and their samples.

    Each is fetched from the store, and checked for size, structure and any hash or checksum. A
    cached copy that differs is replaced. With --offline, only the cached copies are checked.
    """
    if bad_list and (bad_list.suffix != ".txt" or not bad_list.parent.is_dir()):
        raise UsageError("--bad-list: give a name that ends in .txt, in a folder that exists")
    run_on_shards(sources, options, partial(_verify, bad_list))


async def _verify(bad_list: Path | None, opened: "OpenDataset", shards: "Shards") -> None:
    from mdsfs.shards.verify import BadValuesError, verifier

    dataset, check = opened.dataset, verifier(opened, shards)
    bad: dict[int, Sequence[int]] = {}
    unanswered, mended = 0, list[int]()

    async def note_if_bad(number: int) -> None:
        nonlocal unanswered
        try:
            if await check(number):
                mended.append(number)
        except BadValuesError as error:
            bad[number] = error.samples
            raise
        except CacheError:
            raise
        except MdsfsError as error:
            bad[number] = samples = range(*dataset.firsts[number : number + 2].tolist())
            unanswered += isinstance(error, TryAgainError)
            held = f"samples {samples[0]} to {samples[-1]}" if samples else "no samples"
            raise type(error)(f"{str(error).removesuffix('.')}. The shard has {held}.") from error

    every = range(dataset.num_shards)
    total = counted(len(every), "shard")
    await visit_shards(opened, "verifying", every, note_if_bad)
    for number in sorted(mended):
        say(f"replaced the cached copy of shard {number}, which was damaged")
    if mended:
        say("A live mount may have served those bytes: unmount it, and mount it again.")
    if unanswered:
        unwritten = ", and --bad-list is not written" * bool(bad_list)
        raise MdsfsError(
            f"{len(bad):,} of {total} failed the check. The store did not answer for "
            f"{unanswered:,} of them, which may be sound{unwritten}: run the command again"
        )
    if bad_list:
        _write_list(bad_list, dataset.fingerprint, [bad[number] for number in sorted(bad)])
        say(f"wrote {counted(sum(map(len, bad.values())), 'sample')} to {bad_list}")
    if bad:
        remedy = "; --bad-list FILE writes the bad samples as a list for select/except="
        if bad_list:
            remedy = f"; to go on without them, read select/except={bad_list.stem}"
        raise MdsfsError(f"{len(bad):,} of {total} failed the check{remedy}")
    say(f"checked {total}: none is bad{' in the store' * bool(mended)}")


def _write_list(path: Path, fingerprint: str, shards: Sequence[Sequence[int]]) -> None:
    """A mount may be watching the folder, so the list appears whole or not at all."""
    temporary = path.with_name(f".{path.name}.part")
    try:
        with temporary.open("w") as file:
            file.write(f"# fingerprint {fingerprint}\n")
            for samples in shards:
                file.writelines(f"{sample}\n" for sample in samples)
        temporary.replace(path)
    except OSError as error:
        raise MdsfsError(f"--bad-list: cannot write {path}: {error.strerror}") from None
