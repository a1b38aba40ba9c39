//! Plans the deletion of what ended jobs have left in memory.
//!
//! A controller is asked twice: whether the job has ended, which confirms the finding, and then,
//! just before a purge, whether its user has any job here.

use super::pacing::Pacing;
use super::queue::WorkQueue;
use super::{Planner, origins};
use crate::domain::action::{Action, ActionKind, Repair, Subject};
use crate::domain::controller::{ControllerAnswer, UsersAnswer};
use crate::domain::descent::Origin;
use crate::domain::ids::Time;
use crate::domain::model::job::PROOF_LIFETIME;
use crate::domain::model::leftovers::evidence;
use crate::domain::model::node::NodeState;
use crate::domain::model::owners::Watched;
use crate::domain::model::{Policy, Task};
use crate::domain::outcome::ActionResult;
use crate::domain::scheduler::ProofOfEnd;

pub struct PurgePlanner {
    pub queue: WorkQueue,
    job_pacing: Pacing,
    user_pacing: Pacing,
    users: Option<UsersAnswer>,
    purging: Option<Origin>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Purge { user_unlisted: Option<Time> },
    AskAboutUsers,
    AskAboutJob,
}

impl PurgePlanner {
    pub fn new(policy: &Policy) -> Self {
        let (job_pacing, user_pacing, users, purging) = Default::default();
        Self {
            queue: WorkQueue::new(Repair::Purge, policy),
            job_pacing,
            user_pacing,
            users,
            purging,
        }
    }

    /// What one job's leftovers need next, and when.
    fn step(
        &self,
        node: &NodeState,
        origin: &Origin,
        watched: &Watched,
        now: Time,
    ) -> Option<(Time, Step)> {
        let (NodeState { policy, owners, .. }, scheduler) = (node, origin.job.scheduler);
        let (_, remains) = node.leftovers.current(origin, watched)?;
        let is_wanted = remains.bytes > policy.leftovers.report_above
            || remains.deletable > 0 && policy.daemon_enforces(Repair::Purge);
        (is_wanted && watched.has_lasted(policy.grace)).then_some(())?;
        let interval = policy.ask_intervals.get(&scheduler).copied().unwrap_or_default();
        let has_controller = match scheduler.end {
            ProofOfEnd::SelfManaged | ProofOfEnd::Never => return None,
            ProofOfEnd::Inspection => false,
            ProofOfEnd::Controller(_) if watched.is_unlisted() => true,
            ProofOfEnd::Controller(_) => {
                origins::nodes(node, origin)?;
                let at = self.job_pacing.due(interval, watched.answer.is_none(), now)?;
                return Some((at, Step::AskAboutJob));
            }
        };

        let user = node.descent.facts(origin)?.user()?;
        let may_have_job = owners.job_users.contains(&user) || owners.hidden_job.is_some();
        (remains.deletable > 0 && !may_have_job).then_some(())?;
        let ripe = watched.attempt_allowed_at()?.max(watched.since + policy.leftovers.keep_for);
        let at = ripe.max(self.queue.free_at(now)?).max(now);
        match &self.users {
            _ if !has_controller => Some((at, Step::Purge { user_unlisted: None })),
            Some(UsersAnswer { asked, users: Ok(users) })
                if !users.contains(&user) && *asked >= ripe && at < *asked + PROOF_LIFETIME =>
            {
                Some((at, Step::Purge { user_unlisted: Some(*asked) }))
            }
            last => {
                let is_new = last.as_ref().is_none_or(|answer| answer.asked < ripe);
                Some((self.user_pacing.due(interval, is_new, now)?.max(at), Step::AskAboutUsers))
            }
        }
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
        self.job_pacing.on_answer(fruitful, now);
    }

    /// It takes the answers to other planners' questions too.
    pub fn on_users(&mut self, answer: UsersAnswer, now: Time) {
        self.user_pacing.on_answer(false, now);
        if self.users.as_ref().is_none_or(|last| last.asked <= answer.asked) {
            self.users = Some(answer);
        }
    }

    pub fn on_result(&mut self, node: &mut NodeState, result: &ActionResult, now: Time) {
        self.queue.finish(result);
        if result.effect.changed {
            self.user_pacing.end_back_off();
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
            Step::Purge { user_unlisted } => user_unlisted,
            Step::AskAboutUsers => {
                self.user_pacing.asking = true;
                return Some(Task::AskAboutUsers);
            }
            Step::AskAboutJob => {
                self.job_pacing.asking = true;
                let waiting =
                    steps.iter().filter(|(.., other)| *other == step).map(|(job, ..)| *job);
                return Some(Task::AskAboutLeftovers(origins::query(
                    node,
                    origin.job.scheduler,
                    waiting,
                )));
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
