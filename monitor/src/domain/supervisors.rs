//! Which jobs have a supervisor or are listed by their daemon, according to one reading.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use super::ids::{Pid, ProcessId};
use super::job::{JobKey, JobName, decimal};
use super::scheduler::{Scheduler, SignOfLife};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Liveness {
    Supervised(Supervisor),
    /// The job runs with no supervisor of its own. The text is its driver's evidence for that.
    Active(String),
    Absent,
    Unknown(Doubt),
}

impl Liveness {
    /// Drops a doubt that only the supervisors of other jobs cause. An id that is no number drops none.
    pub fn given_id(self, id: &str) -> Self {
        let (Self::Unknown(Doubt::Unplaced { program, jobs, .. }), Some(id)) =
            (&self, decimal::<u32>(id.as_bytes()))
        else {
            return self;
        };
        match jobs.iter().find(|(job, _)| *job == id) {
            Some(&(_, pid)) => {
                Self::Unknown(Doubt::Unplaced { pid, program, jobs: vec![(id, pid)] })
            }
            None => Self::Absent,
        }
    }
}

/// A process that was proved to run a scheduler's supervisor program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Supervisor {
    pub process: ProcessId,
    /// The job that its title names, which need not be the one in whose cgroup it is.
    pub title: Option<JobName>,
}

