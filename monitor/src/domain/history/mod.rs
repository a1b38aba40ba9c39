//! What happened to each job on this node. The field names are a stored format.

mod job;

use serde::{Deserialize, Serialize};

pub use self::job::{Dated, JobHistory, assemble};
use super::ids::{Pid, ProcessId, Time, Uid};

/// One fact about one job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub scheduler: String,
    /// The job's id, or the name of its directory.
    pub job: String,
    #[serde(flatten)]
    pub fact: Fact,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Fact {
    /// Each daemon says this of a job that it finds running.
    Started {
        /// Only where jobs go by the name of their slot.
        supervisor: Option<ProcessId>,
    },
    Described(JobDetails),
    /// Its memory cgroup was removed.
    Measured {
        peak_bytes: u64,
        limit_bytes: Option<u64>,
    },
    Ended,
    OomKill(OomKill),
    Moved(TaskMove),
    Finding(FindingNote),
    Action(ActionNote),
    /// Its scheduler gave up killing it.
    Unkillable(StuckProcesses),
}

/// `None` for what is not known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobDetails {
    /// Only if the name of its directory is not that.
    pub id: Option<String>,
    /// Such as `6_5`. It comes from a task's environment, and so is only a label.
    pub array_id: Option<String>,
    pub uid: Option<Uid>,
    pub user: Option<String>,
    pub cpus: Option<u64>,
    pub limit_bytes: Option<u64>,
}

impl JobDetails {
    /// Takes what is known in `newer`, but for a second user.
    pub fn update(&mut self, newer: Self) {
        let old = std::mem::take(self);
        let uid = old.uid.or(newer.uid);
        *self = Self {
            id: newer.id.or(old.id),
            array_id: newer.array_id.or(old.array_id),
            uid,
            user: newer.user.filter(|_| newer.uid == uid).or(old.user),
            cpus: newer.cpus.or(old.cpus),
            limit_bytes: newer.limit_bytes.or(old.limit_bytes),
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
