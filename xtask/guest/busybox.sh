# Makes root, with a static busybox and, for arm64, the C library.
# It is for the architecture that $NAME ends in.
use_suites "${NAME#busybox-}" bookworm
unpack busybox-static libc6 libgcc-s1
mkdir -p root/bin root/lib
cp apt/files/bin/busybox root/bin/
if [[ $NAME == *arm64 ]]; then
  cp -L apt/files/lib/*-linux-gnu/{ld-linux*,lib{c,m,dl,rt,util,pthread,gcc_s}.so.?} root/lib/
fi

# The busybox guests' disk. Their root is a tmpfs, whose pages cannot be reclaimed as cache can.
mke2fs -q -t ext4 -E lazy_itable_init=0,lazy_journal_init=0 disk.img 1G >/dev/null
