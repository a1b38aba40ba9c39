//! Reads a cgroup's limits.

use std::io;

use super::OrGone;
use super::dir::Dir;
use crate::domain::placement::Limits;
use crate::domain::roots::Root;

/// In an order in which a new cgroup accepts them.
const V1: [(&str, &[&str]); 5] = [
    ("cpuset", &["cpuset.mems", "cpuset.cpus"]),
    ("cpu", &["cpu.shares", "cpu.cfs_period_us", "cpu.cfs_quota_us"]),
    (
        "memory",
        &[
            "memory.limit_in_bytes",
            "memory.soft_limit_in_bytes",
            "memory.memsw.limit_in_bytes",
            "memory.swappiness",
        ],
    ),
    ("pids", &["pids.max"]),
    ("freezer", &[]),
];
const V2: [&str; 10] = [
    "cpuset.mems",
    "cpuset.cpus",
    "cpu.weight",
    "cpu.max",
    "memory.max",
    "memory.high",
    "memory.low",
    "memory.swap.max",
    "memory.oom.group",
    "pids.max",
];
/// v1 shows "no limit" as the largest multiple of the page size.
const V1_UNLIMITED: u64 = 1 << 62;

/// `None` where a hierarchy has limits that no file gives back, as v1's device rules are.
pub fn record(root: &Root, dir: &Dir) -> io::Result<Option<Limits>> {
    let files: Vec<_> = match root.is_unified() {
        true => V2.into(),
        false => V1
            .iter()
            .filter(|(controller, _)| root.has_v1(controller))
            .flat_map(|(_, files)| files.iter().copied())
            .collect(),
    };
    let known = |controller: &str| {
        controller == "cpuacct" || V1.iter().any(|(name, _)| *name == controller)
    };
    if !root.is_unified() && !root.label.split(',').all(known) {
        return Ok(None);
    }
    let mut limits = Limits::new();
    for file in files {
        limits.extend(
            dir.read(file).or_gone()?.filter(|value| !value.is_empty()).map(|value| (file, value)),
        );
    }
    let delegated = dir.read("cgroup.subtree_control").or_gone()?.filter(|names| !names.is_empty());
    limits.extend(
        delegated.map(|names| ("cgroup.subtree_control", format!("+{}", names.replace(' ', " +")))),
    );
    // Files that are missing because the cgroup has just gone would read as limits that are not set.
    Ok(dir.read("cgroup.procs").or_gone().map_or(true, |text| text.is_some()).then_some(limits))
}

/// What a level with no limit of its own needs: a v1 cpuset takes no task until it has CPUs.
pub fn of_new_parent(root: &Root, above: &Dir) -> io::Result<Limits> {
    let mut inherited = record(root, above)?.unwrap_or_default();
    inherited.retain(|(file, _)| {
        root.has_v1("cpuset") && file.starts_with("cpuset.") || *file == "cgroup.subtree_control"
    });
    Ok(inherited)
}

/// v2 has had swap accounting on by default for as long as schedulers have used it.
pub fn accounts_swap(root: &Root) -> bool {
    root.is_unified()
        || Dir::open(root, &root.top)
            .and_then(|dir| dir.read("memory.memsw.limit_in_bytes"))
            .is_ok()
}

/// The cgroup's own hard memory limit, if it has one.
pub fn memory_limit(root: &Root, dir: &Dir) -> io::Result<Option<u64>> {
    let file = if root.is_unified() { "memory.max" } else { "memory.limit_in_bytes" };
    Ok(dir
        .read(file)
        .or_gone()?
        .and_then(|value| value.parse().ok())
        .filter(|&bytes| bytes < V1_UNLIMITED))
}

/// What is charged below the cgroup and cannot just be dropped.
pub fn anonymous_memory(root: &Root, dir: &Dir) -> io::Result<u64> {
    let keys = if root.is_unified() { ["anon", "shmem"] } else { ["total_rss", "total_shmem"] };
    keys.iter().map(|key| Ok(dir.read_key("memory.stat", key)?.unwrap_or(0))).sum()
}

pub fn is_frozen(root: &Root, dir: &Dir) -> io::Result<bool> {
    Ok(match root.is_unified() {
        true => {
            dir.read_key("cgroup.events", "frozen")? == Some(1)
                || dir.read("cgroup.freeze").or_gone()?.as_deref() == Some("1")
        }
        false => dir.read("freezer.state").or_gone()?.is_some_and(|state| state != "THAWED"),
    })
}
