"""`mdsfs run`: what the command sees, which signals it gets, and what is left afterwards."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mdsfs.cli.job import JOB_SIGNALS
from tests.cli.life_cycle import SAMPLE, has_ended
from tests.rig.command import MDSFS
from tests.rig.environment import environment_with, wait_until
from tests.rig.mounts import is_mounted, mount_points
from tests.rig.needs import need
from tests.rig.usage import family

# It prints each signal's number, and obeys a line of Python at a time.
TRAINER = """import os, signal, sys, threading
signals = [1, 2, 3, 10, 12, 15]
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
def report():
    while True:
        os.write(1, b"%d\\n" % signal.sigwait(signals))
threading.Thread(target=report, daemon=True).start()
print("ready", flush=True)
for line in sys.stdin:
    print(eval(line), flush=True)
"""


class Job(subprocess.Popen):
    def __init__(self, data, point, *flags, **popen):
        self.point = point
        command = [MDSFS, "run", data, point, *flags, "--", sys.executable, "-Sc", TRAINER]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        super().__init__(command, start_new_session=True, **pipes, **popen)

    def line(self):
        return self.stdout.readline().strip()

    def ask(self, code):
        print(code, file=self.stdin, flush=True)
        return self.line()

    def read(self, name):
        return bytes.fromhex(self.ask(f"open({str(self.point / name)!r}, 'rb').read().hex()"))

    def status(self):
        return json.loads(self.read("status.json"))

    def signals_after(self, send, signum):
        """A second signal, which is passed on in its turn, shows that no more will come."""
        send(signum)
        got = [int(self.line())]
        own = Path(f"/proc/{self.pid}/status")
        wait_until(lambda: f"ShdPnd:\t{0:016}" in own.read_text(), "mdsfs to take the signal")
        marker = signal.SIGTERM if signum != signal.SIGTERM else signal.SIGUSR2
        self.send_signal(marker)
        return got + [int(line) for line in iter(self.line, str(int(marker)))]

    def signal_all(self, signum):
        for pid in family(self.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signum)

    def finish(self):
        self.stdin.close()
        return self.wait(30)


@pytest.fixture
def start(data, point):
    jobs = []

    def start(*flags, count=1, **popen):
        jobs.extend(Job(data, point, *flags, **popen) for _ in range(count))
        assert [job.line() for job in jobs[-count:]] == ["ready"] * count
        return jobs[-1] if count == 1 else jobs[-count:]

    yield start
    for job in jobs:
        with job:
            job.kill()


def test_each_signal_arrives_once_however_it_is_sent(start, corpus, point):
    need("root")
    job = start()
    before = job.status()
    to_group = lambda signum: os.killpg(job.pid, signum)  # noqa: E731
    for send in (job.send_signal, to_group, job.signal_all):
        for signum in sorted(JOB_SIGNALS):
            assert job.signals_after(send, signum) == [signum]
    job.ask("os.setsid()")  # As `timeout` and a shell with job control leave the group.
    for send in (to_group, job.signal_all):
        assert job.signals_after(send, signal.SIGUSR1) == [signal.SIGUSR1]
    assert job.read(SAMPLE) == corpus.tokens(30).tobytes()
    after = json.loads(Path(f"/proc/{job.pid}/root{point}/status.json").read_bytes())
    assert (after["pid"], after["daemon_pid"]) == (before["pid"], before["daemon_pid"])
    assert not is_mounted(point)
    pids = family(job.pid)
    assert job.finish() == 0
    assert has_ended(before["pid"])
    wait_until(lambda: all(map(has_ended, pids)), "every process to end")


def test_ctrl_c_arrives_once_and_so_does_the_terminals_hangup(start):
    keyboard, terminal = pty.openpty()
    job = start(preexec_fn=lambda: os.close(os.open(os.ttyname(terminal), os.O_RDWR)))
    assert job.signals_after(lambda _: os.write(keyboard, b"\3"), signal.SIGINT) == [signal.SIGINT]
    assert job.signals_after(lambda _: os.close(keyboard), signal.SIGHUP) == [signal.SIGHUP]
    os.close(terminal)
    assert job.finish() == 0


def test_tasks_have_a_mount_each_and_a_killed_one_leaves_nothing(start, corpus, point, tmp_path):
    need("root")
    first, second = start(f"--cache-dir={tmp_path}/cache", count=2)
    assert first.read(SAMPLE) == corpus.tokens(30).tobytes()
    assert first.status()["pid"] != second.status()["pid"]
    pids = family(first.pid)
    first.kill()
    wait_until(lambda: all(map(has_ended, pids)), "every process to end")
    assert not is_mounted(point)
    assert second.read(SAMPLE) == corpus.tokens(30).tobytes()
    assert second.status()["downloads"] == 0
    assert second.ask(f"os.system('{MDSFS} status {point} | grep -q fingerprint')") == "0"
    assert second.finish() == 0


def test_the_last_job_unmounts_a_shared_mount(start, corpus, point):
    maker = start("--shared")
    killed, last = start("--shared", count=2)
    assert mount_points().count(point) == 1
    relay = maker.status()["pid"]
    assert maker.finish() == 0
    killed.kill()
    killed.wait()
    assert last.read(SAMPLE) == corpus.tokens(30).tobytes()
    assert last.finish() == 0
    assert not is_mounted(point)
    wait_until(lambda: has_ended(relay), "the relay to end")


def test_a_jobs_mount_stays_if_someone_has_asked_for_it_too(mdsfs, data, point):
    mdsfs("run", data, point, "--shared", "--", MDSFS, "mount", data, point)
    assert is_mounted(point)


def test_a_job_uses_a_mount_that_was_made_by_hand_and_leaves_it(mdsfs, mount, data, point):
    mounted = mount(data, mountpoint=point)
    shown = mdsfs("run", data, point, "--", "cat", point / "status.json").stdout
    assert json.loads(shown)["pid"] == mounted.status()["pid"]
    other = mdsfs("run", data, data, point, "--", "echo", "ran", check=False)
    assert (other.returncode, other.stdout) == (1, "")
    mounted.kill()
    assert "fingerprint" in mdsfs("run", data, point, "--", "cat", point / "status.json").stdout
    assert not is_mounted(point)


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill -9 $$"], -signal.SIGKILL),
        (["sh", "-c", "kill -USR1 $$"], -signal.SIGUSR1),
        (["no-such-program"], 127),
    ],
)
def test_it_exits_as_the_command_did(command, status, mdsfs, data, point):
    assert mdsfs("run", data, point, "--shared", "--", *command, check=False).returncode == status
    assert not is_mounted(point)


def test_the_command_gets_its_arguments_environment_and_descriptors_untouched(data, point):
    code = """import os, signal, sys
