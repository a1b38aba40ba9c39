//! Calls the roll of supervisors: finds each in /proc, and proves that it is what it claims.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::time::Duration;

use super::{Claim, htcondor, slurm};
use crate::domain::ids::{Pid, ProcessId, Uid};
use crate::domain::job::{JobKey, Scheduler};
use crate::domain::layout::job_of;
use crate::domain::supervisors::{Reach, Supervisor, Supervisors};
use crate::domain::text::Escaped;
use crate::kernel::process::Stat;
use crate::kernel::title::{self, Wait};
use crate::kernel::{OrGone, process};

/// A process this young may still be on its way through wrappers to a supervisor's program.
const YOUNG: Duration = Duration::from_secs(5);

/// Remembers what it has read, so that [`Self::update`] is quick enough to run inside a lock.
pub struct Roll {
    trusted: BTreeSet<Uid>,
    known: HashMap<Pid, Entry>,
    /// The kernel's count of forks just before `known` was listed.
    forks: Option<u64>,
}

#[derive(Default)]
struct Entry {
    inode: u64,
    /// It will not become a supervisor, or another job's, in the ordinary course of things.
    settled: bool,
    candidate: Option<Candidate>,
    kernel_thread: bool,
    exiting: bool,
}

struct Candidate {
    process: ProcessId,
    scheduler: Scheduler,
    claim: Claim,
    /// Why its executable does not bear the claim out.
    flaw: Option<String>,
    /// The job whose cgroup it sits in.
    seat: Option<JobKey>,
}

impl Roll {
    pub fn new(trusted: &BTreeSet<Uid>) -> Self {
        Self { trusted: trusted.clone(), known: HashMap::new(), forks: None }
    }

    /// Reads every process afresh.
    pub fn call(&mut self) -> Supervisors {
        self.known.clear();
        self.forks = None;
        self.update()
    }

    /// Reads only the supervisors, and the processes that are new or unsettled.
    pub fn update(&mut self) -> Supervisors {
        let refreshed = self.refresh(Wait::UntilStuck);
        self.conclude(refreshed)
    }

    /// For a caller that holds a scheduler's lock. `None` if a process would keep it waiting.
    pub fn try_update(&mut self) -> Option<Supervisors> {
        match self.refresh(Wait::Never) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            refreshed => Some(self.conclude(refreshed)),
        }
    }

    /// Every process that is not known to be a kernel thread.
    pub fn user_processes(&mut self) -> io::Result<Vec<Pid>> {
        self.relist()?;
        Ok(self
            .known
            .iter()
            .filter(|(_, entry)| !entry.kernel_thread)
            .map(|(pid, _)| *pid)
            .collect())
    }

    /// The processes that had begun to exit when they were last read.
    pub fn exiting(&self) -> impl Iterator<Item = Pid> {
        self.known.iter().filter(|(_, entry)| entry.exiting).map(|(pid, _)| *pid)
    }

    fn conclude(&self, refreshed: io::Result<()>) -> Supervisors {
        let mut supervisors = Supervisors::default();
        let unreadable = |error| format!("cannot read /proc: {error}");
        if let Some(reason) = process::blindness().or_else(|| refreshed.err().map(unreadable)) {
            supervisors.doubt(Reach::All, reason);
            return supervisors;
        }
        let mut candidates: Vec<_> =
            self.known.values().flat_map(|entry| &entry.candidate).collect();
        candidates.sort_by_key(|candidate| (candidate.process.start_ticks, candidate.process.pid));
        candidates.iter().for_each(|candidate| candidate.testify(&mut supervisors));
        supervisors
    }

    /// Lists the processes again, if any has started since the last time. It reads none of them.
    pub fn relist(&mut self) -> io::Result<()> {
        let forks = Some(process::forks()?);
        if self.forks != forks {
            let (listed, mut before) = (process::list()?, std::mem::take(&mut self.known));
            let entry = |(pid, inode)| {
                let old = before.remove(&pid).filter(|entry| entry.inode == inode);
                (pid, old.unwrap_or(Entry { inode, ..Entry::default() }))
            };
            (self.known, self.forks) = (listed.into_iter().map(entry).collect(), forks);
        }
        Ok(())
    }

    fn refresh(&mut self, wait: Wait) -> io::Result<()> {
        self.relist()?;
        let outdated = self.known.iter().filter(|(_, entry)| {
            let has_ended = |found: &Candidate| process::has_ended(found.process);
            !entry.settled || entry.candidate.as_ref().is_some_and(has_ended)
        });
        for (pid, inode) in Vec::from_iter(outdated.map(|(&pid, entry)| (pid, entry.inode))) {
            match self.read(pid, inode, wait).or_gone()? {
                Some(entry) => self.known.insert(pid, entry),
                None => self.known.remove(&pid),
            };
        }
        Ok(())
    }

    fn read(&self, pid: Pid, inode: u64, wait: Wait) -> io::Result<Entry> {
        let stat = process::stat(pid)?;
        let (kernel_thread, exiting) = (stat.is_kernel_thread(), stat.is_exiting());
        let entry =
            |settled, candidate| Ok(Entry { inode, settled, candidate, kernel_thread, exiting });
        if kernel_thread || !self.trusted.contains(&process::real_uid(pid)?) {
            return entry(true, None);
        }
        let Some(arguments) = title::arguments(stat.id, wait)? else {
            return entry(false, Candidate::stuck(&stat));
        };
        let claim = (slurm::claim(&arguments).map(|claim| (Scheduler::Slurm, claim)))
            .or_else(|| htcondor::claim(&arguments).map(|claim| (Scheduler::Htcondor, claim)));
        let Some((scheduler, claim)) = claim else {
            let untitled = stat.comm.starts_with(Scheduler::Slurm.supervisor());
            let settled = stat.age() > YOUNG && !stat.has_not_executed() && !untitled;
            return entry(settled, None);
        };
        if claim == Claim::Nothing {
            return entry(stat.age() > YOUNG, None);
        }

        let flaw = match process::executable(pid).or_gone() {
            Ok(Some(path)) => {
                let name = path.file_name().unwrap_or_default().as_encoded_bytes();
                let shown = Escaped(path.as_os_str().as_encoded_bytes());
                (!name.starts_with(scheduler.supervisor().as_bytes()))
                    .then(|| format!("it runs {shown}"))
            }
            Ok(None) => Some("it is exiting".to_owned()),
            Err(error) => Some(format!("its executable cannot be read: {error}")),
        };
        let seats = process::cgroups(pid)?.into_iter().filter_map(|line| job_of(&line.place.path));
        let seat = seats.map(|dir| dir.key).find(|key| key.scheduler() == scheduler);
        let settled = flaw.is_none() && stat.age() > YOUNG;
        let candidate = Some(Candidate { process: stat.id, scheduler, claim, flaw, seat });
        entry(settled, candidate)
    }
}

