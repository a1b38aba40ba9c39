//! The config file, put together from the section that each module defines.
//! `docs/configuration.md` describes each key, and `packaging/config.toml` shows it.

#[cfg(test)]
mod documented;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};
use strum::VariantArray;

use super::config_files::Sources;
use super::devices::DevicesConfig;
use super::leftovers::LeftoversConfig;
use crate::allocator::{AllocatorConfig, AllocatorDriver};
use crate::domain::action::Repair;
use crate::domain::model::{DaemonPolicy, MemoryPolicy, Policy, UsagePolicy};
use crate::domain::path::CgroupPath;
use crate::domain::report::FindingKind;
use crate::domain::scheduler::Schedulers;
use crate::domain::values::{duration, interval, mebibytes};
use crate::execute::KillConfig;
use crate::kernel::accounts::{GroupName, UserName};
use crate::kernel::ebpf::MapSizes;
use crate::kernel::system::cpu_count;
use crate::observe::history::HistoryFile;
use crate::observe::process_table::Exemptions;
use crate::scheduler::htcondor::Htcondor;
use crate::scheduler::pbs::Pbs;
use crate::scheduler::site::SiteLayout;
use crate::scheduler::slurm::Slurm;
use crate::scheduler::{Driver, Registry};
use crate::serve::config::{JobMetricsConfig, WebConfig};

