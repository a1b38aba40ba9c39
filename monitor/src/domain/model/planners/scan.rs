//! When to walk every root: at the start, after lost events, and on a slow timer.

use std::time::Duration;

use super::Planner;
use crate::domain::action::Repair;
use crate::domain::ids::Time;
use crate::domain::model::node::NodeState;
use crate::domain::model::{Policy, Task};

pub struct ScanPlanner {
    /// When the scan under way began.
    began: Option<Time>,
    due: Option<Time>,
    /// Keeps scans after lost events to a tenth of the time.
    not_before: Time,
}

impl ScanPlanner {
    pub fn new(now: Time) -> Self {
        Self { began: None, due: Some(now), not_before: now }
    }

    pub fn request(&mut self) {
        self.due = Some(self.not_before);
    }

    pub fn on_scan(&mut self, policy: &Policy, succeeded: bool, now: Time) {
        let cost = now.since(self.began.take().unwrap_or(now));
        self.not_before = now + (cost * 10).clamp(Duration::from_secs(1), Duration::from_mins(1));
        let urgent = self.due.is_some() || !succeeded;
        self.due = policy
            .daemon
            .map(|daemon| if urgent { self.not_before } else { now + daemon.scan_interval });
    }
}

impl Planner for ScanPlanner {
    fn due(&self, _: &NodeState, _: Time) -> Option<Time> {
        self.due.filter(|_| self.began.is_none())
    }

    fn plan(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        (self.due, self.began) = (None, Some(now));
        node.inventory.begin_scan();
        let Policy { daemon, enforce, .. } = &node.policy;
        Some(Task::Scan {
            keeps_descendants: daemon.is_none() && enforce.contains(&Repair::Remove),
        })
    }

    fn reconfigure(&mut self, _: &mut NodeState, _: Time) {
        self.request();
    }
}
