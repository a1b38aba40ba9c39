//! The map from each process to its lineage, and what the programs need to tell a supervisor.
//!
//! A lineage is a random number. One starts when a supervisor forks and when a process is moved to
//! a cgroup, and every later child inherits it. An event tells the daemon how each one started.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::shares::Share;

/// A supervisor whose arguments are longer than this starts a lineage of no known job.
pub const TITLE_BYTES: usize = 256;
pub const MAX_ACCOUNTS: usize = 16;
pub const MAX_PROGRAMS: usize = 4;
/// Set in each lineage that the kernel starts, and in none that the daemon seeds.
pub const FROM_KERNEL: u64 = 1 << 63;
/// `PID_MAX_LIMIT` is two to this power.
pub const PID_BITS: u32 = 22;

/// A later process with the same pid has another key.
#[inline(always)]
pub fn key(pid: u32, start_ticks: u64) -> u64 {
    start_ticks << PID_BITS | u64::from(pid)
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Entry {
    pub lineage: u64,
    /// The map reuses a slot at once, so a reader checks that it still holds this process.
    pub pid: u32,
    /// Of the supervisor's title, until the process calls `exec`. Otherwise zero.
    pub title_checksum: u32,
    pub share: Share,
    /// Not zero if the process was moved to a cgroup, or is a supervisor's child that has run a program
    /// as a user. One of those is its job's script, so their exits are events.
    pub is_watched: u16,
    pub padding: u32,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Settings {
    pub nanoseconds_per_tick: u64,
    /// The uids that a supervisor may have. The rest are zero, which is root's.
    pub accounts: [u32; MAX_ACCOUNTS],
    pub programs: [Prefix; MAX_PROGRAMS],
    /// The name of the daemon that runs a scheduler's prolog.
    pub prolog_parent: Prefix,
}

/// The start of a file's name. With an empty mask it matches nothing.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Prefix {
    pub bytes: [u64; 2],
    pub mask: [u64; 2],
}

impl Prefix {
    #[inline(always)]
    pub fn matches(&self, name: [u64; 2]) -> bool {
        self.mask[0] != 0
            && name[0] & self.mask[0] == self.bytes[0]
            && name[1] & self.mask[1] == self.bytes[1]
    }
}
