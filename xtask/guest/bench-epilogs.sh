# Prints two lines for each round: 256 epilogs at once, and then 16 at a time. Each has a new daemon.
set -eu
for _ in $(seq "$ROUNDS"); do
  bench-epilogs 256 256
  bench-epilogs 256 16
done
