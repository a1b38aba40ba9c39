//! What can come of an action, with each reason in words for the log and the user.

use std::fmt::Display;

use thiserror::Error;

use super::evidence::Process;
use super::ids::{CgroupId, Pid};
use super::job::JobKey;
use super::layout::{LockId, REPORT_ONLY};
use super::leftovers::Kept;
use super::path::CgroupPath;
use super::repairs::Targets;
use super::roots::CgroupRef;
use super::supervisors::Doubt;
use super::text::{bytes, count, list};

/// A cgroup's directory as `Roots::show` gives it.
type Directory = String;

#[derive(Clone, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Done,
    /// The repair is not enforced, so nothing was changed.
    DryRun,
    /// A kill's signals were sent, and these processes are still there.
    Signalled(Vec<Process>),
    /// The action may work later.
    Busy(Busy),
    /// The last check before acting did not bear the evidence out.
    Refused(Refusal),
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq, Eq, Error)]
pub enum Busy {
    #[error("cgsteward is stopping")]
    Stopping,
    #[error("another process holds the lock on {path}{holder}")]
    Locked {
        lock: LockId,
        /// The directory or the file, escaped.
        path: String,
        holder: LockHolder,
    },
    /// The kernel said EBUSY.
    #[error(transparent)]
    Kernel(Failure),
    #[error("reading /proc would keep launches waiting for the lock")]
    SlowProc,
    #[error("it has too many processes for one attempt")]
    TooManyProcesses,
    #[error("it has too many cgroups for one attempt")]
    TooManyCgroups,
    #[error("a cgroup was made in {0} during its removal")]
    NewCgroup(String),
    #[error(
        "process {0} is exiting, the kernel does not say in which cgroup, and rmdir could wait for it"
    )]
    UnlistedTask(Pid),
    #[error("its processes outlive SIGKILL, so it keeps its resources")]
    OutlivedKill,
    #[error("another reclaim is under way")]
    AnotherReclaim,
    /// Reclaim would evict the cache of what is `living`.
    #[error("it waits for {living} to end, since {reason}, and {lack}")]
    Unprotectable {
        living: String,
        reason: Unprotectable,
        /// Why the files that pin the dying cgroups cannot be found either.
        lack: String,
    },
    #[error("it stopped early: {0}")]
    ReclaimStopped(ReclaimStop),
}

/// The text ends a sentence about the lock.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
pub enum LockHolder {
    #[error(": pid {0}")]
    Process(Box<Process>),
    /// The process that took the lock has ended, and a child has inherited it.
    #[error(": a child of pid {0}, which has ended")]
    ChildOf(Pid),
    #[error("")]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Error)]
pub enum Unprotectable {
    #[error("cgroup v1 cannot protect a cache from reclaim")]
    CgroupV1,
    #[error("there are too many cgroups to protect")]
    TooManyCgroups,
    #[error("a cgroup was made in {0} during its removal")]
    NewCgroup(String),
    #[error(
        "{path} has a memory limit that protection could turn into an OOM kill{}",
        if *needs_recursiveprot { ", and the mount lacks memory_recursiveprot" } else { "" }
    )]
    Limit { path: CgroupPath, needs_recursiveprot: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
pub enum ReclaimStop {
    #[error("cgsteward is stopping")]
    Stopping,
    #[error("a job came or went below it")]
    JobCameOrWent,
    #[error("its time was up")]
    TimeUp,
    #[error("a filesystem did not answer in time")]
    SlowFilesystem,
}

#[derive(Clone, Debug, PartialEq, Eq, Error)]
pub enum Refusal {
    #[error("it had already gone")]
    Gone,
    #[error("{0} is not in a cgroup root")]
    OutsideRoots(Directory),
    #[error("{0} was made anew")]
    Recreated(Directory),
    #[error("{0} has a process")]
    HasProcess(Directory),
    #[error("{0} has a new cgroup")]
    HasNewCgroup(Directory),
    #[error("{0} holds a cgroup that is not ours")]
    HasForeignCgroup(Directory),
    #[error("{program} {pid} is alive")]
    SupervisorAlive { program: &'static str, pid: Pid },
    /// The text is the driver's evidence.
    #[error("{0}")]
    JobActive(String),
    #[error("{0}")]
    Unknown(Doubt),
    #[error("{}", REPORT_ONLY)]
    UnknownLock,
    #[error("the proof that it has ended is too old")]
    ProofExpired,
    #[error("its epilog has ended or timed out")]
    EpilogOver,
    #[error(
        "this kernel has no pidfd_send_signal, and a signal to a bare pid could reach another process"
    )]
    CannotSignal,
    #[error("it had no process left to signal")]
    NoProcessLeft,
    #[error("it had nothing left that may be deleted")]
    NoFileLeft,
    #[error("all that the job left stays, since {0}")]
    Kept(Kept),
    #[error("all of it stays, since {0}")]
    UserKept(Kept),
    #[error("it is not known which files are in use: {0}")]
    UseUnknown(String),
    #[error("its files or segments changed meanwhile")]
    FilesChanged,
    /// A crash ended a purge before it was committed.
    #[error("the daemon ended before its last check, so the files were put back")]
    CutShort,
    #[error(transparent)]
    UserMayHaveJob(#[from] PossibleJob),
    /// One process keeps its whole job from being killed.
    #[error("{}", .1.describe(.0))]
    Spared(Box<Process>, Exemption),
    #[error("its supervisor has gone")]
    SupervisorGone,
    #[error("its tasks had ended or moved meanwhile")]
    NoTaskLeft,
    #[error("{0} is not the job's")]
    NotTheJobs(Directory),
    #[error("{0} is frozen")]
    Frozen(Directory),
    #[error("its {} would not fit the limit of {}", bytes(*needed), bytes(*limit))]
    WouldNotFit { needed: u64, limit: u64 },
    #[error("{0} is missing, and its limits are not known")]
    LimitsNotRecorded(Directory),
    #[error("the limits of {top} are not known: {error}")]
    LimitsNotReported { top: Directory, error: String },
    #[error(
        "the limits of {0} are not known: those that it has are not the slot's, and may be an earlier job's"
    )]
    LimitsOfEarlierJob(Directory),
    #[error("it is not known which step its tasks belong to")]
    StepUnknown,
}

