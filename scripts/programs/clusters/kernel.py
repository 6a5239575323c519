"""Boots the node's own tree under QEMU, with Debian's kernel and systemd, and runs guest.py."""

import subprocess
import sys
from pathlib import Path

from scripts.programs.clusters.node import WORK, require_throwaway_node, run

KERNEL = Path("/tools/cluster-kernel")
MODULES = "virtio_pci virtio_blk 9pnet_virtio 9p overlay crc32c_generic ext4 fuse autofs4"
BOOT = "console=ttyS0 loglevel=2 panic=-1 mitigations=off systemd.mask=systemd-binfmt.service"
# The guest writes to memory, but keeps its cache on a disk, as a real node would.
INIT = f"""#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /dev /node /changes /new
mount -t devtmpfs dev /dev
modprobe -a {MODULES}
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 node /node
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/node,upperdir=/changes/upper,workdir=/changes/work root /new
mount -t ext4 /dev/vda /new/var/cache
exec switch_root /new /lib/systemd/systemd --unit=check.service --show-status=no
"""
UNIT = """[Unit]
Wants=basic.target dbus.service
After=basic.target
[Service]
WorkingDirectory=/checkout
ExecStart=/opt/mdsfs/bin/python -u -m scripts.programs.clusters.guest
ExecStopPost=/bin/sh -c 'test $$EXIT_STATUS = 0 || journalctl -n 40 | cat'
ExecStopPost=/bin/echo guest: ${SERVICE_RESULT}
ExecStopPost=/usr/bin/busybox poweroff -f
StandardOutput=tty
TTYPath=/dev/ttyS0
"""


def main() -> None:
    require_throwaway_node()
    Path("/etc/systemd/system/check.service").write_text(UNIT)
    (image,) = KERNEL.glob("boot/vmlinuz-*")
    version = image.name.removeprefix("vmlinuz-")
    run(
        f"""mkdir -p initrd/bin modules/lib/modules/{version}; cat >initrd/init
        chmod +x initrd/init; cp /usr/bin/busybox initrd/bin/
        ln -s {KERNEL}/lib/modules/{version}/* modules/lib/modules/{version}/
        depmod -b modules {version}
        needed=$(modprobe -d modules -S {version} -Da {MODULES} | grep -o 'lib/modules.*ko')
        (cd modules; cp --parents $(sort -u <<<$needed) lib/modules/*/modules.dep ../initrd)
        (cd initrd; find . | busybox cpio -o -H newc) >initrd.cpio
        mke2fs -q -t ext4 cache.img 1G""",
        input=INIT,
        cwd=WORK,
    )
    qemu = subprocess.Popen(
        [
            *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-m", "3G", "-nic", "none"),
            *("-display", "none", "-monitor", "none", "-serial", "stdio", "-no-reboot"),
            *("-kernel", image, "-initrd", WORK / "initrd.cpio"),
            *("-append", BOOT),
            *("-drive", f"file={WORK}/cache.img,format=raw,if=virtio"),
            "-virtfs",
            "local,path=/,mount_tag=node,security_model=none,readonly=on,multidevs=remap",
        ],
        stdout=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    passed = False
    for line in qemu.stdout:
        print(line, end="", flush=True)
        passed |= line.strip() == "guest: success"
    sys.exit(qemu.wait() or not passed)


if __name__ == "__main__":
    main()
