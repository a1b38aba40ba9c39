//! Finds the files whose cached pages are charged to a memory cgroup, when userspace runs these.
//!
//! The LRU lists are read without their lock, so a folio can be freed or move to another cgroup's
//! list under the walk. Each one is therefore checked for its owner before it is reported.

use core::ffi::c_void;

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;
use cgsteward_ebpf::Field;
use cgsteward_ebpf::cache::{BATCH_FOLIOS, FilePath, Folio, FolioBatch};
use cgsteward_ebpf::census::{Css, DONE, MORE, STALE};

use crate::kernel::{
    POINTER_FLAGS, copy_path, dentry_of, element, has, lookup, member, read, validate,
};

#[map]
static FOLIOS: Array<FolioBatch> = Array::with_max_entries(1, 0);
#[map]
static FILE_PATH: Array<FilePath> = Array::with_max_entries(1, 0);

/// Arguments: a cgroup's address, its serial number, a NUMA node, the offset of a list's head in
/// that node's `mem_cgroup_per_node`, and the cursor (zero to begin).
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn cached_folios(context: *mut c_void) -> u32 {
    let context = RawTracePointContext::new(context);
    let css = Css { address: context.arg(0), serial: context.arg(1) };
    walk(css, context.arg(2), context.arg(3), context.arg(4)).unwrap_or(STALE)
}

/// Arguments: the address of a folio, and the inode number that its file should have.
/// A file that is in use gives no path.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn cached_file_path(context: *mut c_void) -> u32 {
    let context = RawTracePointContext::new(context);
    path_of(context.arg(0), context.arg(1)).map_or(STALE, |()| DONE)
}

#[inline(always)]
fn walk(css: Css, numa_node: u64, list: u64, cursor: u64) -> Option<u32> {
    // SAFETY: the slot is valid, and its one user runs one program at a time.
    let batch = unsafe { &mut *FOLIOS.get_ptr_mut(0)? };
    batch.count = 0;
    validate(css)?;
    let head = element(css.address, Field::MemcgNodeinfo, numa_node)? + list;
    batch.cursor = if cursor == 0 { read(head)? } else { cursor };
    for _ in 0..BATCH_FOLIOS {
        let status = step(batch, css.address, head);
        if status != MORE {
            return Some(status);
        }
    }
    Some(MORE)
}

#[inline(never)]
#[expect(clippy::cast_possible_truncation, reason = "the count is at most a batch")]
fn step(batch: &mut FolioBatch, memcg: u64, head: u64) -> u32 {
    let entry = batch.cursor;
    if entry == head {
        return DONE;
    }
    let mut advance = || {
        let address = entry - lookup(Field::FolioLru);
        let folio = &mut batch.folios[batch.count as usize % BATCH_FOLIOS];
        *folio = Folio { address, inode: 0, index: 0, device: 0, pages: 1 };
        describe(folio)?;
        batch.cursor = read(entry)?;
        let owner = member::<u64>(address, Field::FolioMemcg)? & !POINTER_FLAGS;
        (owner == memcg).then(|| batch.count += 1)
    };
    advance().map_or(STALE, |()| MORE)
}

#[inline(always)]
fn describe(folio: &mut Folio) -> Option<()> {
    let mapping: u64 = member(folio.address, Field::FolioMapping)?;
    if mapping == 0 || mapping & POINTER_FLAGS != 0 {
        return Some(());
    }
    let inode = member(mapping, Field::MappingHost)?;
    folio.inode = member(inode, Field::InodeNumber)?;
    folio.device = member(member(inode, Field::InodeSuperblock)?, Field::SuperblockDevice)?;
    folio.index = member(folio.address, Field::FolioIndex)?;
    // A folio begins with its flags.
    if has(Field::FolioPages) && read::<u64>(folio.address)? >> lookup(Field::HeadFlagBit) & 1 != 0
    {
        folio.pages = member(folio.address, Field::FolioPages)?;
    }
    Some(())
}

#[inline(always)]
fn path_of(folio: u64, number: u64) -> Option<()> {
    // SAFETY: the slot is valid, and its one user runs one program at a time.
    let path = unsafe { &mut *FILE_PATH.get_ptr_mut(0)? };
    let inode = member(member(folio, Field::FolioMapping)?, Field::MappingHost)?;
    let dentry = dentry_of(inode)?;
    if member::<u64>(inode, Field::InodeNumber)? != number || is_in_use(inode, dentry)? {
        return None;
    }
    copy_path(path, dentry)
}

/// It is open or mapped under this name, or has a lease under any.
#[inline(always)]
fn is_in_use(inode: u64, dentry: u64) -> Option<bool> {
    let has_lease = match member::<u64>(inode, Field::InodeLocks)? {
        0 => false,
        locks => member::<u64>(locks, Field::LocksLeases)? != locks + lookup(Field::LocksLeases),
    };
    Some(has_lease || member::<u32>(dentry, Field::DentryReferences)? != 0)
}
