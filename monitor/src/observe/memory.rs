//! Reads how many memory cgroups there are, and what they cost.

use std::io;

use anyhow::{Context, Result};

use crate::domain::memory::{Census, Memcg, Reading};
use crate::domain::roots::{Place, Root, Roots};
use crate::kernel::dir::Dir;
use crate::kernel::walk::Walk;
use crate::kernel::{self, mounts, system};

/// `census` gives the kernel's tree and whether it is partial, or why it cannot.
pub fn read(
    roots: &Roots,
    bases: &[Place],
    census: impl FnOnce() -> Result<(Vec<Memcg>, bool)>,
) -> Result<Reading> {
    let started = kernel::thread_cpu_time();
    let here = roots
        .iter()
        .find(|root| has_memory(root))
        .context("no cgroup root has the memory controller")?;
    let mounts = mounts::discover(&[])?;
    let whole = mounts.iter().find(|root| root.hierarchy == here.hierarchy).unwrap_or(here);
    let top = Dir::open(whole, &whole.top)?;

    let tree = census();
    let counted =
        tree.as_ref().ok().map(|(tree, _)| tree.iter().filter(|memcg| !memcg.dying).count());
    let (live, kernel_dying) = if whole.is_unified() {
        let stat = |dir: &Dir, keys: [&str; 2]| -> io::Result<usize> {
            let found =
                dir.read_key("cgroup.stat", keys[0])?.or(dir.read_key("cgroup.stat", keys[1])?);
            Ok(usize::try_from(found.unwrap_or(0)).unwrap_or(usize::MAX))
        };
        let mut dying = 0;
        for root in roots.iter().filter(|root| root.is_unified()) {
            dying += stat(
                &Dir::open(root, &root.top)?,
                ["nr_dying_subsys_memory", "nr_dying_descendants"],
            )?;
        }
        (counted.map_or_else(|| stat(&top, ["nr_subsys_memory", "nr_descendants"]), Ok)?, dying)
    } else {
        let live = counted.map_or_else(|| count_directories(top), Ok)?;
        (live, system::v1_cgroups("memory")?.saturating_sub(live))
    };

    let jobs = bases
        .iter()
        .filter(|base| base.hierarchy == here.hierarchy)
        .filter_map(|base| kernel_bytes(roots, base));
    let kernel_memory = [
        ("slab", system::meminfo("Slab")),
        ("percpu", system::meminfo("Percpu")),
        ("jobs", Some(jobs.sum())),
    ];
    let census = tree.map(|(tree, partial)| Census::new(&tree, partial, here.hierarchy, roots));
    Ok(Reading {
        hierarchy: here.hierarchy,
        live,
        kernel_dying,
        dying_hold_ids: system::release() < (4, 7),
        census: census.map_err(|error| format!("{error:#}")),
        kernel_memory: kernel_memory
            .into_iter()
            .filter_map(|(name, bytes)| Some((name, bytes?)))
            .collect(),
        cost: kernel::thread_cpu_time().saturating_sub(started),
    })
}

fn has_memory(root: &Root) -> bool {
    let controllers = || Dir::open(root, &root.mount_root)?.read("cgroup.controllers");
    root.has_v1("memory")
        || root.is_unified()
            && controllers().is_ok_and(|names| names.split(' ').any(|name| name == "memory"))
}

fn count_directories(top: Dir) -> io::Result<usize> {
    let (mut walk, mut count) = (Walk::new(top), 0);
    while walk.enter_next()?.is_some() {
        count += 1;
    }
    Ok(count)
}

/// `memory.stat` has had the `kernel` total since Linux 5.18, and `slab` for longer.
fn kernel_bytes(roots: &Roots, base: &Place) -> Option<u64> {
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
