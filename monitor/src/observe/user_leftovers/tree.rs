//! Checks that all of one entry of a directory may go.

use std::collections::HashSet;
use std::ffi::CStr;
use std::io;
use std::time::SystemTime;

use crate::domain::ids::{Time, Uid};
use crate::domain::leftovers::Kept;
use crate::kernel::scratch::{Directory, Metadata, Step, Walk};
use crate::kernel::{Errno, is_errno, now};

/// The clock is read once in this many steps.
const STEPS_PER_LOOK: u32 = 64;

/// What each file of an entry must meet.
#[derive(Clone)]
pub struct Conditions {
    pub user: Uid,
    /// A file that has changed since then keeps its entry.
    pub unchanged_since: Option<SystemTime>,
    /// So does a file with one of these inode numbers.
    pub inodes_in_use: HashSet<u64>,
}

/// How closely a tree is read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scrutiny {
    /// Every file, even once it is known that the entry stays, so that its size is right.
    Measure,
    /// Every file, until one keeps the entry.
    Full,
    /// Only where another user could have put a file. That is no proof, and allows no deletion.
    SharedDirectories,
}

/// It can be left and taken up again.
pub struct TreeCheck {
    walk: Option<Walk>,
    /// The files and directories that have been checked.
    pub files: u64,
    pub bytes: u64,
    /// The first reason that was found for the entry to stay.
    pub kept: Option<Kept>,
    has_skipped: bool,
}

impl TreeCheck {
    pub fn start(
        directory: &Directory,
        name: &CStr,
        entry: &Metadata,
        conditions: &Conditions,
    ) -> Self {
        let mut check = Self { walk: None, files: 0, bytes: 0, kept: None, has_skipped: false };
        check.add(entry, conditions);
        if entry.is_directory {
            match directory.walk(name) {
                Ok(walk) if walk.directory().id == entry.id => check.walk = Some(walk),
                Ok(_) => check.fail(&Errno::STALE.into()),
                Err(error) => check.fail(&error),
            }
        }
        check
    }

    pub fn is_finished(&self) -> bool {
        self.walk.is_none()
    }

    /// Whether every file has been checked, and may go.
    pub fn has_passed(&self) -> bool {
        self.is_finished() && !self.has_skipped && self.kept.is_none()
    }

    /// Goes on until the end, the deadline, or until `max_files` have been checked in all.
    pub fn advance(
        &mut self,
        conditions: &Conditions,
        scrutiny: Scrutiny,
        max_files: u64,
        deadline: Time,
    ) {
        for step in 0_u32.. {
            if self.kept.is_some() && scrutiny != Scrutiny::Measure {
                self.walk = None;
            }
            let is_late = step % STEPS_PER_LOOK == 0 && now() >= deadline;
            if self.is_finished() || self.files >= max_files || is_late {
                return;
            }
            if let Err(error) = self.step(conditions, scrutiny) {
                self.fail(&error);
            }
        }
    }

    fn step(&mut self, conditions: &Conditions, scrutiny: Scrutiny) -> io::Result<()> {
        let Some(walk) = &mut self.walk else { return Ok(()) };
        let here = *walk.directory();
        let is_private = scrutiny == Scrutiny::SharedDirectories && !here.others_may_write();
        if is_private && !(here.others_may_enter() && here.may_have_subdirectories()) {
            walk.skip_rest();
            self.has_skipped = true;
        }
        let found = match walk.next_step()? {
            Some(Step::File { .. }) if is_private => {
                self.has_skipped = true;
                return Ok(());
            }
            Some(Step::File { name }) => walk.metadata(&name)?,
            Some(Step::Entered) => *walk.directory(),
            Some(Step::Returned { .. }) => return Ok(()),
            None => {
                self.walk = None;
                return Ok(());
            }
        };
        self.add(&found, conditions);
        Ok(())
    }

    fn add(&mut self, file: &Metadata, conditions: &Conditions) {
        self.files += 1;
        self.bytes += file.bytes;
        if file.uid != conditions.user {
            self.kept.get_or_insert(Kept::OtherOwner);
        } else if file.is_immutable {
            self.kept.get_or_insert(Kept::Immovable);
        } else if conditions.inodes_in_use.contains(&file.id.inode) {
            self.kept.get_or_insert(Kept::InUse);
        } else if conditions.unchanged_since.is_some_and(|since| file.changed > since) {
            self.kept.get_or_insert(Kept::KeepFor);
        }
    }

    fn fail(&mut self, error: &io::Error) {
        let has_changed =
            [Errno::NOENT, Errno::NOTDIR, Errno::STALE].into_iter().any(|it| is_errno(error, it));
        self.walk = None;
        let reason = if is_errno(error, Errno::XDEV) {
            Kept::Mount
        } else if has_changed {
            Kept::InUse
        } else {
            Kept::Unreadable
        };
        self.kept.get_or_insert(reason);
    }
}
