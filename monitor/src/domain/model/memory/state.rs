//! What is known of the node's memory cgroups, and when they are a finding.

use std::collections::BTreeSet;
use std::time::Duration;

use super::drains::PendingDrains;
use crate::domain::event::{FailedMkdir, MkdirErrno};
use crate::domain::ids::Time;
use crate::domain::inventory::Inventory;
use crate::domain::memory::{ID_LIMIT, KernelCount, MemcgReading};
use crate::domain::model::policy::Policy;
use crate::domain::report::{Excuse, Finding, FindingKind};
use crate::domain::text::{bytes, list};

/// A failed mkdir stays a finding for this long.
const FAILURE_LIFETIME: Duration = Duration::from_mins(5);
/// With fewer ids than this to spare, the next jobs may fail to start.
const ID_MARGIN: usize = ID_LIMIT / 20;

#[derive(Default)]
pub struct MemoryState {
    pub reading: Option<MemcgReading>,
    pub drains: PendingDrains,
    /// The cgroups that we counted in its hierarchy when the reading came in.
    counted: usize,
    /// The kernel's count of dying cgroups, if it was taken again after the reading.
    recounted: Option<usize>,
    failure: Option<Failure>,
}

/// The mkdir that last failed in a way that may be the node's fault.
struct Failure {
    mkdir: FailedMkdir,
    time: Time,
    /// The most live memory cgroups that we have counted since.
    peak: usize,
}

impl MemoryState {
    pub fn set_reading(&mut self, reading: MemcgReading, inventory: &Inventory) {
        self.counted = inventory.count(reading.hierarchy);
        (self.reading, self.recounted) = (Some(reading), None);
    }

    pub fn set_count(&mut self, count: KernelCount, inventory: &Inventory) {
        self.recounted = self.live(inventory).map(|live| count.dying(live));
    }

    /// Readings can be minutes apart, so the mkdirs and rmdirs since the last one are added in.
    pub fn live(&self, inventory: &Inventory) -> Option<usize> {
        let reading = self.reading.as_ref()?;
        Some(
            (reading.live + inventory.count(reading.hierarchy))
                .saturating_sub(self.counted)
                .min(ID_LIMIT),
        )
    }

    /// The kernel's own count, as of the last time that it was taken.
    pub fn kernel_dying(&self) -> Option<usize> {
        Some(self.recounted.unwrap_or(self.reading.as_ref()?.kernel_dying))
    }

    /// The reading's count, corrected by the kernel's. That may cover more cgroups than a census
    /// does, so a fall in it gives only an upper bound.
    pub fn dying(&self) -> Option<usize> {
        let (reading, now) = self.reading.as_ref().zip(self.kernel_dying())?;
        Some(match now.checked_sub(reading.kernel_dying) {
            Some(more) => reading.dying() + more,
            None => reading.dying().min(now),
        })
    }

    /// A user can run into ENOMEM at will, below a limit of their own.
    pub fn on_failed_mkdir(
        &mut self,
        mkdir: FailedMkdir,
        policy: &Policy,
        inventory: &Inventory,
        now: Time,
    ) {
        let matters = match mkdir.errno {
            MkdirErrno::NoSpace => true,
            MkdirErrno::NoMemory => {
                policy.trusted.contains(&mkdir.actor.uid) && !self.is_out_of_ids()
            }
            MkdirErrno::Again | MkdirErrno::Other => false,
        };
        if matters {
            let peak = self.live(inventory).unwrap_or(0);
            self.failure = Some(Failure { mkdir, time: now, peak });
        }
    }

    fn is_out_of_ids(&self) -> bool {
        self.failure.as_ref().is_some_and(|last| last.mkdir.errno == MkdirErrno::NoSpace)
    }

    /// Whether a mkdir may be failing unseen. On some kernels the dying cgroups hold ids too.
    pub fn may_be_out_of_ids(&self, inventory: &Inventory) -> bool {
        self.ids_used(inventory).is_some_and(is_near_the_limit)
    }

    fn ids_used(&self, inventory: &Inventory) -> Option<usize> {
        let (reading, live) = self.reading.as_ref().zip(self.live(inventory))?;
        Some(reading.ids_used() - reading.live + live)
    }

    /// Forgets a failed mkdir once it is old, or once enough ids have been freed.
    pub fn expire_failure(&mut self, inventory: &Inventory, now: Time) {
        let live = self.live(inventory).unwrap_or(0);
        self.failure.take_if(|failure| {
            failure.peak = failure.peak.max(live);
            now > failure.time + FAILURE_LIFETIME || live + ID_MARGIN < failure.peak
        });
    }

    /// Most of what the reading walked has gone, so that another is cheap. Or the mkdirs since
    /// suggest that the ids are running out, which only a reading can confirm: not every cgroup
    /// takes one.
    pub fn is_outdated(&self, inventory: &Inventory) -> bool {
        let (Some(reading), Some(live), Some(dying)) =
            (&self.reading, self.live(inventory), self.dying())
        else {
            return true;
        };
        2 * (live + dying) < reading.live + reading.dying()
            || is_near_the_limit(live) && !is_near_the_limit(reading.live)
    }

    pub fn finding(&self, policy: &Policy, inventory: &Inventory) -> Option<Finding> {
        let (mut facts, mut advice) = (Vec::new(), BTreeSet::new());
        let free_ids = "`cgsteward clean` frees the ids that leaked jobs hold";
        let drain =
            "`cgsteward dying` shows what pins the dying, and `cgsteward reclaim` drains them";
        if let Some(Failure { mkdir: FailedMkdir { errno, actor }, .. }) = &self.failure {
            facts.push(format!("a cgroup mkdir by {actor} has failed with {}", errno.name()));
            advice.insert(free_ids);
        }
        let failures = facts.len();
        if let Some((reading, used)) = self.reading.as_ref().zip(self.ids_used(inventory)) {
            if used >= policy.memory.warn_ids {
                facts.push(format!("{used} of {ID_LIMIT} memory cgroup ids are in use"));
                advice
                    .extend([free_ids].into_iter().chain(reading.dying_hold_ids.then_some(drain)));
            }
            let dying = self.dying().unwrap_or(0);
            if dying >= policy.memory.warn_dying {
                let census = reading.census.as_ref().ok().filter(|all| all.dying.len() <= dying);
                let owners = census.map(|census| census.owners()).unwrap_or_default();
                let shares = owners.iter().take(3).map(|(owner, (count, pinned))| {
                    format!("{owner} {count} ({})", bytes(*pinned))
                });
                let detail = if owners.is_empty() {
                    String::new()
                } else {
                    format!(": {}", list(shares, owners.len()))
                };
                facts.push(format!("{dying} memory cgroups are dying{detail}"));
                advice.insert(drain);
            }
        }
        let advice = Vec::from_iter(advice).join("; ");
        let confirmed = self.reading.as_ref().map(|reading| reading.live).min(self.live(inventory));
        let critical = self.is_out_of_ids() || confirmed.is_some_and(is_near_the_limit);
        // Root's mkdir also fails with ENOMEM below a limit that a user has used up.
        let is_only_enomem = !critical && facts.len() == failures;
        (!facts.is_empty()).then(|| Finding {
            critical,
            excuse: is_only_enomem.then_some(Excuse::OwnLimit),
            ..Finding::of_node(FindingKind::KmemPressure, facts.join("; "), advice)
        })
    }
}

fn is_near_the_limit(live: usize) -> bool {
    live + ID_MARGIN >= ID_LIMIT
}
