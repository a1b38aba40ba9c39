//! Finds each supervisor in /proc, and proves that it is what it claims.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::{Claim, Registry};
use crate::domain::ids::{Pid, ProcessId, Time};
use crate::domain::job::{JobKey, JobName};
use crate::domain::scheduler::Scheduler;
use crate::domain::supervisors::{Doubt, DoubtScope, Supervisor, Supervisors};
use crate::domain::text::Printable;
use crate::kernel::process::Stat;
use crate::kernel::title::{self, Wait};
use crate::kernel::{OrGone, now, process};

/// A process this young may still be on its way through wrappers to a supervisor's program.
const YOUNG: Duration = Duration::from_secs(5);
/// A job is judged by what is new since a full reading of at most this age.
const FULL_READING_LIFETIME: Duration = Duration::from_secs(1);

/// Remembers what it has read, so that [`Self::update`] is quick enough to run inside a lock.
pub struct SupervisorCache {
    registry: Arc<Registry>,
    known: HashMap<Pid, Entry>,
    /// The kernel's count of forks just before `known` was listed.
    forks: Option<u64>,
    fully_read: Option<Time>,
}

/// The latest full reading by any cache, which spares the others their own for a while.
#[derive(Default)]
pub(super) struct SharedReading(Mutex<Option<Arc<FullReading>>>);

struct FullReading {
    known: HashMap<Pid, Entry>,
    forks: Option<u64>,
    time: Time,
}

#[derive(Clone, Default)]
struct Entry {
    inode: u64,
    /// It will not become a supervisor, or another job's, in the ordinary course of things.
    settled: bool,
    candidate: Option<Box<Candidate>>,
    kernel_thread: bool,
    exiting: bool,
}

#[derive(Clone)]
struct Candidate {
    process: ProcessId,
    scheduler: Scheduler,
    claim: Claim,
    /// Why its executable does not bear the claim out.
    flaw: Option<String>,
    /// The job whose cgroup it sits in.
    in_job: Option<JobName>,
}

impl SupervisorCache {
    pub fn new(registry: &Arc<Registry>) -> Self {
        Self { registry: registry.clone(), known: HashMap::new(), forks: None, fully_read: None }
    }

    /// Reads every process afresh.
    pub fn read_all(&mut self) -> Supervisors {
        self.known.clear();
        self.forks = None;
        let (supervisors, time) = (self.update(), now());
        self.fully_read = Some(time);
        let reading = Arc::new(FullReading { known: self.known.clone(), forks: self.forks, time });
        *self.registry.reading.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(reading);
        supervisors
    }

    /// Takes over another cache's full reading, if that is newer than its own.
    pub fn adopt_latest(&mut self) {
        let latest = self.registry.reading.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if let Some(latest) = latest.filter(|latest| Some(latest.time) > self.fully_read) {
            (self.known, self.forks) = (latest.known.clone(), latest.forks);
            self.fully_read = Some(latest.time);
        }
    }

    /// Whether [`Self::update`] is enough to judge a job by.
    pub fn is_recent(&self) -> bool {
        self.fully_read.is_some_and(|then| now().since(then) <= FULL_READING_LIFETIME)
    }

    /// Reads only these processes. An action needs a whole reading, which goes by no name.
    pub fn read_only(mut self, processes: Vec<Pid>) -> Supervisors {
        let read = processes.into_iter().try_for_each(|pid| {
            let entry = self.read(pid, 0, Wait::UntilStuck).or_gone()?;
            self.known.extend(entry.map(|entry| (pid, entry)));
            Ok(())
        });
        self.conclude(read, |_| true)
    }

    /// Reads only the supervisors, and the processes that are new or unsettled.
    pub fn update(&mut self) -> Supervisors {
        let refreshed = self.refresh(Wait::UntilStuck);
        self.conclude(refreshed, |_| true)
    }

