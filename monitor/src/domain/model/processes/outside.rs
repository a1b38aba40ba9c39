//! Plans the killing of the processes of users who have no job on this node.

use super::ended::ProcessState;
use super::group::UnownedGroup;
use super::owners::Holder;
use crate::domain::action::{Action, ActionResult, Operation, OutsideKill, Repair};
use crate::domain::ids::{Time, Uid};
use crate::domain::model::agenda::Agenda;
use crate::domain::model::controllers::Urgency;
use crate::domain::model::jobs::NodeState;

#[derive(Default)]
pub struct OutsidePlanner {
    is_busy: bool,
}

impl OutsidePlanner {
    /// The controllers are asked for as long as a user has such processes, since an allocation with no
    /// step here shows only in their answers.
    pub fn plan(&mut self, node: &mut NodeState, state: &ProcessState, agenda: &mut Agenda) {
        if node.policy.daemon.is_none() {
            return;
        }
        for (holder, group) in &state.owners.holders {
            if matches!(holder, Holder::User(_) | Holder::Prolog(_))
                && group.silence.has_lasted(node.policy.grace)
            {
                ask_about_users(node, group.silence.since);
            }
        }
        let Some(after) = node.policy.outside_after else { return };
        for (&user, group) in &state.owners.outside {
            if !group.silence.has_lasted(node.policy.grace.min(after)) {
                continue;
            }
            // Both a reading and an answer must show that the user still had no job when the time was up.
            let ripe = group.unlisted_since.map(|since| since + after);
            let ripe = ripe.filter(|&ripe| group.silence.last_seen >= ripe);
            if let Some(action) =
                ripe.and_then(|ripe| self.kill(node, state, (user, group), ripe, agenda))
            {
                self.is_busy = true;
                agenda.start(node.act(action, agenda.now));
            } else {
                ask_about_users(node, ripe.unwrap_or(group.silence.since));
            }
        }
    }

    /// Returns `None` while the processes wait for something.
    fn kill(
        &self,
        node: &NodeState,
        state: &ProcessState,
        (user, group): (Uid, &UnownedGroup),
        ripe: Time,
        agenda: &mut Agenda,
    ) -> Option<Action> {
        let now = agenda.now;
        let allowed_at = group
            .attempts
            .allowed_at(group.silence)?
            .max(node.budget_free_at(Repair::KillOutside, now)?);
        if self.is_busy || !agenda.has_come(allowed_at) {
            return None;
        }
        let kill = OutsideKill {
            user_unlisted: state.user_unlisted(node, user, None, ripe, now)?,
            user,
            user_name: state.owners.user_name(user),
            processes: group.processes(),
        };
        Some(Action::new(
            Operation::KillOutside(kill),
            ProcessState::outside_evidence(node, user, group),
        ))
    }

    pub fn on_result(
        &mut self,
        state: &mut ProcessState,
        kill: &OutsideKill,
        result: &ActionResult,
        now: Time,
    ) {
        self.is_busy = false;
        if let Some(group) = state.owners.outside.get_mut(&kill.user) {
            group.attempts.record(result, now);
        }
    }
}

fn ask_about_users(node: &mut NodeState, needed_since: Time) {
    let is_new = node.controllers.users(needed_since).is_none();
    node.controllers.ask_about_users(Urgency::new_if(is_new));
}
