//! `cgsteward status`

use anyhow::Result;
use clap::Args;

use super::{Shared, output};
use crate::domain::job::is_job_id;
use crate::serve::control;

#[derive(Args)]
pub struct Flags {
    /// Only this job, given as 7, as the array task 6_5, or as the whole array 6
    job: Option<String>,
}

pub fn run(shared: &Shared, flags: &Flags) -> Result<()> {
    let mut report = shared.ask_daemon(control::status)?;
    if let Some(wanted) = &flags.job {
        // A SLUID is the name of its job's directory.
        let is_named = |cgroup: &String| cgroup.rsplit('/').next() == Some(wanted);
        report.jobs.retain(|job| {
            is_job_id(wanted, &job.id, job.array_id.as_deref()) || job.cgroups.iter().any(is_named)
        });
        let is_shown = |id: &String| id == wanted || report.jobs.iter().any(|job| job.id == *id);
        report.findings.retain(|finding| finding.job.as_ref().is_some_and(is_shown));
    }
    output::report(&report, shared.json)
}
