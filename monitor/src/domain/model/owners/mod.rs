//! The processes that no running job owns, and for how long that has been so.

mod findings;
mod watched;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use self::watched::UnownedGroup;
use super::descent::{DescentTable, JobFacts};
use super::job::{ControllerVerdict, JobState};
use super::node::NodeState;
use crate::domain::controller::UsersAnswer;
use crate::domain::descent::{Descent, JobInstance};
use crate::domain::ids::{Time, Uid};
use crate::domain::job::JobKey;
use crate::domain::processes::{ProcessEntry, ProcessTable, RunningJob, Spared};
use crate::domain::scheduler::{ProofOfEnd, SignOfLife};
use crate::domain::supervisors::{Doubt, Liveness};

#[derive(Default)]
pub struct Owners {
    /// The running jobs that only their supervisor shows.
    pub without_cgroups: BTreeMap<JobKey, RunningJob>,
    pub orphans: BTreeMap<JobInstance, UnownedGroup>,
    /// The jobs with no sign of life that have made tmpfs files or segments, each with its descendants.
    pub creators: BTreeMap<JobInstance, UnownedGroup>,
    /// The running or unknown jobs of each user who has one.
    pub job_users: BTreeMap<Uid, BTreeSet<JobKey>>,
    /// Each user who has processes here and no job.
    pub outside: BTreeMap<Uid, UnownedGroup>,
    pub holders: BTreeMap<Holder, UnownedGroup>,
    pub user_names: BTreeMap<Uid, String>,
    /// Why any user may have a job here that no controller would list.
    pub hidden_job: Option<String>,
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
    User(Uid),
    Container(String),
}

/// One reading's processes, sorted by whom they are held against.
#[derive(Default)]
struct Sorted<'a> {
    orphans: BTreeMap<JobInstance, Vec<&'a ProcessEntry>>,
    descendants: BTreeMap<&'a JobInstance, Vec<&'a ProcessEntry>>,
    moves: BTreeMap<&'a JobInstance, &'a Arc<str>>,
    outside: BTreeMap<Uid, Vec<&'a ProcessEntry>>,
    holders: BTreeMap<Holder, Vec<&'a ProcessEntry>>,
    /// The users of each running or unknown job.
    jobs: BTreeMap<&'a JobKey, BTreeSet<Uid>>,
}

impl Owners {
    /// What follows from a reading and from what was known before it, which this takes.
    pub fn after(node: &mut NodeState, table: &ProcessTable, descents: &[Option<Descent>]) -> Self {
        let before = std::mem::take(&mut node.owners);
        let mut sorted = Sorted::default();
        for (entry, descent) in table.entries.iter().zip(descents) {
            sorted.add(node, &before, table, entry, descent.as_ref());
        }
        let Sorted { orphans, descendants, moves, mut outside, mut holders, jobs } = sorted;
        let mut job_users = BTreeMap::<_, BTreeSet<_>>::new();
        for (&job, users) in &jobs {
            users
                .iter()
                .for_each(|&user| _ = job_users.entry(user).or_default().insert(job.clone()));
        }
        let has_job = |user: &Uid| job_users.contains_key(user);
        outside.retain(|user, _| node.policy.outside_after.is_some() && !has_job(user));
        holders.retain(|holder, _| !matches!(holder, Holder::User(user) if has_job(user)));

        let mut orphans = UnownedGroup::follow(before.orphans, orphans, table, |_, _| true);
        for (instance, group) in &mut orphans {
            group.moved = moves.get(instance).copied().cloned();
        }
        let tracked = node.jobs_in(|state| !matches!(state, JobState::Leaked { .. }));
        let anonymous_job = (tracked.map(|(key, _)| key).chain(jobs.keys().copied())).find(|key| {
            !table.supervisors.has_controller_for(key.scheduler)
                && jobs.get(key).is_none_or(BTreeSet::is_empty)
        });
        let without_cgroups = table.entries.iter().filter_map(|entry| {
            let outside = entry.location.in_scope && entry.location.job.is_none();
            let key = entry.supervises.as_ref().filter(|_| outside)?;
            Some((key.clone(), table.running.get(key)?.clone()))
        });
        let of_files = table.kernel.iter().flat_map(|kernel| &kernel.of_files);
        let creators = (of_files.filter_map(|&lineage| node.descent.get(Some(lineage))))
            .map(|descent| &descent.instance)
            .filter(|instance| has_no_life(node, table, instance))
            .map(|instance| {
                (instance.clone(), descendants.get(instance).cloned().unwrap_or_default())
            });
        let mut owners = Self {
            creators: UnownedGroup::follow(before.creators, creators.collect(), table, |_, _| true),
            job_users,
            without_cgroups: without_cgroups.collect(),
            orphans,
            outside: UnownedGroup::follow(before.outside, outside, table, UnownedGroup::has_any_of),
            holders: UnownedGroup::follow(before.holders, holders, table, UnownedGroup::has_any_of),
            user_names: table.users.clone(),
            hidden_job: (anonymous_job.map(|job| format!("{job} may be any user's")))
                .or_else(|| table.supervisors.any_doubt().map(Doubt::to_string)),
            gaps: findings::gaps(table),
            followed: table.kernel.as_ref().map(|kernel| kernel.processes),
        };
        owners.note_what_is_clear(node, &before.job_users, table.finished);
        owners
    }

