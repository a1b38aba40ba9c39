//! The settings that the model works under.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::domain::action::Repair;
use crate::domain::ids::Uid;
use crate::domain::path::CgroupPath;
use crate::domain::report::FindingKind;
use crate::domain::scheduler::{Scheduler, Schedulers};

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
    /// The least time between two questions to each controller.
    pub ask_intervals: BTreeMap<Scheduler, Duration>,
    /// How long a user may have processes and no job. `None` if that is allowed here.
    pub outside_after: Option<Duration>,
    pub memory: MemoryPolicy,
    pub leftovers: LeftoverPolicy,
    /// `None` if the jobs' usage is not wanted.
    pub usage: Option<UsagePolicy>,
}

#[derive(Clone, Copy, Debug)]
pub struct DaemonPolicy {
    pub scan_interval: Duration,
    pub removals_per_minute: usize,
    pub kills_per_minute: usize,
    pub orphan_kills_per_minute: usize,
    pub outside_kills_per_minute: usize,
    pub purges_per_minute: usize,
    pub reclaims_per_minute: usize,
    pub reattachments_per_minute: usize,
}

impl Policy {
    /// Whether a daemon will carry out the repair by itself.
    pub fn daemon_enforces(&self, repair: Repair) -> bool {
        self.daemon.is_some() && self.enforce.contains(&repair)
    }

    /// Tells an administrator how to make the daemon carry out the repair.
    pub fn how_to_enforce(&self, repair: Repair) -> String {
        let named = Repair::NAMED.iter().find(|(one, _)| *one == repair);
        let name = named.map(|(_, name)| *name).unwrap_or_default();
        if self.daemon.is_none() && self.enforce.contains(&repair) {
            format!("run the daemon, whose config file has \"{name}\" in `enforce`")
        } else if self.enforce_is_from_flag {
            format!("add `{name}` to the daemon's `--enforce`")
        } else {
            format!("add \"{name}\" to `enforce` in the config file")
        }
    }

    /// `None` is no limit.
    pub fn budget(&self, repair: Repair) -> Option<usize> {
        self.daemon.map(|daemon| match repair {
            Repair::Remove => daemon.removals_per_minute,
            Repair::Kill => daemon.kills_per_minute,
            Repair::KillOrphans => daemon.orphan_kills_per_minute,
            Repair::KillOutside => daemon.outside_kills_per_minute,
            Repair::Purge => daemon.purges_per_minute,
            Repair::Reattach => daemon.reattachments_per_minute,
            Repair::Reclaim => daemon.reclaims_per_minute,
        })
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
    /// In bytes, for each job.
    pub report_above: u64,
    pub keep_for: Duration,
}
