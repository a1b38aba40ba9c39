//! Protects what is alive with `memory.min` for the length of one step of reclaim.
//!
//! The old values go to a file first. It is in /run, and so lasts just as long as the cgroups do.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::domain::ids::{CgroupId, HierarchyId};
use crate::domain::outcome::Unprotectable;
use crate::domain::path::CgroupPath;
use crate::domain::roots::{Root, Roots};
use crate::execute::OpenCgroup;
use crate::kernel::OrGone;
use crate::kernel::dir::Dir;
use crate::kernel::walk::Walk;

const DIRECTORY: &str = "/run/cgsteward/shields";
const LOCK: &str = "/run/cgsteward/reclaim.lock";
const FORMAT: u32 = 1;
const MAX_CGROUPS: usize = 4096;
/// Keeps each path below PATH_MAX.
const MAX_DEPTH: usize = 8;
const FULL: &str = "max";

#[derive(Serialize, Deserialize)]
pub struct Protection {
    format: u32,
    cgroups: Vec<ProtectedCgroup>,
}

#[derive(Serialize, Deserialize)]
struct ProtectedCgroup {
    path: Vec<u8>,
    id: u64,
    memory_min: String,
}

/// The right to reclaim. Two at once would each record the other's `memory.min` as the old value.
pub struct ReclaimLock(#[expect(dead_code, reason = "it holds the lock")] File);

pub fn try_lock() -> io::Result<Option<ReclaimLock>> {
    fs::create_dir_all(DIRECTORY)?;
    let file = File::options().append(true).create(true).mode(0o600).open(LOCK)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Ok(None),
        result => Ok(result.map(|()| Some(ReclaimLock(file)))?),
    }
}

/// Restores each `memory.min` that a crash left raised within the roots. Returns how many values it restored.
pub fn recover(roots: &Roots) -> io::Result<usize> {
    match left_by_a_crash(roots)? {
        Some(lock) => recover_in(&lock, roots),
        None => Ok(0),
    }
}

/// Whether any reclaim is under way, or was cut short.
pub fn has_records() -> bool {
    fs::read_dir(DIRECTORY).is_ok_and(|mut files| files.next().is_some())
}

/// The cgroups whose `memory.min` a crash left at `max`.
pub fn left_raised(roots: &Roots) -> io::Result<Vec<String>> {
    let Some(_turn) = left_by_a_crash(roots)? else { return Ok(Vec::new()) };
    let mut raised = Vec::new();
    for cgroup in records()?.iter().flat_map(|(_, cgroups)| cgroups) {
        if let Some(root) = cgroup.root(roots)
            && cgroup.open_raised(root)?.is_some()
        {
            raised.push(root.show(&cgroup.path()));
        }
    }
    Ok(raised)
}

/// Takes the lock if there is a record that concerns these roots, and no reclaim is under way.
fn left_by_a_crash(roots: &Roots) -> io::Result<Option<ReclaimLock>> {
    let concerns = |(_, cgroups): &(_, Vec<ProtectedCgroup>)| {
        cgroups.is_empty() || cgroups.iter().any(|cgroup| cgroup.root(roots).is_some())
    };
    if records()?.iter().any(concerns) { try_lock() } else { Ok(None) }
}

fn records() -> io::Result<Vec<(PathBuf, Vec<ProtectedCgroup>)>> {
    let mut records = Vec::new();
    for file in fs::read_dir(DIRECTORY).or_gone()?.into_iter().flatten() {
        let file = file?.path();
        let Some(bytes) = fs::read(&file).or_gone()? else { continue };
        // A record that was cut short was never acted on.
        let protection = serde_json::from_slice::<Protection>(&bytes);
        records.push((file, protection.map(|protection| protection.cgroups).unwrap_or_default()));
    }
    Ok(records)
}

fn recover_in(_: &ReclaimLock, roots: &Roots) -> io::Result<usize> {
    let mut restored = 0;
    for (file, cgroups) in records()? {
        let mut whole = true;
        for cgroup in &cgroups {
            match cgroup.root(roots) {
                Some(root) => restored += usize::from(cgroup.lower(root)?),
                None => whole = false,
            }
        }
        if whole {
            fs::remove_file(file)?;
        }
    }
    Ok(restored)
}

