"""What scripts/systemd-check does, step by step, each on what the one before left."""

import contextlib
import hashlib
import json
import tempfile
import time
from pathlib import Path

from scripts.programs.container import Container, Machine
from tests.rig.corpus import Corpus
from tests.rig.environment import ACCESS_KEY, SECRET_KEY, wait_until
from tests.rig.faulty import FaultyStore

OLD, NEW = (Corpus(shards=4, per_shard=10, mean_tokens=100, seed=seed) for seed in (1, 2))
UNIT = "mdsfs@corpus"
POINT = "/mnt/my corpus"
READER = """import hashlib, os
os.chdir({!r})
held, digests = [os.open(f"{{i:010d}}.bin", os.O_RDONLY | os.O_DIRECT) for i in range(10)], set()
print("reading", flush=True)
while not os.path.exists("/srv/stop") or not digests:
    parts = [os.pread(fd, 1 << 20, 0) for fd in held]
    parts += [open(f"{{i:010d}}.bin", "rb").read() for i in range(10, 20)]
    digests.add(hashlib.sha1(b"".join(parts)).hexdigest())
print(*digests)
"""


def sample(index: int, point: str = POINT) -> str:
    return f"'{point}/values/input_ids/000000/{index:010d}.bin'"


class Check:
    def __init__(self, node: Machine, store: FaultyStore):
        self.node, self.store, self.run = node, store, node.run
        self.store_settings = (
            f"MDSFS_SOURCE={store.url}\nMDSFS_ENDPOINT_URL={store.endpoint}\n"
            f"AWS_ACCESS_KEY_ID={ACCESS_KEY}\nAWS_SECRET_ACCESS_KEY={SECRET_KEY}\n"
            "MDSFS_PREFETCH_SHARDS=0\n"
        )

    def reads(self, corpus: Corpus, index: int, point: str = POINT, user: str = "alice") -> None:
        digest = self.run(f"sha1sum <{sample(index, point)}", user).split()[0]
        assert digest == hashlib.sha1(corpus.tokens(index).tobytes()).hexdigest()

    def unit(self, key: str) -> str:
        return self.run(f"systemctl show --value -p {key} {UNIT}")

    def mounts(self) -> int:
        return self.run("cat /proc/mounts").count(" fuse.mdsfs ")

    def journal(self, priority: str) -> str:
        return self.run(f"journalctl --sync; journalctl -q -t mdsfs -p {priority}..{priority}")

    def comes_back(self, restarts: int, seconds: int = 30) -> None:
        wait_until(lambda: self.unit("NRestarts") == str(restarts), "a restart", seconds)
        wait_until(lambda: self.unit("SubState") == "running", "the restarted service")
        assert self.mounts() == 1

    def three_commands_set_a_node_up(self):
        self.run("useradd -m alice; useradd -m bob; python3 -m venv --without-pip /opt/mdsfs")
        self.run("/opt/mdsfs/bin/python $(echo /wheels/pip-*)/pip install --no-index /wheels/*.whl")
        self.start_service()

    def start_service(self):
        # The mount helper gets no environment, and must never ask a cloud's metadata service.
        (packages,) = self.node.root.glob("opt/mdsfs/lib/*/site-packages")
        switch_off = "import os; os.environ['AWS_EC2_METADATA_DISABLED'] = 'true'\n"
        (packages / "no-metadata.pth").write_text(switch_off)
        self.run("/opt/mdsfs/bin/mdsfs install")
        settings = f"MDSFS_MOUNTPOINT={POINT}\nMDSFS_ALLOW_OTHER=true\n"
        self.node.write("/etc/mdsfs/corpus.env", self.store_settings + settings)
        self.run(f"chmod 644 /etc/mdsfs/corpus.env; ! systemctl start {UNIT}")
        assert "chmod 600" in self.journal("err")
        self.run(f"chmod 600 /etc/mdsfs/corpus.env; systemctl enable --now {UNIT}")

    def another_user_reads_the_mount_but_not_the_cache(self):
        self.reads(OLD, 5)
        assert "denied" in self.run("ls /var/cache/mdsfs", "alice", check=False)
        status = json.loads(self.run(f"/opt/mdsfs/bin/mdsfs status '{POINT}' --json", "alice"))
        assert "serves s3://bucket" in self.run(status["log"])

    def logs_reach_the_journal_with_their_levels(self):
        self.store.inject("denied", "shard.00003*", times=100)
        assert "Input/output error" in self.run(f"cat {sample(35)}", check=False)
        self.store.heal()
        assert "shard.00003" in self.journal("err")
        assert "serves s3://bucket" in self.journal("info")

    def status(self, point: str = POINT, user: str = "alice") -> dict:
        return json.loads(self.run(f"cat '{point}/status.json'", user))

    @contextlib.contextmanager
    def under_a_reader(self, point: str = POINT, user: str = "alice"):
        """It holds a file and its folder open, and reads past the page cache all the while."""
        script = READER.format(f"{point}/values/input_ids/000000")
        self.node.write("/srv/reader.py", script)
        reader = self.node.start("exec python3 /srv/reader.py", user)
        assert reader.stdout.readline() == "reading\n"
        yield
        self.run("touch /srv/stop")
        digest = hashlib.sha1(b"".join(OLD.tokens(i).tobytes() for i in range(20))).hexdigest()
        assert (output := reader.communicate(timeout=60)[0]).split() == [digest], output
        self.run("rm /srv/stop")

    def a_reader_outlives_kill_9_of_the_daemon(self):
        with self.under_a_reader():
            self.run(f"kill -9 {self.status()['daemon_pid']}")
            assert self.status()["restarts"] == 1
        assert self.unit("NRestarts") == "0"

    def a_reload_moves_a_reader_to_new_code_unless_that_is_broken(self):
        (module,) = self.node.root.glob("opt/mdsfs/lib/*/site-packages/mdsfs/__init__.py")
        serving = module.parent / "daemon/serving.py"
        code = serving.read_text()
        with self.under_a_reader():
            serving.write_text("a half-written file")
            self.run(f"! systemctl reload {UNIT}")
            assert "SyntaxError" in self.journal("err")
            assert self.status()["restarts"] == 1
            serving.write_text(code)
            module.write_text(module.read_text() + "__version__ = '99.0'\n")
            self.run(f"systemctl reload {UNIT}")
            assert (self.status()["version"], self.status()["restarts"]) == ("99.0", 2)
        assert self.unit("NRestarts") == "0"

    def a_reader_outlives_a_daemon_that_is_killed_for_lack_of_memory(self):
        if not self.unit("MemoryCurrent").isdigit():
            return "NOT RUN: this container's systemd has no memory controller"
        with self.under_a_reader():
            before = self.status()
            self.run(f"systemctl set-property --runtime {UNIT} MemoryMax=30M MemorySwapMax=0")
            wait_until(
                lambda: not self.run(f"ls /proc/{before['daemon_pid']} 2>/dev/null", check=False),
                "the OOM killer",
            )
            self.run(f"systemctl set-property --runtime {UNIT} MemoryMax=infinity")
            assert self.status()["pid"] == before["pid"]
        assert self.unit("NRestarts") == "0"
        return None

    def it_comes_back_after_kill_9_of_the_relay(self):
        self.run(f"kill -9 {self.unit('MainPID')}")
        self.comes_back(1)
        self.reads(OLD, 15)

    def the_watchdog_restarts_a_relay_that_stands_still(self):
        self.run(f"kill -STOP {self.unit('MainPID')}")
        self.comes_back(2, seconds=120)
        self.reads(OLD, 16)

    def it_stops_promptly_under_a_waiting_reader(self):
        with self.store.hold(halfway=True):
            reader = self.node.start(f"cat {sample(25)}", "alice")
            wait_until(lambda: self.store.gets("shard.00002*"), "the reader's download")
            began = time.monotonic()
            self.run(f"systemctl stop {UNIT}")
            print(f"    stopped in {time.monotonic() - began:.1f} s")
            assert reader.wait(5) == 1
        assert (self.unit("Result"), self.unit("ExecMainStatus")) == ("success", "0")
        assert self.mounts() == 0

    def a_reboot_keeps_the_cache(self):
        self.node.power_off()
        fetched = len(self.store.gets())
        self.node.boot()
        self.reads(OLD, 5)
        self.reads(OLD, 15)
        assert len(self.store.gets()) == fetched

    def after_a_crash_it_refuses_another_version_until_it_is_started_again(self):
        NEW.write(self.store.folder)
        self.run(f"kill -9 {self.unit('MainPID')}")
        wait_until(lambda: self.unit("ActiveState") == "failed", "the service to fail")
        assert "the dataset has changed" in self.journal("err")
        assert self.mounts() == 0
        self.run(f"systemctl stop {UNIT}; systemctl start {UNIT}")
        self.reads(NEW, 5)

    def a_restart_by_hand_accepts_a_new_version(self):
        time.sleep(1.1)  # The store's clock counts whole seconds.
        OLD.write(self.store.folder)
        self.run(f"systemctl restart {UNIT}")
        self.reads(OLD, 5)

    def a_unit_that_fails_spares_the_mount_that_is_in_its_way(self):
        self.node.write("/etc/mdsfs/other.env", f"MDSFS_SOURCE=/srv\nMDSFS_MOUNTPOINT={POINT}\n")
        self.run("! systemctl start mdsfs@other; systemctl stop mdsfs@other")
        self.reads(OLD, 6)

    def write_fstab(self):
        self.node.write(
            "/root/.aws/credentials",
            f"[default]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}\n",
        )
        options = f"_netdev,nofail,allow_other,region=us-east-1,endpoint_url={self.store.endpoint}"
        self.node.write("/etc/fstab", f"{self.store.url}/ /mnt/fstab mdsfs {options} 0 0\n")

    def fstab_mounts_at_boot_and_umount_unmounts(self):
        self.write_fstab()
        self.node.power_off()
        self.node.boot()
        wait_until(lambda: self.mounts() == 2, "fstab's mount")
        with self.under_a_reader("/mnt/fstab"):
            self.run(f"kill -9 {self.status('/mnt/fstab')['daemon_pid']}")
            assert self.status("/mnt/fstab")["restarts"] == 1
        self.run("umount /mnt/fstab")
        assert self.mounts() == 1
        self.run("mount -a; mount -a")
        assert self.mounts() == 2
        self.run("systemctl stop mnt-fstab.mount")
        assert self.mounts() == 1

    def an_automount_mounts_at_the_first_read(self):
        if not Path("/dev/autofs").exists():
            return "NOT RUN: this kernel has no autofs"
        self.write_fstab()
        self.run(
            "sed -i s/_netdev/_netdev,x-systemd.automount/ /etc/fstab; systemctl daemon-reload"
        )
        self.run("systemctl start mnt-fstab.automount")
        assert self.mounts() == 1
        self.reads(OLD, 8, "/mnt/fstab")
        self.run("systemctl stop mnt-fstab.mount mnt-fstab.automount")
        return None

    def a_user_runs_a_unit_of_their_own(self):
        # On a full system libpam-systemd sets this variable.
        drop_in = "[Service]\nEnvironment=XDG_RUNTIME_DIR=/run/user/%i\n"
        self.node.write("/etc/systemd/system/user@.service.d/runtime.conf", drop_in)
        self.run("systemctl daemon-reload; systemctl start user@$(id -u bob)")

        def as_bob(script):
            return self.run(f"export XDG_RUNTIME_DIR=/run/user/$(id -u); {script}", "bob")

        as_bob("/opt/mdsfs/bin/mdsfs install --user")
        point = "/home/bob/corpus"
        settings = f"{self.store_settings}MDSFS_MOUNTPOINT={point}\n"
        self.node.write("/home/bob/.config/mdsfs/corpus.env", settings)
        self.run("cd /home/bob/.config/mdsfs; chown bob corpus.env; chmod 600 corpus.env")
        as_bob(f"systemctl --user enable --now {UNIT}")
        with self.under_a_reader(point, "bob"):
            as_bob(f"kill -9 {self.status(point, 'bob')['daemon_pid']}")
            as_bob(f"systemctl --user reload {UNIT}")
        assert "denied" in self.run(f"cat {sample(9, point)}", "alice", check=False)
        as_bob(f"kill -9 $(systemctl --user show --value -p MainPID {UNIT})")
        state = f"systemctl --user show --value -p NRestarts -p SubState {UNIT}"
        wait_until(lambda: set(as_bob(state).split()) == {"1", "running"}, "the restart")
        self.reads(OLD, 19, point, "bob")
        as_bob(f"systemctl --user disable --now {UNIT}; /opt/mdsfs/bin/mdsfs install --user --undo")
        assert self.mounts() == 1

    def the_install_is_undone(self):
        self.run(f"systemctl disable --now {UNIT}; /opt/mdsfs/bin/mdsfs install --undo")
        assert self.mounts() == 0
        assert self.run("find /etc/systemd /sbin/ -name '*mdsfs*'") == ""

    STEPS = (
        three_commands_set_a_node_up,
        another_user_reads_the_mount_but_not_the_cache,
        logs_reach_the_journal_with_their_levels,
        a_reader_outlives_kill_9_of_the_daemon,
        a_reload_moves_a_reader_to_new_code_unless_that_is_broken,
        a_reader_outlives_a_daemon_that_is_killed_for_lack_of_memory,
        it_comes_back_after_kill_9_of_the_relay,
        the_watchdog_restarts_a_relay_that_stands_still,
        it_stops_promptly_under_a_waiting_reader,
        a_reboot_keeps_the_cache,
        after_a_crash_it_refuses_another_version_until_it_is_started_again,
        a_restart_by_hand_accepts_a_new_version,
        a_unit_that_fails_spares_the_mount_that_is_in_its_way,
        fstab_mounts_at_boot_and_umount_unmounts,
        an_automount_mounts_at_the_first_read,
        a_user_runs_a_unit_of_their_own,
        the_install_is_undone,
    )


def main() -> None:
    with (
        tempfile.TemporaryDirectory(prefix="mdsfs-systemd-", dir="/var/tmp") as folder,
        FaultyStore(OLD.write(Path(folder, "data"))) as store,
    ):
        node = Container(Path(folder))
        try:
            node.boot()
            print(node.run("systemctl --version").splitlines()[0])
            check = Check(node, store)
            for step in Check.STEPS:
                print(f"{step.__name__.replace('_', ' ')}: {step(check) or 'ok'}", flush=True)
        except (AssertionError, TimeoutError):
            print(node.run("journalctl -b -n 60 --no-pager", check=False))
            raise
        finally:
            node.power_off()


if __name__ == "__main__":
    main()
