"""Builds the Containerfile, and runs both manifests on a Kubernetes of one node."""

import json
import os
import secrets
import signal
import textwrap
from pathlib import Path

from scripts.programs.clusters.node import (
    ADDRESS,
    WORK,
    mount_points,
    run,
    run_steps,
    serve,
    status,
    store_variables,
    wait_for,
)
from scripts.programs.clusters.training import CORPUS, PYTHON, Training, start_store
from tests.rig.corpus import Corpus
from tests.rig.docs import code_blocks

HOME = WORK / "kubernetes"
CONTAINERD = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "example.com/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni.bin_dir = "/usr/lib/cni"
"""
NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "plugins": [
        {
            "type": "ptp",
            "ipam": {
                "type": "host-local",
                "subnet": "10.88.0.0/24",
                "routes": [{"dst": ADDRESS + "/32"}],
            },
        }
    ],
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": "127.0.0.1",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "cgroupDriver": "cgroupfs",
    "failCgroupV1": False,
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "10Mi"},
}
SYSCTLS = {"vm/overcommit_memory": 1, "kernel/panic": 10, "kernel/panic_on_oops": 1}
"""What kubelet insists on. It is shown files with these values, and the host keeps its own."""


def items(kind: str, selector: str = "") -> list[dict]:
    return json.loads(run(f"kubectl get {kind} --selector '{selector}' --output json"))["items"]


def pod(selector: str = "app=mdsfs-corpus") -> dict:
    return wait_for(lambda: items("pods", selector), f"a pod with {selector}")[0]


def the_mount() -> str:
    """Where the node sees the one mount that there is."""
    (point,) = wait_for(mount_points, "a mount")
    return point


def kill(role: str) -> None:
    """Sends SIGKILL to the mount's `pid` or `daemon_pid`, which are numbers in its container."""
    (container,) = run("pgrep --oldest --full 'bin/mdsfs mount --foreground$'").split()
    wanted = str(status(the_mount())[role])
    for pid in run(f"pgrep --ns {container} --nslist pid").split():
        if run(f"grep NSpid /proc/{pid}/status", check=False).split()[-1:] == [wanted]:
            return os.kill(int(pid), signal.SIGKILL)
    raise AssertionError(f"the container has no process {wanted}")


def start_job(
    training: Training, *, daemonset: bool = False, seccomp: bool = False, **pod_settings
) -> None:
    """The job of sidecar.yaml. Its trainer gets torch and a folder to write to from the node.

    Only with `seccomp` does it keep its profile, since that of containerd 1.6 forbids direct reads.
    """
    keys = code_blocks("docs/clusters.md", "yaml", "A DaemonSet")[0] if daemonset else "{}"
    patch = f"spec:\n template:\n  spec:\n{textwrap.indent(keys, '   ')}"
    command = "kubectl patch --local -f deploy/sidecar.yaml --type merge --output json"
    job = json.loads(run(f"{command} --patch-file /dev/stdin", input=patch))
    spec = job["spec"]["template"]["spec"]
    spec |= pod_settings
    job["spec"]["backoffLimit"] = 0
    (trainer,) = spec["containers"]
    if not seccomp:
        trainer["securityContext"]["seccompProfile"] = {"type": "Unconfined"}
    trainer["workingDir"] = str(training.folder)
    for name in ("checkout", "tools", "srv"):
        spec["volumes"].append({"name": name, "hostPath": {"path": f"/{name}"}})
        trainer["volumeMounts"].append({"name": name, "mountPath": f"/{name}"})
    run("kubectl create -f -", input=json.dumps(job))


def delete_job() -> None:
    run("kubectl delete job train --cascade=foreground --timeout=300s")


def finish(training: Training) -> list[list[int]]:
    training.allow()
    run("kubectl wait job/train --for=jsonpath={.status.conditions} --timeout=300s")
    assert "SuccessCriteriaMet" in str(items("jobs")[0]["status"]), run("kubectl logs job/train")
    delete_job()
    return training.order()


def nothing_is_left() -> None:
    assert mount_points() == []
    assert run("pgrep --full 'bin/mdsfs|-m mdsfs'", check=False) == ""
    wait_for(lambda: not any(Path("/var/lib/kubelet/pods").iterdir()), "kubelet to remove volumes")


