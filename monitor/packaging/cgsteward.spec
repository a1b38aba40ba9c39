# `cargo xtask package` builds the files, and passes their directory as %%stage.
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio

Name: cgsteward
Version: @VERSION@
Release: %{package_release}
Summary: Finds and repairs the cgroups that batch schedulers leak
License: MIT OR Apache-2.0

%description
A daemon for the nodes of Slurm, PBS and HTCondor clusters. It watches every cgroup
through eBPF and exports what it finds to Prometheus. It changes nothing until
it is told to.

%install
cp -a "%{stage}/." "%{buildroot}"

%post
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
fi

%preun
if [ "$1" -eq 0 ] && [ -d /run/systemd/system ]; then
  systemctl disable --now cgsteward.service || :
  systemctl stop cgsteward-pins.service || :
fi

%postun
# An older version may have no unit that removes the pins.
[ -e /usr/lib/systemd/system/cgsteward-pins.service ] || rm -rf --one-file-system /sys/fs/bpf/cgsteward
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
  [ "$1" -eq 0 ] || systemctl try-restart cgsteward.service || :
fi

%files
%dir /etc/cgsteward
%dir /etc/cgsteward/config.d
%config(noreplace) /etc/cgsteward/config.toml
%config(noreplace) /etc/logrotate.d/cgsteward
/usr/bin/cgsteward
/usr/lib/systemd/system/cgsteward.service
/usr/lib/systemd/system/cgsteward-pins.service
/usr/share/cgsteward
/usr/share/bash-completion/completions/cgsteward
/usr/share/fish/vendor_completions.d/cgsteward.fish
/usr/share/zsh/site-functions/_cgsteward
%doc /usr/share/doc/cgsteward
%doc /usr/share/man/man1/*
