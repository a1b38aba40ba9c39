//! Reads what jobs use from the tops of their trees, which count all that is below them.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::domain::evidence::{JobTarget, Tree};
use crate::domain::history::JobDetails;
use crate::domain::roots::{Root, Roots};
use crate::domain::usage::{JobPart, Measurement, PRESSURES, ResourceUsage};
use crate::kernel::dir::{Dir, value_of};
use crate::kernel::{limits, system};
use crate::scheduler::{Registry, SupervisorProcesses};

/// The steps and tasks of one job that are measured.
const MAX_PARTS: usize = 128;

/// A job whose cgroups have gone is left out.
pub fn measure(
    roots: &Roots,
    registry: &Registry,
    jobs: &[JobTarget],
    with_parts: bool,
) -> Vec<Measurement> {
    let measure = |job: &JobTarget| {
        let tops = job.trees.iter().filter_map(|Tree { cgroup, id, .. }| {
            let root = roots.of(cgroup)?;
            Some((root, Dir::reopen(root, &cgroup.path, *id).ok()??))
        });
        let tops: Vec<_> = tops.collect();
        if tops.is_empty() {
            return None;
        }
        let (key, id) = (&job.key, &job.id);
        let processes = registry.driver(key.scheduler).supervisor_processes();
        let parts = processes.filter(|_| with_parts).map(|all| read_parts(all, &tops));
        Some(Measurement {
            job: key.clone(),
            id: id.to_owned(),
            used: read(&tops),
            parts: parts.unwrap_or_default(),
            details: JobDetails::default(),
        })
    };
    jobs.iter().filter_map(measure).collect()
}

fn read_parts(
    processes: &dyn SupervisorProcesses,
    tops: &[(&Root, Dir)],
) -> Vec<(JobPart, ResourceUsage)> {
    let mut parts = BTreeMap::<_, Vec<_>>::new();
    for (root, top) in tops {
        for (part, dir) in processes.parts(top, MAX_PARTS) {
            parts.entry(part).or_default().push((*root, dir));
        }
    }
    parts.into_iter().take(MAX_PARTS).map(|(part, dirs)| (part, read(&dirs))).collect()
}

/// Each hierarchy has some of these files, and where two names are given the first is v2's.
pub fn read(tops: &[(&Root, Dir)]) -> ResourceUsage {
    let read = |file: &str| tops.iter().find_map(|(_, dir)| dir.read(file).ok());
    let number = |file| read(file)?.parse::<u64>().ok();
    let unified = tops.iter().find(|(root, _)| root.is_unified());
    let cpu_stat = unified.and_then(|(_, dir)| dir.read("cpu.stat").ok()).unwrap_or_default();
    let time = |key, v1_file| {
        let v2 = value_of(&cpu_stat, key).map(Duration::from_micros);
        v2.or_else(|| number(v1_file).map(Duration::from_nanos))
    };
    let [stat, events] =
        ["memory.stat", "memory.events"].map(|file| read(file).unwrap_or_default());
    let memory = |key, v1_key| value_of(&stat, v1_key).or_else(|| value_of(&stat, key));
    let cpus = read("cpuset.cpus.effective").or_else(|| read("cpuset.cpus"));
    let stalled = |resource| {
        let pressure = read(&format!("{resource}.pressure"))?;
        let (_, total) = pressure.lines().next()?.rsplit_once("total=")?;
        total.parse().ok().map(Duration::from_micros)
    };
    let limit_bytes = tops.iter().find_map(|(root, dir)| limits::memory_limit(root, dir).ok()?);
    ResourceUsage {
        cpu: time("usage_usec", "cpuacct.usage"),
        cpu_user: time("user_usec", "cpuacct.usage_user"),
        cpu_system: time("system_usec", "cpuacct.usage_sys"),
        cpus: cpus.and_then(|list| Some(system::parse_list(&list)?.len() as u64)),
        memory_bytes: number("memory.current").or_else(|| number("memory.usage_in_bytes")),
        limit_bytes,
        v1_no_limit: if limit_bytes.is_none() { number("memory.limit_in_bytes") } else { None },
        peak_bytes: number("memory.peak").or_else(|| number("memory.max_usage_in_bytes")),
        anonymous_bytes: memory("anon", "total_rss"),
        cache_bytes: memory("file", "total_cache"),
        shared_bytes: memory("shmem", "total_shmem"),
        memory_failures: value_of(&events, "oom").or_else(|| number("memory.failcnt")),
        oom_kills: (value_of(&events, "oom_kill"))
            .or_else(|| value_of(&read("memory.oom_control")?, "oom_kill"))
            .unwrap_or(0),
        stalled: PRESSURES.map(stalled),
    }
}
