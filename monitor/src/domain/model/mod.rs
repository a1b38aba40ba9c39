//! The model of the node: it takes [`Input`]s, and hands out [`Task`]s whose results are inputs.
//!
//! Events are hints. They say which job to look at again, and can restart a grace period, but only
//! a look can end a job. So no order, repetition or loss of events makes a live job seem ended.

mod advice;
mod custody;
mod describe;
mod escapees;
mod job;
mod locks;
mod memory;
mod meter;
mod plan;
mod proof;
#[cfg(test)]
mod simulation;
mod stuck;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use self::custody::Examiner;
use self::escapees::Escapees;
use self::job::{Job, Standing};
use self::memory::Memory;
pub use self::memory::MemoryPolicy;
use self::meter::Meter;
pub use self::meter::Metering;
use self::plan::Agenda;
use self::stuck::StuckPoll;
use super::action::{Action, ActionResult, Deed, Outcome, Repair, Subject};
use super::checkup::{Checkup, Patient};
use super::event::{Change, Event, FailedMkdir};
use super::evidence::{Blocked, Listing, Process, Question, Scan, Sighting, Target};
use super::ids::{CgroupId, ProcessId, Time, Uid};
use super::inventory::Inventory;
use super::job::{JobKey, Scheduler};
use super::layout::{JobDir, Role, classify};
use super::memory::{KernelCount, Reading};
use super::placement::{Case, Examination};
use super::report::Kind;
use super::roots::{Place, Roots};
use super::supervisors::{Supervision, Supervisors};
use super::usage::Measurement;

/// Time enough for a burst of changes to end, so that one look covers all of it.
const SETTLE: Duration = Duration::from_millis(250);
/// A node that was drained for its settings should not stay so for long after they are mended.
const CRITICAL_RECHECK: Duration = Duration::from_mins(1);
/// Twice the number of memory cgroups that a kernel allows. Further jobs wait for a later scan.
pub const MAX_JOBS: usize = 1 << 17;

#[derive(Clone, Debug)]
pub struct Policy {
    pub grace: Duration,
    /// Root, and the schedulers' accounts.
    pub trusted: BTreeSet<Uid>,
    /// `None` for a command that makes one pass, and soon gives up on what does not work.
    pub watch: Option<Watch>,
    /// The repairs that the executor will carry out. It only reports the others.
    pub enforce: BTreeSet<Repair>,
    /// The kinds of finding that the site counts as critical, besides ours.
    pub critical: BTreeSet<Kind>,
    /// Whether to seek the proof that killing needs.
    pub pursue_strays: bool,
    /// How long a killed process may take to go before it is reported as stuck.
    pub stuck_after: Duration,
    /// The least time between two questions to Slurm's controller.
    pub ask_interval: Duration,
    pub memory: MemoryPolicy,
    /// `None` if the jobs' usage is not wanted.
    pub metering: Option<Metering>,
}

#[derive(Clone, Copy, Debug)]
pub struct Watch {
    pub scan_interval: Duration,
    pub removals_per_minute: usize,
    pub kills_per_minute: usize,
    pub reclaims_per_minute: usize,
    pub reattachments_per_minute: usize,
}

#[derive(Debug)]
pub enum Task {
    Scan,
    Inspect(Vec<Target>),
    /// Read the supervisors, since one can die without any cgroup event.
    RollCall,
    AskController(Question),
    Remove(Vec<Action>),
    Kill(Action),
    /// Check the settings of the node and its schedulers.
    CheckUp(Patient),
    Examine(Vec<Case>),
    Reattach(Action),
    ReadMemory {
        census: bool,
        bases: Vec<Place>,
    },
    /// Take only the kernel's own count of them.
    CountMemory,
    Reclaim(Action),
    Measure(Vec<Subject>),
    FindBlocked(Vec<Subject>),
    FindEscapees(Vec<ProcessId>),
}

