# Prints the number of memory cgroups, the CPU seconds of one census, and the daemon's resident KiB.
set -eu
metric() { wget -qO- 127.0.0.1:10906/metrics 2>/dev/null | sed -n "s/^cgsteward_$1 //p"; }
mkdir /sys/fs/cgroup/many
cd /sys/fs/cgroup/many
echo +memory >cgroup.subtree_control

made=0
for size in 1000 10000 50000; do
  seq $((made + 1)) $size | xargs mkdir
  made=$size
  for _ in $(seq "$ROUNDS"); do
    cgsteward daemon 2>/dev/null &
    until [ -n "$(metric census_duration_seconds)" ]; do sleep 1; done
    echo "= $size $(metric census_duration_seconds) $(awk '/VmRSS/ {print $2}' /proc/$!/status)"
    kill $!
    wait
  done
done
