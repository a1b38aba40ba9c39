//! The record of repairs: each repair that a daemon made or would have made, and what then became of
//! the targets that it left alone. The field names are a stored format.

pub mod advice;
pub mod sum;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::action::Repair;
use super::error::TaskError;
use super::history::TopCgroup;
use super::ids::{ProcessId, Uid};
use super::job::JobName;
use super::leftovers::{LeftoverObject, ObjectName};

/// The most processes, and the most files or IPC objects, that one record names.
pub const MAX_PROCESSES: usize = 16;
pub const MAX_OBJECTS: usize = 64;

/// A later entry with the same [`Self::key`] takes the place of an earlier one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Entry {
    Watch(DaemonWatch),
    Finding {
        kind: String,
        subject: String,
    },
    Repair(Box<RepairRecord>),
    /// Some entries up to the time of this one have left the file, or never reached it.
    Dropped,
}

impl Entry {
    /// Tells an entry from those about other things, given the boot in which it was written.
    pub fn key(&self, boot: &str) -> String {
        match self {
            Self::Watch(DaemonWatch { daemon, .. }) => {
                format!("{boot} daemon {} {}", daemon.pid, daemon.start_ticks)
            }
            Self::Finding { kind, subject } => format!("{boot} {kind} {subject}"),
            Self::Repair(record) => record.id.clone(),
            Self::Dropped => "dropped".to_owned(),
        }
    }
}

/// A daemon is watching the node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DaemonWatch {
    pub daemon: ProcessId,
    pub enforce: BTreeSet<Repair>,
    /// Why it cannot tell what each of these repairs would do.
    pub unjudged: BTreeMap<Repair, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RepairRecord {
    /// It stays the same when the repair is proposed again, by the same daemon or by a later one.
    pub id: String,
    pub action: Repair,
    pub enforced: bool,
    /// The job, the user or the cgroup, as the log names it.
    pub subject: String,
    /// When the repair was proposed, by the clock that dates the start of a process.
    pub ticks: u64,
    /// A purge covers several tasks of an array.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub jobs: Vec<RecordedJob>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cgroup: Option<TopCgroup>,
    #[serde(flatten)]
    pub targets: Targets,
    /// Whether the targets are still there, and the daemon still looks at them.
    pub is_pending: bool,
    /// Whether a use of some of the targets could have gone unseen.
    pub has_gap: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub later_use: Option<LaterUse>,
}

impl RepairRecord {
    /// Whether its targets can still be there after a reboot.
    pub fn outlives_boot(&self) -> bool {
        self.action == Repair::PurgeScratch
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RecordedJob {
    pub scheduler: String,
    pub name: JobName,
    /// Only where jobs go by the name of their slot.
    pub supervisor: Option<ProcessId>,
}

/// What the last check before an action found for it to do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Targets {
    pub uid: Option<Uid>,
    /// This counts all targets, also those that the lists have no room for.
    pub amount: Amount,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub processes: Vec<TargetProcess>,
    /// A directory stands for all that is below it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub objects: Vec<LeftoverObject>,
    /// Only a purge by user has this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proposed: Option<Proposed>,
}

/// When a purge was first and last proposed, in milliseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proposed {
    pub first: u64,
    pub last: u64,
}

impl Proposed {
    /// Whether a file that was there at one of these times was used after it. A file whose birth is not
    /// recorded counts as old.
    pub fn precedes_use(self, born: Option<u64>, used: u64) -> bool {
        [self.first, self.last].into_iter().any(|time| born <= Some(time) && used > time)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TargetProcess {
    #[serde(flatten)]
    pub id: ProcessId,
    /// The path of its executable, or its name if that cannot be read. It is escaped.
    pub program: String,
}

/// The field names are a public interface too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Amount {
    pub cgroups: u64,
    pub processes: u64,
    /// Files, directories, entries of scratch directories, and IPC objects.
    pub objects: u64,
    /// The resident memory of the processes, or the size of the objects.
    pub bytes: u64,
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        *self = Self {
            cgroups: self.cgroups.saturating_add(other.cgroups),
            processes: self.processes.saturating_add(other.processes),
            objects: self.objects.saturating_add(other.objects),
            bytes: self.bytes.saturating_add(other.bytes),
        };
    }
}

/// What showed that a repair would have taken something that was still wanted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaterUse {
    pub evidence: String,
    /// The programs and the paths that an exemption would have to cover. They are escaped.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub programs: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub paths: BTreeSet<String>,
}

/// The latest entry about one thing. The dates are RFC 3339 in UTC, so they sort as text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DatedEntry {
    pub time: String,
    /// The date of the first entry about the same thing, if this is a later one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first: Option<String>,
    pub boot: String,
    #[serde(flatten)]
    pub entry: Entry,
}

impl DatedEntry {
    pub fn first_date(&self) -> &str {
        self.first.as_ref().unwrap_or(&self.time)
    }

    /// Takes the place of an earlier entry. A use that has been seen is never forgotten.
    pub fn succeed(&mut self, earlier: Self) {
        self.first = earlier.first.or(Some(earlier.time));
        if let (Entry::Repair(new), Entry::Repair(old)) = (&mut self.entry, earlier.entry) {
            new.later_use = old.later_use.or(new.later_use.take());
        }
    }

    /// The record, if its targets were still there when a daemon last looked, and no reboot has ended them.
    pub fn pending_record(&self, boot: &str) -> Option<&RepairRecord> {
        let Entry::Repair(record) = &self.entry else { return None };
        (record.is_pending && (self.boot == boot || record.outlives_boot())).then_some(record)
    }
}

/// The work that keeping the record takes.
#[derive(Debug)]
pub enum RecordTask {
    Load,
    Write(Vec<Entry>),
    LookAt(Vec<RepairRecord>),
}

#[derive(Debug)]
pub enum RecordResult {
    Loaded(Result<LoadedRecord, TaskError>),
    /// A failure hands the entries back.
    Written(Result<(), (TaskError, Vec<Entry>)>),
    /// Each sighting comes with the id of its record.
    Seen(Vec<(String, Sighting)>),
}

#[derive(Debug)]
pub struct LoadedRecord {
    pub boot: String,
    pub daemon: ProcessId,
    pub pending: Vec<RepairRecord>,
}

/// One look at the targets of a repair that was not made.
#[derive(Clone, Debug, Default)]
pub struct Sighting {
    /// The processes that are still there. Each has a number that grows whenever it runs.
    pub activity: BTreeMap<ProcessId, u64>,
    pub gone: Vec<ObjectName>,
    /// The objects that were used after the repair was proposed.
    pub used: Vec<ObjectName>,
    /// Whether something could not be read, or not in time.
    pub has_gap: bool,
}