#[derive(Debug)]
pub enum Input {
    Event(Event),
    /// Comes after every event that preceded the loss.
    EventsLost,
    /// A hierarchy has been mounted or unmounted.
    Remounted,
    Scanned(Result<Scan, String>),
    Inspected(Vec<Sighting>),
    RollCalled(Supervisors),
    Listed(Listing),
    /// Something has changed about a job that no cgroup event shows.
    Touched(JobKey),
    CheckedUp(Checkup),
    Examined(Vec<Examination>),
    Memory(Result<Reading, String>),
    MemoryCounted(Option<KernelCount>),
    MkdirFailed(FailedMkdir),
    Acted(Vec<ActionResult>),
    Blocked(Vec<Blocked>),
    Escapees(Vec<(ProcessId, Option<Process>)>),
    Measured(Vec<Measurement>),
}

pub struct Model {
    policy: Policy,
    roots: Arc<Roots>,
    inventory: Inventory,
    jobs: BTreeMap<JobKey, Job>,
    /// Empty `uid_N` directories.
    parents: BTreeMap<Place, Parent>,
    bases: BTreeMap<Place, Scheduler>,
    notes: Vec<String>,
    checkup: Checkup,
    scanned: bool,
    agenda: Agenda,
    examiner: Examiner,
    memory: Memory,
    meter: Meter,
    stuck_poll: StuckPoll,
    escapees: Escapees,
}

struct Parent {
    id: CgroupId,
    /// When to remove it. `None` once that has been tried.
    due: Option<Time>,
}

impl Model {
    pub fn new(policy: Policy, roots: Arc<Roots>, now: Time) -> Self {
        Self {
            agenda: Agenda::new(&policy, now),
            examiner: Examiner::new(&policy, now),
            memory: Memory::new(&policy, now),
            meter: Meter::new(now),
            stuck_poll: StuckPoll::new(policy.watch.is_some(), now),
            escapees: Escapees::default(),
            policy,
            roots,
            inventory: Inventory::default(),
            jobs: BTreeMap::new(),
            parents: BTreeMap::new(),
            bases: BTreeMap::new(),
            notes: Vec::new(),
            checkup: Checkup::default(),
            scanned: false,
        }
    }

    /// Keeps all evidence, and what has been spent of each budget. What a dry run has only
    /// reported is proposed again, since it may now be enforced.
    pub fn reconfigure(&mut self, policy: Policy) {
        self.agenda.reconfigure(&policy);
        self.examiner.reattachments.limit(policy.watch.map(|watch| watch.reattachments_per_minute));
        self.memory.reconfigure(&policy);
        self.parents.clear();
        for job in self.jobs.values_mut() {
            job.progress.reported = None;
            job.custody.forget_dry_runs();
        }
        self.policy = policy;
    }

    pub fn roots(&self) -> &Arc<Roots> {
        &self.roots
    }

    /// Whether a whole scan has come in.
    pub fn is_ready(&self) -> bool {
        self.scanned
    }

    pub fn apply(&mut self, input: Input, now: Time) {
        match input {
            Input::Event(event) => self.on_event(&event, now),
            Input::EventsLost | Input::Remounted => self.agenda.want_scan(),
            Input::Scanned(result) => {
                self.agenda.scan_ended(&self.policy, result.is_ok(), now);
                match result {
                    Ok(scan) => self.on_scan(scan, now),
                    Err(error) => self.notes = vec![format!("the last scan failed: {error}")],
                }
            }
            Input::Inspected(sightings) => {
                self.agenda.look_ended(now);
                sightings.into_iter().for_each(|sighting| self.on_sighting(sighting, now));
            }
            Input::RollCalled(supervisors) => self.on_roll_call(&supervisors, now),
            Input::Examined(examinations) => self.on_examinations(examinations, now),
            Input::CheckedUp(checkup) => self.on_checkup(checkup, now),
            Input::Touched(key) => {
                if let Some(job) = self.jobs.get_mut(&key) {
                    self.agenda.look_at(&key, job, now);
                }
            }
            Input::Listed(listing) => self.on_listing(&listing, now),
            Input::Measured(measurements) => self.on_measurements(measurements, now),
            Input::Memory(reading) => self.on_reading(reading, now),
            Input::MemoryCounted(count) => self.on_count(count, now),
            Input::MkdirFailed(mkdir) => self.on_failed_mkdir(mkdir, now),
            Input::Acted(results) => results.iter().for_each(|result| self.on_outcome(result, now)),
            Input::Blocked(found) => self.on_blocked(found, now),
            Input::Escapees(found) => self.escapees.update(found, now),
        }
    }

