//! The config file. `docs/configuration.md` describes each key.

mod values;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

use self::values::{Account, Group, Mebibytes, duration, interval, ring_size};
pub use self::values::{ListenAddress, Subtree, TelemetryPath, parse_duration};

use crate::domain::action::Repair;
use crate::domain::allocation::MemoryRules;
use crate::domain::ids::Uid;
use crate::domain::model::{MemoryPolicy, Metering, Policy, Watch};
use crate::domain::path::CgroupPath;
use crate::domain::report::Kind;
use crate::domain::text::printable;
use crate::scheduler::slurm::keys::Version;

const DEFAULT_PATH: &str = "/etc/cgsteward/config.toml";
const MAX_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "duration")]
    pub grace: Duration,
    #[serde(deserialize_with = "interval")]
    pub scan_interval: Duration,
    pub enforce: BTreeSet<Repair>,
    pub cgroup_roots: Vec<PathBuf>,
    pub audit_log: PathBuf,
    pub socket: PathBuf,
    pub scheduler_accounts: Vec<Account>,
    pub budget: BudgetConfig,
    pub ebpf: EbpfConfig,
    pub web: WebConfig,
    pub kill: KillConfig,
    pub slurm: SlurmConfig,
    pub htcondor: HtcondorConfig,
    pub memory: MemoryConfig,
    pub allocator: AllocatorConfig,
    pub job_metrics: JobMetricsConfig,
    pub check: CheckConfig,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CheckConfig {
    pub critical: BTreeSet<Kind>,
}

