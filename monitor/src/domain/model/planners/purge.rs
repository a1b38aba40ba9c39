//! Plans the deletion of what ended jobs have left in memory.
//!
//! A controller is first asked whether the job has ended, which confirms the finding. Once `keep_for`
//! has passed it is asked again, since the job may have been requeued, and then whether the job's
//! user has any job here.

use std::collections::BTreeSet;
use std::time::Duration;

use super::pacing::Pacing;
use super::queue::WorkQueue;
use super::users::Step;
use super::{Planner, instances};
use crate::domain::action::{Action, ActionKind, Repair, Subject};
use crate::domain::controller::{ControllerAnswer, ControllerQuery};
use crate::domain::descent::JobInstance;
use crate::domain::ids::Time;
use crate::domain::model::arrays::PurgeGroup;
use crate::domain::model::descent::JobFacts;
use crate::domain::model::job::PROOF_LIFETIME;
use crate::domain::model::leftovers::{evidence, kept_until};
use crate::domain::model::node::NodeState;
use crate::domain::model::owners::UnownedGroup;
use crate::domain::model::{Policy, Task};
use crate::domain::outcome::ActionResult;
use crate::domain::scheduler::{ProofOfEnd, Scheduler};
use crate::domain::text::list;

/// How many other tasks of an array the evidence names.
const MAX_NAMED: usize = 20;

pub struct PurgePlanner {
    pub queue: WorkQueue,
    pacing: Pacing,
    purging: Vec<JobInstance>,
}

/// What one job's leftovers need next.
#[derive(Clone, Copy)]
enum Need {
    Answer { due: Time },
    Purge { ripe: Time },
}

/// A step for some jobs, and when it is due.
struct Planned<'a> {
    jobs: PurgeGroup<'a>,
    at: Time,
    step: Step,
}

impl PurgePlanner {
    pub fn new(policy: &Policy) -> Self {
        let queue = WorkQueue::new(Repair::Purge, policy);
        Self { queue, pacing: Pacing::default(), purging: Vec::new() }
    }

    /// `None` while the job waits for something else, or its files stay.
    fn need(
        &self,
        node: &NodeState,
        instance: &JobInstance,
        group: &UnownedGroup,
        now: Time,
    ) -> Option<Need> {
        let (policy, scheduler) = (&node.policy, instance.job.scheduler);
        let (_, summary) = node.leftovers.current(instance, group)?;
        let is_wanted = summary.bytes > policy.leftovers.report_above
            || summary.deletable > 0 && policy.daemon_enforces(Repair::Purge);
        if !is_wanted || !group.has_lasted(policy.grace) {
            return None;
        }
        let interval = policy.ask_intervals.get(&scheduler).copied().unwrap_or_default();
        match scheduler.end {
            ProofOfEnd::SelfManaged | ProofOfEnd::Never => return None,
            ProofOfEnd::Controller(_) if !group.is_unlisted() => {
                instances::nodes(node, instance)?;
                let due = self.pacing.due(interval, group.answer.is_none(), now)?;
                return Some(Need::Answer { due });
            }
            ProofOfEnd::Controller(_) | ProofOfEnd::Inspection => {}
        }
        if summary.deletable == 0 || node.owners.users_other_job(node, instance).is_some() {
            return None;
        }
        let until = kept_until(node, group)?;
        let ripe = group.attempt_allowed_at()?.max(until);
        if group.answer.as_ref().is_some_and(|(asked, _)| *asked < until) {
            instances::nodes(node, instance)?;
            return Some(Need::Answer { due: self.pacing.due(interval, true, now)?.max(ripe) });
        }
        Some(Need::Purge { ripe })
    }

