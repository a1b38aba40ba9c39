//! The jobs that run here, and the entries for the history that they give rise to.

use std::collections::BTreeMap;

use super::MAX_JOBS;
use crate::domain::event::{Change, Event, FinalUsage};
use crate::domain::history::{
    ActionNote, Entry, Fact, FindingNote, JobDetails, LimitOwner, OomKill, TaskMove, When,
};
use crate::domain::ids::{ProcessId, Time};
use crate::domain::job::JobKey;
use crate::domain::layout::JobDir;
use crate::domain::outcome::{ActionResult, Outcome};
use crate::domain::path::CgroupPath;
use crate::domain::report::Finding;
use crate::domain::scheduler::Naming;
use crate::domain::text::{Printable, shorten};

/// While the file cannot be written, any more are dropped.
const MAX_UNWRITTEN: usize = 4096;
/// Of the kinds that a user can cause at will, and so push others' jobs out of the file.
const MAX_EVENTS_PER_RUN: usize = 32;
const MAX_TEXT: usize = 400;

#[derive(Default)]
pub struct Runs {
    runs: BTreeMap<JobKey, Run>,
    pub unwritten: Vec<(When, Entry)>,
    /// Without this, only the jobs' details are kept.
    pub recording: bool,
}

pub struct Run {
    /// Only where jobs go by the name of their slot.
    supervisor: Option<ProcessId>,
    pub details: JobDetails,
    /// When its details are next read, and how often they have been.
    pub reading: Option<(Time, u32)>,
    last_life: Time,
    /// When one of its top cgroups was last removed.
    removed: Option<Time>,
    /// When it was found to have ended.
    ended: Option<Time>,
    events: usize,
}

impl Runs {
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn details(&self, key: &JobKey) -> JobDetails {
        self.runs.get(key).map(|run| run.details.clone()).unwrap_or_default()
    }

    pub fn live(&self) -> impl Iterator<Item = (&JobKey, &Run)> {
        self.runs.iter().filter(|(_, run)| run.ended.is_none())
    }

    pub fn get_mut(&mut self, key: &JobKey) -> Option<&mut Run> {
        self.runs.get_mut(key)
    }

    fn record(&mut self, when: When, key: &JobKey, fact: Fact) {
        self.record_by_id(when, key.scheduler.name, key.name.to_string(), fact);
    }

    fn record_by_id(&mut self, when: When, scheduler: &str, job: String, fact: Fact) {
        if self.recording && self.unwritten.len() < MAX_UNWRITTEN {
            self.unwritten.push((when, Entry { scheduler: scheduler.to_owned(), job, fact }));
        }
    }

    /// Puts back entries that could not be written.
    pub fn put_back(&mut self, entries: Vec<(When, Entry)>) {
        self.unwritten.splice(..0, entries);
        self.unwritten.truncate(MAX_UNWRITTEN);
    }

    /// The job was alive at this time.
    pub fn on_life(&mut self, key: &JobKey, supervisor: Option<ProcessId>, time: Time) {
        let in_slot = supervisor.filter(|_| key.scheduler.naming == Naming::Slot);
        let started = |process: Option<ProcessId>| process.map(|process| process.start_ticks);
        let is_full = self.runs.len() >= MAX_JOBS;
        match self.runs.get_mut(key) {
            Some(run) if started(in_slot) > started(run.supervisor) => self.on_end(key, time),
            Some(run) if in_slot != run.supervisor || run.ended >= Some(time) => return,
            Some(run) if run.ended.is_none() => return run.last_life = run.last_life.max(time),
            None if is_full => return,
            _ => {}
        }
        // With no supervisor between its steps, a job starts a run with each.
        let same_job = self.runs.get(key).filter(|_| in_slot.is_none());
        let events = same_job.map_or(0, |run| run.events);
        let (details, removed, ended) = Default::default();
        let reading = Some((time, 0));
        let run =
            Run { supervisor: in_slot, details, reading, last_life: time, removed, ended, events };
        self.runs.insert(key.clone(), run);
        let when = supervisor.map_or(When::At(time), When::StartOf);
        self.record(when, key, Fact::Started { supervisor: in_slot });
    }

    /// A reading that began at this time found no sign of life.
    pub fn on_end(&mut self, key: &JobKey, time: Time) {
        let is_over = |run: &&mut Run| run.ended.is_none() && run.last_life <= time;
        let Some(run) = self.runs.get_mut(key).filter(is_over) else { return };
        run.ended = Some(time);
        let when = When::At(run.removed.map_or(time, |removed| removed.max(run.last_life)));
        // Its first entries may have left the file by now.
        let details = run.details.clone();
        self.record(when, key, Fact::Described(details));
        self.record(when, key, Fact::Ended);
    }

