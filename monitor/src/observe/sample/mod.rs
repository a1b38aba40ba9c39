//! Samples what jobs have used so far. It needs neither pressure files nor a probe on context switches.

mod counters;
mod neighbours;

use std::collections::BTreeSet;

use crate::domain::evidence::Tree;
use crate::domain::ids::Pid;
use crate::domain::roots::{Root, Roots};
use crate::domain::sample::{ExitedThreads, LiveThreads, Sample, SampleQuery, Samples};
use crate::domain::supervisors::Supervisors;
use crate::kernel::dir::Dir;
use crate::kernel::ebpf::descent::DescentMap;
use crate::kernel::ebpf::exits::ExitedMap;
use crate::kernel::walk::Walk;
use crate::kernel::{self, process, system};
use crate::scheduler::Registry;

/// The threads of a job with more cgroups or threads than these are not read.
const MAX_CGROUPS: usize = 2048;
const MAX_THREADS: usize = 16_384;
/// How often a job's threads are read, while some exit during each reading.
const MAX_TRIES: usize = 3;

pub struct Sampler<'a> {
    pub roots: &'a Roots,
    pub registry: &'a Registry,
    pub supervisors: &'a dyn Fn() -> Supervisors,
    pub descent: Option<&'a DescentMap>,
    pub exited: Option<&'a ExitedMap>,
}

impl Sampler<'_> {
    pub fn sample(&self, queries: &[SampleQuery]) -> Samples {
        let started = kernel::thread_cpu_time();
        let has_cgroups = queries.iter().any(|query| !query.trees.is_empty());
        let supervisors = if has_cgroups { (self.supervisors)() } else { Supervisors::default() };
        let cpus = if has_cgroups { system::cpu_times().unwrap_or_default() } else { [].into() };
        let (threads_per_core, mut runnable) = (system::threads_per_core(), None);
        let mut sample = |query: &SampleQuery| {
            let open = |Tree { cgroup, id, .. }: &Tree| {
                let root = self.roots.of(cgroup)?;
                Some((root, Dir::reopen(root, &cgroup.path, *id).ok()??))
            };
            let tops = Vec::from_iter(query.trees.iter().filter_map(open));
            let mut sample = Sample { exited: self.take_exited(query), ..Sample::default() };
            if tops.is_empty() {
                return sample;
            }
            let (counters, own_cpus) = counters::read(&tops, &cpus, threads_per_core);
            let own = supervisors.all_of(&query.directory).iter().map(|it| it.process.pid);
            sample.counters = Some(counters);
            sample.live = self.live_threads(query, &tops, own.collect(), &mut sample.exited);
            if query.wants_neighbours {
                let all = runnable.get_or_insert_with(|| neighbours::runnable(self));
                sample.neighbours = neighbours::of_job(all, &query.directory, &own_cpus);
            }
            sample
        };
        let jobs = queries.iter().map(|query| (query.run, sample(query))).collect();
        Samples { jobs, cost: kernel::thread_cpu_time().saturating_sub(started) }
    }

    fn take_exited(&self, query: &SampleQuery) -> Option<ExitedThreads> {
        self.exited.map(|map| map.take(&query.lineages))
    }

    /// A thread that exits during the reading would be counted twice or not at all, so the reading is
    /// then made again. Those threads are added to `exited`.
    fn live_threads(
        &self,
        query: &SampleQuery,
        tops: &[(&Root, Dir)],
        supervisors: BTreeSet<Pid>,
        exited: &mut Option<ExitedThreads>,
    ) -> Option<LiveThreads> {
        let counts_cpu = |(root, _): &&(&Root, Dir)| root.is_unified() || root.has_v1("cpuacct");
        let (root, top) = tops.iter().find(counts_cpu).or(tops.first())?;
        for _ in 0..MAX_TRIES {
            let threads = threads(root, top, &supervisors)?;
            let times = threads.iter().filter_map(|&thread| process::thread_times(thread).ok());
            let times = times
                .reduce(|sum, times| sum + times)
                .or(threads.is_empty().then(Default::default))?;
            let meanwhile = self.take_exited(query).unwrap_or_default();
            if meanwhile == ExitedThreads::default() {
                return Some(LiveThreads { count: threads.len(), times });
            }
            *exited.get_or_insert_default() += meanwhile;
        }
        None
    }
}

/// The threads in a tree, without those of the supervisors. `None` if there are too many.
fn threads(root: &Root, top: &Dir, supervisors: &BTreeSet<Pid>) -> Option<Vec<Pid>> {
    let file = if root.is_unified() { "cgroup.threads" } else { "tasks" };
    let (mut walk, mut threads, mut cgroups) = (Walk::new(top.refreshed().ok()?), Vec::new(), 0);
    while let Some(dir) = walk.enter_next().ok()? {
        let listed = dir.read(file).unwrap_or_default();
        threads.extend(listed.split_whitespace().filter_map(|id| id.parse().ok()).map(Pid));
        cgroups += 1;
        if cgroups > MAX_CGROUPS || threads.len() > MAX_THREADS {
            return None;
        }
    }
    for &supervisor in supervisors {
        if threads.contains(&supervisor) {
            let own = process::threads(supervisor).unwrap_or_default();
            threads.retain(|thread| !own.contains(thread));
        }
    }
    Some(threads)
}
