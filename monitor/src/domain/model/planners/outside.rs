//! Plans the killing of the processes of users who have no job on this node.

use super::Planner;
use super::pacing::Pacing;
use super::queue::WorkQueue;
use crate::domain::action::{Action, ActionKind, Repair, Subject};
use crate::domain::controller::UsersAnswer;
use crate::domain::ids::{Time, Uid};
use crate::domain::model::job::{ControllerVerdict, PROOF_LIFETIME};
use crate::domain::model::node::NodeState;
use crate::domain::model::owners::UnownedGroup;
use crate::domain::model::{Policy, Task};
use crate::domain::outcome::ActionResult;

pub struct OutsidePlanner {
    queue: WorkQueue,
    pacing: Pacing,
}

enum Step {
    Ask,
    /// With when the controllers were asked.
    Kill {
        user_unlisted: Time,
    },
}

impl OutsidePlanner {
    pub fn new(policy: &Policy) -> Self {
        Self { queue: WorkQueue::new(Repair::KillOutside, policy), pacing: Pacing::default() }
    }

    fn ask_at(&self, policy: &Policy, is_new: bool, now: Time) -> Option<Time> {
        let interval = policy.ask_intervals.values().max().copied().unwrap_or_default();
        self.pacing.due(interval, is_new, now).filter(|_| policy.daemon.is_some())
    }

    /// What one user's processes need next, and when.
    fn step(&self, node: &NodeState, group: &UnownedGroup, now: Time) -> Option<(Time, Step)> {
        let policy = &node.policy;
        let after = policy.outside_after.filter(|_| policy.daemon.is_some())?;
        group.has_lasted(policy.grace.min(after)).then_some(())?;
        let ask_at = |is_new| self.ask_at(policy, is_new, now);
        let usual = ask_at(group.answer.is_none());

        let kill_at = (group.attempt_allowed_at().zip(self.queue.free_at(now)))
            .map(|(allowed, free)| allowed.max(free).max(now))
            .filter(|_| node.owners.hidden_job.is_none());
        let (Some(kill_at), Some(since), Some((asked, _))) =
            (kill_at, group.unlisted_since, &group.answer)
        else {
            return Some((usual?, Step::Ask));
        };
        let (ripe, proof_expires) = (since + after, *asked + PROOF_LIFETIME);
        match *asked >= ripe {
            true if kill_at < proof_expires && group.seen >= ripe => {
                Some((kill_at, Step::Kill { user_unlisted: *asked }))
            }
            true => Some((usual?, Step::Ask)),
            false => Some((usual?.min(ask_at(true)?.max(ripe)), Step::Ask)),
        }
    }

    fn first_step(&self, node: &NodeState, now: Time) -> Option<(Uid, Time, Step)> {
        let steps = node.owners.outside.iter().filter_map(|(user, group)| {
            let (at, step) = self.step(node, group, now)?;
            Some((*user, at.max(now), step))
        });
        let holders = node.owners.device_users().filter_map(|(user, held)| {
            let at = self.ask_at(&node.policy, held.answer.is_none(), now)?;
            held.has_lasted(node.policy.grace).then_some((*user, at.max(now), Step::Ask))
        });
        steps.chain(holders).min_by_key(|(_, at, step)| (*at, matches!(step, Step::Ask)))
    }

    pub fn on_answer(&mut self, node: &mut NodeState, answer: &UsersAnswer, now: Time) {
        let UsersAnswer { asked, users } = answer;
        let asked_about = node.owners.users_mut().filter(|(_, one)| one.since <= *asked);
        let mut is_news = false;
        for (user, group) in asked_about {
            let verdict = match users.as_ref().map(|users| users.contains(user)) {
                Ok(false) => ControllerVerdict::Ended,
                Ok(true) => ControllerVerdict::Listed("allocated".to_owned()),
                Err(error) => ControllerVerdict::NoAnswer(error.clone()),
            };
            is_news |= verdict == ControllerVerdict::Ended && group.unlisted_since.is_none();
            group.record_answer(*asked, verdict);
        }
        if self.pacing.asking {
            self.pacing.on_answer(is_news, now);
        }
    }

    pub fn on_result(&mut self, node: &mut NodeState, result: &ActionResult, now: Time) {
        self.queue.finish(result);
        if let Subject::User { uid, .. } = &result.action.subject
            && let Some(group) = node.owners.outside.get_mut(uid)
        {
            group.record_attempt(result, now);
        }
    }
}

impl Planner for OutsidePlanner {
    fn due(&self, node: &NodeState, now: Time) -> Option<Time> {
        self.first_step(node, now).map(|(_, at, _)| at)
    }

    fn plan(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        let (uid, _, step) = self.first_step(node, now)?;
        let Step::Kill { user_unlisted } = step else {
            self.pacing.asking = true;
            return Some(Task::AskAboutUsers);
        };
        let group = node.owners.outside.get(&uid)?;
        self.queue.busy = self.queue.spend(now);
        Some(Task::KillProcesses(Action {
            subject: Subject::User { uid, name: node.owners.user_name(uid) },
            kind: ActionKind::KillOutside {
                proof_expires: user_unlisted + PROOF_LIFETIME,
                processes: group.processes(),
                user_unlisted,
            },
            evidence: node.owners.outside_evidence(group),
        }))
    }

    /// The exemptions may have changed, so each user starts afresh.
    fn reconfigure(&mut self, node: &mut NodeState, _: Time) {
        self.queue.reconfigure(&node.policy);
        node.owners.outside.clear();
    }
}
