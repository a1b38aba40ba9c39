//! `cgsteward status`

use anyhow::Result;
use clap::Args;

use super::{Shared, devices, output};
use crate::domain::devices::DeviceJob;
use crate::domain::job::{is_job_id, show_id};
use crate::domain::report::State;
use crate::domain::text::count;
use crate::domain::used::Used;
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
        let is_its = |job: &DeviceJob| {
            report.jobs.iter().any(|it| (&it.scheduler, &it.id) == (&job.scheduler, &job.id))
        };
        report.devices.retain(|device| device.jobs.iter().any(is_its));
        report.findings.retain(|finding| finding.job.as_ref().is_some_and(is_shown));
    }
    output::report(&report, shared.json)?;
    if shared.json {
        return Ok(());
    }
    // Without a job's name, only what is wrong with each is said.
    for job in report.jobs.iter().filter(|job| job.state == State::Running) {
        let (mut lines, used) = (Vec::new(), job.used.as_deref().cloned().unwrap_or_default());
        if job.oom_kills > 0 {
            let victims = count(job.oom_kills.try_into()?, "process", "processes");
            lines.push(format!("The OOM killer has ended {victims}."));
        }
        if flags.job.is_some() {
            lines.extend(devices::describe_own(&report, &job.scheduler, &job.id));
        }
        let brief = Used { verdicts: used.verdicts.clone(), ..Used::default() };
        lines.extend(if flags.job.is_some() { used } else { brief }.describe(None, None, None));
        if !lines.is_empty() {
            let id = show_id(&job.id, job.array_id.as_deref());
            output::line(&format!("\n{} job {id}:\n{}", job.scheduler, lines.join("\n")))?;
        }
    }
    Ok(())
}
