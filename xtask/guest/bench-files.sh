# Prints, for each round and size, the nanoseconds that a user's task takes to make a tmpfs file,
# with the daemon's probes and with none. Each is the least of five tries.
set -eu
FILES=2000
mkdir /sys/fs/cgroup/task

least() {
  head -c $(($1 * FILES)) /dev/zero >/dev/shm/input
  for _ in 1 2 3 4 5; do
    install -d -m 777 /dev/shm/made
    # The move gives it a lineage, and with that its files are recorded.
    sh -c 'echo 0 >/sys/fs/cgroup/task/cgroup.procs; exec setpriv --reuid=1000 "$@"' - bash -c '
      began=$EPOCHREALTIME; split -a 4 -b $0 /dev/shm/input /dev/shm/made/; ended=$EPOCHREALTIME
      echo $(((${ended/./} - ${began/./}) * 1000 / $1))' "$1" $FILES
    rm -r /dev/shm/made
  done | sort -n | sed -n 1p
}
trampolines() { grep -c 'bpf_trampoline.*\[bpf\]' /proc/kallsyms || true; }
others=$(trampolines)
for _ in $(seq "$ROUNDS"); do
  bare="$(least 4096) $(least 65536)"
  cgsteward daemon 2>/dev/null &
  until cgsteward status >/dev/null 2>&1; do sleep 1; done
  cgsteward leftovers | { ! grep 'no file is traced'; }
  echo "= $bare $(least 4096) $(least 65536)"
  kill $! && wait
  # The kernel takes the probes off some time after their owner has gone.
  until [ "$(trampolines)" = "$others" ]; do sleep 1; done
done
