//! `cgsteward check`

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use clap::Args;
use serde_json::json;

use super::{doctor, output, scan};
use crate::daemon::config::Config;
use crate::daemon::node::Node;
use crate::domain::report::{Finding, Report, SCHEMA, State};
use crate::domain::text::{list, printable, shorten};
use crate::domain::values::parse_duration;
use crate::kernel;
use crate::scheduler::checks::check_all;
use crate::serve::control;

const MAX_DETAIL: usize = 160;

#[derive(Args)]
#[group(skip)]
pub struct Flags {
    #[command(flatten)]
    doctor: doctor::Flags,
    /// Answer "unknown" if there is no result by then
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "4s")]
    timeout: Duration,
}

#[derive(Clone, Copy, Debug)]
enum Health {
    Ok = 0,
    Warning = 1,
    Critical = 2,
    Unknown = 3,
}

pub fn run(config: Result<Config>, flags: Flags, json: bool) -> ExitCode {
    let ((sender, receiver), timeout) = (mpsc::channel(), flags.timeout);
    std::thread::spawn(move || sender.send(config.and_then(|config| diagnose(config, flags))).ok());
    let late = |_| Err(anyhow!("no result in {}", humantime::format_duration(timeout)));
    let report = receiver.recv_timeout(timeout).unwrap_or_else(late);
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

fn diagnose(mut config: Config, flags: Flags) -> Result<Report> {
    let usual = (config.slurm.conf.clone(), config.slurm.version);
    flags.doctor.apply(&mut config);
    let as_the_daemon_sees_it = usual == (config.slurm.conf.clone(), config.slurm.version);
    let roots = kernel::mounts::discover(&config.cgroup_roots)?;
    let same_roots = |report: &Report| {
        roots.iter().map(|root| root.show(&root.top)).eq(report.roots.iter().cloned())
    };
    if as_the_daemon_sees_it
        && let Some(mut report) =
            control::status_within(&config.socket, flags.timeout / 2).ok().filter(same_roots)
    {
        report.escalate(&config.check.critical);
        return Ok(report);
    }
    ensure!(kernel::is_root(), "only root can tell running jobs from ended ones");
    config.limit_scheduler_timeouts(flags.timeout / 4);
    let node = Node::new(config);
    let model = scan::scan_alone(&node)?;
    let mut report = model.report(kernel::now());
    let (results, read) =
        check_all(&node.registry, model.roots(), &model.check_input(), node.check_options());
    report.findings.extend(results.findings().cloned());
    report.unchecked = [node.config.account_problems(), results.unchecked()].concat();
    report.escalate(&node.config.check.critical);
    read.map(|()| report)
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
        let unchecked = report.unchecked.first().map(|check| {
            format!(
                "; not checked: {}",
                shorten(&list([check], report.unchecked.len()), MAX_DETAIL)
            )
        });
        let summary = format!("no findings, {running} running{}", unchecked.unwrap_or_default());
        return Ok((Health::Ok, summary));
    };
    let mut kinds = BTreeMap::<_, usize>::new();
    report.findings.iter().for_each(|finding| *kinds.entry(finding.kind).or_default() += 1);
    let kinds: Vec<_> =
        kinds.iter().map(|(kind, count)| format!("{count} {}", kind.name())).collect();
    let detail = shorten(&format!("{}: {}", worst.subject(), worst.evidence), MAX_DETAIL);
    let health = if weight(&worst).0 { Health::Critical } else { Health::Warning };
    Ok((health, format!("{} ({detail})", kinds.join(", "))))
}