    pub fn forget_ended(&mut self, is_wanted: impl Fn(&JobKey) -> bool) {
        self.runs.retain(|key, run| run.ended.is_none() || is_wanted(key));
    }

    pub fn describe(&mut self, key: &JobKey, mut details: JobDetails, now: Time) {
        let Some(run) = self.runs.get_mut(key) else { return };
        details.id.take_if(|id| *id == key.name.to_string());
        let before = run.details.clone();
        run.details.update(details);
        if run.details != before {
            let details = run.details.clone();
            self.record(When::At(now), key, Fact::Described(details));
        }
    }

    pub fn on_final_usage(&mut self, dir: &JobDir, usage: &FinalUsage) {
        let &FinalUsage { time, peak_bytes, limit_bytes, .. } = usage;
        if usage.path == dir.top && self.runs.contains_key(&dir.key) {
            self.record(When::At(time), &dir.key, Fact::Measured { peak_bytes, limit_bytes });
        }
    }

    /// Takes an event in one of the job's cgroups.
    pub fn on_event(&mut self, dir: &JobDir, event: &Event) {
        let Some(run) = self.runs.get_mut(&dir.key) else { return };
        match &event.change {
            Change::Mkdir if event.path == dir.top => run.removed = None,
            Change::Rmdir if event.path == dir.top => run.removed = Some(event.time),
            Change::OomKill { task, comm, limit_bytes, limit_depth } => {
                let limited = event.path.truncate(*limit_depth);
                let (limit_of, limit_cgroup) = match limit_bytes {
                    None => (LimitOwner::Node, None),
                    _ if limited == dir.top => (LimitOwner::Job, None),
                    _ if limited.is_within(&dir.top) => {
                        (LimitOwner::BelowJob, Some(below(&limited, &dir.top)))
                    }
                    _ => (LimitOwner::AboveJob, Some(limited.to_string())),
                };
                let kill = OomKill {
                    pid: task.pid,
                    comm: Printable(comm).to_string(),
                    cgroup: below(&event.path, &dir.top),
                    limit_bytes: *limit_bytes,
                    limit_of,
                    limit_cgroup,
                };
                self.record_event(&dir.key, event, Fact::OomKill(kill));
            }
            _ => {}
        }
    }

    /// Takes an event that has moved a task out of the job.
    pub fn on_escape(&mut self, key: &JobKey, event: &Event) {
        if let Change::Attach { task, .. } = event.change {
            let (by, to) = (event.actor.to_string(), shorten(&event.path.to_string(), MAX_TEXT));
            self.record_event(key, event, Fact::Moved(TaskMove { pid: task.pid, by, to }));
        }
    }

    fn record_event(&mut self, key: &JobKey, event: &Event, fact: Fact) {
        if let Some(run) = self.runs.get_mut(key).filter(|run| run.events < MAX_EVENTS_PER_RUN) {
            run.events += 1;
            self.record(When::At(event.time), key, fact);
        }
    }

    pub fn on_finding(&mut self, finding: Finding, now: Time) {
        if let Finding { kind, scheduler: Some(scheduler), job: Some(job), evidence, .. } = finding
        {
            let (kind, evidence) = (kind.name().to_owned(), shorten(&evidence, MAX_TEXT));
            let fact = Fact::Finding(FindingNote { kind, evidence });
            self.record_by_id(When::At(now), &scheduler, job, fact);
        }
    }

    /// An attempt that changed nothing is only in the audit log.
    pub fn on_result(&mut self, result: &ActionResult, now: Time) {
        let ActionResult { action, outcome, effect } = result;
        if let Some((scheduler, id)) = action.subject.scheduler().zip(action.subject.id())
            && (effect.changed || *outcome == Outcome::Done)
        {
            let fact = Fact::Action(ActionNote {
                action: action.name().to_owned(),
                result: outcome.name().to_owned(),
                message: shorten(&result.describe(), MAX_TEXT),
            });
            self.record_by_id(When::At(now), scheduler.name, id.to_owned(), fact);
        }
    }
}

fn below(path: &CgroupPath, top: &CgroupPath) -> String {
    shorten(&Printable(path.below(top).unwrap_or_default()).to_string(), MAX_TEXT)
}
