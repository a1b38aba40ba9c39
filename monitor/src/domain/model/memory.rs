//! When to read the node's memory cgroups, when they are a finding, and where to reclaim.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::job::Standing;
use super::{Model, Policy, Task};
use crate::domain::action::{Action, Deed, Outcome, Subject};
use crate::domain::budget::Budget;
use crate::domain::ids::{CgroupId, HierarchyId, Time};
use crate::domain::job::JobKey;
use crate::domain::memory::{ID_LIMIT, Reading};
use crate::domain::path::CgroupPath;
use crate::domain::report::{Finding, Kind};
use crate::domain::roots::Place;
use crate::domain::text::{bytes, count, list};

/// Readings may take one part in this many of one core, after a first allowance.
const COST_RATIO: u32 = 5000;
const ALLOWANCE: Duration = Duration::from_secs(5);
/// A failed mkdir stays a finding for this long.
const FAILURE_MEMORY: Duration = Duration::from_mins(5);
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
    due: Option<Time>,
    /// When the readings so far will have been paid for.
    paid_until: Time,
    /// Why mkdir last failed for want of resources, and when.
    failure: Option<(&'static str, Time)>,
    reclaim: Reclaim,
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

    pub fn mkdir_failed(&mut self, errno: &'static str, now: Time) {
        self.failure = Some((errno, now));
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
        Some(self.read_memory(true))
    }

    pub(super) fn on_reading(&mut self, reading: Result<Reading, String>, now: Time) {
        let memory = &mut self.memory;
        let cost = reading.as_ref().map_or(Duration::ZERO, |reading| reading.cost);
        memory.paid_until = memory.paid_until.max(now) + cost * COST_RATIO;
        let debt = memory.paid_until.since(now).saturating_sub(ALLOWANCE * COST_RATIO);
        memory.due = self.policy.watch.map(|_| now + self.policy.memory.interval.max(debt));
        memory.failure.take_if(|(_, when)| now > *when + FAILURE_MEMORY);
        memory.counted = self
            .roots
            .iter()
            .map(|root| (root.hierarchy, self.inventory.count(root.hierarchy)))
            .collect();
        memory.reading = reading.ok();
        memory.reclaim.reconsider = true;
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
        if let Some((errno, _)) = self.memory.failure {
            facts.push(format!("a cgroup mkdir has failed with {errno}"));
            advice.insert(free_ids);
        }
        if let Some((reading, live)) = self.memory().zip(self.live_memcgs()) {
            let used = reading.ids_used() - reading.live + live;
            if used >= self.policy.memory.warn_ids {
                facts.push(format!("{used} of {ID_LIMIT} memory cgroup ids are in use"));
                advice
                    .extend([free_ids].into_iter().chain(reading.dying_hold_ids.then_some(drain)));
            }
            if reading.dying() >= self.policy.memory.warn_dying {
                let owners =
                    reading.census.as_ref().map(|census| census.owners()).unwrap_or_default();
                let shares = owners.iter().take(3).map(|(owner, (count, pinned))| {
                    format!("{owner} {count} ({})", bytes(*pinned))
                });
                let detail = if owners.is_empty() {
                    String::new()
                } else {
                    format!(": {}", list(shares, owners.len()))
                };
                facts.push(format!("{} memory cgroups are dying{detail}", reading.dying()));
                advice.insert(drain);
            }
        }
        let advice = Vec::from_iter(advice).join("; ");
        let critical =
            self.memory.failure.is_some() || self.live_memcgs() >= Some(ID_LIMIT - ID_LIMIT / 20);
        (!facts.is_empty()).then(|| Finding {
            critical,
            ..Finding::of_node(Kind::KmemPressure, facts.join("; "), advice)
        })
    }
}
