//! Plans the deletion of what ended jobs have left in memory.
//!
//! A controller is first asked whether the job has ended, which confirms the finding. Once `keep_for`
//! has passed it is asked again, since the job may have been requeued, and also whether the job's
//! user has any job here.

use std::cmp::Reverse;

use super::findings::LeftoverView;
use super::state::{LeftoverState, kept_until};
use crate::domain::action::{Action, ActionResult, Operation, Purge, Repair};
use crate::domain::controller::Scope;
use crate::domain::ids::Time;
use crate::domain::model::agenda::Agenda;
use crate::domain::model::controllers::Urgency;
use crate::domain::model::jobs::NodeState;
use crate::domain::model::processes::{ProcessState, SilentJob};
use crate::domain::proof::job_end::Unproved;
use crate::domain::text::list;

/// How many other tasks of an array the evidence names.
const MAX_NAMED: usize = 20;

#[derive(Default)]
pub struct PurgePlanner {
    is_busy: bool,
}

impl PurgePlanner {
    pub fn plan(
        &mut self,
        node: &mut NodeState,
        processes: &ProcessState,
        leftovers: &LeftoverState,
        agenda: &mut Agenda,
    ) {
        let mut ripe_groups = Vec::new();
        for jobs in leftovers.purge_groups(processes) {
            // Every task of an array is looked at, so that all their questions go out together.
            let times = Vec::from_iter(
                jobs.iter().map(|&job| ripe_at_or_ask(node, processes, leftovers, job, agenda)),
            );
            if !times.contains(&None)
                && let Some(ripe) = times.into_iter().flatten().max()
            {
                ripe_groups.push((jobs, ripe));
            }
        }
        if self.is_busy || ripe_groups.is_empty() {
            return;
        }
        // The budget may not last for all of them, so the largest goes first.
        ripe_groups.sort_by_cached_key(|(jobs, _)| {
            let summaries = jobs.iter().filter_map(|job| leftovers.last_summary(job.instance));
            Reverse(summaries.map(|summary| summary.bytes).sum::<u64>())
        });
        let Some(budget_free_at) = node.budget_free_at(Repair::Purge, agenda.now) else { return };
        for (jobs, ripe) in ripe_groups {
            if agenda.has_come(ripe.max(budget_free_at))
                && let Some(action) = purge(node, processes, leftovers, &jobs, ripe, agenda.now)
            {
                self.is_busy = true;
                return agenda.start(node.act(action, agenda.now));
            }
        }
    }

    pub fn on_result(
        &mut self,
        leftovers: &mut LeftoverState,
        purge: &Purge,
        result: &ActionResult,
        now: Time,
    ) {
        self.is_busy = false;
        for instance in purge.creators.keys() {
            if let Some(group) = leftovers.jobs.get_mut(instance) {
                group.attempts.record(result, now);
            }
        }
    }
}

/// When one job's files may go, provided that the controllers then list no job of its user. Gives `None`
/// while they stay or wait for something else, and queues any question about the job itself.
fn ripe_at_or_ask(
    node: &mut NodeState,
    processes: &ProcessState,
    leftovers: &LeftoverState,
    job: SilentJob,
    agenda: &mut Agenda,
) -> Option<Time> {
    let (summary, policy) = (leftovers.current_summary(job)?, &node.policy);
    let is_finding = summary.bytes > policy.leftovers.report_above;
    // A daemon that only observes proposes each purge that it would make, however small.
    let may_be_purged =
        summary.deletable > 0 && node.budget_free_at(Repair::Purge, agenda.now).is_some();
    if !is_finding && !may_be_purged {
        return None;
    }
    let answer = processes.answer(node, job);
    // A listing of the pending jobs is dear, so the first question goes without it. A site that keeps
    // nothing for any time wants no files handed on.
    let scope = match processes.user_of(job.instance) {
        Some(user) if answer.is_some() && !policy.leftovers.keep_for.is_zero() => {
            Scope::PendingJobsOf(user)
        }
        _ => job.scope(),
    };
    match processes.prove_end(node, job) {
        Ok(_) => {}
        Err(Unproved::AwaitsController) => {
            let grace_ended = job.group.silence.since + node.policy.grace;
            let may_purge_at_once =
                answer.is_none() && policy.leftovers.keep_for.is_zero() && summary.deletable > 0;
            if let Some(urgency) = processes.ask_about(node, job, scope, grace_ended)
                && may_purge_at_once
            {
                node.controllers.ask_about_users(urgency);
            }
            return None;
        }
        Err(Unproved::InGracePeriod | Unproved::Unprovable) => return None,
    }
    if summary.deletable == 0 {
        return None;
    }
    processes.check_user_by_reading(job, processes.user_of(job.instance)?).ok()?;
    let until = kept_until(node, job.group)?;
    let ripe = job.group.attempts.allowed_at(job.group.silence)?.max(until);
    let was_asked_after_keep_for =
        processes.descent.answer_about(node, job.instance, scope, until).is_some();
    if job.instance.job.scheduler.has_controller() && !was_asked_after_keep_for {
        if agenda.has_come(ripe) {
            processes.ask_about(node, job, scope, agenda.now);
            node.controllers.ask_about_users(Urgency::New);
        }
        return None;
    }
    Some(ripe)
}

/// Gives `None`, and queues that question, until the controllers have listed no job of the user.
fn purge(
    node: &mut NodeState,
    processes: &ProcessState,
    leftovers: &LeftoverState,
    jobs: &[SilentJob],
    ripe: Time,
    now: Time,
) -> Option<Action> {
    let (&first, others) = jobs.split_first()?;
    let job = processes.prove_ready_for_repair(node, first, ripe, now)?;
    let mut evidence = LeftoverView { node, processes, leftovers }
        .evidence(first, leftovers.last_summary(first.instance)?);
    if !others.is_empty() {
        let ids = others.iter().take(MAX_NAMED).map(|other| processes.descent.id(other.instance));
        evidence = format!(
            "{evidence}; it goes with what other tasks of its array left: {}",
            list(ids, others.len())
        );
    }
    let is_covered =
        |instance: &_| jobs.binary_search_by_key(&instance, |job| job.instance).is_ok();
    let creators = processes.descent.creators(is_covered);
    Some(Action::new(Operation::Purge(Purge { job, creators }), evidence))
}
