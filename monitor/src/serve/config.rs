//! The `[web]` and `[job_metrics]` sections of the config file.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use crate::domain::values::interval;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WebConfig {
    pub listen_address: ListenAddress,
    pub telemetry_path: TelemetryPath,
    pub config_file: Option<PathBuf>,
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

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JobMetricsConfig {
    pub enabled: bool,
    pub names: BTreeSet<MetricNames>,
    /// Whether each step and task gets a series too.
    pub steps: bool,
    pub max_jobs: usize,
    #[serde(deserialize_with = "interval")]
    pub interval: Duration,
}

impl Default for JobMetricsConfig {
    fn default() -> Self {
        Self {
            enabled: false,
            names: [MetricNames::Cgsteward].into(),
            steps: false,
            max_jobs: 256,
            interval: Duration::from_secs(15),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MetricNames {
    Cgsteward,
    /// The names that Princeton's jobstats queries.
    Jobstats,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct ListenAddress(pub SocketAddr);

impl FromStr for ListenAddress {
    type Err = anyhow::Error;

    /// `:PORT` is every interface, as it is for other exporters.
    fn from_str(text: &str) -> Result<Self> {
        let host = if text.starts_with(':') { "0.0.0.0" } else { "" };
        let address =
            format!("{host}{text}").to_socket_addrs().ok().and_then(|mut found| found.next());
        address
            .map(Self)
            .with_context(|| format!("{text:?} is not an address such as 127.0.0.1:10906"))
    }
}

impl TryFrom<String> for ListenAddress {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// A path that needs no escaping, in a URL or on the landing page.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct TelemetryPath(pub String);

impl FromStr for TelemetryPath {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let plain =
            text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._~-".contains(&byte));
        match text {
            "/healthz" | "/readyz" => bail!("{text} is taken"),
            _ if plain && text.starts_with('/') => Ok(Self(text.to_owned())),
            _ => bail!("{text:?} is not a path such as /metrics"),
        }
    }
}

impl TryFrom<String> for TelemetryPath {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
