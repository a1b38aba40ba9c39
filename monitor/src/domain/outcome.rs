//! What can come of an action. `Display` puts each reason into words, for the log and the user.

use std::fmt::{self, Display, Formatter};

use super::action::Action;
use super::evidence::Process;
use super::ids::{CgroupId, Pid};
use super::job::JobKey;
use super::layout::{LockId, REPORT_ONLY};
use super::leftovers::Kept;
use super::path::CgroupPath;
use super::roots::CgroupRef;
use super::supervisors::Doubt;
use super::text::{bytes, count, list};

/// A cgroup's directory as `Roots::show` gives it.
type Directory = String;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// The repair is not enforced, so nothing was changed.
    DryRun,
    /// A kill's signals were sent, and these processes are still there.
    Signalled(Vec<Process>),
    /// It may work later.
    Busy(Busy),
    /// The last check before acting did not bear the evidence out.
    Refused(Refusal),
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Busy {
    Stopping,
    /// Another process holds the scheduler's lock.
    Locked {
        lock: LockId,
        /// The directory or the file, escaped.
        path: String,
        holder: LockHolder,
    },
    /// The kernel said EBUSY.
    Kernel(Failure),
    SlowProc,
    TooManyProcesses,
    TooManyCgroups,
    UnlistedTask(Pid),
    OutlivedKill,
    AnotherReclaim,
    /// Reclaim would evict the cache of what is named here.
    Unprotectable {
        living: String,
        reason: Unprotectable,
        /// Why the files that pin the dying cgroups cannot be found either.
        lack: String,
    },
    ReclaimStopped(ReclaimStop),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LockHolder {
    Process(Box<Process>),
    /// The process that took the lock has ended, and a child has inherited it.
    ChildOf(Pid),
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unprotectable {
    CgroupV1,
    TooManyCgroups,
    Limit { path: CgroupPath, needs_recursiveprot: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReclaimStop {
    Stopping,
    JobCameOrWent,
    TimeUp,
    SlowFilesystem,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The action is not of the kind that its task carries out.
    WrongKind,
    Gone,
    OutsideRoots(Directory),
    Recreated(Directory),
    HasProcess(Directory),
    HasNewCgroup(Directory),
    HasForeignCgroup(Directory),
    SupervisorAlive {
        program: &'static str,
        pid: Pid,
    },
    /// With its driver's evidence.
    JobActive(String),
    Unknown(Doubt),
    UnknownLock,
    ProofExpired,
    EpilogOver,
    /// The kernel has only `kill`, which could reach a later process with the same pid.
    CannotSignal,
    NoProcessLeft,
    NoFileLeft,
    Kept(Kept),
    FilesChanged,
    /// A crash ended a purge before it was committed.
    CutShort,
    /// This job may be the user's.
    AnonymousJob(JobKey),
    /// This process of the user is a job's.
    UserHasJob(Pid),
    Spared(Box<Process>, Exemption),
    SupervisorGone,
    NoTaskLeft,
    NotTheJobs(Directory),
    Frozen(Directory),
    WouldNotFit {
        needed: u64,
        limit: u64,
    },
    LimitsNotRecorded(Directory),
    LimitsNotReported {
        top: Directory,
        error: String,
    },
    LimitsOfEarlierJob(Directory),
    StepUnknown,
}

/// Why a process keeps its whole job from being killed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Exemption {
    InitOrOurselves,
    SchedulerDaemon,
    User,
    /// Its user may be an exempt one whose name cannot be looked up.
    UnresolvedUser,
    /// Escaped.
    Executable(String),
    AlsoIn(CgroupPath),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub operation: &'static str,
    /// Escaped.
    pub object: String,
    pub error: String,
}

impl Outcome {
    /// The values of [`Self::name`] that any action can have.
    pub const NAMES: [&str; 5] = ["done", "dry_run", "busy", "refused", "failed"];

    pub fn failed(operation: &'static str, object: impl Display, error: impl Display) -> Self {
        Self::Failed(Failure { operation, object: object.to_string(), error: error.to_string() })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::DryRun => "dry_run",
            Self::Signalled(_) => "signalled",
            Self::Busy(_) => "busy",
            Self::Refused(_) => "refused",
            Self::Failed(_) => "failed",
        }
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

impl Display for Failure {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "cannot {} {}: {}", self.operation, self.object, self.error)
    }
}

impl Display for Busy {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stopping => write!(f, "cgsteward is stopping"),
            Self::Locked { path, holder, .. } => {
                write!(f, "another process holds the lock on {path}")?;
                match holder {
                    LockHolder::Process(process) => write!(f, ": pid {process}"),
                    LockHolder::ChildOf(pid) => {
                        write!(f, ": a child of pid {pid}, which has ended")
                    }
                    LockHolder::Unknown => Ok(()),
                }
            }
            Self::Kernel(failure) => failure.fmt(f),
            Self::SlowProc => write!(f, "reading /proc would keep launches waiting for the lock"),
            Self::TooManyProcesses => write!(f, "it has too many processes for one attempt"),
            Self::TooManyCgroups => write!(f, "it has too many cgroups for one attempt"),
            Self::UnlistedTask(pid) => write!(
                f,
                "process {pid} is exiting, the kernel does not say in which cgroup, and rmdir could wait for it"
            ),
            Self::OutlivedKill => {
                write!(f, "its processes outlive SIGKILL, so it keeps its resources")
            }
            Self::AnotherReclaim => write!(f, "another reclaim is under way"),
            Self::Unprotectable { living, reason, lack } => {
                write!(f, "it waits for {living} to end, since {reason}, and {lack}")
            }
            Self::ReclaimStopped(reason) => write!(
                f,
                "it stopped early: {}",
                match reason {
                    ReclaimStop::Stopping => "cgsteward is stopping",
                    ReclaimStop::JobCameOrWent => "a job came or went below it",
                    ReclaimStop::TimeUp => "its time was up",
                    ReclaimStop::SlowFilesystem => "a filesystem did not answer in time",
                }
            ),
        }
    }
}

