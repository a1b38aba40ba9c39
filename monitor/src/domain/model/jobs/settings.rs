//! When to run `doctor`'s checks of the node's and the schedulers' settings.

use std::time::Duration;

use super::state::NodeState;
use crate::domain::checks::CheckResults;
use crate::domain::ids::Time;
use crate::domain::model::policy::Policy;
use crate::domain::model::task::Task;

/// A node that was drained for its settings should not stay so for long after they are fixed.
const CRITICAL_RECHECK: Duration = Duration::from_mins(1);

pub struct SettingsPlanner {
    /// `None` while the checks run, and for a command that makes one pass.
    due: Option<Time>,
}

impl SettingsPlanner {
    pub fn new(policy: &Policy, now: Time) -> Self {
        Self { due: policy.daemon.as_ref().map(|_| now) }
    }

    pub fn on_results(&mut self, node: &mut NodeState, results: CheckResults, now: Time) {
        let earlier = std::mem::replace(&mut node.settings, results);
        node.settings.inherit(earlier);
        let drains = (node.settings.findings())
            .any(|finding| finding.critical || node.policy.critical.contains(&finding.kind));
        let longest = if drains { CRITICAL_RECHECK } else { Duration::MAX };
        self.due =
            node.policy.daemon.as_ref().map(|daemon| now + daemon.scan_interval.min(longest));
    }

    pub fn due(&self, node: &NodeState) -> Option<Time> {
        self.due.filter(|_| node.is_scanned())
    }

    pub fn next_task(&mut self, node: &mut NodeState) -> Option<Task> {
        self.due = None;
        Some(Task::CheckSettings(node.check_input()))
    }

    pub fn reconfigure(&mut self, now: Time) {
        self.due = self.due.and(Some(now));
    }
}
