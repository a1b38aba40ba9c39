//! Lets only one daemon enforce on any cgroup, since two would double every budget.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result, bail};

use crate::domain::roots::Roots;
use crate::kernel::dir::Dir;

/// The cgroups themselves cannot be locked: Slurm waits on those locks, and any user can take them.
const LOCKS: &str = "/run/cgsteward/locks";

/// Locks each root for us alone, and its ancestors against anyone who would do the same to them.
pub fn claim(roots: &Roots) -> Result<Vec<File>> {
    fs::create_dir_all(LOCKS).with_context(|| format!("cannot create {LOCKS}"))?;
    let mut held = Vec::new();
    for root in roots.iter() {
        let line = std::iter::successors(Some(root.top.clone()), |path| path.parent());
        for path in line.take_while(|path| path.is_within(&root.mount_root)) {
            let name = format!("{LOCKS}/{}-{}", root.hierarchy.0, Dir::open(root, &path)?.id.0);
            let file = File::options().append(true).create(true).mode(0o600).open(&name);
            let file = file.with_context(|| format!("cannot open {name}"))?;
            match if path == root.top { file.try_lock() } else { file.try_lock_shared() } {
                Err(TryLockError::WouldBlock) => {
                    bail!(
                        "another cgsteward daemon is already enforcing on {}",
                        root.show(&root.top)
                    )
                }
                result => result.with_context(|| format!("cannot lock {name}"))?,
            }
            held.push(file);
        }
    }
    Ok(held)
}
