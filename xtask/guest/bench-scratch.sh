# Prints, for each round, milliseconds: the Epilog's, the daemon's CPU until the tree has gone, and the
# time and the CPU of `find -user -delete` on a tree of the same shape. The last line is the daemon's
# peak KiB before and after a tree of ten times the size.
set -eu
ip addr add 127.0.0.2/8 dev lo
cp /guest/slurm.conf /guest/cgroup.conf /etc/slurm/
echo Epilog=/etc/slurm/epilog >>/etc/slurm/slurm.conf
cat >/etc/slurm/epilog <<'SCRIPT'
#!/bin/sh
PATH=/guest/bin:/usr/bin
began=$(date +%s%N)
cgsteward epilog --strict --timeout 10m >/tmp/said 2>&1
echo $((($(date +%s%N) - began) / 1000000)) >/tmp/new
mv /tmp/new /tmp/took
SCRIPT
chmod +x /etc/slurm/epilog
mkdir -p /etc/cgsteward /scratch
cat >/etc/cgsteward/config.toml <<'CONFIG'
grace = "1h"
enforce = ["purge_scratch"]
slurm.timeout = "5m"
leftovers = { keep_for = "0s", scratch_paths = ["/scratch/top"], max_files = 0 }
CONFIG
systemctl start munge slurmctld slurmd
as_alice() { setpriv --reuid=1000 --regid=1000 --init-groups "$@"; }

# Each directory has 100 empty files.
plant() {
  as_alice python3 -Sc 'import os, sys
for n in range(int(sys.argv[1])):
    directory = f"/scratch/staged/tree/{n // 30}/{n}"
    os.makedirs(directory)
    os.chdir(directory)
    for name in range(100):
        os.mknod(f"file{name}")' "$1"
  sync
}
ticks() { awk '{ print $14 + $15 }' "/proc/$daemon/stat"; }
peak() { awk '/^VmHWM/ { print $2 }' "/proc/$daemon/status"; }
purge() {
  as_alice sbatch -Q -D / -o /dev/null --wrap 'until [ -e /tmp/go ]; do sleep 1; done'
  until [ "$(squeue -h -o %T)" = RUNNING ]; do sleep 1; done
  sleep 5
  mv /scratch/staged/tree /scratch/top/
  before=$(ticks)
  touch /tmp/go
  until [ -e /tmp/took ]; do sleep 1; done
  grep -q ^purged /tmp/said
  while [ -n "$(ls -A /scratch/top)" ]; do sleep 1; done
  ours="$(cat /tmp/took) $((($(ticks) - before) * 10))"
  rm /tmp/took /tmp/go
}

mkdir -m 1777 /scratch/top /scratch/staged
cgsteward daemon 2>/dev/null &
daemon=$!
until sinfo -h -o %t | grep -qx idle && cgsteward status >/dev/null 2>&1; do sleep 1; done

# In the first, the emulator has yet to translate the programs.
plant 20
purge
for _ in $(seq "$ROUNDS"); do
  plant 1000
  purge
  plant 1000
  theirs=$(bash -c 'TIMEFORMAT="%R %U %S"; time find /scratch/staged -mindepth 1 -user alice -delete' 2>&1)
  echo "= $ours $(echo "$theirs" | awk '{ print $1 * 1000, ($2 + $3) * 1000 }')"
done

# The disk has too few inodes for this one.
mount -t tmpfs -o nr_inodes=0 tmpfs /scratch
mkdir -m 1777 /scratch/top /scratch/staged
earlier=$(peak)
plant 10000
purge
echo "= $earlier $(peak)"
