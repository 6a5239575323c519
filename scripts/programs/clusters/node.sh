#!/bin/bash
# node.sh TREE SCRATCH CHECKOUT TOOLS PART
#
# Makes a throwaway machine of a Debian tree, installs the checkout in it, and runs one part of the
# check there. It must be the first process of new mount, PID, network, IPC, UTS and cgroup
# namespaces, so that everything it starts ends with it and only loopback can be reached.
set -euo pipefail
tree=$1 scratch=$2 checkout=$3 tools=$4 part=$5
(($$ == 1)) || { echo "node.sh: run scripts/cluster-check instead" >&2; exit 2; }

bind() { mkdir -p "$1" "$2" && mount --bind "$@"; }
fresh() { mkdir -p "$2" && mount -t "$1" "$1" "${@:2}"; }

cd "$scratch"
mkdir upper work
fresh overlay root -o "lowerdir=$tree,upperdir=upper,workdir=work"
cd root
bind "$checkout" checkout -o ro
bind "$tools" tools -o ro
bind "$tools/cluster/layers" var/lib/containers
# Caches and containerd's snapshots want a real filesystem, not an overlay.
for folder in tmp srv var/cache/mdsfs var/lib/containerd var/lib/kubelet; do
    bind "$scratch/disk/$folder" $folder
done
chmod 1777 tmp srv

fresh proc proc
fresh sysfs sys -o ro
fresh tmpfs run -o mode=755
fresh tmpfs dev -o mode=755
cp -a /dev/{null,zero,full,random,urandom,tty,fuse,fd,stdin,stdout,stderr} dev/
chmod 666 dev/fuse
fresh devpts dev/pts -o newinstance,ptmxmode=666
fresh tmpfs dev/shm
ln -s pts/ptmx dev/ptmx
ln -s null dev/kmsg
# Only the network's sysctls belong to a namespace. kubelet would set others for the whole host.
for folder in proc/sys/*; do
    [[ $folder == */net ]] || mount --bind -o ro "$folder" "$folder"
done
fresh tmpfs sys/fs/cgroup -o mode=755
for controllers in $(cut -d: -f2 /proc/self/cgroup); do
    options=${controllers/name=/none,name=}
    fresh cgroup "sys/fs/cgroup/${controllers#name=}" -o "$options"
done

mkdir host
pivot_root . host
cd /checkout
hash -r
umount --lazy /host
mount --make-rshared /

echo node1 >/etc/hostname
hostname node1
echo "127.0.0.1 localhost node1" >/etc/hosts
: >/etc/resolv.conf
ip link set lo up
# Pods reach the node here. Slurm also resolves no name on a machine that has only 127.0.0.1.
ip address add 10.99.0.1/32 dev lo

/opt/mdsfs/bin/pip install --quiet --no-index --no-build-isolation --no-deps --force-reinstall .
ln -s /opt/mdsfs/bin/mdsfs /usr/local/bin/
exec tini -- /opt/mdsfs/bin/python -m "scripts.programs.clusters.$part"
