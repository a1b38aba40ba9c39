//! `cgsteward status`

use anyhow::{Context, Result};

use super::output;
use crate::config::Config;
use crate::serve::control;

pub fn run(config: &Config, json: bool) -> Result<()> {
    let report = control::status(&config.socket);
    output::report(&report.context("this needs root, and a running `cgsteward daemon`")?, json)
}
