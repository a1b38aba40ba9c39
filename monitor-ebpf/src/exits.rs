//! What the kernel forgets when a thread exits, and who signalled a process that may be a job's script.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The sums of a lineage's threads that have exited since the daemon last took them.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Exited {
    pub runtime_ns: i64,
    /// The time spent runnable, and waiting for a CPU.
    pub wait_ns: i64,
    pub read_bytes: i64,
    pub written_bytes: i64,
}

/// The last signal that a process was sent.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Sender {
    /// The name of the process that sent it.
    pub comm: [u8; 16],
    /// That process's real uid, or [`KERNEL`].
    pub uid: u32,
    pub signal: u32,
}

// These two are no uids.
pub const KERNEL: u32 = u32::MAX;
pub const UNSEEN: u32 = u32::MAX - 1;
