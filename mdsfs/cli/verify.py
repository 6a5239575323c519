"""`mdsfs verify`: check every shard at its source."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mdsfs.cli.flags import command, sources_argument, with_options
from mdsfs.cli.output import say
from mdsfs.cli.running import run_on_shards, visit_shards
from mdsfs.errors import MdsfsError
from mdsfs.options import Options
from mdsfs.watch.wording import counted

if TYPE_CHECKING:
    from mdsfs.shards.opening import OpenDataset
    from mdsfs.shards.provider import Shards


@command("verify", "mdsfs verify s3://bucket/corpus")
@sources_argument
@with_options()
def verify(sources: Sequence[str], options: Options) -> None:
    """Check every shard, and name the bad ones.

    Each is fetched from the store, and checked for size, structure and any hash in the index.
    With --offline, the cached copies are checked.
    """
    run_on_shards(sources, options, _verify)


async def _verify(opened: "OpenDataset", shards: "Shards") -> None:
    from mdsfs.shards.verify import verifier

    every = range(opened.dataset.num_shards)
    total = counted(len(every), "shard")
    if bad := await visit_shards(opened, "verifying", every, verifier(opened, shards)):
        raise MdsfsError(f"{bad:,} of {total} failed the check")
    say(f"checked {total}: none is bad")
