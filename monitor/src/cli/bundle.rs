//! `cgsteward bundle`.

use anyhow::{Result, bail};
use clap::Args;

use super::Shared;

#[derive(Args)]
pub struct Flags {}

pub fn run(_shared: &Shared, _flags: &Flags) -> Result<()> {
    bail!("this command is not written yet")
}
