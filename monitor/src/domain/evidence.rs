//! What an inspection or a scan found.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ids::{CgroupId, HierarchyId, ProcessId, Time, Uid};
use super::job::JobKey;
use super::path::CgroupPath;
use super::roots::{CgroupRef, Roots};
use super::scheduler::Scheduler;
use super::supervisors::Liveness;

/// A job with more directories than this would account for much of any task that it is in.
pub const HUGE: usize = 1000;

/// A job's directory in one hierarchy, with everything below it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tree {
    pub cgroup: CgroupRef,
    pub id: CgroupId,
    /// `None` if only the top was read, which is enough for a running job.
    pub contents: Option<TreeContents>,
}

impl Tree {
    pub fn new(cgroup: CgroupRef, id: CgroupId, contents: Option<TreeContents>) -> Self {
        Self { cgroup, id, contents }
    }

    /// Whether the tree was read whole, and had no process.
    pub fn is_empty(&self) -> bool {
        self.contents.is_some_and(|contents| !contents.populated)
    }
}

/// A job that a task is to work on, with its trees as they were last read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobTarget {
    pub key: JobKey,
    /// The id that the scheduler's own commands show.
    pub id: String,
    pub trees: Vec<Tree>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TreeContents {
    pub directories: usize,
    pub populated: bool,
    /// The highest id among the directories that the scheduler owns. Ids only grow, so a higher
    /// one shows a later mkdir even when its event was lost.
    pub newest: CgroupId,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    #[serde(flatten)]
    pub id: ProcessId,
    pub uid: Uid,
    /// Escaped.
    pub comm: String,
    pub state: char,
    pub age_seconds: u64,
    /// The kernel function that it sleeps in.
    pub wait_channel: Option<String>,
    /// It has begun to exit, and runs no more of its own code.
    pub exiting: bool,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, uid {})", self.id.pid, self.comm, self.uid.0)
    }
}

/// A process that has been killed, and cannot die. The field names are a public interface.
#[derive(Debug, Serialize, Deserialize)]
pub struct UnkillableProcess {
    pub process: Process,
    pub scheduler: Option<String>,
    pub job: Option<String>,
    /// The kernel functions that it is blocked in, from the innermost on.
    pub stack: Vec<String>,
}

impl fmt::Display for UnkillableProcess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_FUNCTIONS: usize = 8;
        let Self { process, scheduler, job, stack } = self;
        write!(f, "process {process}")?;
        if let Some((scheduler, job)) = scheduler.as_ref().zip(job.as_ref()) {
            write!(f, " of {scheduler} job {job}")?;
        }
        let functions = match &stack[..stack.len().min(MAX_FUNCTIONS)] {
            [] => process.wait_channel.clone().unwrap_or_else(|| "the kernel".to_owned()),
            functions => functions.join(" < "),
        };
        write!(f, " is blocked in {functions}")
    }
}

/// The processes in a job's cgroups.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Members {
    pub count: usize,
    pub sample: Vec<Process>,
    /// When their own scheduler began to kill them.
    pub killed: Option<Time>,
    pub exempt: ExemptShare,
}

/// How many of a job's processes the site has exempted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ExemptShare {
    #[default]
    None,
    Some,
    All,
}

/// A job's processes that are on their way out, and blocked in the kernel.
#[derive(Clone, Debug)]
pub struct Blocked {
    pub job: JobKey,
    /// Each with whether a signal is ending it. Otherwise it called `exit`.
    pub processes: Vec<(Process, bool)>,
    /// Other processes of the job's user still run.
    pub job_goes_on: bool,
}

/// A job to inspect. Each path is tried in every hierarchy.
#[derive(Clone, Debug)]
pub struct InspectTarget {
    pub job: JobKey,
    pub paths: Vec<CgroupPath>,
}

/// What came of inspecting several jobs.
#[derive(Clone, Debug, Default)]
pub struct Inspection {
    pub snapshots: Vec<JobSnapshot>,
    /// The inspection gave up on these jobs, so as not to delay the others.
    pub huge: Vec<JobKey>,
}

/// One job's cgroups, and its supervision as read after them.
#[derive(Clone, Debug)]
pub struct JobSnapshot {
    pub job: JobKey,
    pub began: Time,
    pub finished: Time,
    pub trees: Vec<Tree>,
    /// Some of it could not be read, so a tree that is missing here may still exist.
    pub partial: bool,
    pub members: Members,
    pub liveness: Liveness,
    /// The scheduler's id for the job, where that is known and the directory's name is not that.
    pub id: Option<String>,
}

/// A walk of every root.
#[derive(Clone, Debug)]
pub struct Scan {
    pub began: Time,
    pub took: Duration,
    pub roots: Arc<Roots>,
    pub cgroups: BTreeMap<HierarchyId, HashSet<CgroupId>>,
    pub bases: BTreeMap<CgroupRef, Scheduler>,
    pub empty_parents: BTreeMap<CgroupRef, CgroupId>,
    pub snapshots: Vec<JobSnapshot>,
    /// What could not be seen, and why.
    pub notes: Vec<String>,
}

impl Scan {
    pub fn new(began: Time, roots: Arc<Roots>) -> Self {
        Self {
            began,
            took: Duration::ZERO,
            roots,
            cgroups: BTreeMap::new(),
            bases: BTreeMap::new(),
            empty_parents: BTreeMap::new(),
            snapshots: Vec::new(),
            notes: Vec::new(),
        }
    }
}
