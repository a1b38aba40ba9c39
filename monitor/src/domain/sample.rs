//! One reading of what a job has used so far. Two of them give what it did in between.

use std::ops::{Add, AddAssign};
use std::time::Duration;

use super::descent::Lineage;
use super::evidence::Tree;
use super::ids::Time;
use super::job::JobKey;

/// Tells each run of a job from every other that this daemon has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunNumber(pub u64);

#[derive(Clone, Debug)]
pub struct SampleQuery {
    pub run: RunNumber,
    /// The name of the job's directories.
    pub directory: JobKey,
    pub trees: Vec<Tree>,
    pub lineages: Vec<Lineage>,
    /// Whether to look at who else runs on its CPUs, which takes a reading of every thread.
    pub wants_neighbours: bool,
}

#[derive(Debug, Default)]
pub struct Samples {
    pub jobs: Vec<(RunNumber, Sample)>,
    /// The CPU time that the reading took.
    pub cost: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Sample {
    /// `None` if the job has no cgroup.
    pub counters: Option<Counters>,
    /// Those that have exited since the last sample. `None` if the probes do not count them.
    pub exited: Option<ExitedThreads>,
    /// The sums of the threads that live. `None` if they could not be read at one moment.
    pub live: Option<LiveThreads>,
    /// One for each thread of another owner that was running or runnable on the job's CPUs.
    pub neighbours: Vec<Neighbour>,
}

/// `None` for what the job's cgroups do not say.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub time: Time,
    pub cpu: Option<Duration>,
    /// The part of that in user mode.
    pub cpu_user: Option<Duration>,
    /// The CPUs that it may run on.
    pub cpus: NodeCpus,
    /// How many cores its own cpuset has.
    pub cores: Option<u32>,
    pub throttling: Option<Throttling>,
    pub memory: Option<MemoryCounters>,
}

/// What some of the node's CPUs have done since boot, for anyone.
#[derive(Clone, Copy, Debug, Default)]
pub struct NodeCpus {
    pub count: u32,
    pub busy: Duration,
    /// The time that they were idle while a task that last ran there waited for I/O.
    pub io_wait: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Throttling {
    /// The quota, in CPUs.
    pub quota: f64,
    pub periods: u64,
    pub throttled_periods: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryCounters {
    pub usage_bytes: u64,
    pub limit_bytes: Option<u64>,
    /// What cannot be reclaimed without swap.
    pub resident_bytes: u64,
    pub swap_bytes: Option<u64>,
    /// The kernel's own peak, where it keeps one.
    pub peak_swap_bytes: Option<u64>,
    pub major_faults: u64,
    /// The pages that were evicted and needed again.
    pub refaults: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ThreadTimes {
    pub run: Duration,
    /// The time spent runnable, and waiting for a CPU.
    pub wait: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct LiveThreads {
    pub count: usize,
    pub times: ThreadTimes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExitedThreads {
    pub times: ThreadTimes,
    pub read_bytes: u64,
    pub written_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Neighbour {
    pub comm: String,
    pub owner: NeighbourOwner,
}

#[derive(Clone, Debug)]
pub enum NeighbourOwner {
    /// Holds the name of the directory that it is in.
    Job(JobKey),
    /// A service or a container, in words.
    Service(String),
    /// It is in no job's cgroup. It may descend from one.
    User {
        name: String,
        lineage: Option<Lineage>,
    },
    Kernel,
}

impl Add for ThreadTimes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { run: self.run + other.run, wait: self.wait + other.wait }
    }
}

impl AddAssign for ExitedThreads {
    fn add_assign(&mut self, other: Self) {
        self.times = self.times + other.times;
        self.read_bytes += other.read_bytes;
        self.written_bytes += other.written_bytes;
    }
}
