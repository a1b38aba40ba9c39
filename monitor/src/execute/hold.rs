//! One hold of a scheduler's locks, and the gap that follows it.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread::sleep;
use std::time::Duration;

use crate::domain::ids::Time;
use crate::domain::layout::LockId;
use crate::kernel::file_lock::Flock;
use crate::kernel::now;

const HOLD: Duration = Duration::from_millis(2);
/// flock is not fair: a waiter gets its turn only if we leave a gap.
pub const GAP: Duration = Duration::from_millis(1);

/// The gap holds for all of our tasks, or one would fill the gap that another leaves.
static GAP_ENDS: Mutex<Time> = Mutex::new(Time(Duration::ZERO));

/// How many of the schedulers' locks our tasks hold.
static HELD: AtomicUsize = AtomicUsize::new(0);

/// Some locks that we hold. A gap follows their release.
#[derive(Default)]
pub struct Locks(Vec<Flock>);

impl Locks {
    pub fn add(&mut self, lock: Flock) {
        HELD.fetch_add(1, Ordering::Relaxed);
        self.0.push(lock);
    }

    /// Whether a lock that was found taken may have been held by another of our tasks.
    pub fn may_be_ours() -> bool {
        HELD.load(Ordering::Relaxed) > 0
    }
}

pub struct Hold {
    /// No other hold has this number.
    pub number: u64,
    pub ids: BTreeSet<LockId>,
    pub until: Time,
    _locks: Locks,
}

impl Hold {
    /// Call it after the check that began at `locked`. Where that is slow, the hold lasts as long
    /// again, or most of it would be wasted.
    pub fn new(ids: BTreeSet<LockId>, locks: Locks, locked: Time) -> Self {
        static HOLDS: AtomicU64 = AtomicU64::new(0);
        let number = HOLDS.fetch_add(1, Ordering::Relaxed);
        Self { number, ids, until: now() + HOLD.max(now().since(locked)), _locks: locks }
    }
}

impl Drop for Locks {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            *GAP_ENDS.lock().unwrap_or_else(PoisonError::into_inner) = now() + GAP;
            HELD.fetch_sub(self.0.len(), Ordering::Relaxed);
        }
    }
}

pub fn wait_for_gap() {
    let ends = *GAP_ENDS.lock().unwrap_or_else(PoisonError::into_inner);
    sleep(ends.since(now()));
}
