//! Plans the deletion of what a user owns, once that user has had no job and no process for `keep_for`.
//!
//! The controllers are asked once to confirm the finding, and again, with their pending jobs, when the
//! time is up. A leftover that is only reported costs them nothing more.

use super::{Owner, UserLeftovers};
use crate::domain::action::{Action, Operation, UserPurge};
use crate::domain::ids::{Time, Uid};
use crate::domain::leftovers::by_user::{Category, UserSurvey};
use crate::domain::model::agenda::Agenda;
use crate::domain::model::controllers::Urgency;
use crate::domain::model::jobs::NodeState;
use crate::domain::model::processes::ProcessState;
use crate::domain::proof::job_end::Silence;

impl UserLeftovers {
    pub(super) fn plan_purges(
        &mut self,
        node: &mut NodeState,
        processes: &ProcessState,
        agenda: &mut Agenda,
    ) {
        let Some(Ok(survey)) = &self.last_survey else { return };
        let mut ripe_holdings = Vec::new();
        for (&(user, category), holding) in &survey.holdings {
            let Some(owner) = self.owners.get(&user) else { continue };
            if !owner.jobless.has_lasted(node.policy.grace) {
                continue;
            }
            if owner.unlisted_since.is_none() {
                let is_new = node.controllers.users(owner.jobless.since).is_none();
                node.controllers.ask_about_users(Urgency::new_if(is_new));
            } else if holding.deletable > 0
                && !self.is_purging
                && let Some(ripe) = ripe_at(node, survey, owner, category, agenda)
            {
                ripe_holdings.push((holding.bytes, user, category, ripe));
            }
        }
        // The budget may not last for all of them, so the largest goes first.
        ripe_holdings.sort_unstable();
        for (_, user, category, ripe) in ripe_holdings.into_iter().rev() {
            if let Some(purge) = prove(node, processes, survey, user, ripe, agenda.now)
                && let Some(operation) = Operation::purge_of(category, purge)
            {
                let action = Action::new(operation, self.evidence(node, user, category));
                self.is_purging = true;
                return agenda.start(node.act(action, agenda.now));
            }
        }
    }
}

impl Owner {
    /// When `keep_for` will have passed. `None` while the user has a process, or may have a job.
    pub(super) fn kept_until(&self, node: &NodeState) -> Option<Time> {
        Some(self.absent_since?.max(self.unlisted_since?) + node.policy.leftovers.keep_for)
    }
}

/// Since when the purge has waited for nothing but the controllers' word. `None` while it waits for more.
fn ripe_at(
    node: &NodeState,
    survey: &UserSurvey,
    owner: &Owner,
    category: Category,
    agenda: &mut Agenda,
) -> Option<Time> {
    let mut ripe = owner.kept_until(node)?;
    if let Some(attempts) = owner.attempts.get(&category) {
        let surveys = Silence { since: owner.jobless.since, last_seen: survey.began };
        ripe = ripe.max(attempts.allowed_at(surveys)?);
    }
    let budget_free_at = node.budget_free_at(category.repair()?, agenda.now)?;
    agenda.has_come(ripe.max(budget_free_at)).then_some(ripe)
}

/// Gives `None`, and queues the question, until a fresh answer shows no job of the user that counts.
fn prove(
    node: &mut NodeState,
    processes: &ProcessState,
    survey: &UserSurvey,
    user: Uid,
    ripe: Time,
    now: Time,
) -> Option<UserPurge> {
    let keep_for = node.policy.leftovers.keep_for;
    let answer = node.controllers.users(ripe);
    let pending = answer.and_then(|answer| answer.users.as_ref().ok()?.pending.as_ref());
    // A site that keeps nothing for any time wants no files handed on.
    if let Some(pending) = pending
        && (keep_for.is_zero() || !pending.awaiting.contains(&user))
        && let Some(user_unlisted) = processes.user_unlisted(node, user, None, ripe, now)
    {
        return Some(UserPurge {
            user,
            user_name: survey.name_of(user),
            user_unlisted,
            keep_for,
            requeued: pending.requeued.get(&user).copied(),
            ended_jobs: [].into(),
            creators: processes.creators_of(user),
        });
    }
    let is_new = answer.is_none();
    node.controllers.ask_about_pending_jobs(Urgency::new_if(is_new));
    None
}
