//! Copies the exceptions of a v1 devices cgroup. It is run on demand, with a descriptor of its directory.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::bpf_get_current_task;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;
use cgsteward_ebpf::Field;
use cgsteward_ebpf::device_rules::{Exception, Exceptions, FAILED};

use crate::kernel::{element, lookup, member, read};

#[map]
static EXCEPTIONS: Array<Exceptions> = Array::with_max_entries(1, 0);

/// aya's macro would drop its result.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn device_rules(context: *mut c_void) -> u32 {
    copy(RawTracePointContext::new(context).arg(0)).unwrap_or(FAILED)
}

#[inline(always)]
fn copy(descriptor: u64) -> Option<u32> {
    // SAFETY: this helper takes no argument and cannot fail.
    let table =
        member(member(unsafe { bpf_get_current_task() }, Field::TaskFiles)?, Field::FilesTable)?;
    let file = read(member::<u64>(table, Field::TableFiles)? + descriptor * 8)?;
    let node = member(member(file, Field::FileInode)?, Field::InodePrivate)?;
    let cgroup = member(node, Field::KernfsPrivate)?;
    let devices = element(cgroup, Field::CgroupSubsys, lookup(Field::DevicesSubsysIndex))?;
    let head = devices + lookup(Field::DeviceExceptions);
    // SAFETY: the slot is valid, and the daemon runs this program once at a time.
    let copies = unsafe { &mut *EXCEPTIONS.get_ptr_mut(0)? };
    let mut link: u64 = read(head)?;
    for (count, copy) in (0..).zip(copies) {
        if link == head {
            return Some(count);
        }
        let item = link - lookup(Field::ExceptionList);
        *copy = Exception {
            major: member(item, Field::ExceptionMajor)?,
            minor: member(item, Field::ExceptionMinor)?,
            kind: member(item, Field::ExceptionType)?,
            access: member(item, Field::ExceptionAccess)?,
        };
        link = read(link)?;
    }
    None
}
