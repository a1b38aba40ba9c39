#!/bin/bash
# Makes disk.img in the current directory: Debian $NAME with systemd, Slurm and, in trixie, HTCondor.
set -euo pipefail

packages=systemd,systemd-sysv,dbus,procps,iproute2,munge,rpm
packages+=,slurmd,slurmctld,slurm-client,slurm-wlm-basic-plugins,slurm-wlm-plugins
packages+=,openssh-server,libpam-slurm-adopt
packages+=,git,rsync,tmux,make,python3 # what the tests of users' habits run
if [ "$NAME" = trixie ]; then # what HTCondor links against, and sudo for its health check
  packages+=,libgssapi-krb5-2,libscitokens0t64,libvomsapi1t64,libgomp1,libpcre2-8-0,libsqlite3-0,libexpat1,sudo
fi

mirror=$(apt-get download --print-uris hostname | sed -E "s#^'(.*)/pool/.*#\1#")
mkdir -p root/etc/dpkg/dpkg.cfg.d
echo force-unsafe-io >root/etc/dpkg/dpkg.cfg.d/fast
debootstrap --variant=minbase --include="$packages" "$NAME" root "$mirror" >debootstrap.log

if [ "$NAME" = trixie ]; then # unpacked only: its maintainer scripts would start daemons here
  chroot root sh -c 'apt-get update -qq && cd /tmp && apt-get download -qq condor'
  dpkg -x root/tmp/condor_*.deb root/tmp/condor
  cp -a root/tmp/condor/usr/. root/usr/
  rm -rf root/tmp/condor* root/usr/lib/tmpfiles.d/condor*
  chroot root ldconfig
fi

echo n1 >root/etc/hostname
echo '127.0.0.1 n1 localhost' >root/etc/hosts
: >root/etc/resolv.conf
: >root/etc/apt/sources.list
rm -rf root/var/lib/apt/lists/* root/var/cache/apt/archives/*.deb
chroot root useradd -m -u 1000 -s /bin/bash alice
chroot root useradd -m -u 1001 -p '*' bob
chroot root useradd -m -u 1002 -p '*' carol
chroot root useradd -m -u 1003 -p '*' -G staff dave
rm root/etc/pam.d/sshd # the test that starts sshd writes its own
chroot root useradd -r -d /var/lib/condor condor

units=root/etc/systemd/system
cat >$units/guest.service <<'UNIT'
[Unit]
After=basic.target dbus.service
Wants=dbus.service
[Service]
ExecStart=/guest/run
TasksMax=infinity
OOMPolicy=continue
UNIT
rm -f $units/multi-user.target.wants/{slurm*,munge*,ssh*,e2scrub*} $units/timers.target.wants/*
ln -s ../guest.service $units/multi-user.target.wants/
# None of these is needed, and they are slow under emulation.
for unit in getty.target serial-getty@ttyS0.service ldconfig.service systemd-random-seed.service \
  systemd-udevd{.service,-control.socket,-kernel.socket} systemd-udev-trigger.service \
  systemd-journal-catalog-update.service; do
  ln -sf /dev/null "$units/$unit"
done

mke2fs -q -t ext4 -d root disk.img 3G >/dev/null
rm -rf --one-file-system root
