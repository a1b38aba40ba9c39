//! Keeps the record of repairs, and follows the targets of those that were only dry runs. No repair
//! depends on anything here.

mod followed;
mod proposal;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use self::followed::Followed;
use super::agenda::Agenda;
use super::history::Runs;
use super::jobs::NodeState;
use super::leftovers::LeftoverState;
use super::policy::Policy;
use super::processes::{ProcessState, Reading};
use super::task::Task;
use crate::domain::action::{ActionResult, Repair};
use crate::domain::error::TaskError;
use crate::domain::history::Watch;
use crate::domain::ids::{ProcessId, Time, Uid};
use crate::domain::repairs::{
    DaemonWatch, Entry, RecordResult, RecordTask, RepairRecord, Sighting,
};
use crate::domain::report::Finding;

/// The most records of one repair whose targets are followed at once.
const MAX_FOLLOWED: usize = 512;
/// While the file cannot be written, any more entries are dropped.
const MAX_UNWRITTEN: usize = 8192;
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// The time that a daemon has watched is known to within this, if it crashes.
const WATCH_INTERVAL: Duration = Duration::from_hours(1);
/// The grace period is the time between two looks at the targets, within these bounds.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_mins(1);
/// Looks take a hundredth of the time, but no pause is longer than `MAX_PAUSE`.
const COST_RATIO: u32 = 100;
const MAX_PAUSE: Duration = Duration::from_mins(10);
/// A job can seem to run for this long after a dry run that its epilog asked for. PBS lists it until
/// its epilogue has ended, and the model may not yet have seen its supervisor exit.
const WIND_DOWN: Duration = Duration::from_mins(1);

pub struct RepairRecorder {
    clock: Watch,
    /// `None` until the file has been read.
    writer: Option<Writer>,
    /// The repairs that came before that.
    early: Vec<Followed>,
    followed: BTreeMap<Repair, BTreeMap<String, Followed>>,
    unwritten: Vec<Entry>,
    has_dropped: bool,
    /// When the task under way began.
    began: Option<Time>,
    retry_at: Time,
    watch_due: Time,
    look_due: Time,
    /// The users who have had a job since the last look began, and those whom the look under way is told of.
    recent_users: BTreeSet<Uid>,
    users_at_look: BTreeSet<Uid>,
    /// Why the file could not be read or written.
    pub failure: Option<TaskError>,
}

struct Writer {
    boot: String,
    daemon: ProcessId,
}

impl RepairRecorder {
    pub fn new(clock: Watch) -> Self {
        Self {
            clock,
            writer: None,
            early: Vec::new(),
            followed: BTreeMap::new(),
            unwritten: Vec::new(),
            has_dropped: false,
            began: None,
            retry_at: clock.since,
            watch_due: clock.since,
            look_due: clock.since,
            recent_users: BTreeSet::new(),
            users_at_look: BTreeSet::new(),
            failure: None,
        }
    }

    pub fn plan(&mut self, node: &NodeState, runs: &Runs, agenda: &mut Agenda) {
        if self.began.is_some() || !agenda.has_come(self.retry_at) {
            return;
        }
        if self.writer.is_none() {
            return self.start(RecordTask::Load, agenda);
        }
        if agenda.has_come(self.watch_due) {
            self.watch_due = agenda.now + WATCH_INTERVAL;
            self.record_watch(&node.policy);
        }
        let has_targets = self.followed.values().any(|records| !records.is_empty());
        if has_targets && node.is_scanned() && agenda.has_come(self.look_due) {
            let records = self.begin_look(node, runs, agenda.now);
            if !records.is_empty() {
                return self.start(RecordTask::LookAt(records), agenda);
            }
            agenda.has_come(self.look_due);
        }
        if !self.unwritten.is_empty() {
            let task = self.write();
            self.start(task, agenda);
        }
    }

    fn start(&mut self, task: RecordTask, agenda: &mut Agenda) {
        self.began = Some(agenda.now);
        agenda.start(Task::RecordRepairs(task));
    }

