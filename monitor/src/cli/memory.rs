//! `cgsteward memory`

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use serde::Serialize;

use super::{output, progress};
use crate::domain::ram::{Account, Class};
use crate::domain::report::{FindingKind, SCHEMA};
use crate::domain::text::{bytes, count, list};
use crate::kernel;
use crate::node::Node;
use crate::node::config::Config;
use crate::serve::control;

/// `--json` has every owner.
const MAX_OWNERS: usize = 20;
const BAR_WIDTH: u64 = 30;

#[derive(Serialize)]
struct Output {
    schema: u32,
    #[serde(flatten)]
    account: Account,
}

pub fn run(config: Config, json: bool) -> Result<()> {
    let socket = config.socket.clone();
    // Only a daemon knows which jobs have ended, so without one each job with a cgroup is listed as a job.
    let read = || {
        control::memory(&socket).or_else(|error| {
            ensure!(kernel::is_root(), "{error:#}; without the daemon, this needs root");
            let node = Node::new(config);
            let mut model = node.scan(node.policy(None, false))?;
            // Without a census, the ended jobs' tmpfs files are listed together.
            node.read_memory(&mut model, true).ok();
            node.read_account(model.roots(), model.account_query())
        })
    };
    let account = progress::during("adding up the node's memory", read)?;
    if json {
        return output::json(&Output { schema: SCHEMA, account });
    }
    print(&account)?;
    let mut findings = control::status(&socket).map(|report| report.findings).unwrap_or_default();
    findings.retain(|finding| finding.kind == FindingKind::MemoryShort);
    findings.first().map_or(Ok(()), |_| output::line(""))?;
    output::findings(&findings)
}

/// The reclaimable part is drawn lighter.
pub fn bar(size: u64, reclaimable: u64, total: u64, width: u64) -> String {
    let cells = |amount: u64| {
        (amount * width + total / 2)
            .checked_div(total)
            .and_then(|it| usize::try_from(it).ok())
            .unwrap_or(0)
    };
    let held = cells(size.saturating_sub(reclaimable));
    "█".repeat(held) + &"░".repeat(cells(size) - held)
}

fn print(account: &Account) -> Result<()> {
    let (total, has_bars) = (account.total_bytes, io::stdout().is_terminal());
    let row = |name: String, size: u64, reclaimable: u64| {
        let share = format!("{:.1}%", 100.0 * size as f64 / total as f64);
        let bar = if has_bars { bar(size, reclaimable, total, BAR_WIDTH) } else { String::new() };
        let reclaimable = if reclaimable == 0 { "-".to_owned() } else { bytes(reclaimable) };
        [name, bytes(size), share, reclaimable, bar]
    };
    let (largest, rest) = account.by_owner.split_at(account.by_owner.len().min(MAX_OWNERS));
    let others = (!rest.is_empty()).then(|| {
        let name = count(rest.len(), "smaller owner", "smaller owners");
        row(
            name,
            rest.iter().map(|it| it.bytes).sum(),
            rest.iter().map(|it| it.reclaimable_bytes).sum(),
        )
    });
    let owners = largest.iter().map(|it| row(it.owner.clone(), it.bytes, it.reclaimable_bytes));
    output::table(["OWNER", "SIZE", "SHARE", "RECLAIMABLE", ""], owners.chain(others))?;
    output::line("")?;
    let kinds = account.by_kind.iter();
    let kinds =
        kinds.map(|it| row(<&str>::from(it.kind).to_owned(), it.bytes, it.reclaimable_bytes));
    output::table(["KIND", "SIZE", "SHARE", "RECLAIMABLE", ""], kinds)?;
    output::line("")?;
    if !account.slabs.is_empty() {
        let slabs = account.slabs.iter().map(|slab| format!("{} {}", slab.name, bytes(slab.bytes)));
        output::line(&format!("The largest slab caches: {}.", list(slabs, 0)))?;
    }
    output::notes(&account.notes)?;
    let reclaimable = account.by_kind.iter().map(|share| share.reclaimable_bytes).sum();
    let [total, free, reclaimable] = [total, account.of_class(Class::Free), reclaimable].map(bytes);
    output::line(&format!("{total} in all, {free} free, {reclaimable} reclaimable"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_bar_shows_what_is_held_before_what_is_reclaimable() {
        assert_eq!([super::bar(50, 20, 100, 10), super::bar(1, 0, 100, 10)], ["███░░", ""]);
    }
}
