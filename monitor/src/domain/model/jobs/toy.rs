//! The planner of a whole repair that only the unit tests have. It plays once with each leaked job.

use std::collections::BTreeSet;

use super::job::JobState;
use super::state::NodeState;
use crate::domain::action::{Action, Operation, Repair};
use crate::domain::job::JobKey;
use crate::domain::model::agenda::Agenda;

#[derive(Default)]
pub struct ToyPlanner {
    done: BTreeSet<JobKey>,
}

impl ToyPlanner {
    pub fn plan(&mut self, node: &mut NodeState, agenda: &mut Agenda) {
        if !node.policy.enforce.contains(&Repair::Toy) {
            return;
        }
        let is_leaked = |state| state == JobState::Leaked { confirmed: true };
        let next = node.jobs_in(is_leaked).find(|(key, _)| !self.done.contains(key));
        let Some((key, job)) = next else { return };
        if agenda.is_due(node.budget_free_at(Repair::Toy, agenda.now)) {
            self.done.insert(key.clone());
            let action = Action::new(Operation::Toy(job.target(key)), job.evidence(key, node));
            agenda.start(node.act(action, agenda.now));
        }
    }
}
