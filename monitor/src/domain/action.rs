//! What the model asks the executor to do.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::controller::JobId;
use super::descent::{JobInstance, Lineage};
use super::epilog::Epilog;
use super::evidence::{JobTarget, Tree};
use super::ids::{CgroupId, ProcessId, Time, Uid};
use super::job::JobKey;
use super::leftovers::FileCreator;
use super::leftovers::by_user::Category;
use super::outcome::{Effect, Outcome, Refusal};
use super::placement::{Limits, Move};
use super::proof::job_end::EndProof;
use super::roots::CgroupRef;
use super::scheduler::Scheduler;

/// A power that the administrator can grant in `enforce`. Each has a budget of its own.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    clap::ValueEnum,
    strum::Display,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Repair {
    /// Remove the cgroups of ended jobs
    Remove,
    /// Kill what ended jobs left running, and remove their cgroups
    Kill,
    /// Put the tasks of running jobs back into their cgroups
    Reattach,
    /// Free the memory that keeps removed memory cgroups alive
    Reclaim,
    /// Kill the processes that descend from ended jobs, outside their cgroups
    KillOrphans,
    /// Kill the processes of users who have no job on this node
    KillOutside,
    /// Kill the rootless containers that descend from ended jobs
    KillContainers,
    /// Delete the tmpfs files and shared memory that ended jobs left
    Purge,
    /// Delete the IPC objects and huge pages of users who have no job and no process here
    PurgeIpc,
    /// Delete those users' entries in the directories of `scratch_paths`
    PurgeScratch,
    #[cfg(test)]
    Toy,
}