def outlives_kills(training: Training) -> None:
    """Kills the daemon, and then the whole mounting container, while the trainer reads."""
    training.wait_until_paused()
    kill("daemon_pid")
    training.advance()
    assert status(the_mount())["restarts"] == 1
    assert "is gone: waiting" not in run("kubectl logs job/train --container train")
    kill("pid")
    training.advance()
    assert "is gone: waiting" in run("kubectl logs job/train --container train")
    wait_for(lambda: run(f"mdsfs status {the_mount()}", check=False), "the new container")
    assert status(the_mount())["restarts"] == 0


def the_containerfile_builds() -> None:
    """On a bare Debian, whose apt and pip are pointed at folders in place of the network."""
    HOME.mkdir()
    (HOME / "python").write_text(PYTHON)
    (HOME / "sources.list").write_text("deb [trusted=yes] file:/debs ./\n")
    (HOME / "pip.conf").write_text(
        "[install]\nno-index=true\nfind-links=/wheels\nno-binary=pyfuse3"
    )
    base = "/tools/cluster-base-image"
    # Named for the tree's age, so that a later run finds it, and the layers built on it.
    debian = f"localhost/debian:{Path(base + '.options').stat().st_mtime_ns}"
    run(f"""
        export BUILDAH_ISOLATION=chroot
        buildah rm --all  # What an interrupted run has left.
        derive() {{ c=$(buildah from --pull-never $2); eval "$3"; buildah commit -q --rm $c $1; }}
        buildah inspect {debian} || derive {debian} scratch '
            tar -C {base} --exclude=./debs -cf {HOME}/base.tar .; buildah add $c {HOME}/base.tar
            buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin $c'
        build() {{ buildah build --layers --pull-never --build-arg BASE={debian} \\
            -v {base}/debs:/debs:ro -v {HOME}/sources.list:/etc/apt/sources.list:ro \\
            -v /tools/cluster/wheels:/wheels:ro -v {HOME}/pip.conf:/etc/pip.conf:ro \\
            -f deploy/Containerfile "$@" .; }}
        build --target pyfuse3 -t localhost/pyfuse3  # The tag keeps it for the next run.
        build -t example.com/mdsfs:1
        derive example.com/trainer:1 example.com/mdsfs:1 '
            buildah copy --chmod 755 $c {HOME}/python /usr/local/bin/python'
        derive example.com/pause:1 scratch '
            buildah copy $c /usr/bin/busybox; buildah config --cmd "/busybox sleep inf" $c'
        for name in mdsfs trainer pause; do
            buildah push -q example.com/$name:1 docker-archive:{HOME}/$name.tar:example.com/$name:1
        done
        buildah rmi example.com/trainer:1 example.com/pause:1; buildah rmi --prune""")


