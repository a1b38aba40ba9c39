//! The processes of one job that are on their way out, and blocked in the kernel.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::domain::evidence::{Blocked, Process};
use crate::domain::ids::{ProcessId, Time};

/// One job's blocked processes, as of the last poll.
#[derive(Default)]
pub struct BlockedProcesses {
    processes: BTreeMap<ProcessId, BlockedProcess>,
    pub job_goes_on: bool,
}

struct BlockedProcess {
    process: Process,
    killed: bool,
    /// The first and the last of the polls in a row that found the process blocked.
    first_seen: Time,
    last_seen: Time,
}

impl BlockedProcesses {
    /// Takes what a poll has found of the job.
    pub fn update(&mut self, found: Option<Blocked>, now: Time) {
        let before = std::mem::take(self).processes;
        let Some(Blocked { processes, job_goes_on, .. }) = found else { return };
        let follow = |(process, killed): (Process, bool)| {
            let first_seen = before.get(&process.id).map_or(now, |old| old.first_seen);
            (process.id, BlockedProcess { process, killed, first_seen, last_seen: now })
        };
        *self = Self { processes: processes.into_iter().map(follow).collect(), job_goes_on };
    }
    /// The blocked processes, and for how long the first of them has been so. One that exits by
    /// itself may be writing out its files, which is a running job's own business.
    pub fn longest(&self, running: bool) -> Option<(Vec<&Process>, Duration)> {
        let found = self.processes.values().filter(|found| found.killed || !running);
        let longest = found.clone().map(|found| found.last_seen.since(found.first_seen)).max()?;
        Some((found.map(|found| &found.process).collect(), longest))
    }
}
