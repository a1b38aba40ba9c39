//! Which jobs have a supervisor, according to one reading of /proc.

use std::collections::BTreeMap;

use super::ids::ProcessId;
use super::job::{JobKey, Scheduler};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Supervision {
    Present(Supervisor),
    /// Our own allocator holds the job, for this reason.
    Held(String),
    Absent,
    /// Why neither can be said.
    Doubtful(String),
}

/// A process that was proved to be a slurmstepd or a condor_starter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Supervisor {
    pub process: ProcessId,
    /// The scheduler's id for the job, where the directory's name does not give it.
    pub label: Option<String>,
}

/// The jobs that a doubt falls on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Job(JobKey),
    Sluids,
    Scheduler(Scheduler),
    All,
}

#[derive(Clone, Debug, Default)]
pub struct Supervisors {
    present: BTreeMap<JobKey, Vec<Supervisor>>,
    doubts: BTreeMap<Reach, String>,
}

impl Supervisors {
    pub fn add(&mut self, job: JobKey, supervisor: Supervisor) {
        self.present.entry(job).or_default().push(supervisor);
    }

    pub fn doubt(&mut self, reach: Reach, reason: String) {
        self.doubts.entry(reach).or_insert(reason);
    }

    pub fn of(&self, job: &JobKey) -> Supervision {
        if let Some(supervisor) = self.all_of(job).first() {
            return Supervision::Present(supervisor.clone());
        }
        let sluids = matches!(job, JobKey::Sluid(_)).then_some(Reach::Sluids);
        let reaches = [Reach::All, Reach::Job(job.clone()), Reach::Scheduler(job.scheduler())];
        match reaches.iter().chain(&sluids).find_map(|reach| self.doubts.get(reach)) {
            Some(reason) => Supervision::Doubtful(reason.clone()),
            None => Supervision::Absent,
        }
    }

    pub fn all_of(&self, job: &JobKey) -> &[Supervisor] {
        self.present.get(job).map_or(&[], Vec::as_slice)
    }

    /// The supervisor that is this process, whatever its job.
    pub fn find(&self, process: ProcessId) -> Option<&Supervisor> {
        self.present.values().flatten().find(|supervisor| supervisor.process == process)
    }

    /// Why nothing at all can be said, if that is so.
    pub fn blindness(&self) -> Option<&String> {
        self.doubts.get(&Reach::All)
    }
}