/// Why a user has, or may have, a job on this node.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
pub enum PossibleJob {
    #[error("{}", match process {
        Some(pid) => format!("the user's process {pid} is in a job"),
        None => format!("{job} is the same user's"),
    })]
    Own { job: JobKey, process: Option<Pid> },
    #[error("the owner of {0} is unknown, and may be the same user")]
    Anonymous(JobKey),
    #[error("the controller lists a job of the same user")]
    Listed,
    #[error("the {name} of the user's job {job} is running")]
    Script { name: &'static str, job: String },
    /// Some job may be alive unseen.
    #[error("{0}")]
    Unseen(Doubt),
}

/// Why a process in an ended job's cgroups is never signalled.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Exemption {
    InitOrOurselves,
    SchedulerDaemon,
    User,
    /// Its user may be an exempt one whose name cannot be looked up.
    UnresolvedUser,
    /// The path is escaped.
    Executable(String),
    AlsoIn(CgroupPath),
}

impl Exemption {
    fn describe(&self, process: &Process) -> String {
        match self {
            Self::InitOrOurselves => format!("{process} is not the job's"),
            Self::SchedulerDaemon => format!("{process} is one of the scheduler's daemons"),
            Self::User => format!("the user of {process} is exempt"),
            Self::UnresolvedUser => {
                format!("the user of {process} may be an exempt one that cannot be looked up")
            }
            Self::Executable(path) => format!("{process} runs {path}, which is exempt"),
            Self::AlsoIn(top) => format!("{process} is also in {top}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[error("cannot {operation} {object}: {error}")]
pub struct Failure {
    pub operation: &'static str,
    /// The text is escaped.
    pub object: String,
    pub error: String,
}

impl Failure {
    pub const WRITE_AUDIT_LOG: &str = "write the audit log";
}

impl Outcome {
    pub fn failed(operation: &'static str, object: impl Display, error: impl Display) -> Self {
        Self::Failed(Failure { operation, object: object.to_string(), error: format!("{error:#}") })
    }

    pub fn name(&self) -> &'static str {
        self.into()
    }

    /// Whether the action was tried and did not get through.
    pub fn was_unsuccessful(&self) -> bool {
        matches!(self, Self::Busy(_) | Self::Refused(_) | Self::Failed(_))
    }

    pub fn reason(&self) -> Option<String> {
        match self {
            Self::Done | Self::DryRun => None,
            Self::Signalled(left) => Some(format!(
                "{} still there: {}",
                count(left.len(), "process is", "processes are"),
                list(left.iter().take(2), left.len())
            )),
            Self::Busy(reason) => Some(reason.to_string()),
            Self::Refused(reason) => Some(reason.to_string()),
            Self::Failed(reason) => Some(reason.to_string()),
        }
    }
}

impl From<Busy> for Outcome {
    fn from(reason: Busy) -> Self {
        Self::Busy(reason)
    }
}

impl From<Refusal> for Outcome {
    fn from(reason: Refusal) -> Self {
        Self::Refused(reason)
    }
}

/// What an action changed, whatever its outcome: an action can be refused when it is half done.
#[derive(Clone, Debug, Default)]
pub struct Effect {
    pub changed: bool,
    /// The cgroups that the action made and left standing, parents first.
    pub made: Vec<(CgroupRef, CgroupId)>,
    /// How many of its subject's trees it removed itself. Another may have been renamed or replaced.
    pub removed_trees: usize,
    /// What the last check found for a kill, a purge or a reattachment to do, also in a dry run.
    pub targets: Option<Box<Targets>>,
}
