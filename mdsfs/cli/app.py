"""The list of commands. Each one imports slow modules only when it runs."""

import click

from mdsfs import __version__
from mdsfs.cli.cache import cache
from mdsfs.cli.convert import convert
from mdsfs.cli.explain import explain
from mdsfs.cli.info import info
from mdsfs.cli.install import install
from mdsfs.cli.mount import helper, mount, restart, unmount
from mdsfs.cli.run import run
from mdsfs.cli.scan import scan
from mdsfs.cli.show import show
from mdsfs.cli.stats import stats
from mdsfs.cli.status import status
from mdsfs.cli.verify import verify
from mdsfs.cli.warm import warm


@click.group(
    commands=[
        mount,
        run,
        unmount,
        restart,
        status,
        info,
        stats,
        show,
        explain,
        warm,
        verify,
        scan,
        convert,
        cache,
        install,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="""\b
Example:
  mkdir ~/corpus && mdsfs mount s3://bucket/corpus ~/corpus
  mdsfs status ~/corpus

\b
Completion, for bash (or zsh_source, or fish_source):
  eval "$(_MDSFS_COMPLETE=bash_source mdsfs)"
""",
)
@click.version_option(__version__, message="mdsfs %(version)s")
def mdsfs() -> None:
    """Mount a remote dataset and read its samples as files."""


COMMANDS = {"mdsfs": mdsfs, "mount.mdsfs": helper}
