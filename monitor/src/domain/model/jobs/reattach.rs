//! Plans putting running jobs' tasks back into their cgroups.

use std::time::Duration;

use super::job::JobState;
use super::queue::WorkQueue;
use super::state::NodeState;
use crate::domain::action::{Action, ActionResult, Operation, Reattachment, Repair};
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::model::agenda::SETTLE;
use crate::domain::model::policy::Policy;
use crate::domain::model::task::Task;
use crate::domain::outcome::Outcome;

/// The wait before a second reattachment, which doubles with each one after that.
const FIRST_BACK_OFF: Duration = Duration::from_secs(30);
/// A reattachment needs a check of the job's tasks that is no older than this.
const REPORT_LIFETIME: Duration = Duration::from_secs(10);

pub struct ReattachPlanner {
    queue: WorkQueue,
}

impl ReattachPlanner {
    pub fn new() -> Self {
        Self { queue: WorkQueue::new(Repair::Reattach) }
    }

    /// Takes a job whose tasks have just been checked.
    pub fn consider(&mut self, node: &NodeState, key: &JobKey, now: Time) {
        if node.policy.daemon.is_some()
            && let Some(job) = node.jobs.get(key)
            && !job.moves().is_empty()
            && job.placement().attempts.not_before.is_none_or(|at| at <= now)
        {
            self.queue.waiting.insert(key.clone());
        }
    }

    pub fn on_result(&mut self, node: &mut NodeState, result: &ActionResult, now: Time) {
        let ActionResult { action, outcome, effect } = result;
        self.queue.is_busy = false;
        let Some(key) = action.subject().job() else { return };
        let Some(job) = node.jobs.get_mut(key) else { return };
        job.acting = false;
        job.placement_mut().add_recreated(&effect.made);
        let attempts = &mut job.placement_mut().attempts;
        attempts.not_before = Some(now + FIRST_BACK_OFF * (1 << attempts.count.min(7)));
        attempts.count += 1;
        attempts.enforced |= *outcome != Outcome::DryRun;
        attempts.last_failure = outcome.was_unsuccessful().then(|| Box::new(outcome.clone()));
        if *outcome == Outcome::Done {
            attempts.done += 1;
            job.placement_mut().clear_faults();
        }
        node.placement_checks.add(&node.policy, key, now + SETTLE);
    }

    pub fn advice(policy: &Policy) -> String {
        let remedy = match policy.daemon_enforces(Repair::Reattach) {
            true => "the daemon puts it back if it can".to_owned(),
            false => policy.how_to_enforce(Repair::Reattach),
        };
        format!("{remedy}; `cgsteward doctor` looks for the cause")
    }

    pub fn due(&self, node: &NodeState, now: Time) -> Option<Time> {
        self.queue.due(node, now)
    }

    pub fn next_task(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        while let Some(key) = self.queue.next(node, now) {
            let Some(job) = node.jobs.get_mut(&key).filter(|job| !job.acting) else { continue };
            let (placement, moves) = (job.placement(), job.moves());
            let Some((checked, supervisor)) = placement.checked.filter(|_| !moves.is_empty())
            else {
                continue;
            };
            if job.state(node.policy.grace) != JobState::Running
                || job.supervisor() != Some(supervisor)
            {
                continue;
            }
            if now > checked + REPORT_LIFETIME {
                node.placement_checks.add(&node.policy, &key, now);
                continue;
            }
            let evidence = placement.evidence(|_| true, &node.roots);
            let reattachment = Reattachment {
                job: job.target(&key),
                supervisor,
                moves,
                limits: placement.limits.clone(),
            };
            (job.acting, self.queue.is_busy) = (true, true);
            return Some(node.act(Action::new(Operation::Reattach(reattachment), evidence), now));
        }
        None
    }

    /// A dry run must not put off a reattachment that is now enforced.
    pub fn reconfigure(node: &mut NodeState) {
        let attempts =
            node.jobs.values_mut().filter_map(|job| Some(&mut job.placement.as_mut()?.attempts));
        for only_dry_runs in attempts.filter(|attempts| !attempts.enforced) {
            (only_dry_runs.count, only_dry_runs.not_before) = (0, None);
        }
    }
}
