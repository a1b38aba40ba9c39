//! When to read all processes, and to record what that adds to their descent.

use std::time::Duration;

use super::group::UnownedGroup;
use crate::domain::descent::DescentRecord;
use crate::domain::ids::Time;
use crate::domain::model::agenda::SETTLE;
use crate::domain::model::jobs::NodeState;
use crate::domain::model::task::Task;

/// While some processes have no running job, the grace period is the interval, within these bounds.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(10);
/// Readings take a hundredth of the time, unless that would put one off past a grace period.
const USUAL_COST_RATIO: u32 = 100;
const MIN_COST_RATIO: u32 = 5;

pub struct ReadingPlanner {
    due: Time,
    not_before: Time,
    is_requested: bool,
    /// When the task under way began.
    began: Option<Time>,
    /// When the last reading that succeeded began.
    pub last_reading: Time,
    /// What that reading has added, until it is recorded.
    pub record: Option<DescentRecord>,
}

impl ReadingPlanner {
    pub fn new(now: Time) -> Self {
        Self {
            due: now,
            not_before: now,
            is_requested: false,
            began: None,
            last_reading: now,
            record: None,
        }
    }

    pub fn request(&mut self) {
        self.is_requested = true;
    }

    pub fn due(&self, node: &NodeState, now: Time) -> Option<Time> {
        if node.policy.daemon.is_none() || !node.is_scanned() || self.began.is_some() {
            return None;
        }
        Some(match self.record {
            Some(_) => now,
            None if self.is_requested => {
                self.not_before.max(self.due.min(self.last_reading + SETTLE))
            }
            None => self.not_before.max(self.due),
        })
    }

    pub fn next_task(&mut self, now: Time) -> Task {
        self.began = Some(now);
        self.record.take().map(Task::RecordDescent).unwrap_or_else(|| {
            self.is_requested = false;
            Task::ReadProcesses
        })
    }

    pub fn on_reading(&mut self, grace: Duration, now: Time) {
        let cost = now.since(self.began.take().unwrap_or(now));
        self.not_before = now + (cost * USUAL_COST_RATIO).min(grace).max(cost * MIN_COST_RATIO);
        self.due = now + grace.max(MAX_INTERVAL);
    }

    /// Brings the next reading forward, so that it follows a group and confirms it after the grace period.
    pub fn watch(&mut self, group: &UnownedGroup, grace: Duration, now: Time) {
        let grace_ends = group.silence.since + grace;
        let wanted = if grace_ends > self.last_reading {
            grace_ends.min(now + MAX_INTERVAL)
        } else {
            now + grace.clamp(MIN_INTERVAL, MAX_INTERVAL)
        };
        self.due = self.due.min(wanted);
    }

    pub fn on_recorded(&mut self) {
        self.began = None;
    }
}
