//! `cgsteward unkillable`

use anyhow::{Result, bail};
use clap::Args;
use serde_json::json;

use super::output;
use crate::domain::history::{Entry, Fact, StuckProcess, StuckProcesses, When};
use crate::domain::job::JobName;
use crate::domain::report::SCHEMA;
use crate::kernel::visibility::hidden_processes;
use crate::kernel::{mounts, now};
use crate::node::config::Config;
use crate::observe::processes::{Unkillable, find_unkillable};

/// In one entry of the history.
const MAX_RECORDED: usize = 16;
const MAX_FUNCTIONS: usize = 8;

#[derive(Args)]
pub struct Flags {
    /// Add them to the history of this Slurm job, but for those in another job's cgroups
    #[arg(long, value_name = "ID")]
    record: Option<u32>,
}

pub fn run(config: &Config, Flags { record }: Flags, json: bool) -> Result<()> {
    if let Some(reason) = hidden_processes() {
        bail!("{reason}; run on the host, as root");
    }
    let found = find_unkillable(&mounts::discover(&config.cgroup_roots)?, &config.registry())?;
    if let Some(id) = record {
        // A directory that is named by its SLUID may be any job's.
        let is_anothers = |one: &Unkillable| {
            one.job
                .as_ref()
                .is_some_and(|job| matches!(job.name, JobName::Number(own) if own != id))
        };
        let its = found.iter().filter(|one| !is_anothers(one));
        let fact = Fact::Unkillable(StuckProcesses {
            processes: its
                .take(MAX_RECORDED)
                .map(|one| StuckProcess { uid: one.process.uid, description: describe(one) })
                .collect(),
        });
        let entry = Entry { scheduler: "slurm".to_owned(), job: id.to_string(), fact };
        config.history_file().append(&[(When::At(now()), entry)])?;
    }
    if json {
        let row = |Unkillable { process, job, stack }: &Unkillable| {
            let (scheduler, job) =
                job.as_ref().map(|job| (job.scheduler.name, job.name.to_string())).unzip();
            json!({"process": process, "scheduler": scheduler, "job": job, "stack": stack})
        };
        return output::json(
            &json!({"schema": SCHEMA, "processes": Vec::from_iter(found.iter().map(row))}),
        );
    }
    found.iter().try_for_each(|one| output::line(&describe(one)))
}

fn describe(Unkillable { process, job, stack }: &Unkillable) -> String {
    let job = job.as_ref().map(|job| format!(" of {job}")).unwrap_or_default();
    let functions = match &stack[..stack.len().min(MAX_FUNCTIONS)] {
        [] => process.wait_channel.clone().unwrap_or_else(|| "the kernel".to_owned()),
        functions => functions.join(" < "),
    };
    format!("process {process}{job} is blocked in {functions}")
}
