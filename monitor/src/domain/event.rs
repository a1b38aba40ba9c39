//! What the kernel reports about one change to a cgroup.

use std::collections::BTreeSet;
use std::fmt;

use bytes::Bytes;
use strum::{IntoStaticStr, VariantNames};

use super::ids::{CgroupId, HierarchyId, Pid, ProcessId, Time, Uid};
use super::job::JobKey;
use super::path::CgroupPath;
use super::scheduler::Schedulers;
use super::text::Printable;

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
    /// The job that this event takes a task out of, unless the job's own supervisor moved the task.
    pub fn job_left(&self, schedulers: &Schedulers, trusted: &BTreeSet<Uid>) -> Option<JobKey> {
        let Change::Attach { from: Some(from), .. } = &self.change else { return None };
        let job = schedulers.job_of(from)?.key;
        let by_supervisor =
            trusted.contains(&self.actor.uid) && job.scheduler.is_supervisor(&self.actor.comm);
        (!by_supervisor && schedulers.job_of(&self.path).is_none_or(|dir| dir.key != job))
            .then_some(job)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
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
        comm: Bytes,
        /// The limit that was reached. `None` if the whole node ran out of memory.
        limit_bytes: Option<u64>,
        /// The depth of the cgroup that has the limit, which is this cgroup or an ancestor.
        limit_depth: usize,
        /// What this cgroup had then, of which the kernel could reclaim nothing. Zero if that is not known.
        charged_bytes: u64,
    },
}

/// What a memory cgroup's counters said as it was removed.
#[derive(Clone, Debug)]
pub struct FinalUsage {
    pub path: CgroupPath,
    pub time: Time,
    pub peak_bytes: u64,
    /// `None` if it had no limit.
    pub limit_bytes: Option<u64>,
}

impl Change {
    pub fn name(&self) -> &'static str {
        self.into()
    }
}

/// The process that caused an event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Actor {
    pub pid: Pid,
    /// The real uid.
    pub uid: Uid,
    /// For a change to a cgroup, the name of the process and not that of the thread.
    pub comm: Bytes,
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pid {} ({}, uid {})", self.pid, Printable(&self.comm), self.uid.0)
    }
}

/// A cgroup mkdir that the kernel refused, anywhere on the node.
#[derive(Clone, Debug)]
pub struct FailedMkdir {
    pub errno: MkdirErrno,
    pub actor: Actor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantNames)]
pub enum MkdirErrno {
    /// The node has no memory cgroup id left.
    #[strum(serialize = "ENOSPC")]
    NoSpace,
    /// A new cgroup is charged to its parent, so any memory limit above it can cause this.
    #[strum(serialize = "ENOMEM")]
    NoMemory,
    /// `cgroup.max.descendants` or `cgroup.max.depth`.
    #[strum(serialize = "EAGAIN")]
    Again,
    #[strum(serialize = "other")]
    Other,
}

impl MkdirErrno {
    pub fn name(self) -> &'static str {
        self.into()
    }
}