    /// A job that began and ended between two readings is only in `earlier`, and starts the wait anew.
    fn note_what_is_clear(
        &mut self,
        node: &NodeState,
        earlier: &BTreeMap<Uid, BTreeSet<JobKey>>,
        now: Time,
    ) {
        let of_files = self.creators.iter_mut().map(|(job, it)| (!it.entries.is_empty(), job, it));
        let of_orphans = self.orphans.iter_mut().map(|(job, it)| (false, job, it));
        for (has_descendants, instance, group) in of_files.chain(of_orphans) {
            if has_descendants || other_job(node, &self.job_users, instance).is_some() {
                group.clear_since = None;
            } else if group.clear_since.is_none() || other_job(node, earlier, instance).is_some() {
                group.clear_since = Some(now);
            }
        }
    }

    /// An allocation with no step here shows in no reading. `keep_for` then counts from the first
    /// answer that no longer lists it.
    pub fn on_users_answer(&mut self, descent: &DescentTable, answer: &UsersAnswer) {
        let Ok(users) = &answer.users else { return };
        for (instance, group) in &mut self.creators {
            let user = descent.facts(instance).and_then(JobFacts::user);
            let is_listed = user.is_some_and(|user| users.contains(&user));
            // An earlier answer can list the user for this very job.
            if group.unlisted_since.is_none_or(|ended| answer.asked < ended) {
                continue;
            }
            if group.is_user_listed && !is_listed {
                group.clear_since = group.clear_since.map(|since| since.max(answer.asked));
            }
            group.is_user_listed = is_listed;
        }
    }

    /// Why the user of this ended job has, or may have, another job here.
    pub fn users_other_job(&self, node: &NodeState, instance: &JobInstance) -> Option<String> {
        let job = other_job(node, &self.job_users, instance);
        job.map(|job| format!("{job} is the same user's")).or_else(|| self.hidden_job.clone())
    }

    pub fn group(&self) -> impl Iterator<Item = &UnownedGroup> {
        self.orphans.values().chain(self.outside.values()).chain(self.holders.values())
    }

    /// The users whose devices are held, and of whom the controller has to be asked.
    pub fn device_users(&self) -> impl Iterator<Item = (&Uid, &UnownedGroup)> {
        self.holders.iter().filter_map(|(holder, held)| match holder {
            Holder::User(user) => Some((user, held)),
            _ => None,
        })
    }

    /// All that an answer about users bears on.
    pub fn users_mut(&mut self) -> impl Iterator<Item = (&Uid, &mut UnownedGroup)> {
        let holders = self.holders.iter_mut().filter_map(|(holder, held)| match holder {
            Holder::User(user) => Some((user, held)),
            _ => None,
        });
        self.outside.iter_mut().chain(holders)
    }

    pub fn user_name(&self, user: Uid) -> String {
        self.user_names.get(&user).cloned().unwrap_or_else(|| user.0.to_string())
    }
}

