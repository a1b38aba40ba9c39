//! Finds out what one of a job's trees holds.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use super::dir::Dir;
use super::walk::{Step, Walk};
use crate::domain::evidence::{Descendant, Tree, TreeContents};
use crate::domain::ids::{CgroupId, Pid, Uid};
use crate::domain::path::CgroupPath;
use crate::domain::roots::Root;

/// A tree with more, or with a longer path, is walked each time.
const MAX_DESCENDANTS: usize = 32;
const MAX_PATH_BYTES: usize = 1024;

/// Whether a tree whose descendants are known still has only those, and no task. `top` must have
/// been opened or refreshed just now.
pub fn is_unchanged(top: &Dir, known: &Tree) -> bool {
    let Some(descendants) = known.descendants.as_ref().filter(|_| top.id == known.id) else {
        return false;
    };
    let is_same = |found: Vec<(CgroupId, Uid)>| {
        found.iter().map(|(id, _)| id).eq(descendants.iter().map(|one| &one.id))
    };
    matches!(top.is_populated(), Ok(Some(false)))
        && top.stat_all(paths(descendants)).is_some_and(is_same)
}

fn paths(descendants: &[Descendant]) -> impl Iterator<Item = &[u8]> {
    descendants.iter().map(|one| &*one.path)
}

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
    pub known_empty: bool,
    pub contents: TreeContents,
    pub processes: BTreeSet<Pid>,
    /// Those that it has been through, if they are wanted and few enough.
    pub descendants: Option<Vec<Descendant>>,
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
            descendants: None,
        })
    }

    pub fn keep_descendants(&mut self) {
        self.descendants = Some(Vec::new());
    }

    /// Stands in for the walk of an empty v2 tree that has the same paths as another, as a
    /// scheduler's jobs mostly do. Listing a cgroup costs several times its stat, for all its files.
    ///
    /// A mkdir at the same moment can hide another cgroup from this, so nothing is removed on it alone.
    pub fn guess(&self, other: &[Descendant]) -> Option<(TreeContents, Arc<[Descendant]>)> {
        self.known_empty.then_some(())?;
        let found = self.walk.dir().stat_all(paths(other))?;
        let trusted = found.iter().filter(|(_, owner)| self.trusted.contains(owner));
        let newest = trusted.map(|&(id, _)| id).fold(self.contents.newest, CgroupId::max);
        let own =
            |(&(id, _), other): (&(CgroupId, Uid), &Descendant)| Descendant { id, ..other.clone() };
        let contents = TreeContents { directories: 1 + found.len(), populated: false, newest };
        Some((contents, found.iter().zip(other).map(own).collect()))
    }

    fn keep(&mut self, name: &[u8], id: CgroupId) {
        let Some(kept) = &mut self.descendants else { return };
        let path = Vec::from_iter(self.walk.names().chain([name])).join(&b'/');
        if kept.len() < MAX_DESCENDANTS && path.len() <= MAX_PATH_BYTES {
            kept.push(Descendant { path: path.into(), id });
        } else {
            self.descendants = None;
        }
    }

    /// Takes in one more directory and returns its id, or `None` at the end.
    pub fn step(&mut self) -> io::Result<Option<CgroupId>> {
        let dir = loop {
            match self.walk.step()? {
                None => return Ok(None),
                Some(Step::Entered) => break self.walk.dir(),
                Some(Step::Left { name, id }) => self.keep(&name, id),
            }
        };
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
