//! Proves that a process is one of a scheduler's daemons, and that a tree is not a container's.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;

use crate::domain::ids::Uid;
use crate::domain::path::CgroupPath;
use crate::domain::roots::Root;
use crate::kernel::process::{self, Stat};

/// Whether a trusted account runs this daemon in the process, outside any container.
pub fn runs(stat: &Stat, daemon: &str, trusted: &BTreeSet<Uid>) -> std::io::Result<bool> {
    let named = |name: &[u8]| matches!(name.strip_prefix(daemon.as_bytes()), Some([] | [b'-', ..]));
    let pid = stat.id.pid;
    Ok(named(stat.comm.as_bytes())
        && trusted.contains(&process::real_uid(pid)?)
        && process::executable(pid)?.file_name().is_some_and(|name| named(name.as_bytes()))
        && process::shares_our_root(pid)?)
}

/// Whether only slices lie above a unit's cgroup. Anything else, such as `/docker/ID`, is a
/// container's. Whoever names a `--cgroup-root` vouches for the scheduler in it.
pub fn is_hosts_unit(unit: &CgroupPath, root: &Root) -> bool {
    let mut above = unit.components().rev().skip(1);
    match root.top == CgroupPath::root() {
        true => above.all(|name| name.ends_with(b".slice")),
        false => above.count() <= root.top.components().count() + 1,
    }
}
