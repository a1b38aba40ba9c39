//! Lets only one daemon enforce on any cgroup, since two would double every budget, and only one
//! allocate there.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result, bail};

use crate::domain::path::CgroupPath;
use crate::domain::roots::{Root, Roots};
use crate::kernel::dir::Dir;

/// The cgroups themselves cannot be locked: Slurm waits on those locks, and any user can take them.
const LOCKS: &str = "/run/cgsteward/locks";

/// Locks each root for us alone, and its ancestors against anyone who would do the same to them.
pub fn for_enforcing(roots: &Roots) -> Result<Vec<File>> {
    let mut held = Vec::new();
    for root in roots.iter() {
        let line = std::iter::successors(Some(root.top.clone()), |path| path.parent());
        for path in line.take_while(|path| path.is_within(&root.mount_root)) {
            held.push(lock("enforcing", root, &path)?);
        }
    }
    Ok(held)
}

/// Two ledgers for one tree would give the same CPU to two jobs.
pub fn for_allocating(roots: &Roots) -> Result<File> {
    let root = roots.iter().next().context("there is no hierarchy")?;
    lock("allocating", root, &root.top)
}

fn lock(activity: &str, root: &Root, path: &CgroupPath) -> Result<File> {
    fs::create_dir_all(LOCKS).with_context(|| format!("cannot create {LOCKS}"))?;
    let name = format!("{LOCKS}/{activity}-{}-{}", root.hierarchy.0, Dir::open(root, path)?.id.0);
    let file = File::options().append(true).create(true).mode(0o600).open(&name);
    let file = file.with_context(|| format!("cannot open {name}"))?;
    match if *path == root.top { file.try_lock() } else { file.try_lock_shared() } {
        Err(TryLockError::WouldBlock) => {
            bail!("another cgsteward daemon is already {activity} on {}", root.show(&root.top))
        }
        result => result.map(|()| file).with_context(|| format!("cannot lock {name}")),
    }
}