    /// For a caller that holds a scheduler's lock. `None` if a process would keep it waiting.
    /// Another scheduler's files could hang too, so it says whose listing may be read.
    pub fn try_update(&mut self, may_list: impl Fn(Scheduler) -> bool) -> Option<Supervisors> {
        match self.refresh(Wait::Never) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            refreshed => Some(self.conclude(refreshed, may_list)),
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

    fn conclude(
        &self,
        refreshed: io::Result<()>,
        may_list: impl Fn(Scheduler) -> bool,
    ) -> Supervisors {
        let mut supervisors = Supervisors::default();
        let unreadable = |error| format!("cannot read /proc: {error}");
        if let Some(reason) =
            process::hidden_processes().or_else(|| refreshed.err().map(unreadable))
        {
            supervisors.add_doubt(DoubtScope::All, Doubt::ProcessesHidden(reason));
            return supervisors;
        }
        let mut candidates: Vec<_> =
            self.known.values().flat_map(|entry| entry.candidate.as_deref()).collect();
        candidates.sort_by_key(|candidate| (candidate.process.start_ticks, candidate.process.pid));
        candidates
            .iter()
            .for_each(|candidate| candidate.record_into(&mut supervisors, &self.registry));
        for scheduler in self.registry.iter().filter(|&one| may_list(one)) {
            if let Some(listing) = self.registry.driver(scheduler).listing() {
                supervisors.add_listing(scheduler, listing);
            }
        }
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
            !entry.settled || entry.candidate.as_deref().is_some_and(has_ended)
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
        let entry = |settled, candidate: Option<Candidate>| {
            Ok(Entry { inode, settled, candidate: candidate.map(Box::new), kernel_thread, exiting })
        };
        if kernel_thread || !self.registry.trusted.contains(&process::real_uid(pid)?) {
            return entry(true, None);
        }
        let Some(arguments) = title::arguments(stat.id, wait)? else {
            return entry(false, Candidate::stuck(&stat, &self.registry));
        };
        let claim = self.registry.iter().find_map(|scheduler| {
            Some((
                scheduler,
                self.registry.driver(scheduler).supervisor_processes()?.claim(&arguments)?,
            ))
        });
        let Some((scheduler, claim)) = claim else {
            let untitled = self.registry.iter().any(|one| one.is_supervisor(stat.comm.as_bytes()));
            let settled = stat.age() > YOUNG && !stat.has_not_executed() && !untitled;
            return entry(settled, None);
        };
        if claim == Claim::NoJob {
            return entry(stat.age() > YOUNG, None);
        }

        let flaw = match process::executable(pid).or_gone() {
            Ok(Some(path)) => {
                let name = path.file_name().unwrap_or_default().as_encoded_bytes();
                let shown = Printable(path.as_os_str().as_encoded_bytes());
                (!scheduler.is_supervisor(name)).then(|| format!("it runs {shown}"))
            }
            Ok(None) => Some("it is exiting".to_owned()),
            Err(error) => Some(format!("its executable cannot be read: {error}")),
        };
        let cgroups = process::cgroups(pid)?;
        let mut jobs = cgroups.iter().filter_map(|line| self.registry.job_of(&line.cgroup.path));
        let in_job = jobs.find(|dir| dir.key.scheduler == scheduler).map(|dir| dir.key.name);
        let settled = flaw.is_none() && stat.age() > YOUNG;
        let candidate = Some(Candidate { process: stat.id, scheduler, claim, flaw, in_job });
        entry(settled, candidate)
    }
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
            scheduler,
            claim: Claim::Unreadable,
            flaw: None,
            in_job: None,
        })
    }

    fn record_into(&self, supervisors: &mut Supervisors, registry: &Registry) {
        let Self { process, scheduler, claim, flaw, in_job } = self;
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
        let processes = registry.driver(*scheduler).supervisor_processes();
        if let Some(scope) =
            processes.and_then(|all| all.doubt(*scheduler, claim, in_job.is_some()))
        {
            supervisors.add_doubt(scope, Doubt::Unmatched { pid, program });
        }
    }
}
