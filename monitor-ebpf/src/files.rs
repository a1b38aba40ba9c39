//! The record of who made each tmpfs file and System V segment, and who else has used it.
//!
//! Its key is the kernel's address of the inode or the segment. The probes remove a record before
//! that address can be used again. Whatever has no record is of no known job.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::cache::FilePath;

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
    /// [`Settings::epoch`] when it was made.
    pub epoch: u32,
    /// [`INODE`] or [`SEGMENT`].
    pub kind: u32,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Settings {
    /// How many records one job may have.
    pub quota: u32,
    /// How many calls the probes were known to have missed.
    pub epoch: u32,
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
    /// Not zero if it is open, mapped, attached, mounted or a directory with anything in it.
    pub in_use: u64,
    /// A file with no directory, such as a segment's, has only its name.
    pub path: FilePath,
}
