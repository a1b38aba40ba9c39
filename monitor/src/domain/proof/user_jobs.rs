//! The proof that a user has no job on this node. Such a job may be using an earlier job's orphan as
//! a server, or its files as input.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::domain::ids::{Pid, Time, Uid};
use crate::domain::job::JobKey;
use crate::domain::outcome::PossibleJob;
use crate::domain::processes::{ProcessEntry, ProcessTable, inherit};
use crate::domain::supervisors::Doubt;

/// The running and unknown jobs on this node, and what is known of whose they are.
#[derive(Default)]
pub struct PresentJobs {
    jobs: BTreeMap<JobKey, PresentJob>,
    /// The job of each run id that has a supervisor, by which messages name it.
    runs: BTreeMap<JobKey, JobKey>,
    /// Why there may be a job that is missing here.
    doubt: Option<Doubt>,
}

#[derive(Default)]
struct PresentJob {
    /// Each user whom the job runs as, with a process that shows it.
    users: BTreeMap<Uid, Option<Pid>>,
    /// Whether an answer about this node's users covers the job's scheduler.
    has_controller: bool,
    /// A time by which the job was here, going by its oldest process.
    here_by: Option<Time>,
}

/// What the controllers have said of the user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ControllersWord {
    /// They will not be asked.
    NotAsked,
    /// They will be asked before anything is done, so the jobs that they would list are left to them.
    ToBeAsked,
    /// They were asked at this time, and listed no job of the user.
    NoJob(Time),
    ListsJob,
}

impl From<Option<Time>> for ControllersWord {
    fn from(unlisted: Option<Time>) -> Self {
        unlisted.map_or(Self::NotAsked, Self::NoJob)
    }
}

impl PresentJobs {
    /// Finds each job that has a supervisor, or a process in its cgroups. `trusted` are root and the
    /// schedulers' accounts.
    pub fn in_table(table: &ProcessTable, trusted: &BTreeSet<Uid>) -> Self {
        let running = table.running.iter();
        let runs = running.filter_map(|(run, job)| Some((run.clone(), run.job_of_run(&job.id)?)));
        let doubt = table.supervisors.any_doubt().cloned();
        let mut present = Self { jobs: BTreeMap::new(), runs: runs.collect(), doubt };
        let jobs = inherit(&table.entries, |entry| entry.job().cloned());
        for (entry, job) in table.entries.iter().zip(jobs) {
            if let Some(job) = job {
                present.add_process(&job, entry, table, trusted);
            }
        }
        present
    }

    /// Adds a job of which no process may be known.
    pub fn add_job(&mut self, key: &JobKey, table: &ProcessTable) {
        self.jobs.entry(key.clone()).or_default().has_controller =
            table.supervisors.has_controller_for(key.scheduler);
    }

    pub fn add_process(
        &mut self,
        key: &JobKey,
        entry: &ProcessEntry,
        table: &ProcessTable,
        trusted: &BTreeSet<Uid>,
    ) {
        let job = self.jobs.entry(key.clone()).or_default();
        job.has_controller = table.supervisors.has_controller_for(key.scheduler);
        let process = &entry.process;
        let started_by =
            Time(table.finished.0.saturating_sub(Duration::from_secs(process.age_seconds)));
        job.here_by = Some(job.here_by.map_or(started_by, |other| other.min(started_by)));
        // A process of the scheduler's own does not tell whose job it works in.
        if !trusted.contains(&process.uid) && key.scheduler.cgroup_owner != Some(process.uid) {
            job.users.entry(process.uid).or_insert(Some(process.id.pid));
        }
        if let Some(cgroups_user) = entry.location.job.as_ref().and_then(|job| job.user) {
            job.users.entry(cgroups_user).or_insert(Some(process.id.pid));
        }
    }

    /// Notes that a job was seen to start a task as this user.
    pub fn add_user(&mut self, key: &JobKey, user: Uid) {
        self.jobs.entry(key.clone()).or_default().users.entry(user).or_default();
    }

    /// Each user who is known to have a job.
    pub fn users(&self) -> BTreeSet<Uid> {
        self.jobs.values().flat_map(|job| job.users.keys().copied()).collect()
    }

    fn by_id(&self, key: &JobKey) -> JobKey {
        self.runs.get(key).unwrap_or(key).clone()
    }

    /// Fails if one of the jobs is known to be the user's. The job `except` does not count.
    pub fn check_none_is_known_to_be_of(
        &self,
        user: Uid,
        except: Option<&JobKey>,
    ) -> Result<(), PossibleJob> {
        for (key, job) in &self.jobs {
            if let Some(&process) = job.users.get(&user)
                && Some(key) != except
            {
                return Err(PossibleJob::Own { job: self.by_id(key), process });
            }
        }
        Ok(())
    }

    /// Succeeds only if every job but `except` is known to be another user's.
    pub fn check_user_has_none(
        &self,
        user: Uid,
        except: Option<&JobKey>,
        word: ControllersWord,
    ) -> Result<(), PossibleJob> {
        self.check_none_is_known_to_be_of(user, except)?;
        for (key, job) in &self.jobs {
            // A job that has started no task yet may be anyone's, unless a controller vouches for it.
            let is_vouched_for = job.has_controller
                && match word {
                    ControllersWord::NotAsked => false,
                    ControllersWord::ToBeAsked | ControllersWord::ListsJob => true,
                    ControllersWord::NoJob(asked) => job.here_by.is_none_or(|here| here < asked),
                };
            if job.users.is_empty() && !is_vouched_for && Some(key) != except {
                return Err(PossibleJob::Anonymous(self.by_id(key)));
            }
        }
        match &self.doubt {
            Some(doubt) => Err(PossibleJob::Unseen(doubt.clone())),
            None if word == ControllersWord::ListsJob => Err(PossibleJob::Listed),
            None => Ok(()),
        }
    }
}
