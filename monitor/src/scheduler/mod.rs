//! A folder for each scheduler, with its `Rules` and its [`Driver`], and what those share.

pub mod checks;
pub mod command;
mod daemons;
pub mod htcondor;
#[cfg(test)]
mod layout_tests;
pub mod pbs;
pub mod site;
pub mod slurm;
pub mod supervisors;
#[cfg(test)]
pub mod toy;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Deref;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use self::checks::Checker;

use crate::domain::controller::{ControllerAnswer, ControllerQuery};
use crate::domain::devices::ScheduledDevices;
use crate::domain::epilog::{Caller, Epilog, Reach, UnseenJobs};
use crate::domain::evidence::Tree;
use crate::domain::ids::{Pid, ProcessId, Time, Uid};
use crate::domain::job::{JobKey, JobName};
use crate::domain::outcome::Refusal;
use crate::domain::path::CgroupPath;
use crate::domain::placement::Limits;
use crate::domain::proof::job_end::{check_epilog, check_no_life};
use crate::domain::roots::{CgroupRef, Root, Roots};
use crate::domain::scheduler::{Naming, ProofOfEnd, Rules, Scheduler, Schedulers};
use crate::domain::supervisors::{DoubtScope, JobListing, Liveness, Supervisor, Supervisors};
use crate::domain::usage::JobPart;
use crate::kernel::accounts::UserName;
use crate::kernel::dir::Dir;
use crate::kernel::process;

/// The part of a scheduler that does I/O. Nothing has a default, so that the compiler asks each
/// scheduler about each new method.
pub trait Driver: Send + Sync {
    fn rules(&self) -> &'static Rules;

    /// The account that its daemons may run as, besides root.
    fn account(&self) -> Option<&'static str>;

    /// An administrator who restarts one of these from inside a job leaves it in that job's cgroups.
    fn daemons(&self) -> &'static [&'static str];

    /// `None` if each of its jobs does not have processes of its own that supervise it.
    fn supervisor_processes(&self) -> Option<&dyn SupervisorProcesses>;

    /// `None` unless its sign of life is `SignOfLife::Listing`. It may be called inside a lock.
    fn listing(&self) -> Option<JobListing>;

    /// The path of the file that its layout names in `Locking::File`.
    fn lock_file(&self, name: &str) -> Result<PathBuf>;

    /// It may be called inside the scheduler's lock, so it must not wait. `trees` may be empty.
    fn liveness(&self, job: &JobKey, trees: &[Tree], node: (&Roots, &Supervisors)) -> JobLife;

    /// `None` unless its proof of an end is `ProofOfEnd::Controller`.
    fn controller(&self) -> Option<&dyn Controller>;

    /// The devices that it hands out to jobs. `daemons` includes each of its own that runs.
    fn devices(&self, daemons: &[Pid], trusted: &BTreeSet<Uid>) -> ScheduledDevices;

    /// Fails only if a config file that the user named cannot be read.
    fn check_settings(&self, checker: &mut Checker) -> Result<()>;
}

/// The central daemon, such as slurmctld, of a scheduler with `ProofOfEnd::Controller`.
pub trait Controller {
    /// The least time between two queries.
    fn ask_interval(&self) -> Duration;

    /// Answers all of the query's questions, with as few commands as it can.
    fn ask(&self, query: ControllerQuery, trusted: &BTreeSet<Uid>) -> ControllerAnswer;

    /// For an epilog: whether a user can hold another allocation here that has no process.
    fn unseen_jobs(&self, trusted: &BTreeSet<Uid>) -> UnseenJobs;

    /// Fails unless the caller is part of the epilog that it runs for the job with this id.
    /// `None` if none of its jobs has such an id.
    fn prove_epilog(
        &self,
        id: &str,
        caller: Pid,
        trusted: &BTreeSet<Uid>,
    ) -> Option<Result<Caller>>;
}

