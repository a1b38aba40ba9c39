//! When to read the details of a job that has started.

use std::time::Duration;

use super::runs::Runs;
use crate::domain::evidence::JobTarget;
use crate::domain::history::JobDetails;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::model::agenda::SETTLE;
use crate::domain::model::jobs::NodeState;
use crate::domain::model::task::Task;

/// A job may start its first task long after its first supervisor.
const MAX_READING_DELAY: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct DetailsPlanner {
    is_reading: bool,
}

impl DetailsPlanner {
    pub fn due(&self, runs: &Runs) -> Option<Time> {
        if !runs.recording || self.is_reading {
            return None;
        }
        Some(runs.live().filter_map(|(_, run)| run.reading).min()?.0 + SETTLE)
    }

    pub fn next_task(&mut self, node: &NodeState, runs: &Runs, now: Time) -> Task {
        self.is_reading = true;
        Self::task(node, runs, now)
    }

    /// Reads the jobs whose turn has come by then.
    pub fn task(node: &NodeState, runs: &Runs, by: Time) -> Task {
        let due = runs.live().filter(|(_, run)| run.reading.is_some_and(|(at, _)| at <= by));
        let target = |key: &JobKey| match node.cgroups_of(key) {
            Some((directory, job)) => JobTarget { key: key.clone(), ..job.target(directory) },
            None => JobTarget { key: key.clone(), id: key.name.to_string(), trees: Vec::new() },
        };
        Task::ReadDetails(due.map(|(key, _)| (target(key), runs.details(key).uid)).collect())
    }

    /// Each job comes with whether there is no more to learn of it.
    pub fn on_details(
        &mut self,
        runs: &mut Runs,
        jobs: Vec<(JobKey, JobDetails, bool)>,
        now: Time,
    ) {
        self.is_reading = false;
        for (key, details, is_whole) in jobs {
            runs.describe(&key, details, now);
            if let Some(run) = runs.get_mut(&key) {
                let next = |(_, tries): (Time, u32)| {
                    (now + (SETTLE * (1 << tries.min(16))).min(MAX_READING_DELAY), tries + 1)
                };
                run.reading = if is_whole { None } else { run.reading.map(next) };
            }
        }
    }
}
