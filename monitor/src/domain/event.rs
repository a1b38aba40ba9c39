//! What the kernel reports about one change to a cgroup.

use bytes::Bytes;

use super::ids::{CgroupId, HierarchyId, Pid, ProcessId, Time, Uid};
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
}

impl Change {
    /// Every value of [`Self::name`].
    pub const NAMES: [&str; 5] = ["mkdir", "rmdir", "attach", "populated", "emptied"];

    pub fn name(&self) -> &'static str {
        match self {
            Self::Mkdir => "mkdir",
            Self::Rmdir => "rmdir",
            Self::Attach { .. } => "attach",
            Self::Populated => "populated",
            Self::Emptied => "emptied",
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
