//! Gives each dying memory cgroup its path, its owner and its own share of the memory.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::Serialize;

use crate::domain::ids::{CgroupId, HierarchyId};
use crate::domain::job::{JobKey, JobName};
use crate::domain::layout::{Locking, Role};
use crate::domain::path::CgroupPath;
use crate::domain::roots::Roots;
use crate::domain::scheduler::Schedulers;
use crate::domain::text::Printable;

/// A cgroup that lies deeper than this goes by its ancestor's path.
const MAX_PATH_BYTES: usize = 1024;

/// One node of the kernel's tree. A list of them has parents before their children.
#[derive(Clone, Debug)]
pub struct Memcg {
    /// Its index in the list.
    pub parent: Option<usize>,
    pub name: Vec<u8>,
    pub id: CgroupId,
    pub dying: bool,
    /// Includes its descendants.
    pub usage_bytes: u64,
    /// Its own file cache and its own tmpfs pages, where the kernel's lists could be read.
    pub lru_bytes: Option<(u64, u64)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct PinnedBytes {
    pub file_bytes: u64,
    /// Also anonymous memory of a process that moved away, and locked pages.
    pub tmpfs_bytes: u64,
    /// What is on none of the kernel's page lists.
    pub kernel_bytes: u64,
}

impl AddAssign for PinnedBytes {
    fn add_assign(&mut self, other: Self) {
        self.file_bytes += other.file_bytes;
        self.tmpfs_bytes += other.tmpfs_bytes;
        self.kernel_bytes += other.kernel_bytes;
    }
}

/// What keeps a dying cgroup from going. The later ones are the harder to get rid of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// Nothing is charged to it.
    Reference,
    Unknown,
    Kernel,
    Cache,
    Tmpfs,
}

#[derive(Clone, Debug)]
pub struct Dying {
    pub id: CgroupId,
    pub path: CgroupPath,
    /// Without what its descendants pin.
    pub pinned_bytes: u64,
    pub split: Option<PinnedBytes>,
    /// A dying child keeps its parent, so this covers its descendants too.
    pub cause: Cause,
    /// Its nearest living ancestor, through which it can be reclaimed.
    pub ancestor: (CgroupPath, CgroupId),
    pub scheduler: Option<&'static str>,
    /// The name of the job that it was in.
    pub job: Option<JobName>,
    pub ancestor_kind: AncestorKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AncestorKind {
    InJob,
    /// It holds a scheduler's jobs.
    AboveJobs,
    Other,
}

impl AncestorKind {
    fn of(ancestor: &CgroupPath, dying: Option<&Role>, schedulers: &Schedulers) -> Self {
        match (schedulers.classify(ancestor), dying) {
            (Some(Role::Job(_)), _) => Self::InJob,
            (Some(_), Some(_)) => Self::AboveJobs,
            (None, Some(Role::Job(dir)))
                if dir.top.parent().as_ref() == Some(ancestor)
                    && dir.lock != Locking::Unknown
                    && *ancestor != CgroupPath::root() =>
            {
                Self::AboveJobs
            }
            _ => Self::Other,
        }
    }
}

impl Dying {
    /// A scheduler, or a top-level subtree.
    pub fn owner(&self) -> String {
        let top = || Printable(self.path.components().next().unwrap_or_default()).to_string();
        self.scheduler.map_or_else(top, str::to_owned)
    }

    pub fn job_key(&self, schedulers: &Schedulers) -> Option<JobKey> {
        Some(JobKey { scheduler: schedulers.named(self.scheduler?)?, name: self.job.clone()? })
    }

