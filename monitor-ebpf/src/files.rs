//! The record of who made each tmpfs file and System V segment, and who else has used it.
//!
//! Its key is the kernel's address of the inode or the segment. The probes remove a record before
//! that address can be used again. Whatever has no record is of no known job.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::cache::FilePath;
use crate::shares::Share;

// What the address that `describe_file` is given leads to.
pub const INODE: u32 = 0;
pub const SEGMENT: u32 = 1;
pub const FOLIO: u32 = 2;
/// Not an address, but an `O_PATH` descriptor of the caller's.
pub const DESCRIPTOR: u32 = 3;

/// The kernel gives its first IPC namespace this inode number.
pub const INITIAL_IPC_NAMESPACE: u32 = 0xEFFF_FFFF;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Record {
    /// A lineage. Once the daemon has told the kernel a lineage's job, it is that job's first one.
    pub maker: u64,
    /// The first other lineage that used it.
    pub user: u64,
    /// How often a lineage other than those two has used it, that first use included.
    pub uses: u64,
    /// [`INODE`] or [`SEGMENT`].
    pub kind: u32,
    /// Not zero if a stacked filesystem made it for the task, as an overlay does in its upper directory.
    pub is_stacked: u16,
    pub share: Share,
}

/// What is known of one lineage's dealings with files. A flag is set when it is not zero.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Tally {
    /// How many records name the lineage as their maker.
    pub made: i64,
    /// How many records name the lineage as their user.
    pub used: i64,
    /// Another lineage whose file this one has changed. The daemon judges whether it is the same job's.
    pub changed_maker: u64,
    /// The lineage has changed a file that has no record, or the files of several other lineages.
    pub changed_older: u16,
    /// What the tally itself counts against.
    pub share: Share,
    /// One of the lineage's files was used by another job or a login, and has gone since.
    pub was_shared: u32,
}

impl Tally {
    pub fn has_flags(&self) -> bool {
        self.changed_maker != 0 || self.changed_older != 0 || self.was_shared != 0
    }
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Settings {
    /// How many records one job may have.
    pub quota: u32,
    /// The daemon's pid. The renames of a purge are no use of a file.
    pub daemon: u32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Description {
    /// For a segment, its shmid.
    pub inode: u64,
    /// Of 512 bytes.
    pub blocks: u64,
    /// The kernel's own `dev_t`.
    pub device: u32,
    pub uid: u32,
    pub mode: u32,
    pub links: u32,
    /// Not zero if it is open, mapped or attached.
    pub openers: u32,
    /// What holds its name, besides tmpfs: descriptors, working directories, mounts, and each entry
    /// of a directory.
    pub references: u32,
    /// These three describe the directory that it is in.
    pub parent_inode: u64,
    pub parent_uid: u32,
    pub parent_mode: u32,
    /// A file with no directory, such as a segment's, has only its name.
    pub path: FilePath,
}
