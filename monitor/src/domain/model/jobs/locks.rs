//! Backs off from a scheduler's lock that another process holds: once for the lock, however many
//! jobs wait for it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::layout::LockId;
use crate::domain::model::agenda::SETTLE;
use crate::domain::model::policy::{MAX_RETRIES, Policy};

const MAX_DELAY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct LockBackOff(BTreeMap<LockId, BackOff>);

struct BackOff {
    jobs: BTreeSet<JobKey>,
    failures: u32,
    retry_at: Time,
}

impl LockBackOff {
    pub fn add(&mut self, policy: &Policy, lock: &LockId, job: &JobKey, now: Time) {
        // A lock that was last held long ago starts afresh.
        self.0.retain(|_, wait| !wait.jobs.is_empty() || now < wait.retry_at + MAX_DELAY);
        let fresh = BackOff { jobs: BTreeSet::new(), failures: 0, retry_at: now };
        let wait = self.0.entry(lock.clone()).or_insert(fresh);
        if wait.jobs.is_empty() {
            if policy.daemon.is_none() && wait.failures >= MAX_RETRIES {
                return;
            }
            wait.retry_at = now + (SETTLE * (1 << wait.failures.min(16))).min(MAX_DELAY);
            wait.failures += 1;
        }
        wait.jobs.insert(job.clone());
    }

    pub fn due(&self) -> Option<Time> {
        self.0.values().filter(|wait| !wait.jobs.is_empty()).map(|wait| wait.retry_at).min()
    }

    /// The jobs to try again.
    pub fn release(&mut self, now: Time) -> Vec<JobKey> {
        let over = self.0.values_mut().filter(|wait| wait.retry_at <= now);
        over.flat_map(|wait| std::mem::take(&mut wait.jobs)).collect()
    }
}
