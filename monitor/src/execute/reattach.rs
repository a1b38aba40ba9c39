//! Puts a running job's tasks back, and first makes any cgroup that is missing, with its limits.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::audit::AuditRecord;
use super::guard::{Guard, Preconditions};
use super::migrate::migrate;
use super::{Attempt, Executor, OpenCgroup, failure, targets, writable};
use crate::domain::action::{Action, Reattachment, Subject};
use crate::domain::ids::{Pid, ProcessId};
use crate::domain::job::JobKey;
use crate::domain::layout::Role;
use crate::domain::outcome::{Outcome, Refusal};
use crate::domain::path::CgroupPath;
use crate::domain::placement::{Limits, Move};
use crate::domain::roots::{CgroupRef, Root};
use crate::domain::scheduler::Schedulers;
use crate::kernel::dir::Dir;
use crate::kernel::tree::TreeScan;
use crate::kernel::{self, OrGone, limits, process};
use crate::scheduler::JobLimits;

impl Executor {
    pub(super) fn reattach(
        &self,
        guard: &mut Guard,
        action: &Action,
        reattachment: &Reattachment,
    ) -> Attempt {
        let Reattachment { job, supervisor, moves, limits } = reattachment;
        let mut intent = AuditRecord::intent(action, guard.roots);
        intent.processes = moves.iter().map(|task| task.process.clone()).collect();
        intent.processes.dedup();
        guard.effect.targets = Some(targets::of_moved(&intent.processes));
        let mut reattacher = Reattacher {
            guard,
            subject: job.into(),
            supervisor: *supervisor,
            recorded: limits,
            reported: None,
            moved: BTreeSet::new(),
        };
        self.audited(action, intent, |result| {
            let attempt = reattacher.run(moves);
            result.processes.retain(|task| reattacher.moved.contains(&task.id));
            attempt
        })
    }
}

struct Reattacher<'a, 'g> {
    guard: &'a mut Guard<'g>,
    subject: Subject<'a>,
    supervisor: ProcessId,
    /// The limits that were recorded while the cgroups stood.
    recorded: &'a BTreeMap<CgroupRef, Limits>,
    /// The limits that the scheduler has given, if it had to be asked.
    reported: Option<JobLimits>,
    moved: BTreeSet<ProcessId>,
}

/// The cgroups from a root's top down to a destination.
#[derive(Default)]
struct CgroupChain {
    dirs: Vec<Dir>,
    /// The paths of the last ones, which are ours.
    made: Vec<CgroupPath>,
}

impl CgroupChain {
    /// Call it inside the lock: a launch may be about to use a parent that we made. Call it only
    /// if no task was moved in, since rmdir can wait for one that is exiting.
    fn undo(&mut self) {
        while let (Some(path), [.., parent, dir]) = (self.made.last(), &self.dirs[..])
            && parent.remove_child(path.name(), dir.id).is_ok()
        {
            self.made.pop();
            self.dirs.pop();
        }
    }
}

impl Reattacher<'_, '_> {
    /// A destination that is refused does not keep the tasks from the others.
    fn run(&mut self, moves: &[Move]) -> Attempt {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        moves.iter().for_each(|task| groups.entry(&task.to).or_default().push(task));
        let attempts: Vec<_> =
            groups.into_iter().map(|(to, tasks)| self.move_to(to, &tasks, moves)).collect();
        self.guard.effect.changed = !self.moved.is_empty() || !self.guard.effect.made.is_empty();
        attempts.into_iter().collect::<Attempt>()?;
        match self.moved.is_empty() {
            true => Err(Refusal::NoTaskLeft.into()),
            false => Ok(()),
        }
    }

