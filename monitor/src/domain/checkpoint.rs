//! What a daemon leaves for the next one, which takes over its probes. The field names are a stored format.

use serde::{Deserialize, Serialize};

use super::descent::{DescentEvent, Lineage, SharedMap};
use super::ids::{Pid, ProcessId, Uid};
use super::job::JobName;
use super::leftovers::Kept;

/// How far the kernel's events have been read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FeedPosition {
    /// The length of the journal of events.
    pub journal_bytes: u64,
    /// The kernel's count of lost events.
    pub losses: u64,
}

/// All that is known of the kernel's lineages, after the events up to `position`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub position: FeedPosition,
    pub traced_since: u64,
    pub misses: u64,
    /// Something has been missed, and the jobs that it concerns have yet to be marked.
    pub has_gap: bool,
    pub last_seed: u64,
    /// The scheduler and the name of each job that was here before the probes were.
    pub earlier_jobs: Vec<(String, JobName)>,
    pub jobs: Vec<SavedJob>,
    /// The lineages that descend from a job's prolog, each with that job's scheduler and name.
    pub prologs: Vec<(Lineage, String, JobName)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedJob {
    pub scheduler: String,
    pub name: JobName,
    pub supervisor: Option<ProcessId>,
    pub id: String,
    /// The name of its latest run's directories, where that is not its id.
    pub run_id: Option<JobName>,
    pub array_id: Option<String>,
    pub may_be_in_array: bool,
    pub users: Vec<Uid>,
    pub script: Option<Pid>,
    /// The job's top cgroup, as a hierarchy and a path.
    pub top: Option<(u32, String)>,
    pub first: Option<Lineage>,
    pub unseen: Option<Kept>,
    pub untraced: Option<SharedMap>,
    pub lineages: Vec<SavedLineage>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedLineage {
    pub lineage: Lineage,
    pub moved: Option<String>,
    pub is_login: bool,
}

/// What a daemon has, besides the probes, when it has taken them over.
#[derive(Debug)]
pub struct Takeover {
    pub checkpoint: Checkpoint,
    /// What has happened since the checkpoint, with the launches first.
    pub events: Vec<DescentEvent>,
    /// Whether anything since the checkpoint was lost, or went unseen.
    pub has_gap: bool,
    /// The lineages that the probes on files count as some job's. `None` without those probes.
    pub job_lineages: Option<Vec<Lineage>>,
}