/// For a scheduler with `SignOfLife::Supervisor`.
pub trait SupervisorProcesses {
    /// `None` if these are not the arguments of one of its supervisors.
    fn claim(&self, arguments: &[Vec<u8>]) -> Option<Claim>;

    /// The jobs that a supervisor may belong to, besides the one that it names and the one in whose
    /// cgroup it is.
    fn doubt(&self, scheduler: Scheduler, claim: &Claim, in_job: bool) -> Option<DoubtScope>;

    /// The id that the scheduler's commands show, if the job's name is not that.
    fn job_id(&self, job: &JobName, supervisor: &Supervisor) -> Option<String>;

    /// The job's id as a task of an array, going by the environment of one of its processes.
    fn array_id(&self, id: &str, environment: &[Vec<u8>]) -> Option<String>;

    /// At most `limit` of the steps and tasks that have a cgroup below this top of a job.
    fn parts(&self, top: &Dir, limit: usize) -> Vec<(JobPart, Dir)>;

    /// Where a task belongs that has no relative left in its job. `supervisor_cgroup` is the
    /// deepest cgroup in the job of the supervisor that it descends from.
    fn task_cgroup(
        &self,
        roots: &Roots,
        trees: &[Tree],
        supervisor_cgroup: Option<CgroupRef>,
    ) -> Option<CgroupPath>;

    /// Asks what limits it gives this job. `None` if it cannot be asked.
    fn limits(&self, job: &JobName, supervisor: ProcessId) -> Option<Result<JobLimits>>;
}

/// Gives the limits of a job's top cgroup in each hierarchy.
pub type JobLimits = Box<dyn Fn(&Root) -> Result<Limits>>;

/// A job that must show no sign of life.
#[derive(Clone, Copy)]
pub struct LifeCheck<'a> {
    pub job: &'a JobKey,
    /// The id that its scheduler's commands show, or else the name of its directory.
    pub id: &'a str,
    /// For a job in a slot that may have a later job by now, the supervisor that it had.
    pub own_supervisor: Option<ProcessId>,
    pub trees: &'a [Tree],
    /// The call that the check is made for, which must not be over.
    pub epilog: Option<&'a Epilog>,
}

pub struct JobLife {
    pub liveness: Liveness,
    /// When its own scheduler began to kill it.
    pub killed: Option<Time>,
}

impl From<Liveness> for JobLife {
    fn from(liveness: Liveness) -> Self {
        Self { liveness, killed: None }
    }
}

/// What a process's arguments say that it is. Users can forge these, so they prove nothing alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Claim {
    Supervises(JobName),
    /// It runs a supervisor's program, and supervises no job that has a cgroup of ours to judge.
    NoJob,
    /// It is a supervisor, of a job that we cannot make out.
    Unreadable,
}

/// The driver of each scheduler. It dereferences to their rules.
pub struct Registry {
    drivers: Vec<Box<dyn Driver>>,
    schedulers: Schedulers,
    /// Root, and the schedulers' accounts.
    pub trusted: BTreeSet<Uid>,
    /// Whether a scheduler's account could not be looked up, and so is missing from `trusted`.
    has_unknown_account: bool,
    cgroup_owners: Vec<BTreeSet<Uid>>,
}

impl Registry {
    pub fn new(drivers: Vec<Box<dyn Driver>>, accounts: &[UserName]) -> Self {
        let has_unknown_account = accounts.iter().any(|account| account.0.is_unknown());
        let trusted = || accounts.iter().filter_map(UserName::uid).chain([Uid::ROOT]);
        let schedulers: Schedulers = drivers.iter().map(|driver| driver.rules()).collect();
        let owners = schedulers.iter().map(|one| trusted().chain(one.cgroup_owner).collect());
        let cgroup_owners = owners.collect();
        let trusted = trusted().collect();
        Self { cgroup_owners, trusted, has_unknown_account, schedulers, drivers }
    }

    /// Whether a process with this uid could be a supervisor.
    fn may_supervise(&self, uid: Uid) -> bool {
        self.has_unknown_account || self.trusted.contains(&uid)
    }

