//! `cgsteward status`

use anyhow::Result;

use super::output;
use crate::daemon::config::Config;
use crate::serve::control;

pub fn run(config: &Config, json: bool) -> Result<()> {
    output::report(&control::status(&config.socket)?, json)
}
