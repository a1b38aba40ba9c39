//! Which job each run id stands for. See [`JobKey::is_run_id`].
//!
//! The jobs' cgroups are kept under the names of their directories. Every other subject knows a job by
//! its id, whatever its directories are called, and so takes all the runs of a requeued job for one job.

use std::collections::BTreeMap;

use crate::domain::ids::{Pid, ProcessId};
use crate::domain::job::JobKey;

/// The latest run ids are kept after their directories have gone, since dying cgroups still bear them.
const KEPT: usize = 2048;
/// A supervisor joins its job and starts its first task within moments.
const MAX_SUPERVISORS: usize = 1024;

#[derive(Default)]
pub struct RunIds {
    /// Each run's job, and how many runs were known before it.
    jobs: BTreeMap<JobKey, (JobKey, usize)>,
    latest_runs: BTreeMap<JobKey, JobKey>,
    inserted: usize,
    /// The youngest supervisors, by their start.
    supervisors: BTreeMap<(u64, Pid), Sightings>,
}

/// Events tell these two in either order, and a short job is gone before any reading.
#[derive(Default)]
struct Sightings {
    /// The job that the supervisor's title names.
    job: Option<JobKey>,
    /// The run whose directory the supervisor has joined.
    run: Option<JobKey>,
}

impl RunIds {
    /// Gives the job whose directory has this name. That is the name itself, unless it is a known run id.
    pub fn job_of<'a>(&'a self, directory: &'a JobKey) -> &'a JobKey {
        self.jobs.get(directory).map_or(directory, |(job, _)| job)
    }

    /// The job's id, if the directory is named by a known run id.
    pub fn id_of(&self, directory: &JobKey) -> Option<String> {
        self.jobs.get(directory).map(|(job, _)| job.name.to_string())
    }

    pub fn latest_run(&self, job: &JobKey) -> Option<&JobKey> {
        self.latest_runs.get(job)
    }

    /// Like [`Self::job_of`], but an earlier run's directory says nothing of how the job is doing now.
    pub fn job_if_latest<'a>(&'a self, directory: &'a JobKey) -> &'a JobKey {
        let job = self.job_of(directory);
        if self.latest_run(job) == Some(directory) { job } else { directory }
    }

    /// A run keeps the job that it was first seen with, since a supervisor can be in another job's cgroup.
    pub fn insert(&mut self, run: &JobKey, job: JobKey, has_cgroups: impl Fn(&JobKey) -> bool) {
        if self.jobs.contains_key(run) {
            return;
        }
        self.latest_runs.insert(job.clone(), run.clone());
        self.jobs.insert(run.clone(), (job, self.inserted));
        self.inserted += 1;
        if self.inserted.is_multiple_of(KEPT) {
            let oldest = self.inserted - KEPT;
            self.jobs.retain(|run, (_, number)| *number >= oldest || has_cgroups(run));
            self.latest_runs.retain(|_, run| self.jobs.contains_key(run));
        }
    }

    pub fn remove(&mut self, run: &JobKey) {
        if let Some((job, _)) = self.jobs.remove(run)
            && self.latest_run(&job) == Some(run)
        {
            self.latest_runs.remove(&job);
        }
    }

    /// Takes the job that a supervisor's title names. Returns its run and its job, once both are known.
    pub fn on_title(&mut self, supervisor: ProcessId, job: &JobKey) -> Option<(JobKey, JobKey)> {
        let sightings = self.sightings(supervisor);
        sightings.job = Some(job.clone());
        sightings.both()
    }

    /// Takes the directory that a supervisor has moved itself to. Returns the same as [`Self::on_title`].
    pub fn on_join(&mut self, supervisor: ProcessId, run: &JobKey) -> Option<(JobKey, JobKey)> {
        let sightings = self.sightings(supervisor);
        sightings.run = Some(run.clone());
        sightings.both()
    }

    fn sightings(&mut self, supervisor: ProcessId) -> &mut Sightings {
        if self.supervisors.len() > MAX_SUPERVISORS {
            self.supervisors.pop_first();
        }
        self.supervisors.entry((supervisor.start_ticks, supervisor.pid)).or_default()
    }
}

impl Sightings {
    fn both(&self) -> Option<(JobKey, JobKey)> {
        let (run, job) = self.run.as_ref().zip(self.job.as_ref())?;
        (run.scheduler == job.scheduler && !job.is_run_id()).then(|| (run.clone(), job.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::job::JobName;
    use crate::testing::schedulers;

    #[test]
    fn the_table_is_bounded_and_keeps_each_run_that_has_cgroups() {
        let (scheduler, mut ids) = (schedulers().named("slurm").unwrap(), RunIds::default());
        let run = |id: u32| JobKey { scheduler, name: JobName::Text(format!("s{id}").into()) };
        for id in 0..10_000 {
            let job = JobKey { scheduler, name: JobName::Number(id) };
            ids.on_title(ProcessId { pid: Pid(id), start_ticks: id.into() }, &job);
            ids.insert(&run(id), job, |key| *key == run(0));
        }
        let known = [0, 1, 8000].map(|id| ids.id_of(&run(id)));
        assert_eq!(known, [Some("0".to_owned()), None, Some("8000".to_owned())]);
        assert!(ids.jobs.len().max(ids.latest_runs.len()) <= 2 * KEPT);
        assert!(ids.supervisors.len() <= MAX_SUPERVISORS + 1);
    }
}
