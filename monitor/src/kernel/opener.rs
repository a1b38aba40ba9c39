//! Opens many jobs' cgroups by way of the parent that they share. The kernel would check each name
//! of a whole path again, which costs more than the open.

use std::collections::BTreeMap;
use std::io;

use super::dir::Dir;
use super::{Errno, OrGone, is_errno};
use crate::domain::ids::{CgroupId, HierarchyId};
use crate::domain::path::CgroupPath;
use crate::domain::roots::{Root, Roots};

/// It keeps a mount busy, so it lasts for one task. A parent may have been made anew meanwhile, so
/// what is not found in it is looked up by its whole path.
pub struct Opener<'a> {
    pub roots: &'a Roots,
    mounts: Vec<(&'a Root, Dir)>,
    parents: BTreeMap<HierarchyId, (CgroupPath, Dir)>,
}

/// The directory that a cgroup was opened in. The top of a mount has none.
pub struct Parent(Option<Dir>);

impl Parent {
    pub fn dir(&self) -> io::Result<&Dir> {
        Ok(self.0.as_ref().ok_or(Errno::XDEV)?)
    }
}

impl<'a> Opener<'a> {
    pub fn new(roots: &'a Roots) -> Self {
        Self { roots, mounts: Vec::new(), parents: BTreeMap::new() }
    }

    pub fn open(&mut self, root: &'a Root, path: &CgroupPath) -> io::Result<(Dir, Parent)> {
        if let Some(parent) = self.parent_of(root, path)
            && let Ok(dir) = parent.child(path.name())
        {
            return Ok((dir, Parent(Some(parent.clone()))));
        }
        let dir = self.mount(root)?.open_in_mount(root, path)?;
        let parent = match dir.parent() {
            Err(error) if is_errno(&error, Errno::XDEV) => None,
            parent => Some(parent?),
        };
        if let Some(above) = path.parent().zip(parent.clone()) {
            self.parents.insert(root.hierarchy, above);
        }
        Ok((dir, Parent(parent)))
    }

    /// False also where that cannot be told.
    pub fn is_gone(&mut self, root: &'a Root, path: &CgroupPath, id: CgroupId) -> bool {
        let is_in = |parent: &Dir| parent.check_child(path.name(), id).is_ok();
        !self.parent_of(root, path).is_some_and(is_in)
            && (self.open(root, path).or_gone())
                .is_ok_and(|found| found.is_none_or(|(dir, _)| dir.id != id))
    }

    fn mount(&mut self, root: &'a Root) -> io::Result<Dir> {
        if let Some((_, mount)) = self.mounts.iter().find(|(known, _)| std::ptr::eq(*known, root)) {
            return Ok(mount.clone());
        }
        Dir::mount(root).inspect(|mount| self.mounts.push((root, mount.clone())))
    }

    fn parent_of(&self, root: &Root, path: &CgroupPath) -> Option<&Dir> {
        let (above, parent) = self.parents.get(&root.hierarchy)?;
        (path.below(above)? == path.name()).then_some(parent)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::kernel::mounts;

    #[test]
    fn a_job_is_found_in_a_parent_that_was_made_anew() {
        let scratch = tempfile::tempdir().unwrap();
        let make = |path| fs::create_dir_all(scratch.path().join(path)).unwrap();
        make("uid_1/job_1");
        let roots = mounts::discover(&[scratch.path().to_owned()]).unwrap();
        let (root, mut opener) = (roots.iter().next().unwrap(), Opener::new(&roots));
        let job = |name: &str| root.top.join(b"uid_1").join(name.as_bytes());
        let (first, _) = opener.open(root, &job("job_1")).unwrap();
        assert!(!opener.is_gone(root, &job("job_1"), first.id));

        fs::remove_dir_all(scratch.path().join("uid_1")).unwrap();
        make("uid_1/job_1");
        let (second, parent) = opener.open(root, &job("job_1")).unwrap();
        assert_eq!(parent.dir().unwrap().children().unwrap(), [b"job_1"]);
        let gone = [first.id, second.id].map(|id| opener.is_gone(root, &job("job_1"), id));
        assert_eq!(gone, [true, false]);
    }
}
