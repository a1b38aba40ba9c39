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
use super::{Planner, origins};
use crate::domain::action::{Action, ActionKind, Repair, Subject};
use crate::domain::controller::{ControllerAnswer, ControllerQuery};
use crate::domain::descent::Origin;
use crate::domain::ids::Time;
use crate::domain::model::arrays::PurgeGroup;
use crate::domain::model::descent::JobFacts;
use crate::domain::model::job::PROOF_LIFETIME;
use crate::domain::model::leftovers::{evidence, kept_until};
use crate::domain::model::node::NodeState;
use crate::domain::model::owners::Watched;
use crate::domain::model::{Policy, Task};
use crate::domain::outcome::ActionResult;
use crate::domain::scheduler::{ProofOfEnd, Scheduler};
use crate::domain::text::list;

/// How many other tasks of an array the evidence names.
const MAX_NAMED: usize = 20;

pub struct PurgePlanner {
    pub queue: WorkQueue,
    pacing: Pacing,
    purging: Vec<Origin>,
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
        origin: &Origin,
        watched: &Watched,
        now: Time,
    ) -> Option<Need> {
        let (policy, scheduler) = (&node.policy, origin.job.scheduler);
        let (_, remains) = node.leftovers.current(origin, watched)?;
        let is_wanted = remains.bytes > policy.leftovers.report_above
            || remains.deletable > 0 && policy.daemon_enforces(Repair::Purge);
        if !is_wanted || !watched.has_lasted(policy.grace) {
            return None;
        }
        let interval = policy.ask_intervals.get(&scheduler).copied().unwrap_or_default();
        match scheduler.end {
            ProofOfEnd::SelfManaged | ProofOfEnd::Never => return None,
            ProofOfEnd::Controller(_) if !watched.is_unlisted() => {
                origins::nodes(node, origin)?;
                let due = self.pacing.due(interval, watched.answer.is_none(), now)?;
                return Some(Need::Answer { due });
            }
            ProofOfEnd::Controller(_) | ProofOfEnd::Inspection => {}
        }
        if remains.deletable == 0 || node.owners.users_other_job(node, origin).is_some() {
            return None;
        }
        let until = kept_until(node, watched)?;
        let ripe = watched.attempt_allowed_at()?.max(until);
        if watched.answer.as_ref().is_some_and(|(asked, _)| *asked < until) {
            origins::nodes(node, origin)?;
            return Some(Need::Answer { due: self.pacing.due(interval, true, now)?.max(ripe) });
        }
        Some(Need::Purge { ripe })
    }

    fn steps<'a>(&self, node: &'a NodeState, now: Time) -> Vec<Planned<'a>> {
        let mut steps = Vec::new();
        for group in node.purge_groups() {
            let mut all_ripe = Some(Time(Duration::ZERO));
            for &(origin, watched) in &group {
                match self.need(node, origin, watched, now) {
                    Some(Need::Purge { ripe }) => {
                        all_ripe = all_ripe.map(|others| others.max(ripe))
                    }
                    Some(Need::Answer { due }) => {
                        let jobs = vec![(origin, watched)];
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
        let (origin, _) = jobs.first()?;
        let user = node.descent.facts(origin)?.user()?;
        let at = ripe.max(self.queue.free_at(now)?).max(now);
        let (at, step) = node.step_for_user(origin.job.scheduler, user, (ripe, at), now)?;
        Some(Planned { jobs, at, step })
    }

    fn query(node: &NodeState, scheduler: Scheduler, jobs: &PurgeGroup) -> ControllerQuery {
        let mut query = origins::query(node, scheduler, jobs.iter().map(|(origin, _)| *origin));
        // A requeued job may come back for its checkpoint.
        query.counts_requeued = true;
        // A listing of the pending jobs is dear, so it waits for the question that precedes a purge.
        // A site that keeps nothing for any time wants no files handed on.
        if !node.policy.leftovers.keep_for.is_zero() {
            for (origin, _) in jobs.iter().filter(|(_, watched)| watched.answer.is_some()) {
                let user = node.descent.facts(origin).and_then(JobFacts::user);
                if let Some(user) = user.filter(|_| origin.job.scheduler == scheduler) {
                    query.users.insert(node.descent.id(origin), user);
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
        let (&(origin, watched), others) = jobs.split_first()?;
        let mut evidence = evidence(watched, &node.leftovers.remains.get(origin)?.1);
        if !others.is_empty() {
            let ids = others.iter().take(MAX_NAMED).map(|(other, _)| node.descent.id(other));
            evidence = format!(
                "{evidence}; it goes with what other tasks of its array left: {}",
                list(ids, others.len())
            );
        }
        let origins = BTreeSet::from_iter(jobs.iter().map(|(origin, _)| *origin));
        let makers = node.descent.makers(|other| origins.contains(other));
        let (key, id) = (origin.job.clone(), node.descent.id(origin));
        Some(Action {
            subject: Subject::Job { key, id, trees: Vec::new() },
            kind: ActionKind::Purge {
                proof_expires: user_unlisted.unwrap_or(now) + PROOF_LIFETIME,
                makers: makers.into_values().collect(),
                supervisor: origin.supervisor,
                user_unlisted,
            },
            evidence,
        })
    }

    pub fn on_answer(&mut self, node: &mut NodeState, answer: &ControllerAnswer, now: Time) {
        let fruitful = origins::record(node, |owners| &mut owners.makers, answer, now);
        self.pacing.on_answer(fruitful, now);
    }

    pub fn on_result(&mut self, node: &mut NodeState, result: &ActionResult, now: Time) {
        self.queue.finish(result);
        if result.effect.changed {
            node.users.end_back_off();
        }
        for job in std::mem::take(&mut self.purging) {
            if let Some(watched) = node.owners.makers.get_mut(&job) {
                watched.record_attempt(result, now);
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
            let read = jobs.iter().filter_map(|(origin, _)| node.leftovers.remains.get(origin));
            read.map(|(_, remains)| remains.deletable).sum()
        };
        let first = steps.iter().min_by_key(|planned| (planned.step, size(&planned.jobs)))?;
        match first.step {
            Step::Act { user_unlisted } => {
                let action = Self::action(node, &first.jobs, user_unlisted, now)?;
                self.purging = first.jobs.iter().map(|&(origin, _)| origin.clone()).collect();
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
        node.owners.makers.values_mut().for_each(|watched| watched.last_attempt = None);
    }
}
