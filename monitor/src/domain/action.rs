//! What the model asks the executor to do, and what can come of it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::evidence::Tree;
use super::ids::{CgroupId, ProcessId, Time};
use super::job::{JobKey, Scheduler};
use super::layout::{Role, classify};
use super::placement::{Limits, Move};
use super::roots::Place;

/// What the administrator can allow, one by one.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Repair {
    /// Remove the cgroups of ended jobs
    Remove,
    /// Kill what ended jobs left running, and remove their cgroups
    Kill,
    /// Put the tasks of running jobs back into their cgroups
    Reattach,
    /// Free the memory that keeps removed memory cgroups alive
    Reclaim,
}

impl Repair {
    pub const NAMED: [(Self, &str); 4] = [
        (Self::Remove, "remove"),
        (Self::Kill, "kill"),
        (Self::Reattach, "reattach"),
        (Self::Reclaim, "reclaim"),
    ];
}

#[derive(Clone, Debug)]
pub struct Action {
    pub subject: Subject,
    pub deed: Deed,
    pub evidence: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    Job {
        key: JobKey,
        id: String,
        trees: Vec<Tree>,
    },
    /// An empty `uid_N`.
    Parent {
        place: Place,
        id: CgroupId,
    },
    /// The nearest living ancestor of some dying memory cgroups.
    Refuge {
        place: Place,
        id: CgroupId,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Deed {
    /// The repair that it falls under: a kill includes removing the cgroups that it emptied.
    Remove {
        under: Repair,
    },
    /// Removes only these cgroups of an ended job, which a reattachment made. Parents come first.
    RemoveRecreated(Vec<(Place, CgroupId)>),

    Reattach {
        supervisor: ProcessId,
        moves: Vec<Move>,
        limits: BTreeMap<Place, Limits>,
    },
    Kill {
        proof_expires: Time,
    },
    /// Our allocator ends one of its jobs.
    Release,
    Reclaim {
        /// The jobs below the refuge that have ended, and need no protection.
        ended: BTreeSet<JobKey>,
        /// In our own tree, this finishes releases whose pages were still dirty.
        as_allocator: bool,
    },
}

impl Action {
    /// Every value of [`Self::name`].
    pub const NAMES: [&str; 6] =
        ["remove", "remove_parent", "kill", "reattach", "reclaim", "release"];

    pub fn name(&self) -> &'static str {
        match (&self.deed, &self.subject) {
            (Deed::Remove { .. }, Subject::Job { .. }) | (Deed::RemoveRecreated(_), _) => "remove",
            (Deed::Remove { .. }, _) => "remove_parent",
            (Deed::Kill { .. }, _) => "kill",
            (Deed::Release, _) => "release",
            (Deed::Reattach { .. }, _) => "reattach",
            (Deed::Reclaim { .. }, _) => "reclaim",
        }
    }

    /// The cgroups that it acts on.
    pub fn cgroups(&self) -> Vec<(&Place, CgroupId)> {
        match &self.deed {
            Deed::RemoveRecreated(made) => made.iter().map(|(place, id)| (place, *id)).collect(),
            _ => self.subject.cgroups(),
        }
    }

    /// One line that says what came of it.
    pub fn describe(&self, outcome: &Outcome) -> String {
        let (verb, past) = match self.deed {
            Deed::Remove { .. } => ("remove", "removed"),
            Deed::RemoveRecreated(_) => {
                ("remove the recreated cgroups of", "removed the recreated cgroups of")
            }
            Deed::Kill { .. } => ("kill", "killed"),
            Deed::Release => ("release", "released"),
            Deed::Reattach { .. } => ("reattach", "reattached"),
            Deed::Reclaim { .. } => ("reclaim in", "reclaimed in"),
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
        let ours = |place: &Place| classify(&place.path) == Some(Role::Base(Scheduler::Cgsteward));
        match (&self.deed, &self.subject) {
            (Deed::Remove { under }, _) => {
                enforce.contains(under) || enforce.contains(&Repair::Remove)
            }
            (Deed::Kill { .. }, _) => enforce.contains(&Repair::Kill),
            (Deed::Reattach { .. } | Deed::RemoveRecreated(_), _) => {
                enforce.contains(&Repair::Reattach)
            }
            (Deed::Reclaim { as_allocator: true, .. }, Subject::Refuge { place, .. })
                if ours(place) =>
            {
                true
            }
            (Deed::Reclaim { .. }, _) => enforce.contains(&Repair::Reclaim),
            // The allocator's callers asked for its cleanup.
            (Deed::Release, _) => true,
        }
    }
}

impl Subject {
    pub fn job(&self) -> Option<&JobKey> {
        match self {
            Self::Job { key, .. } => Some(key),
            Self::Parent { .. } | Self::Refuge { .. } => None,
        }
    }

    pub fn scheduler(&self) -> Option<Scheduler> {
        match self {
            Self::Job { key, .. } => Some(key.scheduler()),
            Self::Parent { .. } => Some(Scheduler::Slurm),
            Self::Refuge { .. } => None,
        }
    }

    pub fn id(&self) -> Option<&str> {
        match self {
            Self::Job { id, .. } => Some(id),
            Self::Parent { .. } | Self::Refuge { .. } => None,
        }
    }

    pub fn cgroups(&self) -> Vec<(&Place, CgroupId)> {
        match self {
            Self::Job { trees, .. } => trees.iter().map(|tree| (&tree.place, tree.id)).collect(),
            Self::Parent { place, id } | Self::Refuge { place, id } => vec![(place, *id)],
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Job { key, id, .. } => write!(f, "{} job {id}", key.scheduler().name()),
            Self::Refuge { place, .. } => place.path.fmt(f),
            Self::Parent { place, .. } => {
                write!(f, "{} in hierarchy {}", place.path, place.hierarchy.0)
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// The repair is not enforced, so nothing was changed.
    DryRun,
    /// A kill's signals were sent, and some of its processes are still there.
    Signalled(String),
    /// Not now: the kernel said EBUSY, the turn was over, or cgsteward is stopping.
    Busy(String),
    /// Another process holds the scheduler's lock on this directory.
    Locked(Place, String),
    /// The last check before acting did not bear the evidence out.
    Refused(String),
    Failed(String),
}

impl Outcome {
    /// The values of [`Self::name`] that any action can have.
    pub const NAMES: [&str; 5] = ["done", "dry_run", "busy", "refused", "failed"];

    pub fn name(&self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::DryRun => "dry_run",
            Self::Signalled(_) => "signalled",
            Self::Busy(_) | Self::Locked(..) => "busy",
            Self::Refused(_) => "refused",
            Self::Failed(_) => "failed",
        }
    }

    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Done | Self::DryRun => None,
            Self::Signalled(reason)
            | Self::Busy(reason)
            | Self::Locked(_, reason)
            | Self::Refused(reason)
            | Self::Failed(reason) => Some(reason),
        }
    }
}

/// What an action changed, whatever its outcome: one can be refused when it is half done.
#[derive(Clone, Debug, Default)]
pub struct Effect {
    pub changed: bool,
    /// The cgroups that it made and left standing, parents first.
    pub made: Vec<(Place, CgroupId)>,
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

    /// Whether it counts against its budget. A failure does, so that it cannot repeat without end.
    pub fn is_charged(&self) -> bool {
        self.effect.changed || matches!(self.outcome, Outcome::Done | Outcome::Failed(_))
    }

    pub fn describe(&self) -> String {
        self.action.describe(&self.outcome)
    }
}
