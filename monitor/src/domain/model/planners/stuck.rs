//! Notices a job's processes that cannot finish dying, whoever signalled them.
//!
//! No cgroup event shows a signal, so this polls. A scheduler may drain the node once a kill has
//! taken 60 s, and the finding has to come before that.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Planner;
use crate::domain::action::Subject;
use crate::domain::evidence::{Blocked, Process};
use crate::domain::ids::{ProcessId, Time};
use crate::domain::model::job::JobState;
use crate::domain::model::node::NodeState;
use crate::domain::model::{Policy, Task};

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

/// One job's blocked processes, as of the last poll.
#[derive(Default)]
pub struct BlockedProcesses {
    processes: BTreeMap<ProcessId, BlockedProcess>,
    pub job_goes_on: bool,
}

struct BlockedProcess {
    process: Process,
    killed: bool,
    /// The first and the last of the polls in a row that found it so.
    seen: (Time, Time),
}

impl BlockedProcesses {
    /// The blocked processes, and for how long the first of them has been so. One that exits by
    /// itself may be writing out its files, which is a running job's own business.
    pub fn longest(&self, running: bool) -> Option<(Vec<&Process>, Duration)> {
        let found = self.processes.values().filter(|found| found.killed || !running);
        let longest = found.clone().map(|found| found.seen.1.since(found.seen.0)).max()?;
        Some((found.map(|found| &found.process).collect(), longest))
    }
}

fn poll_interval(policy: &Policy) -> Duration {
    policy.stuck_after.clamp(MIN_INTERVAL, USUAL_INTERVAL)
}

impl Planner for StuckPlanner {
    fn due(&self, node: &NodeState, _: Time) -> Option<Time> {
        self.due.filter(|_| !node.jobs.is_empty())
    }

    fn plan(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        let jobs = Self::jobs(node);
        *self =
            Self { due: jobs.is_empty().then(|| now + poll_interval(&node.policy)), began: now };
        (!jobs.is_empty()).then_some(Task::FindBlocked(jobs))
    }
}

impl StuckPlanner {
    pub fn new(policy: &Policy, now: Time) -> Self {
        Self { due: policy.daemon.map(|_| now), began: now }
    }

    /// Every job that may have a process.
    pub fn jobs(node: &NodeState) -> Vec<Subject> {
        let jobs =
            node.jobs_in(|state| matches!(state, JobState::Running | JobState::Stray { .. }));
        jobs.map(|(key, job)| job.subject(key)).collect()
    }

    pub fn on_blocked(&mut self, node: &mut NodeState, found: Vec<Blocked>, now: Time) {
        let (cost, interval) = (now.since(self.began), poll_interval(&node.policy));
        let pause = match found.is_empty() {
            true => interval.max(cost * COST_RATIO),
            false => (interval / 2).max(cost * 10),
        };
        self.due = node.policy.daemon.map(|_| now + pause.min(MAX_INTERVAL));

        let mut found = BTreeMap::from_iter(found.into_iter().map(|one| (one.job.clone(), one)));
        for (key, job) in &mut node.jobs {
            let before = std::mem::take(&mut job.blocked).processes;
            let Some(Blocked { processes, job_goes_on, .. }) = found.remove(key) else { continue };
            let follow = |(process, killed): (Process, bool)| {
                let since = before.get(&process.id).map_or(now, |old| old.seen.0);
                (process.id, BlockedProcess { process, killed, seen: (since, now) })
            };
            let processes = processes.into_iter().map(follow).collect();
            job.blocked = BlockedProcesses { processes, job_goes_on };
        }
    }
}
