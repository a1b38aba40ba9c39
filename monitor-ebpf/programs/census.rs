//! Walks the tree of memory cgroups, removed ones included, when userspace runs these programs.
//!
//! Each run is one RCU read section, so a cgroup that is linked when it starts stays readable.
//! Between runs anything may be freed, so each run first validates the cgroup that it was given.
//! These do without aya's `raw_tracepoint` macro, which discards the return value.

use core::ffi::c_void;

use aya_ebpf::helpers::{bpf_get_current_task, bpf_probe_read_kernel_buf};
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;
use cgsteward_ebpf::Field;
use cgsteward_ebpf::census::{BATCH_NODES, Batch, Css, DONE, MORE, Pages, STALE};
use zerocopy::IntoBytes;

use crate::kernel::{cgroup_id, cgroup_name, element, lookup, member, read, string, validate};

/// How far below the root the caller's own memory cgroup may be.
const CALLER_DEPTH: u32 = 64;

#[map]
static BATCH: Array<Batch> = Array::with_max_entries(1, 0);
#[map]
static PAGES: Array<Pages> = Array::with_max_entries(1, 0);

/// Arguments: the cursor's address (zero to begin), its serial number, and whether it is climbing.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn census(context: *mut c_void) -> u32 {
    let context = RawTracePointContext::new(context);
    let cursor = Css { address: context.arg(0), serial: context.arg(1) };
    walk(cursor, context.arg(2)).unwrap_or(STALE)
}

/// Arguments: a cgroup's address, its serial number, and a NUMA node.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn census_pages(context: *mut c_void) -> u32 {
    let context = RawTracePointContext::new(context);
    let css = Css { address: context.arg(0), serial: context.arg(1) };
    copy_page_counts(css, context.arg(2)).map_or(STALE, |()| DONE)
}

#[inline(always)]
fn walk(cursor: Css, climbing: u32) -> Option<u32> {
    // SAFETY: the slot is valid, and its one user runs one program at a time.
    let batch = unsafe { &mut *BATCH.get_ptr_mut(0)? };
    batch.count = 0;
    if cursor.address == 0 {
        return visit(batch, root()?).map(|()| MORE);
    }
    validate(cursor)?;
    (batch.cursor, batch.climbing) = (cursor, climbing);
    for _ in 0..BATCH_NODES {
        let status = step(batch);
        if status != MORE {
            return Some(status);
        }
    }
    Some(MORE)
}

/// Moves the cursor to its first child, else its next sibling, else its parent.
#[inline(never)]
fn step(batch: &mut Batch) -> u32 {
    let here = batch.cursor.address;
    let mut advance = || {
        if batch.climbing == 0 {
            let head = here + lookup(Field::CssChildren);
            let first: u64 = read(head)?;
            if first != head {
                return visit(batch, first - lookup(Field::CssSibling)).map(|()| MORE);
            }
        }
        let parent: u64 = member(here, Field::CssParent)?;
        if parent == 0 {
            return Some(DONE);
        }
        let next: u64 = member(here, Field::CssSibling)?;
        if next != parent + lookup(Field::CssChildren) {
            return visit(batch, next - lookup(Field::CssSibling)).map(|()| MORE);
        }
        batch.cursor = Css { address: parent, serial: member(parent, Field::CssSerial)? };
        batch.climbing = 1;
        Some(MORE)
    };
    advance().unwrap_or(STALE)
}

#[inline(always)]
fn visit(batch: &mut Batch, css: u64) -> Option<()> {
    let node = &mut batch.nodes[batch.count as usize % BATCH_NODES];
    let cgroup = member(css, Field::CssCgroup)?;
    node.css = Css { address: css, serial: member(css, Field::CssSerial)? };
    node.parent_serial = match member(css, Field::CssParent)? {
        0 => 0,
        parent => member(parent, Field::CssSerial)?,
    };
    node.cgroup_id = cgroup_id(cgroup)?;
    node.flags = member(css, Field::CssFlags)?;
    // A `mem_cgroup` begins with its css.
    node.usage_pages = member(css, Field::MemcgUsage)?;
    node.name_length = string(cgroup_name(cgroup)?, &mut node.name)?;
    (batch.cursor, batch.climbing) = (node.css, 0);
    batch.count += 1;
    Some(())
}

#[inline(always)]
fn root() -> Option<u64> {
    // SAFETY: this helper takes no argument and cannot fail.
    let set = member(unsafe { bpf_get_current_task() }, Field::TaskCgroups)?;
    let mut css = element(set, Field::SetSubsys, lookup(Field::MemorySubsysIndex))?;
    for _ in 0..CALLER_DEPTH {
        match member(css, Field::CssParent)? {
            0 => return Some(css),
            parent => css = parent,
        }
    }
    None
}

#[inline(always)]
fn copy_page_counts(css: Css, numa_node: u64) -> Option<()> {
    validate(css)?;
    // SAFETY: the slot is valid, and its one user runs one program at a time.
    let pages = unsafe { &mut *PAGES.get_ptr_mut(0)? };
    let node = element(css.address, Field::MemcgNodeinfo, numa_node)?;
    copy(node, Field::NodeLruSizes, Field::NodeLruSizesLength, pages.lists.as_mut_bytes())?;
    let generations = pages.generations.as_mut_bytes();
    copy(node, Field::NodeGenerationSizes, Field::NodeGenerationSizesLength, generations)
}

#[inline(always)]
fn copy(structure: u64, field: Field, length: Field, buffer: &mut [u8]) -> Option<()> {
    let buffer = buffer.get_mut(..usize::try_from(lookup(length)).ok()?)?;
    // SAFETY: the helper fails on a bad address, and writes only within the buffer.
    unsafe { bpf_probe_read_kernel_buf((structure + lookup(field)) as *const u8, buffer) }.ok()
}
