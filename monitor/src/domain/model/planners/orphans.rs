//! Plans the killing of orphans, on the same proof as that of strays.

use super::pacing::Pacing;
use super::queue::WorkQueue;
use super::{Planner, origins};
use crate::domain::action::{Action, ActionKind, Repair, Subject};
use crate::domain::controller::ControllerAnswer;
use crate::domain::descent::Origin;
use crate::domain::ids::{Time, Uid};
use crate::domain::model::job::{ControllerVerdict, PROOF_LIFETIME};
use crate::domain::model::node::NodeState;
use crate::domain::model::owners::Watched;
use crate::domain::model::{Policy, Task};
use crate::domain::outcome::ActionResult;
use crate::domain::scheduler::ProofOfEnd;

pub struct OrphanPlanner {
    pub queue: WorkQueue,
    pacing: Pacing,
    /// The job whose orphans are being killed.
    killing: Option<Origin>,
}

enum Step {
    Ask,
    Kill { user: Uid, proof_expires: Time },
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
        (origin, watched): (&Origin, &Watched),
        now: Time,
    ) -> Option<(Time, Step)> {
        let (policy, scheduler) = (&node.policy, origin.job.scheduler);
        let facts = node.descent.facts(origin).filter(|_| watched.has_lasted(policy.grace))?;
        let has_victims = |&user: &Uid| watched.entries.iter().any(|one| one.is_fair_orphan(user));
        let user = facts.user().filter(has_victims);
        let kill_at = (watched.attempt_allowed_at().zip(self.queue.free_at(now)))
            .map(|(allowed, free)| allowed.max(free).max(now))
            .filter(|_| user.is_some());
        let proved = match (scheduler.end, &watched.answer) {
            (ProofOfEnd::Inspection, _) => Some(watched.seen),
            (ProofOfEnd::Controller(_), Some((asked, ControllerVerdict::Ended))) => Some(*asked),
            (ProofOfEnd::Controller(_) | ProofOfEnd::SelfManaged | ProofOfEnd::Never, _) => None,
        };
        if let (Some(at), Some(user), Some(proved)) = (kill_at, user, proved)
            && at < proved + PROOF_LIFETIME
        {
            return Some((at, Step::Kill { user, proof_expires: proved + PROOF_LIFETIME }));
        }
        origins::nodes(node, origin)?;
        let interval = policy.ask_intervals.get(&scheduler).copied().unwrap_or_default();
        let ask_at = self.pacing.due(interval, watched.answer.is_none(), now)?;
        // Once the end is known, only a kill needs to hear of it again.
        Some((if proved.is_some() { ask_at.max(kill_at?) } else { ask_at }, Step::Ask))
    }

    fn steps<'a>(
        &self,
        node: &'a NodeState,
        now: Time,
    ) -> impl Iterator<Item = (&'a Origin, Time, Step)> {
        node.owners.orphans.iter().filter_map(move |job| {
            let (at, step) = self.step(node, job, now)?;
            Some((job.0, at, step))
        })
    }

    pub fn on_answer(&mut self, node: &mut NodeState, answer: &ControllerAnswer, now: Time) {
        let fruitful = origins::record(node, |owners| &mut owners.orphans, answer, now);
        self.pacing.on_answer(fruitful, now);
    }

    pub fn on_result(&mut self, node: &mut NodeState, result: &ActionResult, now: Time) {
        self.queue.finish(result);
        if let Some(watched) = self.killing.take().and_then(|job| node.owners.orphans.get_mut(&job))
        {
            watched.record_attempt(result, now);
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
        let (origin, _, step) = due.min_by_key(|(.., step)| matches!(step, Step::Ask))?;
        let Step::Kill { user, proof_expires } = *step else {
            let waiting = steps.iter().filter(|(.., step)| matches!(step, Step::Ask));
            let query = origins::query(node, origin.job.scheduler, waiting.map(|(job, ..)| *job));
            self.pacing.asking = true;
            return Some(Task::AskAboutOrphans(query));
        };
        let watched = node.owners.orphans.get(origin)?;
        let lineages = watched.entries.iter().filter_map(|entry| entry.lineage).collect();
        (self.queue.busy, self.killing) = (self.queue.spend(now), Some((*origin).clone()));
        Some(Task::KillProcesses(Action {
            subject: Subject::Job {
                key: origin.job.clone(),
                id: node.descent.id(origin),
                trees: Vec::new(),
            },
            kind: ActionKind::KillOrphans { proof_expires, user, lineages },
            evidence: node.owners.orphan_evidence(origin, watched),
        }))
    }

    fn reconfigure(&mut self, node: &mut NodeState, _: Time) {
        self.queue.reconfigure(&node.policy);
        node.owners.orphans.values_mut().for_each(|watched| watched.last_attempt = None);
    }
}
