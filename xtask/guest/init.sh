#!/bin/busybox sh
# PID 1 of every guest. Hands over to the disk's systemd if it has one, else runs the payload itself.
set -eu
/bin/busybox --install -s /bin
mkdir -p /dev /proc /sys /run /tmp /var/tmp /disk
mount -t devtmpfs dev /dev
mount -t sysfs sys /sys
for module in /modules/*; do
  [ ! -e "$module" ] || insmod "$module"
done
# Namespaces are named in the order in which they are found, which varies.
until [ -e /dev/nvme0n1 ] && [ -e /dev/nvme0n2 ]; do sleep 0.1; done
for disk in nvme0n1 nvme0n2; do
  until [ -e "/sys/block/$disk/nsid" ]; do sleep 0.1; done
  ln -s "$disk" "/dev/namespace$(cat "/sys/block/$disk/nsid")"
done
mount -t ext4 /dev/namespace1 /disk

if [ -d /disk/etc/systemd ]; then
  cp -a /guest /disk/
  umount /dev /sys
  exec switch_root /disk /lib/systemd/systemd
fi

mount --move /disk /var/tmp
chmod 1777 /tmp /var/tmp
mount -t proc proc /proc
mount -t securityfs security /sys/kernel/security
mkdir -p /dev/shm /dev/pts /etc
mount -t tmpfs shm /dev/shm
mount -t devpts pts /dev/pts
printf '%s\n' root:x:0:0::/:/bin/sh alice:x:1000:1000::/tmp:/bin/sh >/etc/passwd
printf '%s\n' root:x:0: alice:x:1000: >/etc/group
hostname n1
ip link set lo up

if grep -q unified_cgroup_hierarchy=0 /proc/cmdline; then
  mount -t tmpfs cgroup /sys/fs/cgroup
  for controllers in memory cpu,cpuacct cpuset devices pids; do
    mkdir "/sys/fs/cgroup/$controllers"
    mount -t cgroup -o "$controllers" cgroup "/sys/fs/cgroup/$controllers"
  done
  echo 1 >/sys/fs/cgroup/memory/memory.use_hierarchy # as systemd does; the default from 5.11
  if ! grep -q legacy_systemd_cgroup_controller=1 /proc/cmdline; then
    mkdir /sys/fs/cgroup/unified
    mount -t cgroup2 cgroup2 /sys/fs/cgroup/unified
  fi
  mkdir -p /cgroup/freezer
  mount -t cgroup -o freezer cgroup /cgroup/freezer # where Slurm before 16.05 expected it
else
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  echo +cpuset +cpu +memory +pids >/sys/fs/cgroup/cgroup.subtree_control
fi

/guest/run