impl Protection {
    /// The cgroups to protect, or why that cannot be done safely.
    ///
    /// A cgroup that reaches its own limit reclaims from its children. If those are protected it
    /// finds nothing, and kills. So no cgroup with a limit may have a protected child.
    pub fn plan(top: &OpenCgroup) -> io::Result<Result<Self, Unprotectable>> {
        if !top.root.is_unified() {
            return Ok(Err(Unprotectable::CgroupV1));
        }
        let mut cgroups = Vec::new();
        let mut walk = Walk::new(top.dir.refreshed()?);
        while walk.enter_next()?.is_some() {
            let (dir, depth, path) = (walk.dir(), walk.names().len(), walk.path(&top.cgroup.path));
            if cgroups.len() == MAX_CGROUPS || depth > MAX_DEPTH {
                return Ok(Err(Unprotectable::TooManyCgroups));
            }
            if depth > 0
                && let Some(memory_min) = dir.read("memory.min").or_gone()?
            {
                cgroups.push(ProtectedCgroup {
                    path: path.as_bytes().to_vec(),
                    id: dir.id.0,
                    memory_min,
                });
            }
            let delegates = dir
                .read("cgroup.subtree_control")
                .or_gone()?
                .is_some_and(|names| names.contains("memory"));
            if depth > 0 && (top.root.recursive_protection || !delegates || dir.is_leaf()) {
                walk.skip_children();
            } else if is_limited(dir)? {
                return Ok(Err(Unprotectable::Limit { path, needs_recursiveprot: depth > 0 }));
            }
        }
        Ok(Ok(Self { format: FORMAT, cgroups }))
    }

    pub fn record<'a>(
        mut self,
        lock: &ReclaimLock,
        top: &OpenCgroup<'a>,
        roots: &Roots,
    ) -> io::Result<SavedMinimums<'a>> {
        recover_in(lock, roots)?;
        // What was read before we had the lock may have been raised by another reclaim.
        for cgroup in &mut self.cgroups {
            let current =
                cgroup.open(top.root)?.map(|dir| dir.read("memory.min").or_gone()).transpose()?;
            cgroup.memory_min = current.flatten().unwrap_or_else(|| FULL.to_owned());
        }
        self.cgroups.retain(|cgroup| cgroup.memory_min != FULL);
        let file = format!("{DIRECTORY}/{}.json", top.dir.id.0);
        fs::write(&file, serde_json::to_vec(&self)?)?;
        Ok(SavedMinimums { protection: self, root: top.root, file, intact: true.into() })
    }
}

fn is_limited(dir: &Dir) -> io::Result<bool> {
    let set =
        |file| Ok::<_, io::Error>(dir.read(file).or_gone()?.is_some_and(|limit| limit != FULL));
    Ok(set("memory.max")? || set("memory.high")?)
}

impl ProtectedCgroup {
    fn path(&self) -> CgroupPath {
        CgroupPath::new(self.path.clone())
    }

    fn root<'a>(&self, roots: &'a Roots) -> Option<&'a Root> {
        roots.holding(HierarchyId::UNIFIED, &self.path())
    }

    fn open(&self, root: &Root) -> io::Result<Option<Dir>> {
        Dir::reopen(root, &self.path(), CgroupId(self.id))
    }

    /// A value that someone else has written since is theirs.
    fn open_raised(&self, root: &Root) -> io::Result<Option<Dir>> {
        let Some(dir) = self.open(root)? else { return Ok(None) };
        Ok((dir.read("memory.min").or_gone()?.as_deref() == Some(FULL)).then_some(dir))
    }

    /// False if there was nothing to restore.
    fn lower(&self, root: &Root) -> io::Result<bool> {
        let Some(dir) = self.open_raised(root)? else { return Ok(false) };
        Ok(dir.write("memory.min", &self.memory_min).or_gone()?.is_some())
    }
}

/// Dropping this removes the record, unless a value could not be restored.
pub struct SavedMinimums<'a> {
    protection: Protection,
    root: &'a Root,
    file: String,
    intact: std::cell::Cell<bool>,
}

/// Dropping this restores the old values.
pub struct ProtectionGuard<'a>(&'a SavedMinimums<'a>);

impl SavedMinimums<'_> {
    pub fn raise(&self) -> io::Result<ProtectionGuard<'_>> {
        let raised = ProtectionGuard(self);
        for cgroup in &self.protection.cgroups {
            cgroup
                .open(self.root)?
                .map(|dir| dir.write("memory.min", FULL).or_gone())
                .transpose()?;
        }
        Ok(raised)
    }
}

impl Drop for ProtectionGuard<'_> {
    fn drop(&mut self) {
        for cgroup in &self.0.protection.cgroups {
            if let Err(error) = cgroup.lower(self.0.root) {
                tracing::error!(
                    "cannot restore memory.min of the cgroup with id {}: {error}",
                    cgroup.id
                );
                self.0.intact.set(false);
            }
        }
    }
}

impl Drop for SavedMinimums<'_> {
    fn drop(&mut self) {
        if self.intact.get() {
            // If it stays, the next start finds nothing to restore and removes it.
            let _ = fs::remove_file(&self.file);
        }
    }
}
