//! A call from a scheduler's epilog, what is read for it, and how it is answered.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::descent::{JobInstance, Lineage};

use super::evidence::{JobTarget, Tree};
use super::ids::{ProcessId, Time, Uid};
use super::job::{JobKey, JobName};
use super::outcome::Refusal;
use super::path::CgroupPath;
use super::scheduler::{Nodes, Scheduler};
use super::supervisors::Doubt;
use super::text::count;

/// Calls are numbered in the order of their arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub u64);

/// A proved call. It stands in for the grace period and for the controller's word that the job has
/// ended, while the caller lives and until its timeout.
#[derive(Clone, Debug)]
pub struct Epilog {
    pub call: CallId,
    pub scheduler: Scheduler,
    /// The job's id. `None` is a hook that runs before a slot's next job. A hook proves nothing, and
    /// only waives the grace period of the jobs whose supervisors have gone.
    pub job_id: Option<String>,
    pub caller: Caller,
    pub until: Time,
}

/// What a driver has proved about the process that calls.
#[derive(Clone, Debug)]
pub struct Caller {
    pub process: ProcessId,
    /// The job's user, if the scheduler says.
    pub user: Option<Uid>,
    /// The run that the call is for, if the scheduler says. See [`JobKey::is_run_id`].
    pub run_id: Option<JobName>,
    /// The scheduler's process that waits for the call, if the call can outlive it.
    pub runner: Option<ProcessId>,
    /// The scheduler's name for this node.
    pub node: String,
    /// The supervisor that runs the call, if one does. It is no sign of the job's life.
    pub supervisor: Option<ProcessId>,
    /// The name of that supervisor's cgroup below the job's top, if it is inside the job.
    pub own_cgroup: Option<&'static str>,
    pub reach: Reach,
}

/// What a call may repair. Each reach includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Cgroups,
    Orphans,
    Files,
}

impl Epilog {
    pub fn is_hook(&self) -> bool {
        self.job_id.is_none()
    }

    pub fn reaches_files(&self) -> bool {
        self.caller.reach == Reach::Files
    }

    pub fn run(&self) -> Option<JobKey> {
        Some(JobKey { scheduler: self.scheduler, name: self.caller.run_id.clone()? })
    }

    /// One host can be several nodes, and the epilog speaks only for its own.
    pub fn covers(&self, nodes: &Nodes) -> bool {
        nodes.iter().flatten().all(|node| *node == self.caller.node)
    }
}

/// Where the model knows that a call's jobs may have left something.
#[derive(Debug)]
pub struct EpilogQuery {
    pub epilog: Arc<Epilog>,
    pub cgroups: Vec<CgroupQuery>,
    pub descendants: Vec<DescendantQuery>,
    /// The reading gives up on a tree with more directories, so as not to delay the other calls.
    pub max_directories: usize,
}

#[derive(Debug)]
pub struct CgroupQuery {
    pub key: JobKey,
    pub id: String,
    /// Where the job's top directories may be.
    pub paths: Vec<CgroupPath>,
}

#[derive(Clone, Debug)]
pub struct DescendantQuery {
    pub instance: JobInstance,
    pub id: String,
    pub user: Option<Uid>,
    pub lineages: BTreeSet<Lineage>,
}

/// What was found for one call. A job that shows life is only in `sign_of_life`.
#[derive(Debug)]
pub struct EpilogReading {
    pub call: CallId,
    /// Why one of the jobs cannot be taken to have ended, if that is so.
    pub sign_of_life: Option<Refusal>,
    /// A tree had more than `max_directories`.
    pub is_huge: bool,
    pub cgroups: Vec<CgroupsLeft>,
    pub descendants: Vec<DescendantsLeft>,
}

impl EpilogReading {
    pub fn empty(call: CallId) -> Self {
        Self {
            call,
            sign_of_life: None,
            is_huge: false,
            cgroups: Vec::new(),
            descendants: Vec::new(),
        }
    }
}

#[derive(Debug)]
pub struct CgroupsLeft {
    pub job: JobTarget,
    pub processes: usize,
    /// Why this may not be the whole job.
    pub gap: Option<Doubt>,
    pub slot: SlotUse,
}

/// A hook runs in a slot whose cgroups the next job is about to use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotUse {
    NotTheCallers,
    /// It is the hook's own slot, and all its processes are older than the hook's supervisor.
    AboutToBeUsed,
    /// It is the hook's own slot, and has a process that may be the next job's.
    InUse,
}

/// A job that has left processes of its user, or files.
#[derive(Clone, Debug)]
pub struct DescendantsLeft {
    pub job: DescendantQuery,
    pub has_orphans: bool,
    pub has_containers: bool,
    pub unseen_jobs: UnseenJobs,
}

/// Whether a user can have a job here that no reading of the processes would show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnseenJobs {
    Impossible,
    /// The scheduler lists no other job here at the time of the reading.
    NoneListed,
    /// The controller would list such a job.
    AskController,
    /// The text says why there may be one.
    Possible(&'static str),
}

impl CgroupsLeft {
    pub fn is_populated(&self) -> bool {
        !self.job.trees.iter().all(Tree::is_empty)
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct EpilogReport {
    /// A line for each action that was carried out, or that is not enforced.
    pub actions: Vec<String>,
    /// A line for each action that is enforced and was not carried out.
    pub undone: Vec<String>,
    /// Why something that the job left may have been missed. These fail no call.
    #[serde(default)]
    pub warnings: Vec<String>,
}

impl EpilogReport {
    pub fn is_empty(&self) -> bool {
        self.actions.is_empty() && self.undone.is_empty()
    }

    /// Gives the report for a caller who may not learn of other users' jobs.
    pub fn without_names(self) -> Self {
        let mut hidden = Self::default();
        if !self.undone.is_empty() {
            let repairs = count(self.undone.len(), "repair was", "repairs were");
            hidden.undone.push(format!("{repairs} not carried out"));
        }
        hidden
    }
}

/// Why a call ended before all of its repairs were tried.
#[derive(Debug, thiserror::Error)]
pub enum EpilogError {
    #[error("nothing was done for {scheduler} job {id}: {reason}")]
    StillAlive { scheduler: &'static str, id: String, reason: Refusal },
    #[error("nothing more was done for {scheduler} job {id}: {reason}")]
    AliveAgain { scheduler: &'static str, id: String, reason: Refusal },
    #[error("nothing more was done for {0}: {1}")]
    Unreadable(JobKey, Doubt),
    #[error("{job} has cgroups of another node than {node}")]
    OtherNode { job: JobKey, node: String },
}

pub type EpilogAnswer = Result<EpilogReport, EpilogError>;
