//! The targets of one dry run, followed until they have gone: did any prove alive, or get used again?

use std::collections::{BTreeMap, BTreeSet};

use super::proposal::recorded_job;
use crate::domain::action::Repair;
use crate::domain::descent::JobInstance;
use crate::domain::ids::{CgroupId, HierarchyId, ProcessId, Time};
use crate::domain::job::JobKey;
use crate::domain::leftovers::{Kept, ObjectName};
use crate::domain::model::history::Runs;
use crate::domain::model::jobs::{JobState, NodeState};
use crate::domain::repairs::{LaterUse, RecordedJob, RepairRecord, Sighting, Targets};
use crate::domain::scheduler::Naming;
use crate::domain::text::list;

/// How many targets a piece of evidence names.
const MAX_NAMED: usize = 3;

pub struct Followed {
    pub record: RepairRecord,
    /// Until then, a job that seems to run may only be ending.
    pub winds_down_until: Time,
    has_changed: bool,
    processes: BTreeMap<ProcessId, Activity>,
    /// The objects that the last look found gone. `None` before this daemon's first look.
    gone: Option<Vec<ObjectName>>,
    /// Whether the user had a job at the last look. It may have run on after that.
    user_had_job: bool,
    /// Whether we have since purged something of the user's, which explains what has gone.
    was_user_purged: bool,
}

struct Activity {
    count: u64,
    habit: Habit,
}

/// What a process does between two looks while its user has no job here.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Habit {
    Unknown,
    Sleeps,
    Runs,
}

impl Followed {
    pub fn new(record: RepairRecord) -> Self {
        Self {
            record,
            winds_down_until: Time::default(),
            has_changed: false,
            processes: BTreeMap::new(),
            gone: None,
            user_had_job: false,
            was_user_purged: false,
        }
    }

    /// The record, if it has changed since the last call.
    pub fn take_change(&mut self) -> Option<RepairRecord> {
        std::mem::take(&mut self.has_changed).then(|| self.record.clone())
    }

    pub fn is_about(&self, instance: &JobInstance) -> bool {
        self.record.jobs.contains(&recorded_job(instance))
    }

    /// The model itself knows what becomes of cgroups, and of the files that the probes trace.
    pub fn needs_reading(&self) -> bool {
        self.record.is_pending && !matches!(self.record.action, Repair::Remove | Repair::Purge)
    }

    fn note_use(&mut self, later_use: LaterUse) {
        if self.record.later_use.is_none() {
            (self.record.later_use, self.has_changed) = (Some(later_use), true);
        }
    }

    fn note_gap(&mut self) {
        self.has_changed |= !std::mem::replace(&mut self.record.has_gap, true);
    }

    fn end(&mut self) {
        (self.record.is_pending, self.has_changed) = (false, true);
    }

    pub fn on_repair_made(&mut self, made: &RepairRecord) {
        self.was_user_purged |=
            made.targets.amount.objects > 0 && made.targets.uid == self.record.targets.uid;
    }

    /// Looks whether the job's cgroups are still there, and whether the job had really ended.
    pub fn judge_job(&mut self, node: &NodeState, runs: &Runs, now: Time) {
        if let Some(top) = self.record.cgroup
            && !node.inventory.contains(HierarchyId(top.hierarchy), CgroupId(top.id))
        {
            return self.end();
        }
        if now >= self.winds_down_until
            && let Some(evidence) = self.sign_of_life(node, runs)
        {
            self.note_use(LaterUse { evidence: evidence.to_owned(), ..LaterUse::default() });
        }
    }

