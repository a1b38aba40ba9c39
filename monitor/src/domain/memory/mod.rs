//! Memory cgroups that were removed and live on, and how near the node is to running out of ids.

mod census;

use std::time::Duration;

pub use self::census::{AncestorKind, Cause, Census, Dying, Memcg, PinnedBytes};
use super::error::TaskError;
use super::ids::HierarchyId;

/// `MEM_CGROUP_ID_MAX`. Past it, mkdir fails with ENOSPC.
pub const ID_LIMIT: usize = 65_535;

#[derive(Clone, Debug)]
pub struct MemcgReading {
    /// The hierarchy that has the memory controller.
    pub hierarchy: HierarchyId,
    /// On the whole node, since all of it shares the ids.
    pub live: usize,
    /// What the kernel itself says, which on v2 before 6.12 includes cgroups of other controllers.
    pub kernel_dying: usize,
    /// Before Linux 4.7 a dying cgroup kept its id.
    pub dying_hold_ids: bool,
    pub census: Result<Census, TaskError>,
    /// Bytes by type: `slab`, `percpu` and `jobs`.
    pub kernel_memory: Vec<(&'static str, u64)>,
    /// The CPU time that this reading took.
    pub cost: Duration,
}

/// What the kernel counts by itself, which costs next to nothing to read.
#[derive(Clone, Copy, Debug)]
pub enum KernelCount {
    Dying(usize),
    /// All that v1 gives.
    LiveAndDying(usize),
}

impl KernelCount {
    pub fn dying(self, live: usize) -> usize {
        match self {
            Self::Dying(dying) => dying,
            Self::LiveAndDying(all) => all.saturating_sub(live),
        }
    }
}

impl MemcgReading {
    pub fn dying(&self) -> usize {
        let whole = self.census.as_ref().ok().filter(|census| !census.partial);
        whole.map_or(self.kernel_dying, |census| census.dying.len())
    }

    pub fn ids_used(&self) -> usize {
        self.live + if self.dying_hold_ids { self.kernel_dying } else { 0 }
    }
}
