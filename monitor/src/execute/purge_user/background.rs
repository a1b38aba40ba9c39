//! Empties large bins after their purges have returned, and takes over those that a crash has left.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use tracing::{info, warn};

use super::emptying::Emptying;
use crate::domain::action::Repair;
use crate::domain::ids::{FileId, Time};
use crate::domain::leftovers::by_user::{Category, Deletion};
use crate::domain::outcome::Outcome;
use crate::execute::Executor;
use crate::execute::audit::AuditRecord;
use crate::kernel::scratch::{Bin, Directory, bin_user};
use crate::kernel::{self, accounts, now};
use crate::observe::user_leftovers::{UserReader, show_path};

/// How long one task works on a bin, before the next bin has its turn.
const TURN: Duration = Duration::from_secs(1);
const MAX_MIXED: usize = 4096;
/// An entry changes, and its inode number is used again.
const MIXED_LIFETIME: Duration = Duration::from_hours(6);

#[derive(Default)]
pub struct Bins(Mutex<State>);

#[derive(Default)]
struct State {
    waiting: VecDeque<Emptying>,
    /// The entries of those bins, and of the one that has its turn.
    entries: HashSet<FileId>,
    /// The latest entries that were put back for what is in them.
    mixed: VecDeque<(FileId, Time)>,
    /// The bins whose failure has been logged and audited.
    reported: HashSet<String>,
    /// The deletions that have stopped, since bins were last looked for.
    failures: Vec<Deletion>,
}

impl Bins {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn add(&self, emptying: Emptying) {
        let mut state = self.state();
        state.entries.extend(emptying.ids());
        state.waiting.push_back(emptying);
    }

    /// On a full disk, an entry that is being deleted is still in its scratch directory.
    pub(super) fn has(&self, entry: FileId) -> bool {
        self.state().entries.contains(&entry)
    }

    pub(super) fn was_mixed(&self, entry: FileId) -> bool {
        self.state().mixed.iter().any(|&(id, until)| id == entry && now() < until)
    }

    pub(super) fn remember_mixed(&self, emptying: &Emptying) {
        let mixed = &mut self.state().mixed;
        mixed.extend(emptying.mixed.iter().map(|&id| (id, now() + MIXED_LIFETIME)));
        mixed.drain(..mixed.len().saturating_sub(MAX_MIXED));
    }
}

impl Executor {
    /// Gives one bin a turn, and returns the state of all. With a reader, it first looks for bins that no
    /// daemon is at work on. The intent for each is in the audit log already, so none of this depends on
    /// what is enforced now.
    pub fn empty_bins(&self, reader: Option<UserReader>) -> Vec<Deletion> {
        let Ok(_in_flight) = self.shutdown.begin_action() else { return Vec::new() };
        if let Some(mut reader) = reader {
            self.bins.state().failures.clear();
            for (_, directory) in Category::ALL.into_iter().flat_map(|it| reader.directories(it)) {
                self.take_over_bins(&directory);
            }
        }
        let next = self.bins.state().waiting.pop_front();
        if let Some(mut emptying) = next {
            match thread::scope(|scope| take_turn(scope, &mut emptying)) {
                Ok(false) => self.bins.state().waiting.push_back(emptying),
                finished => self.conclude_bin(&emptying, finished.map(drop)),
            }
        }
        let state = self.bins.state();
        state.waiting.iter().map(Emptying::progress).chain(state.failures.iter().cloned()).collect()
    }

    /// Puts back what has not passed its last check, since no other daemon may follow. Call it after the stop has been requested.
    pub fn undo_unchecked_bins(&self) {
        let waiting = std::mem::take(&mut self.bins.state().waiting);
        waiting.into_iter().for_each(Emptying::undo);
    }

    fn take_over_bins(&self, directory: &Directory) {
        for name in directory.names().into_iter().flatten().flatten() {
            let Some(user) = bin_user(&name) else { continue };
            // A user can give a directory of their own such a name, and that one does not open.
            let Ok(Some(bin)) = Bin::open(directory, &name) else { continue };
            let user_name = accounts::user_name(user);
            match Emptying::take_over(bin, user, user_name.clone()) {
                Ok(emptying) => self.bins.add(emptying),
                Err(error) => self.bins.state().failures.push(Deletion {
                    user: user_name,
                    directory: show_path(&directory.path),
                    checked: 0,
                    deleted: 0,
                    failure: Some(format!(
                        "cannot take over {}: {error}",
                        show_path(&directory.path_of(&name))
                    )),
                }),
            }
        }
    }

    fn conclude_bin(&self, emptying: &Emptying, result: io::Result<()>) {
        emptying.replace_provided_directories();
        self.bins.remember_mixed(emptying);
        let mut state = self.bins.state();
        emptying
            .ids()
            .chain(emptying.mixed.iter().copied())
            .for_each(|id| _ = state.entries.remove(&id));
        let progress = emptying.progress();
        let outcome = result.map_or_else(
            |error| Outcome::failed("empty", emptying.path(), error),
            |()| Outcome::Done,
        );
        let mut evidence = progress.to_string();
        emptying
            .kept
            .inspect(|reason| evidence += &format!("; some were put back, since {reason}"));
        match outcome.reason() {
            None => {
                state.reported.remove(&emptying.path());
                info!("finished with {evidence}");
            }
            Some(reason) => {
                state.failures.push(Deletion { failure: Some(reason.clone()), ..progress });
                if !state.reported.insert(emptying.path()) && emptying.deleted.count == 0 {
                    return;
                }
                warn!("stopped at {evidence}; {reason}");
            }
        }
        drop(state);
        let repair =
            if emptying.is_in_hugetlbfs() { Repair::PurgeIpc } else { Repair::PurgeScratch };
        let mut record =
            AuditRecord::emptied_bin(repair.into(), emptying.user_name.clone(), evidence, &outcome);
        record.deleted = Some(emptying.deleted);
        self.record_results(&[record]);
    }
}

/// A thread cannot get its priority back, so each turn has a thread of its own.
fn take_turn<'s>(scope: &'s thread::Scope<'s, '_>, emptying: &'s mut Emptying) -> io::Result<bool> {
    let work = || {
        kernel::lower_thread_priority()?;
        emptying.advance(now() + TURN)
    };
    let worker = thread::Builder::new().spawn_scoped(scope, work)?;
    worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
