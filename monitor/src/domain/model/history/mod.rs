//! What each job was and used, and the entries for the history file that follow from that.

mod details;
mod runs;
mod usage;

use std::time::Duration;

pub use self::details::DetailsPlanner;
pub use self::runs::{RunRef, Runs};
use self::usage::UsagePlanner;
use super::agenda::{Agenda, SETTLE};
use super::jobs::NodeState;
use super::task::Task;
use crate::domain::error::TaskError;
use crate::domain::history::{Entry, When};
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::scheduler::SignOfLife;
use crate::domain::supervisors::{Liveness, Supervisors};

const RETRY_WRITE_AFTER: Duration = Duration::from_secs(5);

pub struct Recorder {
    pub runs: Runs,
    pub details: DetailsPlanner,
    pub usage: UsagePlanner,
    /// `None` while a write is under way.
    write_not_before: Option<Time>,
    /// Why the last write failed.
    pub failure: Option<TaskError>,
}

impl Recorder {
    pub fn new(now: Time) -> Self {
        Self {
            runs: Runs::default(),
            details: DetailsPlanner::default(),
            usage: UsagePlanner::new(now),
            write_not_before: Some(now),
            failure: None,
        }
    }

    pub fn plan(&mut self, node: &NodeState, agenda: &mut Agenda) {
        if agenda.is_due(self.usage.due(node)) {
            agenda.start(self.usage.next_task(node));
        }
        if agenda.is_due(self.details.due(&self.runs)) {
            agenda.start(self.details.next_task(node, &self.runs, agenda.now));
        }
        if !self.runs.unwritten.is_empty() && agenda.is_due(self.write_not_before) {
            agenda.start(self.write());
        }
    }

    /// The task that writes every entry that waits.
    pub fn write(&mut self) -> Task {
        self.write_not_before = None;
        Task::WriteHistory(std::mem::take(&mut self.runs.unwritten))
    }

    pub fn on_written(&mut self, result: Result<(), (TaskError, Vec<(When, Entry)>)>, now: Time) {
        match result {
            Ok(()) => {
                self.runs.on_written(now);
                (self.write_not_before, self.failure) = (Some(now + SETTLE), None);
            }
            Err((error, entries)) => {
                self.runs.put_back(entries);
                (self.write_not_before, self.failure) =
                    (Some(now + RETRY_WRITE_AFTER), Some(error));
            }
        }
    }

    /// Ends the runs that a reading of the supervisors, which began at this time, has not found.
    pub fn on_supervisors(&mut self, node: &NodeState, supervisors: &Supervisors, began: Time) {
        let is_over = |key: &&JobKey| match key.scheduler.life {
            SignOfLife::Supervisor(_) | SignOfLife::Listing { .. } => {
                supervisors.of(key) == Liveness::Absent
            }
            SignOfLife::Other(_) => !node.jobs.contains_key(key),
        };
        for key in Vec::from_iter(self.runs.live().map(|(key, _)| key).filter(is_over).cloned()) {
            self.runs.on_end(&key, began);
        }
    }
}
