//! When to take a census of the node's memory cgroups, and when only the kernel's count.

use std::time::Duration;

use super::state::MemoryState;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::memory::{KernelCount, MemcgReading};
use crate::domain::model::jobs::NodeState;
use crate::domain::model::policy::Policy;
use crate::domain::model::task::Task;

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
    /// When the last reading that has come in started.
    answered: Option<Time>,
    /// An epilog needs a census that starts no earlier than this.
    requested: Option<Time>,
}

impl CensusPlanner {
    pub fn new(policy: &Policy, now: Time) -> Self {
        let due = policy.daemon.is_some().then_some(now);
        Self {
            due,
            reading_not_before: now,
            paid_until: now,
            started: None,
            answered: None,
            requested: None,
        }
    }

    /// A census names the dying cgroups, and needs eBPF.
    pub fn task(node: &NodeState, census: bool) -> Task {
        Task::ReadMemory { census, bases: node.bases.keys().cloned().collect() }
    }

    /// Asks for a census at once, whatever that costs.
    pub fn request(&mut self, since: Time) {
        self.requested = self.requested.max(Some(since));
    }

    /// Whether a census that began at or after this time has come in, or has failed.
    pub fn has_answered(&self, since: Time) -> bool {
        self.answered >= Some(since)
    }

    pub fn due(&self, node: &NodeState, memory: &MemoryState) -> Option<Time> {
        if !node.is_scanned() {
            return None;
        }
        let due = self.due?;
        Some(self.needed_at(memory).map_or(due, |needed| needed.min(due)))
    }

    /// When a drain or an epilog next needs a census.
    fn needed_at(&self, memory: &MemoryState) -> Option<Time> {
        let requested = self.requested.filter(|&since| Some(since) > self.started);
        memory.drains.next_census(self.started).into_iter().chain(requested).min()
    }

    pub fn next_task(&mut self, node: &NodeState, memory: &MemoryState, now: Time) -> Task {
        self.due = None;
        let is_wanted = now >= self.reading_not_before
            || memory.is_outdated(&node.inventory)
            || self.needed_at(memory).is_some_and(|needed| needed <= now);
        if !is_wanted {
            return Task::CountMemory;
        }
        self.started = Some(now);
        Self::task(node, true)
    }

    pub fn on_count(
        &mut self,
        node: &NodeState,
        memory: &mut MemoryState,
        count: Option<KernelCount>,
        now: Time,
    ) {
        count.inspect(|&count| memory.set_count(count, &node.inventory));
        self.finish(node, memory, now);
    }

    /// A reading that failed leaves the last one in place.
    pub fn on_reading(
        &mut self,
        node: &NodeState,
        memory: &mut MemoryState,
        reading: Option<MemcgReading>,
        now: Time,
    ) {
        self.answered = self.started;
        if let Some(reading) = reading {
            // The readings that epilogs and drains ask for run up no debt beyond the allowance.
            let earlier = self.paid_until.clamp(now, now + ALLOWANCE * COST_RATIO);
            self.paid_until = earlier + reading.cost * COST_RATIO;
            let debt = self.paid_until.since(now).saturating_sub(ALLOWANCE * COST_RATIO);
            self.reading_not_before = now + debt;
            if let Some(started) = self.started {
                let dying = reading.census.as_ref().map_or(&[][..], |census| &census.dying);
                let has_cgroups = |job: &JobKey| node.cgroups_of(job).is_some();
                memory.drains.on_census((dying, started), has_cgroups, &node.policy, now);
            }
            memory.set_reading(reading, &node.inventory);
        }
        self.finish(node, memory, now);
    }

    fn finish(&mut self, node: &NodeState, memory: &mut MemoryState, now: Time) {
        self.due = node.policy.daemon.is_some().then_some(now + node.policy.memory.interval);
        memory.expire_failure(&node.inventory, now);
    }
}
