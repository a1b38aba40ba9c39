# Prints, for each round, the milliseconds that one launch takes through us and through systemd,
# and then those of its parts: starting `true`, starting our binary, and `alloc` with `release`.
set -eu
cgsteward daemon 2>/dev/null &
until cgsteward run --cpus 1 --mem 64M --pids 9 -- true 2>/dev/null; do sleep 1; done
sleep 10

each() {
  began=$(date +%s%N)
  for _ in $(seq 20); do "$@"; done
  echo $((($(date +%s%N) - began) / 20000000))
}
start() { cgsteward --version >/dev/null; }
allocate() { cgsteward alloc --job x --cpus 1 --mem 64M --pids 9 >/dev/null && cgsteward release --job x >/dev/null; }
for _ in $(seq "$ROUNDS"); do
  ours=$(each cgsteward run --cpus 1 --mem 64M --pids 9 -- true)
  theirs=$(each systemd-run --quiet --scope -p AllowedCPUs=0 -p MemoryMax=64M -p MemorySwapMax=0 -p TasksMax=9 true)
  echo "= $ours $theirs $(each /bin/true) $(each start) $(each allocate)"
done
