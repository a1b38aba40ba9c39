//! The jobs that run here, and the entries for the history that they give rise to.

mod coverage;
mod gaps;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use self::coverage::Coverage;
use crate::domain::action::ActionResult;
use crate::domain::descent::JobInstance;
use crate::domain::event::{Change, Event, FinalUsage};
use crate::domain::evidence::{JobSnapshot, Tree};
use crate::domain::history::{
    ActionNote, Entry, Fact, FindingNote, JobDetails, LimitOwner, MAX_EVENTS_PER_RUN, OomKill,
    RunIdentity, TaskMove, TopCgroup, When,
};
use crate::domain::ids::{ProcessId, Time};
use crate::domain::job::JobKey;
use crate::domain::layout::JobDir;
use crate::domain::model::policy::MAX_JOBS;
use crate::domain::outcome::Outcome;
use crate::domain::path::CgroupPath;
use crate::domain::report::Finding;
use crate::domain::sample::RunNumber;
use crate::domain::scheduler::Naming;
use crate::domain::supervisors::Liveness;
use crate::domain::text::{Printable, list, shorten};

/// While the file cannot be written, any more are dropped.
const MAX_UNWRITTEN: usize = 4096;
const MAX_TEXT: usize = 400;
/// The most ended runs, and the most OOM kills with no run yet, that are remembered.
const MAX_RECENT: usize = 256;
/// How far apart an event and the reading that starts or ends its run can be applied.
const MAX_LAG: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct Runs {
    runs: BTreeMap<JobKey, Run>,
    pub unwritten: Vec<(When, Entry)>,
    /// Without this, only the jobs' details are kept.
    pub recording: bool,
    coverage: Option<Coverage>,
    /// The latest runs to end. An event or a slow reading can come after its run is forgotten.
    recently_ended: VecDeque<EndedRun>,
    /// A job can meet its limit before a reading has shown that it runs.
    early_kills: VecDeque<EarlyKill>,
    /// An entry has been dropped since the last write that succeeded.
    has_dropped: bool,
    /// The runs that have ended, until what they used is recorded.
    pub just_ended: Vec<RunRef>,
    live_count: usize,
    /// The number and the start of the latest run.
    latest: (RunNumber, Time),
}

/// One run of a job, which may have been followed by another since.
#[derive(Clone)]
pub struct RunRef {
    pub number: RunNumber,
    pub instance: JobInstance,
    /// The daemon has watched it from its start, and has lost no event.
    pub is_seen_whole: bool,
    pub ended: Option<Time>,
}

struct EndedRun {
    job: JobKey,
    slot_supervisor: Option<ProcessId>,
    time: Time,
    forgotten: Option<Time>,
    has_late_kill: bool,
}

struct EarlyKill {
    job: JobKey,
    time: Time,
    kill: OomKill,
}

pub struct Run {
    number: RunNumber,
    /// Only where jobs go by the name of their slot.
    slot_supervisor: Option<ProcessId>,
    /// The supervisor that was last recorded as its identity.
    oldest_supervisor: Option<ProcessId>,
    /// The history already says that the run is older than the watch.
    found_running: bool,
    /// The latest loss of events that has been recorded for the run.
    recorded_loss: Option<Time>,
    has_oom_kill: bool,
    has_node_memory: bool,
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

impl Run {
    fn reference(&self, key: &JobKey) -> RunRef {
        RunRef {
            number: self.number,
            instance: JobInstance { job: key.clone(), supervisor: self.slot_supervisor },
            is_seen_whole: !self.found_running && self.recorded_loss.is_none(),
            ended: self.ended,
        }
    }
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

    pub fn live_refs(&self) -> impl Iterator<Item = RunRef> {
        self.live().map(|(key, run)| run.reference(key))
    }

    pub fn live_ref(&self, key: &JobKey) -> Option<RunRef> {
        self.runs.get(key).filter(|run| run.ended.is_none()).map(|run| run.reference(key))
    }

    /// It changes whenever a run starts or ends.
    pub fn version(&self) -> u64 {
        2 * self.latest.0.0 - self.live_count as u64
    }

    /// `None` while no run is live.
    pub fn latest_start(&self) -> Option<Time> {
        (self.live_count > 0).then_some(self.latest.1)
    }

    /// Whether no later run of the same job has started.
    pub fn is_latest(&self, run: &RunRef) -> bool {
        self.runs.get(&run.instance.job).is_none_or(|latest| latest.number == run.number)
    }

