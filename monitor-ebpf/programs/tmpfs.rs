//! Describes a tmpfs file or a System V segment without opening it, when userspace runs this.
//!
//! To open a user's file would break any lease on it, which sends its holder a fatal signal.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::bpf_get_current_task;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;
use cgsteward_ebpf::Field;
use cgsteward_ebpf::cache::PATH_BYTES;
use cgsteward_ebpf::census::{DONE, STALE};
use cgsteward_ebpf::files::{DESCRIPTOR, Description, FOLIO, INODE, SEGMENT};

use crate::kernel::{append_name, copy_path, dentry_of, has, is_tmpfs, lookup, member, read};

#[map]
static DESCRIPTION: Array<Description> = Array::with_max_entries(1, 0);

/// Arguments: what the next one is, such as [`INODE`], and its address.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn describe_file(context: *mut c_void) -> u32 {
    let context = RawTracePointContext::new(context);
    describe(context.arg(0), context.arg(1)).map_or(STALE, |()| DONE)
}

#[inline(always)]
fn describe(kind: u32, address: u64) -> Option<()> {
    // SAFETY: the slot is valid, and its one user runs one program at a time.
    let found = unsafe { &mut *DESCRIPTION.get_ptr_mut(0)? };
    let inode = match kind {
        INODE => address,
        SEGMENT => return describe_segment(found, address - lookup(Field::SegmentPermissions)),
        FOLIO => member(member(address, Field::FolioMapping)?, Field::MappingHost)?,
        _ => member(own_file(address)?, Field::FileInode)?,
    };
    let superblock = member(inode, Field::InodeSuperblock)?;
    is_tmpfs(member(superblock, Field::SuperblockMagic)?).then_some(())?;
    found.device = member(superblock, Field::SuperblockDevice)?;
    found.inode = member(inode, Field::InodeNumber)?;
    found.blocks = member(inode, Field::InodeBlocks)?;
    found.uid = member(inode, Field::InodeOwner)?;
    found.mode = member::<u16>(inode, Field::InodeMode)?.into();
    found.links = member(inode, Field::InodeLinks)?;
    found.path.length = 0;
    if kind == INODE && found.links == 0 {
        return Some(());
    }

    // tmpfs itself holds one reference to each name. The inode's counts cover its other names.
    let (dentry, own_references) = (dentry_of(inode)?, if kind == DESCRIPTOR { 2 } else { 1 });
    let readers = if has(Field::InodeReaders) { member(inode, Field::InodeReaders)? } else { 0 };
    found.references = member::<u32>(dentry, Field::DentryReferences)?.wrapping_sub(own_references);
    found.openers = readers | member::<u32>(inode, Field::InodeWriters)?;
    let parent = member(dentry, Field::DentryParent)?;
    let directory = member(parent, Field::DentryInode)?;
    found.parent_inode = member(directory, Field::InodeNumber)?;
    found.parent_uid = member(directory, Field::InodeOwner)?;
    found.parent_mode = member::<u16>(directory, Field::InodeMode)?.into();
    if parent == dentry {
        let name = member(dentry, Field::DentryName)?;
        return append_name::<PATH_BYTES>(&mut found.path.text, (0, &mut found.path.length), name);
    }
    copy_path(&mut found.path, dentry)
}

/// One that has been destroyed has no file.
#[inline(always)]
fn describe_segment(found: &mut Description, segment: u64) -> Option<()> {
    let inode = member(member(segment, Field::SegmentFile)?, Field::FileInode)?;
    (found.device, found.mode, found.links, found.path.length) = (0, 0, 1, 0);
    found.inode = member::<u32>(segment, Field::SegmentId)?.into();
    found.blocks = member(inode, Field::InodeBlocks)?;
    found.uid = member(segment, Field::SegmentOwner)?;
    found.references = 0;
    found.openers = (member::<u64>(segment, Field::SegmentAttaches)? != 0).into();
    Some(())
}

#[inline(always)]
fn own_file(descriptor: u64) -> Option<u64> {
    // SAFETY: this helper takes no argument and cannot fail.
    let task = unsafe { bpf_get_current_task() };
    let table = member(member(task, Field::TaskFiles)?, Field::FilesTable)?;
    read(member::<u64>(table, Field::TableFiles)? + descriptor * 8)
}
