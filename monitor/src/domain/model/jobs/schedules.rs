//! When each job is next inspected, and when the places of its tasks are next checked.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::job::Job;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::model::agenda::SETTLE;
use crate::domain::model::policy::{MAX_RETRIES, Policy};

const MIN_SETTLE: Duration = Duration::from_millis(20);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(1);

/// The jobs that wait for an inspection. Each job knows its own time, and so is in here only once.
#[derive(Default)]
pub struct InspectionQueue {
    pub(super) jobs: BTreeSet<(Time, JobKey)>,
    /// The huge jobs whose time has come.
    pub(super) huge: VecDeque<JobKey>,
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

    /// Takes the time that an inspection has taken.
    pub fn note_cost(&mut self, cost: Duration) {
        let longest = (self.settle.max(MIN_SETTLE) * 3 / 2).min(SETTLE);
        self.settle = (cost * 10).min(longest);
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

/// The jobs that wait for a check. Only a daemon makes any unasked.
#[derive(Default)]
pub struct PlacementQueue {
    pub(super) jobs: BTreeMap<JobKey, Time>,
    pub(super) first: Option<Time>,
}

impl PlacementQueue {
    pub fn add(&mut self, policy: &Policy, key: &JobKey, at: Time) {
        if policy.daemon.is_some() {
            let due = self.jobs.entry(key.clone()).or_insert(at);
            *due = at.min(*due);
            self.first = Some(self.first.map_or(at, |first| first.min(at)));
        }
    }

    /// Checks a job once the step that is starting has had time to do so.
    pub fn add_soon(&mut self, policy: &Policy, key: &JobKey, now: Time) {
        self.add(
            policy,
            key,
            now + policy.grace.clamp(Duration::from_secs(2), Duration::from_secs(10)),
        );
    }
}