    fn on_checkup(&mut self, checkup: Checkup, now: Time) {
        let earlier = std::mem::replace(&mut self.checkup, checkup);
        self.checkup.inherit(earlier);
        let drains = (self.checkup.findings())
            .any(|finding| finding.critical || self.policy.critical.contains(&finding.kind));
        let longest = if drains { CRITICAL_RECHECK } else { Duration::MAX };
        self.agenda.checkup_due =
            self.policy.watch.map(|watch| now + watch.scan_interval.min(longest));
    }

    fn on_event(&mut self, event: &Event, now: Time) {
        self.on_departure(event, now);
        let Some(root) = self.roots.holding(event.hierarchy, &event.path) else { return };
        let place = root.place(event.path.clone());
        if matches!(event.change, Change::Mkdir | Change::Rmdir) {
            self.inventory.record(event.hierarchy, event.id, event.change == Change::Mkdir);
        }
        let by_scheduler = self.policy.trusted.contains(&event.actor.uid);
        match (classify(&event.path), &event.change) {
            (_, Change::OomKill { .. }) => self.on_oom_kill(&event.path),
            (Some(Role::Job(dir)), _) => self.on_job_event(dir, event, by_scheduler, now),
            (Some(Role::Base(scheduler)), Change::Mkdir) if by_scheduler => {
                self.bases.insert(place, scheduler);
            }
            (Some(Role::UserParent { .. }), Change::Mkdir) if by_scheduler => {
                self.note_parent(place, event.id, now + SETTLE);
            }
            (Some(_), Change::Rmdir) => {
                self.bases.remove(&place);
                self.parents.remove(&place);
            }
            _ => {}
        }
    }

    fn on_job_event(&mut self, dir: JobDir, event: &Event, by_scheduler: bool, now: Time) {
        let at_top = event.path == dir.top;
        let alive = by_scheduler && matches!(event.change, Change::Mkdir | Change::Attach { .. });
        if alive && self.jobs.len() < MAX_JOBS {
            self.jobs.entry(dir.key.clone()).or_default();
        }
        let Some(job) = self.jobs.get_mut(&dir.key) else { return };
        if alive {
            job.note_life(event.time);
            self.examiner.examine_soon(&self.policy, &dir.key, now);
            if let Some(path) = dir.top.parent() {
                self.parents.remove(&Place { hierarchy: event.hierarchy, path });
            }
            job.announce(dir.top, event.time);
        }
        if at_top && event.change == Change::Rmdir {
            job.trees.retain(|tree| (tree.place.hierarchy, tree.id) != (event.hierarchy, event.id));
        }
        // What a running job does below its own directory changes no judgement.
        if at_top || job.standing(self.policy.grace) != Standing::Running {
            job.note_change(event.time);
            self.agenda.look_soon(&dir.key, job, now);
        }
    }

    fn on_scan(&mut self, scan: Scan, now: Time) {
        if !self.inventory.end_scan(scan.cgroups) {
            self.agenda.want_scan();
        }
        (self.roots, self.bases, self.notes) = (scan.roots, scan.bases, scan.notes);
        self.scanned = true;

        let exists = |place: &Place, id| self.inventory.contains(place.hierarchy, id);
        self.parents.retain(|place, parent| parent.due.is_some() && exists(place, parent.id));
        for (place, id) in scan.empty_parents {
            self.note_parent(place, id, now);
        }

        for mut sighting in scan.sightings {
            sighting.trees.retain(|tree| self.inventory.contains(tree.place.hierarchy, tree.id));
            if self.jobs.len() < MAX_JOBS {
                self.jobs.entry(sighting.job.clone()).or_default();
            }
            self.on_sighting(sighting, now);
        }
        for (key, job) in &mut self.jobs {
            if job.look.as_ref().is_none_or(|(began, _)| *began < scan.began) {
                self.agenda.look_at(key, job, now + SETTLE);
            }
            self.examiner.examine_at(&self.policy, key, now);
        }
    }

