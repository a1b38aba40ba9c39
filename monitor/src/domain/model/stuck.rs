//! Notices a job's processes that cannot finish dying, whoever signalled them.
//!
//! No cgroup event shows a signal, so this polls. Slurm drains the node with "Kill task failed"
//! after `UnkillableStepTimeout`, 60 s by default, and the finding has to come before that.

use std::collections::BTreeMap;
use std::time::Duration;

use super::job::{Job, Standing};
use super::{Model, Task};
use crate::domain::evidence::{Blocked, Process};
use crate::domain::ids::{ProcessId, Time};
use crate::domain::job::JobKey;

const MIN_INTERVAL: Duration = Duration::from_secs(1);
const USUAL_INTERVAL: Duration = Duration::from_secs(10);
const MAX_INTERVAL: Duration = Duration::from_secs(20);
/// Up to the longest interval, polls take one part in this many of the time.
const COST_RATIO: u32 = 1000;

pub struct StuckPoll {
    /// `None` while a poll is under way, and for a command that makes one pass.
    due: Option<Time>,
    began: Time,
}

impl StuckPoll {
    pub fn new(watching: bool, now: Time) -> Self {
        Self { due: watching.then_some(now), began: now }
    }
}

/// One job's blocked processes, as of the last poll.
#[derive(Default)]
pub struct Blockage {
    processes: BTreeMap<ProcessId, BlockedProcess>,
    pub job_goes_on: bool,
}

struct BlockedProcess {
    process: Process,
    killed: bool,
    /// The first and the last of the polls in a row that found it so.
    seen: (Time, Time),
}

impl Job {
    /// The blocked processes, and for how long the first of them has been so. One that exits by
    /// itself may be writing out its files, which is a running job's own business.
    pub fn blocked(&self, running: bool) -> Option<(Vec<&Process>, Duration)> {
        let found = self.blockage.processes.values().filter(|found| found.killed || !running);
        let longest = found.clone().map(|found| found.seen.1.since(found.seen.0)).max()?;
        Some((found.map(|found| &found.process).collect(), longest))
    }
}

impl Model {
    fn populated(&self) -> impl Iterator<Item = (&JobKey, &Job)> {
        self.jobs.iter().filter(|(_, job)| {
            matches!(job.standing(self.policy.grace), Standing::Running | Standing::Stray { .. })
        })
    }

    /// The task that polls every job that may have a process.
    pub fn find_blocked(&self) -> Task {
        Task::FindBlocked(self.populated().map(|(key, job)| job.subject(key)).collect())
    }

    pub(super) fn stuck_poll_due(&self) -> Option<Time> {
        self.stuck_poll.due.filter(|_| !self.jobs.is_empty())
    }

    pub(super) fn plan_stuck_poll(&mut self, now: Time) -> Option<Task> {
        self.stuck_poll_due().filter(|&due| due <= now)?;
        let idle = self.populated().next().is_none();
        self.stuck_poll = StuckPoll { due: idle.then(|| now + self.poll_interval()), began: now };
        (!idle).then(|| self.find_blocked())
    }

    fn poll_interval(&self) -> Duration {
        self.policy.stuck_after.clamp(MIN_INTERVAL, USUAL_INTERVAL)
    }

    pub(super) fn on_blocked(&mut self, found: Vec<Blocked>, now: Time) {
        let cost = now.since(self.stuck_poll.began);
        let pause = match found.is_empty() {
            true => self.poll_interval().max(cost * COST_RATIO),
            false => (self.poll_interval() / 2).max(cost * 10),
        };
        self.stuck_poll.due = self.policy.watch.map(|_| now + pause.min(MAX_INTERVAL));

        let mut found = BTreeMap::from_iter(found.into_iter().map(|one| (one.job.clone(), one)));
        for (key, job) in &mut self.jobs {
            let before = std::mem::take(&mut job.blockage).processes;
            let Some(Blocked { processes, job_goes_on, .. }) = found.remove(key) else { continue };
            let follow = |(process, killed): (Process, bool)| {
                let since = before.get(&process.id).map_or(now, |old| old.seen.0);
                (process.id, BlockedProcess { process, killed, seen: (since, now) })
            };
            let processes = processes.into_iter().map(follow).collect();
            job.blockage = Blockage { processes, job_goes_on };
        }
    }
}
