//! What the model asks the executor to do.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::descent::Lineage;
use super::evidence::Tree;
use super::ids::{CgroupId, ProcessId, Time, Uid};
use super::job::JobKey;
use super::leftovers::FileCreator;
use super::outcome::Outcome;
use super::placement::{Limits, Move};
use super::roots::CgroupRef;
use super::scheduler::Scheduler;

/// What the administrator can allow, one by one.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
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
    /// Delete the tmpfs files and shared memory that ended jobs left
    Purge,
}

impl Repair {
    pub const NAMED: [(Self, &str); 7] = [
        (Self::Remove, "remove"),
        (Self::Kill, "kill"),
        (Self::Reattach, "reattach"),
        (Self::Reclaim, "reclaim"),
        (Self::KillOrphans, "kill_orphans"),
        (Self::KillOutside, "kill_outside"),
        (Self::Purge, "purge"),
    ];
}

#[derive(Clone, Debug)]
pub struct Action {
    pub subject: Subject,
    pub kind: ActionKind,
    pub evidence: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    Job {
        key: JobKey,
        id: String,
        trees: Vec<Tree>,
    },
    /// A directory above jobs that no longer holds any.
    Parent {
        scheduler: Scheduler,
        cgroup: CgroupRef,
        id: CgroupId,
    },
    /// The nearest living ancestor of some dying memory cgroups.
    ReclaimTarget {
        cgroup: CgroupRef,
        id: CgroupId,
    },
    User {
        uid: Uid,
        name: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ActionKind {
    /// The repair that it falls under: a kill includes removing the cgroups that it emptied.
    Remove {
        allowed_by: Repair,
    },
    /// Removes only these cgroups of an ended job, which a reattachment made. Parents come first.
    RemoveRecreated(Vec<(CgroupRef, CgroupId)>),

    Reattach {
        supervisor: ProcessId,
        moves: Vec<Move>,
        limits: BTreeMap<CgroupRef, Limits>,
    },
    Kill {
        proof_expires: Time,
    },
    /// Kills the processes that the kernel has in these lineages, and that run as the job's user.
    KillOrphans {
        proof_expires: Time,
        user: Uid,
        lineages: BTreeSet<Lineage>,
        /// When the controllers were asked, if they then listed no job of the user.
        user_unlisted: Option<Time>,
    },
    /// Kills these processes, and what they have started since.
    KillOutside {
        proof_expires: Time,
        processes: BTreeSet<ProcessId>,
        user_unlisted: Time,
    },
    /// Deletes all of the tmpfs files and segments that these lineages have made, or none.
    Purge {
        proof_expires: Time,
        /// The job, and any other tasks of its array. All of them have the same user.
        creators: Vec<FileCreator>,
        /// Only where jobs go by the name of their slot.
        supervisor: Option<ProcessId>,
        /// When the controllers were asked, if they then listed no job of the user.
        user_unlisted: Option<Time>,
    },
    /// Our allocator ends one of its jobs.
    Release,
    Reclaim {
        /// The jobs below the target that have ended, and need no protection.
        ended: BTreeSet<JobKey>,
        /// The repair that it falls under: a purge includes draining what its files pinned. With
        /// none, it finishes the allocator's releases of jobs whose pages were still dirty.
        allowed_by: Option<Repair>,
    },
}

impl Action {
    /// Every value of [`Self::name`].
    pub const NAMES: [&str; 9] = [
        "remove",
        "remove_parent",
        "kill",
        "kill_orphans",
        "kill_outside",
        "purge",
        "reattach",
        "reclaim",
        "release",
    ];

    pub fn name(&self) -> &'static str {
        match (&self.kind, &self.subject) {
            (ActionKind::Remove { .. }, Subject::Job { .. })
            | (ActionKind::RemoveRecreated(_), _) => "remove",
            (ActionKind::Remove { .. }, _) => "remove_parent",
            (ActionKind::Kill { .. }, _) => "kill",
            (ActionKind::KillOrphans { .. }, _) => "kill_orphans",
            (ActionKind::KillOutside { .. }, _) => "kill_outside",
            (ActionKind::Purge { .. }, _) => "purge",
            (ActionKind::Release, _) => "release",
            (ActionKind::Reattach { .. }, _) => "reattach",
            (ActionKind::Reclaim { .. }, _) => "reclaim",
        }
    }

    /// The repair whose budget it spends.
    pub fn repair(&self) -> Option<Repair> {
        Some(match self.kind {
            ActionKind::Remove { .. } | ActionKind::RemoveRecreated(_) => Repair::Remove,
            ActionKind::Kill { .. } => Repair::Kill,
            ActionKind::KillOrphans { .. } => Repair::KillOrphans,
            ActionKind::KillOutside { .. } => Repair::KillOutside,
            ActionKind::Reattach { .. } => Repair::Reattach,
            ActionKind::Reclaim { .. } => Repair::Reclaim,
            ActionKind::Purge { .. } => Repair::Purge,
            ActionKind::Release => return None,
        })
    }

    /// The cgroups that it acts on.
    pub fn cgroups(&self) -> Vec<(&CgroupRef, CgroupId)> {
        match &self.kind {
            ActionKind::RemoveRecreated(made) => {
                made.iter().map(|(cgroup, id)| (cgroup, *id)).collect()
            }
            _ => self.subject.cgroups(),
        }
    }

    /// One line that says what came of it.
    pub fn describe(&self, outcome: &Outcome) -> String {
        let (verb, past) = match self.kind {
            ActionKind::Remove { .. } => ("remove", "removed"),
            ActionKind::RemoveRecreated(_) => {
                ("remove the recreated cgroups of", "removed the recreated cgroups of")
            }
            ActionKind::Kill { .. } => ("kill", "killed"),
            ActionKind::KillOrphans { .. } => ("kill the orphans of", "killed the orphans of"),
            ActionKind::KillOutside { .. } => ("kill the processes of", "killed the processes of"),
            ActionKind::Purge { .. } => ("purge the memory of", "purged the memory of"),
            ActionKind::Release => ("release", "released"),
            ActionKind::Reattach { .. } => ("reattach", "reattached"),
            ActionKind::Reclaim { .. } => ("reclaim in", "reclaimed in"),
        };
        let Self { subject, evidence, .. } = self;
        match outcome.reason() {
            Some(reason) if matches!(outcome, Outcome::Signalled(_)) => {
                format!("signalled {subject}, but {reason}")
            }
            Some(reason) => format!("did not {verb} {subject}: {reason}"),
            None if *outcome == Outcome::DryRun => format!("would {verb} {subject}: {evidence}"),
            None => format!("{past} {subject}: {evidence}"),
        }
    }

    /// If not, it is a dry run.
    pub fn is_enforced(&self, enforce: &BTreeSet<Repair>) -> bool {
        match &self.kind {
            ActionKind::Remove { allowed_by } => {
                enforce.contains(allowed_by) || enforce.contains(&Repair::Remove)
            }
            ActionKind::Kill { .. } => enforce.contains(&Repair::Kill),
            ActionKind::KillOrphans { .. } => enforce.contains(&Repair::KillOrphans),
            ActionKind::KillOutside { .. } => enforce.contains(&Repair::KillOutside),
            ActionKind::Reattach { .. } | ActionKind::RemoveRecreated(_) => {
                enforce.contains(&Repair::Reattach)
            }
            // The allocator's callers asked for its cleanup.
            ActionKind::Release | ActionKind::Reclaim { allowed_by: None, .. } => true,
            ActionKind::Reclaim { allowed_by: Some(repair), .. } => {
                enforce.contains(repair) || enforce.contains(&Repair::Reclaim)
            }
            ActionKind::Purge { .. } => enforce.contains(&Repair::Purge),
        }
    }
}

impl Subject {
    pub fn job(&self) -> Option<&JobKey> {
        match self {
            Self::Job { key, .. } => Some(key),
            Self::Parent { .. } | Self::ReclaimTarget { .. } | Self::User { .. } => None,
        }
    }

