//! `cgsteward check`

use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::{doctor, output, scan, service};
use crate::domain::health::Verdict;
use crate::domain::model::Input;
use crate::domain::report::{Report, SCHEMA};
use crate::domain::text::printable;
use crate::domain::values::parse_duration;
use crate::kernel;
use crate::node::Node;
use crate::node::config::Config;
use crate::scheduler::checks::check_all;
use crate::serve::control;

#[derive(Args)]
#[group(skip)]
pub struct Flags {
    #[command(flatten)]
    doctor: doctor::Flags,
    /// Answer "unknown" if there is no result by then
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "4s")]
    timeout: Duration,
    /// Add the evidence, which can name users, jobs and programs, and so is not for a drain reason
    #[arg(long)]
    evidence: bool,
}

pub fn run(config: Result<Config>, flags: Flags, json: bool) -> ExitCode {
    let (sender, receiver) = mpsc::channel();
    let Flags { timeout, evidence: with_evidence, .. } = flags;
    std::thread::spawn(move || {
        let verdict = match config {
            Ok(config) => diagnose(config, flags)
                .unwrap_or_else(|error| failure("the node could not be checked", &error)),
            Err(error) => failure("the config or a flag is not valid", &error),
        };
        sender.send(verdict).ok()
    });
    let Verdict { health, summary, undecided, evidence } =
        receiver.recv_timeout(timeout).unwrap_or_else(|_| {
            Verdict::unknown(format!("no result in {}", humantime::format_duration(timeout)), None)
        });
    let word = format!("{health:?}").to_uppercase();
    let evidence = if with_evidence { evidence } else { None };
    // The exit status carries the verdict even if the line cannot be written.
    let _ = match (json, evidence) {
        (true, evidence) => output::json(&json!({
            "schema": SCHEMA,
            "status": word.to_lowercase(),
            "summary": summary,
            "undecided": undecided,
            "evidence": evidence,
        })),
        (false, Some(evidence)) => output::line(&format!("{word}: {summary} ({evidence})")),
        (false, None) => output::line(&format!("{word}: {summary}")),
    };
    ExitCode::from(health as u8)
}

/// An error can quote a path or an account, so it is only evidence.
fn failure(summary: &str, error: &anyhow::Error) -> Verdict {
    Verdict::unknown(summary, Some(printable(&format!("{error:#}"))))
}

fn diagnose(mut config: Config, flags: Flags) -> Result<Verdict> {
    let usual = (config.slurm.conf.clone(), config.slurm.version);
    flags.doctor.apply(&mut config);
    let as_the_daemon_sees_it = usual == (config.slurm.conf.clone(), config.slurm.version);
    let roots = kernel::mounts::discover(&config.cgroup_roots)?;
    let same_roots = |report: &Report| {
        roots.iter().map(|root| root.show(&root.top)).eq(report.roots.iter().cloned())
    };
    let answer = control::status_within(&config.socket, flags.timeout / 2);
    let lacks_daemon =
        answer.as_ref().is_err_and(|error| service::missing_daemon(&config, error).is_some());
    let critical = config.check.critical.clone();
    let mut report = match answer {
        Ok(report) if as_the_daemon_sees_it && same_roots(&report) => report,
        _ if !kernel::is_root() => {
            return Ok(Verdict::unknown("only root can tell running jobs from ended ones", None));
        }
        _ => {
            config.limit_scheduler_timeouts(flags.timeout / 4);
            look_alone(&Node::new(config))?
        }
    };
    report.escalate(&critical);
    Ok(Verdict::of(&report, &critical, lacks_daemon))
}

fn look_alone(node: &Node) -> Result<Report> {
    let mut model = scan::scan_alone(node)?;
    let (results, read) =
        check_all(&node.registry, model.roots(), &model.check_input(), node.check_options());
    read?;
    model.apply(Input::SettingsChecked(results), kernel::now());
    Ok(model.report(kernel::now()))
}