    /// The accounts whose directories may hold the scheduler's jobs.
    pub fn cgroup_owners(&self, scheduler: Scheduler) -> &BTreeSet<Uid> {
        &self.cgroup_owners[scheduler.index]
    }

    pub fn driver(&self, scheduler: Scheduler) -> &dyn Driver {
        self.drivers[scheduler.index].as_ref()
    }

    /// The job of a proved supervisor that runs this program with these arguments.
    pub fn job_of_supervisor(&self, program: &[u8], arguments: &[Vec<u8>]) -> Option<JobKey> {
        let scheduler = self.iter().find(|one| one.is_supervisor(program))?;
        match self.driver(scheduler).supervisor_processes()?.claim(arguments)? {
            Claim::Supervises(name) => Some(JobKey { scheduler, name }),
            Claim::NoJob | Claim::Unreadable => None,
        }
    }

    /// Gives the proof in `domain` what the job's driver says of its life.
    pub fn check_no_life(
        &self,
        check: LifeCheck,
        roots: &Roots,
        supervisors: &Supervisors,
    ) -> Result<(), Refusal> {
        let LifeCheck { job, id, own_supervisor, trees, epilog } = check;
        let supervisors = match epilog {
            Some(epilog) => {
                check_epilog(epilog, process::has_ended, crate::kernel::now())?;
                supervisors.without(
                    epilog.caller.supervisor,
                    epilog.scheduler,
                    epilog.job_id.as_deref(),
                )
            }
            None => Cow::Borrowed(supervisors),
        };
        let liveness =
            self.driver(job.scheduler).liveness(job, trees, (roots, &supervisors)).liveness;
        check_no_life(job.scheduler, liveness.given_id(id), own_supervisor, &supervisors)
    }

    /// Finds the scheduler whose epilog the caller is part of.
    pub fn prove_epilog(&self, id: &str, caller: Pid) -> Result<(Scheduler, Caller)> {
        let prove = |one: Scheduler| {
            let proof = self.driver(one).controller()?.prove_epilog(id, caller, &self.trusted)?;
            Some(proof.map(|proof| (one, proof)))
        };
        let first_proof = self.iter().filter_map(prove).reduce(Result::or);
        first_proof.unwrap_or_else(|| bail!("no scheduler here runs an epilog"))
    }

    /// Finds the slot's supervisor that runs the caller as a hook. A hook runs as the job's user,
    /// who could forge such a call, so no repair may rest on it.
    pub fn find_hook(&self, pid: Pid, supervisors: &Supervisors) -> Result<(Scheduler, Caller)> {
        let process = process::stat(pid)?.id;
        let in_job =
            process::cgroups(pid)?.iter().any(|line| self.job_of(&line.cgroup.path).is_some());
        let found = process::ancestors(pid).flatten().filter(|_| !in_job).find_map(|ancestor| {
            supervisors.iter().find(|(job, one)| {
                one.process == ancestor.id
                    && job.scheduler.naming == Naming::Slot
                    && matches!(job.scheduler.end, ProofOfEnd::Inspection)
            })
        });
        let (job, supervisor) = found.context("the caller is not a hook that runs before a job")?;
        let caller = Caller {
            process,
            user: None,
            run_id: None,
            runner: None,
            node: String::new(),
            supervisor: Some(supervisor.process),
            own_cgroup: None,
            reach: Reach::Files,
        };
        Ok((job.scheduler, caller))
    }

    /// Takes a program's name, to which a distribution may have added: Debian has `slurmd-wlm`.
    pub fn is_daemon(&self, name: &[u8]) -> bool {
        let mut daemons = self.drivers.iter().flat_map(|driver| driver.daemons());
        daemons.any(|daemon| name.starts_with(daemon.as_bytes()))
    }
}

impl Deref for Registry {
    type Target = Schedulers;

    fn deref(&self) -> &Schedulers {
        &self.schedulers
    }
}
