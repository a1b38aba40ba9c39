//! Checks in full each entry that is in a bin, puts back those that must stay, and deletes the others.
//! It can be left at any step and taken up again.

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::io::{self, ErrorKind};

use std::time::SystemTime;

use tracing::warn;

use crate::domain::ids::{FileId, Time, Uid};
use crate::domain::leftovers::by_user::Deletion;
use crate::domain::leftovers::{Kept, LeftoverObject};
use crate::execute::audit::Deleted;
use crate::kernel::scratch::{Bin, Directory, InUse, Metadata, Step, Walk};
use crate::kernel::{OrGone, now};
use crate::observe::user_leftovers::tree::{Conditions, Scrutiny, TreeCheck};
use crate::observe::user_leftovers::{TopEntry, kept_by_use, show_path};

/// The clock is read once in this many steps.
const STEPS_PER_LOOK: u32 = 16;

pub struct Emptying {
    bin: Bin,
    pub user_name: String,
    conditions: Conditions,
    /// The entries pass through these three lists in turn.
    unchecked: Vec<Hidden>,
    checked: Vec<Hidden>,
    gone: Vec<Hidden>,
    /// The check of the last unchecked entry.
    check: Option<TreeCheck>,
    is_committed: bool,
    /// The deletion of the last checked entry, with how much had been deleted when this pass began.
    deletion: Option<(Walk, usize)>,
    checked_files: u64,
    pub deleted: Deleted,
    /// Why the first entry that was put back stays.
    pub kept: Option<Kept>,
    /// The entries that were put back for what is in them.
    pub mixed: Vec<FileId>,
}

struct Hidden {
    /// Its name in the bin, and the name that it had.
    name: CString,
    original: CString,
    id: FileId,
    /// `None` in a bin that an earlier daemon left.
    object: Option<LeftoverObject>,
    /// Set if an empty directory like this is to take its place.
    provided: Option<Metadata>,
}

fn replaced() -> io::Error {
    io::Error::other("what is in it has changed since it was checked")
}

impl Emptying {
    pub fn new(
        directory: &Directory,
        user: Uid,
        user_name: &str,
        unchanged_since: SystemTime,
    ) -> io::Result<Self> {
        let mut emptying = Self::of(Bin::create(directory, user)?, user, user_name.to_owned());
        emptying.conditions.unchanged_since = Some(unchanged_since);
        Ok(emptying)
    }

    fn of(bin: Bin, user: Uid, user_name: String) -> Self {
        Self {
            bin,
            user_name,
            conditions: Conditions { user, unchanged_since: None, inodes_in_use: HashSet::new() },
            unchecked: Vec::new(),
            checked: Vec::new(),
            gone: Vec::new(),
            check: None,
            is_committed: false,
            deletion: None,
            checked_files: 0,
            deleted: Deleted::default(),
            kept: None,
            mixed: Vec::new(),
        }
    }

    /// Takes over a bin that no daemon is at work on. If it was not committed, its proof is gone, and
    /// so all that is in it is put back.
    pub fn take_over(bin: Bin, user: Uid, user_name: String) -> io::Result<Self> {
        let mut emptying = Self::of(bin, user, user_name);
        emptying.is_committed = emptying.bin.is_committed()?;
        for name in emptying.bin.holder.names()?.collect::<io::Result<Vec<_>>>()? {
            let id = emptying.bin.holder.metadata(&name)?.id;
            let entry = Hidden { original: name.clone(), name, id, object: None, provided: None };
            if emptying.is_committed {
                emptying.checked.push(entry);
            } else {
                emptying.put_back(entry, Kept::Unconfirmed)?;
            }
        }
        Ok(emptying)
    }

    /// An entry that has gone or been replaced since the first look is passed over, and so is one that cannot be renamed.
    pub fn hide(&mut self, entry: TopEntry) {
        let TopEntry { name: original, metadata, object, is_provided, .. } = entry;
        match self.bin.hide(&original, metadata.id).or_gone() {
            Ok(Some(name)) => self.unchecked.push(Hidden {
                name,
                original,
                id: metadata.id,
                object: Some(object),
                provided: is_provided.then_some(metadata),
            }),
            Ok(None) => {}
            Err(error) if self.kept.replace(Kept::Immovable).is_none() => {
                warn!("cannot rename {}: {error}", object.name)
            }
            Err(_) => {}
        }
    }

    /// Call this before the next job can start, and again once a full disk has room.
    pub fn replace_provided_directories(&self) {
        for entry in self.entries() {
            if let Some(earlier) = &entry.provided
                && let Err(error) = self.bin.parent.make_like(&entry.original, earlier)
            {
                warn!(
                    "cannot make {} anew: {error}",
                    show_path(&self.bin.parent.path_of(&entry.original))
                );
            }
        }
    }

    /// Puts all entries back, unless the bin has been committed.
    pub fn undo(mut self) {
        if self.is_committed {
            return;
        }
        self.unchecked.append(&mut self.checked);
        for entry in std::mem::take(&mut self.unchecked) {
            if let Err(error) = self.put_back(entry, Kept::Unconfirmed) {
                warn!("cannot put back an entry of {}: {error}", self.path());
            }
        }
        self.bin.remove().unwrap_or_else(|error| warn!("cannot remove {}: {error}", self.path()));
    }

