//! Finds out what one of a job's trees holds.

use std::collections::BTreeSet;
use std::io;

use super::dir::Dir;
use super::walk::Walk;
use crate::domain::evidence::TreeContents;
use crate::domain::ids::{CgroupId, Pid, Uid};
use crate::domain::path::CgroupPath;
use crate::domain::roots::Root;

/// The processes in a cgroup and below it.
pub fn members(top: Dir) -> io::Result<BTreeSet<Pid>> {
    Ok(TreeScan::new(top, &BTreeSet::new())?.finish()?.processes)
}

/// The same, if that very cgroup is still there.
pub fn members_of(root: &Root, path: &CgroupPath, id: CgroupId) -> io::Result<BTreeSet<Pid>> {
    Dir::reopen(root, path, id)?.map_or(Ok(BTreeSet::new()), members)
}

/// A survey that can be carried out in steps, between which a lock may be let go.
pub struct TreeScan<'a> {
    walk: Walk,
    trusted: &'a BTreeSet<Uid>,
    /// On v2 the top says whether anything below it holds a task, which spares most reads.
    known_empty: bool,
    pub contents: TreeContents,
    pub processes: BTreeSet<Pid>,
}

impl<'a> TreeScan<'a> {
    pub fn new(top: Dir, trusted: &'a BTreeSet<Uid>) -> io::Result<Self> {
        let populated = top.is_populated()?;
        Ok(Self {
            contents: TreeContents {
                directories: 0,
                populated: populated == Some(true),
                newest: top.id,
            },
            walk: Walk::new(top),
            trusted,
            known_empty: populated == Some(false),
            processes: BTreeSet::new(),
        })
    }

    /// Takes in one more directory and returns its id, or `None` at the end.
    pub fn step(&mut self) -> io::Result<Option<CgroupId>> {
        let Some(dir) = self.walk.enter_next()? else { return Ok(None) };
        self.contents.directories += 1;
        if self.trusted.contains(&dir.owner) {
            self.contents.newest = self.contents.newest.max(dir.id);
        }
        if !self.known_empty {
            self.processes.extend(dir.processes()?);
            self.contents.populated |= !self.processes.is_empty();
        }
        Ok(Some(dir.id))
    }

    pub fn finish(mut self) -> io::Result<Self> {
        while self.step()?.is_some() {}
        Ok(self)
    }
}
