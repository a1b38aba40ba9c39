//! Which processes may be killed once the other proofs hold, and which ones keep a job's files.

use std::collections::BTreeSet;

use crate::domain::descent::Lineage;
use crate::domain::ids::{ProcessId, Uid};
use crate::domain::outcome::Exemption;
use crate::domain::path::CgroupPath;
use crate::domain::processes::{ProcessEntry, ProcessTable, Spared, inherit};

/// What has been read of a process in an ended job's cgroups.
#[derive(Clone, Debug, Default)]
pub struct Member {
    pub is_init_or_ourselves: bool,
    /// A trusted account runs it, from the program of one of the schedulers' daemons.
    pub is_scheduler_daemon: bool,
    /// Why the site's `[kill]` section exempts it, if it does.
    pub site_exemption: Option<Exemption>,
    /// The top of another job that holds it in some hierarchy.
    pub other_job: Option<CgroupPath>,
}

/// Fails if this member keeps its whole job from being killed.
pub fn check_member(member: Member) -> Result<(), Exemption> {
    if member.is_init_or_ourselves {
        return Err(Exemption::InitOrOurselves);
    }
    if member.is_scheduler_daemon {
        return Err(Exemption::SchedulerDaemon);
    }
    member.site_exemption.or(member.other_job.map(Exemption::AlsoIn)).map_or(Ok(()), Err)
}

/// Whether a descendant of a job that ran as this user may be killed as its orphan.
pub fn is_killable_orphan(entry: &ProcessEntry, user: Uid) -> bool {
    entry.is_loose()
        && entry.process.uid == user
        && !entry.spared.as_ref().is_some_and(Spared::covers_orphans)
}

/// Whether a process that descends from no job is its user's own work, which `kill_outside` may end.
pub fn is_killable_outside(entry: &ProcessEntry) -> bool {
    entry.is_loose() && entry.spared.is_none()
}

/// Whether a job's files wait for this descendant of the job. A scheduler's daemon that was restarted
/// from inside the job is no part of the job's work.
pub fn keeps_its_jobs_files(entry: &ProcessEntry) -> bool {
    entry.spared != Some(Spared::SchedulerDaemon)
}

/// The processes in these lineages that may be killed as orphans of a job of this user.
pub fn orphans<'t>(
    table: &'t ProcessTable,
    user: Uid,
    lineages: &BTreeSet<Lineage>,
) -> Vec<&'t ProcessEntry> {
    let descends = |entry: &ProcessEntry| entry.lineage.is_some_and(|own| lineages.contains(&own));
    outside_jobs(table)
        .map(|(_, entry)| entry)
        .filter(|entry| descends(entry) && is_killable_orphan(entry, user))
        .collect()
}

/// Whether a descendant of a job that ran as this user may be killed as a part of its containers.
pub fn is_killable_container(entry: &ProcessEntry, user: Uid) -> bool {
    entry.is_loose()
        && entry.rootless.is_some_and(|rootless| rootless.user == user && !rootless.is_exempt)
        && !is_killable_orphan(entry, user)
}

/// The end of a container's first process ends all its others, so one that is exempt spares its job's containers.
pub fn has_exempt_container<'e>(mut descendants: impl Iterator<Item = &'e ProcessEntry>) -> bool {
    descendants.any(|entry| entry.rootless.is_some_and(|rootless| rootless.is_exempt))
}

/// The processes in these lineages that may be killed now as parts of this user's containers.
///
/// A runtime tidies up after a container that has died, so its processes come last. They stay while
/// the user has another container, since all of those share a user namespace and a network.
pub fn containers<'t>(
    table: &'t ProcessTable,
    user: Uid,
    lineages: &BTreeSet<Lineage>,
) -> Vec<&'t ProcessEntry> {
    let descends = |entry: &ProcessEntry| entry.lineage.is_some_and(|own| lineages.contains(&own));
    let is_inside =
        |entry: &ProcessEntry| entry.rootless.is_some_and(|it| it.user == user && !it.is_runtime);
    if has_exempt_container(table.entries.iter().filter(|entry| descends(entry))) {
        return Vec::new();
    }
    let has_container =
        table.entries.iter().any(|entry| is_inside(entry) && !is_killable_orphan(entry, user));
    outside_jobs(table)
        .map(|(_, entry)| entry)
        .filter(|entry| descends(entry) && is_killable_container(entry, user))
        .filter(|entry| is_inside(entry) || !has_container)
        .collect()
}

/// The `named` processes, and their descendants, that may be killed as this user's.
pub fn outsiders<'t>(
    table: &'t ProcessTable,
    user: Uid,
    named: &BTreeSet<ProcessId>,
) -> Vec<&'t ProcessEntry> {
    let ancestors = inherit(&table.entries, |entry| named.get(&entry.process.id));
    let is_victim = |(index, entry): &(usize, &ProcessEntry)| {
        ancestors[*index].is_some() && entry.process.uid == user && is_killable_outside(entry)
    };
    outside_jobs(table).filter(is_victim).map(|(_, entry)| entry).collect()
}

/// Whether a process of these lineages, or a child of one, keeps its job's files.
pub fn has_descendant(table: &ProcessTable, lineages: &BTreeSet<Lineage>) -> bool {
    let inherited = inherit(&table.entries, |entry| lineages.get(&entry.lineage?));
    (table.entries.iter().zip(inherited))
        .any(|(entry, lineage)| lineage.is_some() && keeps_its_jobs_files(entry))
}

/// Each process, with its index, that is neither in a job's cgroup nor the child of a job's process.
fn outside_jobs(table: &ProcessTable) -> impl Iterator<Item = (usize, &ProcessEntry)> {
    let in_job = inherit(&table.entries, |entry| entry.job().map(drop));
    table.entries.iter().enumerate().filter(move |(index, _)| in_job[*index].is_none())
}