    fn move_to(&mut self, to: &CgroupRef, tasks: &[&Move], all: &[Move]) -> Attempt {
        self.guard.shutdown.check()?;
        let (roots, registry) = (self.guard.roots, self.guard.registry);
        let root = writable(roots, to)?;
        let dir = registry.job_of(&to.path).filter(|dir| Some(&dir.key) == self.subject.job());
        let dir = dir.ok_or_else(|| Refusal::NotTheJobs(roots.show(to)))?;
        let asked = self.slot_limits(root, &dir.top, &dir.key, tasks)?;

        let (preconditions, mut chain) = (
            Preconditions::supervised(registry, &dir.key, to, self.supervisor),
            CgroupChain::default(),
        );
        let built = self.guard.enter(&preconditions).and_then(|()| {
            OpenCgroup::open_all(roots, self.subject)?;
            self.open_or_create(&mut chain, root, to, &dir.top, asked).inspect_err(|_| chain.undo())
        });
        self.guard.leave();
        let mut moved = Vec::new();
        let attempt = built.and_then(|()| self.admit(&chain, to, tasks, all, &mut moved));
        // Without the lock they stay, whole, and go with the job.
        if moved.is_empty() && !chain.made.is_empty() && self.guard.enter(&preconditions).is_ok() {
            chain.undo();
        }
        self.guard.leave();

        self.moved.extend(moved);
        let ours = chain.dirs.iter().skip(chain.dirs.len() - chain.made.len());
        let made = chain.made.iter().zip(ours).filter(|(path, _)| {
            matches!(registry.classify(path), Some(Role::Job(_) | Role::JobParent { .. }))
        });
        self.guard.effect.made.extend(made.map(|(path, dir)| (root.cgroup(path.clone()), dir.id)));
        attempt
    }

    /// Moves the tasks in, if they can live there.
    fn admit(
        &self,
        chain: &CgroupChain,
        to: &CgroupRef,
        tasks: &[&Move],
        all: &[Move],
        moved: &mut Vec<ProcessId>,
    ) -> Attempt {
        let roots = self.guard.roots;
        let (root, cannot) =
            (writable(roots, to)?, |error: io::Error| failure("reattach to", roots, to, &error));
        let resident = |task: &Move| process::anonymous_memory(task.process.id.pid).unwrap_or(0);
        let arriving: u64 =
            all.iter().filter(|task| task.to.hierarchy == to.hierarchy).map(resident).sum();
        for level in &chain.dirs {
            if limits::is_frozen(root, level).map_err(cannot)? {
                return Err(Refusal::Frozen(roots.show(to)).into());
            }
            let Some(limit) = limits::memory_limit(root, level).map_err(cannot)? else { continue };
            let needed = arriving + limits::anonymous_memory(root, level).map_err(cannot)?;
            if needed > limit {
                return Err(Refusal::WouldNotFit { needed, limit }.into());
            }
        }
        let Some(destination) = chain.dirs.last() else { return Ok(()) };
        let path = to.path.truncate(root.top.components().count() + chain.dirs.len() - 1);
        for task in tasks {
            if move_task(self.guard.registry, root, &path, destination, task)
                .or_gone()
                .map_err(cannot)?
                == Some(true)
            {
                moved.push(task.process.id);
            }
        }
        Ok(())
    }

    /// For a slot's top that is not known to be this job's: it is missing, or may be what the
    /// job before left, with that one's limits. It runs commands, so not in the lock.
    fn slot_limits(
        &mut self,
        root: &Root,
        top: &CgroupPath,
        job: &JobKey,
        tasks: &[&Move],
    ) -> Attempt<Option<Limits>> {
        let found = Dir::open(root, top).ok();
        let in_use = |dir: &Dir| {
            let is_this_jobs = |&pid: &Pid| {
                process::stat(pid)
                    .is_ok_and(|stat| stat.id.start_ticks >= self.supervisor.start_ticks)
            };
            let tree_scan = dir
                .refreshed()
                .and_then(|dir| TreeScan::new(dir, &self.guard.registry.trusted)?.finish());
            tasks.iter().any(|task| task.witnessed)
                || tree_scan.is_ok_and(|tree_scan| tree_scan.processes.iter().any(is_this_jobs))
        };
        let known = self.recorded.contains_key(&root.cgroup(top.clone()))
            || found.as_ref().is_some_and(in_use);
        let Some(processes) =
            self.guard.registry.driver(job.scheduler).supervisor_processes().filter(|_| !known)
        else {
            return Ok(None);
        };
        let refusal = |error: anyhow::Error| Refusal::LimitsNotReported {
            top: root.show(top),
            error: format!("{error:#}"),
        };
        if self.reported.is_none() {
            self.reported =
                processes.limits(&job.name, self.supervisor).transpose().map_err(refusal)?;
        }
        let Some(reported) = &self.reported else { return Ok(None) };
        let asked = reported(root).map_err(refusal)?;
        let differs = |dir: &Dir| {
            let capped = asked.iter().any(|(file, _)| file.starts_with("memory."));
            asked.iter().any(|(file, value)| dir.read(file).ok().as_ref() != Some(value))
                || !capped && !matches!(limits::memory_limit(root, dir), Ok(None))
        };
        match found.as_ref().is_some_and(differs) {
            true => Err(Refusal::LimitsOfEarlierJob(root.show(top)).into()),
            false => Ok(Some(asked)),
        }
    }

