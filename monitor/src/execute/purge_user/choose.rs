//! Takes the first look at a user's entries, while they are where the user left them.

use std::time::{Duration, SystemTime};

use super::background::Bins;
use super::cannot_read_in_use;
use crate::domain::action::UserPurge;
use crate::domain::ids::Time;
use crate::domain::leftovers::by_user::{Category, Users};
use crate::domain::leftovers::{Kept, ObjectKind};
use crate::domain::outcome::Outcome;
use crate::domain::processes::ProcessTable;
use crate::execute::Attempt;
use crate::kernel::now;
use crate::kernel::scratch::{Directory, InUse};
use crate::observe::user_leftovers::tree::{Conditions, Scrutiny, TreeCheck};
use crate::observe::user_leftovers::{TopEntry, UserReader, kept_by_use, read_in_use, show_path};

/// This many files are deleted before a purge returns. An epilog has no more read in full before they
/// are out of sight.
const FEW_FILES: u64 = 1000;
/// The first look at all of a user's entries takes no longer.
const LOOK_TIME: Duration = Duration::from_secs(25);
const URGENT_LOOK_TIME: Duration = Duration::from_secs(5);
/// The controller has a clock of its own, and gives whole seconds.
const CLOCK_SKEW: Duration = Duration::from_secs(5);
/// One purge takes this many entries of a directory, and leaves the others to the next.
const MAX_ENTRIES: usize = 1 << 17;

/// The entries of one directory that may be taken out of sight.
pub struct Chosen {
    pub kind: ObjectKind,
    pub directory: Directory,
    pub entries: Vec<TopEntry>,
    pub is_small: bool,
}

pub struct Chooser<'a> {
    purge: &'a UserPurge,
    table: &'a ProcessTable,
    unchanged_since: SystemTime,
    /// Whether the next job waits.
    is_urgent: bool,
    bins: &'a Bins,
    /// Why the first entry that stays does so.
    pub kept: Option<Kept>,
}

impl<'a> Chooser<'a> {
    pub fn new(
        purge: &'a UserPurge,
        table: &'a ProcessTable,
        unchanged_since: SystemTime,
        is_urgent: bool,
        bins: &'a Bins,
    ) -> Self {
        Self { purge, table, unchanged_since, is_urgent, bins, kept: None }
    }

    pub fn choose(&mut self, reader: &mut UserReader, category: Category) -> Attempt<Vec<Chosen>> {
        let (users, mut all) = (Users::Only([self.purge.user].into()), Vec::new());
        for place in reader.directories(category) {
            let mut entries = Vec::new();
            let read = reader.for_each_entry(&place, &users, |entry| match entry.kept {
                Some(Kept::Exempt | Kept::Home) => {}
                Some(reason) => _ = self.kept.get_or_insert(reason),
                None if entries.len() >= MAX_ENTRIES || self.bins.has(entry.metadata.id) => {}
                None => entries.push(entry),
            });
            let (kind, directory) = place;
            read.map_err(|error| Outcome::failed("read", show_path(&directory.path), error))?;
            all.push(Chosen { kind, directory, entries, is_small: true });
        }
        all.retain(|chosen| !chosen.entries.is_empty());
        if all.is_empty() {
            return Ok(all);
        }
        let directories = Vec::from_iter(all.iter().map(|chosen| chosen.directory.clone()));
        let in_use = read_in_use(&directories, self.table).map_err(cannot_read_in_use)?;
        let deadline = now() + if self.is_urgent { URGENT_LOOK_TIME } else { LOOK_TIME };
        all.iter_mut().for_each(|chosen| self.narrow(chosen, &in_use, deadline));
        all.retain(|chosen| !chosen.entries.is_empty());
        Ok(all)
    }

    /// Drops the entries that stay.
    fn narrow(&mut self, chosen: &mut Chosen, in_use: &InUse, deadline: Time) {
        let Chosen { kind, directory, entries, is_small } = chosen;
        let conditions = Conditions {
            user: self.purge.user,
            unchanged_since: Some(self.unchanged_since),
            inodes_in_use: in_use.nameless_inodes.clone(),
        };
        let mut files = 0;
        entries.retain_mut(|entry| {
            let mut kept = kept_by_use(in_use, directory, &entry.name);
            if *kind == ObjectKind::Scratch && self.may_be_requeued_jobs(entry) {
                kept.get_or_insert(Kept::Requeued);
            }
            if kept.is_none() {
                let was_mixed = self.bins.was_mixed(entry.metadata.id);
                let mut check =
                    TreeCheck::start(directory, &entry.name, &entry.metadata, &conditions);
                if self.is_urgent && !was_mixed {
                    check.advance(
                        &conditions,
                        Scrutiny::Full,
                        FEW_FILES.saturating_sub(files),
                        deadline,
                    );
                    check.advance(&conditions, Scrutiny::SharedDirectories, u64::MAX, deadline);
                } else {
                    check.advance(&conditions, Scrutiny::Full, u64::MAX, deadline);
                }
                // An entry that had to be put back once is not hidden again on a guess.
                kept =
                    check.kept.or((was_mixed && !check.has_passed()).then_some(Kept::OtherOwner));
                if kept.is_none() {
                    files += check.files;
                    *is_small &= check.has_passed() && files <= FEW_FILES;
                    entry.object.bytes = check.bytes;
                }
            }
            self.kept = self.kept.or(kept);
            kept.is_none()
        });
    }

    /// A requeued job may have its checkpoint in any entry that was there when it was requeued.
    fn may_be_requeued_jobs(&self, entry: &TopEntry) -> bool {
        let Some(requeued) = self.purge.requeued else { return false };
        entry.metadata.born.is_none_or(|born| born <= requeued + CLOCK_SKEW)
    }
}