    fn note_parent(&mut self, place: Place, id: CgroupId, seen: Time) {
        if self.parents.len() < MAX_JOBS && self.parents.get(&place).is_none_or(|old| old.id != id)
        {
            let due = seen + self.policy.grace;
            self.parents.insert(place, Parent { id, due: Some(due) });
            self.agenda.parents_due_by(due);
        }
    }

    fn on_sighting(&mut self, sighting: Sighting, now: Time) {
        let key = sighting.job.clone();
        let Some(job) = self.jobs.get_mut(&key) else { return };
        let ended = match &sighting.supervision {
            // A slot has a new starter for each job.
            Supervision::Present(found) => {
                matches!(key, JobKey::Slot(_))
                    && job.supervisor().is_some_and(|last| last != found.process)
            }
            Supervision::Absent => key.scheduler() != Scheduler::Cgsteward,
            Supervision::Held(_) | Supervision::Doubtful(_) => false,
        };
        let latest = job.look.as_ref().is_none_or(|(began, _)| *began <= sighting.began);
        if ended && latest && self.policy.watch.is_some() {
            let id = job.id(&key);
            self.escapees.follow(job.custody.take_escapees(&key, &id), now);
        }
        job.absorb(sighting);
        if job.is_gone() {
            self.agenda.forget(&key, job);
            self.jobs.remove(&key);
            self.memory.job_ended();
        } else {
            self.follow_up(&key, now);
        }
    }

    fn on_roll_call(&mut self, supervisors: &Supervisors, now: Time) {
        self.agenda.look_ended(now);
        for (key, job) in &mut self.jobs {
            let present = supervisors.all_of(key);
            let changed = match job.supervisor() {
                Some(process) => present.iter().all(|found| found.process != process),
                None => !present.is_empty(),
            };
            if changed {
                if !present.is_empty() {
                    job.note_life(now);
                }
                self.agenda.look_at(key, job, now + Duration::from_millis(1));
            }
        }
    }

    fn on_outcome(&mut self, result: &ActionResult, now: Time) {
        let ActionResult { action, outcome, .. } = result;
        match action.deed {
            Deed::Reclaim { .. } => return self.memory.reclaim_ended(action, outcome),
            Deed::Reattach { .. } => return self.on_reattachment(result, now),
            Deed::Remove { .. } | Deed::RemoveRecreated(_) => self.agenda.removals.finish(result),
            Deed::Kill { .. } => self.agenda.kills.finish(result),
            Deed::Release => return,
        }
        let Subject::Job { key, .. } = &action.subject else { return };
        let Some(job) = self.jobs.get_mut(key) else { return };
        job.acting = false;
        job.progress.obstacle = outcome.reason().map(str::to_owned);
        match (outcome, &action.deed) {
            (Outcome::Locked(lock, _), _) => self.agenda.locks.park(&self.policy, lock, key, now),
            // What is left of the job is a leak like any other.
            (Outcome::Done | Outcome::Refused(_) | Outcome::DryRun, Deed::RemoveRecreated(_)) => {
                job.custody.made.clear();
                self.agenda.look_at(key, job, now);
            }
            (Outcome::DryRun, deed) => {
                let reported = match deed {
                    Deed::Kill { .. } => Standing::Stray { confirmed: true },
                    _ => Standing::Leaked { confirmed: true },
                };
                if job.standing(self.policy.grace) == reported {
                    job.progress.reported = Some(reported);
                } else {
                    self.follow_up(key, now);
                }
            }
            (Outcome::Done | Outcome::Signalled(_), Deed::Kill { .. }) => {
                job.progress.obstacle = None;
                let first = job.progress.killed.map_or(now, |(first, _)| first);
                job.progress.killed = Some((first, now));
                job.progress.setbacks = 0;
                self.agenda.look_at(key, job, now + SETTLE);
            }
            (Outcome::Done, _) => {
                job.trees.clear();
                self.agenda.look_at(key, job, now);
            }
            _ => self.agenda.retry(&self.policy, key, job, now),
        }
    }
}
