"""What runs under QEMU: the systemd steps that need a whole kernel, fills, and the loader."""

import json
import os
import time
import zlib
from pathlib import Path

from scripts.programs.clusters.node import (
    ADDRESS,
    WORK,
    mount_points,
    run,
    run_steps,
    store_variables,
    wait_for,
)
from scripts.programs.clusters.training import PYTHON, Training, start_store
from scripts.programs.container import Machine
from scripts.programs.systemd_check import OLD, UNIT, Check
from tests.rig.corpus import Corpus
from tests.rig.faulty import FaultyStore
from tests.rig.usage import family

FILL_MEMORY = """import sys
held = []
while int(open(f"/proc/{sys.argv[1]}/statm").read().split()[1]):
    held.append(b"x" * (256 << 10))
"""
MANY = Corpus(shards=2, per_shard=1500, mean_tokens=600)
READ_IN_ORDER = """import re, sys, zlib
def requests():
    return int(re.search(r"syscw: (.*)", open(f"/proc/{sys.argv[1]}/io").read())[1])
before = requests()
for number, expected in enumerate(open("/srv/sums").read().split()):
    path = f"/srv/many/values/input_ids/000000/{number:010d}.bin"
    assert zlib.crc32(open(path, "rb", buffering=0).read()) == int(expected), path
print(requests() - before)
"""


class GuestCheck(Check):
    def the_service_serves_samples(self) -> str:
        self.run("useradd -m alice")
        self.start_service()
        for index in (0, 15, 39):
            self.reads(OLD, index)
        return f"Linux {os.uname().release}"

    def a_reader_outlives_the_units_out_of_memory_kill(self) -> None:
        """Another process takes the unit's memory. The kernel must kill fillers, then the daemon.

        Linux 6.1 may kill again before the daemon's memory is free. The other process's score makes
        it the next choice, ahead of the relay.
        """
        cgroup = f"/sys/fs/cgroup{self.unit('ControlGroup')}"
        limit = f"systemctl set-property --runtime {UNIT} MemorySwapMax=0 MemoryMax="
        enter = "echo 100 >/proc/self/oom_score_adj; echo $$ >cgroup.procs"
        self.node.write("/srv/fill.py", FILL_MEMORY)
        with self.under_a_reader():
            before = self.status()
            self.run(f"{limit}{int(self.unit('MemoryCurrent')) + (8 << 20)}")
            take = f"exec python3 /srv/fill.py {before['daemon_pid']}"
            self.run(f"cd {cgroup}; {enter}; {take}", check=False)
            self.run(f"{limit}infinity")
            after = self.status()
        assert (after["pid"], after["restarts"]) == (before["pid"], before["restarts"] + 1)
        assert self.unit("NRestarts") == "0"

    def an_idle_timeout_clears_an_automount_whose_relay_was_killed(self) -> None:
        self.run("sed -i s/_netdev/_netdev,x-systemd.idle-timeout=15/ /etc/fstab")
        self.run("systemctl daemon-reload; systemctl start mnt-fstab.automount")
        self.run(f"kill -9 {self.status('/mnt/fstab')['pid']}")
        # A request that comes while the relay is still dying is aborted. Later ones are refused.
        said = self.run("! stat -f /mnt/fstab && ! stat -f /mnt/fstab")
        assert "not connected" in said, said
        wait_for(lambda: "/mnt/fstab" not in mount_points(), "the idle timeout")
        self.reads(OLD, 9, "/mnt/fstab")
        self.run("systemctl stop mnt-fstab.mount mnt-fstab.automount")

    def a_users_files_are_filled_ahead_and_no_kill_leaves_a_hang(self) -> str:
        MANY.write(WORK / "many-data", compression=None)
        sums = (str(zlib.crc32(MANY.tokens(number))) for number in range(len(MANY)))
        self.node.write("/srv/sums", " ".join(sums))
        self.node.write("/srv/in_order.py", READ_IN_ORDER)
        self.node.write("/srv/race.py", Path("tests/relay/racing_reader.py").read_text())
        run("chmod 666 /dev/fuse; mkdir /srv/many; chown alice /srv/many")
        for victims in ("the relay", "all"):
            self.run("mdsfs mount /srv/many-data /srv/many", "alice")
            relay = json.loads(self.run("cat /srv/many/status.json", "alice"))["pid"]
            requests = int(self.run(f"python3 /srv/in_order.py {relay}", "alice"))
            assert requests < len(MANY), f"{requests} requests: the files were not filled ahead"
            race = "exec python3 /srv/race.py /srv/many/values/input_ids /srv/sums"
            readers = [self.node.start(f"{race} {seed}", "alice") for seed in range(2)]
            time.sleep(2)
            ours = family(relay)
            run(f"kill -9 {ours[-1]}")
            time.sleep(2)
            assert [reader.poll() for reader in readers] == [None, None]
            run(
                f"kill -9 {relay if victims == 'the relay' else ' '.join(map(str, family(relay)))}",
                check=False,
            )
            assert [reader.wait(60) for reader in readers] == [0, 0]
            self.run("mdsfs unmount /srv/many", "alice")
        return f"{requests} requests for {len(MANY)} files"

    def the_loader_reads_directly_and_by_batch_files_and_outlives_a_daemon(self) -> None:
        run(f"ip address add {ADDRESS}/32 dev lo")
        store, point = start_store(), WORK / "corpus"
        (WORK / "python").write_text(PYTHON)
        mount = f"mkdir {point}; mdsfs mount {store.url}/corpus {point} --allow-other"
        run(mount, env=os.environ | store_variables(store.endpoint))
        orders = []
        for direct in (True, False):
            training = Training(f"direct-{direct}")
            train = f"MDSFS_LOADER_DIRECT={direct} sh {WORK}/python train.py {point}"
            trainer = self.node.start(f"cd {training.folder}; {train}", "alice")
            wait_for(lambda t=training, p=trainer: t.batches() or p.poll(), "the trainer")
            assert trainer.poll() is None, trainer.communicate()[0]
            training.wait_until_paused()
            run(f"kill -9 {self.status(str(point))['daemon_pid']}")
            training.allow()
            output = trainer.communicate()[0]
            assert trainer.returncode == 0, output
            assert training.batches()[-1]["direct"] == direct
            orders.append(training.order())
        assert orders[0] == orders[1]
        run(f"mdsfs unmount {point}")


if __name__ == "__main__":
    check = GuestCheck(Machine(), FaultyStore(OLD.write(WORK / "data")))
    run_steps(
        [
            check.the_service_serves_samples,
            check.a_users_files_are_filled_ahead_and_no_kill_leaves_a_hang,
            check.a_reader_outlives_kill_9_of_the_daemon,
            check.a_reader_outlives_the_units_out_of_memory_kill,
            check.an_automount_mounts_at_the_first_read,
            check.an_idle_timeout_clears_an_automount_whose_relay_was_killed,
            check.the_loader_reads_directly_and_by_batch_files_and_outlives_a_daemon,
        ]
    )
