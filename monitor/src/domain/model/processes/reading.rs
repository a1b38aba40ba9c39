//! When to read all processes, and to record what that adds to their descent.

use std::time::Duration;

use crate::domain::descent::DescentRecord;
use crate::domain::ids::Time;
use crate::domain::model::agenda::SETTLE;
use crate::domain::model::jobs::NodeState;
use crate::domain::model::task::Task;
use crate::domain::proof::job_end::Silence;

/// While some processes have no running job, the grace period is the interval, within these bounds.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(10);
/// Readings take a hundredth of the time, unless that would put one off past a grace period.
const USUAL_COST_RATIO: u32 = 100;
/// When a job has ended, they take up to a twentieth rather than wait longer than `MAX_INTERVAL`.
const REQUESTED_COST_RATIO: u32 = 20;
const MIN_COST_RATIO: u32 = 5;
/// A reading that was slow may only have been held up, so no pause is longer than this.
const MAX_PAUSE: Duration = Duration::from_mins(1);

pub struct ReadingPlanner {
    due: Time,
    not_before: Time,
    /// The same for a reading that has been requested.
    requested_not_before: Time,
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
            requested_not_before: now,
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
                self.requested_not_before.max(self.due.min(self.last_reading + SETTLE))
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
        let pause = (cost * USUAL_COST_RATIO).min(grace).max(cost * MIN_COST_RATIO).min(MAX_PAUSE);
        self.not_before = now + pause;
        self.requested_not_before = now + pause.min(MAX_INTERVAL.max(cost * REQUESTED_COST_RATIO));
        self.due = now + grace.max(MAX_INTERVAL);
    }

    /// Brings the next reading forward, so that it follows a group and confirms it after the grace period.
    pub fn watch(&mut self, silence: Silence, grace: Duration, now: Time) {
        let grace_ends = silence.since + grace;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_reading_puts_the_next_off_for_a_short_time_whatever_the_grace_period() {
        for (cost_ms, usual, requested) in
            [(10, 1, 1), (500, 50, 10), (1000, 60, 20), (600_000, 60, 60)]
        {
            let began = Time(Duration::ZERO);
            let (mut planner, ended) =
                (ReadingPlanner::new(began), began + Duration::from_millis(cost_ms));
            planner.next_task(began);
            planner.on_reading(Duration::from_hours(1), ended);
            let pauses = [planner.not_before, planner.requested_not_before]
                .map(|time| time.since(ended).as_secs());
            assert_eq!(pauses, [usual, requested]);
        }
    }
}
