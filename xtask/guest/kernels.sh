#!/bin/bash
# Puts Debian's 6.1 and 6.12 cloud kernels and a static busybox in the current directory.
# These kernels have NVMe and ext4 built in, so no guest needs a module.
set -euo pipefail

apt-get update -qq
for pair in 6.1:linux-image-cloud-amd64 6.12:linux-image-6.12-cloud-amd64; do
  image=$(apt-cache depends "${pair#*:}" | awk '/Depends: linux-image/ {print $2}')
  apt-get download -qq -o APT::Sandbox::User=root "$image"
  dpkg --fsys-tarfile "$image"_*.deb | tar -xO "./boot/vmlinuz-${image#linux-image-}" >"vmlinuz-${pair%%:*}"
done

apt-get download -qq -o APT::Sandbox::User=root busybox-static
dpkg --fsys-tarfile busybox-static_*.deb | tar -xO ./bin/busybox >busybox
chmod 755 busybox
rm ./*.deb

# The busybox guests' disk. Their root is a tmpfs, whose pages cannot be reclaimed as cache can.
mke2fs -q -t ext4 -E lazy_itable_init=0,lazy_journal_init=0 disk.img 1G >/dev/null
