//! Checks the dashboards and the rules, without a daemon.

use std::process::Command;

use anyhow::Result;

use crate::setup;
use crate::shell::run;

pub fn check() -> Result<()> {
    run(Command::new(setup::prometheus()?.join("promtool")).args([
        "check",
        "config",
        "dashboards/scrape.yml",
    ]))
}
