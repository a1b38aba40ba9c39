//! The files and IPC objects that jobs and users leave. The serialized names are a public interface.

pub mod by_user;
mod survey;

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use self::by_user::Limit;
pub use self::survey::{MadeObject, Parent, Survey};
use super::descent::{JobLabel, Lineage};
use super::ids::{FileId, Uid};
use super::text::{bytes, count, list};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ObjectId {
    File(FileId),
    /// Holds the segment's shmid.
    Segment(i32),
}

/// A file, an IPC object, a mount or a loop device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeftoverObject {
    pub kind: ObjectKind,
    #[serde(flatten)]
    pub name: ObjectName,
    /// The memory that is resident or swapped out, or the blocks on a disk. Holes do not count.
    pub bytes: u64,
    pub uid: Uid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ObjectKind {
    Tmpfs,
    /// A file right in `/dev/shm`, which is what `shm_open` makes.
    Posix,
    Sysv,
    Directory,
    Semaphores,
    MessageQueue,
    PosixQueue,
    Hugetlbfs,
    /// An entry of a scratch directory, with all that is below it.
    Scratch,
    FuseMount,
    LoopDevice,
}

impl ObjectKind {
    /// Whether the probes can see which job makes one.
    pub fn is_traced(self) -> bool {
        matches!(self, Self::Tmpfs | Self::Posix | Self::Sysv | Self::Directory)
    }

    /// What one is called, and what several are.
    pub fn nouns(self) -> (&'static str, &'static str) {
        match self {
            Self::Tmpfs | Self::Posix => ("file", "files"),
            Self::Sysv => ("segment", "segments"),
            Self::Directory => ("directory", "directories"),
            Self::Semaphores => ("semaphore set", "semaphore sets"),
            Self::MessageQueue => ("message queue", "message queues"),
            Self::PosixQueue => ("POSIX queue", "POSIX queues"),
            Self::Hugetlbfs => ("entry in hugetlbfs", "entries in hugetlbfs"),
            Self::Scratch => ("entry in scratch", "entries in scratch"),
            Self::FuseMount => ("dead FUSE mount", "dead FUSE mounts"),
            Self::LoopDevice => ("loop device", "loop devices"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
pub enum ObjectName {
    /// The path on the host, escaped.
    #[strum(to_string = "{0}")]
    Path(String),
    #[strum(to_string = "System V segment {0}")]
    Shmid(i32),
    #[strum(to_string = "semaphore set {0}")]
    Semid(i32),
    #[strum(to_string = "message queue {0}")]
    Msqid(i32),
}

/// Why a purge leaves something. For `purge`, all but the first two reasons concern all that a job made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Kept {
    #[error("no job was seen to make it")]
    Untraced,
    #[error("it is exempt")]
    Exempt,
    #[error("the probes missed something after the job began")]
    Gap,
    #[error("not all that the job made was traced")]
    Incomplete,
    #[error("the job changed an older file or directory")]
    ChangedOlder,
    #[error("some of it is in an overlay's upper directory")]
    Overlay,
    #[error("some of it is not known to be the same user's")]
    OtherOwner,
    #[error("some of it was used outside the job")]
    Shared,
    #[error("one of the files has a name elsewhere")]
    Linked,
    #[error("one of the job's directories holds something else")]
    HoldsOther,
    #[error("some of it is in use")]
    InUse,
    #[error("a descendant of the job is alive")]
    Descendant,
    #[error("this scheduler's jobs are never purged")]
    NeverPurged,
    #[error("what another task of its array left stays")]
    Array,
    #[error("the job was requeued")]
    Requeued,
    #[error("a pending job of the user asks for this node")]
    PendingJob,
    #[error("the user may have another job here")]
    UserHasJob,
    #[error("the job's end is not confirmed")]
    Unconfirmed,
    #[error("`keep_for` has not passed")]
    KeepFor,
    #[error("the user has a process here")]
    UserHasProcess,
    #[error("its owner has no account, or cannot be looked up")]
    NoAccount,
    #[error("it holds its owner's home")]
    Home,
    #[error("some of it is mounted, or has a mount on it")]
    Mount,
    #[error("some of it cannot be read")]
    Unreadable,
    #[error("some of it cannot be renamed or deleted")]
    Immovable,
    #[error("cgsteward unmounts and detaches nothing")]
    NeverUnmounted,
}

/// What ties files to one job.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FileCreator {
    pub lineages: BTreeSet<Lineage>,
    /// The lineages that were adopted into the job, as an ssh login is.
    pub logins: BTreeSet<Lineage>,
    pub user: Option<Uid>,
    /// [`Kept::Gap`] or [`Kept::Incomplete`], if the model knows that it has not seen all of the job.
    pub unseen: Option<Kept>,
    /// The probes' count of what they have missed, as the model last read it.
    pub misses: u64,
}

impl FileCreator {
    /// Whether a use by `user` of a file that `creator` made stays within the job. What a login makes
    /// there is the job's, but the login is a stranger to the rest of it.
    pub fn is_own_use(&self, creator: Lineage, user: Lineage) -> bool {
        let has_login = self.logins.contains(&creator) || self.logins.contains(&user);
        self.lineages.contains(&user) && (creator == user || !has_login)
    }
}

/// A job whose files `leftovers` may list.
pub struct ListedJob {
    pub label: JobLabel,
    pub creator: FileCreator,
    /// What a purge would wait for, if the files themselves allowed one.
    pub waits_for: Option<Kept>,
}

/// What one job has left, according to one reading.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LeftoverSummary {
    /// `count` and `bytes` leave out directories, and what is exempt or in use.
    pub count: usize,
    pub bytes: u64,
    pub largest: Vec<LeftoverObject>,
    /// How many objects a purge would delete, directories included.
    pub deletable: usize,
    /// Why a purge would delete none.
    pub kept: Option<Kept>,
    pub user_name: Option<String>,
}

/// What `leftovers` prints.
#[derive(Default, Serialize, Deserialize)]
pub struct Listing {
    pub schema: u32,
    /// The largest items come first. Their number is bounded, and `owners` counts all.
    pub items: Vec<Item>,
    /// These count only the tmpfs files and segments.
    pub owners: Vec<OwnerTotal>,
    #[serde(default)]
    pub limits: Vec<Limit>,
    /// What could not be known, and why.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Owner {
    pub user: String,
    pub scheduler: Option<String>,
    pub job: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Item {
    #[serde(flatten)]
    pub object: LeftoverObject,
    #[serde(flatten)]
    pub owner: Owner,
    /// `None` for a tmpfs file without eBPF, and for a mount.
    pub in_use: Option<bool>,
    pub kept: Option<Kept>,
    /// The command that clears a mount or a loop device.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct OwnerTotal {
    #[serde(flatten)]
    pub owner: Owner,
    pub count: usize,
    pub bytes: u64,
}

impl fmt::Display for LeftoverSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.count == 0 {
            let directories = count(self.deletable, "empty directory", "empty directories");
            return write!(f, "it left {directories}");
        }
        write!(f, "it left {} in {}", bytes(self.bytes), list(self.largest.iter(), self.count))?;
        self.kept.map_or(Ok(()), |reason| write!(f, "; all of it stays, since {reason}"))
    }
}

impl fmt::Display for LeftoverObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, bytes(self.bytes))
    }
}
