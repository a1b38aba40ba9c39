//! Tells whether one process is a supervisor, and proves that it is what it claims.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use crate::domain::ids::ProcessId;
use crate::domain::job::{JobKey, JobName};
use crate::domain::scheduler::Scheduler;
use crate::domain::supervisors::{Doubt, DoubtScope, Supervisor, Supervisors};
use crate::domain::text::Printable;
use crate::kernel::process::Stat;
use crate::kernel::title::{self, Wait};
use crate::kernel::{OrGone, process};
use crate::scheduler::{Claim, Registry};

/// A process this young may still be on its way through wrappers to a supervisor's program.
const YOUNG: Duration = Duration::from_secs(5);

pub enum Identity {
    KernelThread,
    /// Its real uid is neither root's nor a scheduler's.
    Untrusted,
    /// It will not become a supervisor in the ordinary course of things.
    Settled,
    /// The same, until it calls `exec` for the first time.
    Forked,
    /// It has not been read, or may be about to become a supervisor.
    Unsettled,
    Candidate(Box<Candidate>),
}

/// A process that claims to be a supervisor.
pub struct Candidate {
    pub process: ProcessId,
    /// It will not become another job's in the ordinary course of things.
    pub settled: bool,
    scheduler: Scheduler,
    claim: Claim,
    /// Why its executable does not bear the claim out.
    flaw: Option<String>,
    /// The job whose cgroup it sits in.
    in_job: Option<JobName>,
}

pub fn identify(stat: &Stat, registry: &Registry, wait: Wait) -> io::Result<Identity> {
    let pid = stat.id.pid;
    if stat.is_kernel_thread() {
        return Ok(Identity::KernelThread);
    } else if pid.0 == std::process::id() {
        return Ok(Identity::Settled);
    }
    let uid = process::real_uid(pid)?;
    if !registry.may_supervise(uid) {
        return Ok(Identity::Untrusted);
    }
    let Some(arguments) = title::arguments(stat.id, wait)? else {
        let stuck = Candidate::stuck(stat, registry).map(Box::new);
        return Ok(stuck.map_or(Identity::Unsettled, Identity::Candidate));
    };
    let is_young = stat.age() <= YOUNG;
    let claim = registry.iter().find_map(|scheduler| {
        Some((scheduler, registry.driver(scheduler).supervisor_processes()?.claim(&arguments)?))
    });
    let Some((scheduler, claim)) = claim else {
        let is_in_exec = arguments.iter().all(Vec::is_empty) && !stat.is_exiting();
        let is_untitled = registry.iter().any(|one| one.is_supervisor(stat.comm.as_bytes()));
        return Ok(match stat.has_not_executed() {
            _ if is_young || is_in_exec || is_untitled => Identity::Unsettled,
            true => Identity::Forked,
            false => Identity::Settled,
        });
    };
    if claim == Claim::NoJob {
        return Ok(if is_young { Identity::Unsettled } else { Identity::Settled });
    }

    let flaw = match process::executable(pid).or_gone() {
        _ if !registry.trusted.contains(&uid) => {
            Some("a name in `scheduler_accounts` cannot be looked up".to_owned())
        }
        Ok(Some(path)) => {
            let name = path.file_name().unwrap_or_default().as_encoded_bytes();
            let shown = Printable(path.as_os_str().as_encoded_bytes());
            (!scheduler.is_supervisor(name)).then(|| format!("it runs {shown}"))
        }
        Ok(None) => Some("it is exiting".to_owned()),
        Err(error) => Some(format!("its executable cannot be read: {error}")),
    };
    let cgroups = process::cgroups(pid)?;
    let mut jobs = cgroups.iter().filter_map(|line| registry.job_of(&line.cgroup.path));
    let in_job = jobs.find(|dir| dir.key.scheduler == scheduler).map(|dir| dir.key.name);
    let settled = flaw.is_none() && !is_young;
    let candidate = Candidate { process: stat.id, settled, scheduler, claim, flaw, in_job };
    Ok(Identity::Candidate(Box::new(candidate)))
}

impl Candidate {
    /// With no title to go by, a process with a supervisor's name or program may be any job's.
    fn stuck(stat: &Stat, registry: &Registry) -> Option<Self> {
        let program = process::executable(stat.id.pid).unwrap_or_default();
        let names =
            [stat.comm.as_bytes(), program.file_name().unwrap_or_default().as_encoded_bytes()];
        let scheduler =
            registry.iter().find(|one| names.iter().any(|name| one.is_supervisor(name)))?;
        Some(Self {
            process: stat.id,
            settled: false,
            scheduler,
            claim: Claim::Unreadable,
            flaw: None,
            in_job: None,
        })
    }

    pub fn record_into(&self, supervisors: &mut Supervisors, registry: &Registry) {
        let Self { process, scheduler, claim, flaw, in_job, settled: _ } = self;
        let (pid, program) = (process.pid, scheduler.supervisor());
        let title = match claim {
            Claim::Supervises(job) => Some(job),
            Claim::Unreadable | Claim::NoJob => None,
        };
        for name in BTreeSet::from_iter(title.into_iter().chain(in_job)) {
            let job = JobKey { scheduler: *scheduler, name: name.clone() };
            match flaw.clone() {
                None => {
                    supervisors.add(job, Supervisor { process: *process, title: title.cloned() })
                }
                Some(flaw) => supervisors
                    .add_doubt(DoubtScope::Job(job), Doubt::Unproved { pid, program, flaw }),
            }
        }
        if let (Some(&JobName::Number(job)), None) = (title, in_job) {
            supervisors.add_unplaced(*scheduler, job, pid);
        }
        let processes = registry.driver(*scheduler).supervisor_processes();
        if let Some(scope) =
            processes.and_then(|all| all.doubt(*scheduler, claim, in_job.is_some()))
        {
            supervisors.add_doubt(scope, Doubt::Unmatched { pid, program });
        }
    }
}
