//! When to take a census of the node's memory cgroups, and when only the kernel's count.

use std::time::Duration;

use super::Planner;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::memory::{KernelCount, MemcgReading};
use crate::domain::model::leftovers::Leftovers;
use crate::domain::model::node::NodeState;
use crate::domain::model::{Policy, Task};

/// Readings may take one part in this many of one core, after a first allowance.
const COST_RATIO: u32 = 5000;
const ALLOWANCE: Duration = Duration::from_secs(5);

pub struct CensusPlanner {
    /// When the next reading or count starts. `None` while one is under way.
    due: Option<Time>,
    /// Until then a reading costs too much, and the kernel's count is taken instead.
    reading_not_before: Time,
    /// When the readings so far will have been paid for.
    paid_until: Time,
    /// When the last reading started.
    started: Option<Time>,
}

impl CensusPlanner {
    pub fn new(policy: &Policy, now: Time) -> Self {
        let due = policy.daemon.map(|_| now);
        Self { due, reading_not_before: now, paid_until: now, started: None }
    }

    /// A census names the dying cgroups, and needs eBPF.
    pub fn task(node: &NodeState, census: bool) -> Task {
        Task::ReadMemory { census, bases: node.bases.keys().cloned().collect() }
    }

    pub fn on_count(&mut self, node: &mut NodeState, count: Option<KernelCount>, now: Time) {
        count.inspect(|&count| node.memory.set_count(count, &node.inventory));
        self.finish(node, now);
    }

    /// A reading that failed leaves the last one in place.
    pub fn on_reading(&mut self, node: &mut NodeState, reading: Option<MemcgReading>, now: Time) {
        if let Some(reading) = reading {
            // Those that epilogs and drains ask for run up no debt beyond the allowance.
            let earlier = self.paid_until.clamp(now, now + ALLOWANCE * COST_RATIO);
            self.paid_until = earlier + reading.cost * COST_RATIO;
            let debt = self.paid_until.since(now).saturating_sub(ALLOWANCE * COST_RATIO);
            self.reading_not_before = now + debt;
            if let Some(started) = self.started {
                let dying = reading.census.as_ref().map_or(&[][..], |census| &census.dying);
                let has_cgroups = |job: &JobKey| node.jobs.contains_key(job);
                node.memory.drains.on_census((dying, started), has_cgroups, &node.policy, now);
            }
            node.memory.set_reading(reading, &node.inventory);
            node.leftovers.charged = Leftovers::charged_in(node);
        }
        self.finish(node, now);
    }

    fn finish(&mut self, node: &mut NodeState, now: Time) {
        self.due = node.policy.daemon.map(|_| now + node.policy.memory.interval);
        node.memory.expire_failure(&node.inventory, now);
    }
}

impl Planner for CensusPlanner {
    fn due(&self, node: &NodeState, _: Time) -> Option<Time> {
        let due = self.due.filter(|_| node.scanned)?;
        Some(node.memory.drains.next_census(self.started).map_or(due, |drain| drain.min(due)))
    }

    fn plan(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        self.due = None;
        // A drain gets its census whatever that costs.
        let wanted = now >= self.reading_not_before
            || node.memory.is_outdated(&node.inventory)
            || node.memory.drains.next_census(self.started).is_some_and(|drain| drain <= now);
        if !wanted {
            return Some(Task::CountMemory);
        }
        self.started = Some(now);
        Some(Self::task(node, true))
    }
}
