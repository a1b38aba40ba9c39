//! What happened to each job on this node. The field names are a stored format.

mod assemble;
mod downtime;
mod gap;
mod job;
mod stamp;
#[cfg(test)]
mod tests;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::assemble::{Present, assemble};
pub use self::gap::{Gap, GapReason};
pub use self::job::{Dated, History, JobHistory};
pub use self::stamp::Stamp;
use super::exit::Exit;
use super::ids::{Pid, ProcessId, Time, Uid};
use super::ram::Holders;
use super::used::Used;

/// The most OOM kills and moves that are recorded for a run. A user can cause both at will, and so
/// could push others' jobs out of the file.
pub const MAX_EVENTS_PER_RUN: usize = 32;

/// One fact about one job, or about the whole node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub scheduler: String,
    /// The job's id, or the name of its directory.
    pub job: String,
    #[serde(flatten)]
    pub fact: Fact,
}

impl Entry {
    pub fn about_node(fact: Fact) -> Self {
        Self { scheduler: String::new(), job: String::new(), fact }
    }

    fn is_about_node(&self) -> bool {
        self.scheduler.is_empty()
    }

    /// Whether it says that entries about any job may have been dropped before it.
    fn ends_a_loss(&self) -> bool {
        self.is_about_node() && self.fact == Fact::Unwatched { reason: GapReason::NotRecorded }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Fact {
    /// Each daemon says this of a job that it finds running.
    Started {
        /// Only where jobs go by the name of their slot.
        supervisor: Option<ProcessId>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        identity: Option<RunIdentity>,
    },
    /// Another supervisor has become the run's oldest.
    Identified(RunIdentity),
    /// A daemon began to watch the node.
    Watching,
    /// The reason says whether the gap begins or ends at the time of this entry.
    Unwatched {
        reason: GapReason,
    },
    Described(JobDetails),
    /// Its memory cgroup was removed.
    Measured {
        peak_bytes: u64,
        limit_bytes: Option<u64>,
    },
    Ended,
    /// Its script has ended.
    Exited {
        exit: Exit,
    },
    /// A final one follows the run's end, by when the job's next run may have started.
    Used {
        is_final: bool,
        used: Box<Used>,
    },
    OomKill(OomKill),
    /// The node ran out of memory, and the victim was a process of the job's.
    NodeMemory(Holders),
    Moved(TaskMove),
    Finding(FindingNote),
    Action(ActionNote),
    /// Its scheduler gave up killing it.
    Unkillable(StuckProcesses),
}

/// What tells a run from another run with the same id, within one boot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunIdentity {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub supervisor: Option<ProcessId>,
    /// These are recorded only for a job with no supervisor. They are weaker evidence, since a
    /// requeued job can move into its own leaked tree.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cgroups: Vec<TopCgroup>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopCgroup {
    pub hierarchy: u32,
    pub id: u64,
}

/// `None` for what is not known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobDetails {
    /// Only if the name of its directory is not that.
    pub id: Option<String>,
    /// The scheduler's id for this run of the job, after which its directory may be named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_id: Option<String>,
    /// Such as `6_5`. It comes from a task's environment, and so is only a label.
    pub array_id: Option<String>,
    pub uid: Option<Uid>,
    pub user: Option<String>,
    pub cpus: Option<u64>,
    pub limit_bytes: Option<u64>,
    /// The paths of those that it was allocated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub devices: Option<Vec<String>>,
}

impl JobDetails {
    /// Takes what is known in `newer`, but for a second user.
    pub fn update(&mut self, newer: Self) {
        let old = std::mem::take(self);
        let uid = old.uid.or(newer.uid);
        *self = Self {
            id: newer.id.or(old.id),
            run_id: newer.run_id.or(old.run_id),
            array_id: newer.array_id.or(old.array_id),
            uid,
            user: newer.user.filter(|_| newer.uid == uid).or(old.user),
            cpus: newer.cpus.or(old.cpus),
            limit_bytes: newer.limit_bytes.or(old.limit_bytes),
            devices: newer.devices.or(old.devices),
        };
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OomKill {
    pub pid: Pid,
    pub comm: String,
    /// The victim's, below the job's top.
    pub cgroup: String,
    pub limit_bytes: Option<u64>,
    pub limit_of: LimitOwner,
    /// The cgroup that has the limit, if that is not the job's top.
    pub limit_cgroup: Option<String>,
    /// What the victim's cgroup had then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub charged_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LimitOwner {
    Job,
    BelowJob,
    AboveJob,
    /// The whole node ran out of memory.
    Node,
}

/// A task was taken out of its job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskMove {
    pub pid: Pid,
    pub by: String,
    pub to: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FindingNote {
    pub kind: String,
    pub evidence: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ActionNote {
    pub action: String,
    pub result: String,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StuckProcesses {
    pub processes: Vec<StuckProcess>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StuckProcess {
    pub uid: Uid,
    /// With what it waits for.
    pub description: String,
}

/// When an entry's fact came about, which only the writer can turn into a date.
#[derive(Clone, Copy, Debug)]
pub enum When {
    At(Time),
    StartOf(ProcessId),
}

/// When a daemon began to watch, and what it can see.
#[derive(Clone, Copy, Debug)]
pub struct Watch {
    pub since: Time,
    /// The same moment by the clock that dates processes, which also counts a suspension.
    pub uptime: Duration,
    pub nanoseconds_per_tick: u64,
    pub sees_oom_kills: bool,
}

impl Watch {
    /// A time that is not before the watch, by the clock that dates processes.
    pub fn ticks_at(&self, time: Time) -> u64 {
        let uptime = (self.uptime + time.since(self.since)).as_nanos();
        (uptime / u128::from(self.nanoseconds_per_tick)).try_into().unwrap_or(u64::MAX)
    }

    /// Whether the process had started by that time, which must not be before the watch.
    pub fn had_started(&self, process: ProcessId, time: Time) -> bool {
        process.start_ticks <= self.ticks_at(time)
    }
}
