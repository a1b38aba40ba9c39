//! What the kernel reports about one change to a cgroup.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::ids::{CgroupId, HierarchyId, Pid, ProcessId, Time, Uid};
use super::job::JobKey;
use super::layout::job_of;
use super::path::CgroupPath;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub change: Change,
    pub hierarchy: HierarchyId,
    pub id: CgroupId,
    /// The kernel cuts this at 1,023 bytes.
    pub path: CgroupPath,
    pub time: Time,
    pub actor: Actor,
}

impl Event {
    /// The job that this takes a task out of, unless that is its own supervisor's doing.
    pub fn deserted_job(&self, trusted: &BTreeSet<Uid>) -> Option<JobKey> {
        let Change::Attach { from: Some(from), .. } = &self.change else { return None };
        let job = job_of(from)?.key;
        let by_supervisor = trusted.contains(&self.actor.uid)
            && self.actor.comm.starts_with(job.scheduler().supervisor().as_bytes());
        (!by_supervisor && job_of(&self.path).is_none_or(|dir| dir.key != job)).then_some(job)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Mkdir,
    Rmdir,
    /// A task was moved into the cgroup. Fork and `CLONE_INTO_CGROUP` give no such event.
    Attach {
        /// The process that the task belongs to.
        task: ProcessId,
        /// The cgroup that it left, where the kernel lets us see that.
        from: Option<CgroupPath>,
    },
    /// The cgroup's subtree gained its first task.
    Populated,
    /// The cgroup's subtree lost its last task.
    Emptied,
    /// The OOM killer chose a process in this memory cgroup.
    OomKill {
        task: ProcessId,
    },
}

impl Change {
    /// Every value of [`Self::name`].
    pub const NAMES: [&str; 6] = ["mkdir", "rmdir", "attach", "populated", "emptied", "oom_kill"];

    pub fn name(&self) -> &'static str {
        match self {
            Self::Mkdir => "mkdir",
            Self::Rmdir => "rmdir",
            Self::Attach { .. } => "attach",
            Self::Populated => "populated",
            Self::Emptied => "emptied",
            Self::OomKill { .. } => "oom_kill",
        }
    }
}

/// The process that caused an event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Actor {
    pub pid: Pid,
    /// The real uid.
    pub uid: Uid,
    pub comm: Bytes,
}
