//! What a scheduler uses a cgroup for.

use super::job::{JobKey, JobName};
use super::path::CgroupPath;
use super::scheduler::Scheduler;

/// No scheduler puts a job deeper than this, and the limit keeps the work per path constant.
pub const MAX_DEPTH: usize = 24;
const SYSTEMD_SUFFIXES: [&[u8]; 6] =
    [b".service", b".scope", b".slice", b".mount", b".socket", b".swap"];

/// What a scheduler makes of the names at the end of a path. A depth counts those names, so 0 is
/// the directory above the first.
pub enum Layout {
    Base,
    JobParent {
        lock: usize,
    },
    Job {
        name: JobName,
        top: usize,
        lock: Option<usize>,
        node: Option<String>,
    },
    /// It is the scheduler's, and neither it nor anything below it is a job.
    Permanent,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    /// A permanent directory that holds a scheduler's jobs.
    Base(Scheduler),
    /// A directory between a base and its jobs, which goes with the last of them.
    JobParent { scheduler: Scheduler, lock: CgroupPath },
    /// A job's directory, or anything below it.
    Job(JobDir),
}

impl Role {
    pub fn scheduler(&self) -> Scheduler {
        match self {
            Self::Base(scheduler) | Self::JobParent { scheduler, .. } => *scheduler,
            Self::Job(dir) => dir.key.scheduler,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobDir {
    pub key: JobKey,
    pub top: CgroupPath,
    /// The directory that the scheduler flocks while it makes or removes this one, if any.
    pub lock: Option<CgroupPath>,
    /// The node's name, where the path holds it.
    pub node: Option<String>,
}

pub fn is_systemd_unit(name: &[u8]) -> bool {
    SYSTEMD_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}
