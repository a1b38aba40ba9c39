//! `cgsteward daemon`

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use clap::Args;

use super::{BadInput, Shared};
use crate::domain::action::Repair;
use crate::node::config::Config;
use crate::serve::config::{ListenAddress, TelemetryPath};
use crate::serve::http::WebSettings;

#[derive(Args)]
pub struct Flags {
    /// The repairs to carry out; the others are only reported
    #[arg(long, value_name = "REPAIRS", value_delimiter = ',')]
    enforce: Vec<Repair>,
    /// Where to serve metrics [default: 127.0.0.1:10906]
    #[arg(long = "web.listen-address", value_name = "ADDR")]
    listen_address: Option<ListenAddress>,
    /// The path of the metrics [default: /metrics]
    #[arg(long = "web.telemetry-path", value_name = "PATH")]
    telemetry_path: Option<TelemetryPath>,
    /// TLS and basic authentication, in the format of the Prometheus exporter toolkit
    #[arg(long = "web.config.file", value_name = "FILE")]
    web_config_file: Option<PathBuf>,
    /// Load no kernel programs, and run on scans alone
    #[arg(long)]
    no_ebpf: bool,
    /// Pin the probes in this directory of a BPF filesystem, so that the next daemon can take them over
    #[arg(long, value_name = "DIR", env = "CGSTEWARD_PIN_DIRECTORY")]
    pin_directory: Option<PathBuf>,
}

impl Flags {
    fn apply(&self, mut config: Config) -> Config {
        if !self.enforce.is_empty() {
            config.enforce = self.enforce.iter().copied().collect();
            config.enforce_is_from_flag = true;
        }
        let web = &mut config.web;
        web.listen_address = self.listen_address.unwrap_or(web.listen_address);
        web.telemetry_path = self.telemetry_path.as_ref().unwrap_or(&web.telemetry_path).clone();
        web.config_file = self.web_config_file.clone().or(web.config_file.take());
        config.ebpf.enabled &= !self.no_ebpf;
        config.ebpf.pin_directory.clone_from(&self.pin_directory);
        config
    }
}

pub fn run(config: Config, shared: Shared, flags: Flags) -> Result<()> {
    let config = flags.apply(config);
    let web = WebSettings::load(&config.web).map_err(BadInput)?;
    crate::daemon::run(config, web, Arc::new(move || Ok(flags.apply(shared.config()?))))
}
