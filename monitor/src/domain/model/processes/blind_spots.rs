//! Knows which jobs the probes have not seen whole. What such a job left is never purged.

use std::collections::BTreeSet;

use crate::domain::ids::{ProcessId, Time};
use crate::domain::job::JobKey;
use crate::domain::processes::ProcessTable;

#[derive(Default)]
pub struct BlindSpots {
    /// The probes were attached at this many clock ticks since boot.
    pub traced_since: u64,
    /// The jobs that an earlier daemon knew. One of them can come back with new processes only.
    pub earlier_jobs: BTreeSet<JobKey>,
    /// The probes' count of what they have missed, at the last reading.
    pub misses: u64,
    /// When something was last missed, until a reading that began after it has come in.
    gap: Option<Time>,
}

impl BlindSpots {
    pub fn predates_probes(&self, process: ProcessId) -> bool {
        process.start_ticks <= self.traced_since
    }

    pub fn note_gap(&mut self, now: Time) {
        self.gap = Some(now);
    }

    /// Whether a job that is known now may have begun before something was missed.
    pub fn has_gap(&self) -> bool {
        self.gap.is_some()
    }

    /// Returns whether a job that is known after this reading may have begun before a gap.
    pub fn on_reading(&mut self, table: &ProcessTable) -> bool {
        let misses = table.kernel.as_ref().map_or(self.misses, |kernel| kernel.misses);
        let has_gap = self.has_gap() || misses != self.misses;
        self.misses = misses;
        self.gap.take_if(|gap| *gap < table.began);
        has_gap
    }
}
