//! `cgsteward epilog`

use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use serde_json::json;

use super::{Shared, output, tell};
use crate::domain::epilog::EpilogReport;
use crate::domain::report::SCHEMA;
use crate::domain::text::printable;
use crate::domain::values::parse_duration;
use crate::serve::control::{self, Request, Response};

#[derive(Args)]
pub struct Flags {
    /// The job whose epilog this is [default: $SLURM_JOB_ID]
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// From an HTCondor hook before a job: act for every job whose starter has gone
    #[arg(long, conflicts_with = "job")]
    earlier_jobs: bool,
    /// Return by then, whatever is left to do
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "30s")]
    timeout: Duration,
    /// Exit 1 if an enforced repair was not carried out, so that Slurm drains the node
    #[arg(long)]
    strict: bool,
}

pub fn run(shared: Shared, Flags { job, earlier_jobs, timeout, strict }: Flags) -> ExitCode {
    let ((sender, receiver), json) = (mpsc::channel(), shared.json);
    // The daemon stops a little sooner, and so can still say why.
    let work = move || sender.send(call(&shared, job, earlier_jobs, timeout.mul_f32(0.9))).ok();
    let late = |_| Err(anyhow!("no result in {}", humantime::format_duration(timeout)));
    let started = std::thread::Builder::new().spawn(work).context("cannot start a thread");
    let answer = started.and_then(|_| receiver.recv_timeout(timeout).unwrap_or_else(late));
    let EpilogReport { actions, undone, warnings } = answer.unwrap_or_else(|error| EpilogReport {
        undone: vec![printable(&format!("{error:#}"))],
        ..EpilogReport::default()
    });
    // A line that cannot be written must not drain the node.
    let _ = match json {
        true => output::json(
            &json!({"schema": SCHEMA, "actions": actions, "undone": undone, "warnings": warnings}),
        ),
        false => actions.iter().try_for_each(|line| output::line(line)),
    };
    warnings.iter().chain(&undone).for_each(|line| tell(line));
    if strict && !undone.is_empty() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

fn call(
    shared: &Shared,
    job: Option<String>,
    earlier_jobs: bool,
    timeout: Duration,
) -> Result<EpilogReport> {
    let request = match job.or_else(|| std::env::var("SLURM_JOB_ID").ok()) {
        _ if earlier_jobs => Request::EarlierJobs { timeout },
        Some(job) => Request::Epilog { job, timeout },
        None => bail!("there is neither --job nor $SLURM_JOB_ID"),
    };
    match shared.ask_daemon(|socket| control::call(socket, &request))? {
        Response::Epilog(report) => Ok(report),
        _ => bail!("the daemon answered another question"),
    }
}
