//! Reads how many memory cgroups there are, and what they cost.

use std::io;

use anyhow::{Context, Result};

use crate::domain::error::TaskError;
use crate::domain::memory::{Census, ID_LIMIT, KernelCount, Memcg, MemcgReading};
use crate::domain::roots::{CgroupRef, Root, Roots};
use crate::domain::scheduler::Schedulers;
use crate::kernel::dir::Dir;
use crate::kernel::walk::Walk;
use crate::kernel::{self, mounts, system};

/// `census` gives the kernel's tree and whether it is partial, or why it cannot.
pub fn read(
    roots: &Roots,
    bases: &[CgroupRef],
    schedulers: &Schedulers,
    census: impl FnOnce() -> Result<(Vec<Memcg>, bool)>,
) -> Result<MemcgReading> {
    let started = kernel::thread_cpu_time();
    let here = memory_root(roots)?;
    let mounts = mounts::discover(&[])?;
    let whole = mounts.iter().find(|root| root.hierarchy == here.hierarchy).unwrap_or(here);
    let top = Dir::open(whole, &whole.top)?;

    let tree = census();
    let live = live_in_census(&tree).map_or_else(|| count_live(whole, top), Ok)?;
    let kernel_dying = kernel_count(roots)?.dying(live);

    let jobs = bases
        .iter()
        .filter(|base| base.hierarchy == here.hierarchy)
        .filter_map(|base| kernel_bytes(roots, base));
    let kernel_memory = [
        ("slab", system::meminfo("Slab")),
        ("percpu", system::meminfo("Percpu")),
        ("jobs", Some(jobs.sum())),
    ];
    let census =
        tree.map(|(tree, partial)| Census::new(&tree, partial, here.hierarchy, roots, schedulers));
    Ok(MemcgReading {
        hierarchy: here.hierarchy,
        live,
        kernel_dying,
        dying_hold_ids: system::release() < (4, 7),
        census: census.map_err(TaskError::new),
        kernel_memory: kernel_memory
            .into_iter()
            .filter_map(|(name, bytes)| Some((name, bytes?)))
            .collect(),
        cost: kernel::thread_cpu_time().saturating_sub(started),
    })
}

/// A partial census counts too few.
fn live_in_census(census: &Result<(Vec<Memcg>, bool)>) -> Option<usize> {
    let (tree, _) = census.as_ref().ok().filter(|(_, partial)| !partial)?;
    Some(tree.iter().filter(|memcg| !memcg.dying).count())
}

pub fn kernel_count(roots: &Roots) -> Result<KernelCount> {
    if !memory_root(roots)?.is_unified() {
        return Ok(KernelCount::LiveAndDying(system::v1_cgroups("memory")?));
    }
    let mut dying = 0;
    for root in roots.iter().filter(|root| root.is_unified()) {
        let top = Dir::open(root, &root.top)?;
        let exact = stat(&top, "nr_dying_subsys_memory")?;
        dying += exact.or(stat(&top, "nr_dying_descendants")?).unwrap_or(0);
    }
    Ok(KernelCount::Dying(dying))
}

fn stat(dir: &Dir, key: &str) -> io::Result<Option<usize>> {
    Ok(dir.read_key("cgroup.stat", key)?.map(|count| count.try_into().unwrap_or(usize::MAX)))
}

pub(super) fn memory_root(roots: &Roots) -> Result<&Root> {
    roots.iter().find(|root| has_memory(root)).context("no cgroup root has the memory controller")
}

fn has_memory(root: &Root) -> bool {
    let controllers = || Dir::open(root, &root.mount_root)?.read("cgroup.controllers");
    root.has_v1("memory")
        || root.is_unified()
            && controllers().is_ok_and(|names| names.split(' ').any(|name| name == "memory"))
}

/// Before Linux 6.12, v2 counts cgroups with and without the controller together. That will do
/// while the sum is far from the limit.
fn count_live(root: &Root, top: Dir) -> io::Result<usize> {
    let roughly = stat(&top, "nr_descendants")?.filter(|&all| all < ID_LIMIT / 2);
    if let Some(live) = stat(&top, "nr_subsys_memory")?.or(roughly) {
        return Ok(live);
    }
    let (mut walk, mut count) = (Walk::new(top), 0);
    while let Some(dir) = walk.enter_next()? {
        count += 1;
        let lacks_memory = |names: String| names.split(' ').all(|name| name != "memory");
        if root.is_unified()
            && !dir.is_leaf()
            && dir.read("cgroup.subtree_control").is_ok_and(lacks_memory)
        {
            walk.skip_children();
        }
    }
    Ok(count)
}

/// `memory.stat` has had the `kernel` total since Linux 5.18, and `slab` for longer.
fn kernel_bytes(roots: &Roots, base: &CgroupRef) -> Option<u64> {
    let root = roots.of(base)?;
    let dir = Dir::open(root, &base.path).ok()?;
    match root.is_unified() {
        true => dir
            .read_key("memory.stat", "kernel")
            .ok()?
            .or_else(|| dir.read_key("memory.stat", "slab").ok()?),
        false => dir.read("memory.kmem.usage_in_bytes").ok()?.parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_census_gives_the_live_count() {
        let counts = [false, true].map(|partial| live_in_census(&Ok((Vec::new(), partial))));
        assert_eq!(counts, [Some(0), None]);
    }
}
