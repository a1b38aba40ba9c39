//! When to read the node's memory cgroups, when they are a finding, and where to reclaim.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::job::Standing;
use super::{Model, Policy, Task};
use crate::domain::action::{Action, Deed, Outcome, Subject};
use crate::domain::budget::Budget;
use crate::domain::event::{FailedMkdir, MkdirErrno};
use crate::domain::ids::{CgroupId, HierarchyId, Time};
use crate::domain::job::JobKey;
use crate::domain::memory::{ID_LIMIT, KernelCount, Reading};
use crate::domain::path::CgroupPath;
use crate::domain::report::{Finding, Kind};
use crate::domain::roots::Place;
use crate::domain::text::{bytes, count, list};

/// Readings may take one part in this many of one core, after a first allowance.
const COST_RATIO: u32 = 5000;
const ALLOWANCE: Duration = Duration::from_secs(5);
/// A failed mkdir stays a finding for this long.
const FAILURE_MEMORY: Duration = Duration::from_mins(5);
/// With fewer ids than this to spare, the next jobs may fail to start.
const ID_MARGIN: usize = ID_LIMIT / 20;
/// Where reclaim has been tried, it is tried again after this, or once enough more have died.
const RECLAIM_REST: Duration = Duration::from_mins(10);

#[derive(Clone, Debug)]
pub struct MemoryPolicy {
    pub interval: Duration,
    pub warn_dying: usize,
    pub warn_ids: usize,
    pub reclaim_above: usize,
    /// Where to reclaim, beside the schedulers' trees.
    pub subtrees: Vec<CgroupPath>,
}

pub struct Memory {
    pub reading: Option<Reading>,
    /// The cgroups that we counted in its hierarchy when the reading was asked for.
    counted: BTreeMap<HierarchyId, usize>,
    /// The kernel's count of dying cgroups, if it was taken again after the reading.
    recounted: Option<usize>,
    /// When the next reading or recount starts. `None` while one is under way.
    due: Option<Time>,
    /// Until then a reading costs too much, and the kernel's count is taken instead.
    reading_not_before: Time,
    /// When the readings so far will have been paid for.
    paid_until: Time,
    failure: Option<Failure>,
    reclaim: Reclaim,
}

/// The mkdir that last failed in a way that may be the node's fault.
struct Failure {
    mkdir: FailedMkdir,
    time: Time,
    /// The most live memory cgroups that we have counted since.
    peak: usize,
}

struct Reclaim {
    /// Something has changed that could call for it.
    reconsider: bool,
    busy: bool,
    budget: Budget,
    /// For each refuge: when it was last tried, and the fewest that have been dying there since.
    tried: BTreeMap<CgroupId, (Time, usize)>,
}

impl Memory {
    pub fn new(policy: &Policy, now: Time) -> Self {
        let budget = Budget::new(policy.watch.map(|watch| watch.reclaims_per_minute));
        Self {
            reading: None,
            counted: BTreeMap::new(),
            due: policy.watch.map(|_| now),
            recounted: None,
            reading_not_before: now,
            paid_until: now,
            failure: None,
            reclaim: Reclaim { reconsider: false, busy: false, budget, tried: BTreeMap::new() },
        }
    }

    pub fn reconfigure(&mut self, policy: &Policy) {
        self.reclaim.budget.per_minute = policy.watch.map(|watch| watch.reclaims_per_minute);
        self.reclaim.tried.clear();
    }

    /// On v1 this may be the idle moment that reclaim has been waiting for.
    pub fn job_ended(&mut self) {
        self.reclaim.reconsider = true;
    }

    pub fn reclaim_ended(&mut self, action: &Action, outcome: &Outcome) {
        (self.reclaim.busy, self.reclaim.reconsider) =
            (false, !matches!(outcome, Outcome::Busy(_)));
        if let (Outcome::Busy(_), Subject::Refuge { id, .. }) = (outcome, &action.subject) {
            self.reclaim.tried.remove(id);
        }
    }
}

impl Model {
    pub fn memory(&self) -> Option<&Reading> {
        self.memory.reading.as_ref()
    }

    /// Readings can be minutes apart, so the mkdirs and rmdirs since the last one are added in.
    pub fn live_memcgs(&self) -> Option<usize> {
        let reading = self.memory()?;
        let now = self.inventory.count(reading.hierarchy);
        let then = self.memory.counted.get(&reading.hierarchy).unwrap_or(&now);
        Some((reading.live + now).saturating_sub(*then).min(ID_LIMIT))
    }

