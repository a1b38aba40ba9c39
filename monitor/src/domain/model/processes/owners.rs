//! Sorts the processes of one reading into those of jobs, and those that no running job owns.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::descent::DescentTable;
use super::group::UnownedGroup;
use crate::domain::blindness::Blindness;
use crate::domain::controller::Scope;
use crate::domain::descent::{Descent, JobInstance};
use crate::domain::ids::Uid;
use crate::domain::job::JobKey;
use crate::domain::model::jobs::{JobState, NodeState};
use crate::domain::processes::{ProcessEntry, ProcessTable, RunningJob, SchedulerScript, Spared};
use crate::domain::proof::job_end::check_no_life;
use crate::domain::proof::user_jobs::PresentJobs;
use crate::domain::proof::victims::is_killable_outside;
use crate::domain::scheduler::SignOfLife;
use crate::domain::supervisors::Liveness;

#[derive(Default)]
pub struct Owners {
    /// The running jobs that only their supervisor shows.
    pub without_cgroups: BTreeMap<JobKey, RunningJob>,
    /// The running and unknown jobs, and their users.
    pub present: PresentJobs,
    pub orphans: BTreeMap<JobInstance, UnownedGroup>,
    /// Each user who has processes here and no job.
    pub outside: BTreeMap<Uid, UnownedGroup>,
    pub holders: BTreeMap<Holder, UnownedGroup>,
    pub user_names: BTreeMap<Uid, String>,
    pub scripts: Vec<SchedulerScript>,
    /// What the last reading could not see.
    pub gaps: Vec<String>,
    /// How many processes the kernel follows.
    pub followed: Option<usize>,
}

/// Whose processes hold a device.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    Stray(JobKey),
    Orphans(JobInstance),
    /// What the prolog of a job that has ended started.
    Prolog(JobKey),
    User(Uid),
    Container(String),
}

/// One reading of the processes, with the job that each descends from.
pub struct Reading {
    pub table: ProcessTable,
    pub descents: Vec<Option<Descent>>,
    /// The jobs that were known before the reading, which include any that began and ended since the last.
    pub earlier_jobs: PresentJobs,
}

impl Reading {
    pub fn entries(&self) -> impl Iterator<Item = (&ProcessEntry, Option<&Descent>)> {
        self.table.entries.iter().zip(self.descents.iter().map(Option::as_ref))
    }

    /// Whether the job is known to have shown no sign of life during or since the reading.
    pub fn has_no_life(
        &self,
        node: &NodeState,
        descent: &DescentTable,
        instance: &JobInstance,
    ) -> bool {
        let (job, supervisors) = (&instance.job, &self.table.supervisors);
        let last_launch = descent.facts(instance).and_then(|facts| facts.last_life);
        // Only its driver can tell whether a job with no supervisor is alive, and inspections ask that.
        let needs_inspection = !matches!(job.scheduler.life, SignOfLife::Supervisor(_));
        let is_silent = node.jobs.get(job).is_none_or(|job| job.silence().is_some());
        let liveness = supervisors.of(job).given_id(&descent.id(instance));
        check_no_life(job.scheduler, liveness, instance.supervisor, supervisors).is_ok()
            && (is_silent || !needs_inspection)
            && last_launch.is_none_or(|launch| launch < self.table.began)
    }
}

/// The processes of a reading, by whom they are held against.
struct Sorter<'a, 'b> {
    node: &'a NodeState,
    descent: &'a DescentTable,
    before: &'b Owners,
    reading: &'a Reading,
    present: PresentJobs,
    orphans: BTreeMap<JobInstance, Vec<&'a ProcessEntry>>,
    moves: BTreeMap<JobInstance, Arc<str>>,
    outside: BTreeMap<Uid, Vec<&'a ProcessEntry>>,
    holders: BTreeMap<Holder, Vec<&'a ProcessEntry>>,
}

impl Owners {
    /// Replaces what was known by what follows from it and from a new reading.
    pub fn update(&mut self, node: &NodeState, descent: &DescentTable, reading: &Reading) {
        let table = &reading.table;
        let mut sorter = Sorter {
            node,
            descent,
            before: self,
            reading,
            present: PresentJobs::in_table(table, &node.policy.trusted),
            orphans: BTreeMap::new(),
            moves: BTreeMap::new(),
            outside: BTreeMap::new(),
            holders: BTreeMap::new(),
        };
        reading.entries().for_each(|(entry, descent)| sorter.add(entry, descent));
        let Sorter { mut present, orphans, mut moves, mut outside, mut holders, .. } = sorter;
        for (key, _) in node.jobs_in(|state| !matches!(state, JobState::Leaked { .. })) {
            present.add_job(key, table);
        }
        let has_job = |user: &Uid| present.check_none_is_known_to_be_of(*user, None).is_err();
        outside.retain(|user, _| node.policy.outside_after.is_some() && !has_job(user));
        holders.retain(|holder, _| !matches!(holder, Holder::User(user) if has_job(user)));

        let before = std::mem::take(self);
        let mut orphans = UnownedGroup::follow(before.orphans, orphans, table, |_, _| true);
        for (instance, group) in &mut orphans {
            group.moved = moves.remove(instance);
        }
        *self = Self {
            without_cgroups: without_cgroups(table),
            present,
            orphans,
            outside: UnownedGroup::follow(before.outside, outside, table, UnownedGroup::has_any_of),
            holders: UnownedGroup::follow(before.holders, holders, table, UnownedGroup::has_any_of),
            user_names: table.users.clone(),
            scripts: table.scripts.clone(),
            gaps: gaps(table),
            followed: table.kernel.as_ref().map(|kernel| kernel.processes),
        };
    }

