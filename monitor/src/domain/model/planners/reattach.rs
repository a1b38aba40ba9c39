//! Plans putting running jobs' tasks back into their cgroups.

use std::time::Duration;

use super::Planner;
use super::queue::WorkQueue;
use crate::domain::action::{Action, ActionKind, Repair};
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::model::job::JobState;
use crate::domain::model::node::NodeState;
use crate::domain::model::{Policy, SETTLE, Task};
use crate::domain::outcome::{ActionResult, Outcome};

/// The wait before a second reattachment, which doubles with each one after that.
const FIRST_BACK_OFF: Duration = Duration::from_secs(30);
/// A reattachment needs a check of the job's tasks that is no older than this.
const REPORT_LIFETIME: Duration = Duration::from_secs(10);

pub struct ReattachPlanner {
    queue: WorkQueue,
}

impl ReattachPlanner {
    pub fn new(policy: &Policy) -> Self {
        Self { queue: WorkQueue::new(Repair::Reattach, policy) }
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
        self.queue.finish(result);
        let Some(key) = action.subject.job() else { return };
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

    pub fn advice(&self, policy: &Policy) -> String {
        let remedy = match policy.daemon_enforces(Repair::Reattach) {
            true => "the daemon puts it back if it can".to_owned(),
            false => policy.how_to_enforce(Repair::Reattach),
        };
        format!("{remedy}; `cgsteward doctor` looks for the cause")
    }
}

impl Planner for ReattachPlanner {
    fn due(&self, _: &NodeState, now: Time) -> Option<Time> {
        self.queue.due(now)
    }

    fn plan(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        while let Some(key) = self.queue.next(now) {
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
            let action = Action {
                subject: job.subject(&key),
                evidence: placement.evidence(|_| true, &node.roots),
                kind: ActionKind::Reattach { supervisor, moves, limits: placement.limits.clone() },
            };
            job.acting = self.queue.spend(now);
            self.queue.busy = true;
            return Some(Task::Reattach(action));
        }
        None
    }

    fn reconfigure(&mut self, node: &mut NodeState, _: Time) {
        self.queue.reconfigure(&node.policy);
        let attempts =
            node.jobs.values_mut().filter_map(|job| Some(&mut job.placement.as_mut()?.attempts));
        for only_dry_runs in attempts.filter(|attempts| !attempts.enforced) {
            (only_dry_runs.count, only_dry_runs.not_before) = (0, None);
        }
    }
}
