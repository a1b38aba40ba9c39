//! Finds each supervisor in /proc, and reads no more of the other processes than it has to.

mod identify;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use self::identify::{Identity, identify};
use super::Registry;
use crate::domain::ids::{Pid, Time};
use crate::domain::scheduler::Scheduler;
use crate::domain::supervisors::{Doubt, DoubtScope, Supervisors};
use crate::kernel::title::Wait;
use crate::kernel::visibility::hidden_processes;
use crate::kernel::{OrGone, now, process};

/// A job is judged by what is new since a full reading of at most this age.
const FULL_READING_LIFETIME: Duration = Duration::from_secs(1);

/// Remembers what it has read, so that [`Self::update`] is quick enough to run inside a lock.
pub struct SupervisorCache {
    registry: Arc<Registry>,
    reading: Reading,
    /// Whether [`Self::exiting`] is wanted, which takes a closer look at the users' processes.
    pub notes_exits: bool,
}

#[derive(Default)]
struct Reading {
    /// Each process, in the order of their pids.
    listed: Vec<Entry>,
    /// The few that each update looks at.
    watched: BTreeMap<Pid, Identity>,
    /// The kernel's count of forks just before the listing.
    forks: Option<u64>,
    fully_read: Option<Time>,
}

#[derive(Clone, Copy)]
struct Entry {
    pid: Pid,
    inode: u64,
    is_kernel_thread: bool,
    is_untrusted: bool,
    is_exiting: bool,
}

impl Entry {
    fn unread((pid, inode): (Pid, u64)) -> Self {
        Self { pid, inode, is_kernel_thread: false, is_untrusted: false, is_exiting: false }
    }
}

impl Reading {
    fn entry(&mut self, pid: Pid) -> Option<&mut Entry> {
        let index = self.listed.binary_search_by_key(&pid, |entry| entry.pid).ok()?;
        Some(&mut self.listed[index])
    }

    /// Keeps what it knows of the processes that are still the same.
    fn replace_listing(&mut self, mut found: Vec<(Pid, u64)>) {
        found.sort_unstable();
        let mut watched = BTreeMap::new();
        let entry = |(pid, inode)| {
            let old = self.entry(pid).copied().filter(|old| old.inode == inode);
            let identity = old.map_or(Some(Identity::Unsettled), |_| self.watched.remove(&pid));
            watched.extend(identity.map(|identity| (pid, identity)));
            old.unwrap_or(Entry::unread((pid, inode)))
        };
        self.listed = found.into_iter().map(entry).collect();
        self.watched = watched;
    }
}

impl SupervisorCache {
    pub fn new(registry: &Arc<Registry>) -> Self {
        Self { registry: registry.clone(), reading: Reading::default(), notes_exits: false }
    }

    /// Looks at every process again. Nothing can give one a trusted real uid before it has a
    /// trusted effective one, so of a user's process it reads only that.
    pub fn read_all(&mut self) -> Supervisors {
        let is_trusted = |uid| self.registry.may_supervise(uid);
        let may_have_changed = |entry: &&Entry| match entry.is_untrusted && !self.notes_exits {
            true => process::effective_uid(entry.pid).map_or(true, is_trusted),
            false => !entry.is_kernel_thread,
        };
        let outdated = self.reading.listed.iter().filter(may_have_changed);
        self.reading.watched = outdated.map(|entry| (entry.pid, Identity::Unsettled)).collect();
        self.reading.forks = None;
        let supervisors = self.update();
        self.reading.fully_read = Some(now());

        supervisors
    }

    /// Whether [`Self::update`] is enough to judge a job by.
    pub fn is_recent(&self) -> bool {
        self.reading.fully_read.is_some_and(|then| now().since(then) <= FULL_READING_LIFETIME)
    }

    /// Reads only these processes. An action needs a whole reading, which goes by no name.
    pub fn read_only(mut self, processes: Vec<Pid>) -> Supervisors {
        let read = processes.into_iter().try_for_each(|pid| self.read(pid, Wait::UntilStuck));
        self.conclude(read, |_| true)
    }

    /// Reads only the supervisors, and the processes that are new or unsettled.
    pub fn update(&mut self) -> Supervisors {
        let refreshed = self.refresh(Wait::UntilStuck);
        self.conclude(refreshed, |_| true)
    }