    /// Records a fact about a run that may have been forgotten, unless its slot has a later job by now.
    pub fn record_about(&mut self, instance: &JobInstance, time: Time, fact: Fact) {
        let is_its_run = match self.runs.get(&instance.job) {
            Some(run) => run.slot_supervisor == instance.supervisor,
            None => self.recent_end(&instance.job).is_some(),
        };
        // A user can have the node run out of memory again and again, so a run gets one account of that.
        let run = self.runs.get_mut(&instance.job).filter(|_| matches!(fact, Fact::NodeMemory(_)));
        if is_its_run && run.is_none_or(|run| !std::mem::replace(&mut run.has_node_memory, true)) {
            self.record(When::At(time), &instance.job, fact);
        }
    }

    /// Records a fact that itself says which of the job's runs it is about.
    pub fn record_late(&mut self, key: &JobKey, time: Time, fact: Fact) {
        self.record(When::At(time), key, fact);
    }

    /// The job's latest run, or the one that has just been forgotten.
    pub fn instance(&self, key: &JobKey) -> JobInstance {
        JobInstance {
            job: key.clone(),
            supervisor: self.runs.get(key).and_then(|run| run.slot_supervisor),
        }
    }

    pub fn get_mut(&mut self, key: &JobKey) -> Option<&mut Run> {
        self.runs.get_mut(key)
    }

    fn recent_end(&self, key: &JobKey) -> Option<&EndedRun> {
        self.recently_ended.iter().find(|ended| ended.job == *key)
    }

    fn record(&mut self, when: When, key: &JobKey, fact: Fact) {
        self.record_by_id(when, key.scheduler.name, key.name.to_string(), fact);
    }

    fn record_by_id(&mut self, when: When, scheduler: &str, job: String, fact: Fact) {
        if self.unwritten.len() >= MAX_UNWRITTEN {
            self.has_dropped = true;
        } else if self.recording {
            self.unwritten.push((when, Entry { scheduler: scheduler.to_owned(), job, fact }));
        }
    }

    /// Puts back entries that could not be written.
    pub fn put_back(&mut self, entries: Vec<(When, Entry)>) {
        self.unwritten.splice(..0, entries);
        self.has_dropped |= self.unwritten.len() > MAX_UNWRITTEN;
        self.unwritten.truncate(MAX_UNWRITTEN);
    }

    pub fn on_snapshot(&mut self, job: &JobKey, snapshot: &JobSnapshot) {
        let JobSnapshot { began, trees, liveness, .. } = snapshot;
        match liveness {
            Liveness::Supervised(oldest) => self.on_running(job, Some(oldest.process), *began),
            Liveness::Active(_) => self.on_life_in(job, None, trees, *began),
            Liveness::Absent => self.on_end(job, *began),
            Liveness::Unknown(_) => {}
        }
        match (&mut self.coverage, liveness) {
            (Some(coverage), Liveness::Unknown(_)) => coverage.on_unknown(job),
            (Some(coverage), _) => coverage.on_decided(job),
            (None, _) => {}
        }
    }

    /// The job was alive at this time, and this was the oldest of its supervisors.
    pub fn on_running(&mut self, key: &JobKey, oldest: Option<ProcessId>, time: Time) {
        self.on_life(key, oldest, time);
        let Some(run) = self.runs.get_mut(key) else { return };
        let is_news = oldest.is_some() && oldest != run.oldest_supervisor;
        if is_news && run.ended.is_none() && run.slot_supervisor.is_none() {
            run.oldest_supervisor = oldest;
            let identity = RunIdentity { supervisor: oldest, cgroups: Vec::new() };
            self.record(When::At(time), key, Fact::Identified(identity));
            // The launch of a later step can be the first that a new daemon hears of a job.
            self.record_if_found_running(key, oldest);
        }
    }

    /// The job was alive at this time.
    pub fn on_life(&mut self, key: &JobKey, supervisor: Option<ProcessId>, time: Time) {
        self.on_life_in(key, supervisor, &[], time);
    }

