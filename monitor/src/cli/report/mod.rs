//! `cgsteward report`

mod fleet;
mod text;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;

use super::{BadInput, Shared, output};
use crate::domain::repairs::advice::Advice;
use crate::domain::repairs::sum::RepairReport;
use crate::domain::values::parse_duration;
use crate::kernel;
use crate::node::Node;

#[derive(Args)]
pub struct Flags {
    /// The time to sum over, up to now
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "7d")]
    since: Duration,
    /// Sum what `report --json` printed on many nodes, also as clush or pdsh passes it on; - is standard input
    #[arg(value_name = "FILE", conflicts_with = "since")]
    files: Vec<PathBuf>,
}

#[derive(Serialize)]
struct Output<'a> {
    #[serde(flatten)]
    report: &'a RepairReport,
    advice: &'a Advice,
    skipped: &'a [String],
}

pub fn run(shared: &Shared, Flags { since, files }: &Flags) -> Result<()> {
    let (report, skipped) = if files.is_empty() {
        let config = shared.config().map_err(BadInput)?;
        ensure!(
            kernel::is_root(),
            "the record of repairs names every user, so this needs root; use sudo"
        );
        (Node::new(config).report_repairs(*since)?, Vec::new())
    } else {
        fleet::read(files)?
    };
    let advice = Advice::from(&report);
    if shared.json {
        output::json(&Output { report: &report, advice: &advice, skipped: &skipped })
    } else {
        text::print(&report, &advice, skipped.len())
    }
}
