//! Plans the deletion of what ended jobs have left in memory.
//!
//! A controller is asked twice: whether the job has ended, which confirms the finding, and then,
//! just before a purge, whether its user has any job here.

use super::pacing::Pacing;
use super::queue::WorkQueue;
use super::users::Step;
use super::{Planner, origins};
use crate::domain::action::{Action, ActionKind, Repair, Subject};
use crate::domain::controller::{ControllerAnswer, ControllerQuery};
use crate::domain::descent::Origin;
use crate::domain::ids::Time;
use crate::domain::model::job::PROOF_LIFETIME;
use crate::domain::model::leftovers::{evidence, kept_until};
use crate::domain::model::node::NodeState;
use crate::domain::model::owners::Watched;
use crate::domain::model::{Policy, Task};
use crate::domain::outcome::ActionResult;
use crate::domain::scheduler::ProofOfEnd;

pub struct PurgePlanner {
    pub queue: WorkQueue,
    pacing: Pacing,
    purging: Option<Origin>,
}

impl PurgePlanner {
    pub fn new(policy: &Policy) -> Self {
        let queue = WorkQueue::new(Repair::Purge, policy);
        Self { queue, pacing: Pacing::default(), purging: None }
    }

    /// What one job's leftovers need next, and when.
    fn step(
        &self,
        node: &NodeState,
        origin: &Origin,
        watched: &Watched,
        now: Time,
    ) -> Option<(Time, Step)> {
        let (policy, scheduler) = (&node.policy, origin.job.scheduler);
        let (_, remains) = node.leftovers.current(origin, watched)?;
        let is_wanted = remains.bytes > policy.leftovers.report_above
            || remains.deletable > 0 && policy.daemon_enforces(Repair::Purge);
        (is_wanted && watched.has_lasted(policy.grace)).then_some(())?;
        let interval = policy.ask_intervals.get(&scheduler).copied().unwrap_or_default();
        match scheduler.end {
            ProofOfEnd::SelfManaged | ProofOfEnd::Never => return None,
            ProofOfEnd::Controller(_) if !watched.is_unlisted() => {
                origins::nodes(node, origin)?;
                let at = self.pacing.due(interval, watched.answer.is_none(), now)?;
                return Some((at, Step::AskAboutJob));
            }
            ProofOfEnd::Controller(_) | ProofOfEnd::Inspection => {}
        }
        if remains.deletable == 0 || node.owners.users_other_job(node, origin).is_some() {
            return None;
        }
        let user = node.descent.facts(origin)?.user()?;
        let ripe = watched.attempt_allowed_at()?.max(kept_until(node, watched)?);
        let at = ripe.max(self.queue.free_at(now)?).max(now);
        node.step_for_user(scheduler, user, (ripe, at), now)
    }

    fn steps<'a>(
        &self,
        node: &'a NodeState,
        now: Time,
    ) -> impl Iterator<Item = (&'a Origin, Time, Step)> {
        node.owners.makers.iter().filter_map(move |(origin, watched)| {
            let (at, step) = self.step(node, origin, watched, now)?;
            Some((origin, at, step))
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
        if let Some(watched) = self.purging.take().and_then(|job| node.owners.makers.get_mut(&job))
        {
            watched.record_attempt(result, now);
        }
    }
}

impl Planner for PurgePlanner {
    fn due(&self, node: &NodeState, now: Time) -> Option<Time> {
        self.steps(node, now).map(|(_, at, _)| at).min()
    }

    fn plan(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        let steps: Vec<_> = self.steps(node, now).collect();
        let due = steps.iter().filter(|(_, at, _)| *at <= now);
        // A job with many files takes longest, so it comes last.
        let size =
            |origin| node.leftovers.remains.get(origin).map(|(_, remains)| remains.deletable);
        let &(origin, _, step) = due.min_by_key(|&&(origin, _, step)| (step, size(origin)))?;
        let user_unlisted = match step {
            Step::Act { user_unlisted } => user_unlisted,
            Step::AskAboutUsers => return Some(node.users.ask()),
            Step::AskAboutJob => {
                self.pacing.asking = true;
                let waiting =
                    steps.iter().filter(|(.., other)| *other == step).map(|(job, ..)| *job);
                let query = origins::query(node, origin.job.scheduler, waiting);
                // A requeued job may come back for its checkpoint.
                let query = ControllerQuery { counts_requeued: true, ..query };
                return Some(Task::AskAboutLeftovers(query));
            }
        };
        let (watched, (_, remains)) =
            (node.owners.makers.get(origin)?, node.leftovers.remains.get(origin)?);
        (self.queue.busy, self.purging) = (self.queue.spend(now), Some(origin.clone()));
        Some(Task::Purge(Action {
            subject: Subject::Job {
                key: origin.job.clone(),
                id: node.descent.id(origin),
                trees: Vec::new(),
            },
            kind: ActionKind::Purge {
                proof_expires: user_unlisted.unwrap_or(now) + PROOF_LIFETIME,
                maker: node
                    .descent
                    .makers(|other| other == origin)
                    .remove(origin)
                    .unwrap_or_default(),
                supervisor: origin.supervisor,
                user_unlisted,
            },
            evidence: evidence(watched, remains),
        }))
    }

    fn reconfigure(&mut self, node: &mut NodeState, _: Time) {
        self.queue.reconfigure(&node.policy);
        node.owners.makers.values_mut().for_each(|watched| watched.last_attempt = None);
    }
}
