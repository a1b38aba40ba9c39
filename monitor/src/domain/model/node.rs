//! What is known of the node. Each planner reads this, and may ask for a job to be inspected.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::coverage::Coverage;
use super::descent::DescentTable;
use super::job::{Job, JobState};
use super::leftovers::Leftovers;
use super::memory::MemoryState;
use super::owners::Owners;
use super::planners::{InspectionQueue, PlacementQueue, UserQuestion};
use super::runs::Runs;
use super::{MAX_JOBS, Policy};
use crate::domain::checks::{CheckInput, CheckResults, JobSummary};
use crate::domain::ids::Time;
use crate::domain::inventory::Inventory;
use crate::domain::job::JobKey;
use crate::domain::roots::{CgroupRef, Roots};
use crate::domain::scheduler::Scheduler;

pub struct NodeState {
    pub policy: Policy,
    pub roots: Arc<Roots>,
    pub inventory: Inventory,
    /// Boxed, since ids come in order and so leave each node of the map half empty.
    pub jobs: BTreeMap<JobKey, Box<Job>>,
    pub bases: BTreeMap<CgroupRef, Scheduler>,
    pub notes: Vec<String>,
    /// A whole scan has come in.
    pub scanned: bool,
    pub coverage: Coverage,
    pub settings: CheckResults,
    pub memory: MemoryState,
    pub descent: DescentTable,
    pub owners: Owners,
    pub leftovers: Leftovers,
    pub users: UserQuestion,
    pub runs: Runs,
    pub inspections: InspectionQueue,
    pub placement_checks: PlacementQueue,
}

impl NodeState {
    pub fn new(policy: Policy, roots: Arc<Roots>) -> Self {
        let (inventory, jobs, bases, notes, settings, memory, inspections, placement_checks) =
            Default::default();
        Self {
            policy,
            roots,
            inventory,
            jobs,
            bases,
            notes,
            scanned: false,
            coverage: Coverage::default(),
            settings,
            memory,
            descent: DescentTable::default(),
            owners: Owners::default(),
            leftovers: Leftovers::default(),
            users: UserQuestion::default(),
            runs: Runs::default(),
            inspections,
            placement_checks,
        }
    }

    pub fn track(&mut self, key: &JobKey) {
        if self.jobs.len() < MAX_JOBS {
            self.jobs.entry(key.clone()).or_default();
        }
    }

    pub fn forget(&mut self, key: &JobKey) {
        if let Some(mut job) = self.jobs.remove(key) {
            self.inspections.remove(key, &mut job);
        }
    }

    /// Asks for an inspection at `at`, unless one comes sooner.
    pub fn inspect_at(&mut self, key: &JobKey, at: Time) {
        if let Some(job) = self.jobs.get_mut(key) {
            self.inspections.add(key, job, at);
        }
    }

    /// Asks for one when the burst of events that this one may belong to is over.
    pub fn inspect_soon(&mut self, key: &JobKey, now: Time) {
        if let Some(job) = self.jobs.get_mut(key) {
            self.inspections.add_soon(key, job, now);
        }
    }

    /// Asks for one later, and later still with each retry.
    pub fn retry(&mut self, key: &JobKey, now: Time) {
        if let Some(job) = self.jobs.get_mut(key) {
            self.inspections.add_retry(&self.policy, key, job, now);
        }
    }

    fn all_jobs(&self) -> impl Iterator<Item = (&JobKey, &Job)> {
        self.jobs.iter().map(|(key, job)| (key, &**job))
    }

    pub fn jobs_in(
        &self,
        wanted: impl Fn(JobState) -> bool,
    ) -> impl Iterator<Item = (&JobKey, &Job)> {
        self.all_jobs().filter(move |(_, job)| wanted(job.state(self.policy.grace)))
    }

    /// Those that an inspection has found. Others are known only from an event so far.
    pub fn seen_jobs(&self) -> impl Iterator<Item = (&JobKey, &Job)> {
        self.all_jobs().filter(|(_, job)| !job.trees.is_empty() || job.placement().has_escapes())
    }

    pub fn check_input(&self) -> CheckInput {
        let summary = |(key, job): (&JobKey, &Job)| JobSummary {
            key: key.clone(),
            id: job.id(key),
            tops: job.trees.iter().map(|tree| tree.cgroup.clone()).collect(),
            supervisor: job.supervisor(),
            is_empty: matches!(job.state(self.policy.grace), JobState::Leaked { .. }),
        };
        let bases = self.bases.iter().map(|(cgroup, scheduler)| (cgroup.clone(), *scheduler));
        CheckInput { bases: bases.collect(), jobs: self.seen_jobs().map(summary).collect() }
    }
}
