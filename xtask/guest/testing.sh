# Comes before debian.sh for Debian's testing suite, for which an older debootstrap has no script.
# Every suite's script is a link to sid's.
debootstrap() { command debootstrap "$@" sid; }