    fn on_life_in(
        &mut self,
        key: &JobKey,
        supervisor: Option<ProcessId>,
        trees: &[Tree],
        time: Time,
    ) {
        let in_slot = if key.scheduler.naming == Naming::Slot { supervisor } else { None };
        let started = |process: Option<ProcessId>| process.map(|process| process.start_ticks);
        let is_full = self.runs.len() >= MAX_JOBS;
        let is_overtaken = |ended: &EndedRun| {
            time <= ended.time && started(in_slot) <= started(ended.slot_supervisor)
        };
        if !self.runs.contains_key(key) && self.recent_end(key).is_some_and(is_overtaken) {
            return;
        }
        match self.runs.get_mut(key) {
            Some(run) if started(in_slot) > started(run.slot_supervisor) => self.on_end(key, time),
            Some(run) if in_slot != run.slot_supervisor || run.ended >= Some(time) => return,
            Some(run) if run.ended.is_none() => return run.last_life = run.last_life.max(time),
            None if is_full => return,
            _ => {}
        }
        // With no supervisor between its steps, a job starts a run with each.
        let events = match self.runs.get(key) {
            Some(run) if in_slot.is_none() => run.events,
            _ => 0,
        };
        self.latest = (RunNumber(self.latest.0.0 + 1), time);
        self.live_count += 1;
        let run = Run {
            number: self.latest.0,
            slot_supervisor: in_slot,
            oldest_supervisor: supervisor,
            found_running: false,
            recorded_loss: None,
            has_oom_kill: false,
            has_node_memory: false,
            details: JobDetails::default(),
            reading: Some((time, 0)),
            last_life: time,
            removed: None,
            ended: None,
            events,
        };
        self.runs.insert(key.clone(), run);
        self.recently_ended.retain(|ended| ended.job != *key);
        let top = |tree: &Tree| TopCgroup { hierarchy: tree.cgroup.hierarchy.0, id: tree.id.0 };
        let identity = Some(RunIdentity { supervisor, cgroups: trees.iter().map(top).collect() });
        let when = supervisor.map_or(When::At(time), When::StartOf);
        self.record(when, key, Fact::Started { supervisor: in_slot, identity });
        self.record_first_gaps(key, supervisor, time);
        self.record_early_kills(key, supervisor, time);
    }

    fn record_early_kills(&mut self, key: &JobKey, supervisor: Option<ProcessId>, now: Time) {
        let (own, others) = self.early_kills.drain(..).partition(|early| early.job == *key);
        self.early_kills = others;
        for EarlyKill { time, kill, .. } in own {
            let is_of_this_run = match (&self.coverage, supervisor) {
                (Some(coverage), Some(supervisor)) => coverage.watch.had_started(supervisor, time),
                _ => now.since(time) < MAX_LAG,
            };
            if is_of_this_run {
                self.record_event(key, time, Fact::OomKill(kill));
            }
        }
    }

    /// A reading that began at this time found no sign of life.
    pub fn on_end(&mut self, key: &JobKey, time: Time) {
        self.early_kills.retain(|early| early.job != *key || early.time > time);
        let is_over = |run: &&mut Run| run.ended.is_none() && run.last_life <= time;
        let Some(run) = self.runs.get_mut(key).filter(is_over) else { return };
        run.ended = Some(time);
        let when = When::At(run.removed.map_or(time, |removed| removed.max(run.last_life)));
        // Its first entries may have left the file by now.
        let (details, ended) = (run.details.clone(), run.reference(key));
        let (job, slot_supervisor) = (key.clone(), run.slot_supervisor);
        self.live_count -= 1;
        if self.recording && self.just_ended.len() < MAX_UNWRITTEN {
            self.just_ended.push(ended);
        }
        self.record_last_loss(key);
        self.record(when, key, Fact::Described(details));
        self.record(when, key, Fact::Ended);
        let ended = EndedRun { job, slot_supervisor, time, forgotten: None, has_late_kill: false };
        push_recent(&mut self.recently_ended, ended);
    }

