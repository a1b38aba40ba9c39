//! When to measure the running jobs, and which measurements still hold.

use std::time::Duration;

use super::job::{Job, Standing};
use super::{Model, Task};
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::usage::Measurement;

#[derive(Clone, Copy, Debug)]
pub struct Metering {
    pub interval: Duration,
    pub max_jobs: usize,
}

pub struct Meter {
    /// `None` while a measurement is under way.
    due: Option<Time>,
    latest: Vec<Measurement>,
}

impl Meter {
    pub fn new(now: Time) -> Self {
        Self { due: Some(now), latest: Vec::new() }
    }
}

impl Model {
    fn running(&self) -> impl Iterator<Item = (&JobKey, &Job)> {
        self.jobs.iter().filter(|(_, job)| job.standing(self.policy.grace) == Standing::Running)
    }

    /// The task that measures every job, whatever its state.
    pub fn measure_all(&self) -> Task {
        Task::Measure(self.jobs.iter().map(|(key, job)| job.subject(key)).collect())
    }

    pub(super) fn measurement_due(&self) -> Option<Time> {
        self.meter.due.filter(|_| self.policy.metering.is_some() && self.scanned)
    }

    pub(super) fn plan_measurement(&mut self, now: Time) -> Option<Task> {
        let metering = self.policy.metering.filter(|_| self.scanned)?;
        self.meter.due.take_if(|due| *due <= now)?;
        let jobs = self.running().take(metering.max_jobs);
        Some(Task::Measure(jobs.map(|(key, job)| job.subject(key)).collect()))
    }

    pub(super) fn on_measurements(&mut self, latest: Vec<Measurement>, now: Time) {
        let interval = self.policy.metering.map_or(Duration::ZERO, |metering| metering.interval);
        self.meter = Meter { due: Some(now + interval), latest };
    }

    /// The latest of each job that still runs, and how many jobs the cap leaves out.
    pub fn measurements(&self) -> Option<(Vec<Measurement>, usize)> {
        let max_jobs = self.policy.metering?.max_jobs;
        let current = |measured: &Measurement| {
            let job = self.jobs.get(&measured.job)?;
            let mut measured = measured.clone();
            // On v1 the top does not count the kills below it.
            measured.used.oom_kills = measured.used.oom_kills.max(job.custody.oom_kills);
            let running = job.standing(self.policy.grace) == Standing::Running;
            (running && job.id(&measured.job) == measured.id).then_some(measured)
        };
        let latest = self.meter.latest.iter().filter_map(current).take(max_jobs);
        Some((latest.collect(), self.running().count().saturating_sub(max_jobs)))
    }
}
