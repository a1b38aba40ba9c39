//! `cgsteward events`

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::{output, tell};
use crate::domain::event::{Change, Event};
use crate::domain::ids::{CgroupId, HierarchyId, Pid, Uid};
use crate::domain::job::{JobKey, JobName};
use crate::domain::report::{Finding, FindingKind};
use crate::domain::roots::Roots;
use crate::domain::text::Printable;
use crate::kernel::ebpf::{MapSizes, Programs};
use crate::kernel::process;
use crate::kernel::title::{self, Wait};
use crate::kernel::{mounts, now};
use crate::node::config::Config;
use crate::scheduler::Registry;
use crate::serve::control;

const FINDINGS_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Flags {
    /// Also show each finding of the running daemon as it appears
    #[arg(long)]
    findings: bool,
}

#[derive(Serialize)]
struct FindingLine<'a> {
    time: String,
    event: &'static str,
    #[serde(flatten)]
    finding: &'a Finding,
}

#[derive(Serialize)]
pub struct Line<'a> {
    pub time: String,
    pub event: &'static str,
    hierarchy: &'a str,
    hierarchy_id: HierarchyId,
    id: CgroupId,
    pub path: String,
    scheduler: Option<&'static str>,
    job: Option<String>,
    pid: Pid,
    uid: Uid,
    comm: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    task: Option<Pid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    from: Option<String>,
    /// `escaped`, for a move that takes a task out of the job.
    #[serde(skip_serializing_if = "Option::is_none")]
    finding: Option<FindingKind>,
}

pub fn run(config: &Config, flags: &Flags, json: bool) -> Result<()> {
    let roots = mounts::discover(&config.cgroup_roots)?;
    let mut programs = Programs::load(MapSizes { processes: 1, files: 0, ..config.map_sizes() })?;
    let attached = programs.attach()?;
    for (probe, reason) in attached.missing() {
        tell(&format!("running without the probe {}: {reason}", probe.name));
    }
    let mut feed = attached.feed;
    tell("watching cgroup events");
    if flags.findings {
        control::status(&config.socket)?;
        let socket = config.socket.clone();
        std::thread::spawn(move || follow_findings(&socket, json));
    }
    let (registry, mut ids) = (config.registry(), JobIds::default());
    loop {
        let batch = feed.wait()?;
        ids.learn(&batch.events, &registry);
        for line in
            batch.events.iter().filter_map(|event| Line::new(event, &roots, &registry, &ids))
        {
            if json { output::json(&line) } else { output::line(&line.text()) }?;
        }
        if batch.lost > 0 {
            tell(&format!("{} events were lost", batch.lost));
        }
    }
}

fn follow_findings(socket: &Path, json: bool) -> Result<()> {
    let mut known = BTreeSet::new();
    loop {
        // The daemon may be restarting.
        if let Ok(mut report) = control::status(socket) {
            report.findings.retain(|finding| !finding.provisional);
            let name = |finding: &Finding| (finding.kind, finding.subject());
            for finding in report.findings.iter().filter(|finding| !known.contains(&name(finding)))
            {
                let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
                let text = format!(
                    "{time} finding   {}: {}: {}",
                    finding.kind.name(),
                    finding.subject(),
                    finding.evidence
                );
                if json {
                    output::json(&FindingLine { time, event: "finding", finding })
                } else {
                    output::line(&text)
                }?;
            }
            known = report.findings.iter().map(name).collect();
        }
        std::thread::sleep(FINDINGS_INTERVAL);
    }
}

/// The ids of the latest jobs whose directories are named by a run id.
#[derive(Default)]
pub struct JobIds(BTreeMap<JobKey, JobName>);

impl JobIds {
    const MAX: usize = 4096;

    /// Takes each id from the title of a supervisor that makes or joins the job's cgroups.
    pub fn learn(&mut self, events: &[Event], registry: &Registry) {
        for Event { path, actor, .. } in events {
            let Some(run) = registry.job_of(path).map(|dir| dir.key) else { continue };
            let by_supervisor =
                registry.trusted.contains(&actor.uid) && run.scheduler.is_supervisor(&actor.comm);
            if !by_supervisor || !run.is_run_id() || self.0.contains_key(&run) {
                continue;
            }
            // A supervisor forks just after it joins, and holds its memory lock meanwhile.
            let title = process::stat(actor.pid)
                .and_then(|stat| title::arguments(stat.id, Wait::UntilStuck));
            let job = title
                .ok()
                .flatten()
                .and_then(|title| registry.job_of_supervisor(&actor.comm, &title));
            self.0.extend(job.map(|job| (run, job.name)));
            if self.0.len() > Self::MAX {
                self.0.pop_first();
            }
        }
    }
}

impl<'a> Line<'a> {
    /// `None` for an event that touches no root.
    pub fn new(event: &Event, roots: &'a Roots, registry: &Registry, ids: &JobIds) -> Option<Self> {
        let left = event.job_left(registry, &registry.trusted);
        let job = left.clone().or_else(|| registry.job_of(&event.path).map(|dir| dir.key));
        let (task, from) = match &event.change {
            Change::Attach { task, from } => (Some(task.pid), from.as_ref()),
            Change::OomKill { task, .. } => (Some(task.pid), None),
            _ => (None, None),
        };
        let root = [Some(&event.path), from]
            .into_iter()
            .find_map(|path| roots.holding(event.hierarchy, path?))?;
        Some(Self {
            time: humantime::format_rfc3339_micros(SystemTime::now() - now().since(event.time))
                .to_string(),
            event: event.change.name(),
            hierarchy: &root.label,
            hierarchy_id: event.hierarchy,
            id: event.id,
            path: event.path.to_string(),
            scheduler: job.as_ref().map(|key| key.scheduler.name),
            job: job.map(|key| ids.0.get(&key).unwrap_or(&key.name).to_string()),
            pid: event.actor.pid,
            uid: event.actor.uid,
            comm: Printable(&event.actor.comm).to_string(),
            task,
            finding: left.map(|_| FindingKind::Escaped),
            from: from.map(ToString::to_string),
        })
    }

    fn text(&self) -> String {
        let Self { time, event, hierarchy, path, .. } = self;
        format!("{time} {event:<9} {hierarchy}:{path}  {}", self.details())
    }

    pub fn details(&self) -> String {
        let Self { pid, comm, .. } = self;
        let job = self.scheduler.zip(self.job.as_ref());
        let details = [
            self.finding.map(|kind| kind.name().to_owned()),
            job.map(|(scheduler, id)| format!("{} job {id}", scheduler)),
            self.task.map(|task| format!("task {task}")),
            self.from.as_ref().map(|from| format!("from {from}")),
            Some(format!("by {pid} ({comm}, uid {})", self.uid.0)),
        ];
        Vec::from_iter(details.into_iter().flatten()).join(", ")
    }
}
