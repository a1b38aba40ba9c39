//! `cgsteward doctor`

mod installation;

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::Args;
use serde::Serialize;

use super::{BadInput, output, scan};
use crate::domain::checks::{Check, CheckResults, Status};
use crate::domain::memory::ID_LIMIT;
use crate::domain::model::Input;
use crate::domain::report::{Finding, FindingKind, Report};
use crate::domain::roots::Roots;
use crate::domain::text::{count, list};
use crate::execute::left_raised;
use crate::kernel::{self, ebpf};
use crate::node::Node;
use crate::node::config::Config;
use crate::observe::features::{self, Feature};
use crate::observe::self_check;
use crate::scheduler::checks::{CheckOptions, check_all};
use crate::scheduler::site;
use crate::scheduler::slurm::keys::Version;

/// Findings of one kind that are shown in full. `--json` has all of them.
const MAX_SHOWN: usize = 20;

#[derive(Args)]
pub struct Flags {
    /// Check this slurm.conf, and the cgroup.conf beside it
    #[arg(long, value_name = "FILE")]
    slurm_conf: Option<PathBuf>,
    /// Judge the files as this release of Slurm would
    #[arg(long, value_name = "X.Y")]
    slurm_version: Option<Version>,
}

impl Flags {
    pub fn apply(self, config: &mut Config) {
        config.slurm.conf = self.slurm_conf.or(config.slurm.conf.take());
        config.slurm.version = self.slurm_version.or(config.slurm.version);
    }
}

#[derive(Serialize)]
struct Diagnosis {
    #[serde(flatten)]
    report: Report,
    checks: Vec<Check>,
    features: Vec<Feature>,
}

pub fn run(mut config: Config, flags: Flags, json: bool) -> Result<()> {
    flags.apply(&mut config);
    config.ebpf.ring_buffer_bytes = 4096;
    let node = Node::new(config);
    let (mut model, mut report) = scan::inspect(&node)?;
    let options =
        CheckOptions { always_ask_controller: true, wants_hooks: true, ..node.check_options() };
    let (settings, read) = check_all(&node.registry, model.roots(), &model.check_input(), options);
    read.map_err(BadInput)?;

    let mut results = CheckResults::default();
    let features = check_kernel(&mut results, &node, model.roots());
    let verdict = |found| if found { Status::Failed } else { Status::Passed };
    // Only with the settings is it known how much memory a scheduler offers.
    model.apply(Input::SettingsChecked(settings.clone()), kernel::now());
    if report.findings.iter().all(|finding| finding.kind != FindingKind::MemoryShort) {
        report.findings.extend(model.memory_shortage());
    }
    let pressed = report.findings.iter().any(|finding| finding.kind == FindingKind::KmemPressure);
    match model.memory() {
        Some(memory) => results.note(
            "memory cgroups",
            verdict(pressed),
            format!("{} of {ID_LIMIT} ids in use, {} dying", memory.ids_used(), memory.dying()),
        ),
        None => results.note(
            "memory cgroups",
            Status::Skipped,
            "no cgroup root has the memory controller",
        ),
    }
    let troubled = report.findings.iter().filter(|finding| finding.job.is_some()).count();
    let jobs = format!(
        "{}, {}",
        count(report.jobs.len(), "job", "jobs"),
        count(troubled, "finding", "findings")
    );
    results.note("jobs", verdict(troubled > 0), jobs);
    check_last_reclaim(&mut results, model.roots());
    check_scratch(&mut results, &node);
    for problem in node.config.account_problems() {
        results.note("accounts", Status::Unchecked, problem);
    }
    report.unchecked = [node.config.account_problems(), settings.unchecked()].concat();
    report.notes.extend(settings.notes);
    report.notes.extend(site::unmatched_trees(model.roots(), &node.registry));
    results.checks.extend(settings.checks);
    report.findings.extend(results.findings().cloned());
    report.escalate(&node.config.check.critical);
    // A fault of our own installation drains no node, even where `config` findings are critical.
    let own = installation::check(&node.config, settings.hooks);
    report.findings.extend(own.findings().cloned());
    for check in &own.checks {
        match check.status {
            // A blind daemon's entry starts with its cause.
            Status::Failed if check.findings.is_empty() => {
                report.unchecked.push(check.detail.clone())
            }
            Status::Unchecked => report.unchecked.push(format!("{}: {}", check.name, check.detail)),
            _ => {}
        }
    }
    report.notes.extend(own.notes);
    results.checks.extend(own.checks);

    let diagnosis = Diagnosis { report, checks: results.checks, features };
    if json { output::json(&diagnosis) } else { print(diagnosis) }
}

