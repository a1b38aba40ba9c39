//! `cgsteward check`

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::json;

use super::{doctor, output, scan};
use crate::config::Config;
use crate::domain::report::{Finding, Report, SCHEMA, State};
use crate::domain::text::printable;
use crate::kernel;
use crate::node::Node;
use crate::observe::health;
use crate::serve::control;

/// NHC's `check_cmd_status` allows 5 s.
const DEADLINE: Duration = Duration::from_secs(4);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_DETAIL: usize = 160;

#[derive(Clone, Copy, Debug)]
enum Health {
    Ok = 0,
    Warning = 1,
    Critical = 2,
    Unknown = 3,
}

pub fn run(config: Result<Config>, flags: doctor::Flags, json: bool) -> ExitCode {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(config.and_then(|config| examine(config, flags))).ok());
    let report =
        receiver.recv_timeout(DEADLINE).unwrap_or_else(|_| Err(anyhow!("no result in 4s")));
    let (health, summary) = report
        .and_then(|report| judge(&report))
        .unwrap_or_else(|error| (Health::Unknown, printable(&format!("{error:#}"))));
    let word = format!("{health:?}").to_uppercase();
    // The exit status carries the verdict even if the line cannot be written.
    let _ = match json {
        true => output::json(
            &json!({"schema": SCHEMA, "status": word.to_lowercase(), "summary": summary}),
        ),
        false => output::line(&format!("{word}: {summary}")),
    };
    ExitCode::from(health as u8)
}

fn examine(mut config: Config, flags: doctor::Flags) -> Result<Report> {
    let usual = (config.slurm.conf.clone(), config.slurm.version);
    flags.apply(&mut config);
    let as_the_daemon_sees_it = usual == (config.slurm.conf.clone(), config.slurm.version);
    let roots = kernel::mounts::discover(&config.cgroup_roots)?;
    let same_roots = |report: &Report| {
        roots.iter().map(|root| root.show(&root.top)).eq(report.roots.iter().cloned())
    };
    if as_the_daemon_sees_it
        && let Some(report) = control::status(&config.socket).ok().filter(same_roots)
    {
        return Ok(report);
    }
    ensure!(kernel::is_root(), "only root can tell running jobs from ended ones");
    config.slurm.timeout = config.slurm.timeout.min(COMMAND_TIMEOUT);
    config.htcondor.timeout = config.htcondor.timeout.min(COMMAND_TIMEOUT);
    let node = Node::new(config);
    let (model, mut report) = scan::look_alone(&node)?;
    let checkup = health::check(
        &node.config,
        model.roots(),
        &model.patient(),
        node.config.slurm.check_allocation,
    )?;
    report.findings.extend(checkup.findings);
    Ok(report)
}

fn judge(report: &Report) -> Result<(Health, String)> {
    let weight =
        |finding: &&Finding| (finding.critical && !finding.provisional, !finding.provisional);
    let Some(worst) = report.findings.iter().rev().max_by_key(weight) else {
        if let Some(note) = report.notes.iter().find(|note| !note.starts_with("no scheduler tree"))
        {
            bail!("{note}");
        }
        let running = report.jobs.iter().filter(|job| job.state == State::Running).count();
        return Ok((Health::Ok, format!("no findings, {running} running")));
    };
    let mut kinds = BTreeMap::<_, usize>::new();
    report.findings.iter().for_each(|finding| *kinds.entry(finding.kind).or_default() += 1);
    let kinds: Vec<_> =
        kinds.iter().map(|(kind, count)| format!("{count} {}", kind.name())).collect();
    let detail: String =
        format!("{}: {}", worst.subject(), worst.evidence).chars().take(MAX_DETAIL).collect();
    let health = if weight(&worst).0 { Health::Critical } else { Health::Warning };
    Ok((health, format!("{} ({detail})", kinds.join(", "))))
}