    fn write(&mut self) -> RecordTask {
        if std::mem::take(&mut self.has_dropped) {
            self.unwritten.push(Entry::Dropped);
        }
        RecordTask::Write(std::mem::take(&mut self.unwritten))
    }

    /// The task that writes what waits, and the end of the watch.
    pub fn flush(&mut self, policy: &Policy) -> Task {
        self.record_watch(policy);
        Task::RecordRepairs(self.write())
    }

    pub fn reconfigure(&mut self, now: Time) {
        self.watch_due = now;
    }

    fn record_watch(&mut self, policy: &Policy) {
        let Some(Writer { daemon, .. }) = self.writer else { return };
        let (enforce, unjudged) = (policy.enforce.clone(), unjudged_repairs(policy));
        self.record(Entry::Watch(DaemonWatch { daemon, enforce, unjudged }));
    }

    fn record(&mut self, entry: Entry) {
        if self.unwritten.len() < MAX_UNWRITTEN {
            self.unwritten.push(entry);
        } else {
            self.has_dropped = true;
        }
    }

    pub fn on_finding(&mut self, finding: &Finding) {
        self.record(Entry::Finding {
            kind: finding.kind.name().to_owned(),
            subject: finding.subject(),
        });
    }

    /// A job of this user's has run a program. It may be over before the next look.
    pub fn on_job_of(&mut self, user: Uid) {
        self.recent_users.insert(user);
    }

    pub fn on_action(&mut self, runs: &Runs, result: &ActionResult, now: Time) {
        let Some(record) = proposal::record_of(result, runs, self.clock.ticks_at(now)) else {
            return;
        };
        let mut new = Followed::new(record);
        if result.action.epilog.is_some() {
            new.winds_down_until = now + WIND_DOWN;
        }
        match &self.writer {
            Some(_) => self.add(new),
            None if self.early.len() < MAX_UNWRITTEN => self.early.push(new),
            None => self.has_dropped = true,
        }
    }

    fn add(&mut self, mut new: Followed) {
        let Some(Writer { boot, .. }) = &self.writer else { return };
        new.record.id = format!("{boot} {}", new.record.id);
        if new.record.enforced {
            let all = self.followed.values_mut().flat_map(BTreeMap::values_mut);
            all.for_each(|followed| followed.on_repair_made(&new.record));
            return self.record(Entry::Repair(Box::new(new.record)));
        }
        let followed = self.followed.entry(new.record.action).or_default();
        if proposal::keep_new_targets(&mut new.record, followed) {
            let mut record = new.record.clone();
            if record.is_pending && followed.len() < MAX_FOLLOWED {
                followed.insert(record.id.clone(), new);
            } else if record.is_pending {
                (record.is_pending, record.has_gap) = (false, true);
            }
            self.record(Entry::Repair(Box::new(record)));
        }
        self.record_changes();
    }

    /// Records what has changed about the followed targets, and forgets those that have gone.
    fn record_changes(&mut self) {
        let mut changed = Vec::new();
        for records in self.followed.values_mut() {
            changed.extend(records.values_mut().filter_map(Followed::take_change));
            records.retain(|_, followed| followed.record.is_pending);
        }
        changed.into_iter().for_each(|record| self.record(Entry::Repair(Box::new(record))));
    }

    /// Judges what the model knows by itself, and returns the records whose targets have to be read.
    fn begin_look(&mut self, node: &NodeState, runs: &Runs, now: Time) -> Vec<RepairRecord> {
        self.look_due = now + node.policy.grace.clamp(MIN_INTERVAL, MAX_INTERVAL);
        self.users_at_look = std::mem::take(&mut self.recent_users);
        self.users_at_look.extend(runs.live().filter_map(|(_, run)| run.details.uid));
        let mut unread = Vec::new();
        for followed in self.followed.values_mut().flat_map(BTreeMap::values_mut) {
            followed.judge_job(node, runs, now);
            if followed.needs_reading() {
                unread.push(followed.record.clone());
            }
        }
        self.record_changes();
        unread
    }

