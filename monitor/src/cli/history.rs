//! `cgsteward history`

use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::output;
use crate::daemon::config::Config;
use crate::daemon::node::Node;
use crate::domain::history::JobHistory;
use crate::domain::job::show_id;
use crate::domain::report::SCHEMA;
use crate::domain::text::{bytes, count, printable};
use crate::kernel;
use crate::serve::control;

#[derive(Args)]
pub struct Flags {
    /// Tell all that is known of this job, given as 7, as the array task 6_5, or as the whole array 6
    job: Option<String>,
}

pub fn run(config: Config, Flags { job }: Flags, json: bool) -> Result<()> {
    let jobs = match kernel::is_root() {
        true => Node::new(config).history(job.as_deref())?,
        false => control::history(&config.socket, job.clone())?,
    };
    match job {
        _ if json => output::json(&json!({"schema": SCHEMA, "jobs": jobs})),
        None if jobs.is_empty() => {
            output::line("no job that you may see is in this node's history")
        }
        Some(id) if jobs.is_empty() => output::line(&format!(
            "no job {} that you may see is in this node's history",
            printable(&id)
        )),
        None => {
            let header = ["JOB", "USER", "STARTED (UTC)", "ENDED", "PEAK", "LIMIT", "EVENTS"];
            output::table(header, jobs.iter().map(row))
        }
        Some(_) => output::line(&Vec::from_iter(jobs.iter().map(story)).join("\n\n")),
    }
}

/// To the second.
fn date(time: &str) -> String {
    time.get(..19).unwrap_or(time).replace('T', " ")
}

fn row(job: &JobHistory) -> [String; 7] {
    let cells = [
        Some(show_id(&job.id, job.array_id.as_deref())),
        job.user.clone(),
        job.started.as_deref().map(date),
        job.ended.as_deref().map(date),
        job.peak_bytes.map(bytes),
        job.limit_bytes.map(bytes),
        Some(job.summary()).filter(|summary| !summary.is_empty()),
    ];
    cells.map(|cell| cell.unwrap_or_else(|| "-".to_owned()))
}

fn story(job: &JobHistory) -> String {
    let facts = [
        Some(format!("{} job {}", job.scheduler, show_id(&job.id, job.array_id.as_deref()))),
        job.user.as_ref().map(|user| format!("user {user}")),
        job.cpus.and_then(|cpus| Some(count(cpus.try_into().ok()?, "CPU", "CPUs"))),
        job.limit_bytes.map(|limit| format!("memory limit {}", bytes(limit))),
        job.peak_bytes.map(|peak| format!("peak {}", bytes(peak))),
    ];
    let mut events = job.events();
    events.extend(job.started.as_deref().map(|time| (time, "started".to_owned())));
    events.extend(job.ended.as_deref().map(|time| (time, "ended".to_owned())));
    events.sort_by_key(|(time, _)| *time);
    let mut lines = vec![Vec::from_iter(facts.into_iter().flatten()).join(", ")];
    lines.extend(events.iter().map(|(time, words)| format!("  {} UTC  {words}", date(time))));
    lines.extend(job.ended.is_none().then(|| "It has not been seen to end.".to_owned()));
    lines.push(job.why_killed());
    lines.join("\n")
}