    /// The kernel's own count, as of the last time that it was taken.
    pub fn kernel_dying_memcgs(&self) -> Option<usize> {
        Some(self.memory.recounted.unwrap_or(self.memory()?.kernel_dying))
    }

    /// The reading's count, corrected by the kernel's. That may cover more cgroups than a census
    /// does, so a fall in it gives only an upper bound.
    pub fn dying_memcgs(&self) -> Option<usize> {
        let (reading, now) = self.memory().zip(self.kernel_dying_memcgs())?;
        Some(match now.checked_sub(reading.kernel_dying) {
            Some(more) => reading.dying() + more,
            None => reading.dying().min(now),
        })
    }

    /// A user can run into ENOMEM at will, below a limit of their own.
    pub(super) fn on_failed_mkdir(&mut self, mkdir: FailedMkdir, now: Time) {
        let out_of_ids = self.is_out_of_ids();
        let matters = match mkdir.errno {
            MkdirErrno::NoSpace => true,
            MkdirErrno::NoMemory => self.policy.trusted.contains(&mkdir.actor.uid) && !out_of_ids,
            MkdirErrno::Again | MkdirErrno::Other => false,
        };
        if matters {
            let peak = self.live_memcgs().unwrap_or(0);
            self.memory.failure = Some(Failure { mkdir, time: now, peak });
        }
    }

    fn is_out_of_ids(&self) -> bool {
        self.memory.failure.as_ref().is_some_and(|last| last.mkdir.errno == MkdirErrno::NoSpace)
    }

    /// Forgets a failed mkdir once it is old, or once enough ids have been freed.
    fn review_failure(&mut self, now: Time) {
        let live = self.live_memcgs().unwrap_or(0);
        self.memory.failure.take_if(|failure| {
            failure.peak = failure.peak.max(live);
            now > failure.time + FAILURE_MEMORY || live + ID_MARGIN < failure.peak
        });
    }

    /// The task that reads the memory cgroups. A census names the dying ones, and needs eBPF.
    pub fn read_memory(&self, census: bool) -> Task {
        Task::ReadMemory { census, bases: self.bases.keys().cloned().collect() }
    }

    pub(super) fn memory_due(&self, now: Time) -> Option<Time> {
        let reclaim = &self.memory.reclaim;
        let wanted = reclaim.reconsider && !reclaim.busy && self.policy.watch.is_some();
        let times = [self.memory.due, reclaim.budget.available_at(now).filter(|_| wanted)];
        times.into_iter().flatten().min().filter(|_| self.scanned)
    }

    pub(super) fn plan_reading(&mut self, now: Time) -> Option<Task> {
        self.memory.due.take_if(|due| self.scanned && *due <= now)?;
        let wanted = now >= self.memory.reading_not_before || self.is_reading_outdated();
        Some(if wanted { self.read_memory(true) } else { Task::CountMemory })
    }

    /// Most of what it walked has gone, so that another is cheap. Or the mkdirs since suggest that
    /// the ids are running out, which only a reading can confirm: not every cgroup takes one.
    fn is_reading_outdated(&self) -> bool {
        let (Some(reading), Some(live), Some(dying)) =
            (self.memory(), self.live_memcgs(), self.dying_memcgs())
        else {
            return true;
        };
        2 * (live + dying) < reading.live + reading.dying()
            || is_near_the_limit(live) && !is_near_the_limit(reading.live)
    }

    pub(super) fn on_count(&mut self, count: Option<KernelCount>, now: Time) {
        let dying = count.zip(self.live_memcgs()).map(|(count, live)| count.dying(live));
        self.memory.recounted = dying.or(self.memory.recounted);
        self.memory.due = Some(now + self.policy.memory.interval);
        self.review_failure(now);
    }

    /// A reading that failed leaves the last one in place.
    pub(super) fn on_reading(&mut self, reading: Result<Reading, String>, now: Time) {
        let memory = &mut self.memory;
        memory.due = self.policy.watch.map(|_| now + self.policy.memory.interval);
        if let Ok(reading) = reading {
            memory.paid_until = memory.paid_until.max(now) + reading.cost * COST_RATIO;
            let debt = memory.paid_until.since(now).saturating_sub(ALLOWANCE * COST_RATIO);
            memory.reading_not_before = now + debt;
            memory.counted = (self.roots.iter())
                .map(|root| (root.hierarchy, self.inventory.count(root.hierarchy)))
                .collect();
            (memory.reading, memory.recounted) = (Some(reading), None);
            memory.reclaim.reconsider = true;
        }
        self.review_failure(now);
    }

