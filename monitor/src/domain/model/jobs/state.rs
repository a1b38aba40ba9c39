//! What is known of the node's cgroups and jobs. The other subjects build on this.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::job::{Job, JobState};
use super::run_ids::RunIds;
use super::schedules::{InspectionQueue, PlacementQueue};
use crate::domain::action::{Action, Repair};
use crate::domain::blindness::Blindness;
use crate::domain::checks::{CheckInput, CheckResults, JobSummary};
use crate::domain::controller::{JobAnswer, JobQuestion, Scope};
use crate::domain::ids::Time;
use crate::domain::inventory::Inventory;
use crate::domain::job::JobKey;
use crate::domain::layout::JobDir;
use crate::domain::model::budgets::Budgets;
use crate::domain::model::controllers::Controllers;
use crate::domain::model::policy::{MAX_JOBS, Policy};
use crate::domain::model::task::Task;
use crate::domain::proof::job_end::{EndProof, Unproved, prove_end};
use crate::domain::roots::{CgroupRef, Roots};
use crate::domain::scheduler::{Scheduler, Unaskable};
use crate::domain::supervisors::{Doubt, Liveness};

pub struct NodeState {
    pub policy: Policy,
    pub roots: Arc<Roots>,
    pub budgets: Budgets,
    pub controllers: Controllers,
    pub inventory: Inventory,
    /// Each job is boxed, since ids come in order and so leave each node of the map half empty.
    pub jobs: BTreeMap<JobKey, Box<Job>>,
    pub run_ids: RunIds,
    pub bases: BTreeMap<CgroupRef, Scheduler>,
    /// What the last scan could not see.
    pub notes: Vec<String>,
    /// When the last whole scan began.
    pub last_scan: Option<Time>,
    pub settings: CheckResults,
    pub inspections: InspectionQueue,
    pub placement_checks: PlacementQueue,
}

impl NodeState {
    pub fn new(policy: Policy, roots: Arc<Roots>) -> Self {
        Self {
            policy,
            roots,
            budgets: Budgets::default(),
            controllers: Controllers::default(),
            inventory: Inventory::default(),
            jobs: BTreeMap::new(),
            run_ids: RunIds::default(),
            bases: BTreeMap::new(),
            notes: Vec::new(),
            last_scan: None,
            settings: CheckResults::default(),
            inspections: InspectionQueue::default(),
            placement_checks: PlacementQueue::default(),
        }
    }

    pub fn is_scanned(&self) -> bool {
        self.last_scan.is_some()
    }

    /// When the repair's budget next has room. `None` if that budget is zero.
    pub fn budget_free_at(&self, repair: Repair, now: Time) -> Option<Time> {
        self.budgets.free_at(repair, &self.policy, now)
    }

    /// Charges an action to its budget, and gives the task that carries it out.
    pub fn act(&mut self, action: Action, now: Time) -> Task {
        self.budgets.spend(&action, now);
        Task::Act(vec![action])
    }

    /// What to ask the controller about a job that has cgroups.
    pub fn question_about(&self, key: &JobKey, job: &Job) -> Result<JobQuestion, Unaskable> {
        let (id, tops) = (job.id(key), job.trees.iter().map(|tree| &tree.cgroup));
        let nodes =
            self.policy.schedulers.controller_nodes(key.scheduler, &id, tops, &self.roots)?;
        Ok(JobQuestion { id, nodes, scope: Scope::Here })
    }

    /// What the controller has said of a job since its last sign of life.
    pub fn answer_about(&self, key: &JobKey, job: &Job) -> Option<JobAnswer> {
        let since = job.quiet_since?;
        self.controllers.answer(key, &self.question_about(key, job).ok()?, since)
    }

    /// The proof that allows killing what is in the job's cgroups. `None` unless the job is stray.
    pub fn prove_stray_ended(&self, key: &JobKey, job: &Job) -> Option<Result<EndProof, Unproved>> {
        if !matches!(job.state(self.policy.grace), JobState::Stray { .. }) {
            return None;
        }
        Some(prove_end(
            key.scheduler,
            job.silence()?,
            self.policy.grace,
            self.answer_about(key, job).as_ref(),
        ))
    }

    pub fn track(&mut self, key: &JobKey) {
        if self.jobs.len() < MAX_JOBS {
            self.jobs.entry(key.clone()).or_default();
            self.apply_run_id(key);
        }
    }

    /// Notes that the directories with this run id are the job's.
    pub fn add_run_id(&mut self, run: &JobKey, job: JobKey) {
        self.run_ids.insert(run, job, |run| self.jobs.contains_key(run));
        self.apply_run_id(run);
    }

    fn apply_run_id(&mut self, run: &JobKey) {
        if let Some((job, id)) = self.jobs.get_mut(run).zip(self.run_ids.id_of(run)) {
            job.scheduler_id = Some(id);
        }
    }

    /// Gives the directory the key under which the history knows its job.
    pub fn under_its_id(&self, dir: JobDir) -> JobDir {
        JobDir { key: self.run_ids.job_if_latest(&dir.key).clone(), ..dir }
    }

    /// The cgroups of a job that is known by its id, with the name of their directories.
    pub fn cgroups_of(&self, job: &JobKey) -> Option<(&JobKey, &Job)> {
        let of_latest_run = || self.jobs.get_key_value(self.run_ids.latest_run(job)?);
        self.jobs.get_key_value(job).or_else(of_latest_run).map(|(key, job)| (key, &**job))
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

    /// Asks for an inspection once the present burst of events is over.
    pub fn inspect_soon(&mut self, key: &JobKey, now: Time) {
        if let Some(job) = self.jobs.get_mut(key) {
            self.inspections.add_soon(key, job, now);
        }
    }

    /// Asks for an inspection later, and later still with each retry.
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

    /// The jobs that an inspection has found. The others are known only from an event so far.
    pub fn seen_jobs(&self) -> impl Iterator<Item = (&JobKey, &Job)> {
        self.all_jobs().filter(|(_, job)| !job.trees.is_empty() || job.placement().has_escapes())
    }

    /// An entry for a report's `unchecked` list, for each set of files whose hang leaves a job unknown.
    pub fn hung_files(&self) -> BTreeSet<String> {
        let entry = |(key, job): (&JobKey, &Job)| match &job.inspected {
            Some((_, Liveness::Unknown(doubt @ Doubt::Hung(_)))) => Some(
                Blindness::Overdue
                    .entry(format!("{} jobs are unknown: {doubt}", key.scheduler.name)),
            ),
            _ => None,
        };
        self.all_jobs().filter_map(entry).collect()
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
