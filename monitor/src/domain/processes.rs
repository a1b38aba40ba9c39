//! The processes on the node, according to one reading of /proc.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::descent::{Lineage, NoRoom, SharedMap};
use super::devices::DeviceInventory;
use super::evidence::{Process, Tree};
use super::ids::{Pid, ProcessId, Time, Uid};
use super::job::JobKey;
use super::scheduler::Scheduler;
use super::supervisors::Supervisors;

#[derive(Clone, Debug)]
pub struct ProcessTable {
    pub began: Time,
    pub finished: Time,
    /// Parents come before their children. There is no kernel thread and no zombie.
    pub entries: Vec<ProcessEntry>,
    pub supervisors: Supervisors,
    /// The jobs that have a process here, and that their driver says are alive.
    pub running: BTreeMap<JobKey, RunningJob>,
    /// The name of each user that a finding may name.
    pub users: BTreeMap<Uid, String>,
    /// `None` without eBPF.
    pub kernel: Option<KernelLineages>,
    /// The processes whose devices were wanted, and could not be read.
    pub unreadable: usize,
    pub devices: DeviceInventory,
    /// They are read only on request.
    pub scripts: Vec<SchedulerScript>,
}

/// A prolog or an epilog that a scheduler is running.
#[derive(Clone, Debug)]
pub struct SchedulerScript {
    pub scheduler: Scheduler,
    pub role: ScriptRole,
    pub process: Process,
    /// Its command line, escaped.
    pub command: String,
}

#[derive(Clone, Debug)]
pub struct ScriptRole {
    /// What its scheduler calls such a script.
    pub name: &'static str,
    pub job: String,
    pub user: Option<Uid>,
}

/// A process in a rootless container, or of the runtime around one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rootless {
    /// Whose container it is. The process may have one of that user's subordinate uids.
    pub user: Uid,
    pub is_runtime: bool,
    /// Whether the site has exempted its user or its program.
    pub is_exempt: bool,
}

#[derive(Clone, Debug, Default)]
pub struct KernelLineages {
    pub in_use: HashSet<Lineage>,
    pub processes: usize,
    /// The lineages that have made or used a tmpfs file or a segment that is still there.
    pub of_files: HashSet<Lineage>,
    /// The lineages that have no such file, but did something to a file that would stop a purge of
    /// their job's files.
    pub flagged: HashSet<Lineage>,
    /// The lineages of which a file has gone that another job or a login had used.
    pub shared: HashSet<Lineage>,
    /// The lineages of which something got no room in a map.
    pub untraced: Vec<(Lineage, NoRoom)>,
    /// Whether there is no room to add to those.
    pub are_marks_full: bool,
    /// These count from the daemon's start.
    pub failed_inserts: BTreeMap<SharedMap, u64>,
    /// How often the probes have missed something since they were attached.
    pub misses: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunningJob {
    pub id: String,
    pub supervisor: Option<ProcessId>,
}

#[derive(Clone, Debug)]
pub struct ProcessEntry {
    pub process: Process,
    /// A thread of the process that is not exiting.
    pub thread: Pid,
    pub resident_bytes: u64,
    /// The parent's index in the table, if the process descends from it and is in the same cgroups.
    pub parent: Option<usize>,
    pub location: Arc<Location>,
    pub lineage: Option<Lineage>,
    /// The job that it is a proved supervisor of, unless it runs in a container.
    pub supervises: Option<JobKey>,
    /// Why the process is never signalled. This is not worked out for a member of a job's cgroups.
    pub spared: Option<Spared>,
    /// Whether `[kill]` exempts it, which `spared` does not say of a container's or a job's process.
    pub is_exempt: bool,
    /// This is read only on request.
    pub rootless: Option<Rootless>,
    /// The devices that the process holds. They are read only on request.
    pub devices: Vec<String>,
}

/// What follows from a `/proc/PID/cgroup`.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Location {
    /// That file, escaped.
    pub cgroups: String,
    /// Whether some of the process's cgroups lie within the roots.
    pub in_scope: bool,
    pub job: Option<JobLocation>,
    /// Set if the cgroups are a container's or a service's.
    pub spared: Option<Spared>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct JobLocation {
    pub key: JobKey,
    /// `None` if it lies outside the roots.
    pub tree: Option<Tree>,
    /// The user to whom the scheduler has given the process's cgroup.
    pub user: Option<Uid>,
}

/// Why a process outside the jobs' cgroups is never signalled.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Spared {
    #[error("scheduler's daemon")]
    SchedulerDaemon,
    #[error("device vendor's service")]
    VendorService,
    /// Holds the container's id.
    #[error("container {}", short_id(.0))]
    Container(String),
    #[error("container runtime")]
    ContainerRuntime,
    #[error("system account")]
    SystemAccount,
    /// Holds the service's unit.
    #[error("service {0}")]
    Service(String),
    #[error("exempt user")]
    ExemptUser,
    #[error("exempt group")]
    ExemptGroup,
    #[error("exempt executable")]
    ExemptExecutable,
    /// Names what could not be read, and might have exempted the process.
    #[error("cannot read its {0}")]
    Unreadable(&'static str),
    /// Names the configured account that cannot be looked up, and might have spared the process.
    #[error("{0} cannot be looked up")]
    Unresolved(&'static str),
    /// The process is where a scheduler leaves the jobs that have no cgroup.
    #[error("in the scheduler's unit")]
    InSchedulersUnit,
    /// Root or an exempt user logged in, and changed user.
    #[error("administrator's login")]
    AdminLogin,
    /// Another user logged in, and may have a job.
    #[error("another user's login")]
    OtherLogin,
}

impl Spared {
    /// Any job's process may be in its scheduler's unit, or have the login of whoever started that.
    pub fn covers_orphans(&self) -> bool {
        !matches!(self, Self::InSchedulersUnit | Self::AdminLogin | Self::OtherLogin)
    }
}

/// Shortens a container's id, as container runtimes do.
pub fn short_id(container: &str) -> &str {
    if container.len() == 64 { container.get(..12).unwrap_or(container) } else { container }
}

impl ProcessEntry {
    /// The job whose cgroup it is in, or that it supervises.
    pub fn job(&self) -> Option<&JobKey> {
        self.location.job.as_ref().map(|job| &job.key).or(self.supervises.as_ref())
    }

    /// Whether the process is within the roots, and neither in a job's cgroup nor a supervisor.
    pub fn is_loose(&self) -> bool {
        self.location.in_scope && self.job().is_none()
    }
}

/// Gives each process what `own` says of it, and failing that what its parent has. A process whose
/// lineage is not its parent's has been somewhere else, and inherits nothing.
pub fn inherit<T: Clone>(
    entries: &[ProcessEntry],
    mut own: impl FnMut(&ProcessEntry) -> Option<T>,
) -> Vec<Option<T>> {
    let mut found: Vec<Option<T>> = Vec::with_capacity(entries.len());
    for entry in entries {
        let is_heir = |&parent: &usize| {
            entry.job().is_none()
                && (entry.lineage.is_none() || entry.lineage == entries[parent].lineage)
        };
        found.push(own(entry).or_else(|| found[entry.parent.filter(is_heir)?].clone()));
    }
    found
}
