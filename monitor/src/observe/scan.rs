//! Walks every root once: counts all cgroups, and inspects each job.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::exempt::SiteExemptions;
use super::inspect::{JobCgroups, is_schedulers};
use crate::domain::evidence::{Scan, Tree};
use crate::domain::job::JobKey;
use crate::domain::layout::{MAX_DEPTH, Role};
use crate::domain::model::MAX_JOBS;
use crate::domain::path::CgroupPath;
use crate::domain::roots::Root;
use crate::kernel::dir::Dir;
use crate::kernel::opener::Opener;
use crate::kernel::tree::TreeScan;
use crate::kernel::walk::Walk;
use crate::kernel::{self, OrGone, mounts};
use crate::scheduler::Registry;
use crate::scheduler::supervisors::SupervisorCache;

const MAX_NOTES: usize = 10;

struct Scanner<'a> {
    registry: &'a Registry,

    scan: Scan,
    jobs: BTreeMap<JobKey, JobCgroups>,
}

pub fn scan(
    confined_to: &[PathBuf],
    registry: &Arc<Registry>,
    exemptions: &SiteExemptions,
) -> Result<Scan> {
    let began = kernel::now();
    let roots = Arc::new(mounts::discover(confined_to)?);
    let mut scanner =
        Scanner { registry, scan: Scan::new(began, roots.clone()), jobs: BTreeMap::new() };
    for root in roots.iter() {
        scanner.walk(root).with_context(|| format!("cannot scan {}", root.show(&root.top)))?;
    }

    let Scanner { mut scan, jobs, .. } = scanner;
    let supervisors = SupervisorCache::new(registry).read_all();
    if let Some(reason) = supervisors.doubt_of_all() {
        scan.notes.push(format!("every job is unknown: {reason}"));
    } else if !kernel::is_root() {
        scan.notes.push(
            "not root: supervisors' executables cannot be read, so running jobs show as unknown"
                .into(),
        );
    }
    if jobs.len() >= MAX_JOBS {
        scan.notes.push(format!("only the first {MAX_JOBS} jobs are tracked"));
    }
    let mut opener = Opener::new(&roots);
    let snapshot = |(job, found): (JobKey, JobCgroups)| {
        found.conclude(job, registry, exemptions, &mut opener, &supervisors, began)
    };
    scan.snapshots = jobs.into_iter().map(snapshot).collect();
    scan.took = kernel::now().since(began);
    Ok(scan)
}

impl Scanner<'_> {
    fn walk(&mut self, root: &Root) -> std::io::Result<()> {
        let mut walk = Walk::new(Dir::open(root, &root.top)?);
        loop {
            let entered = walk.enter_next().map(|dir| dir.map(|dir| dir.id));
            let path = || walk.path(&root.top);
            match entered {
                Ok(None) => return Ok(()),
                Ok(Some(id)) => {
                    self.scan.cgroups.entry(root.hierarchy).or_default().insert(id);
                    if walk.names().len() <= MAX_DEPTH && self.visit(root, path(), &walk) {
                        walk.skip_children();
                    }
                }
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::PermissionDenied | ErrorKind::CrossesDevices
                    ) =>
                {
                    if self.scan.notes.len() < MAX_NOTES {
                        self.scan.notes.push(format!(
                            "cannot enter a child of {}: {error}",
                            root.show(&path())
                        ));
                    }
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// True if it has been through everything below the directory.
    fn visit(&mut self, root: &Root, path: CgroupPath, walk: &Walk) -> bool {
        let Some(role) = self.registry.classify(&path) else { return false };
        let (owners, dir) = (self.registry.cgroup_owners(role.scheduler()), walk.dir());
        let trusted_parent =
            || walk.parent().is_ok_and(|parent| is_schedulers(root, &parent, owners));
        let is_empty = || dir.is_leaf() && dir.processes().is_ok_and(|found| found.is_empty());
        let has_room = |key: &JobKey| self.jobs.len() < MAX_JOBS || self.jobs.contains_key(key);
        match role {
            Role::Base(scheduler) if trusted_parent() => {
                self.scan.bases.insert(root.cgroup(path), scheduler);
            }
            Role::JobParent { .. } if is_empty() && trusted_parent() => {
                self.scan.empty_parents.insert(root.cgroup(path), dir.id);
            }
            Role::Job(job) if job.top == path && has_room(&job.key) && trusted_parent() => {
                self.tree_scan(root, job.key, path, dir.clone());
                return true;
            }
            _ => {}
        }
        false
    }

    fn tree_scan(&mut self, root: &Root, job: JobKey, path: CgroupPath, top: Dir) {
        let owners = self.registry.cgroup_owners(job.scheduler);
        let found = self.jobs.entry(job).or_default();
        let ids = self.scan.cgroups.entry(root.hierarchy).or_default();
        let mut tree = Tree::new(root.cgroup(path), top.id, None);
        let scanned = TreeScan::new(top, owners).and_then(|mut tree_scan| {
            while let Some(id) = tree_scan.step()? {
                ids.insert(id);
            }
            found.processes.append(&mut tree_scan.processes);
            tree.contents = Some(tree_scan.contents);
            Ok(())
        });

        found.note(root, &tree.cgroup.path, scanned.or_gone());
        // Most jobs have one.
        found.trees.reserve_exact(1);
        found.trees.push(tree);
    }
}
