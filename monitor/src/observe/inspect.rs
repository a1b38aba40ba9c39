//! Reads the cgroups of some jobs, and then whether those jobs are alive.

use std::collections::BTreeSet;
use std::io;

use crate::domain::evidence::{InspectTarget, JobSnapshot, Members, Tree};
use crate::domain::ids::{Pid, Time, Uid};
use crate::domain::job::JobKey;
use crate::domain::path::CgroupPath;
use crate::domain::roots::{Root, Roots};
use crate::domain::scheduler::SignOfLife;
use crate::domain::supervisors::{Doubt, Liveness, Supervisors};
use crate::kernel::dir::Dir;
use crate::kernel::tree::TreeScan;
use crate::kernel::{self, OrGone, process};
use crate::scheduler::supervisors::SupervisorCache;
use crate::scheduler::{JobLife, Registry};

const SAMPLE: usize = 5;

/// What has been read of one job's cgroups, before its liveness is.
#[derive(Default)]
pub struct JobCgroups {
    pub trees: Vec<Tree>,
    pub processes: BTreeSet<Pid>,
    /// Why this may not be the whole job.
    pub gap: Option<Doubt>,
}

pub fn inspect(
    roots: &Roots,
    registry: &Registry,
    cache: &mut SupervisorCache,
    targets: &[InspectTarget],
) -> Vec<JobSnapshot> {
    let began = kernel::now();
    let before = cache.update();
    let read = |target: &InspectTarget| {
        let thorough = !before.shows_life(&target.job);
        let owners = registry.cgroup_owners(target.job.scheduler);
        let found = JobCgroups::read(roots, &target.paths, owners, thorough);
        (target.job.clone(), found, thorough)
    };
    let found: Vec<_> = targets.iter().map(read).collect();

    // Supervisors are read last, so that they are newer than any cgroup that they could condemn.
    let at_stake = found.iter().filter(|(_, found, thorough)| *thorough && !found.trees.is_empty());
    let signs = Vec::from_iter(at_stake.map(|(job, ..)| job.scheduler.life));
    let after = if signs.iter().any(|sign| matches!(sign, SignOfLife::Supervisor(_))) {
        cache.read_all()
    } else if signs.iter().any(|sign| matches!(sign, SignOfLife::Listing { .. })) {
        cache.update()
    } else {
        before.clone()
    };
    let snapshot = |(job, found, thorough): (JobKey, JobCgroups, bool)| {
        found.conclude(job, registry, roots, if thorough { &after } else { &before }, began)
    };
    found.into_iter().map(snapshot).collect()
}

/// A user who owns a cgroup can build a scheduler's layout inside it. That is not ours to touch.
pub fn is_schedulers(root: &Root, parent: &Dir, trusted: &BTreeSet<Uid>) -> bool {
    root.is_copy || trusted.contains(&parent.owner)
}

impl JobCgroups {
    /// Each path is tried in every hierarchy. Unless `thorough`, nothing below them is read.
    pub fn read(
        roots: &Roots,
        paths: &[CgroupPath],
        trusted: &BTreeSet<Uid>,
        thorough: bool,
    ) -> Self {
        let mut found = Self::default();
        for (root, path) in roots.iter().flat_map(|root| paths.iter().map(move |path| (root, path)))
        {
            if path.is_within(&root.top) {
                let result = found.add(root, path, trusted, thorough).or_gone();
                found.note(root, path, result);
            }
        }
        found
    }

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

        let tree_scan = thorough.then(|| TreeScan::new(top, trusted)?.finish()).transpose();
        let contents =
            tree_scan.as_ref().ok().and_then(|tree_scan| Some(tree_scan.as_ref()?.contents));
        self.trees.push(Tree { cgroup: root.cgroup(path.clone()), id, contents });
        self.processes.extend(tree_scan?.into_iter().flat_map(|tree_scan| tree_scan.processes));
        Ok(())
    }

    pub fn note<T>(&mut self, root: &Root, path: &CgroupPath, result: io::Result<T>) {
        if let Err(error) = result {
            self.gap = Some(Doubt::Unreadable {
                what: format!("all of {}", root.show(path)),
                error: error.to_string(),
            });
        }
    }

    pub fn conclude(
        mut self,
        job: JobKey,
        registry: &Registry,
        roots: &Roots,
        supervisors: &Supervisors,
        began: Time,
    ) -> JobSnapshot {
        let driver = registry.driver(job.scheduler);
        let JobLife { mut liveness, killed } =
            driver.liveness(&job, &self.trees, (roots, supervisors));
        let mut id = None;
        let (mut members, partial) = (Members::default(), self.gap.is_some());
        // The pids in a copy are another node's.
        let local =
            self.trees.iter().all(|tree| roots.of(&tree.cgroup).is_some_and(|root| !root.is_copy));
        let local_processes = || self.processes.iter().copied().filter(|_| local);

        if let Liveness::Supervised(supervisor) = &liveness {
            id = driver.supervisor_processes().and_then(|all| all.job_id(&job.name, supervisor));
        } else if !matches!(liveness, Liveness::Active(_)) {
            let described = local_processes().filter_map(|pid| process::describe(pid).ok());
            members = Members {
                count: self.processes.len(),
                sample: described.take(SAMPLE).collect(),
                killed,
            };
            let ancestor = local_processes().find_map(|pid| supervisor_ancestor(pid, supervisors));
            liveness = ancestor.or(self.gap.take()).map_or(liveness, Liveness::Unknown);
            // A job that ended cleanly since its cgroups were read has left nothing.
            self.trees.retain(|tree| {
                let root = roots.of(&tree.cgroup);
                root.is_some_and(|root| {
                    !matches!(Dir::reopen(root, &tree.cgroup.path, tree.id), Ok(None))
                })
            });
        }
        JobSnapshot {
            job,
            began,
            finished: kernel::now(),
            trees: self.trees,
            partial,
            members,
            liveness,
            id,
        }
    }
}

/// Says so if a process may descend from a live supervisor, whichever job that one claims.
pub fn supervisor_ancestor(pid: Pid, supervisors: &Supervisors) -> Option<Doubt> {
    process::ancestors(pid).find_map(|ancestor| match ancestor {
        Ok(stat) => supervisors.find(stat.id).map(|_| Doubt::SupervisorAncestor {
            pid,
            ancestor: stat.id.pid,
            comm: stat.comm,
        }),
        Err(error) => Some(Doubt::Unreadable {
            what: format!("the ancestors of its process {pid}"),
            error: error.to_string(),
        }),
    })
}
