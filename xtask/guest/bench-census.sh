# Prints the number of memory cgroups, the CPU seconds of one census, and the daemon's resident KiB.
set -eu
metric() { wget -qO- 127.0.0.1:10906/metrics 2>/dev/null | sed -n "s/^cgsteward_$1 //p"; }
echo 'memory.interval = "2s"' >/tmp/config
mkdir /sys/fs/cgroup/many
cd /sys/fs/cgroup/many
echo +memory >cgroup.subtree_control

made=0
for size in 1000 10000 50000; do
  seq $((made + 1)) $size | xargs mkdir
  made=$size
  for _ in $(seq "$ROUNDS"); do
    cgsteward daemon --config /tmp/config 2>/dev/null &
    # The first census also loads its program.
    until [ "$(metric census_duration_seconds)" != "$(metric census_cpu_seconds_total)" ] &&
      [ -n "$(metric census_duration_seconds)" ]; do sleep 1; done
    sleep 3
    echo "= $size $(metric census_duration_seconds) $(awk '/VmRSS/ {print $2}' /proc/$!/status)"
    kill $!
    wait
  done
done
