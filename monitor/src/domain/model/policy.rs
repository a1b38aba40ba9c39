//! The settings that the model works under.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::domain::action::Repair;
use crate::domain::ids::Uid;
use crate::domain::path::CgroupPath;
use crate::domain::report::FindingKind;
use crate::domain::scheduler::{Scheduler, Schedulers};

/// Twice the number of memory cgroups that a kernel allows. Further jobs wait for a later scan.
pub const MAX_JOBS: usize = 1 << 17;
/// A command that makes one pass gives up on a job after this many retries, about 8 s in all.
pub const MAX_RETRIES: u32 = 5;

#[derive(Clone, Debug)]
pub struct Policy {
    pub schedulers: Schedulers,
    pub grace: Duration,
    /// Root, and the schedulers' accounts.
    pub trusted: BTreeSet<Uid>,
    /// An entry of `unchecked` for each account of the config that cannot be looked up.
    pub config_problems: Vec<String>,
    /// `None` for a command that makes one pass, and soon gives up on what does not work.
    pub daemon: Option<DaemonPolicy>,
    /// The repairs that the executor will carry out. It only reports the others.
    pub enforce: BTreeSet<Repair>,
    /// Whether `--enforce` named them, and so overrides the config file.
    pub enforce_is_from_flag: bool,
    /// The kinds of finding that the site counts as critical, besides ours.
    pub critical: BTreeSet<FindingKind>,
    /// Whether to seek the proof that killing needs.
    pub seek_kill_proof: bool,
    /// How long a killed process may take to go before it is reported as stuck.
    pub stuck_after: Duration,
    /// How long one of our own tasks may take before it is reported.
    pub overdue_after: Duration,
    /// The least time between two questions to each controller.
    pub ask_intervals: BTreeMap<Scheduler, Duration>,
    /// How long a user may have processes and no job. `None` if that is allowed here.
    pub outside_after: Option<Duration>,
    /// The time between two samples of what the running jobs use.
    pub sample_interval: Duration,
    /// Whether files tell the vendors' exporters whose each GPU is.
    pub writes_gpu_mapping: bool,
    pub memory: MemoryPolicy,
    pub leftovers: LeftoverPolicy,
    /// `None` if the jobs' usage is not wanted.
    pub usage: Option<UsagePolicy>,
}

#[derive(Clone, Debug)]
pub struct DaemonPolicy {
    pub scan_interval: Duration,
    /// Whether events tell of every change to the cgroup tree.
    pub has_events: bool,
    /// How many actions of each repair may run in a minute.
    pub budgets: BTreeMap<Repair, usize>,
    /// The same for each repair that epilogs ask for.
    pub epilog_budget: usize,

    /// What this kernel or this daemon lacks, for each repair that it cannot carry out.
    pub lacks: BTreeMap<Repair, String>,
}

impl Policy {
    /// Whether a daemon will carry out the repair by itself.
    pub fn daemon_enforces(&self, repair: Repair) -> bool {
        self.daemon.is_some() && self.enforce.contains(&repair)
    }

    /// Tells an administrator how to make the daemon carry out the repair.
    pub fn how_to_enforce(&self, repair: Repair) -> String {
        if self.daemon.is_none() && self.enforce.contains(&repair) {
            format!("run the daemon, whose config file has \"{repair}\" in `enforce`")
        } else if self.enforce_is_from_flag {
            format!("add `{repair}` to the daemon's `--enforce`")
        } else {
            format!("add \"{repair}\" to `enforce` in the config file")
        }
    }

    pub fn ask_interval(&self, scheduler: Scheduler) -> Duration {
        self.ask_intervals.get(&scheduler).copied().unwrap_or_default()
    }
}

#[derive(Clone, Debug)]
pub struct MemoryPolicy {
    pub interval: Duration,
    pub warn_dying: usize,
    pub warn_ids: usize,
    pub reclaim_above: usize,
    /// Where to reclaim, beside the schedulers' trees.
    pub subtrees: Vec<CgroupPath>,
}

#[derive(Clone, Copy, Debug)]
pub struct UsagePolicy {
    pub interval: Duration,
    pub max_jobs: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct LeftoverPolicy {
    /// A job that leaves more bytes than this has a finding.
    pub report_above: u64,
    pub keep_for: Duration,
    /// Whether what users own on the whole node is in scope, which under `--cgroup-root` it is not.
    pub covers_users: bool,
}