    pub fn forget_ended(&mut self, now: Time, is_wanted: impl Fn(&JobKey) -> bool) {
        self.runs.retain(|key, run| run.ended.is_none() || is_wanted(key));
        for ended in self.recently_ended.iter_mut().filter(|ended| ended.forgotten.is_none()) {
            ended.forgotten = (!self.runs.contains_key(&ended.job)).then_some(now);
        }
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

    /// The job's latest run has this run id, under which its first OOM kills may have come.
    pub fn on_run_id(&mut self, run: &JobKey, job: &JobKey, now: Time) {
        let details = JobDetails { run_id: Some(run.name.to_string()), ..JobDetails::default() };
        // A requeued job's new run id can be known before its new run is.
        if self.runs.get(job).is_some_and(|it| it.ended.is_none() || it.details.run_id.is_none()) {
            self.describe(job, details, now);
        }
        let (own, others) = self.early_kills.drain(..).partition(|early| early.job == *run);
        self.early_kills = others;
        for EarlyKill { time, kill, .. } in own {
            self.on_oom_kill(job, time, kill);
        }
    }

    pub fn on_final_usage(&mut self, dir: &JobDir, usage: &FinalUsage) {
        let &FinalUsage { time, peak_bytes, limit_bytes, .. } = usage;
        // A cgroup that went after the run was forgotten was a later run's, which no reading has seen.
        let was_known = |ended: &EndedRun| Some(time) <= ended.forgotten;
        if usage.path == dir.top
            && (self.runs.contains_key(&dir.key)
                || self.recent_end(&dir.key).is_some_and(was_known))
        {
            self.record(When::At(time), &dir.key, Fact::Measured { peak_bytes, limit_bytes });
        }
    }

    /// Takes an event in one of the job's cgroups.
    pub fn on_event(&mut self, dir: &JobDir, event: &Event) {
        match &event.change {
            Change::Mkdir | Change::Rmdir if event.path == dir.top => {
                if let Some(run) = self.runs.get_mut(&dir.key) {
                    run.removed = (event.change == Change::Rmdir).then_some(event.time);
                }
            }
            Change::OomKill { task, comm, limit_bytes, limit_depth, charged_bytes } => {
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
                    charged_bytes: Some(*charged_bytes).filter(|&charged| charged > 0),
                };
                self.on_oom_kill(&dir.key, event.time, kill);
            }
            _ => {}
        }
    }

    fn on_oom_kill(&mut self, key: &JobKey, time: Time, kill: OomKill) {
        if self.runs.contains_key(key) {
            self.record_event(key, time, Fact::OomKill(kill));
        } else if let Some(ended) =
            self.recently_ended.iter_mut().find(|ended| ended.job == *key && time <= ended.time)
        {
            // The run has been forgotten, and its count of events with it, so it gets only this one.
            if !std::mem::replace(&mut ended.has_late_kill, true) {
                self.record(When::At(time), key, Fact::OomKill(kill));
            }
        } else {
            push_recent(&mut self.early_kills, EarlyKill { job: key.clone(), time, kill });
        }
    }

    /// Takes an event that has moved a task out of the job.
    pub fn on_escape(&mut self, key: &JobKey, event: &Event) {
        if let Change::Attach { task, .. } = event.change {
            let (by, to) = (event.actor.to_string(), shorten(&event.path.to_string(), MAX_TEXT));
            self.record_event(key, event.time, Fact::Moved(TaskMove { pid: task.pid, by, to }));
        }
    }

    /// A run's first OOM kill is always recorded, or the history would say that it had none.
    fn record_event(&mut self, key: &JobKey, time: Time, fact: Fact) {
        let Some(run) = self.runs.get_mut(key) else { return };
        let is_first_kill = matches!(fact, Fact::OomKill(_)) && !run.has_oom_kill;
        if is_first_kill || run.events < MAX_EVENTS_PER_RUN {
            run.has_oom_kill |= is_first_kill;
            run.events += 1;
            self.record(When::At(time), key, fact);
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
        if let Some((scheduler, id)) = action.subject().scheduler().zip(action.subject().id())
            && (effect.changed || *outcome == Outcome::Done)
        {
            let mut message = result.describe();
            // An epilog's evidence is written before its targets are known.
            if let Some(targets) = effect.targets.as_ref().filter(|_| action.epilog.is_some())
                && !targets.processes.is_empty()
            {
                let named = targets.processes.iter();
                let named =
                    named.map(|process| format!("{} ({})", process.id.pid, process.program));
                let total = targets.amount.processes.try_into().unwrap_or(usize::MAX);
                message = format!("{message}: {}", list(named, total));
            }
            let fact = Fact::Action(ActionNote {
                action: action.name().to_owned(),
                result: outcome.name().to_owned(),
                message: shorten(&message, MAX_TEXT),
            });
            self.record_by_id(When::At(now), scheduler.name, id.to_owned(), fact);
        }
    }
}

fn push_recent<T>(recent: &mut VecDeque<T>, item: T) {
    if recent.len() >= MAX_RECENT {
        recent.pop_front();
    }
    recent.push_back(item);
}

fn below(path: &CgroupPath, top: &CgroupPath) -> String {
    shorten(&Printable(path.below(top).unwrap_or_default()).to_string(), MAX_TEXT)
}
