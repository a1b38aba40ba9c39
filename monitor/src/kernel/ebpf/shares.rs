//! What each user has in the kernel's maps, and the marks of the lineages that got no room there.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use aya::maps::{Array, HashMap, MapData, MapError};
use cgsteward_ebpf::shares::{DAEMON_OVERFLOWS, MAX_MARKS, Mark, Pool, Share};
use zerocopy::transmute;

use super::Programs;
use crate::domain::descent::{Lineage, NoRoom, SharedMap};
use crate::domain::ids::Uid;
use crate::domain::processes::KernelLineages;

const POOLS: [(Pool, SharedMap); Pool::COUNT] = [
    (Pool::Processes, SharedMap::Processes),
    (Pool::Files, SharedMap::Files),
    (Pool::Tallies, SharedMap::Lineages),
];

pub struct Shares {
    maps: Mutex<Maps>,
    capacities: [u32; Pool::COUNT],
}

struct Maps {
    kernel_counts: Array<MapData, i64>,
    own_counts: Array<MapData, i64>,
    marks: HashMap<MapData, u64, [u8; size_of::<Mark>()]>,
    overflows: Array<MapData, u64>,
}

impl Programs {
    pub(super) fn take_shares(&mut self) -> Result<Shares> {
        let maps = Maps {
            kernel_counts: self.take_map("KERNEL_COUNTS")?,
            own_counts: self.take_map("DAEMON_COUNTS")?,
            marks: self.take_map("MARKS")?,
            overflows: self.take_map("OVERFLOWS")?,
        };
        Ok(Shares { maps: Mutex::new(maps), capacities: self.sizes.capacities() })
    }
}

impl Maps {
    fn count(&self, pool: Pool, share: Share) -> i64 {
        let counts = [&self.kernel_counts, &self.own_counts];
        counts.iter().filter_map(|counts| counts.get(&share.index(pool), 0).ok()).sum()
    }

    fn add(&mut self, pool: Pool, share: Share, amount: i64) {
        // Each index lies within the array.
        if let Ok(count) = self.own_counts.get(&share.index(pool), 0) {
            self.own_counts.set(share.index(pool), count + amount, 0).ok();
        }
    }

    /// For an entry that we could neither add nor mark, and that may have been any job's.
    fn count_overflow(&mut self) {
        if let Ok(count) = self.overflows.get(&DAEMON_OVERFLOWS, 0) {
            self.overflows.set(DAEMON_OVERFLOWS, count + 1, 0).ok();
        }
    }
}

impl Shares {
    fn maps(&self) -> MutexGuard<'_, Maps> {
        self.maps.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn has_room(&self, pool: Pool, share: Share) -> bool {
        let maps = self.maps();
        share.has_room(self.capacities[pool as usize], |share| maps.count(pool, share))
    }

    /// Takes 1 for an entry that we have added, and -1 for one that we have removed.
    pub(super) fn count(&self, pool: Pool, share: Share, amount: i64) {
        let mut maps = self.maps();
        maps.add(pool, share, amount);
        maps.add(pool, share.total(), amount);
    }

    pub(super) fn note_failure(&self, pool: Pool, lineage: Lineage, Uid(uid): Uid) {
        let mut maps = self.maps();
        maps.add(pool, Share::FAILURES, 1);
        let mark: [u8; size_of::<Mark>()] = transmute!(Mark { pool: pool as u32, uid });
        if maps.marks.insert(lineage.0, mark, 0).is_err() {
            maps.count_overflow();
        }
    }

    /// For a failure that no mark can be kept for.
    pub(super) fn note_overflow(&self, pool: Pool) {
        let mut maps = self.maps();
        maps.add(pool, Share::FAILURES, 1);
        maps.count_overflow();
    }

    /// How often something got no room, and it is not known whose it was.
    pub(super) fn overflows(&self) -> Result<u64> {
        let maps = self.maps();
        Ok(maps.overflows.iter().sum::<Result<_, _>>()?)
    }

    /// A mark that cannot be read counts as set.
    pub(super) fn is_marked(&self, lineage: Lineage) -> bool {
        !matches!(self.maps().marks.get(&lineage.0, 0), Err(MapError::KeyNotFound))
    }

    pub fn unmark(&self, lineage: Lineage) {
        // It may have no mark.
        self.maps().marks.remove(&lineage.0).ok();
    }

    /// Adds the marks, and the counts of failed inserts.
    pub fn read(&self, lineages: &mut KernelLineages) -> Result<()> {
        let maps = self.maps();
        for entry in maps.marks.iter() {
            let (lineage, bytes) = entry?;
            lineages.untraced.extend(no_room(transmute!(bytes)).map(|it| (Lineage(lineage), it)));
        }
        lineages.are_marks_full = lineages.untraced.len() >= MAX_MARKS as usize;
        for (pool, map) in POOLS {
            lineages.failed_inserts.insert(map, maps.count(pool, Share::FAILURES).try_into()?);
        }
        Ok(())
    }
}

pub(super) fn no_room(Mark { pool, uid }: Mark) -> Option<NoRoom> {
    Some(NoRoom { map: POOLS.get(pool as usize)?.1, user: Uid(uid) })
}
