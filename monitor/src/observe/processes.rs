//! Polls the processes whose fate no cgroup event tells: those that cannot exit, and those that
//! have left their job.

use std::collections::BTreeSet;
use std::io;

use crate::domain::evidence::{Blocked, JobTarget, Process, Tree};
use crate::domain::ids::{Pid, ProcessId};
use crate::domain::job::JobKey;
use crate::domain::roots::Roots;
use crate::kernel::dir::Dir;
use crate::kernel::{OrGone, limits, process, tree};
use crate::scheduler::Registry;

const MAX_PER_JOB: usize = 64;

/// No cgroup is read unless one of `processes` is blocked on its way out.
pub fn find_blocked(
    roots: &Roots,
    registry: &Registry,
    processes: &[Pid],
    jobs: &[JobTarget],
) -> Vec<Blocked> {
    let blocked: Vec<_> =
        processes.iter().filter_map(|&pid| blocked_in_dying(roots, pid)).collect();
    let of_job = |job: &JobTarget| {
        let (key, members) = (&job.key, members(roots, job));
        // v2 does not list a process that is exiting, and on v1 its own file says `/`.
        let belongs =
            |pid| members.contains(&pid) || jobs_of(registry, pid).any(|found| found == *key);
        let own = blocked.iter().filter(|(process, _)| belongs(process.id.pid));
        let processes: Vec<_> = own.take(MAX_PER_JOB).cloned().collect();
        let runs_on = |&pid: &Pid| {
            process::real_uid(pid).is_ok_and(|uid| !registry.trusted.contains(&uid))
                && process::stat(pid)
                    .is_ok_and(|stat| stat.state != 'Z' && process::dying_threads(&stat).is_empty())
        };
        (!processes.is_empty()).then(|| Blocked {
            job: key.clone(),
            processes,
            job_goes_on: members.iter().any(runs_on),
        })
    };
    jobs.iter().filter(|_| !blocked.is_empty()).filter_map(of_job).collect()
}

/// A process that has been killed, and cannot die.
pub struct Unkillable {
    pub process: Process,
    /// The job in whose cgroup it is. On v1 that cannot be told once it has begun to exit.
    pub job: Option<JobKey>,
    pub stack: Vec<String>,
}

pub fn find_unkillable(roots: &Roots, registry: &Registry) -> io::Result<Vec<Unkillable>> {
    let describe = |(pid, _)| {
        let (process, _) = blocked_in_dying(roots, pid).filter(|&(_, killed)| killed)?;
        let threads = process::dying_threads(&process::stat(pid).ok()?);
        let thread = threads.iter().find(|one| one.state == 'D')?.id.pid;
        let stack = process::kernel_stack(thread).unwrap_or_default();
        Some(Unkillable { process, job: jobs_of(registry, pid).next(), stack })
    };
    Ok(process::list()?.into_iter().filter_map(describe).collect())
}

/// The process with the state of its blocked thread, and whether a signal is ending it.
fn blocked_in_dying(roots: &Roots, pid: Pid) -> Option<(Process, bool)> {
    let leader = process::stat(pid).ok()?;
    let threads = process::dying_threads(&leader);
    let thread = process::describe(threads.iter().find(|one| one.state == 'D')?.id.pid).ok()?;
    // On v1 a suspended job's processes die when it is resumed.
    let frozen = roots.iter().filter(|root| root.has_v1("freezer")).any(|root| {
        let line = process::cgroup_in(pid, root.hierarchy).and_then(|path| Dir::open(root, &path));
        line.and_then(|dir| limits::is_frozen(root, &dir)).unwrap_or(false)
    });
    let killed = threads.iter().any(|one| one.killed);
    (!frozen).then_some((Process { id: leader.id, comm: leader.comm, ..thread }, killed))
}

fn members(roots: &Roots, job: &JobTarget) -> BTreeSet<Pid> {
    let of_tree = |Tree { cgroup, id, .. }: &Tree| {
        let root = roots.of(cgroup).filter(|root| !root.is_copy)?;
        tree::members_of(root, &cgroup.path, *id).ok()
    };
    job.trees.iter().filter_map(of_tree).flatten().collect()
}

fn jobs_of(registry: &Registry, pid: Pid) -> impl Iterator<Item = JobKey> {
    let lines = process::cgroups(pid).unwrap_or_default().into_iter();
    lines.filter_map(|line| Some(registry.job_of(&line.cgroup.path)?.key))
}

/// Describes each task that lives on in no job. One that cannot be read now is left out.
pub fn find_escaped(registry: &Registry, tasks: &[ProcessId]) -> Vec<(ProcessId, Option<Process>)> {
    let describe = |task: ProcessId| -> io::Result<_> {
        let found = process::describe(task.pid).or_gone()?;
        Ok(found.filter(|found| {
            let is_schedulers =
                registry.trusted.contains(&found.uid) && registry.is_daemon(found.comm.as_bytes());
            !process::has_ended(task)
                && !is_schedulers
                && jobs_of(registry, task.pid).next().is_none()
        }))
    };
    tasks.iter().filter_map(|&task| Some((task, describe(task).ok()?))).collect()
}