    /// For a caller that holds a scheduler's lock. `None` if a process would keep it waiting.
    /// Another scheduler's files could hang too, so it says whose listing may be read.
    pub fn try_update(&mut self, may_list: impl Fn(Scheduler) -> bool) -> Option<Supervisors> {
        match self.refresh(Wait::Never) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            refreshed => Some(self.conclude(refreshed, may_list)),
        }
    }

    /// Every process that is not known to be a kernel thread.
    pub fn user_processes(&mut self) -> io::Result<Vec<Pid>> {
        self.relist()?;
        let entries = self.reading.listed.iter();
        Ok(entries.filter(|entry| !entry.is_kernel_thread).map(|entry| entry.pid).collect())
    }

    /// The processes that had begun to exit when they were last read.
    pub fn exiting(&self) -> impl Iterator<Item = Pid> {
        self.reading.listed.iter().filter(|entry| entry.is_exiting).map(|entry| entry.pid)
    }

    fn conclude(
        &self,
        refreshed: io::Result<()>,
        may_list: impl Fn(Scheduler) -> bool,
    ) -> Supervisors {
        let mut supervisors = Supervisors::default();
        let unreadable = |error| format!("cannot read /proc: {error}");
        if let Some(reason) = hidden_processes().or_else(|| refreshed.err().map(unreadable)) {
            supervisors.add_doubt(DoubtScope::All, Doubt::ProcessesHidden(reason));
            return supervisors;
        }
        let candidates = self.reading.watched.values().filter_map(|identity| match identity {
            Identity::Candidate(candidate) => Some(candidate),
            _ => None,
        });
        let mut candidates = Vec::from_iter(candidates);
        candidates.sort_by_key(|candidate| (candidate.process.start_ticks, candidate.process.pid));
        candidates
            .iter()
            .for_each(|candidate| candidate.record_into(&mut supervisors, &self.registry));
        for scheduler in self.registry.iter().filter(|&one| may_list(one)) {
            if let Some(listing) = self.registry.driver(scheduler).listing() {
                supervisors.add_listing(scheduler, listing);
            }
        }
        supervisors
    }

    /// Lists the processes again, if any has started since the last time. It reads none of them.
    pub fn relist(&mut self) -> io::Result<()> {
        let forks = Some(process::forks()?);
        if self.reading.forks != forks {
            self.reading.replace_listing(process::list()?);
            self.reading.forks = forks;
        }
        Ok(())
    }

    fn refresh(&mut self, wait: Wait) -> io::Result<()> {
        self.relist()?;
        let outdated = self.reading.watched.iter().filter(|&(&pid, identity)| match identity {
            Identity::Candidate(found) => !found.settled || process::has_ended(found.process),
            Identity::Forked => !process::stat(pid).is_ok_and(|stat| stat.has_not_executed()),
            _ => true,
        });
        let outdated = Vec::from_iter(outdated.map(|(&pid, _)| pid));
        outdated.into_iter().try_for_each(|pid| self.read(pid, wait))
    }

    fn read(&mut self, pid: Pid, wait: Wait) -> io::Result<()> {
        let is_untrusted = |uid| !self.registry.may_supervise(uid);
        let read = || -> io::Result<_> {
            if !self.notes_exits
                && is_untrusted(process::effective_uid(pid)?)
                && is_untrusted(process::real_uid(pid)?)
            {
                return Ok((Identity::Untrusted, false));
            }
            let stat = process::stat(pid)?;
            Ok((identify(&stat, &self.registry, wait)?, stat.is_exiting()))
        };
        // One that has gone stays listed until the next fork.
        let (identity, is_exiting) = read().or_gone()?.unwrap_or((Identity::Settled, false));
        if let Some(entry) = self.reading.entry(pid) {
            entry.is_kernel_thread = matches!(identity, Identity::KernelThread);
            entry.is_untrusted = matches!(identity, Identity::Untrusted);
            entry.is_exiting = is_exiting;
        }
        match identity {
            Identity::KernelThread | Identity::Untrusted | Identity::Settled => {
                self.reading.watched.remove(&pid)
            }
            _ => self.reading.watched.insert(pid, identity),
        };
        Ok(())
    }
}
