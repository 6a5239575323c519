"""`mdsfs explain`: what a path in a live mount means, or why it is wrong."""

import click

from mdsfs.cli.flags import command, json_flag
from mdsfs.cli.output import say_json
from mdsfs.errors import UsageError

_COUNT = click.IntRange(1, 65_536)
_BATCH_SIZE = 8


@command(
    "explain",
    "mdsfs explain /mnt/corpus/packed/length=4096/shuffled/seed=7,lanes=64 --ranks 16 --nodes 2",
)
@click.argument("path", type=click.Path(readable=False))
@click.option("--ranks", metavar="N", type=_COUNT, help="The world size. The default is --nodes.")
@click.option("--nodes", metavar="N", type=_COUNT, default=1, help="The nodes that they run on.")
@click.option(
    "--batch-size",
    metavar="N",
    type=_COUNT,
    help=f"A rank's batch size. The default is the one in the path, or {_BATCH_SIZE}.",
)
@json_flag
def explain(
    path: str, ranks: int | None, nodes: int, batch_size: int | None, as_json: bool
) -> None:
    """Say what a path in a mount means, or why it is wrong."""
    from mdsfs.cli.paths.explanation import explanation, say_explanation
    from mdsfs.cli.paths.reading import Job
    from mdsfs.cli.paths.steps import WrongPathError, open_path

    if (ranks := ranks or nodes) < nodes:
        raise UsageError(f"--ranks counts the ranks of all nodes, so it must be at least {nodes}")
    try:
        opened = open_path(path)
    except WrongPathError as error:
        if as_json:
            say_json({"error": error.details})
        raise
    found = explanation(opened, Job(ranks, nodes, batch_size or opened.batch_size or _BATCH_SIZE))
    if as_json:
        say_json(found)
    else:
        say_explanation(found)
