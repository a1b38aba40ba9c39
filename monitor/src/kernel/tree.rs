//! Finds out what one of a job's trees holds.

use std::collections::BTreeSet;
use std::io;

use super::dir::Dir;
use super::walk::Walk;
use crate::domain::evidence::TreeContents;
use crate::domain::ids::{CgroupId, Pid, Uid};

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
        let populated = top.read_key("cgroup.events", "populated")?;
        Ok(Self {
            contents: TreeContents {
                directories: 0,
                populated: populated > Some(0),
                newest: top.id,
            },
            walk: Walk::new(top),
            trusted,
            known_empty: populated == Some(0),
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
