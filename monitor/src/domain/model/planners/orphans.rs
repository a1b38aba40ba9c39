//! Plans the killing of orphans, on the same proof as that of strays. They wait while their user has
//! a job here, since that job may be using one of them as a server.

use super::pacing::Pacing;
use super::queue::WorkQueue;
use super::users::Step;
use super::{Planner, instances};
use crate::domain::action::{Action, ActionKind, Repair, Subject};
use crate::domain::controller::ControllerAnswer;
use crate::domain::descent::JobInstance;
use crate::domain::ids::Time;
use crate::domain::model::job::PROOF_LIFETIME;
use crate::domain::model::node::NodeState;
use crate::domain::model::owners::UnownedGroup;
use crate::domain::model::{Policy, Task};
use crate::domain::outcome::ActionResult;
use crate::domain::scheduler::ProofOfEnd;

pub struct OrphanPlanner {
    pub queue: WorkQueue,
    pacing: Pacing,
    /// The job whose orphans are being killed.
    killing: Option<JobInstance>,
}

impl OrphanPlanner {
    pub fn new(policy: &Policy) -> Self {
        let queue = WorkQueue::new(Repair::KillOrphans, policy);
        Self { queue, pacing: Pacing::default(), killing: None }
    }

    /// What one job's orphans need next, and when.
    fn step(
        &self,
        node: &NodeState,
        (instance, group): (&JobInstance, &UnownedGroup),
        now: Time,
    ) -> Option<(Time, Step)> {
        let (policy, scheduler) = (&node.policy, instance.job.scheduler);
        let facts = node.descent.facts(instance).filter(|_| group.has_lasted(policy.grace))?;
        match scheduler.end {
            ProofOfEnd::SelfManaged | ProofOfEnd::Never => return None,
            ProofOfEnd::Controller(_) if !group.is_unlisted() => {
                instances::nodes(node, instance)?;
                let interval = policy.ask_intervals.get(&scheduler).copied().unwrap_or_default();
                let at = self.pacing.due(interval, group.answer.is_none(), now)?;
                return Some((at, Step::AskAboutJob));
            }
            ProofOfEnd::Controller(_) | ProofOfEnd::Inspection => {}
        }
        let user = facts.user()?;
        let has_victims = group.entries.iter().any(|entry| entry.is_killable_orphan(user));
        if !has_victims || node.owners.users_other_job(node, instance).is_some() {
            return None;
        }
        // An answer that lists no job of the user says again that this one has ended.
        let ripe = group.attempt_allowed_at()?.max(group.clear_since?);
        let ripe = ripe.max(group.unlisted_since.unwrap_or(ripe));
        let at = ripe.max(self.queue.free_at(now)?).max(now);
        if matches!(scheduler.end, ProofOfEnd::Inspection) && at >= group.seen + PROOF_LIFETIME {
            return None;
        }
        node.step_for_user(scheduler, user, (ripe, at), now)
    }

    fn steps<'a>(
        &self,
        node: &'a NodeState,
        now: Time,
    ) -> impl Iterator<Item = (&'a JobInstance, Time, Step)> {
        node.owners.orphans.iter().filter_map(move |job| {
            let (at, step) = self.step(node, job, now)?;
            Some((job.0, at, step))
        })
    }

    pub fn on_answer(&mut self, node: &mut NodeState, answer: &ControllerAnswer, now: Time) {
        let fruitful = instances::record(node, |owners| &mut owners.orphans, answer, now);
        self.pacing.on_answer(fruitful, now);
    }

    pub fn on_result(&mut self, node: &mut NodeState, result: &ActionResult, now: Time) {
        self.queue.finish(result);
        if result.effect.changed {
            node.users.end_back_off();
        }
        if let Some(group) = self.killing.take().and_then(|job| node.owners.orphans.get_mut(&job)) {
            group.record_attempt(result, now);
        }
    }
}

impl Planner for OrphanPlanner {
    fn due(&self, node: &NodeState, now: Time) -> Option<Time> {
        self.steps(node, now).map(|(_, at, _)| at).min()
    }

    fn plan(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        let steps: Vec<_> = self.steps(node, now).collect();
        let due = steps.iter().filter(|(_, at, _)| *at <= now);
        let &(instance, _, step) = due.min_by_key(|(.., step)| *step)?;
        let user_unlisted = match step {
            Step::Act { user_unlisted } => user_unlisted,
            Step::AskAboutUsers => return Some(node.users.ask()),
            Step::AskAboutJob => {
                self.pacing.asking = true;
                let waiting =
                    steps.iter().filter(|(.., other)| *other == step).map(|(job, ..)| *job);
                let query = instances::query(node, instance.job.scheduler, waiting);
                return Some(Task::AskAboutOrphans(query));
            }
        };
        let (group, user) =
            (node.owners.orphans.get(instance)?, node.descent.facts(instance)?.user()?);
        let proof_expires = user_unlisted.unwrap_or(group.seen) + PROOF_LIFETIME;
        let lineages = group.entries.iter().filter_map(|entry| entry.lineage).collect();
        (self.queue.busy, self.killing) = (self.queue.spend(now), Some(instance.clone()));
        Some(Task::KillProcesses(Action {
            subject: Subject::Job {
                key: instance.job.clone(),
                id: node.descent.id(instance),
                trees: Vec::new(),
            },
            kind: ActionKind::KillOrphans { proof_expires, user, lineages, user_unlisted },
            evidence: node.owners.orphan_evidence(instance, group),
        }))
    }

    fn reconfigure(&mut self, node: &mut NodeState, _: Time) {
        self.queue.reconfigure(&node.policy);
        node.owners.orphans.values_mut().for_each(|group| group.last_attempt = None);
    }
}
