//! Finds the threads that are running or runnable now, with their CPUs and their owners.

use super::Sampler;
use crate::domain::ids::Pid;
use crate::domain::job::JobKey;
use crate::domain::processes::Spared;
use crate::domain::sample::{Neighbour, NeighbourOwner};
use crate::kernel::accounts;
use crate::kernel::process::{self, Stat};
use crate::observe::process_table::location::locate;

/// The most that one sample names for one job.
const MAX_NEIGHBOURS: usize = 64;

/// Each such process but ours, with the CPU of each of those threads.
pub fn runnable(sampler: &Sampler) -> Vec<(Neighbour, Vec<usize>)> {
    let read = |(pid, _): (Pid, u64)| {
        let leader = process::thread_stat(pid, pid).ok().filter(|_| pid.0 != std::process::id())?;
        let cpu = |stat: &Stat| stat.cpu.filter(|_| stat.state == 'R');
        let cpus = match leader.threads {
            ..=1 => Vec::from_iter(cpu(&leader)),
            _ => (process::threads(pid).ok()?.into_iter())
                .filter_map(|thread| cpu(&process::thread_stat(pid, thread).ok()?))
                .collect(),
        };
        let owner = (!cpus.is_empty()).then(|| owner(sampler, &leader))??;
        Some((Neighbour { comm: leader.comm, owner }, cpus))
    };
    process::list().unwrap_or_default().into_iter().filter_map(read).collect()
}

pub fn of_job(all: &[(Neighbour, Vec<usize>)], job: &JobKey, cpus: &[usize]) -> Vec<Neighbour> {
    let is_own =
        |neighbour: &Neighbour| matches!(&neighbour.owner, NeighbourOwner::Job(key) if key == job);
    let others = all.iter().filter(|(neighbour, _)| !is_own(neighbour));
    let threads = others.flat_map(|(neighbour, on)| on.iter().map(move |cpu| (neighbour, cpu)));
    let here = threads.filter(|(_, cpu)| cpus.contains(cpu));
    here.take(MAX_NEIGHBOURS).map(|(neighbour, _)| neighbour.clone()).collect()
}

fn owner(sampler: &Sampler, process: &Stat) -> Option<NeighbourOwner> {
    if process.is_kernel_thread() {
        return Some(NeighbourOwner::Kernel);
    }
    let pid = process.id.pid;
    let location = locate(&process::cgroup_file(pid).ok()?, sampler.roots, sampler.registry);
    Some(match (location.job, location.spared) {
        (Some(job), _) => NeighbourOwner::Job(job.key),
        (None, Some(spared @ (Spared::Service(_) | Spared::Container(_)))) => {
            NeighbourOwner::Service(spared.to_string())
        }
        (None, _) => NeighbourOwner::User {
            name: accounts::user_name(process::real_uid(pid).ok()?),
            lineage: sampler.descent.and_then(|map| map.get(process.id)),
        },
    })
}
