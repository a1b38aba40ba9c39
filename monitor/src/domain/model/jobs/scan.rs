//! When to walk every root: at the start, after lost events, and on a slow timer.

use std::time::Duration;

use super::state::NodeState;
use crate::domain::model::policy::Policy;
use crate::domain::model::task::Task;

use crate::domain::ids::Time;

pub struct ScanPlanner {
    /// When the scan under way began.
    began: Option<Time>,
    due: Option<Time>,
    /// Keeps scans after lost events to a tenth of the time.
    not_before: Time,
    /// Since when an epilog has waited for a scan to begin.
    awaited_since: Option<Time>,
}

impl ScanPlanner {
    pub fn new(now: Time) -> Self {
        Self { began: None, due: Some(now), not_before: now, awaited_since: None }
    }

    pub fn request(&mut self) {
        self.due = Some(self.not_before);
    }

    /// An epilog cannot wait for the pause between scans.
    pub fn request_at_once(&mut self, now: Time) {
        self.awaited_since.get_or_insert(now);
    }

    pub fn on_scan(&mut self, policy: &Policy, succeeded: bool, now: Time) {
        let cost = now.since(self.began.take().unwrap_or(now));
        self.not_before = now + (cost * 10).clamp(Duration::from_secs(1), Duration::from_mins(1));
        let is_urgent = self.due.is_some() || !succeeded;
        self.due = policy
            .daemon
            .as_ref()
            .map(|daemon| if is_urgent { self.not_before } else { now + daemon.scan_interval });
    }

    pub fn due(&self) -> Option<Time> {
        self.awaited_since.or(self.due).filter(|_| self.began.is_none())
    }

    pub fn next_task(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        (self.due, self.awaited_since, self.began) = (None, None, Some(now));
        node.inventory.begin_scan();
        Some(Task::Scan)
    }
}
