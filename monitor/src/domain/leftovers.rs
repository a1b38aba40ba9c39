//! The tmpfs files and shared memory that jobs leave. The serialized names are a public interface.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::descent::Lineage;
use super::ids::Uid;
use super::text::{bytes, count, list};

/// A tmpfs file, or a segment of shared memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryObject {
    pub kind: ObjectKind,
    #[serde(flatten)]
    pub name: ObjectName,
    /// Resident or swapped out. A hole takes none.
    pub bytes: u64,
    pub uid: Uid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ObjectKind {
    Tmpfs,
    /// A file right in `/dev/shm`, which is what `shm_open` makes.
    Posix,
    Sysv,
    Directory,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ObjectName {
    /// On the host, escaped.
    Path(String),
    Shmid(i32),
}

/// Why a purge leaves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kept {
    Untraced,
    Exempt,
    OtherOwner,
    InUse,
    Shared,
    Linked,
    Gap,
}

/// What ties files to one job.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Maker {
    pub lineages: BTreeSet<Lineage>,
    pub user: Option<Uid>,
}

/// What one job has left, according to one reading.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Remains {
    /// These two leave out directories, and what is exempt or in use.
    pub count: usize,
    pub bytes: u64,
    pub largest: Vec<(MemoryObject, Option<Kept>)>,
    /// How many a purge would delete, empty directories included.
    pub deletable: usize,
    /// It made as many as one job may have traced.
    pub is_partial: bool,
    pub user_name: Option<String>,
}

/// What `leftovers` prints.
#[derive(Default, Serialize, Deserialize)]
pub struct Listing {
    pub schema: u32,
    /// The largest come first. Their number is bounded, and `owners` counts all.
    pub items: Vec<Item>,
    pub owners: Vec<OwnerTotal>,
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
    pub object: MemoryObject,
    #[serde(flatten)]
    pub owner: Owner,
    /// `None` for a file, without eBPF.
    pub in_use: Option<bool>,
    pub kept: Option<Kept>,
}

#[derive(Serialize, Deserialize)]
pub struct OwnerTotal {
    #[serde(flatten)]
    pub owner: Owner,
    pub count: usize,
    pub bytes: u64,
}

impl Remains {
    const MAX_NAMED: usize = 3;

    pub fn add(&mut self, object: MemoryObject, kept: Option<Kept>) {
        self.deletable += usize::from(kept.is_none());
        if object.kind == ObjectKind::Directory || matches!(kept, Some(Kept::Exempt | Kept::InUse))
        {
            return;
        }
        (self.count, self.bytes) = (self.count + 1, self.bytes + object.bytes);
        let place = self.largest.partition_point(|(other, _)| other.bytes >= object.bytes);
        self.largest.insert(place, (object, kept));
        self.largest.truncate(Self::MAX_NAMED);
    }
}

impl fmt::Display for Remains {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.count == 0 {
            return write!(
                f,
                "it left {}",
                count(self.deletable, "empty directory", "empty directories")
            );
        }
        let one = |(object, kept): &(MemoryObject, Option<Kept>)| match kept {
            Some(reason) => format!("{object} [{reason}]"),
            None => object.to_string(),
        };
        let more = if self.is_partial { ", besides those past `max_files`" } else { "" };
        write!(
            f,
            "it left {} in {}{more}",
            bytes(self.bytes),
            list(self.largest.iter().map(one), self.count)
        )
    }
}

impl fmt::Display for MemoryObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, bytes(self.bytes))
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => f.write_str(path),
            Self::Shmid(shmid) => write!(f, "System V segment {shmid}"),
        }
    }
}

impl fmt::Display for Kept {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Untraced => "no job was seen to make it",
            Self::Exempt => "exempt",
            Self::OtherOwner => "not the job's user's",
            Self::InUse => "in use",
            Self::Shared => "used outside the job",
            Self::Linked => "it has another name",
            Self::Gap => "a use may have gone unseen",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn remains_name_the_largest_and_count_nothing_that_is_kept_on_purpose() {
        let mut remains = Remains::default();
        let kept = [None, Some(Kept::Exempt), Some(Kept::Shared), Some(Kept::InUse), None, None];
        for (shmid, (kept, bytes)) in (0..).zip(kept.into_iter().zip([1, 64, 4, 32, 8, 2])) {
            let name = ObjectName::Shmid(shmid);
            remains.add(MemoryObject { kind: ObjectKind::Sysv, name, bytes, uid: Uid(1000) }, kept);
        }
        assert_eq!(remains.deletable, 3);
        assert_eq!(
            remains.to_string().replace("System V segment ", ""),
            "it left 15 B in 4 (8 B), 2 (4 B) [used outside the job], 5 (2 B) and 1 more"
        );
    }
}
