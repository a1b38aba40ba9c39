//! `cgsteward clean`

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;
use signal_hook::low_level::emulate_default_handler;

use super::{output, progress, signals, tell};
use crate::domain::action::{ActionResult, Repair};
use crate::domain::model::{Input, Model};
use crate::domain::outcome::Outcome;
use crate::domain::report::{FindingKind, Report};
use crate::domain::text::{count, span};
use crate::kernel::{mounts, now};
use crate::node::Node;
use crate::node::config::Config;

#[derive(Args)]
pub struct Flags {
    /// Say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Also kill the processes of jobs that are proved to have ended
    #[arg(long)]
    kill: bool,
    /// Reclaim each job's memory before its removal, so that it leaves nothing dying
    #[arg(long)]
    reclaim: bool,
}

#[derive(Serialize)]
struct Summary {
    dry_run: bool,
    actions: Vec<ActionReport>,
    /// What is left.
    #[serde(flatten)]
    report: Report,
}

#[derive(Serialize)]
struct ActionReport {
    action: &'static str,
    scheduler: Option<&'static str>,
    job: Option<String>,
    cgroups: Vec<String>,
    result: &'static str,
    message: String,
}

pub fn run(mut config: Config, flags: &Flags, json: bool) -> Result<()> {
    let reclaim = flags.reclaim || config.enforce.contains(&Repair::Reclaim);
    let wanted = [
        Some(Repair::Remove),
        flags.kill.then_some(Repair::Kill),
        reclaim.then_some(Repair::Reclaim),
    ];
    config.enforce = wanted.into_iter().flatten().filter(|_| !flags.dry_run).collect();
    let node = Node::new(config);
    if !flags.dry_run {
        node.prepare_to_act(&mounts::discover(&node.config.cgroup_roots)?)?;
        let die = |signal| drop(emulate_default_handler(signal));
        signals::stop_actions(node.executor.shutdown.clone(), die)?;
    }
    let mut model = node.scan(node.policy(None, flags.kill))?;
    if awaits_grace(&model, flags) {
        tell(&format!("checking again in {}, the grace period", span(node.config.grace)));
    }

    let results = work(&node, &mut model, flags);
    let report = model.report(now());
    let is_undone = |result: &&ActionResult| match result.outcome {
        Outcome::Failed(_) | Outcome::Busy(_) => true,
        Outcome::Signalled(_) => report.findings.iter().any(|finding| {
            finding.kind != FindingKind::Leaked
                && finding.subject() == result.action.subject().to_string()
        }),
        Outcome::Done | Outcome::DryRun | Outcome::Refused(_) => false,
    };
    let undone = results.iter().filter(is_undone).count();
    let done = |result @ ActionResult { action, outcome, .. }: &ActionResult| ActionReport {
        action: action.name(),
        scheduler: action.subject().scheduler().map(|scheduler| scheduler.name),
        job: action.subject().id().map(str::to_owned),
        cgroups: action.cgroups().iter().map(|(cgroup, _)| model.roots().show(cgroup)).collect(),
        result: outcome.name(),
        message: result.describe(),
    };
    let summary =
        Summary { dry_run: flags.dry_run, actions: results.iter().map(done).collect(), report };
    if json { output::json(&summary) } else { print(summary) }?;
    ensure!(undone == 0, "{} could not be carried out", count(undone, "action", "actions"));
    Ok(())
}

/// Whether a job that this run could clean has not yet been watched for a grace period.
fn awaits_grace(model: &Model, flags: &Flags) -> bool {
    model.has_provisional(FindingKind::Leaked)
        || flags.kill && model.has_provisional(FindingKind::Stray)
}

/// Runs the model until it has nothing left to do. Returns the last attempt at each action.
fn work(node: &Node, model: &mut Model, flags: &Flags) -> Vec<ActionResult> {
    let (mut results, mut positions) = (Vec::new(), BTreeMap::new());
    let mut record = |attempt @ ActionResult { action, .. }: &ActionResult| {
        let name = (action.name(), action.subject().to_string());
        match *positions.entry(name).or_insert(results.len()) {
            position if position < results.len() => results[position] = attempt.clone(),
            _ => results.push(attempt.clone()),
        }
    };
    while let Some(wake) = model.wake_at() {
        let pause = wake.since(now());
        if !pause.is_zero() {
            let message = match awaits_grace(model, flags) {
                true => "waiting for the grace period to end",
                false => "waiting to check again",
            };
            progress::sleep(message, pause);
        }
        progress::during("cleaning", || {
            for task in model.plan(now()) {
                let input = node.perform(task, model.roots());
                if let Input::Acted(attempts) = &input {
                    attempts.iter().for_each(&mut record);
                }
                model.apply(input, now());
            }
        });
    }
    results
}

fn print(Summary { dry_run, actions, mut report }: Summary) -> Result<()> {
    output::lines(actions.iter().map(|done| done.message.as_str()))?;
    report.findings.retain(|finding| !dry_run || finding.kind != FindingKind::Leaked);
    output::findings(&report.findings)?;
    output::notes(&report.notes)?;
    let (verb, result) =
        if dry_run { ("would remove", Outcome::DryRun) } else { ("removed", Outcome::Done) };
    let jobs =
        actions.iter().filter(|done| done.action == "remove" && done.result == result.name());
    output::line(&format!("{verb} the cgroups of {}", count(jobs.count(), "job", "jobs")))
}
