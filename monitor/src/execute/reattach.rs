//! Puts a running job's tasks back, and first makes any cgroup that is missing, with its limits.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::guard::{Guard, Terms};
use super::migrate::migrate;
use super::{Attempt, Top, failure, writable};
use crate::config::HtcondorConfig;
use crate::domain::action::{Outcome, Subject};
use crate::domain::ids::{Pid, ProcessId};
use crate::domain::job::{JobKey, Scheduler};
use crate::domain::layout::{Role, classify, job_of};
use crate::domain::path::CgroupPath;
use crate::domain::placement::{Limits, Move};
use crate::domain::roots::{Place, Root};
use crate::domain::text::bytes;
use crate::kernel::dir::Dir;
use crate::kernel::tree::Survey;
use crate::kernel::{self, OrGone, limits, process};
use crate::scheduler::htcondor;

pub struct Reattacher<'a, 'g> {
    pub guard: &'a mut Guard<'g>,
    pub htcondor: &'a HtcondorConfig,
    pub subject: &'a Subject,
    pub supervisor: ProcessId,
    /// What was recorded while the cgroups stood.
    pub recorded: &'a BTreeMap<Place, Limits>,
    pub moved: BTreeSet<ProcessId>,
}

/// The cgroups from a root's top down to a destination.
#[derive(Default)]
struct Descent {
    dirs: Vec<Dir>,
    /// The paths of the last ones, which are ours.
    made: Vec<CgroupPath>,
}

impl Descent {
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
    pub fn run(&mut self, moves: &[Move]) -> Attempt {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        moves.iter().for_each(|task| groups.entry(&task.to).or_default().push(task));
        let attempts: Vec<_> =
            groups.into_iter().map(|(to, tasks)| self.bring(to, &tasks, moves)).collect();
        self.guard.effect.changed = !self.moved.is_empty() || !self.guard.effect.made.is_empty();
        attempts.into_iter().collect::<Attempt>()?;
        match self.moved.is_empty() {
            true => Err(Outcome::Refused("its tasks had ended or moved meanwhile".to_owned())),
            false => Ok(()),
        }
    }

    fn bring(&mut self, to: &Place, tasks: &[&Move], all: &[Move]) -> Attempt {
        self.guard.shutdown.check()?;
        let roots = self.guard.roots;
        let root = writable(roots, to)?;
        let dir = job_of(&to.path).filter(|dir| Some(&dir.key) == self.subject.job());
        let dir =
            dir.ok_or_else(|| Outcome::Refused(format!("{} is not the job's", roots.show(to))))?;
        let asked = self.ask_scheduler(root, &dir.top, &dir.key, tasks)?;

        let (terms, mut descent) = (Terms::supervised(to, self.supervisor), Descent::default());
        let built = self.guard.enter(&terms).and_then(|()| {
            Top::open_all(roots, self.subject)?;
            self.descend(&mut descent, root, to, &dir.top, asked).inspect_err(|_| descent.undo())
        });
        self.guard.leave();
        let mut moved = Vec::new();
        let attempt = built.and_then(|()| self.admit(&descent, to, tasks, all, &mut moved));
        // Without the lock they stay, whole, and go with the job.
        if moved.is_empty() && !descent.made.is_empty() && self.guard.enter(&terms).is_ok() {
            descent.undo();
        }
        self.guard.leave();

        self.moved.extend(moved);
        let ours = descent.dirs.iter().skip(descent.dirs.len() - descent.made.len());
        let made = descent.made.iter().zip(ours).filter(|(path, _)| {
            matches!(classify(path), Some(Role::Job(_) | Role::UserParent { .. }))
        });
        self.guard.effect.made.extend(made.map(|(path, dir)| (root.place(path.clone()), dir.id)));
        attempt
    }

    /// Moves the tasks in, if they can live there.
    fn admit(
        &self,
        descent: &Descent,
        to: &Place,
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
        for level in &descent.dirs {
            if limits::is_frozen(root, level).map_err(cannot)? {
                return Err(Outcome::Refused(format!("{} is frozen", roots.show(to))));
            }
            let Some(limit) = limits::memory_limit(root, level).map_err(cannot)? else { continue };
            let needed = arriving + limits::anonymous_memory(root, level).map_err(cannot)?;
            if needed > limit {
                return Err(Outcome::Refused(format!(
                    "its {} would not fit the limit of {}",
                    bytes(needed),
                    bytes(limit)
                )));
            }
        }
        let Some(destination) = descent.dirs.last() else { return Ok(()) };
        let path = to.path.truncate(root.top.components().count() + descent.dirs.len() - 1);
        for task in tasks {
            if move_task(root, &path, destination, task).or_gone().map_err(cannot)? == Some(true) {
                moved.push(task.process.id);
            }
        }
        Ok(())
    }