impl Repair {
    /// How many of its actions the daemon may carry out in a minute, unless the config says otherwise.
    pub fn default_budget(self) -> usize {
        match self {
            Self::Remove => 6000,
            Self::Reclaim => 6,
            _ => 10,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Action {
    pub operation: Operation,
    pub evidence: String,
    /// The call that asked for the action. The action stops when that call does.
    pub epilog: Option<Arc<Epilog>>,
}

/// The names are those of the audit log and the metrics.
#[derive(Clone, Debug, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Operation {
    Remove {
        job: JobTarget,
        /// A kill includes the removal of the cgroups that it has emptied.
        allowed_by: Repair,
    },
    /// Removes only those cgroups of an ended job that a reattachment made.
    #[strum(serialize = "remove")]
    RemoveRecreated {
        job: JobTarget,
        /// Parents come first.
        cgroups: Vec<(CgroupRef, CgroupId)>,
    },
    /// Removes a directory above jobs that no longer holds any.
    RemoveParent {
        scheduler: Scheduler,
        cgroup: CgroupRef,
        id: CgroupId,
    },
    Kill {
        job: JobTarget,
        proof: EndProof,
    },
    KillOrphans(OrphanKill),
    KillOutside(OutsideKill),
    KillContainers(OrphanKill),
    Purge(Purge),
    PurgeIpc(UserPurge),
    PurgeScratch(UserPurge),
    Reattach(Reattachment),
    Reclaim(Reclaim),
    /// Our allocator ends one of its jobs.
    Release(JobTarget),
    #[cfg(test)]
    Toy(JobTarget),
}

/// An ended job, with the evidence that its user has no other job here.
#[derive(Clone, Debug)]
pub struct EndedJob {
    pub instance: JobInstance,
    pub id: String,
    pub user: Uid,
    pub proof: EndProof,
    /// When the controllers were asked, if they then listed no job of the user.
    pub user_unlisted: Option<Time>,
}

/// Kills the processes that the kernel has in these lineages, and that run as the job's user or in that
/// user's rootless containers.
#[derive(Clone, Debug)]
pub struct OrphanKill {
    pub job: EndedJob,
    pub lineages: BTreeSet<Lineage>,
}

/// Kills these processes of a user who has no job here, and what they have started since.
#[derive(Clone, Debug)]
pub struct OutsideKill {
    pub user: Uid,
    pub user_name: String,
    pub processes: BTreeSet<ProcessId>,
    /// When the controllers were asked, and listed no job of the user.
    pub user_unlisted: Time,
}

/// Deletes all of the tmpfs files and segments that a job has made, or none.
#[derive(Clone, Debug)]
pub struct Purge {
    pub job: EndedJob,
    /// The job, and any other tasks of its array. All of them have the same user.
    pub creators: BTreeMap<JobInstance, FileCreator>,
}

/// Deletes what a user owns of one category, who has neither a job nor a process here.
#[derive(Clone, Debug)]
pub struct UserPurge {
    pub user: Uid,
    pub user_name: String,
    /// When the controllers were asked, and listed no job of the user that counts.
    pub user_unlisted: Time,
    /// What has changed within this time before that stays.
    pub keep_for: Duration,
    /// When a job of the user that waits to run again was last requeued. It may come back for any
    /// entry that is older.
    pub requeued: Option<SystemTime>,
    /// The jobs that do not count, since their epilogs have called.
    pub ended_jobs: BTreeSet<JobId>,
    /// The user's traced jobs. A segment of one of them that another job has used stays.
    pub creators: Vec<FileCreator>,
}

impl Operation {
    /// `None` for a category that has no repair.
    pub fn purge_of(category: Category, purge: UserPurge) -> Option<Self> {
        match category {
            Category::Ipc => Some(Self::PurgeIpc(purge)),
            Category::Scratch => Some(Self::PurgeScratch(purge)),
            Category::Mounts => None,
        }
    }

    pub fn as_user_purge(&self) -> Option<(Category, &UserPurge)> {
        match self {
            Self::PurgeIpc(purge) => Some((Category::Ipc, purge)),
            Self::PurgeScratch(purge) => Some((Category::Scratch, purge)),
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Reattachment {
    pub job: JobTarget,
    pub supervisor: ProcessId,
    pub moves: Vec<Move>,
    /// The limits that were recorded while the cgroups stood.
    pub limits: BTreeMap<CgroupRef, Limits>,
}

/// Reclaims memory in the nearest living ancestor of some dying memory cgroups.
#[derive(Clone, Debug)]
pub struct Reclaim {
    pub cgroup: CgroupRef,
    pub id: CgroupId,
    /// How many dying cgroups it could free.
    pub dying: usize,
    /// The jobs below the ancestor that have ended, and need no protection.
    pub ended: BTreeSet<JobKey>,
    /// A purge includes draining what its files pinned. With no repair, this finishes the
    /// allocator's releases of jobs whose pages were still dirty.
    pub allowed_by: Option<Repair>,
}

/// What an action is done to.
#[derive(Clone, Copy, Debug)]
pub enum Subject<'a> {
    Job { key: &'a JobKey, id: &'a str, trees: &'a [Tree] },
    Parent { scheduler: Scheduler, cgroup: &'a CgroupRef, id: CgroupId },
    ReclaimTarget { cgroup: &'a CgroupRef, id: CgroupId },
    User { name: &'a str },
}

impl Action {
    pub fn new(operation: Operation, evidence: impl Into<String>) -> Self {
        Self { operation, evidence: evidence.into(), epilog: None }
    }

    pub fn name(&self) -> &'static str {
        (&self.operation).into()
    }

    pub fn subject(&self) -> Subject<'_> {
        match &self.operation {
            Operation::Remove { job, .. }
            | Operation::RemoveRecreated { job, .. }
            | Operation::Kill { job, .. }
            | Operation::Reattach(Reattachment { job, .. })
            | Operation::Release(job) => job.into(),
            #[cfg(test)]
            Operation::Toy(job) => job.into(),
            Operation::KillOrphans(OrphanKill { job, .. })
            | Operation::KillContainers(OrphanKill { job, .. })
            | Operation::Purge(Purge { job, .. }) => {
                Subject::Job { key: &job.instance.job, id: &job.id, trees: &[] }
            }
            Operation::RemoveParent { scheduler, cgroup, id } => {
                Subject::Parent { scheduler: *scheduler, cgroup, id: *id }
            }
            Operation::Reclaim(Reclaim { cgroup, id, .. }) => {
                Subject::ReclaimTarget { cgroup, id: *id }
            }
            Operation::KillOutside(kill) => Subject::User { name: &kill.user_name },
            Operation::PurgeIpc(purge) | Operation::PurgeScratch(purge) => {
                Subject::User { name: &purge.user_name }
            }
        }
    }

    /// The repair whose budget the action spends.
    pub fn repair(&self) -> Option<Repair> {
        Some(match self.operation {
            Operation::Remove { .. }
            | Operation::RemoveRecreated { .. }
            | Operation::RemoveParent { .. } => Repair::Remove,
            Operation::Kill { .. } => Repair::Kill,
            Operation::KillOrphans(_) => Repair::KillOrphans,
            Operation::KillOutside(_) => Repair::KillOutside,
            Operation::KillContainers(_) => Repair::KillContainers,
            Operation::Purge(_) => Repair::Purge,
            Operation::PurgeIpc(_) => Repair::PurgeIpc,
            Operation::PurgeScratch(_) => Repair::PurgeScratch,
            Operation::Reattach(_) => Repair::Reattach,
            Operation::Reclaim(_) => Repair::Reclaim,
            Operation::Release(_) => return None,
            #[cfg(test)]
            Operation::Toy(_) => Repair::Toy,
        })
    }

    /// An action that is not enforced is a dry run.
    pub fn is_enforced(&self, enforce: &BTreeSet<Repair>) -> bool {
        let is_own_repair_enforced = self.repair().is_some_and(|repair| enforce.contains(&repair));
        match &self.operation {
            // The allocator's callers asked for its cleanup.
            Operation::Release(_) | Operation::Reclaim(Reclaim { allowed_by: None, .. }) => true,
            Operation::RemoveRecreated { .. } => enforce.contains(&Repair::Reattach),
            Operation::Remove { allowed_by, .. }
            | Operation::Reclaim(Reclaim { allowed_by: Some(allowed_by), .. }) => {
                is_own_repair_enforced || enforce.contains(allowed_by)
            }
            _ => is_own_repair_enforced,
        }
    }

    /// The cgroups that the action works on.
    pub fn cgroups(&self) -> Vec<(&CgroupRef, CgroupId)> {
        match &self.operation {
            Operation::RemoveRecreated { cgroups, .. } => {
                cgroups.iter().map(|(cgroup, id)| (cgroup, *id)).collect()
            }
            _ => self.subject().cgroups(),
        }
    }

    /// Says in one line what came of the action.
    pub fn describe(&self, outcome: &Outcome) -> String {
        let (verb, past) = match self.operation {
            Operation::Remove { .. } | Operation::RemoveParent { .. } => ("remove", "removed"),
            Operation::RemoveRecreated { .. } => {
                ("remove the recreated cgroups of", "removed the recreated cgroups of")
            }
            Operation::Kill { .. } => ("kill", "killed"),
            Operation::KillOrphans(_) => ("kill the orphans of", "killed the orphans of"),
            Operation::KillOutside(_) => ("kill the processes of", "killed the processes of"),
            Operation::Purge(_) => ("purge the memory of", "purged the memory of"),
            Operation::KillContainers(_) => ("kill the containers of", "killed the containers of"),
            Operation::PurgeIpc(_) => ("purge the IPC objects of", "purged the IPC objects of"),
            Operation::PurgeScratch(_) => {
                ("purge the scratch files of", "purged the scratch files of")
            }
            Operation::Release(_) => ("release", "released"),
            Operation::Reattach(_) => ("reattach", "reattached"),
            Operation::Reclaim(_) => ("reclaim in", "reclaimed in"),
            #[cfg(test)]
            Operation::Toy(_) => ("play with", "played with"),
        };
        let (subject, evidence) = (self.subject(), &self.evidence);
        match outcome.reason() {
            Some(reason) if matches!(outcome, Outcome::Signalled(_)) => {
                format!("signalled {subject}, but {reason}")
            }
            Some(reason) => format!("did not {verb} {subject}: {reason}"),
            None if *outcome == Outcome::DryRun => format!("would {verb} {subject}: {evidence}"),
            None => format!("{past} {subject}: {evidence}"),
        }
    }
}

impl<'a> From<&'a JobTarget> for Subject<'a> {
    fn from(JobTarget { key, id, trees }: &'a JobTarget) -> Self {
        Self::Job { key, id, trees }
    }
}

impl<'a> Subject<'a> {
    pub fn job(self) -> Option<&'a JobKey> {
        if let Self::Job { key, .. } = self { Some(key) } else { None }
    }

    pub fn id(self) -> Option<&'a str> {
        if let Self::Job { id, .. } = self { Some(id) } else { None }
    }

    pub fn scheduler(self) -> Option<Scheduler> {
        match self {
            Self::Job { key, .. } => Some(key.scheduler),
            Self::Parent { scheduler, .. } => Some(scheduler),
            Self::ReclaimTarget { .. } | Self::User { .. } => None,
        }
    }

    pub fn cgroups(self) -> Vec<(&'a CgroupRef, CgroupId)> {
        match self {
            Self::Job { trees, .. } => trees.iter().map(|tree| (&tree.cgroup, tree.id)).collect(),
            Self::Parent { cgroup, id, .. } | Self::ReclaimTarget { cgroup, id } => {
                vec![(cgroup, id)]
            }
            Self::User { .. } => Vec::new(),
        }
    }
}

impl fmt::Display for Subject<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Job { key, id, .. } => write!(f, "{} job {id}", key.scheduler.name),
            Self::ReclaimTarget { cgroup, .. } => cgroup.path.fmt(f),
            Self::User { name } => write!(f, "user {name}"),
            Self::Parent { cgroup, .. } => {
                write!(f, "{} in hierarchy {}", cgroup.path, cgroup.hierarchy.0)
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct ActionResult {
    pub action: Action,
    pub outcome: Outcome,
    pub effect: Effect,
}

impl ActionResult {
    pub fn unchanged(action: Action, outcome: Outcome) -> Self {
        Self { action, outcome, effect: Effect::default() }
    }

    /// Whether the action counts against its budget. A failure does, so that it cannot repeat without
    /// end. A reclaim always does, since it is costly even when it frees nothing.
    pub fn uses_budget(&self) -> bool {
        self.effect.changed
            || matches!(self.outcome, Outcome::Done | Outcome::Failed(_))
            || matches!(self.action.operation, Operation::Reclaim(_))
    }

    /// Whether the action was making progress, and had more to do than fits into the life of one proof.
    pub fn outlasted_proof(&self) -> bool {
        self.effect.changed && self.outcome == Refusal::ProofExpired.into()
    }

    pub fn describe(&self) -> String {
        let rest = if self.outlasted_proof() {
            "; part is done, and the rest needs a new proof"
        } else {
            ""
        };
        self.action.describe(&self.outcome) + rest
    }
}
