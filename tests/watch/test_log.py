"""What reaches the log, and in what form."""

import logging
import os
import shutil

import pytest

from mdsfs.watch import log as log_module
from mdsfs.watch.log import Log


class Rig:
    def __init__(self, path):
        self.now = 0.0
        self.path = path
        self.log = Log(clock=lambda: self.now)
        self.log.configure("warning", path)
        self.log.use_daemon_format()
        self.logger = logging.Logger("mdsfs.test")
        self.logger.addHandler(self.log)

    def lines(self):
        return self.path.read_text().splitlines()


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path / "logs" / "log")


def test_a_repeated_error_is_written_once_and_then_counted(rig):
    def fail(times):
        for _ in range(times):
            rig.logger.error("shard %d is missing", 7)

    fail(5000)
    rig.log.summarise()
    assert len(rig.lines()) == 1
    rig.now = 61
    rig.log.summarise()
    fail(1)
    assert [line.split(" ", 1)[1] for line in rig.lines()] == [
        "error: shard 7 is missing",
        "error: 4,999 more like this in 61 s: shard 7 is missing",
        "error: shard 7 is missing",
    ]


def test_a_flood_of_different_lines_is_bounded_and_hides_no_other_error(rig):
    for sample in range(5000):
        rig.logger.error("sample %d is malformed", sample)
    rig.logger.error("the disk is full")
    assert len(rig.lines()) == 11
    assert rig.log.problems()[-1].message == "the disk is full"


def test_a_name_cannot_forge_a_line_or_steer_the_terminal(rig):
    rig.logger.warning("no %s", "é\nerror: forged\x1b[2J\u202e\udcff")
    (line,) = rig.lines()
    assert line.endswith(r"warning: no é\nerror: forged\x1b[2J\u202e\udcff")


def test_a_url_in_a_traceback_loses_its_secrets(rig):
    rig.logger.error(
        "failed", exc_info=OSError("https://me:hunter2@host/a?Signature=hunter2 is bad")
    )
    assert rig.lines()[-1] == "  OSError: https://host/a is bad"


def test_a_container_before_an_at_sign_is_kept_but_a_password_is_not(rig):
    rig.logger.error("abfs://box@me/a oci://box@me az://me:hunter2@box az://a@hunter2@box s3://k@b")
    assert rig.lines()[-1].endswith("abfs://box@me/a oci://box@me az://box az://box s3://b")


def test_the_file_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(log_module, "MAX_LOG_BYTES", 1000)
    rig = Rig(tmp_path / "log")
    for number in range(500):
        rig.logger.debug("line %d", number)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 2000
    assert rig.lines()[-1].endswith("line 499")


def test_a_deleted_log_comes_back(rig):
    shutil.rmtree(rig.path.parent)
    rig.logger.error("still here")
    assert rig.lines()[0].endswith("still here")


@pytest.mark.parametrize("ours", [True, False])
def test_only_the_journal_gets_priorities(ours, monkeypatch, capfd):
    stderr = os.fstat(2)
    monkeypatch.setenv("JOURNAL_STREAM", f"{stderr.st_dev}:{stderr.st_ino + (not ours)}")
    rig = Rig(None)
    rig.logger.info("fine")
    rig.logger.warning("slow")
    rig.logger.error("bad")
    assert (capfd.readouterr().err == "<6>fine\n<4>slow\n<3>bad\n") == ours