os.write(int(sys.argv[1]), repr([sys.argv[2:], signal.pthread_sigmask(0, [])]).encode())
print(open("/proc/self/environ").read(), end="")"""
    environ = environment_with(
        {"OPENBLAS_NUM_THREADS": None, "MDSFS_SOURCE": data, "MDSFS_MOUNTPOINT": point / "new/er"}
    )
    reading, writing = os.pipe()
    command = [MDSFS, "run", "--", sys.executable, "-Sc", code, str(writing), "--", "--help"]
    seen = subprocess.check_output(command, env=environ, pass_fds=[writing], text=True, timeout=60)
    os.close(writing)
    assert seen == "".join(f"{name}={value}\0" for name, value in environ.items())
    with open(reading) as pipe:
        assert pipe.read() == "[['--', '--help'], set()]"


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_before_the_mount_serves_ends_the_job(signum, faulty, data, point):
    store = faulty(data)
    with store.hold("index.json"):
        job = Job(store.url, point, "--shared", f"--endpoint-url={store.endpoint}")
        wait_until(lambda: store.gets("index.json"))
        pids = family(job.pid)
        job.send_signal(signum)
        assert job.wait(30) == -signum
    assert job.communicate()[0] == ""
    wait_until(lambda: all(map(has_ended, pids)), "every process to end")
    assert not is_mounted(point)


def test_the_command_does_not_run_without_its_mount(mdsfs, data, point):
    missing = mdsfs("run", data / "nothing", point, "--", "echo", "ran", check=False)
    assert (missing.returncode, missing.stdout) == (1, "")
    assert "index.json" in missing.stderr
    unmarked = mdsfs("run", data, point, "true", check=False)
    assert unmarked.returncode == 2 and "after `--`" in unmarked.stderr
