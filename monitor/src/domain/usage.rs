//! What a running job uses, against its limits.

use std::time::Duration;

use super::history::JobDetails;
use super::job::JobKey;

/// The resources for which cgroup v2 reports pressure.
pub const PRESSURES: [&str; 3] = ["cpu", "memory", "io"];

/// `None` where the job's hierarchies do not say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ResourceUsage {
    pub cpu: Option<Duration>,
    pub cpu_user: Option<Duration>,
    pub cpu_system: Option<Duration>,
    /// How many its cpuset has.
    pub cpus: Option<u64>,
    pub memory_bytes: Option<u64>,
    /// Also `None` with no limit.
    pub limit_bytes: Option<u64>,
    /// The huge number by which cgroup v1 says that there is no limit.
    pub v1_no_limit: Option<u64>,
    pub peak_bytes: Option<u64>,
    pub anonymous_bytes: Option<u64>,
    pub cache_bytes: Option<u64>,
    pub shared_bytes: Option<u64>,
    /// Charges that failed at the limit.
    pub memory_failures: Option<u64>,
    pub oom_kills: u64,
    /// How long some task has waited for each of [`PRESSURES`].
    pub stalled: [Option<Duration>; 3],
}

#[derive(Clone, Debug)]
pub struct Measurement {
    pub job: JobKey,
    /// As the scheduler's own commands show it.
    pub id: String,
    pub used: ResourceUsage,
    /// Empty unless they were asked for.
    pub parts: Vec<(JobPart, ResourceUsage)>,
    pub details: JobDetails,
}

/// A step of a job, or one task of that step.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobPart {
    pub step: String,
    pub task: Option<u32>,
}

/// What cgsteward's own process uses.
pub struct OwnUsage {
    pub cpu: Duration,
    /// In seconds since the epoch.
    pub started: u64,
    pub open_files: u64,
    pub max_files: Option<u64>,
    pub virtual_bytes: u64,
    pub resident_bytes: u64,
    pub threads: u64,
}