pub const DEFAULT_SOCKET: &str = "/run/cgsteward/control.sock";

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "duration")]
    pub grace: Duration,
    #[serde(deserialize_with = "interval")]
    pub scan_interval: Duration,
    #[serde(deserialize_with = "interval")]
    pub overdue_after: Duration,
    pub enforce: BTreeSet<Repair>,
    /// Whether `--enforce` has replaced the file's `enforce`.
    #[serde(skip)]
    pub enforce_is_from_flag: bool,
    pub cgroup_roots: Vec<PathBuf>,
    pub audit_log: PathBuf,
    pub socket: PathBuf,
    pub reader_group: Option<GroupName>,
    pub scheduler_accounts: Option<Vec<UserName>>,
    pub budget: BudgetConfig,
    pub epilog: EpilogConfig,
    pub ebpf: EbpfConfig,
    pub web: WebConfig,
    pub kill: KillConfig,
    pub slurm: Slurm,
    pub htcondor: Htcondor,
    pub pbs: Pbs,
    #[serde(rename = "layout")]
    pub layouts: Vec<SiteLayout>,
    pub memory: MemoryConfig,
    pub allocator: AllocatorConfig,
    pub job_metrics: JobMetricsConfig,
    pub check: CheckConfig,
    pub outside: OutsideConfig,
    pub devices: DevicesConfig,
    pub history: HistoryConfig,
    pub leftovers: LeftoversConfig,
    #[serde(skip)]
    pub sources: Sources,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HistoryConfig {
    /// `None` is beside the audit log.
    pub path: Option<PathBuf>,
    #[serde(rename = "max_size", deserialize_with = "history_size")]
    pub max_mebibytes: u64,
    #[serde(deserialize_with = "interval")]
    pub max_age: Duration,
    #[serde(deserialize_with = "interval")]
    pub sample_interval: Duration,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OutsideConfig {
    pub enabled: bool,
    #[serde(deserialize_with = "duration")]
    pub after: Duration,
    pub exempt_groups: Vec<GroupName>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CheckConfig {
    pub critical: BTreeSet<FindingKind>,
}

/// How many actions of each repair may run in a minute. A repair that the file leaves out has its default.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "BTreeMap<Repair, usize>")]
pub struct BudgetConfig(pub BTreeMap<Repair, usize>);

impl From<BTreeMap<Repair, usize>> for BudgetConfig {
    fn from(given: BTreeMap<Repair, usize>) -> Self {
        let defaults = Repair::VARIANTS.iter().map(|&repair| (repair, repair.default_budget()));
        Self(defaults.chain(given).collect())
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EpilogConfig {
    /// How many actions of each repair epilogs may ask for in a minute.
    pub budget: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EbpfConfig {
    pub enabled: bool,
    #[serde(deserialize_with = "ring_size")]
    pub ring_buffer_bytes: u32,
    #[serde(deserialize_with = "map_size")]
    pub max_processes: u32,
    /// Only the daemon's flag sets this, since whoever starts the daemon has to remove the pins.
    #[serde(skip)]
    pub pin_directory: Option<PathBuf>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MemoryConfig {
    #[serde(deserialize_with = "interval")]
    pub interval: Duration,
    pub warn_dying: usize,
    pub warn_ids: usize,
    pub reclaim_above: usize,
    pub reclaim_subtrees: Vec<Subtree>,
}

/// A cgroup, given by its directory or by its path in the hierarchy.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "String")]
pub struct Subtree(pub CgroupPath);

impl From<String> for Subtree {
    fn from(text: String) -> Self {
        let mounts = crate::kernel::mounts::discover(&[]).unwrap_or_default();
        let inside = mounts.iter().find_map(|root| {
            Some((
                &root.mount_root,
                Path::new(&text).strip_prefix(&root.mount_point).ok()?.to_str()?,
            ))
        });
        let (start, rest) = inside
            .map_or((CgroupPath::root(), text.as_str()), |(start, rest)| (start.clone(), rest));
        Self(
            rest.split('/')
                .filter(|name| !name.is_empty())
                .fold(start, |path, name| path.join(name.as_bytes())),
        )
    }
}

pub fn ring_size<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    let size = Some(u32::deserialize(input)?);
    let size = size.filter(|size| size.is_power_of_two() && (4096..=1 << 30).contains(size));
    size.ok_or_else(|| de::Error::custom("this must be a power of two from 4096 to 1073741824"))
}

fn map_size<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    let size = Some(u32::deserialize(input)?).filter(|size| (1..=1 << 22).contains(size));
    size.ok_or_else(|| de::Error::custom("this must be from 1 to 4194304"))
}

/// The daemon reads all of it to answer a user.
fn history_size<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    let size = Some(mebibytes(input)?).filter(|&size| size <= 128);
    size.ok_or_else(|| de::Error::custom("this must be from 1M to 128M"))
}

impl Default for HistoryConfig {
    fn default() -> Self {
        Self {
            path: None,
            max_mebibytes: 16,
            max_age: Duration::from_hours(24 * 30),
            sample_interval: Duration::from_secs(30),
        }
    }
}

impl Default for OutsideConfig {
    fn default() -> Self {
        Self { enabled: false, after: Duration::from_mins(10), exempt_groups: Vec::new() }
    }
}

impl MemoryConfig {
    pub fn subtrees(&self) -> Vec<CgroupPath> {
        self.reclaim_subtrees.iter().map(|subtree| subtree.0.clone()).collect()
    }
}

impl Default for MemoryConfig {
    fn default() -> Self {
        Self {
            interval: Duration::from_secs(15),
            warn_dying: 10_000,
            warn_ids: 45_000,
            reclaim_above: 50,
            reclaim_subtrees: Vec::new(),
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            grace: Duration::from_mins(1),
            scan_interval: Duration::from_mins(10),
            overdue_after: Duration::from_mins(1),
            enforce: BTreeSet::new(),
            enforce_is_from_flag: false,
            cgroup_roots: Vec::new(),
            audit_log: "/var/log/cgsteward/audit.jsonl".into(),
            socket: DEFAULT_SOCKET.into(),
            reader_group: None,
            scheduler_accounts: None,
            budget: BTreeMap::new().into(),
            epilog: EpilogConfig::default(),
            ebpf: EbpfConfig::default(),
            web: WebConfig::default(),
            kill: KillConfig::default(),
            slurm: Slurm::default(),
            htcondor: Htcondor::default(),
            pbs: Pbs::default(),
            layouts: Vec::new(),
            memory: MemoryConfig::default(),
            allocator: AllocatorConfig::default(),
            job_metrics: JobMetricsConfig::default(),
            check: CheckConfig::default(),
            outside: OutsideConfig::default(),
            devices: DevicesConfig::default(),
            history: HistoryConfig::default(),
            leftovers: LeftoversConfig::default(),
            sources: Sources::default(),
        }
    }
}

impl Default for EpilogConfig {
    fn default() -> Self {
        Self { budget: 1000 }
    }
}

impl Default for EbpfConfig {
    fn default() -> Self {
        let max_processes = default_max_processes(cpu_count());
        Self { enabled: true, ring_buffer_bytes: 2 << 20, max_processes, pin_directory: None }
    }
}

/// The kernel's own default for `pid_max` grows by as much for each CPU.
fn default_max_processes(cpus: u32) -> u32 {
    cpus.saturating_mul(1024).clamp(1 << 14, 1 << 20)
}

impl Config {
    /// Takes back the keys that a running daemon cannot change, and names those that differed.
    pub fn keep_fixed_keys(&mut self, running: &Self) -> Vec<&'static str> {
        fn keep<T: Clone + PartialEq>(new: &mut T, old: &T) -> bool {
            std::mem::replace(new, old.clone()) != *old
        }
        let (allocator, allocating) = (&mut self.allocator, &running.allocator);
        let keys = [
            ("cgroup_roots", keep(&mut self.cgroup_roots, &running.cgroup_roots)),
            ("socket", keep(&mut self.socket, &running.socket)),
            ("layout", keep(&mut self.layouts, &running.layouts)),
            ("ebpf", keep(&mut self.ebpf, &running.ebpf)),
            (
                "leftovers.max_files",
                keep(&mut self.leftovers.max_files, &running.leftovers.max_files),
            ),
            ("web.listen_address", keep(&mut self.web.listen_address, &running.web.listen_address)),
            (
                "allocator.reserved_cpus",
                keep(&mut allocator.reserved_cpus, &allocating.reserved_cpus),
            ),
            ("allocator.devices", keep(&mut allocator.devices, &allocating.devices)),
            ("allocator.capacity", keep(&mut allocator.capacity, &allocating.capacity)),
        ];
        keys.into_iter().filter_map(|(key, differed)| differed.then_some(key)).collect()
    }

    /// This is where a scheduler is registered.
    pub(super) fn built_in_drivers(&self) -> Vec<Box<dyn Driver>> {
        vec![
            Box::new(self.slurm.clone()),
            Box::new(self.htcondor.clone()),
            Box::new(self.pbs.clone()),
            Box::new(AllocatorDriver { devices: self.allocator.devices.clone() }),
        ]
    }

    pub fn drivers(&self) -> Vec<Box<dyn Driver>> {
        let layouts = self.layouts.iter().map(|layout| Box::new(layout.clone()) as Box<dyn Driver>);
        self.built_in_drivers().into_iter().chain(layouts).collect()
    }

    /// For a command that has to answer in time.
    pub fn limit_scheduler_timeouts(&mut self, longest: Duration) {
        for timeout in [&mut self.slurm.timeout, &mut self.htcondor.timeout, &mut self.pbs.timeout]
        {
            *timeout = longest.min(*timeout);
        }
    }

    pub fn registry(&self) -> Registry {
        Registry::new(self.drivers(), self.scheduler_accounts.as_deref().unwrap_or_default())
    }

    pub fn history_file(&self) -> HistoryFile {
        let HistoryConfig { path, max_mebibytes, max_age, .. } = self.history.clone();
        let path = path.unwrap_or_else(|| self.audit_log.with_file_name("history.jsonl"));
        HistoryFile { path, max_bytes: max_mebibytes << 20, max_age }
    }

    pub fn map_sizes(&self) -> MapSizes {
        let EbpfConfig { ring_buffer_bytes, max_processes, .. } = self.ebpf;
        MapSizes { ring_buffer_bytes, processes: max_processes, files: self.leftovers.max_files }
    }

    pub fn exemptions(&self) -> Exemptions {
        Exemptions::new(
            &self.kill.exempt_users,
            self.kill.exempt_executables.clone(),
            &self.outside.exempt_groups,
            self.may_overlook_jobs(),
        )
    }

    pub fn policy(
        &self,
        registry: &Registry,
        daemon: Option<DaemonPolicy>,
        seek_kill_proof: bool,
    ) -> Policy {
        Policy {
            schedulers: Schedulers::clone(registry),
            grace: self.grace,
            trusted: registry.trusted.clone(),
            config_problems: self.account_problems(),
            enforce: self.enforce.clone(),
            enforce_is_from_flag: self.enforce_is_from_flag,
            critical: self.check.critical.clone(),
            seek_kill_proof,
            stuck_after: self.kill.stuck_after,
            overdue_after: self.overdue_after,
            sample_interval: self.history.sample_interval,
            writes_gpu_mapping: self.devices.writes_mapping(),
            ask_intervals: registry
                .iter()
                .filter_map(|one| Some((one, registry.driver(one).controller()?.ask_interval())))
                .collect(),
            usage: (daemon.is_some() && self.job_metrics.enabled).then_some(UsagePolicy {
                interval: self.job_metrics.interval,
                max_jobs: self.job_metrics.max_jobs,
            }),
            daemon,
            outside_after: self.outside.enabled.then_some(self.outside.after),
            leftovers: self.leftovers.policy(self.cgroup_roots.is_empty()),
            memory: MemoryPolicy {
                interval: self.memory.interval,
                warn_dying: self.memory.warn_dying,
                warn_ids: self.memory.warn_ids,
                reclaim_above: self.memory.reclaim_above,
                subtrees: self.memory.subtrees(),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::leftovers::default_max_files;

    fn error(text: &str) -> String {
        Config::parse(text.as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        assert!(
            error("grace = '5s'\n\n[web]\nlisten = 1\n")
                .starts_with("line 4: unknown field `listen`")
        );
        assert!(error("\ngrace = 60").starts_with("line 2: time unit needed"));
        for ambiguous in ["1M", "1h 5M", "2 M30s"] {
            assert!(error(&format!("grace = '{ambiguous}'")).contains("is ambiguous"));
        }
        assert!(error("[check]\ncritical = ['leak']").contains("unknown variant `leak`"));
        assert!(error("history.max_size = '1G'").contains("from 1M to 128M"));
        assert!(error("history.max_size = 'big'").contains("not a size"));
        assert!(error("leftovers.exempt_paths = ['shm']").contains("must start with /"));
        assert!(error("leftovers.exempt_paths = ['/dev/shm/hg*']").contains("no wildcards"));
        assert!(error("leftovers.exempt_paths = ['/dev/shm/../x']").contains("`..`"));
        assert!(error("leftovers.max_files = 5000000").contains("from 0 to 4194304"));
        assert!(error("\ngrace\u{a0}= '5s'").ends_with("the line has a no-break space"));
        assert!(error("scan_interval = '0s'").contains("at least 100ms"));
        assert!(error("enforce = ['all']").starts_with("line 1: unknown variant `all`"));
        for no_account in ["''", "-1", "1.5", "true", "['alice']"] {
            let error = error(&format!("[kill]\nexempt_users = [{no_account}]"));
            assert!(error.starts_with("line 2: ") && error.contains("is neither"), "{error}");
        }
        assert!(!error("\"\\u001b[2J\" = 1").contains('\x1b'));
    }

    #[test]
    fn a_file_as_editors_save_it_reads_like_a_clean_one() {
        let config = Config::parse(b"\xef\xbb\xbf# caf\xe9\r\ngrace = \"5s\"").unwrap();
        assert_eq!(config.grace, Duration::from_secs(5));
    }

    #[test]
    fn the_maps_grow_with_the_nodes_cpus() {
        assert_eq!(
            [2, 96, 256, 4096].map(default_max_processes),
            [16_384, 98_304, 262_144, 1 << 20]
        );
        assert_eq!([2, 96, 256].map(default_max_files), [131_072, 196_608, 262_144]);
    }
}
