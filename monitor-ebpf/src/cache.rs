//! What the walk of a memory cgroup's page cache hands back.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::census::NAME_BYTES;

/// Small, for the reason given at [`BATCH_NODES`](crate::census::BATCH_NODES).
pub const BATCH_FOLIOS: usize = 16;
/// A power of two, so that masking shows the verifier a bound.
pub const PATH_BYTES: usize = 4096;
/// A file that lies deeper than this in its filesystem has no path.
pub const PATH_LEVELS: u32 = 32;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Folio {
    pub address: u64,
    pub inode: u64,
    /// Where it lies in the file, in pages.
    pub index: u64,
    /// The kernel's own `dev_t`. Zero if no file backs it.
    pub device: u32,
    pub pages: u32,
}

/// The next folios of one LRU list.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct FolioBatch {
    /// The list entry of the folio that comes next.
    pub cursor: u64,
    pub count: u64,
    pub folios: [Folio; BATCH_FOLIOS],
}

/// A file's path in its filesystem, last name first, with a slash before each name.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct FilePath {
    pub length: u32,
    pub text: [u8; PATH_BYTES + NAME_BYTES + 4],
}
