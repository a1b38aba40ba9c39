#!/bin/bash
# Makes disk.img in the current directory: the Debian in $BASE, with $PACKAGES added.
set -euo pipefail

mkdir root
debugfs -R 'rdump / root' "$BASE" 2>/dev/null
# That copies no device, and no special mode bit.
chmod 1777 root/tmp root/var/tmp
chmod u+s root/usr/bin/su
mknod -m 666 root/dev/null c 1 3
mknod -m 666 root/dev/urandom c 1 9
mirror=$(apt-get download --print-uris hostname | sed -E "s#^'(.*)/pool/.*#\1#")
echo "deb $mirror trixie main" >root/etc/apt/sources.list
cp /etc/resolv.conf /etc/hosts root/etc/
printf '#!/bin/sh\nexit 101\n' >root/usr/sbin/policy-rc.d
chmod +x root/usr/sbin/policy-rc.d

units=root/etc/systemd/system
cp -a $units/multi-user.target.wants wanted
chroot root apt-get update -qq
DEBIAN_FRONTEND=noninteractive chroot root apt-get install -y -qq --no-install-recommends $PACKAGES >apt.log
rm -rf $units/multi-user.target.wants $units/timers.target.wants/* root/etc/rc?.d/S*oar*
mv wanted $units/multi-user.target.wants

echo '127.0.0.1 n1 localhost' >root/etc/hosts
: >root/etc/resolv.conf
: >root/etc/apt/sources.list
rm -rf root/var/lib/apt/lists/* root/var/cache/apt/archives/*.deb
mke2fs -q -t ext4 -d root disk.img 3G >/dev/null
rm -rf --one-file-system root