    /// A later job in the same slot proves nothing, nor does a requeued job in its own empty cgroups.
    fn sign_of_life(&self, node: &NodeState, runs: &Runs) -> Option<&'static str> {
        const RAN_AGAIN: &str = "the job ran here again while these processes lived";
        let RecordedJob { scheduler, name, supervisor } = self.record.jobs.first()?;
        let key =
            JobKey { scheduler: node.policy.schedulers.named(scheduler)?, name: name.clone() };
        match self.record.action {
            Repair::Remove | Repair::Kill => {
                let job = node.jobs.get(&key)?;
                if job.state(node.policy.grace) != JobState::Running {
                    return None;
                }
                match job.supervisor() {
                    None => Some("its scheduler counted the job as running again"),
                    Some(found) if found.start_ticks < self.record.ticks => {
                        Some("the job had a supervisor all along, which was found only later")
                    }
                    Some(_) => {
                        let is_same_job = key.scheduler.naming == Naming::Job;
                        (is_same_job && self.record.action == Repair::Kill).then_some(RAN_AGAIN)
                    }
                }
            }
            Repair::KillOrphans | Repair::KillContainers => {
                (runs.live_ref(&key)?.instance.supervisor == *supervisor).then_some(RAN_AGAIN)
            }
            _ => None,
        }
    }

    /// `has_job` says whether the user has had a job here since the last look.
    pub fn on_sighting(&mut self, sighting: Sighting, has_job: bool) {
        let is_beside_job = std::mem::replace(&mut self.user_had_job, has_job) || has_job;
        if sighting.has_gap {
            self.note_gap();
        }
        if self.record.targets.processes.is_empty() {
            self.judge_objects(&sighting, is_beside_job);
        } else {
            self.judge_processes(&sighting, is_beside_job);
        }
    }

    /// A process that sleeps while its user has no job, and runs once there is one, serves that job.
    /// One that also runs by itself shows nothing.
    fn judge_processes(&mut self, sighting: &Sighting, is_beside_job: bool) {
        let mut programs = BTreeSet::new();
        for target in &self.record.targets.processes {
            let Some(&count) = sighting.activity.get(&target.id) else { continue };
            let Some(activity) = self.processes.get_mut(&target.id) else {
                self.processes.insert(target.id, Activity { count, habit: Habit::Unknown });
                continue;
            };
            let has_run = std::mem::replace(&mut activity.count, count) != count;
            if !is_beside_job {
                let habit = if has_run { Habit::Runs } else { Habit::Sleeps };
                activity.habit = activity.habit.max(habit);
            } else if has_run && activity.habit == Habit::Sleeps {
                programs.insert(target.program.clone());
            }
        }
        if !programs.is_empty() {
            let names = list(programs.iter().take(MAX_NAMED), programs.len());
            let evidence =
                format!("{names} slept until the user had another job here, and then ran");
            self.note_use(LaterUse { evidence, programs, ..LaterUse::default() });
        }
        if sighting.activity.is_empty() && !sighting.has_gap {
            self.end();
        }
    }

    fn judge_objects(&mut self, sighting: &Sighting, is_beside_job: bool) {
        let Sighting { used, gone, .. } = sighting;
        if !used.is_empty() {
            self.note_use(use_of("something later read or changed", used));
        }
        let objects = &self.record.targets.objects;
        let is_all_gone = objects.iter().all(|object| gone.contains(&object.name));
        // What is missing at the first look may have gone with the job that made it.
        let earlier = self.gone.replace(gone.clone()).unwrap_or_else(|| gone.clone());
        let just_gone = Vec::from_iter(gone.iter().filter(|it| !earlier.contains(it)).cloned());
        if !just_gone.is_empty() && is_beside_job && !self.was_user_purged {
            self.note_use(use_of(
                "while the user had another job here, something deleted",
                &just_gone,
            ));
        }
        if is_all_gone && !sighting.has_gap {
            self.end();
        }
    }

    /// Takes the objects that this record has out of a later proposal, with their present sizes.
    pub fn claim_objects(&mut self, later: &mut Targets) {
        let own = &mut self.record.targets;
        let (before, listed) = (own.amount, own.objects.len() as u64);
        let listed_bytes: u64 = own.objects.iter().map(|object| object.bytes).sum();
        // What its list had no room for is taken to be there still.
        let mut claimed = own.amount;
        claimed.objects = claimed.objects.saturating_sub(listed);
        claimed.bytes = claimed.bytes.saturating_sub(listed_bytes);
        let gone = self.gone.as_deref().unwrap_or_default();
        for known in own.objects.iter_mut().filter(|known| !gone.contains(&known.name)) {
            let place = later.objects.iter().position(|object| object.name == known.name);
            if let Some(found) = place.map(|place| later.objects.remove(place)) {
                (claimed.objects, claimed.bytes) =
                    (claimed.objects + 1, claimed.bytes + found.bytes);
                own.amount.bytes = (own.amount.bytes + found.bytes).saturating_sub(known.bytes);
                known.bytes = found.bytes;
            }
        }
        later.amount.objects = later.amount.objects.saturating_sub(claimed.objects);
        later.amount.bytes = later.amount.bytes.saturating_sub(claimed.bytes);
        if let Some((own, later)) = own.proposed.as_mut().zip(later.proposed) {
            own.last = later.last;
        }
        self.has_changed |= own.amount != before;
    }

    /// Takes the reason for which a purge would now keep the job's files.
    pub fn on_files_kept(&mut self, kept: Kept) {
        match kept {
            Kept::Shared | Kept::Linked | Kept::HoldsOther => self.note_shared_files(),
            Kept::Gap | Kept::Incomplete => self.note_gap(),
            _ => {}
        }
    }

    /// Takes the jobs that have files, and those of which a file went after another had used it.
    pub fn on_file_tallies(
        &mut self,
        with_files: &BTreeSet<RecordedJob>,
        shared: &BTreeSet<RecordedJob>,
    ) {
        if self.record.jobs.iter().any(|job| shared.contains(job)) {
            self.note_shared_files();
        }
        if !self.record.jobs.iter().any(|job| with_files.contains(job)) {
            self.end();
        }
    }

    /// The files go together or stay together, so an exemption has to cover them all.
    fn note_shared_files(&mut self) {
        let all = Vec::from_iter(self.record.targets.objects.iter().map(|it| it.name.clone()));
        self.note_use(use_of("another job or a login later used some of", &all));
    }
}

fn use_of(what_happened: &str, objects: &[ObjectName]) -> LaterUse {
    let path = |name: &ObjectName| match name {
        ObjectName::Path(path) => Some(path.clone()),
        _ => None,
    };
    LaterUse {
        evidence: format!(
            "{what_happened} {}",
            list(objects.iter().take(MAX_NAMED), objects.len())
        ),
        paths: objects.iter().filter_map(path).collect(),
        ..LaterUse::default()
    }
}