/// Jobs a minute.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BudgetConfig {
    pub remove: usize,
    pub kill: usize,
    pub reattach: usize,
    /// Parents, not jobs.
    pub reclaim: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EbpfConfig {
    pub enabled: bool,
    #[serde(deserialize_with = "ring_size")]
    pub ring_buffer_bytes: u32,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WebConfig {
    pub listen_address: ListenAddress,
    pub telemetry_path: TelemetryPath,
    pub config_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JobMetricsConfig {
    pub enabled: bool,
    pub names: BTreeSet<MetricNames>,
    pub max_jobs: usize,
    #[serde(deserialize_with = "interval")]
    pub interval: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MetricNames {
    Cgsteward,
    /// Those that Princeton's jobstats queries.
    Jobstats,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KillConfig {
    pub exempt_users: Vec<Account>,
    /// Whole paths, or bare file names.
    pub exempt_executables: Vec<PathBuf>,
    #[serde(deserialize_with = "interval")]
    pub stuck_after: Duration,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SlurmConfig {
    pub bin_dir: Option<PathBuf>,
    pub node_name: Option<String>,
    pub conf: Option<PathBuf>,
    pub version: Option<Version>,
    pub check_allocation: bool,
    #[serde(deserialize_with = "interval")]
    pub timeout: Duration,
    #[serde(deserialize_with = "interval")]
    pub ask_interval: Duration,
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

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HtcondorConfig {
    pub bin_dir: Option<PathBuf>,
    pub conf: Option<PathBuf>,
    #[serde(deserialize_with = "interval")]
    pub timeout: Duration,
}

impl Default for HtcondorConfig {
    fn default() -> Self {
        Self { bin_dir: None, conf: None, timeout: Duration::from_secs(10) }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AllocatorConfig {
    pub group: Option<Group>,
    pub reserved_cpus: Vec<usize>,
    pub capacity: Option<Mebibytes>,
    pub memory: MemoryRules,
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
            enforce: BTreeSet::new(),
            cgroup_roots: Vec::new(),
            audit_log: "/var/log/cgsteward/audit.jsonl".into(),
            socket: "/run/cgsteward/control.sock".into(),
            scheduler_accounts: ["slurm", "condor"]
                .into_iter()
                .filter_map(Account::named)
                .collect(),
            budget: BudgetConfig::default(),
            ebpf: EbpfConfig::default(),
            web: WebConfig::default(),
            kill: KillConfig::default(),
            slurm: SlurmConfig::default(),
            htcondor: HtcondorConfig::default(),
            memory: MemoryConfig::default(),
            allocator: AllocatorConfig::default(),
            job_metrics: JobMetricsConfig::default(),
            check: CheckConfig::default(),
        }
    }
}

impl Default for BudgetConfig {
    fn default() -> Self {
        Self { remove: 6000, kill: 10, reattach: 10, reclaim: 6 }
    }
}

impl Default for EbpfConfig {
    fn default() -> Self {
        Self { enabled: true, ring_buffer_bytes: 4 << 20 }
    }
}

impl Default for WebConfig {
    fn default() -> Self {
        Self {
            listen_address: ListenAddress((Ipv4Addr::LOCALHOST, 10906).into()),
            telemetry_path: TelemetryPath("/metrics".to_owned()),
            config_file: None,
        }
    }
}

impl Default for JobMetricsConfig {
    fn default() -> Self {
        Self {
            enabled: false,
            names: [MetricNames::Cgsteward].into(),
            max_jobs: 256,
            interval: Duration::from_secs(15),
        }
    }
}

impl Default for KillConfig {
    fn default() -> Self {
        Self {
            exempt_users: Vec::new(),
            exempt_executables: Vec::new(),
            stuck_after: Duration::from_secs(10),
        }
    }
}

impl Default for SlurmConfig {
    fn default() -> Self {
        let (timeout, ask_interval) = (Duration::from_secs(5), Duration::from_secs(15));
        Self {
            bin_dir: None,
            node_name: None,
            conf: None,
            version: None,
            check_allocation: false,
            timeout,
            ask_interval,
        }
    }
}

/// Reads no more than [`text`] needs to refuse a file that is too large.
pub fn read(file: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(file)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn text(bytes: &[u8]) -> Result<Cow<'_, str>> {
    ensure!(bytes.len() <= MAX_BYTES, "it is larger than 1 MiB");
    ensure!(!bytes.contains(&0), "it holds NUL bytes: save it as UTF-8 text");
    Ok(String::from_utf8_lossy(bytes))
}

impl Config {
    /// With no `path`, reads the default file if there is one.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let file = path.unwrap_or(DEFAULT_PATH.as_ref());
        match read(file) {
            Err(error) if path.is_none() && error.kind() == ErrorKind::NotFound => {
                Ok(Self::default())
            }
            Err(error) => Err(error.into()),
            Ok(bytes) => Self::parse(&bytes),
        }
        .with_context(|| format!("config file {file:?}"))
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = text(bytes)?;
        toml::from_str(&text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            anyhow!("line {}: {}", before.matches('\n').count() + 1, printable(error.message()))
        })
    }

    /// Takes back the keys that a running daemon cannot change, and names those that differed.
    pub fn keep_fixed_keys(&mut self, running: &Self) -> Vec<&'static str> {
        fn keep<T: Clone + PartialEq>(new: &mut T, old: &T) -> bool {
            std::mem::replace(new, old.clone()) != *old
        }
        let (allocator, allocating) = (&mut self.allocator, &running.allocator);
        let keys = [
            ("cgroup_roots", keep(&mut self.cgroup_roots, &running.cgroup_roots)),
            ("socket", keep(&mut self.socket, &running.socket)),
            ("ebpf", keep(&mut self.ebpf, &running.ebpf)),
            ("web.listen_address", keep(&mut self.web.listen_address, &running.web.listen_address)),
            (
                "allocator.reserved_cpus",
                keep(&mut allocator.reserved_cpus, &allocating.reserved_cpus),
            ),
            ("allocator.capacity", keep(&mut allocator.capacity, &allocating.capacity)),
        ];
        keys.into_iter().filter_map(|(key, differed)| differed.then_some(key)).collect()
    }

    pub fn trusted(&self) -> BTreeSet<Uid> {
        self.scheduler_accounts.iter().map(|account| account.0).chain([Uid::ROOT]).collect()
    }

    pub fn policy(&self, watch: Option<Watch>, pursue_strays: bool) -> Policy {
        Policy {
            grace: self.grace,
            trusted: self.trusted(),
            watch,
            enforce: self.enforce.clone(),
            critical: self.check.critical.clone(),
            pursue_strays,
            stuck_after: self.kill.stuck_after,
            ask_interval: self.slurm.ask_interval,
            metering: (watch.is_some() && self.job_metrics.enabled).then_some(Metering {
                interval: self.job_metrics.interval,
                max_jobs: self.job_metrics.max_jobs,
            }),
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
        assert!(error("scan_interval = '0s'").contains("at least 100ms"));
        assert!(error("enforce = ['all']").starts_with("line 1: unknown variant `all`"));
        assert!(error("[kill]\nexempt_users = ['no one']").contains("line 2: there is no user"));
        assert!(!error("\"\\u001b[2J\" = 1").contains('\x1b'));
    }

    #[test]
    fn a_file_as_editors_save_it_reads_like_a_clean_one() {
        let config = Config::parse(b"\xef\xbb\xbf# caf\xe9\r\ngrace = \"5s\"").unwrap();
        assert_eq!(config.grace, Duration::from_secs(5));
    }

    #[test]
    fn the_manual_shows_the_real_defaults() {
        let manual = include_str!("../../../docs/configuration.md");
        let sample = manual.split("```").nth(1).unwrap().trim_start_matches("toml");
        let shown = Config::parse(sample.as_bytes()).unwrap();
        assert_eq!(format!("{shown:#?}"), format!("{:#?}", Config::default()));
    }
}
