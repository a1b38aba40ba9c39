//! `cgsteward scan`

use anyhow::Result;

use super::output;
use crate::config::Config;
use crate::domain::model::Model;
use crate::domain::report::Report;
use crate::kernel::now;
use crate::node::Node;
use crate::serve::control;

pub fn run(config: Config, json: bool) -> Result<()> {
    output::report(&look(&Node::new(config))?.1, json)
}

/// One look of our own, together with what a daemon has learnt by watching.
pub fn look(node: &Node) -> Result<(Model, Report)> {
    let (model, mut report) = look_alone(node)?;
    if let Ok(watched) = control::status(&node.config.socket) {
        report.corroborate(&watched);
    }
    Ok((model, report))
}

pub fn look_alone(node: &Node) -> Result<(Model, Report)> {
    let mut model = node.scan(node.config.policy(None, false))?;
    // A root without the memory controller has no pressure to report.
    node.read_memory(&mut model, false).ok();
    model.apply(node.perform(model.examine_all(), model.roots()), now());
    model.apply(node.perform(model.find_blocked(), model.roots()), now());
    let report = model.report(now());
    Ok((model, report))
}
