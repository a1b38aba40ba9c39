//! Decides what to do next, and when.
//!
//! Each kind of task has a lane of its own with one task in it at a time, so that a long scan, a
//! hung controller or a job that will not die holds up nothing else.

use std::collections::BTreeSet;
use std::time::Duration;

use super::job::{Job, Standing};
use super::locks::Locks;
use super::proof::Inquiry;
use super::{Model, Policy, SETTLE, Task};
use crate::domain::action::{Action, ActionResult, Deed, Repair, Subject};
use crate::domain::budget::Budget;
use crate::domain::ids::Time;
use crate::domain::job::{JobKey, Scheduler};

const MIN_SETTLE: Duration = Duration::from_millis(20);
const LOOKS_PER_TASK: usize = 1024;
const REMOVALS_PER_TASK: usize = 256;
const MAX_RETRY_DELAY: Duration = Duration::from_mins(1);
/// A command that makes one pass gives up on a job after this many, about 8 s in all.
pub const PATIENCE: u32 = 5;

pub struct Agenda {
    /// When the scan under way began.
    scanning: Option<Time>,
    scan_due: Option<Time>,
    /// Keeps scans after lost events to a tenth of the time.
    scan_not_before: Time,
    /// When the look under way began.
    looking: Option<Time>,
    /// The wait from an event to its look. It keeps looks to about a tenth of the time.
    settle: Duration,
    looks: BTreeSet<(Time, JobKey)>,
    roll_call_due: Time,
    parents_due: Option<Time>,
    pub checkup_due: Option<Time>,
    pub removals: Lane,
    pub kills: Lane,
    pub inquiry: Inquiry,
    pub locks: Locks,
}

/// Jobs that wait for one kind of action.
pub struct Lane {
    pub waiting: BTreeSet<JobKey>,
    busy: bool,
    budget: Budget,
}

impl Lane {
    pub fn new(per_minute: Option<usize>) -> Self {
        Self { waiting: BTreeSet::new(), busy: false, budget: Budget::new(per_minute) }
    }

    pub fn limit(&mut self, per_minute: Option<usize>) {
        self.budget.per_minute = per_minute;
    }

    fn free_at(&self, now: Time) -> Option<Time> {
        self.budget.available_at(now).filter(|_| !self.busy)
    }

    /// Takes the lane and a share of the budget for an action. False if there is no share left.
    pub fn start(&mut self, now: Time) -> bool {
        self.busy = self.budget.spend(now);
        self.busy
    }

    /// When the budget next has room. `None` if it is zero.
    pub fn budget_at(&self, now: Time) -> Option<Time> {
        self.budget.available_at(now)
    }

    pub fn finish(&mut self, result: &ActionResult) {
        self.busy = false;
        if !result.is_charged() {
            self.budget.refund();
        }
    }

    /// The next job in line, if the budget has room for it.
    pub fn next(&mut self, now: Time) -> Option<JobKey> {
        self.free_at(now).filter(|&at| at <= now).and_then(|_| self.waiting.pop_first())
    }
}

impl Agenda {
    pub fn new(policy: &Policy, now: Time) -> Self {
        Self {
            scanning: None,
            scan_due: Some(now),
            scan_not_before: now,
            looking: None,
            settle: MIN_SETTLE,
            looks: BTreeSet::new(),
            roll_call_due: now,
            parents_due: None,
            checkup_due: policy.watch.map(|_| now),
            removals: Lane::new(policy.watch.map(|watch| watch.removals_per_minute)),
            kills: Lane::new(policy.watch.map(|watch| watch.kills_per_minute)),
            inquiry: Inquiry::new(now),
            locks: Locks::default(),
        }
    }

    pub fn reconfigure(&mut self, policy: &Policy) {
        self.removals.limit(policy.watch.map(|watch| watch.removals_per_minute));
        self.kills.limit(policy.watch.map(|watch| watch.kills_per_minute));
        self.checkup_due = self.checkup_due.and(Some(self.scan_not_before));
        self.want_scan();
    }

    pub fn want_scan(&mut self) {
        self.scan_due = Some(self.scan_not_before);
    }

    pub fn scan_ended(&mut self, policy: &Policy, succeeded: bool, now: Time) {
        let cost = now.since(self.scanning.take().unwrap_or(now));
        self.scan_not_before = now + (cost * 10).clamp(Duration::from_secs(1), MAX_RETRY_DELAY);
        let urgent = self.scan_due.is_some() || !succeeded;
        self.scan_due = (policy.watch)
            .map(|watch| if urgent { self.scan_not_before } else { now + watch.scan_interval });
    }

