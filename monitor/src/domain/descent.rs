//! Which job a process descends from.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::checkpoint::{Checkpoint, Takeover};
use super::event::Event;
use super::exit::WaitStatus;
use super::ids::{Pid, ProcessId, Time, Uid};
use super::job::{JobKey, JobName};
use super::processes::ProcessEntry;
use super::report::State;
use super::scheduler::Naming;

/// The most lineages whose jobs the daemon knows at once.
pub const MAX_LINEAGES: usize = 1 << 15;

/// The number that the kernel keeps for a process. Its children inherit it, and it changes whenever
/// the process is moved to a cgroup. One that we did not see start belongs to no known job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Lineage(pub u64);

#[derive(Clone, Debug)]
pub enum DescentEvent {
    /// A proved supervisor has started a lineage.
    Launch { lineage: Lineage, job: JobKey, supervisor: ProcessId, time: Time },
    /// A supervisor's child has run its first program as this user.
    Exec { lineage: Lineage, user: Uid, pid: Pid, program: Bytes },
    /// A process has ended that had an `Exec` or a `Move`.
    Exit { lineage: Lineage, pid: Pid, status: WaitStatus, time: Time },
    /// A scheduler's daemon has run a script as root, which may be a job's prolog.
    Script { lineage: Lineage, environment: Vec<Vec<u8>> },
    /// An attach has ended one lineage for its task, and started another.
    Move { old: Option<Lineage>, lineage: Lineage, event: Event },
    /// Something of this lineage's has got no room in a map, for the first time.
    Untraced { lineage: Lineage, no_room: NoRoom },
}

#[derive(Clone, Copy, Debug)]
pub struct NoRoom {
    pub map: SharedMap,
    /// The real uid of the process concerned.
    pub user: Uid,
}

/// A map in which each user has a share. Its name is a metric's label.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum SharedMap {
    Processes,
    Files,
    Lineages,
}

impl SharedMap {
    pub fn contents(self) -> &'static str {
        match self {
            Self::Processes => "processes",
            Self::Files => "files",
            Self::Lineages => "steps and moves between cgroups",
        }
    }

    pub fn advice(self) -> &'static str {
        match self {
            Self::Processes => "; raise `max_processes` under [ebpf]",
            Self::Files => "; raise `max_files` under [leftovers]",
            // The daemon's own table of them has a fixed size.
            Self::Lineages => "",
        }
    }
}

/// A job, told from the others that have used its slot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobInstance {
    pub job: JobKey,
    /// Only where jobs go by the name of their slot.
    pub supervisor: Option<ProcessId>,
}

impl JobInstance {
    /// `None` for a slot whose supervisor is not known.
    pub fn new(job: JobKey, supervisor: Option<ProcessId>) -> Option<Self> {
        let supervisor = match job.scheduler.naming {
            Naming::Job => None,
            Naming::Slot => Some(supervisor?),
        };
        Some(Self { job, supervisor })
    }

    /// The job's key, unless that is a slot's, and so may be a later job's by now.
    pub fn unshared_key(&self) -> Option<&JobKey> {
        self.supervisor.is_none().then_some(&self.job)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Descent {
    pub instance: JobInstance,
    /// Who last moved the process or its ancestor outside the job, and where to.
    pub moved: Option<Arc<str>>,
}

impl From<JobInstance> for Descent {
    fn from(instance: JobInstance) -> Self {
        Self { instance, moved: None }
    }
}

/// What a reading of the processes has added to what the kernel saw.
#[derive(Clone, Debug, Default)]
pub struct DescentRecord {
    /// Each process as it was read, and the lineage that it is to get.
    pub seeds: Vec<(ProcessEntry, Lineage)>,
    /// The lineages of no job whose marks the kernel may drop.
    pub unmarked: Vec<Lineage>,
    /// What a daemon with new probes needs, if that has changed.
    pub saved: Option<Vec<SavedDescent>>,
    /// What a daemon that takes over these probes needs. `None` unless they are pinned.
    pub checkpoint: Option<Checkpoint>,
}

impl DescentRecord {
    pub fn is_empty(&self) -> bool {
        self.seeds.is_empty()
            && self.unmarked.is_empty()
            && self.saved.is_none()
            && self.checkpoint.is_none()
    }
}

/// What a daemon starts from.
#[derive(Debug, Default)]
pub struct RestoredDescent {
    pub saved: Vec<SavedDescent>,
    /// The probes have seen all that a process did only if its `start_ticks` is greater than this.
    pub traced_since: u64,
    /// `None` if the probes are new.
    pub takeover: Option<Takeover>,
}

/// Processes that only their descent ties to a job. With no process, it says only that the job was
/// here, and may have made files. The field names are a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedDescent {
    pub scheduler: String,
    pub name: JobName,
    pub supervisor: Option<ProcessId>,
    pub id: String,
    pub users: Vec<Uid>,
    /// The job's top cgroup, as a hierarchy and a path.
    pub top: Option<(u32, String)>,
    pub moved: Option<String>,
    /// Their `/proc/PID/cgroup`. One that is elsewhere by the restart may have joined another job.
    pub cgroups: String,
    pub processes: Vec<ProcessId>,
}

/// A job as `ps` shows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobLabel {
    pub scheduler: String,
    pub name: JobName,
    /// Only where jobs go by the name of their slot.
    pub supervisor: Option<ProcessId>,
    pub id: String,
    pub state: State,
}
