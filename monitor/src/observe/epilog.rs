//! Reads what the jobs of some epilogs have left. All the calls share one reading of the supervisors.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap};

use super::inspect::{Depth, JobCgroups};
use super::process_table::is_container_runtime;
use crate::domain::descent::Lineage;
use crate::domain::epilog::{
    CgroupQuery, CgroupsLeft, DescendantQuery, DescendantsLeft, Epilog, EpilogQuery, EpilogReading,
    SlotUse, UnseenJobs,
};
use crate::domain::evidence::JobTarget;
use crate::domain::ids::{Pid, ProcessId, Uid};
use crate::domain::path::CgroupPath;
use crate::domain::roots::Roots;
use crate::domain::scheduler::Scheduler;
use crate::domain::supervisors::Supervisors;
use crate::kernel::dir::Dir;
use crate::kernel::ebpf::descent::DescentMap;
use crate::kernel::ebpf::files::FileMap;
use crate::kernel::opener::Opener;
use crate::kernel::{process, user_namespace};
use crate::scheduler::{LifeCheck, Registry};

pub struct EpilogReader<'a> {
    pub roots: &'a Roots,
    pub registry: &'a Registry,
    pub supervisors: &'a Supervisors,
    pub descent: Option<&'a DescentMap>,
    pub files: Option<&'a FileMap>,
}

impl EpilogReader<'_> {
    pub fn read(&self, queries: Vec<EpilogQuery>) -> Vec<EpilogReading> {
        let (mut opener, mut unseen_jobs) = (Opener::new(self.roots), BTreeMap::new());
        let followed =
            LazyCell::new(|| self.descent.map(DescentMap::by_lineage).unwrap_or_default());
        let mut readings = Vec::new();
        for EpilogQuery { epilog, mut cgroups, mut descendants, max_directories } in queries {
            let mut sign_of_life = None;
            let mut has_ended = |job: &_, id: &str, own_supervisor| {
                let check =
                    LifeCheck { job, id, own_supervisor, trees: &[], epilog: Some(&epilog) };
                match self.registry.check_no_life(check, self.roots, self.supervisors) {
                    Ok(()) => true,
                    Err(reason) => {
                        sign_of_life = Some(reason);
                        false
                    }
                }
            };
            cgroups.retain(|query| has_ended(&query.key, &query.id, None));
            descendants.retain(|query| {
                has_ended(&query.instance.job, &query.id, query.instance.supervisor)
            });

            let mut reading = EpilogReading { sign_of_life, ..EpilogReading::empty(epilog.call) };
            for query in cgroups {
                let found = self.read_cgroups(&mut opener, &epilog, &query, max_directories);
                reading.is_huge |= found.is_past_limit;
                reading.cgroups.push(CgroupsLeft {
                    slot: self.slot_use(&epilog, &query, &found),
                    processes: found.processes.len(),
                    gap: found.gap,
                    job: JobTarget { key: query.key, id: query.id, trees: found.trees },
                });
            }
            for job in descendants {
                let has_orphans = descendants_of(&job, &followed)
                    .any(|pid| process::real_uid(pid).ok() == job.user && job.user.is_some());
                let has_containers =
                    descendants_of(&job, &followed).any(|pid| may_be_in_container(pid, job.user));
                if has_orphans
                    || has_containers
                    || self.files.is_some_and(|files| files.has_made_any(&job.lineages))
                {
                    let unseen_jobs = *unseen_jobs
                        .entry(epilog.scheduler)
                        .or_insert_with(|| self.unseen_jobs(epilog.scheduler));
                    reading.descendants.push(DescendantsLeft {
                        job,
                        has_orphans,
                        has_containers,
                        unseen_jobs,
                    });
                }
            }
            readings.push(reading);
        }
        readings
    }

    /// An epilog that runs inside its job leaves the job's top, and its own cgroup, to the scheduler.
    fn read_cgroups(
        &self,
        opener: &mut Opener,
        epilog: &Epilog,
        query: &CgroupQuery,
        limit: usize,
    ) -> JobCgroups {
        let paths = match epilog.caller.own_cgroup {
            Some(own) => self.children_but(&query.paths, own),
            None => query.paths.clone(),
        };
        JobCgroups::read(opener, &paths, &self.registry.trusted, Depth::Whole { limit })
    }

    fn children_but(&self, tops: &[CgroupPath], name: &str) -> Vec<CgroupPath> {
        let mut paths = Vec::new();
        for (root, top) in
            self.roots.iter().flat_map(|root| tops.iter().map(move |top| (root, top)))
        {
            let children = Dir::open(root, top).and_then(|dir| dir.children()).unwrap_or_default();
            let others = children.iter().filter(|child| *child != name.as_bytes());
            paths.extend(others.map(|child| top.join(child)));
        }
        paths.sort();
        paths.dedup();
        paths
    }

    /// In a hook's own slot, only what is older than the hook's supervisor is not the new job's.
    fn slot_use(&self, epilog: &Epilog, query: &CgroupQuery, found: &JobCgroups) -> SlotUse {
        let mut supervisors = self.supervisors.all_of(&query.key).iter().map(|one| one.process);
        let Some(own) =
            supervisors.find(|&one| epilog.is_hook() && Some(one) == epilog.caller.supervisor)
        else {
            return SlotUse::NotTheCallers;
        };
        let is_newer = |&pid: &Pid| {
            process::stat(pid).is_ok_and(|stat| stat.id.start_ticks >= own.start_ticks)
        };
        if found.processes.iter().any(is_newer) { SlotUse::InUse } else { SlotUse::AboutToBeUsed }
    }

    fn unseen_jobs(&self, scheduler: Scheduler) -> UnseenJobs {
        let controller = self.registry.driver(scheduler).controller();
        controller.map_or(UnseenJobs::Impossible, |it| it.unseen_jobs(&self.registry.trusted))
    }
}

/// The living processes in the job's lineages.
fn descendants_of(
    job: &DescendantQuery,
    followed: &HashMap<Lineage, Vec<ProcessId>>,
) -> impl Iterator<Item = Pid> {
    let processes = job.lineages.iter().filter_map(|lineage| followed.get(lineage)).flatten();
    processes.filter(|&&one| !process::has_ended(one)).map(|one| one.pid)
}

fn may_be_in_container(pid: Pid, user: Option<Uid>) -> bool {
    user_namespace::owner(pid).is_ok_and(|owner| owner.is_some() && owner == user)
        || process::stat(pid).is_ok_and(|stat| is_container_runtime(&stat.comm))
}
