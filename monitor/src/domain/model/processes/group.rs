//! Some processes, or a job's files, that have stayed without a running job from one reading to the next.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::domain::ids::{ProcessId, Time};
use crate::domain::model::attempts::Attempts;
use crate::domain::processes::{ProcessEntry, ProcessTable};
use crate::domain::proof::job_end::Silence;

pub struct UnownedGroup {
    /// The oldest process comes first.
    pub entries: Vec<ProcessEntry>,
    /// The readings in a row that have found the group with no running job.
    pub silence: Silence,
    /// For orphans, how some of them got out of their job.
    pub moved: Option<Arc<str>>,
    /// When the first of the controller's answers in a row that listed no job was asked for.
    pub unlisted_since: Option<Time>,
    /// For a job, since when no other job of its user has been seen, and for its files no descendant.
    pub clear_since: Option<Time>,
    /// For a job's files, whether the last answer about users listed another job of its user.
    pub is_user_listed: bool,
    pub attempts: Attempts,
    /// For orphans, the attempts to kill their containers.
    pub container_attempts: Attempts,
}

impl UnownedGroup {
    /// Gives the groups that a reading has `found`. Each keeps its past if `is_same` says that it is
    /// the group that had that key before.
    pub fn follow<K: Ord>(
        mut before: BTreeMap<K, Self>,
        found: BTreeMap<K, Vec<&ProcessEntry>>,
        table: &ProcessTable,
        is_same: impl Fn(&Self, &[&ProcessEntry]) -> bool,
    ) -> BTreeMap<K, Self> {
        let follow = |(key, entries): (K, Vec<&ProcessEntry>)| {
            let old = before.remove(&key).filter(|old| is_same(old, &entries));
            let mut group = old.unwrap_or_else(|| Self::new(table.finished));
            group.entries = entries.into_iter().cloned().collect();
            group.silence.last_seen = table.began;
            (key, group)
        };
        found.into_iter().map(follow).collect()
    }

    fn new(since: Time) -> Self {
        Self {
            entries: Vec::new(),
            silence: Silence { since, last_seen: since },
            moved: None,
            unlisted_since: None,
            clear_since: None,
            is_user_listed: false,
            attempts: Attempts::default(),
            container_attempts: Attempts::default(),
        }
    }

    pub(super) fn has_any_of(&self, entries: &[&ProcessEntry]) -> bool {
        let own = self.processes();
        entries.iter().any(|entry| own.contains(&entry.process.id))
    }

    pub fn processes(&self) -> BTreeSet<ProcessId> {
        self.entries.iter().map(|entry| entry.process.id).collect()
    }

    /// Takes when the controller was asked, if its latest answer lists no job.
    pub fn note_unlisted(&mut self, asked: Option<Time>) {
        self.unlisted_since = asked.map(|asked| self.unlisted_since.unwrap_or(asked));
    }
}
