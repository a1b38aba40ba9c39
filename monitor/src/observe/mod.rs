//! Gathers evidence for the model. Nothing here changes anything.

mod examine;
pub mod health;
pub mod memory;
pub mod processes;
mod scan;
pub mod usage;

use std::collections::BTreeSet;
use std::io;

pub use self::examine::examine;
pub use self::scan::scan;
use crate::domain::allocation::{Phase, Record};
use crate::domain::evidence::{Members, Sighting, Target, Tree};
use crate::domain::ids::{Pid, Time, Uid};
use crate::domain::job::{JobKey, Scheduler};
use crate::domain::layout::job_of;
use crate::domain::path::CgroupPath;
use crate::domain::roots::{Root, Roots};
use crate::domain::supervisors::{Supervision, Supervisors};
use crate::kernel::dir::Dir;
use crate::kernel::tree::Survey;
use crate::kernel::{self, OrGone, process, record};
use crate::scheduler::htcondor;
use crate::scheduler::roll::Roll;

const SAMPLE: usize = 5;

/// What has been read of one job's cgroups, before its supervision is.
#[derive(Default)]
struct Reading {
    trees: Vec<Tree>,
    processes: BTreeSet<Pid>,
    /// Why this may not be the whole job.
    gap: Option<String>,
    /// For one of our own jobs.
    record: Option<Record>,
}

pub fn inspect(
    roots: &Roots,
    trusted: &BTreeSet<Uid>,
    roll: &mut Roll,
    targets: &[Target],
) -> Vec<Sighting> {
    let began = kernel::now();
    let before = roll.update();
    let read = |target: &Target| {
        let thorough = before.all_of(&target.job).is_empty();
        let mut found = Reading::default();
        for (root, path) in
            roots.iter().flat_map(|root| target.paths.iter().map(move |path| (root, path)))
        {
            if path.is_within(&root.top) {
                let result = found.add(root, path, trusted, thorough).or_gone();
                found.note(root, path, result);
            }
        }
        (target.job.clone(), found, thorough)
    };
    let found: Vec<_> = targets.iter().map(read).collect();

    // Supervision is read last, so that it is newer than any cgroup that it could condemn.
    let at_stake = found.iter().any(|(job, found, thorough)| {
        *thorough && job.scheduler() != Scheduler::Cgsteward && !found.trees.is_empty()
    });
    let after = if at_stake { roll.call() } else { before.clone() };
    let sight = |(job, found, thorough): (JobKey, Reading, bool)| {
        found.conclude(job, roots, if thorough { &after } else { &before }, began)
    };
    found.into_iter().map(sight).collect()
}

/// A user who owns a cgroup can build a scheduler's layout inside it. That is not ours to touch.
fn is_schedulers(root: &Root, parent: &Dir, trusted: &BTreeSet<Uid>) -> bool {
    root.is_copy || trusted.contains(&parent.owner)
}

impl Reading {
    fn add(
        &mut self,
        root: &Root,
        path: &CgroupPath,
        trusted: &BTreeSet<Uid>,
        thorough: bool,
    ) -> io::Result<()> {
        let top = Dir::open(root, path)?;
        if !is_schedulers(root, &top.parent()?, trusted) {
            return Ok(());
        }
        let id = top.id;
        self.read_record(root, path, &top);
        let survey = thorough.then(|| Survey::new(top, trusted)?.finish()).transpose();
        let contents = survey.as_ref().ok().and_then(|survey| Some(survey.as_ref()?.contents));
        self.trees.push(Tree { place: root.place(path.clone()), id, contents });
        self.processes.extend(survey?.into_iter().flat_map(|survey| survey.processes));
        Ok(())
    }

    fn read_record(&mut self, root: &Root, path: &CgroupPath, top: &Dir) {
        if self.record.is_none()
            && job_of(path).is_some_and(|dir| dir.key.scheduler() == Scheduler::Cgsteward)
        {
            let result = record::read(top).map(|found| self.record = found);
            self.note(root, path, result.or_gone());
        }
    }

    /// One of our own jobs lives while its record says that it is held and its owner lives.
    fn tenure(&self, supervisors: &Supervisors) -> Supervision {
        match (supervisors.blindness(), &self.record) {
            (Some(reason), _) => Supervision::Doubtful(reason.clone()),
            (_, None | Some(Record { phase: Phase::Preparing, .. })) => Supervision::Doubtful(
                "it is being allocated, or its record needs root to read".to_owned(),
            ),
            (_, Some(Record { phase: Phase::Held, owner: None, .. })) => {
                Supervision::Held("it is held until it is released".to_owned())
            }
            (_, Some(Record { phase: Phase::Held, owner: Some(owner), .. }))
                if !process::has_ended(*owner) =>
            {
                Supervision::Held(format!("its owner {} is alive", owner.pid))
            }
            _ => Supervision::Absent,
        }
    }

    fn note<T>(&mut self, root: &Root, path: &CgroupPath, result: io::Result<T>) {
        if let Err(error) = result {
            self.gap = Some(format!("cannot read all of {}: {error}", root.show(path)));
        }
    }

    fn conclude(
        mut self,
        job: JobKey,
        roots: &Roots,
        supervisors: &Supervisors,
        began: Time,
    ) -> Sighting {
        let mut supervision = if job.scheduler() == Scheduler::Cgsteward {
            self.tenure(supervisors)
        } else {
            supervisors.of(&job)
        };
        let (mut members, partial) = (Members::default(), self.gap.is_some());
        // The pids in a copy are another node's.
        let local =
            self.trees.iter().all(|tree| roots.of(&tree.place).is_some_and(|root| !root.is_copy));
        let local_processes = || self.processes.iter().copied().filter(|_| local);

        if let Supervision::Present(supervisor) = &mut supervision {
            if job.scheduler() == Scheduler::Htcondor {
                supervisor.label = htcondor::job_id(supervisor.process.pid);
            }
        } else if !matches!(supervision, Supervision::Held(_)) {
            let killed = match self.record {
                Some(Record { phase: Phase::Releasing { since }, .. }) => Some(since),
                _ => None,
            };
            let described = local_processes().filter_map(|pid| process::describe(pid).ok());
            members = Members {
                count: self.processes.len(),
                sample: described.take(SAMPLE).collect(),
                killed,
            };
            let elder = local_processes().find_map(|pid| supervisors_child(pid, supervisors));
            supervision = elder.or(self.gap.take()).map_or(supervision, Supervision::Doubtful);
            // A job that ended cleanly since its cgroups were read has left nothing.
            self.trees.retain(|tree| {
                let root = roots.of(&tree.place);
                root.is_some_and(|root| {
                    !matches!(Dir::reopen(root, &tree.place.path, tree.id), Ok(None))
                })
            });
        }
        Sighting {
            job,
            began,
            ended: kernel::now(),
            trees: self.trees,
            partial,
            members,
            supervision,
        }
    }
}

/// Says so if a process may descend from a live supervisor, whichever job that one claims.
pub fn supervisors_child(pid: Pid, supervisors: &Supervisors) -> Option<String> {
    process::ancestors(pid).find_map(|elder| match elder {
        Ok(elder) => supervisors
            .find(elder.id)
            .map(|_| format!("its process {pid} descends from {} {}", elder.comm, elder.id.pid)),
        Err(error) => Some(format!("cannot read the ancestors of its process {pid}: {error}")),
    })
}
