//! Where the kernel makes, uses, changes and frees tmpfs files and System V segments.
//!
//! No tracepoint sees this, so these are on the security hooks, whose first arguments have not
//! changed since Linux 4.17. Those on files run for every filesystem, and none wakes the daemon.
//!
//! Each is there twice, for fentry and for the BPF LSM, and the loader takes one set. An LSM
//! program that returns zero leaves the other modules' verdict as it is. It can be preempted by
//! another call of itself, so nothing here may use a per-CPU map.

use aya_ebpf::macros::{fentry, lsm};
use aya_ebpf::programs::{FEntryContext, LsmContext};
use cgsteward_ebpf::Field;

use crate::files::{
    is_on_tmpfs, on_follow, on_free, on_new_inode, on_new_name, on_new_segment, on_open, on_unlink,
    on_use,
};
use crate::kernel::typed_member;

#[fentry(function = "security_inode_init_security")]
pub fn file_create(context: FEntryContext) -> u32 {
    let (inode, directory) = (context.arg(0), context.arg(1));
    if is_on_tmpfs(inode) {
        on_new_inode(inode, directory);
    }
    0
}

/// From Linux 6.6, `inode_init_security` is called only if some module keeps xattrs. This hook also
/// sees a hard link, whose inode has a name already, and a memfd, which has no directory.
#[lsm(hook = "d_instantiate")]
pub fn file_create_lsm(context: LsmContext) -> i32 {
    let (dentry, inode) = (context.arg(0), context.arg(1));
    if inode != 0 && is_on_tmpfs(inode) && typed_member::<u64>(inode, Field::InodeAliases) == 0 {
        let parent = typed_member(dentry, Field::DentryParent);
        // A dentry with no directory is its own parent, and has no inode yet.
        let directory = typed_member(parent, Field::DentryInode);
        if directory != 0 {
            on_new_inode(inode, directory);
        }
    }
    0
}

#[fentry(function = "security_file_open")]
pub fn file_open(context: FEntryContext) -> u32 {
    on_open(context.arg(0));
    0
}

#[lsm(hook = "file_open")]
pub fn file_open_lsm(context: LsmContext) -> i32 {
    on_open(context.arg(0));
    0
}

#[fentry(function = "security_inode_follow_link")]
pub fn file_follow(context: FEntryContext) -> u32 {
    on_follow(context.arg(1));
    0
}

#[lsm(hook = "inode_follow_link")]
pub fn file_follow_lsm(context: LsmContext) -> i32 {
    on_follow(context.arg(1));
    0
}

#[fentry(function = "security_inode_unlink")]
pub fn file_unlink(context: FEntryContext) -> u32 {
    on_unlink(context.arg(1));
    0
}

#[lsm(hook = "inode_unlink")]
pub fn file_unlink_lsm(context: LsmContext) -> i32 {
    on_unlink(context.arg(1));
    0
}

#[fentry(function = "security_inode_link")]
pub fn file_link(context: FEntryContext) -> u32 {
    on_new_name(context.arg(0));
    0
}

#[lsm(hook = "inode_link")]
pub fn file_link_lsm(context: LsmContext) -> i32 {
    on_new_name(context.arg(0));
    0
}

/// Whatever has the new name is replaced or exchanged, and so is changed too.
#[fentry(function = "security_inode_rename")]
pub fn file_rename(context: FEntryContext) -> u32 {
    on_new_name(context.arg(1));
    on_new_name(context.arg(3));
    0
}

#[lsm(hook = "inode_rename")]
pub fn file_rename_lsm(context: LsmContext) -> i32 {
    on_new_name(context.arg(1));
    on_new_name(context.arg(3));
    0
}

#[fentry(function = "shmem_evict_inode")]
pub fn file_free(context: FEntryContext) -> u32 {
    on_free(context.arg(0));
    0
}

#[lsm(hook = "inode_free_security")]
pub fn file_free_lsm(context: LsmContext) -> i32 {
    let inode = context.arg(0);
    if is_on_tmpfs(inode) {
        on_free(inode);
    }
    0
}

#[fentry(function = "security_shm_alloc")]
pub fn segment_create(context: FEntryContext) -> u32 {
    on_new_segment(context.arg(0));
    0
}

#[lsm(hook = "shm_alloc_security")]
pub fn segment_create_lsm(context: LsmContext) -> i32 {
    on_new_segment(context.arg(0));
    0
}

#[fentry(function = "security_shm_shmat")]
pub fn segment_attach(context: FEntryContext) -> u32 {
    on_use(context.arg(0));
    0
}

#[lsm(hook = "shm_shmat")]
pub fn segment_attach_lsm(context: LsmContext) -> i32 {
    on_use(context.arg(0));
    0
}

#[fentry(function = "security_shm_free")]
pub fn segment_free(context: FEntryContext) -> u32 {
    on_free(context.arg(0));
    0
}

#[lsm(hook = "shm_free_security")]
pub fn segment_free_lsm(context: LsmContext) -> i32 {
    on_free(context.arg(0));
    0
}
