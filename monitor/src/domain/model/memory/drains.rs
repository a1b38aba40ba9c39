//! Follows the dying cgroups of jobs whose files have been purged, and says where to drain them.
//!
//! One drain is often not enough. It gives way to a job that starts and to another reclaim, and it
//! cannot free a page that is dirty, that a filesystem's journal holds, or that the next job is using.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::domain::ids::{CgroupId, Time};
use crate::domain::job::JobKey;
use crate::domain::memory::{Cause, Dying};
use crate::domain::model::policy::Policy;

/// From the purge to the first census, and from each to the next. The kernel releases a cgroup
/// some time after its last page, and by default writes a dirty page back within 35 s.
const DELAYS: [Duration; 4] = [
    Duration::from_secs(1),
    Duration::from_secs(5),
    Duration::from_secs(45),
    Duration::from_mins(5),
];

#[derive(Default)]
pub struct PendingDrains {
    jobs: BTreeMap<JobKey, PurgedJob>,
    /// The living ancestors that are to be reclaimed in.
    targets: BTreeSet<CgroupId>,
}

struct PurgedJob {
    censuses: usize,
    /// Only a census that starts then or later counts.
    census_at: Time,
}

impl PendingDrains {
    pub fn add(&mut self, job: JobKey, now: Time) {
        self.jobs.insert(job, PurgedJob { censuses: 0, census_at: now + DELAYS[0] });
    }

    /// When a job next needs a census, if the last one started at `last`.
    pub fn next_census(&self, last: Option<Time>) -> Option<Time> {
        self.jobs.values().map(|job| job.census_at).filter(|&at| Some(at) > last).min()
    }

    /// A job that still has cgroups gets a second census, since an epilog can run inside it.
    pub fn on_census(
        &mut self,
        (dying, started): (&[Dying], Time),
        has_cgroups: impl Fn(&JobKey) -> bool,
        policy: &Policy,
        now: Time,
    ) {
        let due = BTreeMap::from_iter(self.jobs.extract_if(.., |_, job| job.census_at <= started));
        let (mut still_dying, mut ancestors) = (BTreeSet::new(), BTreeSet::new());
        let can_help =
            |one: &&Dying| one.cause != Cause::Tmpfs && one.is_reclaimable(&policy.memory.subtrees);
        for one in dying.iter().filter(can_help) {
            ancestors.insert(one.ancestor.1);
            if let Some(key) = one.job_key(&policy.schedulers).filter(|key| due.contains_key(key)) {
                self.targets.insert(one.ancestor.1);
                still_dying.insert(key);
            }
        }
        self.targets.retain(|target| ancestors.contains(target));
        for (key, job) in due {
            let censuses = job.censuses + 1;
            let goes_on = still_dying.contains(&key) || censuses == 1 && has_cgroups(&key);
            if let Some(&delay) = DELAYS.get(censuses).filter(|_| goes_on) {
                self.jobs.insert(key, PurgedJob { censuses, census_at: now + delay });
            }
        }
    }

    /// Whether a drain was due there. It then no longer is.
    pub fn take(&mut self, target: CgroupId) -> bool {
        self.targets.remove(&target)
    }
}
