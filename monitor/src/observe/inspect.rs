//! Reads the cgroups of some jobs, and then whether those jobs are alive.

use std::collections::BTreeSet;
use std::io;

use super::exempt::SiteExemptions;
use crate::domain::evidence::{
    InspectTarget, Inspection, JobSnapshot, Members, Tree, TreeContents,
};
use crate::domain::ids::{Pid, Time, Uid};
use crate::domain::job::JobKey;
use crate::domain::path::CgroupPath;
use crate::domain::roots::{Root, Roots};
use crate::domain::scheduler::SignOfLife;
use crate::domain::supervisors::{Doubt, Liveness, Supervisors};
use crate::kernel::dir::Dir;
use crate::kernel::opener::Opener;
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
    pub is_past_limit: bool,
}

/// How far to read below a job's tops.
#[derive(Clone, Copy)]
pub enum Depth {
    Tops,
    /// The reading gives up on a tree with more than `limit` directories.
    Whole {
        limit: usize,
    },
}

/// Gives up on a job that has a tree of more than `limit` directories.
pub fn inspect(
    (roots, registry): (&Roots, &Registry),
    exemptions: &SiteExemptions,
    cache: &mut SupervisorCache,
    targets: &[InspectTarget],
    limit: usize,
) -> Inspection {
    let began = kernel::now();

    let before = cache.update();
    let mut opener = Opener::new(roots);
    let read = |InspectTarget { job, paths }: &InspectTarget| {
        let thorough = !before.shows_life(job);
        let depth = if thorough { Depth::Whole { limit } } else { Depth::Tops };
        let owners = registry.cgroup_owners(job.scheduler);
        let found = JobCgroups::read(&mut opener, paths, owners, depth);
        (job.clone(), found, thorough)
    };
    let (huge, found): (Vec<_>, Vec<_>) =
        targets.iter().map(read).partition(|(_, found, _)| found.is_past_limit);

    // Supervisors are read last, so that they are newer than any cgroup that they could condemn.
    let at_stake = found.iter().filter(|(_, found, thorough)| *thorough && !found.trees.is_empty());
    let signs = Vec::from_iter(at_stake.map(|(job, ..)| job.scheduler.life));
    let after = if signs.iter().all(|sign| matches!(sign, SignOfLife::Other(_))) {
        before.clone()
    } else if signs.iter().any(|sign| matches!(sign, SignOfLife::Supervisor(_)))
        && !cache.is_recent()
    {
        cache.read_all()
    } else {
        cache.update()
    };
    let snapshot = |(job, found, thorough): (JobKey, JobCgroups, bool)| {
        let supervisors = if thorough { &after } else { &before };
        found.conclude(job, registry, exemptions, &mut opener, supervisors, began)
    };
    Inspection {
        snapshots: found.into_iter().map(snapshot).collect(),
        huge: huge.into_iter().map(|(job, ..)| job).collect(),
    }
}

/// A user who owns a cgroup can build a scheduler's layout inside it. That is not ours to touch.
pub fn is_schedulers(root: &Root, parent: &Dir, trusted: &BTreeSet<Uid>) -> bool {
    root.is_copy || trusted.contains(&parent.owner)
}

impl JobCgroups {
    /// Each path is tried in every hierarchy.
    pub fn read(
        opener: &mut Opener,
        paths: &[CgroupPath],
        trusted: &BTreeSet<Uid>,
        depth: Depth,
    ) -> Self {
        let (roots, mut found) = (opener.roots, Self::default());
        for (root, path) in roots.iter().flat_map(|root| paths.iter().map(move |path| (root, path)))
        {
            if path.is_within(&root.top) {
                let result = found.add(opener, root, path, trusted, depth).or_gone();
                found.note(root, path, result);
            }
        }
        found
    }

    fn add<'a>(
        &mut self,
        opener: &mut Opener<'a>,
        root: &'a Root,
        path: &CgroupPath,
        trusted: &BTreeSet<Uid>,
        depth: Depth,
    ) -> io::Result<()> {
        let (top, parent) = opener.open(root, path)?;
        if !is_schedulers(root, parent.dir()?, trusted) {
            return Ok(());
        }
        let mut tree = Tree::new(root.cgroup(path.clone()), top.id, None);
        let mut read = Ok(());
        if let Depth::Whole { limit } = depth {
            read = self.walk(top, trusted, limit).map(|found| tree.contents = found);
        }
        self.trees.push(tree);
        read
    }

    fn walk(
        &mut self,
        top: Dir,
        trusted: &BTreeSet<Uid>,
        limit: usize,
    ) -> io::Result<Option<TreeContents>> {
        let mut tree_scan = TreeScan::new(top, trusted)?;
        while tree_scan.step()?.is_some() {
            if tree_scan.contents.directories > limit {
                self.is_past_limit = true;
                return Ok(None);
            }
        }
        self.processes.append(&mut tree_scan.processes);
        Ok(Some(tree_scan.contents))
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
        exemptions: &SiteExemptions,
        opener: &mut Opener,
        supervisors: &Supervisors,
        began: Time,
    ) -> JobSnapshot {
        let (roots, driver) = (opener.roots, registry.driver(job.scheduler));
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
                exempt: exemptions.among(local_processes()),
            };
            let ancestor = local_processes().find_map(|pid| supervisor_ancestor(pid, supervisors));
            liveness = ancestor.or(self.gap.take()).map_or(liveness, Liveness::Unknown);
            // A job that ended cleanly since its cgroups were read has left nothing.
            self.trees.retain(|tree| {
                let root = roots.of(&tree.cgroup);
                root.is_some_and(|root| !opener.is_gone(root, &tree.cgroup.path, tree.id))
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
