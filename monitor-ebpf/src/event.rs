//! One record in the event ring buffer: a [`Header`], the cgroup's path, and the origin's path.
//! The origin's has its last name first.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The kernel's `TRACE_CGROUP_PATH_LEN`.
pub const PATH_BYTES: usize = 1024;

pub const MKDIR: u32 = 1;
pub const RMDIR: u32 = 2;
pub const ATTACH: u32 = 3;
pub const POPULATED: u32 = 4;
pub const EMPTIED: u32 = 5;
/// Has an `errno`, and no cgroup.
pub const MKDIR_FAILED: u32 = 6;
/// Its cgroup's path comes in the origin's place.
pub const OOM_KILL: u32 = 7;
/// A supervisor has forked under a new title. `task_comm` is its executable's name, `path_length`
/// the length of its arguments, and the text is the start of its arguments and environment.
pub const LAUNCH: u32 = 8;
/// A supervisor's child has called `exec` as a user. It has no cgroup.
pub const EXEC: u32 = 9;
/// A lineage has been marked. `errno` and `actor_uid` are the mark's fields, and there is no time.
pub const UNTRACED: u32 = 10;

/// A watched process has exited. It is `task_pid`, and `errno` is its wait status. If a signal ended it,
/// `actor_uid` and `actor_comm` are those of a [`crate::exits::Sender`].
pub const EXIT: u32 = 11;

/// A child of a scheduler's daemon has run a program as root, and has started a lineage. The text is
/// the start of its environment, and `path_length` is that text's length.
pub const SCRIPT: u32 = 12;
pub const ENVIRONMENT_BYTES: usize = 4096;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    /// `CLOCK_MONOTONIC`.
    pub time_ns: u64,
    pub cgroup_id: u64,
    /// When the attached process started, on `CLOCK_BOOTTIME`.
    pub task_start_ns: u64,
    /// For an OOM kill, the limit that was reached. Zero if the whole node ran out of memory.
    /// For the rmdir of a memory cgroup, its limit.
    pub limit_pages: u64,
    /// For an OOM kill, the depth of the cgroup that has that limit.
    pub limit_level: u32,
    /// For the rmdir of a memory cgroup, the most that was charged to it, up to 16 TiB. For an OOM
    /// kill, what is charged to the victim's cgroup, or zero.
    pub peak_pages: u32,
    /// The task's lineage before an attach. Zero is none.
    pub old_lineage: u64,
    /// Its lineage from now on.
    pub lineage: u64,
    /// Only for an OOM kill and a launch.
    pub task_comm: [u8; 16],
    pub task_pid: u32,
    pub kind: u32,
    pub hierarchy_id: u32,
    pub errno: u32,
    pub actor_pid: u32,
    pub actor_uid: u32,
    pub actor_comm: [u8; 16],
    pub path_length: u32,
    /// Zero where the cgroup that an attached task left is not known.
    pub origin_length: u32,
}
