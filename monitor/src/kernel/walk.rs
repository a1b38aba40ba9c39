//! Walks a tree of cgroups of any depth, one step at a time, with only a few open files.

use std::io;

use super::OrGone;
use super::dir::Dir;
use crate::domain::ids::CgroupId;
use crate::domain::layout::MAX_DEPTH;
use crate::domain::path::CgroupPath;

const KEPT_OPEN: usize = 8;

pub enum Step {
    /// [`Walk::dir`] is a directory that is seen for the first time. The top comes first.
    Entered,
    /// [`Walk::dir`] is the parent again, and all below this child has been visited.
    Left { name: Vec<u8>, id: CgroupId },
}

struct Level {
    name: Vec<u8>,
    id: CgroupId,
    /// Its parent, unless that lies too deep to be kept open.
    above: Option<Dir>,
    /// `None` until it has been listed.
    unvisited: Option<Vec<Vec<u8>>>,
}

/// After an error, the walk can go on without the directory that caused it.
pub struct Walk {
    dir: Dir,
    levels: Vec<Level>,
    started: bool,
}

impl Walk {
    pub fn new(top: Dir) -> Self {
        let levels = vec![Level { name: Vec::new(), id: top.id, above: None, unvisited: None }];
        Self { dir: top, levels, started: false }
    }

    pub fn dir(&self) -> &Dir {
        &self.dir
    }

    /// Opens it, unless the walk has it open.
    pub fn parent(&self) -> io::Result<Dir> {
        let kept = self.levels.last().and_then(|level| level.above.clone());
        kept.map_or_else(|| self.dir.parent(), Ok)
    }

    /// The names that lead from the top to [`Self::dir`].
    pub fn names(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.levels.iter().skip(1).map(|level| level.name.as_slice())
    }

    /// Where [`Self::dir`] is. Below any depth that a scheduler uses, this is an ancestor's path.
    pub fn path(&self, top: &CgroupPath) -> CgroupPath {
        self.names().take(MAX_DEPTH).fold(top.clone(), |path, name| path.join(name))
    }

    pub fn step(&mut self) -> io::Result<Option<Step>> {
        if !std::mem::replace(&mut self.started, true) {
            return Ok(Some(Step::Entered));
        }
        let Some(level) = self.levels.last_mut() else { return Ok(None) };
        let listed = level.unvisited.is_some();
        let unvisited = level.unvisited.get_or_insert_default();
        if !listed && !self.dir.is_leaf() {
            *unvisited = self.dir.children().or_gone()?.unwrap_or_default();
        }
        while let Some(name) = unvisited.pop() {
            if let Some(child) = self.dir.child(&name).or_gone()? {
                let (id, parent) = (child.id, std::mem::replace(&mut self.dir, child));
                let above = (self.levels.len() <= KEPT_OPEN).then_some(parent);
                self.levels.push(Level { name, id, above, unvisited: None });
                return Ok(Some(Step::Entered));
            }
        }

        let left = self.levels.pop();
        let (Some(left), Some(above)) = (left, self.levels.last()) else { return Ok(None) };
        // A cgroup cannot change its parent, and `..` still works once it has been removed.
        let parent = left.above.map_or_else(|| self.dir.parent(), Ok);
        let parent = parent.and_then(|parent| match parent.id == above.id {
            true => Ok(parent),
            false => Err(io::Error::other("a directory was moved during the walk")),
        });
        self.dir = parent.inspect_err(|_| self.levels.clear())?;
        Ok(Some(Step::Left { name: left.name, id: left.id }))
    }

    /// Goes on to the next directory that has not been seen.
    pub fn enter_next(&mut self) -> io::Result<Option<&Dir>> {
        while let Some(step) = self.step()? {
            if matches!(step, Step::Entered) {
                return Ok(Some(&self.dir));
            }
        }
        Ok(None)
    }

    pub fn skip_children(&mut self) {
        if let Some(level) = self.levels.last_mut() {
            level.unvisited = Some(Vec::new());
        }
    }
}
