//! Our own heap.
#![allow(unsafe_code, reason = "glibc's allocator has no safe wrapper")]

/// Call it before any thread starts. Each would get an arena, whose free end [`trim`] leaves alone.
pub fn use_one_arena() {
    // SAFETY: it takes no pointer.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Gives free pages back to the kernel. A scan, a report or a parse of BTF makes many small pieces,
/// and glibc would keep them.
pub fn trim() {
    // SAFETY: it takes no pointer, and touches only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