    /// An action for each refuge, with how many it could free.
    pub fn reclaim_actions(&self) -> Vec<(Action, usize)> {
        let Some(Reading { hierarchy, census: Ok(census), .. }) = self.memory() else {
            return Vec::new();
        };
        let action = |((path, id), dying): ((CgroupPath, CgroupId), usize)| {
            let place = self.roots.holding(*hierarchy, &path)?.place(path);
            let ended =
                self.jobs_below(&place).filter(|(_, ended)| *ended).map(|(key, _)| key.clone());
            let action = Action {
                deed: Deed::Reclaim {
                    ended: BTreeSet::from_iter(ended),
                    as_allocator: self.policy.watch.is_some(),
                },
                subject: Subject::Refuge { place, id },
                evidence: format!(
                    "{} below it could be freed",
                    count(dying, "dying cgroup", "dying cgroups")
                ),
            };
            Some((action, dying))
        };
        census.refuges(&self.policy.memory.subtrees).into_iter().filter_map(action).collect()
    }

    /// Each job there, and whether it has ended.
    fn jobs_below(&self, place: &Place) -> impl Iterator<Item = (&JobKey, bool)> {
        let below =
            |found: &Place| found.hierarchy == place.hierarchy && found.path.is_within(&place.path);
        let jobs = self
            .jobs
            .iter()
            .filter(move |(_, job)| job.trees.iter().any(|tree| below(&tree.place)));
        jobs.map(|(key, job)| {
            (key, job.standing(self.policy.grace) == Standing::Leaked { confirmed: true })
        })
    }

    pub(super) fn plan_reclaim(&mut self, now: Time) -> Option<Task> {
        let reclaim = &mut self.memory.reclaim;
        let free = !reclaim.busy && reclaim.budget.available_at(now).is_some_and(|at| at <= now);
        if self.policy.watch.is_none() || !free || !std::mem::take(&mut reclaim.reconsider) {
            return None;
        }
        reclaim.tried.retain(|_, (when, _)| now < *when + RECLAIM_REST);
        for (action, dying) in self.reclaim_actions() {
            let Subject::Refuge { place, id } = &action.subject else { continue };
            let waits = place.hierarchy != HierarchyId::UNIFIED
                && self.jobs_below(place).any(|(_, ended)| !ended);
            let reclaim = &mut self.memory.reclaim;
            let stubborn = reclaim.tried.get_mut(id).map_or(0, |(_, fewest)| {
                *fewest = dying.min(*fewest);
                *fewest
            });
            if !waits && dying > stubborn + self.policy.memory.reclaim_above {
                reclaim.tried.insert(*id, (now, dying));
                reclaim.busy = reclaim.budget.spend(now);
                return Some(Task::Reclaim(action));
            }
        }
        None
    }

    pub fn memory_pressure(&self) -> Option<Finding> {
        let (mut facts, mut advice) = (Vec::new(), BTreeSet::new());
        let free_ids = "`cgsteward clean` frees the ids that leaked jobs hold";
        let drain =
            "`cgsteward dying` shows what pins the dying, and `cgsteward reclaim` drains them";
        if let Some(Failure { mkdir: FailedMkdir { errno, actor }, .. }) = &self.memory.failure {
            facts.push(format!("a cgroup mkdir by {actor} has failed with {}", errno.name()));
            advice.insert(free_ids);
        }
        if let Some((reading, live)) = self.memory().zip(self.live_memcgs()) {
            let used = reading.ids_used() - reading.live + live;
            if used >= self.policy.memory.warn_ids {
                facts.push(format!("{used} of {ID_LIMIT} memory cgroup ids are in use"));
                advice
                    .extend([free_ids].into_iter().chain(reading.dying_hold_ids.then_some(drain)));
            }
            let dying = self.dying_memcgs().unwrap_or(0);
            if dying >= self.policy.memory.warn_dying {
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
        let confirmed = self.memory().map(|reading| reading.live).min(self.live_memcgs());
        let critical = self.is_out_of_ids() || confirmed.is_some_and(is_near_the_limit);
        (!facts.is_empty()).then(|| Finding {
            critical,
            ..Finding::of_node(Kind::KmemPressure, facts.join("; "), advice)
        })
    }
}

fn is_near_the_limit(live: usize) -> bool {
    live + ID_MARGIN >= ID_LIMIT
}
