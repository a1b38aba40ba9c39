//! When to read who has the node's memory, and whether that leaves the jobs short.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::state::MemoryState;
use crate::domain::descent::JobInstance;
use crate::domain::history::Fact;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::model::history::Runs;
use crate::domain::model::jobs::{Job, JobState, NodeState};
use crate::domain::model::processes::ProcessState;
use crate::domain::model::task::Task;
use crate::domain::path::CgroupPath;
use crate::domain::ram::{Account, AccountQuery, KnownJob};
use crate::domain::report::Finding;

/// A reading that costs more CPU time than this puts the next one off in proportion. At the default
/// interval, that is a thousandth of one core.
const USUAL_COST: Duration = Duration::from_millis(15);
/// While the node keeps running out of memory, readings are at least this far apart.
const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_VICTIMS: usize = 64;

#[derive(Default)]
pub struct AccountPlanner {
    pub latest: Option<Account>,
    /// When the last reading came in.
    read_at: Option<Time>,
    /// The victims that the reading under way is for.
    under_way: Option<BTreeMap<JobInstance, Victim>>,
    /// The jobs that had cgroups when that reading began.
    present: BTreeSet<JobKey>,
    /// The jobs that have lost a process since, as the node ran out of memory.
    victims: BTreeMap<JobInstance, Victim>,
    /// Since when each reading has found the jobs short.
    short_since: Option<Time>,
}

/// A job that has lost a process to the OOM killer.
pub struct Victim {
    pub time: Time,
    pub id: String,
    /// What the process's cgroup had then. The kernel frees that before any reading can be made.
    pub charged_bytes: u64,
}

impl AccountPlanner {
    pub fn query(node: &NodeState, memory: &MemoryState) -> AccountQuery {
        let known = |(key, job): (&JobKey, &Job)| {
            let has_ended = matches!(
                job.state(node.policy.grace),
                JobState::Leaked { confirmed: true } | JobState::Stray { confirmed: true }
            );
            // The controller may count a stray's processes as a running job's.
            let has_ended = has_ended && job.excuse(key, node).is_none();
            (key.clone(), KnownJob { id: job.id(key), has_ended })
        };
        let mut dying_tmpfs = BTreeMap::new();
        let census = memory.reading.iter().flat_map(|reading| &reading.census);
        for dying in census.flat_map(|census| &census.dying) {
            if let Some(tmpfs @ 1..) = dying.split.map(|split| split.tmpfs_bytes)
                && let Some(job) = dying.job_key(&node.policy.schedulers)
                && node.cgroups_of(&job).is_none()
            {
                *dying_tmpfs.entry(job).or_default() += tmpfs;
            }
        }
        let (bases, jobs) =
            (node.bases.keys().cloned().collect(), node.seen_jobs().map(known).collect());
        AccountQuery { bases, jobs, dying_tmpfs, wants_slabs: false }
    }

    pub fn on_node_oom_kill(&mut self, job: JobInstance, victim: Victim) {
        if self.victims.len() < MAX_VICTIMS {
            self.victims.entry(job).or_insert(victim);
        }
    }

    pub fn due(&self, node: &NodeState, now: Time) -> Option<Time> {
        if node.policy.daemon.is_none() || !node.is_scanned() || self.under_way.is_some() {
            return None;
        }
        let cost = self.latest.as_ref().map_or(Duration::ZERO, |account| account.cost);
        let usual =
            node.policy.memory.interval.mul_f64(cost.div_duration_f64(USUAL_COST).clamp(1.0, 40.0));
        let pause =
            if self.victims.is_empty() { usual } else { MIN_PAUSE.max(cost * 10).min(usual) };
        Some(self.read_at.map_or(now, |last| last + pause))
    }

    pub fn next_task(&mut self, node: &NodeState, memory: &MemoryState) -> Task {
        self.under_way = Some(std::mem::take(&mut self.victims));
        let query = Self::query(node, memory);
        self.present = query.jobs.keys().cloned().collect();
        Task::ReadAccount(query)
    }

    /// Takes `None` for a reading that has failed.
    pub fn on_account(
        &mut self,
        node: &NodeState,
        runs: &mut Runs,
        processes: &ProcessState,
        mut account: Option<Account>,
        now: Time,
    ) {
        if let Some(account) = &mut account {
            let may_run = |(key, job): &(&JobKey, &Job)| {
                self.present.contains(key)
                    && matches!(job.state(node.policy.grace), JobState::Running | JobState::Unknown)
            };
            let with_cgroups = node.seen_jobs().filter(may_run).map(|(key, job)| job.id(key));
            let without = processes.owners.without_cgroups.values().map(|job| job.id.clone());
            account.note_uncharged(with_cgroups.chain(without));
        }
        (self.latest, self.read_at) = (account, Some(now));
        let victims = self.under_way.take().unwrap_or_default();
        if let Some(mut then) = self.latest.clone().filter(|_| !victims.is_empty()) {
            for (instance, victim) in &victims {
                then.put_back(instance.job.scheduler, &victim.id, victim.charged_bytes);
            }
            for (instance, victim) in &victims {
                runs.record_about(instance, victim.time, Fact::NodeMemory(then.holders()));
            }
        }
        self.short_since = self.shortage(node).and(self.short_since.or(Some(now)));
    }

    /// One reading can fall between a job's end and the removal of what it left.
    pub fn finding(&self, node: &NodeState) -> Option<Finding> {
        let has_lasted = self.short_since.zip(self.read_at);
        let has_lasted = has_lasted.is_some_and(|(since, last)| last >= since + node.policy.grace);
        let provisional = node.policy.daemon.is_some() && !has_lasted;
        Some(Finding { provisional, ..self.shortage(node)? })
    }

    /// Where only some cgroups may be read, other jobs would seem to be services.
    fn shortage(&self, node: &NodeState) -> Option<Finding> {
        let sees_all =
            node.roots.iter().all(|root| root.top == CgroupPath::root() && !root.is_copy);
        let account =
            self.latest.as_ref().filter(|account| sees_all && account.notes.is_empty())?;
        node.settings.memory_offers.iter().find_map(|offer| account.shortage(offer))
    }
}
