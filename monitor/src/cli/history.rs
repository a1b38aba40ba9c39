//! `cgsteward history`

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::output;
use crate::domain::exit::Exit;
use crate::domain::history::{Gap, GapReason, History, JobHistory};
use crate::domain::job::show_id;
use crate::domain::report::SCHEMA;
use crate::domain::scheduler::Schedulers;
use crate::domain::text::{bytes, count, printable, to_the_second};
use crate::domain::used::Fit;
use crate::domain::values::parse_duration;
use crate::kernel;
use crate::node::Node;
use crate::node::config::Config;
use crate::observe;
use crate::serve::control;

/// The most gaps that follow a list of jobs.
const MAX_GAPS_SHOWN: usize = 5;

#[derive(Args)]
pub struct Flags {
    /// Tell all that is known of this job, given as 7, as the array task 6_5, or as the whole array 6
    job: Option<String>,
    /// Only the jobs of this user, given by name or by uid
    #[arg(long)]
    user: Option<String>,
    /// Only the jobs that were allocated this device, such as /dev/nvidia0
    #[arg(long, value_name = "PATH")]
    device: Option<String>,
    /// Only the jobs that ran within this time, such as 2h or 7d
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    since: Option<Duration>,
}

pub fn run(config: Config, Flags { job, user, device, since }: Flags, json: bool) -> Result<()> {
    let schedulers = config.registry();
    let History { mut jobs, mut unwatched } = match kernel::is_root() {
        true => Node::new(config).history(job.as_deref())?,
        false => control::history(&config.socket, job.clone())?,
    };
    if let Some(user) = user {
        jobs.retain(|job| {
            job.user.as_ref() == Some(&user) || job.uid.is_some_and(|uid| uid.0.to_string() == user)
        });
    }
    if let Some(device) = device {
        jobs.retain(|job| job.devices.as_ref().is_some_and(|own| own.contains(&device)));
    }
    if let Some(first) = since.map(observe::history::date) {
        jobs.retain(|job| job.ran_since(&first));
        unwatched.retain(|gap| gap.until.as_ref().is_none_or(|until| *until >= first));
    }
    match job {
        _ if json => {
            return output::json(&json!({"schema": SCHEMA, "jobs": jobs, "unwatched": unwatched}));
        }
        None if jobs.is_empty() => {
            output::line("no job that you may see is in this node's history")?;
        }
        Some(id) if jobs.is_empty() => output::line(&format!(
            "no job {} that you may see is in this node's history",
            printable(&id)
        ))?,
        None => {
            let header = [
                "JOB",
                "USER",
                "STARTED (UTC)",
                "ENDED",
                "EXIT",
                "CPU",
                "RESIDENT",
                "PEAK",
                "LIMIT",
                "EVENTS",
            ];
            output::table(header, jobs.iter().map(row))?;
        }
        Some(_) => {
            let stories = jobs.iter().map(|job| story(job, &schedulers));
            return output::line(&Vec::from_iter(stories).join("\n\n"));
        }
    }
    describe_downtime(&unwatched).iter().try_for_each(|line| output::line(line))
}

fn describe_downtime(gaps: &[Gap]) -> Vec<String> {
    if gaps.is_empty() {
        return Vec::new();
    }
    let (earlier, latest) = gaps.split_at(gaps.len().saturating_sub(MAX_GAPS_SHOWN));
    let mut lines =
        vec!["\nA job that ran only in one of these gaps may not be listed.".to_owned()];
    lines.extend(latest.iter().map(describe_gap));
    if !earlier.is_empty() {
        let more = count(earlier.len(), "earlier gap", "earlier gaps");
        lines.push(format!("With --json, this also lists {more}."));
    }
    lines
}

fn ran_for(job: &JobHistory) -> Option<Duration> {
    let time = |date: &Option<String>| humantime::parse_rfc3339(date.as_ref()?).ok();
    time(&job.ended)?.duration_since(time(&job.started)?).ok().filter(|ran| !ran.is_zero())
}

/// Its CPU time, against what its CPUs could have given.
fn cpu_share(job: &JobHistory) -> Option<f64> {
    Some(job.used.cpu_seconds? / (ran_for(job)?.as_secs_f64() * job.cpus? as f64))
}

fn describe_fit(Fit { cpus, memory_bytes }: Fit) -> Option<String> {
    let wanted = cpus.and_then(|cpus| usize::try_from(cpus).ok());
    let cpus = wanted.map(|cpus| count(cpus, "CPU", "CPUs"));
    let parts = Vec::from_iter(cpus.into_iter().chain(memory_bytes.map(bytes)));
    let here = kernel::system::cpu_count() as usize;
    let caveat = match wanted.is_some_and(|cpus| cpus > here) {
        true => format!(" This node has only {}.", count(here, "CPU", "CPUs")),
        false => String::new(),
    };
    let request = Some(parts.join(" and ")).filter(|request| !request.is_empty())?;
    Some(format!("Going by its samples, a request for {request} would have fitted.{caveat}"))
}

fn row(job: &JobHistory) -> [String; 10] {
    let cells = [
        Some(show_id(&job.id, job.array_id.as_deref())),
        job.user.clone(),
        job.started.as_deref().map(to_the_second),
        job.ended.as_deref().map(to_the_second),
        job.exit.map(Exit::brief),
        cpu_share(job).map(|share| format!("{:.0}%", 100.0 * share)),
        job.used.peak_resident_bytes.map(bytes),
        job.peak_bytes.map(bytes),
        job.limit_bytes.map(bytes),
        Some(job.summary()).filter(|summary| !summary.is_empty()),
    ];
    cells.map(|cell| cell.unwrap_or_else(|| "-".to_owned()))
}

