//! Lists the processes that outlive SIGKILL, and adds them to a job's history.

use std::cell::LazyCell;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::config::Config;
use crate::domain::evidence::UnkillableProcess;
use crate::domain::history::{Entry, Fact, StuckProcess, StuckProcesses, When};
use crate::domain::job::JobKey;
use crate::kernel::visibility::hidden_processes;
use crate::kernel::{mounts, now};
use crate::observe::processes::{Unkillable, find_unkillable};
use crate::scheduler::supervisors::SupervisorCache;

/// In one entry of the history.
const MAX_RECORDED: usize = 16;

/// `record` is the Slurm job whose history gets all but those in another job's cgroups, and `run_id` is
/// its SLUID.
pub fn list(
    config: &Config,
    record: Option<u32>,
    run_id: Option<&str>,
) -> Result<Vec<UnkillableProcess>> {
    if let Some(reason) = hidden_processes() {
        bail!("{reason}; run on the host, as root");
    }
    let (registry, record) = (Arc::new(config.registry()), record.map(|id| id.to_string()));
    let supervisors = LazyCell::new(|| SupervisorCache::new(&registry).update());
    let id_of = |job: &JobKey| {
        let name = job.name.to_string();
        if !job.is_run_id() {
            name
        } else if let Some(id) = record.as_ref().filter(|_| run_id == Some(&name)) {
            id.clone()
        } else {
            let title = supervisors.all_of(job).iter().find_map(|one| one.title.as_ref());
            title.map_or(name, ToString::to_string)
        }
    };

    let (mut all, mut recorded) = (Vec::new(), Vec::new());
    let roots = mounts::discover(&config.cgroup_roots)?;
    for Unkillable { process, job, stack } in find_unkillable(&roots, &registry)? {
        let id = job.as_ref().map(id_of);
        // A directory whose job id is not known may be this job's, unless this job's SLUID is known.
        let is_anothers = |id: &String| {
            Some(id) != record.as_ref() && (run_id.is_some() || id.parse::<u32>().is_ok())
        };
        let is_recorded = !id.as_ref().is_some_and(is_anothers) && recorded.len() < MAX_RECORDED;
        let scheduler = job.map(|job| job.scheduler.name.to_owned());
        let one = UnkillableProcess { process, scheduler, job: id, stack };
        if is_recorded {
            recorded.push(StuckProcess { uid: one.process.uid, description: one.to_string() });
        }
        all.push(one);
    }
    if let Some(job) = record.clone() {
        let fact = Fact::Unkillable(StuckProcesses { processes: recorded });
        let entry = Entry { scheduler: "slurm".to_owned(), job, fact };
        config.history_file().append(&[(When::At(now()), entry)])?;
    }
    Ok(all)
}