    /// Asks for a look at `at`, unless one comes sooner.
    pub fn look_at(&mut self, key: &JobKey, job: &mut Job, at: Time) {
        if job.due.is_none_or(|due| at < due) {
            self.forget(key, job);
            self.looks.insert((at, key.clone()));
            job.due = Some(at);
        }
    }

    /// Asks for a look once the burst of events that this one may belong to is over.
    pub fn look_soon(&mut self, key: &JobKey, job: &mut Job, now: Time) {
        self.look_at(key, job, now + self.settle.max(job.rest()));
    }

    pub fn forget(&mut self, key: &JobKey, job: &mut Job) {
        if let Some(due) = job.due.take() {
            self.looks.remove(&(due, key.clone()));
        }
    }

    /// Looks again later, and later still with each setback. It is none while a look comes sooner.
    pub fn retry(&mut self, policy: &Policy, key: &JobKey, job: &mut Job, now: Time) {
        let setbacks = job.progress.setbacks;
        let delay = (SETTLE * (1 << setbacks.min(16))).min(MAX_RETRY_DELAY);
        let at = now + delay.max(job.rest());
        if job.due.is_some_and(|due| due <= at) {
            return;
        }
        job.progress.setbacks = setbacks.saturating_add(1);
        if policy.watch.is_some() || setbacks < PATIENCE {
            self.look_at(key, job, at);
        }
    }

    pub fn look_ended(&mut self, now: Time) {
        let cost = now.since(self.looking.take().unwrap_or(now));
        self.settle = (cost * 10).clamp(MIN_SETTLE, SETTLE);
    }

    pub fn parents_due_by(&mut self, due: Time) {
        self.parents_due = Some(self.parents_due.map_or(due, |sooner| sooner.min(due)));
    }
}

impl Model {
    /// The tasks to start now. The caller must answer each with one input.
    pub fn plan(&mut self, now: Time) -> Vec<Task> {
        for key in self.agenda.locks.release(now) {
            self.follow_up(&key, now);
        }
        let tasks = [
            self.plan_scan(now),
            self.plan_look(now),
            self.plan_removals(now),
            self.plan_kill(now),
            self.plan_question(now),
            self.plan_examination(now),
            self.plan_reattachment(now),
            self.plan_checkup(now),
            self.plan_reading(now),
            self.plan_reclaim(now),
            self.plan_measurement(now),
            self.plan_stuck_poll(now),
            self.escapees.plan(now),
        ];
        tasks.into_iter().flatten().collect()
    }

    /// When [`Self::plan`] will have more to do, if no input comes before.
    pub fn wake_at(&self, now: Time) -> Option<Time> {
        let agenda = &self.agenda;
        let ready = |lane: &Lane| lane.free_at(now).filter(|_| !lane.waiting.is_empty());
        let parents = agenda.parents_due.zip(agenda.removals.free_at(now));
        let times = [
            agenda.scan_due.filter(|_| agenda.scanning.is_none()),
            agenda.looks.first().map(|(due, _)| *due).filter(|_| agenda.looking.is_none()),
            self.roll_call_due().filter(|_| agenda.looking.is_none()),
            parents.map(|(due, free)| due.max(free)),
            ready(&agenda.removals),
            ready(&agenda.kills),
            ready(&self.examiner.reattachments),
            self.examiner.due(),
            agenda.inquiry.due(),
            agenda.checkup_due.filter(|_| self.scanned),
            self.memory_due(now),
            self.measurement_due(),
            self.stuck_poll_due(),
            self.escapees.due(),
            agenda.locks.due(),
        ];
        times.into_iter().flatten().min()
    }

    /// Queues whatever a job's new standing calls for.
    pub(super) fn follow_up(&mut self, key: &JobKey, now: Time) {
        let Self { jobs, agenda, policy, .. } = self;
        let Some(job) = jobs.get_mut(key) else { return };
        if job.is_stale() {
            agenda.look_soon(key, job, now);
        }
        match (job.standing(policy.grace), job.quiet_since) {
            (Standing::Running, _) if job.partial => agenda.retry(policy, key, job, now),
            (Standing::Running, _) => {}
            // The allocator ends its own jobs. We only report on them.
            _ if key.scheduler() == Scheduler::Cgsteward => agenda.retry(policy, key, job, now),
            (Standing::Stray { confirmed: false }, _)
                if policy.watch.is_none() && !policy.pursue_strays => {}
            (
                Standing::Leaked { confirmed: false } | Standing::Stray { confirmed: false },
                Some(since),
            ) => {
                agenda.look_at(key, job, since + policy.grace);
            }
            (standing @ Standing::Leaked { .. }, _) => {
                if job.progress.reported != Some(standing) {
                    agenda.removals.waiting.insert(key.clone());
                }
            }
            (Standing::Stray { .. }, _) => self.pursue(key, now),
            (Standing::Unknown, _) => agenda.retry(policy, key, job, now),
        }
    }