    pub fn spare_what_is_in_use(&mut self, in_use: &InUse) -> io::Result<()> {
        self.conditions.inodes_in_use.clone_from(&in_use.nameless_inodes);
        for entry in std::mem::take(&mut self.unchecked) {
            match kept_by_use(in_use, &self.bin.holder, &entry.name) {
                Some(reason) => self.put_back(entry, reason)?,
                None => self.unchecked.push(entry),
            }
        }
        Ok(())
    }

    fn put_back(&mut self, entry: Hidden, reason: Kept) -> io::Result<()> {
        self.kept.get_or_insert(reason);
        let name = self.bin.put_back(&entry.name, &entry.original)?;
        if name != entry.original {
            let path = |name: &CStr| show_path(&self.bin.parent.path_of(name));
            warn!(
                "{} was made anew, so the earlier one stays as {}, since {reason}",
                path(&entry.original),
                path(&name)
            );
        }
        Ok(())
    }

    /// Returns whether the bin has gone, and otherwise stops soon after the deadline.
    pub fn advance(&mut self, deadline: Time) -> io::Result<bool> {
        for step in 1_u32.. {
            if !self.unchecked.is_empty() {
                self.check_next(deadline)?;
            } else if !self.is_committed {
                self.bin.commit()?;
                self.is_committed = true;
            } else if self.checked.is_empty() {
                return self.bin.remove().map(|()| true);
            } else {
                self.delete_next()?;
            }
            if step % STEPS_PER_LOOK == 0 && now() >= deadline {
                break;
            }
        }
        Ok(false)
    }

    fn check_next(&mut self, deadline: Time) -> io::Result<()> {
        let Some(mut entry) = self.unchecked.pop() else { return Ok(()) };
        let mut check = match self.check.take() {
            Some(check) => check,
            None => match self.bin.holder.metadata(&entry.name) {
                Ok(mut found) if found.id == entry.id => {
                    // Our own rename has changed it.
                    found.changed = SystemTime::UNIX_EPOCH;
                    TreeCheck::start(&self.bin.holder, &entry.name, &found, &self.conditions)
                }
                _ => {
                    self.mixed.push(entry.id);
                    return self.put_back(entry, Kept::InUse);
                }
            },
        };
        check.advance(&self.conditions, Scrutiny::Full, u64::MAX, deadline);
        if let Some(reason) = check.kept {
            self.mixed.push(entry.id);
            return self.put_back(entry, reason);
        }
        if check.has_passed() {
            self.checked_files += check.files;
            entry.object.iter_mut().for_each(|object| object.bytes = check.bytes);
            self.checked.push(entry);
        } else {
            self.unchecked.push(entry);
            self.check = Some(check);
        }
        Ok(())
    }

    /// It deletes only in the user's own directories, and so nothing that the user could not.
    fn delete_next(&mut self) -> io::Result<()> {
        let Some((walk, deleted_before)) = &mut self.deletion else { return self.begin_pass() };
        if walk.directory().uid != self.conditions.user {
            return Err(replaced());
        }
        let removed = match walk.next_step()? {
            Some(Step::File { name }) => walk.remove_file(&name),
            Some(Step::Returned { name }) => walk.remove_directory(&name),
            Some(Step::Entered) => return Ok(()),
            None => {
                let has_progressed = self.deleted.count > *deleted_before;
                self.deletion = None;
                return match self.remove_top() {
                    Err(error)
                        if error.kind() == ErrorKind::DirectoryNotEmpty && has_progressed =>
                    {
                        Ok(())
                    }
                    removed => removed,
                };
            }
        };
        match removed {
            Ok(()) => self.deleted.count += 1,
            // Some kernels skip entries of a directory that is read while it shrinks. The next pass has those.
            Err(error)
                if matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::NotFound) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn begin_pass(&mut self) -> io::Result<()> {
        let Some(entry) = self.checked.last() else { return Ok(()) };
        let found = self.bin.holder.metadata(&entry.name)?;
        if found.id != entry.id || found.uid != self.conditions.user {
            return Err(replaced());
        }
        if !found.is_directory {
            return self.remove_top();
        }
        let walk = self.bin.holder.walk(&entry.name)?;
        if walk.directory().id != entry.id {
            return Err(replaced());
        }
        self.deletion = Some((walk, self.deleted.count));
        Ok(())
    }

    fn remove_top(&mut self) -> io::Result<()> {
        let Some(entry) = self.checked.last() else { return Ok(()) };
        self.bin.holder.remove(&entry.name)?;
        self.deleted.count += 1;
        self.deleted.bytes += entry.object.as_ref().map_or(0, |object| object.bytes);
        self.gone.extend(self.checked.pop());
        Ok(())
    }

    fn entries(&self) -> impl Iterator<Item = &Hidden> {
        self.unchecked.iter().chain(&self.checked).chain(&self.gone)
    }

    /// The entries that have not been put back.
    pub fn objects(&self) -> impl Iterator<Item = &LeftoverObject> {
        self.entries().filter_map(|entry| entry.object.as_ref())
    }

    pub fn ids(&self) -> impl Iterator<Item = FileId> {
        self.entries().map(|entry| entry.id)
    }

    pub fn path(&self) -> String {
        show_path(&self.bin.holder.path)
    }

    pub fn is_in_hugetlbfs(&self) -> bool {
        self.bin.parent.kind == "hugetlbfs"
    }

    pub fn progress(&self) -> Deletion {
        Deletion {
            user: self.user_name.clone(),
            directory: show_path(&self.bin.parent.path),
            checked: self.checked_files + self.check.as_ref().map_or(0, |check| check.files),
            deleted: self.deleted.count as u64,
            failure: None,
        }
    }
}
