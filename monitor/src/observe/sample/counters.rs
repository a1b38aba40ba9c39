//! Reads a job's counters from the tops of its trees. Where two names are given, the first is v2's.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::domain::roots::Root;
use crate::domain::sample::{Counters, MemoryCounters, NodeCpus, Throttling};
use crate::kernel::dir::{Dir, value_of};
use crate::kernel::{self, limits, system};

/// Takes the times of each online CPU. Also gives the CPUs that the job may run on.
pub fn read(
    tops: &[(&Root, Dir)],
    online: &BTreeMap<usize, NodeCpus>,
    threads_per_core: u32,
) -> (Counters, Vec<usize>) {
    let read = |controller: &str, v2: &str, v1: &str| {
        tops.iter().find_map(|(root, dir)| match root.is_unified() {
            true => dir.read(v2).ok(),
            false => root.has_v1(controller).then(|| dir.read(v1).ok())?,
        })
    };
    let cpuset = read("cpuset", "cpuset.cpus", "cpuset.cpus");
    let own = cpuset.and_then(|list| system::parse_list(&list)).filter(|cpus| !cpus.is_empty());
    let cores =
        own.as_ref().and_then(|cpus| Some(u32::try_from(cpus.len()).ok()? / threads_per_core));
    let own = own.unwrap_or_else(|| online.keys().copied().collect());
    let cpus =
        own.iter().filter_map(|cpu| online.get(cpu)).fold(NodeCpus::default(), |sum, one| {
            NodeCpus {
                count: sum.count + 1,
                busy: sum.busy + one.busy,
                io_wait: sum.io_wait + one.io_wait,
            }
        });

    let usage = read("cpuacct", "cpu.stat", "cpuacct.usage").unwrap_or_default();
    let v1_cpu = || usage.parse().ok().map(Duration::from_nanos);
    let v1_user = || {
        let (_, dir) = tops.iter().find(|(root, _)| root.has_v1("cpuacct"))?;
        dir.read("cpuacct.usage_user").ok()?.parse().ok().map(Duration::from_nanos)
    };
    let throttling = || {
        let max = read("cpu", "cpu.max", "cpu.cfs_quota_us")?;
        let quota = max.split(' ').next()?.parse::<u32>().ok()?;
        let period =
            read("cpu", "cpu.max", "cpu.cfs_period_us")?.rsplit(' ').next()?.parse::<u32>().ok()?;
        let stat = read("cpu", "cpu.stat", "cpu.stat")?;
        Some(Throttling {
            quota: f64::from(quota) / f64::from(period),
            periods: value_of(&stat, "nr_periods")?,
            throttled_periods: value_of(&stat, "nr_throttled")?,
        })
    };
    let counters = Counters {
        time: kernel::now(),
        cpu: value_of(&usage, "usage_usec").map(Duration::from_micros).or_else(v1_cpu),
        cpu_user: value_of(&usage, "user_usec").map(Duration::from_micros).or_else(v1_user),
        cpus,
        cores,
        throttling: throttling(),
        memory: tops.iter().find_map(|(root, dir)| memory(root, dir)),
    };
    (counters, own)
}

fn memory(root: &Root, dir: &Dir) -> Option<MemoryCounters> {
    let (is_v2, number) = (root.is_unified(), |file| dir.read(file).ok()?.parse::<u64>().ok());
    let stat = (is_v2 || root.has_v1("memory")).then(|| dir.read("memory.stat").ok())??;
    // `None` if the kernel has none of these keys.
    let sum =
        |keys: &[&str]| keys.iter().filter_map(|key| value_of(&stat, key)).reduce(|a, b| a + b);
    let limit_bytes = limits::memory_limit(root, dir).ok().flatten();
    Some(match is_v2 {
        true => MemoryCounters {
            usage_bytes: number("memory.current")?,
            limit_bytes,
            resident_bytes: sum(&[
                "anon",
                "shmem",
                "kernel_stack",
                "pagetables",
                "slab_unreclaimable",
            ])?,
            swap_bytes: number("memory.swap.current"),
            peak_swap_bytes: number("memory.swap.peak"),
            major_faults: sum(&["pgmajfault"])?,
            refaults: sum(&[
                "workingset_refault",
                "workingset_refault_anon",
                "workingset_refault_file",
            ]),
        },
        false => MemoryCounters {
            usage_bytes: number("memory.usage_in_bytes")?,
            limit_bytes,
            resident_bytes: sum(&["total_rss", "total_shmem"])?,
            swap_bytes: sum(&["total_swap"]),
            peak_swap_bytes: None,
            major_faults: sum(&["total_pgmajfault"])?,
            refaults: sum(&["total_workingset_refault_anon", "total_workingset_refault_file"]),
        },
    })
}