fn story(job: &JobHistory, schedulers: &Schedulers) -> String {
    let facts = [
        Some(format!("{} job {}", job.scheduler, show_id(&job.id, job.array_id.as_deref()))),
        job.user.as_ref().map(|user| format!("user {user}")),
        job.cpus.and_then(|cpus| Some(count(cpus.try_into().ok()?, "CPU", "CPUs"))),
        job.devices.as_ref().filter(|all| !all.is_empty()).map(|all| all.join(" and ")),
        job.limit_bytes.map(|limit| format!("memory limit {}", bytes(limit))),
        job.peak_bytes.map(|peak| format!("peak {} with cache", bytes(peak))),
    ];
    let mut events = job.events();
    events.extend(job.started.as_deref().map(|time| (time, "started".to_owned())));
    events.extend(job.ended.as_deref().map(|time| (time, "ended".to_owned())));
    events.sort_by_key(|(time, _)| *time);
    let mut lines = vec![Vec::from_iter(facts.into_iter().flatten()).join(", ")];
    lines.extend(
        events.iter().map(|(time, words)| format!("  {} UTC  {words}", to_the_second(time))),
    );
    lines.extend(job.ended.is_none().then(|| "It has not been seen to end.".to_owned()));
    lines.extend(job.exit.map(|exit| format!("Its script {exit}.")));
    lines.extend(job.used.describe(job.cpus, job.limit_bytes, ran_for(job)));
    lines.extend(describe_fit(job.would_fit));
    lines.extend(job.unwatched.iter().map(describe_gap));
    lines.push(job.why_killed().join(" "));
    lines.push(where_to_ask(job, schedulers));
    lines.join("\n")
}

fn describe_gap(Gap { from, until, reason }: &Gap) -> String {
    let start = if *reason == GapReason::DaemonLost { "some time after " } else { "" };
    let when = match (from.as_deref().map(to_the_second), until.as_deref().map(to_the_second)) {
        (Some(from), Some(until)) => format!("from {start}{from} until {until} UTC"),
        (Some(from), None) => format!("from {start}{from} UTC on"),
        (None, Some(until)) => format!("before {until} UTC"),
        (None, None) => "for a time".to_owned(),
    };
    let (blind, reason) = match reason {
        GapReason::NotRecorded if from.is_some() => {
            return format!("The history lacks entries {when}: the daemon could not write them.");
        }
        GapReason::NotRecorded => return format!("The history may lack entries from {when}."),
        GapReason::FoundRunning => ("was not watching", "the job is older than the daemon"),
        GapReason::DaemonStopped => ("was not watching", "the daemon was stopped"),
        GapReason::DaemonLost => ("was not watching", "the daemon ended without recording a stop"),
        GapReason::NoProbe => ("could not see OOM kills", "the daemon lacked the oom_kill probe"),
        GapReason::EventsLost => ("may have missed events", "the kernel's event buffer overflowed"),
    };
    format!("cgsteward {blind} {when}: {reason}.")
}

fn where_to_ask(job: &JobHistory, schedulers: &Schedulers) -> String {
    let scheduler = schedulers.named(&job.scheduler);
    match scheduler.and_then(|scheduler| (scheduler.how_to_ask)(&job.id)) {
        Some(commands) => format!("For its state and exit status, run {commands}."),
        None => "For its state and exit status, ask the program that started it.".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn last_lines(scheduler: &str, id: &str, unwatched: Vec<Gap>) -> Vec<String> {
        let (scheduler, id) = (scheduler.to_owned(), id.to_owned());
        let job = JobHistory { scheduler, id, unwatched, ..JobHistory::default() };
        story(&job, &Config::default().registry()).lines().skip(2).map(str::to_owned).collect()
    }

    #[test]
    fn a_story_gives_no_cause_that_was_not_seen_and_says_where_to_ask() {
        for (scheduler, id, advice) in [
            ("slurm", "7", "run `scontrol show job 7` or `sacct -D -j 7`"),
            ("pbs", "7[1].head", "run `qstat -xf '7[1].head'`"),
            (
                "htcondor",
                "7.0",
                "run `condor_q 7.0` or `condor_history 7.0` where it was submitted",
            ),
            ("htcondor", "slot1", "ask the program that started it"),
            ("cgsteward", "a", "ask the program that started it"),
            ("removed", "7", "ask the program that started it"),
        ] {
            let advice = format!("For its state and exit status, {advice}.");
            assert_eq!(last_lines(scheduler, id, Vec::new()), ["No OOM kill was seen.", &advice]);
        }
    }

    #[test]
    fn a_story_with_a_gap_says_when_and_does_not_deny_an_oom_kill() {
        let [from, until] = [1, 2].map(|hour| Some(format!("2026-01-01T0{hour}:00:00.000Z")));
        let gap = Gap { from, until, reason: GapReason::DaemonStopped };
        let expected = [
            "cgsteward was not watching from 2026-01-01 01:00:00 until 2026-01-01 02:00:00 UTC: \
             the daemon was stopped.",
            "It is not known whether it had an OOM kill.",
        ];
        assert_eq!(last_lines("slurm", "7", vec![gap])[..2], expected);
    }

    #[test]
    fn a_request_that_this_node_could_not_grant_says_so() {
        let advice = |cpus| describe_fit(Fit { cpus: Some(cpus), memory_bytes: None }).unwrap();
        assert!(advice(1).ends_with(" a request for 1 CPU would have fitted."));
        assert!(advice(1 << 20).contains(" would have fitted. This node has only "));
    }
}