impl Candidate {
    /// With no title to go by, a process with a supervisor's name or program may be any job's.
    fn stuck(stat: &Stat) -> Option<Self> {
        let program = process::executable(stat.id.pid).unwrap_or_default();
        let names =
            [stat.comm.as_bytes(), program.file_name().unwrap_or_default().as_encoded_bytes()];
        let scheduler = [Scheduler::Slurm, Scheduler::Htcondor].into_iter().find(|scheduler| {
            names.iter().any(|name| name.starts_with(scheduler.supervisor().as_bytes()))
        })?;
        Some(Self { process: stat.id, scheduler, claim: Claim::Unreadable, flaw: None, seat: None })
    }

    fn testify(&self, supervisors: &mut Supervisors) {
        let (pid, program) = (self.process.pid, self.scheduler.supervisor());
        let named = match &self.claim {
            Claim::Supervises(job) => Some(job),
            Claim::Unreadable | Claim::Nothing => None,
        };
        for job in BTreeSet::from_iter(named.into_iter().chain(&self.seat)).into_iter().cloned() {
            // A stepd can sit in another job's cgroup, whose number its title must not replace.
            let label = match (&job, named) {
                (JobKey::Sluid(_), Some(JobKey::Slurm(id))) => Some(id.to_string()),
                _ => None,
            };
            match &self.flaw {
                None => supervisors.add(job, Supervisor { process: self.process, label }),
                Some(flaw) => {
                    let reason = format!("process {pid} looks like its {program}, but {flaw}");
                    supervisors.doubt(Reach::Job(job), reason);
                }
            }
        }

        // A starting or ending stepd sits outside its job. Its title has the job id or the SLUID,
        // and so cannot be matched to a directory that is named by the other.
        let reach = match (&self.claim, &self.seat) {
            (Claim::Supervises(JobKey::Slurm(_)), None) => Reach::Sluids,
            (Claim::Supervises(JobKey::Sluid(_)) | Claim::Unreadable, None) => {
                Reach::Scheduler(self.scheduler)
            }
            (Claim::Unreadable, Some(JobKey::Slot(_))) => Reach::Scheduler(self.scheduler),
            _ => return,
        };
        supervisors.doubt(
            reach,
            format!("{program} {pid} cannot be matched to a job, and may be this one's"),
        );
    }
}
