"""What scripts/package-check does: the same job with each way to install, outside the checkout."""

import hashlib
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.programs.container import Container
from tests.rig.corpus import Corpus
from tests.rig.environment import (
    ACCESS_KEY,
    ROOT,
    SECRET_KEY,
    USERS_ENVIRONMENT,
    enter_safe_environment,
)
from tests.rig.faulty import FaultyStore
from tests.rig.mounts import unmount_lazily

CORPUS = Corpus(shards=3, per_shard=10, mean_tokens=100)
SAMPLES = (5, 15, 25)
"""One in each shard, so each read needs the daemon."""

# The second sample is opened under one daemon, and read under the next.
READ_ACROSS_A_RESTART = """
values=$point/values/input_ids/000000
sha1sum <"$values/{:010d}.bin"
exec 3<"$values/{:010d}.bin"
$restart >/dev/null 2>&1
sha1sum <&3
exec 3<&-
sha1sum <"$values/{:010d}.bin"
grep -Eq '"restarts": ?1\\b' "$point/status.json"
""".format(*SAMPLES)


def assert_right(output: str) -> None:
    digests = [f"{hashlib.sha1(CORPUS.tokens(i).tobytes()).hexdigest()}  -" for i in SAMPLES]
    assert [line for line in output.splitlines() if line.endswith("  -")] == digests, output


def newest(pattern: str) -> Path:
    return max((ROOT / "dist").glob(pattern), key=lambda path: path.stat().st_mtime)


def install(*command) -> None:
    subprocess.run(command, env=USERS_ENVIRONMENT, stdout=subprocess.DEVNULL, check=True)


class Check:
    def __init__(self, folder: Path, node: Container, store: FaultyStore):
        self.folder, self.node, self.run = folder, node, node.run
        self.settings = (
            f"MDSFS_SOURCE={store.url}\nMDSFS_ENDPOINT_URL={store.endpoint}\n"
            f"AWS_ACCESS_KEY_ID={ACCESS_KEY}\nAWS_SECRET_ACCESS_KEY={SECRET_KEY}\n"
            "AWS_EC2_METADATA_DISABLED=true\nMDSFS_PREFETCH_SHARDS=0\n"
        )

    def job(self, prefix: Path | str) -> str:
        """A script that mounts on ~/data, reads, and unmounts. `prefix` is not on its PATH."""
        mdsfs = shlex.quote(f"{prefix}/bin/mdsfs")
        return f"""set -a\n{self.settings}
cd; point=$PWD/data; mkdir -p data; rm -rf .cache
{mdsfs} mount "$MDSFS_SOURCE" "$point"
restart() {{ {mdsfs} restart "$point"; }}; restart=restart
{READ_ACROSS_A_RESTART}
{mdsfs} unmount "$point"
rmdir data
"""

    def the_wheel_works_in_a_virtual_environment(self):
        venv = self.folder / "venv"
        install(sys.executable, "-m", "venv", venv)
        install(venv / "bin/pip", "install", "-qq", "--no-compile", newest("mdsfs-*.whl"))
        try:
            assert_right(subprocess.check_output(["sh", "-ec", self.job(venv)], text=True))
        finally:
            unmount_lazily(Path.home() / "data")

    def the_node_has_no_python_and_no_compiler(self):
        programs = "-name 'python*' -o -name 'libpython*' -o -name gcc -o -name cc"
        assert not self.run(f"find /usr/bin /usr/lib ! -type d \\( {programs} \\)")
        self.run("useradd -m alice")

    def a_user_mounts_from_the_conda_environment(self):
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))))
        prefix = self.folder / "conda"
        install(conda, "env", "create", "-qy", "-p", prefix, "-f", ROOT / "environment.yml")
        # It has its own path built in, so it gets the same one on the node.
        inside = self.node.root / prefix.relative_to("/")
        inside.parent.mkdir(parents=True)
        prefix.rename(inside)
        assert_right(self.run(self.job(prefix), "alice"))

    def the_archive_unpacks_without_a_network(self):
        shutil.copy(newest("*.tar.gz"), self.node.root / "srv/mdsfs.tar.gz")
        self.run("unshare --net tar -xf /srv/mdsfs.tar.gz -C /opt")
        self.run("unshare --net /opt/mdsfs/bin/python /opt/mdsfs/bin/conda-unpack")
        assert not self.run("find /opt/mdsfs ! -type l \\( ! -user root -o -perm /022 \\)")
        where = "import ssl; print(ssl.get_default_verify_paths().cafile)"
        assert self.run(f"/opt/mdsfs/bin/python -c '{where}'").startswith("/opt/mdsfs/")

    def a_user_mounts_from_it_whatever_packages_they_have(self):
        (library,) = self.node.root.glob("opt/mdsfs/lib/python3.??")
        self.node.write(f"/home/alice/.local/lib/{library.name}/site-packages/trio.py", "1 / 0")
        self.run("chown -R alice /home/alice")
        assert_right(self.run(self.job("/opt/mdsfs"), "alice"))
        self.run("rm -r /home/alice/.local/lib")

    def it_runs_as_a_service(self):
        self.run("/opt/mdsfs/bin/mdsfs install")
        self.node.write("/etc/mdsfs/corpus.env", self.settings + "MDSFS_MOUNTPOINT=/mnt/corpus\n")
        self.run("chmod 600 /etc/mdsfs/corpus.env; systemctl enable --now mdsfs@corpus")
        script = "point=/mnt/corpus; restart='systemctl reload mdsfs@corpus'"
        assert_right(self.run(script + READ_ACROSS_A_RESTART))

    def a_new_archive_replaces_it_under_the_service(self):
        self.run("rm -r /opt/mdsfs")
        self.the_archive_unpacks_without_a_network()
        self.run("systemctl reload mdsfs@corpus")
        self.run("""grep -Eq '"restarts": ?2\\b' /mnt/corpus/status.json""")
        name = self.run("cat /mnt/corpus/values/id/000000/0000000029.*")
        assert name == CORPUS.name(29)
        self.run("systemctl stop mdsfs@corpus; rmdir /mnt/corpus")

    def its_mount_helper_works(self):
        shutil.copytree(self.folder / "data", self.node.root / "srv/data")
        script = "point=/mnt; restart='/opt/mdsfs/bin/mdsfs restart /mnt'"
        self.run("mount -t mdsfs /srv/data /mnt")
        assert_right(self.run(script + READ_ACROSS_A_RESTART))
        self.run("umount /mnt")

    STEPS = (
        the_node_has_no_python_and_no_compiler,
        the_archive_unpacks_without_a_network,
        a_user_mounts_from_it_whatever_packages_they_have,
        it_runs_as_a_service,
        a_new_archive_replaces_it_under_the_service,
        its_mount_helper_works,
        a_user_mounts_from_the_conda_environment,
        the_wheel_works_in_a_virtual_environment,
    )


def main() -> None:
    with (
        tempfile.TemporaryDirectory(prefix="mdsfs-package-", dir="/var/tmp") as name,
        FaultyStore(CORPUS.write(Path(name, "data"))) as store,
    ):
        folder = Path(name)
        enter_safe_environment(folder / "home")
        node = Container(folder, bare=True)
        try:
            node.boot()
            check = Check(folder, node, store)
            for step in Check.STEPS:
                print(f"{step.__name__.replace('_', ' ')}: {step(check) or 'ok'}", flush=True)
        except (AssertionError, TimeoutError):
            print(node.run("journalctl -b -n 30 --no-pager", check=False))
            raise
        finally:
            node.power_off()


if __name__ == "__main__":
    main()
