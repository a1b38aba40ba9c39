//! What the walk of the kernel's memory cgroup tree hands back.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The verifier follows each step of a batch, and its time grows faster than their number.
pub const BATCH_NODES: usize = 16;
pub const NAME_BYTES: usize = 256;

/// Return value: go on from the batch's cursor.
pub const MORE: u32 = 0;
/// Return value: nothing follows.
pub const DONE: u32 = 1;
/// Return value: the cgroup that the arguments name was freed, or a read failed.
pub const STALE: u32 = 2;

/// Bits of `cgroup_subsys_state.flags`, unchanged since Linux 4.12.
pub const CSS_ONLINE: u32 = 1 << 1;
pub const CSS_RELEASED: u32 = 1 << 2;
pub const CSS_DYING: u32 = 1 << 4;

/// A `cgroup_subsys_state`. Its address may be reused; its serial number never is.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Css {
    pub address: u64,
    pub serial: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Node {
    pub css: Css,
    /// Zero for the root.
    pub parent_serial: u64,
    pub cgroup_id: u64,
    /// Includes every descendant.
    pub usage_pages: i64,
    pub flags: u32,
    pub name_length: u32,
    pub name: [u8; NAME_BYTES],
}

/// The next nodes of a pre-order walk.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Batch {
    pub cursor: Css,
    /// Non-zero once the cursor's descendants have been visited.
    pub climbing: u32,
    pub count: u32,
    pub nodes: [Node; BATCH_NODES],
}

/// The kernel's own page counts for one memory cgroup on one NUMA node, without descendants.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Pages {
    /// `lru_zone_size[zone][list]`.
    pub lists: [i64; 32],
    /// `lrugen.nr_pages[generation][anon or file][zone]`, which multi-gen LRU uses instead.
    pub generations: [i64; 48],
}