    /// Whether we may reclaim on its ancestor, given the subtrees that the administrator has named.
    pub fn is_reclaimable(&self, named: &[CgroupPath]) -> bool {
        match self.ancestor_kind {
            AncestorKind::InJob => false,
            AncestorKind::AboveJobs => true,
            AncestorKind::Other => named.iter().any(|subtree| self.ancestor.0.is_within(subtree)),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Census {
    /// Those within the roots.
    pub dying: Vec<Dying>,
    /// The walk raced with the kernel or reached its bound, and may have missed some.
    pub partial: bool,
}

impl Census {
    pub fn new(
        tree: &[Memcg],
        partial: bool,
        hierarchy: HierarchyId,
        roots: &Roots,
        schedulers: &Schedulers,
    ) -> Self {
        let mut own: Vec<_> = tree.iter().map(|memcg| memcg.usage_bytes).collect();
        let mut causes = vec![Cause::Reference; tree.len()];
        let mut splits = vec![None; tree.len()];
        for (index, memcg) in tree.iter().enumerate().rev() {
            // The counters are read at different moments, so a difference can come out negative.
            let listed = memcg.lru_bytes.map_or(0, |(file, tmpfs)| file + tmpfs);
            own[index] = own[index].max(listed);
            splits[index] = memcg.lru_bytes.map(|(file_bytes, tmpfs_bytes)| PinnedBytes {
                file_bytes,
                tmpfs_bytes,
                kernel_bytes: own[index] - listed,
            });
            causes[index] = causes[index].max(match splits[index] {
                Some(PinnedBytes { tmpfs_bytes: 1.., .. }) => Cause::Tmpfs,
                Some(PinnedBytes { file_bytes: 1.., .. }) => Cause::Cache,
                _ if own[index] == 0 => Cause::Reference,
                Some(_) => Cause::Kernel,
                None => Cause::Unknown,
            });
            if let Some(parent) = memcg.parent {
                own[parent] = own[parent].saturating_sub(memcg.usage_bytes);
                causes[parent] = causes[parent].max(causes[index]);
            }
        }

        // For each node: its path, and the index of the nearest living one, itself included.
        let mut lineage: Vec<(CgroupPath, usize)> = Vec::with_capacity(tree.len());
        let mut dying = Vec::new();
        for (index, memcg) in tree.iter().enumerate() {
            let (path, ancestor) = match memcg.parent.map(|parent| &lineage[parent]) {
                None => (CgroupPath::root(), index),
                Some((path, ancestor)) if path.as_bytes().len() > MAX_PATH_BYTES => {
                    (path.clone(), *ancestor)
                }
                Some((path, ancestor)) => {
                    (path.join(&memcg.name), if memcg.dying { *ancestor } else { index })
                }
            };
            lineage.push((path.clone(), ancestor));
            if memcg.dying && roots.holding(hierarchy, &path).is_some() {
                let role = schedulers.classify(&path);
                dying.push(Dying {
                    ancestor_kind: AncestorKind::of(
                        &lineage[ancestor].0,
                        role.as_ref(),
                        schedulers,
                    ),
                    scheduler: role.as_ref().map(|role| role.scheduler().name),
                    job: if let Some(Role::Job(dir)) = role { Some(dir.key.name) } else { None },
                    id: memcg.id,
                    path,
                    pinned_bytes: own[index],
                    split: splits[index],
                    cause: causes[index],
                    ancestor: (lineage[ancestor].0.clone(), tree[ancestor].id),
                });
            }
        }
        Self { dying, partial }
    }

    /// Names each job by its id, where its directory had a run id for which `id_of` knows one.
    pub fn replace_run_ids(
        &mut self,
        schedulers: &Schedulers,
        id_of: impl Fn(&JobKey) -> Option<String>,
    ) {
        for dying in &mut self.dying {
            if let Some(run) = dying.job_key(schedulers).filter(JobKey::is_run_id)
                && let Some(job) = id_of(&run).and_then(|id| run.job_of_run(&id))
            {
                dying.job = Some(job.name);
            }
        }
    }

    /// The count and the pinned bytes of each owner, the most numerous first.
    pub fn owners(&self) -> Vec<(String, (usize, u64))> {
        let mut owners = BTreeMap::<_, (usize, u64)>::new();
        for dying in &self.dying {
            let (count, bytes) = owners.entry(dying.owner()).or_default();
            (*count, *bytes) = (*count + 1, *bytes + dying.pinned_bytes);
        }
        let mut owners = Vec::from_iter(owners);
        owners.sort_by_key(|&(_, totals)| std::cmp::Reverse(totals));
        owners
    }

    /// Where reclaim is allowed and could help, and how many it could free there.
    pub fn reclaim_targets(&self, named: &[CgroupPath]) -> BTreeMap<(CgroupPath, CgroupId), usize> {
        let mut reclaim_targets = BTreeMap::new();
        for dying in self.dying.iter().filter(|dying| dying.is_reclaimable(named)) {
            *reclaim_targets.entry(dying.ancestor.clone()).or_default() +=
                usize::from(dying.cause != Cause::Tmpfs);
        }
        reclaim_targets
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{root, schedulers};

    /// Parent, name, whether it is dying, usage, and its file and tmpfs bytes.
    type Row = (Option<usize>, &'static str, bool, u64, (u64, u64));

    fn census(rows: &[Row]) -> Census {
        let memcg = |(id, &(parent, name, dying, usage_bytes, listed)): (u64, &Row)| Memcg {
            parent,
            name: name.into(),
            id: CgroupId(id),
            dying,
            usage_bytes,
            lru_bytes: Some(listed),
        };
        let tree: Vec<_> = (0..).zip(rows).map(memcg).collect();
        Census::new(
            &tree,
            false,
            HierarchyId(1),
            &Roots::new(vec![root(HierarchyId(1))]),
            &schedulers(),
        )
    }

    #[test]
    fn no_child_is_counted_twice_and_a_parent_inherits_the_cause() {
        let census = census(&[
            (None, "", false, 999, (0, 0)),
            (Some(0), "slurmstepd.scope", false, 100, (0, 0)),
            (Some(1), "job_8", true, 100, (0, 0)),
            (Some(2), "step_0", true, 70, (60, 0)),
            (Some(2), "step_1", true, 30, (0, 30)),
        ]);
        let rows: Vec<_> =
            census.dying.iter().map(|dying| (dying.pinned_bytes, dying.cause)).collect();
        assert_eq!(rows, [(0, Cause::Tmpfs), (70, Cause::Cache), (30, Cause::Tmpfs)]);
        assert_eq!(census.dying[1].split.unwrap().kernel_bytes, 10);
        assert_eq!(census.owners(), [("slurm".to_owned(), (3, 100))]);
    }

    #[test]
    fn reclaim_keeps_out_of_jobs_and_of_subtrees_that_were_not_named() {
        let census = census(&[
            (None, "", false, 0, (0, 0)),
            (Some(0), "system.slice", false, 0, (0, 0)),
            (Some(1), "cron.service", true, 0, (0, 0)),
            (Some(1), "slurmstepd.scope", true, 0, (0, 0)),
            (Some(1), "condor.service", false, 0, (0, 0)),
            (Some(4), "_x_slot1@h", true, 0, (0, 0)),
            (Some(4), "_x_slot2@h", false, 0, (0, 0)),
            (Some(6), "own", true, 0, (0, 0)),
        ]);
        let ids = |named: &[_]| {
            census.reclaim_targets(named).into_keys().map(|(_, id)| id.0).collect::<Vec<_>>()
        };
        assert_eq!(ids(&[]), [4]);
        assert_eq!(ids(&[CgroupPath::new("/system.slice")]), [1, 4]);
    }
}