fn check_kernel(results: &mut CheckResults, node: &Node, roots: &Roots) -> Vec<Feature> {
    let mut programs = node.programs();
    let attached = match &mut programs {
        Ok(programs) => programs.attach(),
        Err(error) => Err(anyhow!("{error:#}")),
    };
    self_check::check(results, &attached);
    let descent = match (&mut programs, &attached) {
        (Ok(programs), Ok(attached)) => programs
            .follow_descent(attached, &node.registry, &node.registry.trusted)
            .map(|_| "tracepoint".to_owned())
            .map_err(|error| ebpf::brief(&error)),
        _ => Err(anyhow!(features::NO_EBPF)),
    };
    features::probe(roots, programs.as_deref_mut().ok(), attached.as_ref().ok(), descent)
}

fn check_scratch(results: &mut CheckResults, node: &Node) {
    const NAME: &str = "scratch";
    if node.config.leftovers.scratch_paths.is_empty() {
        return;
    }
    let finding = |evidence| {
        Finding::of_node(
            FindingKind::Config,
            evidence,
            "name only directories of root's, on this node's own filesystems".into(),
        )
    };
    match node.scratch_refusals() {
        Ok(refusals) => results.expect_none(
            NAME,
            "each of `scratch_paths` is local, and the system's",
            refusals.into_iter().map(finding),
        ),
        Err(error) => results.note(NAME, Status::Unchecked, error.to_string()),
    }
}

fn check_last_reclaim(results: &mut CheckResults, roots: &Roots) {
    const NAME: &str = "last reclaim";
    let raised = match left_raised(roots) {
        Ok(raised) => raised,
        Err(error) => return results.note(NAME, Status::Unchecked, error.to_string()),
    };
    let evidence = format!(
        "a reclaim was cut short, and left memory.min at max in {}",
        list(raised.iter().take(2), raised.len())
    );
    let advice = "run `cgsteward reclaim` or start the daemon, which restore the old values";
    let found = (!raised.is_empty())
        .then(|| Finding::of_node(FindingKind::Config, evidence, advice.into()));
    results.expect_none(NAME, "none left a memory.min to restore", found);
}

fn print(Diagnosis { mut report, checks, features }: Diagnosis) -> Result<()> {
    let rows = checks.into_iter().map(|check| {
        let status = match check.status {
            Status::Passed => "ok",
            Status::Failed => "PROBLEM",
            Status::Unchecked | Status::Skipped | Status::Postponed => "not checked",
        };
        [check.name.to_owned(), status.to_owned(), check.detail]
    });
    output::table(["CHECK", "RESULT", "DETAIL"], rows)?;
    output::line("")?;
    let rows = features.into_iter().map(|Feature { name, detail, consequence, .. }| {
        let (here, detail) = match consequence {
            Some(consequence) => ("MISSING", format!("{detail}\nso {consequence}")),
            None => ("ok", detail),
        };
        [name.to_owned(), here.to_owned(), detail]
    });
    output::table(["FEATURE", "HERE", "DETAIL"], rows)?;
    report.findings.sort_by_key(|finding| finding.kind);
    for alike in report.findings.chunk_by(|a, b| a.kind == b.kind) {
        for finding in alike.iter().take(MAX_SHOWN) {
            let mark = if finding.provisional { " (provisional)" } else { "" };
            let (kind, subject) = (finding.kind.name(), finding.subject());
            output::line(&format!(
                "\n{kind}{mark}: {subject}\n  {}\n  fix: {}",
                finding.evidence, finding.advice
            ))?;
        }
        if alike.len() > MAX_SHOWN {
            output::line(&format!("\nand {} more of that kind", alike.len() - MAX_SHOWN))?;
        }
    }
    output::line("")?;
    report.notes.iter().try_for_each(|note| output::line(&format!("note: {note}")))?;
    output::line(&count(report.findings.len(), "finding", "findings"))
}
