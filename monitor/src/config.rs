//! The config file. `docs/configuration.md` describes each key.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Deserializer, de};

use crate::domain::action::Repair;
use crate::domain::ids::Uid;
use crate::domain::model::{MemoryPolicy, Policy, Watch};
use crate::domain::path::CgroupPath;
use crate::domain::text::printable;
use crate::scheduler::slurm::keys::Version;

const DEFAULT_PATH: &str = "/etc/cgsteward/config.toml";
const MAX_BYTES: usize = 1 << 20;
const MAX_DURATION: Duration = Duration::from_hours(24 * 365);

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

#[derive(Clone, Debug, Deserialize)]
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
    #[serde(deserialize_with = "interval")]
    pub timeout: Duration,
}

impl Default for HtcondorConfig {
    fn default() -> Self {
        Self { bin_dir: None, timeout: Duration::from_secs(10) }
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
        Self { listen_address: ListenAddress((Ipv4Addr::LOCALHOST, 10906).into()) }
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

impl Config {
    /// With no `path`, reads the default file if there is one.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let file = path.unwrap_or(DEFAULT_PATH.as_ref());
        let mut bytes = Vec::new();
        match File::open(file)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        {
            Err(error) if path.is_none() && error.kind() == ErrorKind::NotFound => {
                Ok(Self::default())
            }
            Err(error) => Err(error.into()),
            Ok(_) => Self::parse(&bytes),
        }
        .with_context(|| format!("config file {file:?}"))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() <= MAX_BYTES, "it is larger than 1 MiB");
        ensure!(!bytes.contains(&0), "it holds NUL bytes: save it as UTF-8 text");
        let text = String::from_utf8_lossy(bytes);
        toml::from_str(&text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            anyhow!("line {}: {}", before.matches('\n').count() + 1, printable(error.message()))
        })
    }

    pub fn trusted(&self) -> BTreeSet<Uid> {
        self.scheduler_accounts.iter().map(|account| account.0).chain([Uid::ROOT]).collect()
    }

    pub fn policy(&self, watch: Option<Watch>, pursue_strays: bool) -> Policy {
        Policy {
            grace: self.grace,
            trusted: self.trusted(),
            watch,
            pursue_strays,
            stuck_after: self.kill.stuck_after,
            ask_interval: self.slurm.ask_interval,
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

/// A user, given by name or by number.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Account(pub Uid);

impl Account {
    fn named(name: &str) -> Option<Self> {
        uzers::get_user_by_name(name).map(|user| Self(Uid(user.uid())))
    }
}

impl TryFrom<toml::Value> for Account {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let name = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let numbered = name.parse().ok().map(|uid| Self(Uid(uid)));
        numbered.or_else(|| Self::named(&name)).ok_or_else(|| format!("there is no user {name:?}"))
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct ListenAddress(pub SocketAddr);

impl FromStr for ListenAddress {
    type Err = String;

    /// `:PORT` is every interface, as it is for other exporters.
    fn from_str(text: &str) -> Result<Self, String> {
        let host = if text.starts_with(':') { "0.0.0.0" } else { "" };
        let address =
            format!("{host}{text}").to_socket_addrs().ok().and_then(|mut found| found.next());
        address
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not an address such as 127.0.0.1:10906"))
    }
}

impl TryFrom<String> for ListenAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// A cgroup, given by its directory or by its path in the hierarchy.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "String")]
pub struct Subtree(CgroupPath);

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

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err(format!("{text:?} is longer than a year")),
        Err(error) => Err(format!("{error}; write a duration such as \"90s\" or \"5m\"")),
    }
}

fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let value = toml::Value::deserialize(input)?;
    parse_duration(&value.as_str().map_or_else(|| value.to_string(), str::to_owned))
        .map_err(de::Error::custom)
}

fn interval<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let long_enough = Some(duration(input)?).filter(|&span| span >= Duration::from_millis(100));
    long_enough.ok_or_else(|| de::Error::custom("this must be at least 100ms"))
}

fn ring_size<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    let size = Some(u32::deserialize(input)?);
    let size = size.filter(|size| size.is_power_of_two() && (4096..=1 << 30).contains(size));
    size.ok_or_else(|| de::Error::custom("this must be a power of two from 4096 to 1073741824"))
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
        let manual = include_str!("../../docs/configuration.md");
        let sample = manual.split("```").nth(1).unwrap().trim_start_matches("toml");
        let shown = Config::parse(sample.as_bytes()).unwrap();
        assert_eq!(format!("{shown:#?}"), format!("{:#?}", Config::default()));
    }
}