def kubernetes_starts() -> str:
    token = secrets.token_hex()
    (HOME / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    (HOME / "containerd.toml").write_text(CONTAINERD)
    (HOME / "kubelet.json").write_text(json.dumps(KUBELET))
    run("mkdir -p /etc/cni/net.d; cat >/etc/cni/net.d/00-pods.conflist", input=json.dumps(NETWORK))
    for name, value in SYSCTLS.items():
        run(f"file=$(mktemp); echo {value} >$file; mount --bind $file /proc/sys/{name}")
    run(f"openssl genrsa -out {HOME}/key")
    etcd, api = "http://127.0.0.1:2379", "https://127.0.0.1:6443"
    serve("containerd", f"containerd --config {HOME}/containerd.toml")
    serve("etcd", f"etcd --data-dir {HOME}/etcd --unsafe-no-fsync")
    serve(
        "apiserver",
        f"kube-apiserver --etcd-servers {etcd} --cert-dir {HOME} --bind-address 127.0.0.1"
        f" --advertise-address {ADDRESS} --token-auth-file {HOME}/tokens.csv --allow-privileged"
        f" --service-account-key-file {HOME}/key --service-account-signing-key-file {HOME}/key"
        f" --service-account-issuer {api} --service-cluster-ip-range 10.96.0.0/24"
        " --authorization-mode RBAC --kubelet-preferred-address-types Hostname",
    )
    wait_for((HOME / "apiserver.crt").exists, "the API server's certificate")
    run(f"""
        kubectl config set-cluster it --server {api} --certificate-authority {HOME}/apiserver.crt
        kubectl config set-credentials admin --token {token}
        kubectl config set-context it --cluster it --user admin; kubectl config use-context it""")
    wait_for(lambda: run("kubectl get --raw /readyz", check=False) == "ok", "the API server")
    run(f"for name in mdsfs trainer pause; do ctr -n k8s.io images import {HOME}/$name.tar; done")
    for name in ("kube-scheduler", "kube-controller-manager"):
        serve(name, f"{name} --kubeconfig $KUBECONFIG --leader-elect=false --secure-port 0")
    serve(
        "kubelet",
        f"kubelet --kubeconfig $KUBECONFIG --config {HOME}/kubelet.json --node-ip {ADDRESS}",
    )
    wait_for(lambda: " Ready" in run("kubectl get nodes"), "the node")
    wait_for(lambda: items("serviceaccounts"), "the controllers")
    keys = "".join(f"{k}={v}\n" for k, v in store_variables(start_store().endpoint).items())
    run("kubectl create secret generic mdsfs-credentials --from-env-file=/dev/stdin", input=keys)
    return run("kubelet --version")


def a_sidecars_trainer_outlives_kills_and_resumes_after_its_pod_is_deleted() -> None:
    training = Training("sidecar")
    start_job(training, seccomp=True)
    outlives_kills(training)
    delete_job()
    assert training.checkpoint()["signals"] == ["SIGTERM"]
    nothing_is_left()
    start_job(training)
    finish(training)
    nothing_is_left()
    assert training.batches()[-1]["direct"]


def a_killed_sidecar_serves_no_other_version_and_its_dead_mount_is_removed() -> None:
    training = Training("changed")
    start_job(training, terminationGracePeriodSeconds=5)
    training.wait_until_paused()
    Corpus(shards=2, per_shard=10).write(WORK / "bucket/corpus")
    kill("pid")
    log = "kubectl logs job/train --container mdsfs"
    wait_for(lambda: "the dataset has changed" in run(log, check=False), "the refusal")
    assert "not connected" in run(f"! stat -f {the_mount()} 2>&1")
    delete_job()
    nothing_is_left()
    CORPUS.write(WORK / "bucket/corpus")


def a_daemonsets_trainer_outlives_kills_a_rollout_and_the_pods_deletion() -> None:
    training = Training("daemonset")
    start_job(training, daemonset=True)  # Before there is a mount, as on a new node.
    run("kubectl apply -f deploy/daemonset.yaml")
    outlives_kills(training)
    before = pod()["metadata"]
    run("kubectl set env daemonset/mdsfs-corpus MDSFS_LOG_LEVEL=debug")
    run("kubectl wait daemonset/mdsfs-corpus --for=jsonpath={.status.observedGeneration}=2")
    training.advance(20)
    after = pod()["metadata"]
    assert (after["uid"], after.get("deletionTimestamp")) == (before["uid"], None)
    run(f"kubectl delete pod {before['name']} --timeout=300s")
    training.advance()
    finish(training)
    assert "debug" in str(pod()["spec"])
    assert not any(batch["direct"] for batch in training.batches())


def a_daemonsets_trainer_reads_directly_in_the_hosts_network() -> None:
    training = Training("host-network")
    start_job(training, daemonset=True, hostNetwork=True)
    finish(training)
    assert training.batches()[-1]["direct"]
    run("kubectl wait pod --selector app=mdsfs-corpus --for=condition=Ready --timeout=300s")
    run("kubectl delete -f deploy/daemonset.yaml --cascade=foreground --timeout=300s")
    nothing_is_left()


if __name__ == "__main__":
    os.environ["PATH"] += ":/tools/kubernetes/bin"
    os.environ |= {"HOME": "/root", "KUBECONFIG": str(HOME / "config")}
    run_steps(
        [
            the_containerfile_builds,
            kubernetes_starts,
            a_sidecars_trainer_outlives_kills_and_resumes_after_its_pod_is_deleted,
            a_killed_sidecar_serves_no_other_version_and_its_dead_mount_is_removed,
            a_daemonsets_trainer_outlives_kills_a_rollout_and_the_pods_deletion,
            a_daemonsets_trainer_reads_directly_in_the_hosts_network,
        ]
    )
