//! Plans the killing of orphans and of their rootless containers, on the same proof as that of strays. They wait while their user has
//! a job here, since that job may be using one of them as a server.

use super::ended::{ProcessState, SilentJob};
use crate::domain::action::{Action, ActionResult, Operation, OrphanKill, Repair};
use crate::domain::ids::Time;
use crate::domain::model::agenda::Agenda;
use crate::domain::model::jobs::NodeState;
use crate::domain::proof::job_end::Unproved;
use crate::domain::proof::victims::{is_killable_container, is_killable_orphan};

const REPAIRS: [Repair; 2] = [Repair::KillOrphans, Repair::KillContainers];

#[derive(Default)]
pub struct OrphanPlanner {
    is_busy: bool,
}

impl OrphanPlanner {
    pub fn plan(&mut self, node: &mut NodeState, state: &ProcessState, agenda: &mut Agenda) {
        for job in state.owners.orphans.iter().map(SilentJob::orphans) {
            match state.prove_end(node, job) {
                Ok(_) if self.is_busy => {}
                Ok(_) => {
                    if let Some(action) = REPAIRS
                        .into_iter()
                        .find_map(|repair| kill(node, state, job, repair, agenda))
                    {
                        self.is_busy = true;
                        agenda.start(node.act(action, agenda.now));
                    }
                }
                Err(Unproved::AwaitsController) => ask_whether_ended(node, state, job),
                Err(Unproved::InGracePeriod | Unproved::Unprovable) => {}
            }
        }
    }

    pub fn on_result(
        &mut self,
        state: &mut ProcessState,
        kill: &OrphanKill,
        result: &ActionResult,
        now: Time,
    ) {
        self.is_busy = false;
        if let Some(group) = state.owners.orphans.get_mut(&kill.job.instance) {
            match result.action.operation {
                Operation::KillContainers(_) => group.container_attempts.record(result, now),
                _ => group.attempts.record(result, now),
            }
        }
    }
}

/// The first question takes the one about the users along, so that one query can allow the kill.
fn ask_whether_ended(node: &mut NodeState, state: &ProcessState, job: SilentJob) {
    let is_first = state.answer(node, job).is_none();
    let grace_ended = job.group.silence.since + node.policy.grace;
    if let Some(urgency) = state.ask_about(node, job, job.scope(), grace_ended)
        && is_first
        && REPAIRS.into_iter().any(|repair| may_come_to_a_kill(state, job, repair))
    {
        node.controllers.ask_about_users(urgency);
    }
}

/// Whether some of the orphans may be killed, and the last reading shows no other job of their user.
fn may_come_to_a_kill(state: &ProcessState, job: SilentJob, repair: Repair) -> bool {
    let Some(user) = state.user_of(job.instance) else { return false };
    let is_victim =
        if repair == Repair::KillContainers { is_killable_container } else { is_killable_orphan };
    job.group.entries.iter().any(|entry| is_victim(entry, user))
        && state.check_user_by_reading(job, user).is_ok()
}

/// Returns `None` while the orphans wait for something.
fn kill(
    node: &mut NodeState,
    state: &ProcessState,
    job: SilentJob,
    repair: Repair,
    agenda: &mut Agenda,
) -> Option<Action> {
    let (group, now) = (job.group, agenda.now);
    if !may_come_to_a_kill(state, job, repair) {
        return None;
    }
    let attempts =
        if repair == Repair::KillContainers { &group.container_attempts } else { &group.attempts };
    let ripe = attempts.allowed_at(group.silence)?.max(group.clear_since?);
    let ripe = group.unlisted_since.map_or(ripe, |ended| ended.max(ripe));
    if !agenda.has_come(ripe.max(node.budget_free_at(repair, now)?)) {
        return None;
    }
    let kill = OrphanKill {
        job: state.prove_ready_for_repair(node, job, ripe, now)?,
        lineages: group.entries.iter().filter_map(|entry| entry.lineage).collect(),
    };
    let operation = if repair == Repair::KillContainers {
        Operation::KillContainers(kill)
    } else {
        Operation::KillOrphans(kill)
    };
    Some(Action::new(operation, state.orphan_evidence(node, job)))
}
