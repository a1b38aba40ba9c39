//! When to run `doctor`'s checks of the node's and the schedulers' settings.

use std::time::Duration;

use super::Planner;
use crate::domain::checks::CheckResults;
use crate::domain::ids::Time;
use crate::domain::model::node::NodeState;
use crate::domain::model::{Policy, Task};

/// A node that was drained for its settings should not stay so for long after they are fixed.
const CRITICAL_RECHECK: Duration = Duration::from_mins(1);

pub struct SettingsPlanner {
    /// `None` while the checks run, and for a command that makes one pass.
    due: Option<Time>,
}

impl SettingsPlanner {
    pub fn new(policy: &Policy, now: Time) -> Self {
        Self { due: policy.daemon.map(|_| now) }
    }

    pub fn on_results(&mut self, node: &mut NodeState, results: CheckResults, now: Time) {
        let earlier = std::mem::replace(&mut node.settings, results);
        node.settings.inherit(earlier);
        let drains = (node.settings.findings())
            .any(|finding| finding.critical || node.policy.critical.contains(&finding.kind));
        let longest = if drains { CRITICAL_RECHECK } else { Duration::MAX };
        self.due = node.policy.daemon.map(|daemon| now + daemon.scan_interval.min(longest));
    }
}

impl Planner for SettingsPlanner {
    fn due(&self, node: &NodeState, _: Time) -> Option<Time> {
        self.due.filter(|_| node.scanned)
    }

    fn plan(&mut self, node: &mut NodeState, _: Time) -> Option<Task> {
        self.due = None;
        Some(Task::CheckSettings(node.check_input()))
    }

    fn reconfigure(&mut self, _: &mut NodeState, now: Time) {
        self.due = self.due.and(Some(now));
    }
}
