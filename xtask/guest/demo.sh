# Real Slurm leaks a job's cgroups beside a running job, and cgsteward removes them.
set -eu
show() { printf '\n$ %s\n' "$*"; "$@"; }

ip addr add 127.0.0.2/8 dev lo
cp /guest/slurm.conf /guest/cgroup.conf /etc/slurm/
systemctl start munge slurmctld slurmd
until sinfo -h -o %t | grep -qx idle; do sleep 1; done

echo "Job 1 keeps running. Job 2 makes a cgroup of its own, as a container runtime would, and ends."
sbatch -Q -o /dev/null --wrap 'sleep 1000'
sbatch -Q -o /dev/null --wait --wrap 'mkdir "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/container"'
while pgrep -f 'slurmstepd: \[2\.' >/dev/null; do sleep 1; done

show cgsteward scan
show cgsteward clean --grace 2s
show cgsteward scan
