//! Reads whose a job is, and what else it is called, from one of its first tasks.

use std::collections::BTreeSet;
use std::slice;

use super::usage;
use crate::domain::evidence::{JobTarget, Tree};
use crate::domain::history::JobDetails;
use crate::domain::ids::{Pid, Uid};
use crate::domain::job::JobKey;
use crate::domain::roots::Roots;
use crate::domain::supervisors::Supervisors;
use crate::kernel::{accounts, process, title, tree};
use crate::scheduler::Registry;

/// Also says whether there is no more to learn.
pub fn read(
    roots: &Roots,
    registry: &Registry,
    supervisors: &Supervisors,
    (job, known_user): &(JobTarget, Option<Uid>),
) -> (JobKey, JobDetails, bool) {
    let (key, id) = (&job.key, &job.id);
    let processes = registry.driver(key.scheduler).supervisor_processes();
    let children = supervisors
        .all_of(key)
        .iter()
        .flat_map(|supervisor| process::children(supervisor.process.pid).unwrap_or_default());
    let owners = registry.cgroup_owners(key.scheduler);
    let goes_by_cgroup = processes.is_none() && !key.scheduler.releases_its_jobs();
    let members = goes_by_cgroup.then(|| members(roots, job)).flatten().unwrap_or_default();
    let as_task = |pid: Pid| {
        let stat = process::stat(pid).ok().filter(|stat| !stat.has_not_executed())?;
        let uid = process::real_uid(pid).ok().filter(|uid| !owners.contains(uid))?;
        Some((stat.id, uid))
    };
    let oldest_member =
        || members.into_iter().filter_map(as_task).min_by_key(|(id, _)| id.start_ticks);
    let task = children.into_iter().find_map(as_task).or_else(oldest_member);
    // The kernel shows an empty environment from the middle of an exec until its end.
    let environment = task
        .filter(|_| processes.is_some())
        .and_then(|(task, _)| title::user_environment(task).ok()?)
        .filter(|words| words.iter().any(|word| !word.is_empty()));
    let uid = task.map(|(_, uid)| uid).or(*known_user);
    let name = uid.and_then(accounts::name_if_answered);
    // The uid stands in for the name until a later reading gets an answer.
    let is_whole = key.scheduler.releases_its_jobs()
        || name.is_some() && (processes.is_none() || environment.is_some());
    let used = usage::measure(roots, registry, slice::from_ref(job), false).pop();
    let used = used.map(|measured| measured.used).unwrap_or_default();
    let details = JobDetails {
        id: None,
        run_id: None,
        array_id: processes.zip(environment).and_then(|(all, words)| all.array_id(id, &words)),
        uid,
        user: name.or(uid.map(|uid| uid.0.to_string())),
        cpus: used.cpus,
        limit_bytes: used.limit_bytes,
        devices: None,
    };
    (key.clone(), details, is_whole)
}

fn members(roots: &Roots, job: &JobTarget) -> Option<BTreeSet<Pid>> {
    let Tree { cgroup, id, .. } = job.trees.first()?.clone();
    tree::members_of(roots.of(&cgroup)?, &cgroup.path, id).ok()
}
