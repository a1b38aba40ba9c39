# Runs healthy and faulty jobs under real Slurm, and prints two panes of `cgsteward top`.
set -eu
export LANG=C.UTF-8
submit() {
  user=$1
  shift
  setpriv --reuid="$user" --regid="$user" --init-groups env -C / sbatch --parsable -o /dev/null "$@"
}
await() {
  echo "waiting until: $*"
  for _ in $(seq 100); do
    if "$@" >/dev/null 2>&1; then return; fi
    sleep 1
  done
  cgsteward status
  tmux capture-pane -p
  exit 1
}
is_idle() { sinfo -h -o %t | grep -qx idle; }
# Saves the screen in a file, and says whether it has each of these patterns.
capture() {
  file=$1
  shift
  tmux capture-pane -e -p -N >"$file"
  for pattern; do sed 's/\x1b\[[0-9;]*m//g' "$file" | grep -qE "$pattern" || return; done
}
# A program that holds this many MiB, and then does that.
program() { echo "python3 -c 'import time; data = b\"x\" * ($1 << 20); open(\"/tmp/ready.$1\", \"w\")
while True: $2'"; }

ip addr add 127.0.0.2/8 dev lo
cp /guest/slurm.conf /guest/cgroup.conf /etc/slurm/
sed -i s/FORCE:2/FORCE:8/ /etc/slurm/slurm.conf
systemctl start munge slurmctld slurmd
await is_idle
cgsteward daemon --grace 5s 2>/tmp/daemon.log &
await cgsteward status

submit alice --mem=800 --wrap "$(program 610 'sum(range(50000)); time.sleep(0.02)')"
submit bob --mem=400 --wrap "$(program 120 'time.sleep(60)')"
lost=$(submit carol --mem=400 --wrap "$(program 250 'time.sleep(60)')")
for size in 610 120 250; do await test -e /tmp/ready.$size; done

tmux new-session -d -x 112 -y 16 'cgsteward top --interval 3s'
await capture /tmp/jobs 'alice +running'

# One job loses its slurmstepd, one leaves a file in RAM, and one makes a cgroup that Slurm leaks.
pkill -KILL -f "^slurmstepd: \[$lost\."
submit dave --mem=400 --wait --wrap 'head -c 300M /dev/zero >/dev/shm/train.cache'
submit bob --mem=200 --wait --wrap 'mkdir "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/container"'
await capture /tmp/jobs 'alice +running +- +[0-9]' ' stray ' ' leaked ' 'Findings \(3\)'
tmux send-keys 2
tmux resize-window -y 9
await capture /tmp/findings '^stray ' '^leaked ' '^leftover_memory ' 'q quit'

echo '--- screen ---'
echo '$ cgsteward top'
cat /tmp/jobs
printf '\033[0m\n'
head -n 6 /tmp/findings
echo '--- screen ---'
