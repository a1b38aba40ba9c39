//! `cgsteward unkillable`

use std::env;

use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;

use super::output;
use crate::domain::report::SCHEMA;
use crate::kernel::visibility::hidden_processes;
use crate::node::config::Config;
use crate::node::unkillable;
use crate::serve::control;

#[derive(Args)]
pub struct Flags {
    /// Add them to the history of this Slurm job, but for those in another job's cgroups
    #[arg(long, value_name = "ID")]
    record: Option<u32>,
}

pub fn run(config: &Config, Flags { record }: Flags, json: bool) -> Result<()> {
    let run_id = record.and_then(sluid_of);
    let found = match hidden_processes() {
        None => unkillable::list(config, record, run_id.as_deref())?,
        // Slurm runs its UnkillableStepProgram in the job's namespaces.
        Some(reason) => control::unkillable(&config.socket, record, run_id)
            .with_context(|| format!("{reason}, and the daemon did not list them"))?,
    };
    if json {
        return output::json(&json!({"schema": SCHEMA, "processes": found}));
    }
    found.iter().try_for_each(|one| output::line(&one.to_string()))
}

/// `None` unless the environment is that which Slurm gives a program that it runs for this job.
fn sluid_of(job: u32) -> Option<String> {
    if env::var("SLURM_JOB_ID").ok()? != job.to_string() {
        return None;
    }
    env::var("SLURM_JOB_SLUID").ok()
}
