"""Runs the manual's Slurm recipes, as an ordinary user, on a Slurm with two nodes."""

import json
import os
from collections import Counter
from pathlib import Path

from scripts.programs.clusters.node import (
    WORK,
    mount_points,
    run,
    run_steps,
    serve,
    store_variables,
    wait_for,
)
from scripts.programs.clusters.training import CORPUS, PYTHON, Training, start_store
from tests.rig.docs import code_blocks

(RECIPE,) = code_blocks("docs/clusters.md", "sh", "Slurm")
TORCHRUN = '#!/bin/sh\nexec python -m torch.distributed.run "$@"\n'
SETTINGS = """ClusterName=check
SlurmctldHost=node1(127.0.0.1)
SlurmUser=root
StateSaveLocation=/var/spool/slurmctld
SlurmdSpoolDir=/var/spool/slurmd-%n
SlurmdPidFile=/run/slurmd-%n.pid
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=2000
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=2
PropagateResourceLimits=NONE
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
KillWait=120
MessageTimeout=60
Epilog=/checkout/deploy/slurm-epilog.sh
NodeName=n1 NodeHostname=node1 NodeAddr=127.0.0.1 Port=17001 CPUs=4 RealMemory=8000
NodeName=n2 NodeHostname=node1 NodeAddr=127.0.0.1 Port=17002 CPUs=4 RealMemory=8000
PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""


def as_alice(script: str, **settings) -> str:
    variables = os.environ | {"USER": "alice", "HOME": "/home/alice"}
    return run(script, user="alice", group="alice", env=variables, **settings)


def submit(training: Training, nodes: int = 1, recipe: str = RECIPE) -> str:
    """Starts the recipe with an empty cache, so that the trainer needs the store all along."""
    if not run("squeue --noheader"):
        run("rm -rf /tmp/alice/mdsfs")
    return as_alice(f"sbatch --parsable --nodes={nodes}", input=recipe, cwd=training.folder)


def outcome(job: str) -> str:
    wait_for(lambda: not run(f"squeue --noheader --jobs {job}"), f"job {job} to end")
    return run(f"squeue --noheader --jobs {job} --states all --format %T")


def nothing_is_left() -> None:
    assert mount_points() == []
    assert run("ps --no-headers --user alice", check=False) == ""


class Check:
    def slurm_starts(self) -> str:
        self.store = start_store()
        os.environ |= store_variables(self.store.endpoint)
        Path("/usr/local/bin/python").write_text(PYTHON)
        Path("/etc/slurm/slurm.conf").write_text(SETTINGS)
        Path("/etc/slurm/cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nConstrainRAMSpace=yes\n")
        Path("/usr/local/bin/torchrun").write_text(TORCHRUN)
        run("chmod +x /usr/local/bin/python /usr/local/bin/torchrun")
        run("useradd --create-home alice")
        run("install -d -o munge /run/munge; runuser -u munge munged")
        serve("slurmctld", "slurmctld -D")
        for node in ("n1", "n2"):
            serve(node, f"slurmd -D -N {node}")
        wait_for(lambda: run("sinfo --noheader -o '%D %t'", check=False) == "2 idle", "the nodes")
        return run("sinfo --version")

    def finishes(self, training: Training, **settings) -> list[list[int]]:
        training.allow()
        assert outcome(submit(training, **settings)) == "COMPLETED"
        nothing_is_left()
        return training.order()

    def a_job_ends_normally_on_two_nodes_and_on_one(self) -> None:
        self.finishes(Training("two-nodes"), nodes=2)
        training = Training("unbroken")
        self.unbroken = self.finishes(training)
        assert training.batches()[-1]["direct"]

    def interrupt(self, name: str, command: str, state: str, recipe: str = RECIPE) -> list[str]:
        """Runs a command on a job, resumes the job, and gives the signals that its trainer got."""
        training = Training(name)
        job = submit(training, recipe=recipe)
        training.wait_until_paused()
        run(command.format(job))
        assert outcome(job) == state
        nothing_is_left()
        signals = training.checkpoint()["signals"]
        assert self.finishes(training) == self.unbroken
        return signals

    def a_cancelled_job_resumes_exactly(self) -> None:
        assert "SIGTERM" in self.interrupt("cancelled", "scancel {}", "CANCELLED")

    def a_job_that_is_warned_with_usr1_resumes_exactly(self) -> None:
        assert self.interrupt("warned", "scancel -s USR1 {}", "COMPLETED") == ["SIGUSR1"]

    def a_job_that_reaches_its_time_limit_resumes_exactly(self) -> None:
        limit = "scontrol update JobId={} TimeLimit=1"
        assert "SIGTERM" in self.interrupt("timed-out", limit, "TIMEOUT")

    def a_job_that_asks_for_a_warning_before_its_time_limit_resumes_exactly(self) -> None:
        recipe = RECIPE.replace("#SBATCH", "#SBATCH --signal=USR1@3600\n#SBATCH")
        limit = "scontrol update JobId={} TimeLimit=60"
        assert self.interrupt("forewarned", limit, "COMPLETED", recipe) == ["SIGUSR1"]

    def torchrun_passes_on_a_warning_to_every_rank(self) -> None:
        (recipe,) = code_blocks("docs/clusters.md", "sh", "With torchrun")
        recipe = recipe.replace("nproc-per-node=8", "nproc-per-node=1").replace("@300", "@3600")
        training = Training("torchrun")
        job = submit(training, nodes=2, recipe=recipe)
        training.wait_until_paused(ranks=2)
        run(f"scontrol update JobId={job} TimeLimit=60")
        assert outcome(job) == "FAILED"
        nothing_is_left()
        saved = json.loads((training.folder / "checkpoint").read_text())
        assert set(saved["signals"]) == {"SIGUSR1"} and len(training.batches()) == 2 * saved["step"]
        self.finishes(training, nodes=2, recipe=recipe)

    def lightning_trains_with_a_task_for_each_device(self) -> None:
        (recipe,) = code_blocks("docs/clusters.md", "sh", "With Lightning")
        training = Training("lightning", script="train_with_lightning.py")
        self.finishes(training, recipe=recipe.replace("per-node=8", "per-node=2"))
        assert len(list(training.folder.glob("batches.*"))) == 2

    def kill(self, name: str, recipe: str) -> list[str]:
        """Gives the mounts that the node could see while the job ran."""
        training = Training(name)
        job = submit(training, recipe=recipe)
        training.wait_until_paused()
        seen = mount_points()
        # Not scancel -s KILL, which Slurm turns into an ordinary cancel that begins with SIGTERM.
        run("kill -STOP $(pgrep --uid alice); kill -KILL $(pgrep --uid alice)")
        assert outcome(job) == "FAILED"
        nothing_is_left()
        return seen

    def sigkill_leaves_nothing(self) -> None:
        assert self.kill("killed", RECIPE) == []

    def the_epilog_clears_the_shared_mount_of_a_killed_job(self) -> None:
        shared = RECIPE.replace("mdsfs run", "mdsfs run --shared")
        assert len(self.kill("killed-shared", shared)) == 1

    def two_jobs_share_a_cache_and_fetch_each_shard_once(self) -> None:
        before = len(self.store.gets())
        trainings = [Training("first"), Training("second")]
        jobs = [submit(training) for training in trainings]
        for training in trainings:
            training.wait_until_paused()
        for training in trainings:
            training.allow()
        assert [outcome(job) for job in jobs] == ["COMPLETED"] * 2
        assert [training.order() for training in trainings] == [self.unbroken] * 2
        fetches = Counter(request.name for request in self.store.gets()[before:])
        assert list(fetches.values()) == [1] * CORPUS.shards, fetches
        nothing_is_left()

    def job_arrays_scan_and_convert(self) -> None:
        records = "".join(f'{{"id": {number}}}\n' for number in range(20_000))
        as_alice("mkdir ~/texts; cat >~/texts/all.jsonl", input=records)
        (recipe,) = code_blocks("docs/clusters.md", "sh", "Job arrays")
        # With small shards, so that every part has work.
        as_alice(recipe.replace("mdsfs convert", "mdsfs convert --shard-size 4K"), cwd=WORK)
        wait_for(lambda: not run("squeue --noheader"), "the arrays")
        states = run("squeue --noheader --states all --name wrap --format %T")
        assert states.split() == ["COMPLETED"] * 8
        scanned = as_alice("mdsfs stats s3://bucket/corpus --scan-file ~/corpus.scan --json")
        assert json.loads(scanned)["scanned"] and str(CORPUS.lengths.sum()) in scanned, scanned
        assert json.loads(as_alice("mdsfs info ~/converted --json"))["num_samples"] == 20_000


if __name__ == "__main__":
    check = Check()
    run_steps(
        [
            check.slurm_starts,
            check.a_job_ends_normally_on_two_nodes_and_on_one,
            check.a_cancelled_job_resumes_exactly,
            check.a_job_that_is_warned_with_usr1_resumes_exactly,
            check.a_job_that_reaches_its_time_limit_resumes_exactly,
            check.a_job_that_asks_for_a_warning_before_its_time_limit_resumes_exactly,
            check.torchrun_passes_on_a_warning_to_every_rank,
            check.lightning_trains_with_a_task_for_each_device,
            check.sigkill_leaves_nothing,
            check.the_epilog_clears_the_shared_mount_of_a_killed_job,
            check.two_jobs_share_a_cache_and_fetch_each_shard_once,
            check.job_arrays_scan_and_convert,
        ]
    )
