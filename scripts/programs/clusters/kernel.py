"""Boots the node's own tree under QEMU, with Debian's kernel and systemd, and runs guest.py."""

import subprocess
import sys
from pathlib import Path

from scripts.programs.clusters.node import WORK, require_throwaway_node, run

KERNEL = Path("/tools/cluster-kernel")
MODULES = "virtio_pci virtio_blk 9pnet_virtio 9p crc32c_generic ext4 fuse autofs4"
BOOT = "console=ttyS0 loglevel=2 panic=-1 mitigations=off"
NEEDLESS_UNITS = """systemd-binfmt.service systemd-udevd.service systemd-udev-trigger.service
    systemd-journal-flush.service timers.target getty.target"""
NEEDLESS_FOLDERS = "wheels usr/lib/jvm usr/share/doc usr/share/locale usr/share/man"
SHARED = ("checkout", "tools")
"""The guest reads these over 9p. That is too slow for the rest, which is copied to a disk."""
CLOCK = ("-icount", "shift=0")
"""While the guest works, its clock counts instructions. So a busy host trips none of its timers,
and the times that it prints for its steps are far shorter than the real ones."""
INIT = f"""#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /dev /new
mount -t devtmpfs dev /dev
modprobe -a {MODULES}
mount -t ext4 /dev/vda /new
for name in {" ".join(SHARED)}; do
    mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 $name /new/$name
done
exec switch_root /new /lib/systemd/systemd --unit=check.service --show-status=no
"""
UNIT = """[Unit]
Wants=basic.target dbus.service
After=basic.target
[Service]
WorkingDirectory=/checkout
ExecStart=/opt/mdsfs/bin/python -u -m scripts.programs.clusters.guest
ExecStopPost=/bin/sh -c 'test $$EXIT_STATUS = 0 || journalctl -n 30 -t mdsfs -t systemd | cat'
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
        systemctl --quiet mask {" ".join(NEEDLESS_UNITS.split())}
        mkdir root; mount --bind --make-private / root
        for folder in {NEEDLESS_FOLDERS}; do mount -t tmpfs empty root/$folder; done
        chmod 1777 root/srv
        mke2fs -q -t ext4 -O ^has_journal -d root root.img 3G""",
        input=INIT,
        cwd=WORK,
    )
    share = "local,path=/{0},mount_tag={0},security_model=none,readonly=on,multidevs=remap"
    qemu = subprocess.Popen(
        [
            *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-m", "3G", *CLOCK),
            *("-nic", "none", "-display", "none", "-monitor", "none", "-serial", "stdio"),
            *("-kernel", image, "-initrd", WORK / "initrd.cpio", "-append", BOOT, "-no-reboot"),
            *("-drive", f"file={WORK}/root.img,format=raw,if=virtio,cache=unsafe"),
            *(word for name in SHARED for word in ("-virtfs", share.format(name))),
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
