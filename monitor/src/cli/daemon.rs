//! `cgsteward daemon`

use anyhow::Result;
use clap::Args;

use crate::config::{Config, ListenAddress};
use crate::domain::action::Repair;

#[derive(Args)]
pub struct Flags {
    /// The repairs to carry out; the others are only reported
    #[arg(long, value_name = "REPAIRS", value_delimiter = ',')]
    enforce: Vec<Repair>,
    /// Where to serve metrics [default: 127.0.0.1:10906]
    #[arg(long = "web.listen-address", value_name = "ADDR")]
    listen_address: Option<ListenAddress>,
    /// Load no kernel programs, and run on scans alone
    #[arg(long)]
    no_ebpf: bool,
}

pub fn run(mut config: Config, flags: Flags) -> Result<()> {
    if !flags.enforce.is_empty() {
        config.enforce = flags.enforce.into_iter().collect();
    }
    config.web.listen_address = flags.listen_address.unwrap_or(config.web.listen_address);
    config.ebpf.enabled &= !flags.no_ebpf;
    crate::daemon::run(config)
}
