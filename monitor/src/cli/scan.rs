//! `cgsteward scan`

use anyhow::Result;

use super::{output, progress};
use crate::domain::model::{Model, Task};
use crate::domain::report::Report;
use crate::kernel::now;
use crate::node::Node;
use crate::node::config::Config;
use crate::serve::control;

pub fn run(config: Config, json: bool) -> Result<()> {
    let (_, report) = progress::during("scanning", || inspect(&Node::new(config)))?;
    output::report(&report, json)
}

/// One scan of our own, together with what a daemon has learnt by watching.
pub fn inspect(node: &Node) -> Result<(Model, Report)> {
    let mut model = scan_alone(node)?;
    model.apply(node.perform(model.read_details(now()), model.roots()), now());
    // This report is put together from several, so it cannot say what none of them saw.
    let mut report = Report { unseen: Vec::new(), ..model.report(now()) };
    if let Ok(watched) = control::status(&node.config.socket) {
        report.merge_daemon_report(&watched);
    }
    Ok((model, report))
}

pub fn scan_alone(node: &Node) -> Result<Model> {
    let mut model = node.scan(node.policy(None, false))?;
    // A root without the memory controller has no pressure to report.
    node.read_memory(&mut model, false).ok();
    model.apply(node.perform(Task::ReadAccount(model.account_query()), model.roots()), now());
    model.apply(node.perform(model.check_all_placements(), model.roots()), now());
    model.apply(node.perform(model.find_blocked(), model.roots()), now());
    model.apply(node.perform(Task::ReadProcesses, model.roots()), now());
    let fences = model.read_fences(now());
    model.apply(node.perform(fences, model.roots()), now());
    Ok(model)
}