impl<'a> Sorted<'a> {
    fn add(
        &mut self,
        node: &NodeState,
        before: &Owners,
        table: &ProcessTable,
        entry: &'a ProcessEntry,
        descent: Option<&'a Descent>,
    ) {
        if let Some(descent) = descent.filter(|_| entry.keeps_its_jobs_files()) {
            self.descendants.entry(&descent.instance).or_default().push(entry);
        }
        let holder = match (entry.job(), descent) {
            (Some(job), _) => {
                self.add_user(node, job, entry, descent);
                let state = node.jobs.get(job).map(|job| job.state(node.policy.grace));
                matches!(state, Some(JobState::Stray { .. })).then(|| Holder::Stray(job.clone()))
            }
            _ if entry.spared == Some(Spared::SchedulerDaemon) => None,
            (None, Some(Descent { instance, moved })) => {
                let has_ended = has_no_life(node, table, instance);
                let verdict = before.orphans.get(instance).and_then(UnownedGroup::verdict);
                let is_proved = verdict == Some(&ControllerVerdict::Ended)
                    || !matches!(instance.job.scheduler.end, ProofOfEnd::Controller(_));
                if !(has_ended && is_proved) {
                    self.add_user(node, &instance.job, entry, descent);
                }
                let is_orphan = has_ended && entry.location.in_scope;
                if is_orphan {
                    self.orphans.entry(instance.clone()).or_default().push(entry);
                    self.moves.extend(moved.as_ref().map(|moved| (instance, moved)));
                }
                is_orphan.then(|| Holder::Orphans(instance.clone()))
            }
            (None, None) if entry.is_killable_outside() => {
                self.outside.entry(entry.process.uid).or_default().push(entry);
                Some(Holder::User(entry.process.uid))
            }
            (None, None) => match &entry.spared {
                Some(Spared::Container(id)) => Some(Holder::Container(id.clone())),
                Some(Spared::InSchedulersUnit) => Some(Holder::User(entry.process.uid)),
                _ => None,
            },
        };
        let is_vendors = entry.spared == Some(Spared::VendorService);
        if let Some(holder) = holder.filter(|_| !entry.devices.is_empty() && !is_vendors) {
            self.holders.entry(holder).or_default().push(entry);
        }
    }

    fn add_user(
        &mut self,
        node: &NodeState,
        job: &'a JobKey,
        entry: &ProcessEntry,
        descent: Option<&Descent>,
    ) {
        let users = self.jobs.entry(job).or_default();
        let is_user = |&uid: &Uid| {
            !node.policy.trusted.contains(&uid) && job.scheduler.cgroup_owner != Some(uid)
        };
        users.extend(Some(entry.process.uid).filter(is_user));
        users.extend(entry.location.job.as_ref().and_then(|job| job.user));
        let facts = descent.and_then(|descent| node.descent.facts(&descent.instance));
        users.extend(facts.iter().flat_map(|facts| facts.users()));
    }
}

/// A running or unknown job of this ended job's user. A job in the same slot may be the next one.
fn other_job<'j>(
    node: &NodeState,
    job_users: &'j BTreeMap<Uid, BTreeSet<JobKey>>,
    instance: &JobInstance,
) -> Option<&'j JobKey> {
    let jobs = job_users.get(&node.descent.facts(instance)?.user()?)?;
    jobs.iter().find(|job| **job != instance.job || instance.supervisor.is_some())
}

/// Whether the job is known to have shown no sign of life during or since the reading.
fn has_no_life(node: &NodeState, table: &ProcessTable, instance: &JobInstance) -> bool {
    let JobInstance { job, supervisor } = instance;
    let last_life: Option<Time> = node.descent.facts(instance).and_then(|facts| facts.last_life);
    let by_supervisors = match (table.supervisors.of(job), supervisor) {
        (Liveness::Absent, _) => true,
        // Another job has its slot.
        (Liveness::Supervised(_), Some(own)) => table.supervisors.find(*own).is_none(),
        _ => false,
    };
    let by_driver = matches!(job.scheduler.life, SignOfLife::Supervisor(_))
        || node.jobs.get(job).is_none_or(|job| {
            matches!(job.state(node.policy.grace), JobState::Leaked { .. } | JobState::Stray { .. })
        });
    by_supervisors && by_driver && last_life.is_none_or(|life| life < table.began)
}
