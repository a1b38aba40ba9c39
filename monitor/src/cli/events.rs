//! `cgsteward events`

use std::time::SystemTime;

use anyhow::Result;
use serde::Serialize;

use super::{output, tell};
use crate::config::Config;
use crate::domain::event::{Change, Event};
use crate::domain::ids::{CgroupId, HierarchyId, Pid, Uid};
use crate::domain::job::Scheduler;
use crate::domain::layout::job_of;
use crate::domain::roots::Root;
use crate::domain::text::Escaped;
use crate::kernel::ebpf::Programs;
use crate::kernel::{mounts, now};

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    event: &'static str,
    hierarchy: &'a str,
    hierarchy_id: HierarchyId,
    id: CgroupId,
    path: String,
    scheduler: Option<Scheduler>,
    job: Option<String>,
    pid: Pid,
    uid: Uid,
    comm: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    task: Option<Pid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    from: Option<String>,
}

pub fn run(config: &Config, json: bool) -> Result<()> {
    let roots = mounts::discover(&config.cgroup_roots)?;
    let mut programs = Programs::load(config.ebpf.ring_buffer_bytes)?;
    let mut feed = programs.attach()?.feed;
    tell("watching cgroup events");
    loop {
        let batch = feed.wait()?;
        for event in &batch.events {
            let Some(root) = roots.holding(event.hierarchy, &event.path) else { continue };
            let line = Line::new(event, root);
            if json { output::json(&line) } else { output::line(&line.text()) }?;
        }
        if batch.lost > 0 {
            tell(&format!("{} events were lost", batch.lost));
        }
    }
}

impl<'a> Line<'a> {
    fn new(event: &Event, root: &'a Root) -> Self {
        let job = job_of(&event.path).map(|dir| dir.key);
        let (task, from) = match &event.change {
            Change::Attach { task, from } => (Some(task.pid), from.as_ref()),
            _ => (None, None),
        };
        Self {
            time: humantime::format_rfc3339_micros(SystemTime::now() - now().since(event.time))
                .to_string(),
            event: event.change.name(),
            hierarchy: &root.label,
            hierarchy_id: event.hierarchy,
            id: event.id,
            path: event.path.to_string(),
            scheduler: job.as_ref().map(|key| key.scheduler()),
            job: job.map(|key| key.to_string()),
            pid: event.actor.pid,
            uid: event.actor.uid,
            comm: Escaped(&event.actor.comm).to_string(),
            task,
            from: from.map(ToString::to_string),
        }
    }

    fn text(&self) -> String {
        let Self { time, event, hierarchy, path, pid, comm, .. } = self;
        let job = self.scheduler.zip(self.job.as_ref());
        let details = [
            job.map(|(scheduler, id)| format!("{} job {id}", scheduler.name())),
            self.task.map(|task| format!("task {task}")),
            self.from.as_ref().map(|from| format!("from {from}")),
            Some(format!("by {pid} ({comm}, uid {})", self.uid.0)),
        ];
        let details: Vec<_> = details.into_iter().flatten().collect();
        format!("{time} {event:<9} {hierarchy}:{path}  {}", details.join(", "))
    }
}