    fn plan_scan(&mut self, now: Time) -> Option<Task> {
        let idle = self.agenda.scanning.is_none();
        self.agenda.scan_due.take_if(|due| idle && *due <= now)?;
        self.agenda.scanning = Some(now);
        self.inventory.begin_scan();
        Some(Task::Scan)
    }

    fn plan_checkup(&mut self, now: Time) -> Option<Task> {
        self.agenda.checkup_due.take_if(|due| self.scanned && *due <= now)?;
        Some(Task::CheckUp(self.patient()))
    }

    fn roll_call_due(&self) -> Option<Time> {
        (self.policy.watch.is_some() && !self.jobs.is_empty()).then_some(self.agenda.roll_call_due)
    }

    fn plan_look(&mut self, now: Time) -> Option<Task> {
        if self.agenda.looking.is_some() {
            return None;
        }
        let task = if self.roll_call_due().is_some_and(|due| due <= now) {
            let interval = self.policy.grace.clamp(Duration::from_secs(1), Duration::from_secs(5));
            self.agenda.roll_call_due = now + interval;
            Task::RollCall
        } else {
            let due = self.agenda.looks.iter().take_while(|(due, _)| *due <= now);
            let keys: Vec<_> = due.take(LOOKS_PER_TASK).map(|(_, key)| key.clone()).collect();
            let target = |key: &JobKey| {
                let job = self.jobs.get_mut(key)?;
                self.agenda.forget(key, job);
                Some(job.target(key))
            };
            let targets: Vec<_> = keys.iter().filter_map(target).collect();
            (!targets.is_empty()).then_some(Task::Inspect(targets))?
        };
        self.agenda.looking = Some(now);
        Some(task)
    }

    fn plan_removals(&mut self, now: Time) -> Option<Task> {
        let mut actions = Vec::new();
        while actions.len() < REMOVALS_PER_TASK
            && let Some(key) = self.agenda.removals.next(now)
        {
            let Some(job) = self.jobs.get_mut(&key).filter(|job| !job.acting) else { continue };
            if job.standing(self.policy.grace) == (Standing::Leaked { confirmed: true }) {
                job.acting = self.agenda.removals.budget.spend(now);
                let made = &job.custody.made;
                let deed = match job.progress.killed {
                    Some(_) => Deed::Remove { under: Repair::Kill },
                    None if !made.is_empty() && !self.policy.enforce.contains(&Repair::Remove) => {
                        Deed::RemoveRecreated(made.clone())
                    }
                    None => Deed::Remove { under: Repair::Remove },
                };
                actions.push(Action {
                    subject: job.subject(&key),
                    deed,
                    evidence: job.evidence(&key, &self.policy),
                });
            }
        }
        self.plan_parents(&mut actions, now);
        self.agenda.removals.busy |= !actions.is_empty();
        (!actions.is_empty()).then_some(Task::Remove(actions))
    }

    fn plan_parents(&mut self, actions: &mut Vec<Action>, now: Time) {
        let lane = &mut self.agenda.removals;
        let free = lane.free_at(now).is_some_and(|at| at <= now);
        if !free || self.agenda.parents_due.is_none_or(|due| due > now) {
            return;
        }
        for (place, parent) in &mut self.parents {
            let room = actions.len() < REMOVALS_PER_TASK;
            if parent.due.take_if(|due| room && *due <= now && lane.budget.spend(now)).is_some() {
                actions.push(Action {
                    subject: Subject::Parent { place: place.clone(), id: parent.id },
                    deed: Deed::Remove { under: Repair::Remove },
                    evidence: "it held no job, and a grace period has passed".to_owned(),
                });
            }
        }
        self.agenda.parents_due = self.parents.values().filter_map(|parent| parent.due).min();
    }

    fn plan_kill(&mut self, now: Time) -> Option<Task> {
        while let Some(key) = self.agenda.kills.next(now) {
            let Some(job) = self.jobs.get_mut(&key).filter(|job| !job.acting) else { continue };
            match job.proof_expires(&key, &self.policy).filter(|&expires| expires > now) {
                Some(proof_expires) => {
                    job.acting = self.agenda.kills.start(now);
                    return Some(Task::Kill(Action {
                        subject: job.subject(&key),
                        deed: Deed::Kill { proof_expires },
                        evidence: job.evidence(&key, &self.policy),
                    }));
                }
                None => self.agenda.look_at(&key, job, now),
            }
        }
        None
    }
}
