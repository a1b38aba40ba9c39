//! When to measure the running jobs, and which measurements still hold.

use std::time::Duration;

use super::runs::Runs;
use crate::domain::ids::Time;
use crate::domain::model::jobs::{JobState, NodeState};
use crate::domain::model::task::Task;
use crate::domain::usage::Measurement;

pub struct UsagePlanner {
    /// `None` while a measurement is under way.
    due: Option<Time>,
    latest: Vec<Measurement>,
}

impl UsagePlanner {
    pub fn new(now: Time) -> Self {
        Self { due: Some(now), latest: Vec::new() }
    }

    pub fn on_measurements(&mut self, node: &NodeState, latest: Vec<Measurement>, now: Time) {
        let interval = node.policy.usage.map_or(Duration::ZERO, |usage| usage.interval);
        *self = Self { due: Some(now + interval), latest };
    }

    /// The latest measurement of each job that still runs, and how many jobs the cap leaves out.
    pub fn current(&self, node: &NodeState, runs: &Runs) -> Option<(Vec<Measurement>, usize)> {
        let max_jobs = node.policy.usage?.max_jobs;
        let current = |measured: &Measurement| {
            let job = node.jobs.get(&measured.job)?;
            let mut measured = measured.clone();
            // On v1 the top does not count the kills below it.
            measured.used.oom_kills = measured.used.oom_kills.max(job.placement().oom_kills);
            measured.details = runs.details(node.run_ids.job_of(&measured.job));
            let running = job.state(node.policy.grace) == JobState::Running;
            (running && job.id(&measured.job) == measured.id).then_some(measured)
        };
        let latest = self.latest.iter().filter_map(current).take(max_jobs);
        let running = node.jobs_in(|state| state == JobState::Running).count();
        Some((latest.collect(), running.saturating_sub(max_jobs)))
    }

    pub fn due(&self, node: &NodeState) -> Option<Time> {
        self.due.filter(|_| node.policy.usage.is_some() && node.is_scanned())
    }

    pub fn next_task(&mut self, node: &NodeState) -> Option<Task> {
        let jobs =
            node.jobs_in(|state| state == JobState::Running).take(node.policy.usage?.max_jobs);
        self.due = None;
        Some(Task::Measure(jobs.map(|(key, job)| job.target(key)).collect()))
    }
}
