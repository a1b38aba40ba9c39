//! `cgsteward reclaim`

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use serde::Serialize;

use super::dying::{advice_by_cause, pinning_files, print_pinning};
use super::{output, progress, signals, tell};
use crate::domain::action::{Action, Reclaim, Repair};
use crate::domain::leftovers::LeftoverObject;
use crate::domain::memory::Census;
use crate::domain::model::Model;
use crate::domain::outcome::Outcome;
use crate::domain::path::CgroupPath;
use crate::domain::report::SCHEMA;
use crate::domain::text::{bytes, count};
use crate::kernel::now;
use crate::node::Node;
use crate::node::config::{Config, Subtree};

/// Pages that were dirty or recently used go in a later pass.
const MAX_PASSES: usize = 5;
/// The kernel releases a cgroup some time after its last page.
const RELEASE_LAG: Duration = Duration::from_secs(1);
const CENSUS_TRIES: usize = 3;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Flags {
    /// Say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Also reclaim in this subtree of the memory hierarchy, such as /system.slice; may be repeated
    #[arg(long = "subtree", value_name = "PATH")]
    subtrees: Vec<Subtree>,
}

#[derive(Serialize)]
struct Summary {
    schema: u32,
    dry_run: bool,
    before: DyingTotals,
    after: DyingTotals,
    actions: Vec<String>,
    /// Why some remain, and how many for each reason.
    remaining: BTreeMap<String, usize>,
    /// The tmpfs files and segments that pin those.
    files: Vec<LeftoverObject>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct DyingTotals {
    count: usize,
    pinned_bytes: u64,
}

pub fn run(mut config: Config, flags: Flags, json: bool) -> Result<()> {
    config.enforce = [Repair::Reclaim].into_iter().filter(|_| !flags.dry_run).collect();
    config.memory.reclaim_subtrees.extend(flags.subtrees);
    let node = Node::new(config);
    let mut model = node.scan(node.policy(None, false))?;
    if !flags.dry_run {
        node.prepare_to_act(model.roots())?;
        // It goes on to say what it has achieved.
        signals::stop_actions(node.executor.shutdown.clone(), drop)?;
    }

    let mut census = take_census(&node, &mut model)?;
    let (before, mut results) = (DyingTotals::of(&census), BTreeMap::new());
    for pass in 0..MAX_PASSES {
        let mut done = false;
        for (action, target) in model.reclaim_actions() {
            let outcome = reclaim(&node, &model, &action, &target);
            done |= outcome == Outcome::Done;
            results.insert(action.subject().to_string(), (action.describe(&outcome), outcome));
        }
        if !done {
            break;
        }
        std::thread::sleep(RELEASE_LAG);
        let earlier =
            DyingTotals::of(&std::mem::replace(&mut census, take_census(&node, &mut model)?));
        if pass > 0 && DyingTotals::of(&census) >= earlier {
            break;
        }
    }

    let failed = results.values().any(|(_, outcome)| matches!(outcome, Outcome::Failed(_)));
    let next_step = |parent: &CgroupPath| match results.get(&parent.to_string()) {
        Some((_, Outcome::Done)) => {
            "it is dirty or in use, or dropping files from the cache could not reach it"
        }
        Some((_, Outcome::DryRun)) => "without --dry-run, what is not dirty or in use is freed",
        _ => "try again once the reason above has gone",
    };
    let remaining = advice_by_cause(census.dying.iter(), &node.config.memory.subtrees(), next_step);
    let pinning = pinning_files(&node, &census);
    let files = census.dying.iter().filter_map(|dying| pinning.get(&dying.id)).flatten();
    let summary = Summary {
        files: files.cloned().collect(),
        schema: SCHEMA,
        dry_run: flags.dry_run,
        before,
        after: DyingTotals::of(&census),
        actions: results.into_values().map(|(message, _)| message).collect(),
        remaining,
    };
    match json {
        true => output::json(&summary)?,
        false => print(&summary).and_then(|()| print_pinning(census.dying.iter(), &pinning))?,
    }
    ensure!(!failed, "not everything could be reclaimed");
    Ok(())
}

/// One that raced with the kernel would count too few, so it is taken again.
fn take_census(node: &Node, model: &mut Model) -> Result<Census> {
    let mut tries = 1;
    loop {
        let reading = progress::during("counting dying cgroups", || node.read_memory(model, true));
        let census = reading?.census;
        let census = census.map_err(|reason| anyhow!("cannot find the dying cgroups: {reason}"))?;
        if !census.partial {
            return Ok(census);
        } else if tries == CENSUS_TRIES {
            tell("cgroups keep going during the census, so its counts may be low");
            return Ok(census);
        }
        tries += 1;
    }
}

fn reclaim(node: &Node, model: &Model, action: &Action, target: &Reclaim) -> Outcome {
    let told = Cell::new(now());
    let doing = format!("reclaiming in {}", action.subject());
    let show_charge = |charged| {
        if now().since(told.get()) > PROGRESS_INTERVAL {
            told.set(now());
            let message = format!("{doing}: {} charged", bytes(charged));
            if !progress::update(&message) {
                tell(&message);
            }
        }
    };
    let attempt = progress::during(&doing, || {
        node.executor.reclaim(model.roots(), action, target, &|| node.programs(), &show_charge)
    });
    attempt.err().unwrap_or(Outcome::Done)
}

fn print(summary: &Summary) -> Result<()> {
    summary.actions.iter().try_for_each(|message| output::line(message))?;
    output::line(&match summary.after == summary.before {
        true => format!("unchanged: {}", summary.before),
        false => format!("before: {}\nafter:  {}", summary.before, summary.after),
    })?;
    summary.remaining.iter().try_for_each(|(reason, n)| output::line(&format!("  {n} {reason}")))
}

impl DyingTotals {
    fn of(census: &Census) -> Self {
        Self {
            count: census.dying.len(),
            pinned_bytes: census.dying.iter().map(|dying| dying.pinned_bytes).sum(),
        }
    }
}

impl std::fmt::Display for DyingTotals {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} pinning {}",
            count(self.count, "dying cgroup", "dying cgroups"),
            bytes(self.pinned_bytes)
        )
    }
}
