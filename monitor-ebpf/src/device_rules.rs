//! The exceptions of a v1 devices cgroup, which no file shows while its default is to allow.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// A node with eight GPUs in MIG mode has about 200.
pub const MAX_EXCEPTIONS: usize = 512;
/// What the program returns if it could not read the whole list. Otherwise that is the list's length.
pub const FAILED: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Exception {
    /// All ones stands for any number.
    pub major: u32,
    pub minor: u32,
    /// `DEVCG_DEV_BLOCK` or `DEVCG_DEV_CHAR`.
    pub kind: u16,
    /// The `DEVCG_ACC_` bits.
    pub access: u16,
}

pub type Exceptions = [Exception; MAX_EXCEPTIONS];