    pub fn scheduler(&self) -> Option<Scheduler> {
        match self {
            Self::Job { key, .. } => Some(key.scheduler),
            Self::Parent { scheduler, .. } => Some(*scheduler),
            Self::ReclaimTarget { .. } | Self::User { .. } => None,
        }
    }

    pub fn id(&self) -> Option<&str> {
        match self {
            Self::Job { id, .. } => Some(id),
            Self::Parent { .. } | Self::ReclaimTarget { .. } | Self::User { .. } => None,
        }
    }

    pub fn cgroups(&self) -> Vec<(&CgroupRef, CgroupId)> {
        match self {
            Self::Job { trees, .. } => trees.iter().map(|tree| (&tree.cgroup, tree.id)).collect(),
            Self::Parent { cgroup, id, .. } | Self::ReclaimTarget { cgroup, id } => {
                vec![(cgroup, *id)]
            }
            Self::User { .. } => Vec::new(),
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Job { key, id, .. } => write!(f, "{} job {id}", key.scheduler.name),
            Self::ReclaimTarget { cgroup, .. } => cgroup.path.fmt(f),
            Self::User { name, .. } => write!(f, "user {name}"),
            Self::Parent { cgroup, .. } => {
                write!(f, "{} in hierarchy {}", cgroup.path, cgroup.hierarchy.0)
            }
        }
    }
}
