//! Counts what each user has in the maps, and marks the lineages that get no room.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use cgsteward_ebpf::event::{self, Header};
use cgsteward_ebpf::shares::{COUNTS, DAEMON_OVERFLOWS, MAX_MARKS, Mark, Pool, Share};
use zerocopy::IntoBytes;

use crate::events::submit;
use crate::kernel::add;

/// The daemon cannot add to a count atomically, so each count is the sum of ours and its own.
#[map]
static KERNEL_COUNTS: Array<i64> = Array::with_max_entries(COUNTS, 0);
#[map]
static DAEMON_COUNTS: Array<i64> = Array::with_max_entries(COUNTS, 0);
/// By lineage. It is preallocated, since tracepoints write it.
#[map]
static MARKS: HashMap<u64, Mark> = HashMap::with_max_entries(MAX_MARKS, 0);
/// How often a lineage could not be marked, so that any job may be the untraced one.
#[map]
static OVERFLOWS: Array<i64> = Array::with_max_entries(DAEMON_OVERFLOWS + 1, 0);

#[unsafe(no_mangle)]
static CAPACITIES: [u32; Pool::COUNT] = [0; Pool::COUNT];

#[inline(always)]
pub fn has_room(pool: Pool, share: Share) -> bool {
    // SAFETY: the reference is valid. The read is volatile since the loader replaces the zeros.
    let capacity = unsafe { core::ptr::read_volatile(&CAPACITIES[pool as usize]) };
    share.has_room(
        capacity,
        #[inline(always)]
        |share| {
            let index = share.index(pool);
            KERNEL_COUNTS.get(index).map_or(0, |count| *count)
                + DAEMON_COUNTS.get(index).map_or(0, |count| *count)
        },
    )
}

/// Takes 1 for an entry that has been added, and -1 for one that has been removed.
#[inline(always)]
pub fn count(pool: Pool, share: Share, amount: i64) {
    add_to(share.index(pool), amount);
    add_to(share.total().index(pool), amount);
}

#[inline(always)]
fn add_to(index: u32, amount: i64) {
    if let Some(count) = KERNEL_COUNTS.get_ptr_mut(index) {
        add(count, amount);
    }
}

/// Only a lineage's first failure is an event.
#[inline(always)]
pub fn note_failure(pool: Pool, lineage: u64, uid: u32) {
    add_to(Share::FAILURES.index(pool), 1);
    if MARKS.get_ptr(lineage).is_some() {
        return;
    }
    let pool = pool as u32;
    if MARKS.insert(lineage, Mark { pool, uid }, BPF_NOEXIST.into()).is_ok() {
        let kind = event::UNTRACED;
        let header = Header { kind, lineage, errno: pool, actor_uid: uid, ..Header::default() };
        submit(header.as_bytes());
    // Another CPU may have come first.
    } else if MARKS.get_ptr(lineage).is_none()
        && let Some(count) = OVERFLOWS.get_ptr_mut(0)
    {
        add(count, 1);
    }
}
