//! Notices a job's processes that cannot finish dying, whoever signalled them.
//!
//! No cgroup event shows a signal, so this polls. A scheduler may drain the node once a kill has
//! taken 60 s, and the finding has to come before that.

use std::collections::BTreeMap;
use std::time::Duration;

use super::job::JobState;
use super::state::NodeState;
use crate::domain::model::policy::Policy;
use crate::domain::model::task::Task;

use crate::domain::evidence::{Blocked, JobTarget};
use crate::domain::ids::Time;

const MIN_INTERVAL: Duration = Duration::from_secs(1);
const USUAL_INTERVAL: Duration = Duration::from_secs(10);
const MAX_INTERVAL: Duration = Duration::from_secs(20);
/// Up to the longest interval, polls take one part in this many of the time.
const COST_RATIO: u32 = 1000;

pub struct StuckPlanner {
    /// `None` while a poll is under way, and for a command that makes one pass.
    due: Option<Time>,
    began: Time,
}

fn poll_interval(policy: &Policy) -> Duration {
    policy.stuck_after.clamp(MIN_INTERVAL, USUAL_INTERVAL)
}

impl StuckPlanner {
    pub fn new(policy: &Policy, now: Time) -> Self {
        Self { due: policy.daemon.as_ref().map(|_| now), began: now }
    }

    /// Every job that may have a process.
    pub fn jobs(node: &NodeState) -> Vec<JobTarget> {
        let jobs =
            node.jobs_in(|state| matches!(state, JobState::Running | JobState::Stray { .. }));
        jobs.map(|(key, job)| job.target(key)).collect()
    }

    pub fn on_blocked(&mut self, node: &mut NodeState, found: Vec<Blocked>, now: Time) {
        let (cost, interval) = (now.since(self.began), poll_interval(&node.policy));
        let pause = match found.is_empty() {
            true => interval.max(cost * COST_RATIO),
            false => (interval / 2).max(cost * 10),
        };
        self.due = node.policy.daemon.as_ref().map(|_| now + pause.min(MAX_INTERVAL));

        let mut found = BTreeMap::from_iter(found.into_iter().map(|one| (one.job.clone(), one)));
        for (key, job) in &mut node.jobs {
            job.blocked.update(found.remove(key), now);
        }
    }

    pub fn due(&self, node: &NodeState) -> Option<Time> {
        self.due.filter(|_| !node.jobs.is_empty())
    }

    pub fn next_task(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        let jobs = Self::jobs(node);
        *self =
            Self { due: jobs.is_empty().then(|| now + poll_interval(&node.policy)), began: now };
        (!jobs.is_empty()).then_some(Task::FindBlocked(jobs))
    }
}