impl Display for Unprotectable {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::CgroupV1 => write!(f, "cgroup v1 cannot protect a cache from reclaim"),
            Self::TooManyCgroups => write!(f, "there are too many cgroups to protect"),
            Self::Limit { path, needs_recursiveprot } => {
                let hint = if *needs_recursiveprot {
                    ", and the mount lacks memory_recursiveprot"
                } else {
                    ""
                };
                write!(
                    f,
                    "{path} has a memory limit that protection could turn into an OOM kill{hint}"
                )
            }
        }
    }
}

impl Display for Refusal {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::WrongKind => write!(f, "it was handed to the wrong repair"),
            Self::Gone => write!(f, "it had already gone"),
            Self::OutsideRoots(dir) => write!(f, "{dir} is not in a cgroup root"),
            Self::Recreated(dir) => write!(f, "{dir} was made anew"),
            Self::HasProcess(dir) => write!(f, "{dir} has a process"),
            Self::HasNewCgroup(dir) => write!(f, "{dir} has a new cgroup"),
            Self::HasForeignCgroup(dir) => write!(f, "{dir} holds a cgroup that is not ours"),
            Self::SupervisorAlive { program, pid } => write!(f, "{program} {pid} is alive"),
            Self::JobActive(evidence) => evidence.fmt(f),
            Self::Unknown(doubt) => doubt.fmt(f),
            Self::ProofExpired => write!(f, "the proof that it has ended is too old"),
            Self::EpilogOver => write!(f, "its epilog has ended or timed out"),
            Self::CannotSignal => write!(
                f,
                "this kernel has no pidfd_send_signal, and a signal to a bare pid could reach another process"
            ),
            Self::NoProcessLeft => write!(f, "it had no process left to signal"),
            Self::NoFileLeft => write!(f, "it had nothing left that may be deleted"),
            Self::AnonymousJob(job) => {
                write!(f, "the owner of {job} is unknown, and may be the same user")
            }
            Self::Kept(reason) => write!(f, "all that the job left stays, since {reason}"),
            Self::FilesChanged => write!(f, "its files or segments changed meanwhile"),
            Self::CutShort => {
                write!(f, "the daemon ended before its last check, so the files were put back")
            }
            Self::UserHasJob(pid) => write!(f, "the user's process {pid} is in a job"),
            Self::Spared(process, exemption) => match exemption {
                Exemption::InitOrOurselves => write!(f, "{process} is not the job's"),
                Exemption::SchedulerDaemon => {
                    write!(f, "{process} is one of the scheduler's daemons")
                }
                Exemption::User => write!(f, "the user of {process} is exempt"),
                Exemption::UnresolvedUser => {
                    write!(f, "the user of {process} may be an exempt one that cannot be looked up")
                }
                Exemption::Executable(path) => write!(f, "{process} runs {path}, which is exempt"),
                Exemption::AlsoIn(top) => write!(f, "{process} is also in {top}"),
            },
            Self::SupervisorGone => write!(f, "its supervisor has gone"),
            Self::NoTaskLeft => write!(f, "its tasks had ended or moved meanwhile"),
            Self::NotTheJobs(dir) => write!(f, "{dir} is not the job's"),
            Self::Frozen(dir) => write!(f, "{dir} is frozen"),
            Self::WouldNotFit { needed, limit } => {
                write!(f, "its {} would not fit the limit of {}", bytes(*needed), bytes(*limit))
            }
            Self::LimitsNotRecorded(dir) => {
                write!(f, "{dir} is missing, and its limits are not known")
            }
            Self::LimitsNotReported { top, error } => {
                write!(f, "the limits of {top} are not known: {error}")
            }
            Self::LimitsOfEarlierJob(top) => write!(
                f,
                "the limits of {top} are not known: those that it has are not the slot's, and may be an earlier job's"
            ),
            Self::UnknownLock => f.write_str(REPORT_ONLY),
            Self::StepUnknown => write!(f, "it is not known which step its tasks belong to"),
        }
    }
}

/// What an action changed, whatever its outcome: one can be refused when it is half done.
#[derive(Clone, Debug, Default)]
pub struct Effect {
    pub changed: bool,
    /// The cgroups that it made and left standing, parents first.
    pub made: Vec<(CgroupRef, CgroupId)>,
    /// How many of its subject's trees it removed itself. Another may have been renamed or replaced.
    pub removed_trees: usize,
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
    pub fn uses_budget(&self) -> bool {
        self.effect.changed || matches!(self.outcome, Outcome::Done | Outcome::Failed(_))
    }

    /// Whether it was getting on, and had more to do than fits into the life of one proof.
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