    pub fn groups(&self) -> impl Iterator<Item = &UnownedGroup> {
        self.orphans.values().chain(self.outside.values()).chain(self.holders.values())
    }

    pub fn user_name(&self, user: Uid) -> String {
        self.user_names.get(&user).cloned().unwrap_or_else(|| user.0.to_string())
    }
}

impl<'a> Sorter<'a, '_> {
    fn add(&mut self, entry: &'a ProcessEntry, descent: Option<&Descent>) {
        let holder = match (entry.job(), descent) {
            (Some(job), _) => {
                descent.inspect(|descent| self.add_users_seen(job, &descent.instance));
                let state = self.node.jobs.get(job).map(|job| job.state(self.node.policy.grace));
                matches!(state, Some(JobState::Stray { .. })).then(|| Holder::Stray(job.clone()))
            }
            _ if entry.spared == Some(Spared::SchedulerDaemon) => None,
            (None, Some(descent)) => self.add_descendant(entry, descent),
            (None, None) if is_killable_outside(entry) => {
                self.outside.entry(entry.process.uid).or_default().push(entry);
                Some(Holder::User(entry.process.uid))
            }
            (None, None) => match &entry.spared {
                Some(Spared::Container(id)) => Some(Holder::Container(id.clone())),
                Some(Spared::InSchedulersUnit) => Some(Holder::User(entry.process.uid)),
                _ => None,
            },
        };
        let of_prolog = self
            .descent
            .prologs
            .job_of(entry.lineage)
            .filter(|_| entry.job().is_none() && descent.is_none());
        let holder = match of_prolog {
            Some(job) if self.reading.table.supervisors.of(job) != Liveness::Absent => None,
            Some(job) if !entry.spared.as_ref().is_some_and(Spared::covers_orphans) => {
                Some(Holder::Prolog(job.clone()))
            }
            _ => holder,
        };
        let may_hold = match &entry.spared {
            Some(Spared::VendorService) => true,
            Some(Spared::Container(_)) | None => false,
            Some(spared) => spared.covers_orphans() && entry.job().is_none(),
        };
        if !entry.devices.is_empty()
            && !may_hold
            && let Some(holder) = holder
        {
            self.holders.entry(holder).or_default().push(entry);
        }
    }

    /// Takes a process that descends from a job, and is in none of its cgroups.
    fn add_descendant(
        &mut self,
        entry: &'a ProcessEntry,
        Descent { instance, moved }: &Descent,
    ) -> Option<Holder> {
        let has_no_life = self.reading.has_no_life(self.node, self.descent, instance);
        // A job with no supervisor counts as its user's until its controller says that it has ended.
        if !has_no_life
            || instance.job.scheduler.has_controller() && !self.is_said_to_have_ended(instance)
        {
            self.present.add_process(
                &instance.job,
                entry,
                &self.reading.table,
                &self.node.policy.trusted,
            );
            self.add_users_seen(&instance.job, instance);
        }
        if !has_no_life || !entry.location.in_scope {
            return None;
        }
        self.orphans.entry(instance.clone()).or_default().push(entry);
        if let Some(moved) = moved {
            self.moves.insert(instance.clone(), moved.clone());
        }
        Some(Holder::Orphans(instance.clone()))
    }

    fn is_said_to_have_ended(&self, instance: &JobInstance) -> bool {
        let Some(group) = self.before.orphans.get(instance) else { return false };
        self.descent
            .answer_about(self.node, instance, Scope::Here, group.silence.since)
            .is_some_and(|answer| answer.has_ended())
    }

    /// Adds the users as whom the job's tasks were seen to start.
    fn add_users_seen(&mut self, job: &JobKey, instance: &JobInstance) {
        for user in self.descent.facts(instance).iter().flat_map(|facts| facts.users()) {
            self.present.add_user(job, user);
        }
    }
}

fn without_cgroups(table: &ProcessTable) -> BTreeMap<JobKey, RunningJob> {
    let outside = table
        .entries
        .iter()
        .filter(|entry| entry.location.in_scope && entry.location.job.is_none());
    let supervised = outside.filter_map(|entry| entry.supervises.as_ref());
    supervised.filter_map(|key| Some((key.clone(), table.running.get(key)?.clone()))).collect()
}

fn gaps(table: &ProcessTable) -> Vec<String> {
    let gaps = [
        (table.kernel.as_ref().is_some_and(|kernel| kernel.are_marks_full))
            .then(|| Blindness::Untraced.entry("so much got no room that any job may be among it")),
        (table.unreadable > 0).then(|| "devices: some processes' files cannot be read".to_owned()),
    ];
    gaps.into_iter().flatten().collect()
}