    pub fn on_result(&mut self, result: RecordResult, now: Time) {
        let cost = now.since(self.began.take().unwrap_or(now));
        match result {
            RecordResult::Loaded(Ok(loaded)) => {
                self.failure = None;
                self.writer = Some(Writer { boot: loaded.boot, daemon: loaded.daemon });
                for record in loaded.pending {
                    let followed = self.followed.entry(record.action).or_default();
                    followed.insert(record.id.clone(), Followed::new(record));
                }
                std::mem::take(&mut self.early).into_iter().for_each(|new| self.add(new));
            }
            RecordResult::Loaded(Err(error)) => self.on_failure(error, now),
            RecordResult::Written(Ok(())) => self.failure = None,
            RecordResult::Written(Err((error, entries))) => {
                let later = std::mem::take(&mut self.unwritten);
                entries.into_iter().chain(later).for_each(|entry| self.record(entry));
                self.on_failure(error, now);
            }
            RecordResult::Seen(sightings) => {
                // The pause is never nothing, so that the entries get their turn to be written.
                let pause = (cost * COST_RATIO).clamp(MIN_INTERVAL, MAX_PAUSE);
                self.look_due = self.look_due.max(now + pause);
                self.on_sightings(sightings);
            }
        }
    }

    fn on_failure(&mut self, error: TaskError, now: Time) {
        (self.failure, self.retry_at) = (Some(error), now + RETRY_AFTER);
    }

    fn on_sightings(&mut self, sightings: Vec<(String, Sighting)>) {
        let mut sightings = BTreeMap::from_iter(sightings);
        for (id, followed) in self.followed.values_mut().flatten() {
            if let Some(sighting) = sightings.remove(id) {
                // A job may have started while the targets were read.
                let has_job = followed.record.targets.uid.is_some_and(|user| {
                    self.users_at_look.contains(&user) || self.recent_users.contains(&user)
                });
                followed.on_sighting(sighting, has_job);
            }
        }
        self.record_changes();
    }

    /// The probes say who has used an ended job's tmpfs files, so those need no look of their own.
    pub fn on_surveys(&mut self, leftovers: &LeftoverState) {
        let Some(purges) = self.followed.get_mut(&Repair::Purge) else { return };
        for (instance, (_, summary)) in &leftovers.surveys {
            if let Some(kept) = summary.kept {
                let own = purges.values_mut().filter(|followed| followed.is_about(instance));
                own.for_each(|followed| followed.on_files_kept(kept));
            }
        }
        self.record_changes();
    }

    pub fn on_processes(&mut self, processes: &ProcessState, reading: &Reading) {
        let Some(purges) = self.followed.get_mut(&Repair::Purge) else { return };
        let jobs_of = |lineages: Vec<_>| {
            let descents = lineages.into_iter().filter_map(|&it| processes.descent.get(Some(it)));
            BTreeSet::from_iter(descents.map(|descent| proposal::recorded_job(&descent.instance)))
        };
        let kernel = reading.table.kernel.iter();
        let with_files = jobs_of(kernel.clone().flat_map(|kernel| &kernel.of_files).collect());
        let shared = jobs_of(kernel.flat_map(|kernel| &kernel.shared).collect());
        purges.values_mut().for_each(|followed| followed.on_file_tallies(&with_files, &shared));
        self.record_changes();
    }
}

/// Why the daemon makes no dry run of each of these repairs.
fn unjudged_repairs(policy: &Policy) -> BTreeMap<Repair, String> {
    let Some(daemon) = &policy.daemon else { return BTreeMap::new() };
    let switched_off = daemon.budgets.iter().filter(|(_, budget)| **budget == 0);
    let mut unjudged = daemon.lacks.clone();
    unjudged.extend(switched_off.map(|(&repair, _)| (repair, "its budget is 0".to_owned())));
    if policy.outside_after.is_none() {
        unjudged.insert(Repair::KillOutside, "[outside] is not enabled".to_owned());
    }
    unjudged
}
