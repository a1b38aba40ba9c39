# Prints, for each round, the microseconds that a user's task takes for each kind of work, with no
# probes and then with all of the daemon's. Each is the least of three tries.
set -eu
# With no list of security modules to read, the daemon uses fentry.
[ "$HOOKS" != fentry ] || umount /sys/kernel/security
mkdir /sys/fs/cgroup/task
mount -t ramfs none /mnt

# The source tree is Python's library. Each step of the build does far less than a compiler would.
cd /usr/lib
find python3.* -name '*.py' | tar -c -f /dev/shm/source.tar -T -
gzip -k /dev/shm/source.tar
install -d -m 755 /dev/shm/source
for n in $(seq 100); do head -n "$n" python3.*/os.py >"/dev/shm/source/$n.in"; done
cat >/dev/shm/Makefile <<'END'
VPATH = /dev/shm/source
all: $(patsubst %.in,%.out,$(notdir $(wildcard $(VPATH)/*.in))) ; cat $^ >$@
%.out: %.in ; sed s/a/b/ $< >$@
END

# Takes the filesystem to work in, and the command.
least() {
  for _ in 1 2 3; do
    install -d -m 777 "$1/work"
    # The move gives it a lineage, and with that its processes and files are recorded.
    sh -c 'echo 0 >/sys/fs/cgroup/task/cgroup.procs; exec setpriv --reuid=1000 "$@"' - bash -ec '
      cd $0/work; began=$EPOCHREALTIME; "$@" >/dev/null; ended=$EPOCHREALTIME
      echo $((${ended/./} - ${began/./}))' "$@"
    rm -r "$1/work"
  done | sort -n | sed -n 1p
}
# On ramfs the same probes run, and return at once.
each_kind() {
  echo "$(least /dev/shm make -f /dev/shm/Makefile)" \
    "$(least /dev/shm python3 -c 'import argparse, asyncio, json, logging, subprocess')" \
    "$(least /dev/shm tar -x -f /dev/shm/source.tar.gz)" \
    "$(least /dev/shm tar -x -f /dev/shm/source.tar)" "$(least /mnt tar -x -f /dev/shm/source.tar)"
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