    fn steps<'a>(&self, node: &'a NodeState, now: Time) -> Vec<Planned<'a>> {
        let mut steps = Vec::new();
        for group in node.purge_groups() {
            let mut all_ripe = Some(Time(Duration::ZERO));
            for &(instance, group) in &group {
                match self.need(node, instance, group, now) {
                    Some(Need::Purge { ripe }) => {
                        all_ripe = all_ripe.map(|others| others.max(ripe))
                    }
                    Some(Need::Answer { due }) => {
                        let jobs = vec![(instance, group)];
                        steps.push(Planned { jobs, at: due, step: Step::AskAboutJob });
                        all_ripe = None;
                    }
                    None => all_ripe = None,
                }
            }
            steps.extend(all_ripe.and_then(|ripe| self.last_step(node, group, ripe, now)));
        }
        steps
    }

    fn last_step<'a>(
        &self,
        node: &NodeState,
        jobs: PurgeGroup<'a>,
        ripe: Time,
        now: Time,
    ) -> Option<Planned<'a>> {
        let (instance, _) = jobs.first()?;
        let user = node.descent.facts(instance)?.user()?;
        let at = ripe.max(self.queue.free_at(now)?).max(now);
        let (at, step) = node.step_for_user(instance.job.scheduler, user, (ripe, at), now)?;
        Some(Planned { jobs, at, step })
    }

    fn query(node: &NodeState, scheduler: Scheduler, jobs: &PurgeGroup) -> ControllerQuery {
        let mut query =
            instances::query(node, scheduler, jobs.iter().map(|(instance, _)| *instance));
        // A requeued job may come back for its checkpoint.
        query.counts_requeued = true;
        // A listing of the pending jobs is dear, so it waits for the question that precedes a purge.
        // A site that keeps nothing for any time wants no files handed on.
        if !node.policy.leftovers.keep_for.is_zero() {
            for (instance, _) in jobs.iter().filter(|(_, group)| group.answer.is_some()) {
                let user = node.descent.facts(instance).and_then(JobFacts::user);
                if let Some(user) = user.filter(|_| instance.job.scheduler == scheduler) {
                    query.users.insert(node.descent.id(instance), user);
                }
            }
        }
        query
    }

    fn action(
        node: &NodeState,
        jobs: &PurgeGroup,
        user_unlisted: Option<Time>,
        now: Time,
    ) -> Option<Action> {
        let (&(instance, group), others) = jobs.split_first()?;
        let mut evidence = evidence(group, &node.leftovers.summary.get(instance)?.1);
        if !others.is_empty() {
            let ids = others.iter().take(MAX_NAMED).map(|(other, _)| node.descent.id(other));
            evidence = format!(
                "{evidence}; it goes with what other tasks of its array left: {}",
                list(ids, others.len())
            );
        }
        let instances = BTreeSet::from_iter(jobs.iter().map(|(instance, _)| *instance));
        let creators = node.descent.creators(|other| instances.contains(other));
        let (key, id) = (instance.job.clone(), node.descent.id(instance));
        Some(Action {
            subject: Subject::Job { key, id, trees: Vec::new() },
            kind: ActionKind::Purge {
                proof_expires: user_unlisted.unwrap_or(now) + PROOF_LIFETIME,
                creators: creators.into_values().collect(),
                supervisor: instance.supervisor,
                user_unlisted,
            },
            evidence,
        })
    }

    pub fn on_answer(&mut self, node: &mut NodeState, answer: &ControllerAnswer, now: Time) {
        let fruitful = instances::record(node, |owners| &mut owners.creators, answer, now);
        self.pacing.on_answer(fruitful, now);
    }

    pub fn on_result(&mut self, node: &mut NodeState, result: &ActionResult, now: Time) {
        self.queue.finish(result);
        if result.effect.changed {
            node.users.end_back_off();
        }
        for job in std::mem::take(&mut self.purging) {
            if let Some(group) = node.owners.creators.get_mut(&job) {
                group.record_attempt(result, now);
            }
        }
    }
}

impl Planner for PurgePlanner {
    fn due(&self, node: &NodeState, now: Time) -> Option<Time> {
        self.steps(node, now).iter().map(|planned| planned.at).min()
    }

    fn plan(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        let mut steps = self.steps(node, now);
        steps.retain(|planned| planned.at <= now);
        // A job with many files takes longest, so it comes last.
        let size = |jobs: &PurgeGroup| -> usize {
            let read = jobs.iter().filter_map(|(instance, _)| node.leftovers.summary.get(instance));
            read.map(|(_, summary)| summary.deletable).sum()
        };
        let first = steps.iter().min_by_key(|planned| (planned.step, size(&planned.jobs)))?;
        match first.step {
            Step::Act { user_unlisted } => {
                let action = Self::action(node, &first.jobs, user_unlisted, now)?;
                self.purging = first.jobs.iter().map(|&(instance, _)| instance.clone()).collect();
                self.queue.busy = self.queue.spend(now);
                Some(Task::Purge(action))
            }
            Step::AskAboutUsers => Some(node.users.ask()),
            Step::AskAboutJob => {
                let scheduler = first.jobs.first()?.0.job.scheduler;
                let waiting = Vec::from_iter(steps.into_iter().flat_map(|planned| planned.jobs));
                self.pacing.asking = true;
                Some(Task::AskAboutLeftovers(Self::query(node, scheduler, &waiting)))
            }
        }
    }

    fn reconfigure(&mut self, node: &mut NodeState, _: Time) {
        self.queue.reconfigure(&node.policy);
        node.owners.creators.values_mut().for_each(|group| group.last_attempt = None);
    }
}