/// Why a job can be called neither running nor ended.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Doubt {
    #[error("{0}")]
    ProcessesHidden(String),
    /// A process has the title of the job's supervisor, and its executable does not bear that out.
    #[error("process {pid} looks like its {program}, but {flaw}")]
    Unproved { pid: Pid, program: &'static str, flaw: String },
    #[error("{program} {pid} cannot be matched to a job, and may be this one's")]
    Unmatched { pid: Pid, program: &'static str },
    /// Supervisors are outside their cgroups, as they are while they start and end. `jobs` has the
    /// number of each one's job, which does not tell a directory that is named by a run id.
    #[error("{program} {pid} is in no job's cgroup, and may be this one's")]
    Unplaced { pid: Pid, program: &'static str, jobs: Vec<(u32, Pid)> },
    /// A process of the job descends from a live supervisor, whichever job that one claims.
    #[error("its process {pid} descends from {comm} {ancestor}")]
    SupervisorAncestor { pid: Pid, ancestor: Pid, comm: String },
    #[error("cannot read {what}: {error}")]
    Unreadable { what: String, error: String },
    /// The text names files whose filesystem gave no answer in time.
    #[error("cannot read {0}: the filesystem does not answer")]
    Hung(String),
    /// A reason that is particular to its scheduler.
    #[error("{0}")]
    Other(&'static str),
}

/// The jobs that a doubt applies to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DoubtScope {
    Job(JobKey),
    Scheduler(Scheduler),
    All,
}

/// What the daemon of a scheduler with `SignOfLife::Listing` says of this node's jobs.
#[derive(Clone, Debug)]
pub enum JobListing {
    Current(BTreeSet<JobName>),
    /// No daemon vouches for the listing, and it names no job.
    Idle(Doubt),
    /// No daemon vouches for the listing, and it may name a job.
    Doubtful(Doubt),
}

#[derive(Clone, Debug, Default)]
pub struct Supervisors {
    present: BTreeMap<JobKey, Vec<Supervisor>>,
    doubts: BTreeMap<DoubtScope, Doubt>,
    /// A supervisor that is in no job's cgroup, for each number that the title of one has.
    unplaced: BTreeMap<Scheduler, BTreeMap<u32, Pid>>,
    listings: BTreeMap<Scheduler, JobListing>,
}

impl Supervisors {
    pub fn add(&mut self, job: JobKey, supervisor: Supervisor) {
        self.present.entry(job).or_default().push(supervisor);
    }

    pub fn add_doubt(&mut self, scope: DoubtScope, doubt: Doubt) {
        self.doubts.entry(scope).or_insert(doubt);
    }

    pub fn add_unplaced(&mut self, scheduler: Scheduler, job: u32, supervisor: Pid) {
        self.unplaced.entry(scheduler).or_default().entry(job).or_insert(supervisor);
    }

    pub fn add_listing(&mut self, scheduler: Scheduler, listing: JobListing) {
        if let JobListing::Doubtful(doubt) = &listing {
            self.add_doubt(DoubtScope::Scheduler(scheduler), doubt.clone());
        }
        self.listings.insert(scheduler, listing);
    }

    pub fn of(&self, job: &JobKey) -> Liveness {
        if let SignOfLife::Listing { daemon, .. } = job.scheduler.life {
            return self.by_listing(job, daemon);
        }
        // The history knows a run by its oldest supervisor, which need not have the lowest pid.
        if let Some(supervisor) = self.all_of(job).iter().min_by_key(|one| one.process.start_ticks)
        {
            return Liveness::Supervised(supervisor.clone());
        }
        let scopes =
            [DoubtScope::All, DoubtScope::Job(job.clone()), DoubtScope::Scheduler(job.scheduler)];
        let doubt = scopes.iter().find_map(|scope| self.doubts.get(scope)).cloned();
        // This doubt comes last, so that `Liveness::given_id` drops no other with it.
        doubt.or_else(|| self.unplaced(job)).map_or(Liveness::Absent, Liveness::Unknown)
    }

    fn unplaced(&self, job: &JobKey) -> Option<Doubt> {
        let of_scheduler = self.unplaced.get(&job.scheduler)?;
        let (_, &pid) = of_scheduler.first_key_value()?;
        job.is_run_id().then(|| Doubt::Unplaced {
            pid,
            program: job.scheduler.supervisor(),
            jobs: of_scheduler.clone().into_iter().collect(),
        })
    }

    fn by_listing(&self, job: &JobKey, daemon: &str) -> Liveness {
        match (self.doubt_of_all(), self.listings.get(&job.scheduler)) {
            (Some(doubt), _) | (_, Some(JobListing::Idle(doubt) | JobListing::Doubtful(doubt))) => {
                Liveness::Unknown(doubt.clone())
            }
            (None, Some(JobListing::Current(jobs))) if jobs.contains(&job.name) => {
                Liveness::Active(format!("{daemon} lists it"))
            }
            (None, Some(JobListing::Current(_))) => Liveness::Absent,
            (None, None) => Liveness::Unknown(Doubt::Other("its scheduler's jobs were not listed")),
        }
    }

    /// Whether an answer about this node's users covers that scheduler's jobs.
    pub fn has_controller_for(&self, scheduler: Scheduler) -> bool {
        scheduler.has_controller()
            && !matches!(self.listings.get(&scheduler), Some(JobListing::Idle(_)))
    }

    pub fn shows_life(&self, job: &JobKey) -> bool {
        matches!(self.of(job), Liveness::Supervised(_) | Liveness::Active(_))
    }

    /// Leaves out the signs of life that an epilog itself causes: the supervisor that runs it, and
    /// its job's entry in a listing, which lasts until it is over.
    pub fn without(
        &self,
        supervisor: Option<ProcessId>,
        scheduler: Scheduler,
        id: Option<&str>,
    ) -> Cow<'_, Self> {
        if supervisor.is_none() && !self.listings.contains_key(&scheduler) {
            return Cow::Borrowed(self);
        }
        let mut others = self.clone();
        for all in others.present.values_mut() {
            all.retain(|one| Some(one.process) != supervisor);
        }
        if let Some(JobListing::Current(jobs)) = others.listings.get_mut(&scheduler) {
            jobs.retain(|job| Some(job.to_string().as_str()) != id);
        }
        Cow::Owned(others)
    }

    pub fn all_of(&self, job: &JobKey) -> &[Supervisor] {
        self.present.get(job).map_or(&[], Vec::as_slice)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&JobKey, &Supervisor)> {
        self.present.iter().flat_map(|(job, all)| all.iter().map(move |one| (job, one)))
    }

    /// The supervisor that is this process, whatever its job.
    pub fn find(&self, process: ProcessId) -> Option<&Supervisor> {
        self.present.values().flatten().find(|supervisor| supervisor.process == process)
    }

    /// Why some job may be alive unseen, if that is so. A supervisor that names its job by number
    /// hides none, though it may not be known which directory is its job's.
    pub fn any_doubt(&self) -> Option<&Doubt> {
        self.doubts.values().next()
    }

    /// Why nothing can be said of any job, if that is so.
    pub fn doubt_of_all(&self) -> Option<&Doubt> {
        self.doubts.get(&DoubtScope::All)
    }
}
