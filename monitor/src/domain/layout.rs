//! What a scheduler uses a cgroup for.

use super::job::{JobKey, JobName};
use super::path::CgroupPath;
use super::roots::CgroupRef;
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
        lock: Locking<usize>,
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
    pub lock: Locking<CgroupPath>,
    /// The node's name, where the path holds it.
    pub node: Option<String>,
}

/// What a scheduler flocks while it makes or removes a job's cgroups.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Locking<Directory> {
    Nothing,
    Directory(Directory),
    /// Its driver finds the file from this name.
    File(&'static str),
    /// The job is reported on, and never repaired.
    Unknown,
}

impl<D> Locking<D> {
    pub fn map<T>(self, convert: impl FnOnce(D) -> T) -> Locking<T> {
        match self {
            Self::Nothing => Locking::Nothing,
            Self::Directory(directory) => Locking::Directory(convert(directory)),
            Self::File(name) => Locking::File(name),
            Self::Unknown => Locking::Unknown,
        }
    }

    pub fn directory(&self) -> Option<&D> {
        if let Self::Directory(directory) = self { Some(directory) } else { None }
    }
}

/// One lock. A file is the same lock for every hierarchy.
pub type LockId = (Scheduler, Locking<CgroupRef>);

/// Why a job with [`Locking::Unknown`] is left alone.
pub const REPORT_ONLY: &str = "cgsteward only reports on this layout, whose lock it does not know";

pub fn is_systemd_unit(name: &[u8]) -> bool {
    SYSTEMD_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}
