//! Which kinds of fault the model could be missing. A drained node is resumed only once its fault
//! has been seen to be gone, and a daemon that has just started has not yet looked for any.

use std::collections::BTreeSet;

use strum::IntoEnumIterator;

use super::jobs::{JobState, StuckPlanner};
use super::leftovers::LeftoverView;
use super::memory::MemoryState;
use super::task::Input;
use crate::domain::checks::Status;
use crate::domain::evidence::Tree;
use crate::domain::report::FindingKind;
use crate::domain::supervisors::Liveness;

/// Which readings have come in since the model was made.
#[derive(Default)]
pub struct Coverage {
    settings: bool,
    memory: bool,
    account: bool,
    blocked_processes: bool,
    placements: bool,
    /// This and `account` are false again after a reading that failed.
    processes: bool,
}

impl Coverage {
    pub fn note(&mut self, input: &Input) {
        match input {
            Input::SettingsChecked(_) => self.settings = true,
            Input::Memory(_) => self.memory = true,
            Input::Account(account) => self.account = account.is_ok(),
            Input::Blocked(_) => self.blocked_processes = true,
            Input::PlacementChecked(_) => self.placements = true,
            Input::Processes(table) => self.processes = table.is_ok(),
            // A job that starts later is watched from its start.
            Input::Scanned(Ok(scan))
                if scan.snapshots.iter().all(|job| {
                    job.liveness == Liveness::Absent && job.trees.iter().all(Tree::is_empty)
                }) =>
            {
                (self.blocked_processes, self.placements) = (true, true);
            }
            _ => {}
        }
    }

    /// The kinds of finding whose absence from a report proves nothing.
    pub fn unseen_kinds(&self, view: LeftoverView, memory: &MemoryState) -> BTreeSet<FindingKind> {
        use FindingKind::*;
        let LeftoverView { node, processes, leftovers } = view;
        let mut unseen = BTreeSet::new();
        if !node.is_scanned() {
            return FindingKind::iter().collect();
        }

        let unknown_jobs = || node.jobs_in(|state| state == JobState::Unknown).map(|(_, job)| job);
        if unknown_jobs().any(|job| job.partial || !job.trees.iter().all(Tree::is_empty)) {
            unseen.extend([Stray, Stuck, DeviceHeld]);
        }
        if unknown_jobs().any(|job| !job.trees.is_empty()) {
            unseen.insert(Leaked);
        }
        if !self.blocked_processes && !StuckPlanner::jobs(node).is_empty() {
            unseen.insert(Stuck);
        }
        if !self.placements && node.seen_jobs().any(|(_, job)| job.supervisor().is_some()) {
            unseen.extend([PartialAttach, Escaped]);
        }
        // A daemon that did not see a task escape knows it only as partly attached.
        if node.seen_jobs().any(|(_, job)| job.placement().has_faults()) {
            unseen.insert(Escaped);
        }

        let not_run = || node.settings.checks.iter().filter(|one| one.status == Status::Unchecked);
        // The check that reads a scheduler's config is named after that scheduler.
        let reads_a_config =
            |name: &str| node.policy.schedulers.named(&name.to_lowercase()).is_some();
        if !self.settings || not_run().next().is_some() {
            unseen.extend([Config, Unlimited, PhantomAllocation]);
        }
        if node.settings.checks.iter().any(|check| check.status == Status::Postponed) {
            unseen.insert(PhantomAllocation);
        }
        if !self.settings || not_run().any(|check| reads_a_config(check.name)) {
            unseen.insert(ControllerMissing);
        }

        if !self.memory || memory.may_be_out_of_ids(&node.inventory) {
            unseen.insert(KmemPressure);
        }
        if !self.account || !self.settings || not_run().any(|check| reads_a_config(check.name)) {
            unseen.insert(MemoryShort);
        }
        if !self.processes {
            unseen.extend([OutsideJob, DeviceHeld, HungScript]);
        }
        if processes.owners.followed.is_none() {
            unseen.extend([Orphan, LeftoverMemory]);
        }
        let has_unread_files =
            leftovers.silent_jobs().any(|job| leftovers.current_summary(job).is_none());
        // The files of a job that ended before we started show only once its cgroups are dying.
        let has_untraced_job = (node.jobs_in(|state| state != JobState::Running))
            .any(|(key, _)| !processes.descent.has_job(node.run_ids.job_of(key)));
        if !self.memory || leftovers.failure.is_some() || has_unread_files || has_untraced_job {
            unseen.insert(LeftoverMemory);
        }
        // Once its job has ended, a task that escaped unseen is known only as an orphan.
        if node.policy.daemon.is_none() || !self.processes || !processes.owners.orphans.is_empty() {
            unseen.insert(Escaped);
        }
        unseen
    }
}
