//! When to read a job's cgroups again, and when to read the supervisors.

use std::collections::{BTreeSet, VecDeque};
use std::mem::discriminant;
use std::time::Duration;

use super::MAX_RETRIES;
use super::Planner;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::model::job::Job;
use crate::domain::model::node::NodeState;
use crate::domain::model::{Policy, SETTLE, Task};
use crate::domain::scheduler::SignOfLife;
use crate::domain::supervisors::{Liveness, Supervisors};

const MIN_SETTLE: Duration = Duration::from_millis(20);
const JOBS_PER_TASK: usize = 1024;
const MAX_RETRY_DELAY: Duration = Duration::from_mins(1);

/// The jobs that wait for an inspection. Each knows its own time, and so is in here only once.
#[derive(Default)]
pub struct InspectionQueue {
    jobs: BTreeSet<(Time, JobKey)>,
    /// Huge ones whose time has come.
    huge: VecDeque<JobKey>,
    /// The wait from an event to its inspection. It keeps those to about a tenth of the time, but
    /// grows only by half each time, since one slow inspection may just have waited for a CPU.
    settle: Duration,
}

impl InspectionQueue {
    pub fn add(&mut self, key: &JobKey, job: &mut Job, at: Time) {
        if job.due.is_none_or(|due| at < due) {
            self.remove(key, job);
            self.jobs.insert((at, key.clone()));
            job.due = Some(at);
        }
    }

    pub fn add_soon(&mut self, key: &JobKey, job: &mut Job, now: Time) {
        self.add(key, job, now + self.settle.max(MIN_SETTLE).max(job.min_interval()));
    }

    /// It does not count as a retry if an inspection comes sooner anyway.
    pub fn add_retry(&mut self, policy: &Policy, key: &JobKey, job: &mut Job, now: Time) {
        let retries = job.progress.retries;
        let delay = (SETTLE * (1 << retries.min(16))).min(MAX_RETRY_DELAY);
        let at = now + delay.max(job.min_interval());
        if job.due.is_some_and(|due| due <= at) {
            return;
        }
        job.progress.retries = retries.saturating_add(1);
        if policy.daemon.is_some() || retries < MAX_RETRIES {
            self.add(key, job, at);
        }
    }

    pub fn add_huge(&mut self, key: JobKey) {
        if !self.huge.contains(&key) {
            self.huge.push_back(key);
        }
    }

    pub fn remove(&mut self, key: &JobKey, job: &mut Job) {
        if let Some(due) = job.due.take() {
            self.jobs.remove(&(due, key.clone()));
        }
    }
}

pub struct InspectPlanner {
    /// When the task under way began.
    began: Option<Time>,
    supervisors_due: Time,
}

impl InspectPlanner {
    pub fn new(now: Time) -> Self {
        Self { began: None, supervisors_due: now }
    }

    pub fn finish(&mut self, node: &mut NodeState, now: Time) {
        let cost = now.since(self.began.take().unwrap_or(now));
        let longest = (node.inspections.settle.max(MIN_SETTLE) * 3 / 2).min(SETTLE);
        node.inspections.settle = (cost * 10).min(longest);
    }

    /// Inspects each job that has gained or lost its supervisor, or its place in a listing.
    pub fn on_supervisors(&mut self, node: &mut NodeState, supervisors: &Supervisors, now: Time) {
        let began = self.began.unwrap_or(now);
        self.finish(node, now);
        let is_over = |key: &&JobKey| match key.scheduler.life {
            SignOfLife::Supervisor(_) | SignOfLife::Listing { .. } => {
                supervisors.of(key) == Liveness::Absent
            }
            SignOfLife::Other(_) => !node.jobs.contains_key(key),
        };
        for key in Vec::from_iter(node.runs.live().map(|(key, _)| key).filter(is_over).cloned()) {
            node.runs.on_end(&key, began);
        }
        node.runs.forget_ended(|key| {
            node.jobs.contains_key(key) || node.owners.orphans.keys().any(|one| one.job == *key)
        });
        for (key, job) in &mut node.jobs {
            let present = supervisors.all_of(key);
            let changed = match (key.scheduler.life, job.supervisor()) {
                (SignOfLife::Listing { .. }, _) => {
                    (job.inspected.as_ref()).is_some_and(|(_, was)| {
                        discriminant(was) != discriminant(&supervisors.of(key))
                    })
                }
                (_, Some(process)) => present.iter().all(|found| found.process != process),
                (_, None) => !present.is_empty(),
            };
            if changed {
                if supervisors.shows_life(key) {
                    job.note_life(now);
                }
                node.inspections.add(key, job, now + Duration::from_millis(1));
            } else if job.needs_polling(key) {
                node.inspections.add(key, job, now);
            }
        }
    }

    fn supervisors_due(&self, node: &NodeState) -> Option<Time> {
        let has_jobs = !node.jobs.is_empty()
            || !node.owners.without_cgroups.is_empty()
            || node.runs.recording && !node.runs.is_empty();
        (node.policy.daemon.is_some() && has_jobs).then_some(self.supervisors_due)
    }
}

impl Planner for InspectPlanner {
    fn due(&self, node: &NodeState, _: Time) -> Option<Time> {
        let first = node.inspections.jobs.first().map(|(due, _)| *due);
        first.into_iter().chain(self.supervisors_due(node)).min().filter(|_| self.began.is_none())
    }

    fn plan(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        self.began = Some(now);
        if self.supervisors_due(node).is_some_and(|due| due <= now) {
            let interval = node.policy.grace.clamp(Duration::from_secs(1), Duration::from_secs(5));
            self.supervisors_due = now + interval;
            return Some(Task::ReadSupervisors);
        }
        let mut targets = Vec::new();
        while targets.len() < JOBS_PER_TASK
            && node.inspections.jobs.first().is_some_and(|(due, _)| *due <= now)
            && let Some((_, key)) = node.inspections.jobs.pop_first()
            && let Some(job) = node.jobs.get_mut(&key)
        {
            job.due = None;
            match job.is_huge() {
                true => node.inspections.add_huge(key),
                false => targets.push(job.target(&key)),
            }
        }
        self.began = self.began.filter(|_| !targets.is_empty());
        self.began.map(|_| Task::Inspect(targets))
    }
}

#[derive(Default)]
pub struct HugeInspectPlanner {
    busy: bool,
}

impl HugeInspectPlanner {
    pub fn finish(&mut self) {
        self.busy = false;
    }
}

impl Planner for HugeInspectPlanner {
    fn due(&self, node: &NodeState, now: Time) -> Option<Time> {
        (!self.busy && !node.inspections.huge.is_empty()).then_some(now)
    }

    fn plan(&mut self, node: &mut NodeState, _: Time) -> Option<Task> {
        let key = node.inspections.huge.pop_front()?;
        let target = node.jobs.get(&key)?.target(&key);
        self.busy = true;
        Some(Task::InspectHuge(target))
    }
}
