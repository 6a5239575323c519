"""Help, completion, wrong usage, and the three ways to give an option."""

import logging
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner
from exceptiongroup import ExceptionGroup

from mdsfs import __version__
from mdsfs.cli.app import COMMANDS
from mdsfs.cli.outcome import exit_status
from mdsfs.cli.settings import split_sources
from mdsfs.errors import MissingError
from mdsfs.options import DECLARED, flag_of
from tests.rig.command import MDSFS
from tests.rig.environment import ROOT


def every_command(command):
    yield command
    for child in getattr(command, "commands", {}).values():
        yield from every_command(child)


ALL = [command for top in COMMANDS.values() for command in every_command(top)]


@pytest.mark.parametrize("command", ALL, ids=lambda command: command.name)
def test_each_help_has_an_example(command):
    assert "Example:" in CliRunner().invoke(command, ["--help"]).output


def test_the_list_of_commands_cuts_no_summary_short(mdsfs):
    listed = mdsfs("--help").stdout.partition("Commands:")[2]
    assert "restart" in listed
    assert "..." not in listed


def test_a_mount_point_given_as_a_source_is_explained(mdsfs, mount, data):
    done = mdsfs("info", mount(data), check=False)
    assert done.returncode == 1
    assert "is an mdsfs mount point. Give its sources" in done.stderr


def test_the_manual_has_every_command_and_flag():
    page = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("commands", "convert"))
    flags = {flag for command in ALL for parameter in command.params for flag in parameter.opts}
    assert flags >= set(map(flag_of, DECLARED))
    assert [flag for flag in flags if flag.startswith("--") and flag not in page] == []
    assert [command.name for command in ALL if command.name not in page] == []


def test_the_help_of_mount_names_every_format(mdsfs):
    said = mdsfs("mount", "--help").stdout.partition("Options:")[0]
    assert all(name in said for name in ("MDS ", "LitData", "Parquet", "--files"))


def test_python_m_gives_the_version():
    said = subprocess.check_output([sys.executable, "-m", "mdsfs", "--version"], text=True)
    assert said == f"mdsfs {__version__}\n"


def test_help_and_status_import_nothing_heavy(mdsfs, mount, data):
    for words in (["--help"], ["status", mount(data)]):
        report = mdsfs(*words, env={"PYTHONPROFILEIMPORTTIME": 1}).stderr
        imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
        assert "click" in imported
        assert not imported & {"boto3", "botocore", "numpy", "trio", "pyfuse3"}


def test_bash_completes_commands_and_flags():
    script = """
        eval "$(_MDSFS_COMPLETE=bash_source "$0")"
        COMP_WORDS=(mdsfs unm) COMP_CWORD=1; _mdsfs_completion "$0"
        COMP_WORDS=(mdsfs mount --cache-s) COMP_CWORD=2; _mdsfs_completion "$0"
        echo "${COMPREPLY[@]}"
    """
    assert subprocess.check_output(["bash", "-c", script, MDSFS]) == b"unmount --cache-size\n"


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["mount", "only-one"], "MOUNTPOINT"),
        (["mount", "./folder", "s3://bucket"], "given last"),
        (["info", "a", "--cache-sise", "1G"], "--cache-size"),
        (["info", "a", "--cache-size", "big"], "50G"),
        (["warm", "a", "--shards", "3-5"], "A:B"),
        (["status", "a", "https://me:hunter2@host/\x1b[2J"], r"https://host/\x1b[2J"),
    ],
)
def test_wrong_usage_is_one_line_and_status_2(mdsfs, words, phrase):
    done = mdsfs(*words, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert phrase in line


def test_a_flag_wins_then_o_then_the_environment(mdsfs):
    def folder(*words):
        return mdsfs("cache", "list", *words, env={"MDSFS_CACHE_DIR": "/none/env"}).stdout.split()[
            -1
        ]

    assert folder() == "/none/env"
    assert folder("-o", "cache_dir=/none/o") == "/none/o"
    assert folder("--cache-dir=/none/flag", "-o", "cache_dir=/none/o") == "/none/flag"


def test_a_space_parts_sources_but_not_a_name():
    listed = " s3://b/my data  /mnt/a b https://h/c "
    assert split_sources(listed) == ["s3://b/my data", "/mnt/a b", "https://h/c"]


@pytest.mark.parametrize(
    ("cause", "said"),
    [(MissingError("it is gone"), "mdsfs: it is gone\n"), (KeyError(1), "this is a bug")],
)
def test_a_failure_in_nested_nurseries_is_one_line(cause, said, capsys, monkeypatch):
    @click.command()
    def failing():
        raise ExceptionGroup("outer", [ExceptionGroup("inner", [cause])])

    for name in ("", "mdsfs", "pyfuse3"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [])
    monkeypatch.setattr(logging, "raiseExceptions", True)
    assert exit_status(failing, "mdsfs", []) == 1
    error = capsys.readouterr().err
    assert said in error
    assert error.count("\n") == 1