    fn open_or_create(
        &self,
        chain: &mut CgroupChain,
        root: &Root,
        to: &CgroupRef,
        top: &CgroupPath,
        asked: Option<Limits>,
    ) -> Attempt {
        let cannot = |error: io::Error| failure("recreate", self.guard.roots, to, &error);
        let depth = |path: &CgroupPath| path.components().count();
        // A v1 task may sit above its own leaf, but not above the limits.
        let limit_depth = self.subject.scheduler().map_or(0, |scheduler| scheduler.v1_limit_depth);
        let floor = if root.is_unified() { depth(&to.path) } else { depth(top) + limit_depth };
        chain.dirs.push(Dir::open(root, &root.top).map_err(cannot)?);
        let mut path = root.top.clone();
        for name in to.path.components().skip(depth(&root.top)) {
            path = path.join(name);
            let Some(parent) = chain.dirs.last() else { break };
            if let Some(dir) = parent.child(name).or_gone().map_err(cannot)? {
                chain.dirs.push(dir);
                continue;
            }
            let limits = match self.recorded.get(&root.cgroup(path.clone())) {
                _ if depth(&path) > floor => break,
                Some(limits) => limits.clone(),
                None if depth(&path) < depth(top) => {
                    limits::of_new_parent(root, parent).map_err(cannot)?
                }
                None => asked.clone().filter(|_| path == *top).ok_or_else(|| {
                    Outcome::Refused(Refusal::LimitsNotRecorded(root.show(&path)))
                })?,
            };
            let dir = parent.make_child(name).map_err(cannot)?;
            let written = limits.iter().try_for_each(|(file, value)| dir.write(file, value));
            chain.dirs.push(dir);
            chain.made.push(path.clone());
            written.map_err(cannot)?;
        }
        if chain.dirs.len() + depth(&root.top) <= floor {
            return Err(Refusal::StepUnknown.into());
        }
        Ok(())
    }
}

/// False if the task has ended, or is no longer what it was when the move was decided.
fn move_task(
    schedulers: &Schedulers,
    root: &Root,
    path: &CgroupPath,
    destination: &Dir,
    task: &Move,
) -> io::Result<bool> {
    let (pid, job) = (task.process.id.pid, schedulers.job_of(path).map(|dir| dir.key));
    let lines = process::cgroups(pid)?;
    let mut jobs = lines.iter().filter_map(|line| {
        Some((line.cgroup.hierarchy, schedulers.job_of(&line.cgroup.path)?.key))
    });
    let spoken_for =
        jobs.any(|(hierarchy, found)| hierarchy == root.hierarchy || Some(found) != job);
    let masks = affinities(task)?;
    let is_same_user = || io::Result::Ok(process::real_uid(pid)? == task.process.uid);
    if spoken_for
        || !is_same_user()?
        || !migrate(schedulers, task.process.id, root, path, destination)?
    {
        return Ok(false);
    }
    if !is_same_user()? {
        if let Some(line) = lines.iter().find(|line| line.cgroup.hierarchy == root.hierarchy) {
            migrate(
                schedulers,
                task.process.id,
                root,
                &line.cgroup.path,
                &Dir::open(root, &line.cgroup.path)?,
            )?;
        }
        return Err(io::Error::other(format!(
            "process {pid} changed its user as it was moved, and was taken out again"
        )));
    }
    // Joining a cpuset binds a thread to all of it. A mask that lies outside it is refused.
    if root.is_unified() || root.has_v1("cpuset") {
        masks.iter().for_each(|(thread, cpus)| _ = kernel::task::set_affinity(*thread, cpus));
    }
    Ok(true)
}

/// Each thread's own CPUs, unless the escape has already reset those.
fn affinities(task: &Move) -> io::Result<Vec<(Pid, Vec<usize>)>> {
    let pid = task.process.id.pid;
    let present = kernel::task::affinity(pid)?;
    let recorded = task.cpus.as_deref().filter(|&cpus| cpus != present);
    let mask = |thread| {
        Some((thread, recorded.map(Vec::from).or_else(|| kernel::task::affinity(thread).ok())?))
    };
    Ok(process::threads(pid)?.into_iter().filter_map(mask).collect())
}