    /// For a slot's top that is not known to be this job's: it is missing, or may be what the
    /// job before left, with that one's limits. It runs commands, so not in the lock.
    fn ask_scheduler(
        &self,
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
            let survey =
                dir.try_clone().and_then(|dir| Survey::new(dir, self.guard.trusted)?.finish());
            tasks.iter().any(|task| task.witnessed)
                || survey.is_ok_and(|survey| survey.processes.iter().any(is_this_jobs))
        };
        let known = self.recorded.contains_key(&root.place(top.clone()))
            || found.as_ref().is_some_and(in_use);
        if known || job.scheduler() != Scheduler::Htcondor {
            return Ok(None);
        }
        let refusal = |reason: String| {
            Outcome::Refused(format!("the limits of {} are not known: {reason}", root.show(top)))
        };
        let asked = htcondor::query::limits(self.htcondor, job, self.supervisor, root)
            .map_err(|error| refusal(format!("{error:#}")))?;
        let differs = |dir: &Dir| {
            let capped = asked.iter().any(|(file, _)| file.starts_with("memory."));
            asked.iter().any(|(file, value)| dir.read(file).ok().as_ref() != Some(value))
                || !capped && !matches!(limits::memory_limit(root, dir), Ok(None))
        };
        match found.as_ref().is_some_and(differs) {
            true => Err(refusal(
                "those that it has are not the slot's, and may be an earlier job's".to_owned(),
            )),
            false => Ok(Some(asked)),
        }
    }

    fn descend(
        &self,
        descent: &mut Descent,
        root: &Root,
        to: &Place,
        top: &CgroupPath,
        asked: Option<Limits>,
    ) -> Attempt {
        let cannot = |error: io::Error| failure("recreate", self.guard.roots, to, &error);
        let depth = |path: &CgroupPath| path.components().count();
        // A v1 task may sit above its own leaf, but not above the limits: Slurm's are on the step.
        let floor = match self.subject.scheduler() {
            _ if root.is_unified() => depth(&to.path),
            Some(Scheduler::Slurm) => depth(top) + 1,
            _ => depth(top),
        };
        descent.dirs.push(Dir::open(root, &root.top).map_err(cannot)?);
        let mut path = root.top.clone();
        for name in to.path.components().skip(depth(&root.top)) {
            path = path.join(name);
            let Some(parent) = descent.dirs.last() else { break };
            if let Some(dir) = parent.child(name).or_gone().map_err(cannot)? {
                descent.dirs.push(dir);
                continue;
            }
            let limits = match self.recorded.get(&root.place(path.clone())) {
                _ if depth(&path) > floor => break,
                Some(limits) => limits.clone(),
                None if depth(&path) < depth(top) => {
                    limits::of_new_parent(root, parent).map_err(cannot)?
                }
                None => asked.clone().filter(|_| path == *top).ok_or_else(|| {
                    Outcome::Refused(format!(
                        "{} is missing, and its limits are not known",
                        root.show(&path)
                    ))
                })?,
            };
            let dir = parent.make_child(name).map_err(cannot)?;
            let written = limits.iter().try_for_each(|(file, value)| dir.write(file, value));
            descent.dirs.push(dir);
            descent.made.push(path.clone());
            written.map_err(cannot)?;
        }
        if descent.dirs.len() + depth(&root.top) <= floor {
            return Err(Outcome::Refused(
                "it is not known which step its tasks belong to".to_owned(),
            ));
        }
        Ok(())
    }
}

/// False if the task has ended, or is no longer what it was when the move was decided.
fn move_task(root: &Root, path: &CgroupPath, destination: &Dir, task: &Move) -> io::Result<bool> {
    let (pid, job) = (task.process.id.pid, job_of(path).map(|dir| dir.key));
    let homes = process::cgroups(pid)?;
    let mut jobs =
        homes.iter().filter_map(|home| Some((home.place.hierarchy, job_of(&home.place.path)?.key)));
    let spoken_for =
        jobs.any(|(hierarchy, found)| hierarchy == root.hierarchy || Some(found) != job);
    let masks = affinities(task)?;
    let is_same_user = || io::Result::Ok(process::real_uid(pid)? == task.process.uid);
    if spoken_for || !is_same_user()? || !migrate(task.process.id, root, path, destination)? {
        return Ok(false);
    }
    if !is_same_user()? {
        if let Some(home) = homes.iter().find(|home| home.place.hierarchy == root.hierarchy) {
            migrate(task.process.id, root, &home.place.path, &Dir::open(root, &home.place.path)?)?;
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
    let recorded = task.cpus.as_ref().filter(|&cpus| *cpus != present);
    let mask =
        |thread| Some((thread, recorded.cloned().or_else(|| kernel::task::affinity(thread).ok())?));
    Ok(process::threads(pid)?.into_iter().filter_map(mask).collect())
}
