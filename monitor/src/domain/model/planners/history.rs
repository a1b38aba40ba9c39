//! When to read the details of a job that has started, and when to write the history.

use std::time::Duration;

use super::Planner;
use crate::domain::action::Subject;
use crate::domain::history::{Entry, JobDetails, When};
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::model::node::NodeState;
use crate::domain::model::{SETTLE, Task};

/// A job may start its first task long after its first supervisor.
const MAX_READING_DELAY: Duration = Duration::from_mins(1);
const RETRY_WRITE_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct DetailsPlanner {
    reading: bool,
}

impl DetailsPlanner {
    /// Takes the jobs whose turn has come by then.
    pub fn task(node: &NodeState, by: Time) -> Task {
        let due = node.runs.live().filter(|(_, run)| run.reading.is_some_and(|(at, _)| at <= by));
        let subject = |key: &JobKey| match node.jobs.get(key) {
            Some(job) => job.subject(key),
            None => Subject::Job { key: key.clone(), id: key.name.to_string(), trees: Vec::new() },
        };
        Task::ReadDetails(due.map(|(key, _)| subject(key)).collect())
    }

    /// With each job, whether there is no more to learn.
    pub fn on_details(
        &mut self,
        node: &mut NodeState,
        jobs: Vec<(JobKey, JobDetails, bool)>,
        now: Time,
    ) {
        self.reading = false;
        for (key, details, is_whole) in jobs {
            if let Some(array_id) = &details.array_id {
                node.descent.set_array_id(&key, array_id.clone());
            }
            node.runs.describe(&key, details, now);
            if let Some(run) = node.runs.get_mut(&key) {
                let next = |(_, tries): (Time, u32)| {
                    (now + (SETTLE * (1 << tries.min(16))).min(MAX_READING_DELAY), tries + 1)
                };
                run.reading = run.reading.map(next).filter(|_| !is_whole);
            }
        }
    }
}

impl Planner for DetailsPlanner {
    fn due(&self, node: &NodeState, _: Time) -> Option<Time> {
        (node.runs.recording && !self.reading).then_some(())?;
        Some(node.runs.live().filter_map(|(_, run)| run.reading).min()?.0 + SETTLE)
    }

    fn plan(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        self.reading = true;
        Some(Self::task(node, now))
    }
}

pub struct HistoryPlanner {
    /// `None` while a write is under way.
    not_before: Option<Time>,
    /// Why the last write failed.
    pub failure: Option<String>,
}

impl HistoryPlanner {
    pub fn new(now: Time) -> Self {
        Self { not_before: Some(now), failure: None }
    }

    pub fn on_written(
        &mut self,
        node: &mut NodeState,
        result: Result<(), (String, Vec<(When, Entry)>)>,
        now: Time,
    ) {
        (self.not_before, self.failure) = (Some(now + SETTLE), None);
        match result {
            Ok(()) => node.runs.on_written(now),
            Err((error, entries)) => {
                node.runs.put_back(entries);
                (self.not_before, self.failure) = (Some(now + RETRY_WRITE_AFTER), Some(error));
            }
        }
    }
}

impl Planner for HistoryPlanner {
    fn due(&self, node: &NodeState, _: Time) -> Option<Time> {
        self.not_before.filter(|_| !node.runs.unwritten.is_empty())
    }

    fn plan(&mut self, node: &mut NodeState, _: Time) -> Option<Task> {
        self.not_before = None;
        Some(Task::WriteHistory(std::mem::take(&mut node.runs.unwritten)))
    }
}
