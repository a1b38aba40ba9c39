# Prints, for each round, the nanoseconds that a user's task takes to make a file of each kind, with
# no probes and then with the daemon's. Each is the least of five tries.
set -eu
# With no list of security modules to read, the daemon uses fentry.
[ "$HOOKS" != fentry ] || umount /sys/kernel/security
mkdir /sys/fs/cgroup/task
mount -t ramfs none /mnt

# Takes the size, the filesystem and the number of files.
least() {
  head -c $(($1 * $3)) /dev/zero >/dev/shm/input
  for _ in 1 2 3 4 5; do
    install -d -m 777 "$2/made"
    # The move gives it a lineage, and with that its files are recorded.
    sh -c 'echo 0 >/sys/fs/cgroup/task/cgroup.procs; exec setpriv --reuid=1000 "$@"' - bash -c '
      began=$EPOCHREALTIME; split -a 4 -b $0 /dev/shm/input $2/made/; ended=$EPOCHREALTIME
      echo $(((${ended/./} - ${began/./}) * 1000 / $1))' "$1" "$3" "$2"
    rm -r "$2/made"
  done | sort -n | sed -n 1p
}
# On ramfs the same probes run, and return at once.
each_kind() {
  echo "$(least 4096 /dev/shm 2000) $(least 65536 /dev/shm 2000) $(least 1048576 /dev/shm 125)" \
    "$(least 4096 /mnt 2000)"
}
trampolines() { grep -c 'bpf_trampoline.*\[bpf\]' /proc/kallsyms || true; }
others=$(trampolines)
for _ in $(seq "$ROUNDS"); do
  bare=$(each_kind)
  cgsteward daemon 2>/dev/null &
  until cgsteward status >/dev/null 2>&1; do sleep 1; done
  cgsteward leftovers | { ! grep 'no file is traced'; }
  echo "= $bare $(each_kind)"
  cgsteward doctor | grep -q "who made a file.*$HOOKS"
  kill $! && wait
  # The kernel takes the probes off some time after their owner has gone.
  until [ "$(trampolines)" = "$others" ]; do sleep 1; done
done
