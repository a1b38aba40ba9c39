//! The jobs whose files have been purged, and whose dying cgroups are yet to be drained.
//!
//! One drain is often not enough. It gives way to a job that starts and to another reclaim, and it
//! cannot free a page that is dirty or that the next job is using.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::domain::ids::Time;
use crate::domain::job::JobKey;

/// From the purge to the first census, and from each attempt to the next. The kernel releases a
/// cgroup some time after its last page, and by default writes a dirty page back within 35 s.
const DELAYS: [Duration; 4] = [
    Duration::from_secs(1),
    Duration::from_secs(5),
    Duration::from_secs(45),
    Duration::from_mins(5),
];

#[derive(Default)]
pub struct PendingDrains(BTreeMap<JobKey, PendingDrain>);

struct PendingDrain {
    attempts: usize,
    /// The next attempt goes by a census that starts no earlier.
    census_at: Time,
}

impl PendingDrains {
    pub fn add(&mut self, job: JobKey, now: Time) {
        self.0.insert(job, PendingDrain { attempts: 0, census_at: now + DELAYS[0] });
    }

    /// When a job next needs a census, if the last one started at `last`.
    pub fn next_census(&self, last: Option<Time>) -> Option<Time> {
        self.0.values().map(|drain| drain.census_at).filter(|&at| Some(at) > last).min()
    }

    /// The jobs that a census which started then decides.
    pub fn due(&self, census: Option<Time>) -> BTreeSet<JobKey> {
        let due = self.0.iter().filter(|(_, drain)| Some(drain.census_at) <= census);
        due.map(|(job, _)| job.clone()).collect()
    }

    /// Counts an attempt. After the last, the job is left to the ordinary reclaim.
    pub fn retry(&mut self, job: JobKey, now: Time) {
        let attempts = self.0.remove(&job).map_or(DELAYS.len(), |drain| drain.attempts + 1);
        if let Some(&delay) = DELAYS.get(attempts) {
            self.0.insert(job, PendingDrain { attempts, census_at: now + delay });
        }
    }

    pub fn remove(&mut self, job: &JobKey) {
        self.0.remove(job);
    }
}
