# Prints, for each round, the milliseconds that a clean job's Epilog takes through us, and through a
# script that asks whether the user has another job here and otherwise kills the user's processes.
set -eu
ip addr add 127.0.0.2/8 dev lo
cp /guest/slurm.conf /guest/cgroup.conf /etc/slurm/
echo Epilog=/etc/slurm/epilog >>/etc/slurm/slurm.conf
cat >/etc/slurm/epilog <<'SCRIPT'
#!/bin/sh
PATH=/guest/bin:/usr/bin
ours() { cgsteward epilog --strict; }
theirs() { [ -n "$(squeue -h -t running -u "$SLURM_JOB_UID" -w "$SLURMD_NODENAME")" ] || pkill -KILL -U "$SLURM_JOB_UID" || true; }
each() {
  began=$(date +%s%N)
  for _ in 1 2 3 4 5; do "$1" >/dev/null || return; done
  echo $((($(date +%s%N) - began) / 5000000))
}
# Neither is timed beside the job's last stepd.
ours >/dev/null
echo "= $(each ours) $(each theirs)" >/tmp/new
mv /tmp/new /tmp/round
SCRIPT
chmod +x /etc/slurm/epilog
systemctl start munge slurmctld slurmd
cgsteward daemon --enforce "$ENFORCE" 2>/dev/null &
until sinfo -h -o %t | grep -qx idle && cgsteward status >/dev/null 2>&1; do sleep 1; done

for round in $(seq 0 "$ROUNDS"); do
  setpriv --reuid=1000 --regid=1000 --init-groups sbatch -Q -D / -o /dev/null --wrap true
  until [ -e /tmp/round ]; do sleep 1; done
  # In the first, the emulator has yet to translate the programs.
  [ "$round" = 0 ] || cat /tmp/round
  rm /tmp/round
done
