//! The node's memory: who has it, the census of its cgroups, their findings, and the reclaim of dying ones.

mod account;
mod census;
mod drains;
mod reclaim;
mod state;

pub use self::account::{AccountPlanner, Victim};
pub use self::census::CensusPlanner;
use self::reclaim::ReclaimPlanner;
pub use self::reclaim::ReclaimTarget;
pub use self::state::MemoryState;
use super::agenda::Agenda;
use super::jobs::NodeState;
use super::policy::Policy;
use crate::domain::action::{ActionResult, Operation};
use crate::domain::ids::Time;
use crate::domain::memory::MemcgReading;

pub struct Memory {
    pub state: MemoryState,
    pub census: CensusPlanner,
    pub reclaim: ReclaimPlanner,
    pub account: AccountPlanner,
}

impl Memory {
    pub fn new(policy: &Policy, now: Time) -> Self {
        Self {
            state: MemoryState::default(),
            census: CensusPlanner::new(policy, now),
            reclaim: ReclaimPlanner::default(),
            account: AccountPlanner::default(),
        }
    }

    pub fn plan(&mut self, node: &mut NodeState, agenda: &mut Agenda) {
        let now = agenda.now;
        if agenda.is_due(self.census.due(node, &self.state)) {
            agenda.start(self.census.next_task(node, &self.state, now));
        }
        if agenda.is_due(self.account.due(node, now)) {
            agenda.start(self.account.next_task(node, &self.state));
        }
        if agenda.is_due(self.reclaim.due(node, now)) {
            agenda.start(self.reclaim.next_task(node, &mut self.state, now));
        }
    }

    /// Takes `None` for a reading that has failed.
    pub fn on_reading(&mut self, node: &NodeState, reading: Option<MemcgReading>, now: Time) {
        self.reclaim.reconsider |= reading.is_some();
        self.census.on_reading(node, &mut self.state, reading, now);
    }

    pub fn on_result(&mut self, result: &ActionResult) {
        if let Operation::Reclaim(reclaim) = &result.action.operation {
            self.reclaim.on_result(reclaim, &result.outcome);
        }
    }
}
