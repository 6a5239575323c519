"""What runs under QEMU: the steps of the systemd check that need a whole kernel, and the loader."""

import os
import re

from scripts.programs.clusters.node import (
    WORK,
    mount_points,
    run,
    run_steps,
    store_variables,
    wait_for,
)
from scripts.programs.clusters.training import PYTHON, Training, start_store
from scripts.programs.container import Machine
from scripts.programs.systemd_check import OLD, Check
from tests.rig.faulty import FaultyStore


class GuestCheck(Check):
    def the_service_serves_samples(self) -> str:
        self.run("useradd -m alice")
        self.start_service()
        for index in (0, 15, 39):
            self.reads(OLD, index)
        return f"Linux {os.uname().release}"

    def the_kernel_counted_that_kill(self) -> None:
        """The relay also ends a daemon that only stands still for lack of memory."""
        events = self.run(f"cat '/sys/fs/cgroup{self.unit('ControlGroup')}/memory.events'")
        assert re.search(r"^oom_kill [1-9]", events, re.MULTILINE), events

    def an_idle_timeout_clears_an_automount_whose_relay_was_killed(self) -> None:
        self.run("sed -i s/_netdev/_netdev,x-systemd.idle-timeout=30/ /etc/fstab")
        self.run("systemctl daemon-reload; systemctl start mnt-fstab.automount")
        self.run(f"kill -9 {self.status('/mnt/fstab')['pid']}")
        assert "not connected" in self.run("stat -f /mnt/fstab", check=False)
        wait_for(lambda: "/mnt/fstab" not in mount_points(), "the idle timeout")
        self.reads(OLD, 9, "/mnt/fstab")
        self.run("systemctl stop mnt-fstab.mount mnt-fstab.automount")

    def the_loader_reads_directly_and_by_batch_files_and_outlives_a_daemon(self) -> None:
        store, point = start_store(), WORK / "corpus"
        (WORK / "python").write_text(PYTHON)
        mount = f"mkdir {point}; mdsfs mount {store.url}/corpus {point} --allow-other"
        run(mount, env=os.environ | store_variables(store.endpoint))
        orders = []
        for direct in (True, False):
            training = Training(f"direct-{direct}")
            train = f"MDSFS_LOADER_DIRECT={direct} sh {WORK}/python train.py {point}"
            trainer = self.node.start(f"cd {training.folder}; {train}", "alice")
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
            check.a_reader_outlives_kill_9_of_the_daemon,
            check.a_reader_outlives_a_daemon_that_is_killed_for_lack_of_memory,
            check.the_kernel_counted_that_kill,
            check.an_automount_mounts_at_the_first_read,
            check.an_idle_timeout_clears_an_automount_whose_relay_was_killed,
            check.the_loader_reads_directly_and_by_batch_files_and_outlives_a_daemon,
        ]
    )
