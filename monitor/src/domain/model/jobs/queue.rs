//! The jobs that wait for one repair of their cgroups.

use std::collections::BTreeSet;

use super::job::{Job, JobState};
use super::locks::LockBackOff;
use super::state::NodeState;
use crate::domain::action::{ActionResult, Repair};
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::outcome::{Busy, Outcome};
use crate::domain::text::span;

pub struct WorkQueue {
    repair: Repair,
    pub waiting: BTreeSet<JobKey>,
    locks: LockBackOff,
    /// Whether a task is under way.
    pub is_busy: bool,
}

impl WorkQueue {
    pub fn new(repair: Repair) -> Self {
        Self { repair, waiting: BTreeSet::new(), locks: LockBackOff::default(), is_busy: false }
    }

    /// When a task can next start, as far as the budget goes.
    pub fn free_at(&self, node: &NodeState, now: Time) -> Option<Time> {
        if self.is_busy { None } else { node.budget_free_at(self.repair, now) }
    }

    pub fn due(&self, node: &NodeState, now: Time) -> Option<Time> {
        let wanted = if self.waiting.is_empty() { self.locks.due()? } else { now };
        Some(wanted.max(self.free_at(node, now)?))
    }

    /// The next job in line, if the budget has room for it.
    pub fn next(&mut self, node: &NodeState, now: Time) -> Option<JobKey> {
        self.waiting.extend(self.locks.release(now));
        if self.free_at(node, now)? > now { None } else { self.waiting.pop_first() }
    }

    /// Records the result of an action on a job that has ended, and plans another attempt if the action
    /// was stopped. Returns the job if it has to be judged again, since it has left the `planned` state
    /// during a dry run.
    pub fn record_cleanup<'r>(
        &mut self,
        node: &mut NodeState,
        result: &'r ActionResult,
        planned: JobState,
        now: Time,
    ) -> Option<&'r JobKey> {
        let key = result.action.subject().job()?;
        let job = node.jobs.get_mut(key)?;
        job.acting = false;
        job.progress.last_failure =
            result.outcome.was_unsuccessful().then(|| Box::new(result.outcome.clone()));
        match &result.outcome {
            Outcome::Done | Outcome::Signalled(_) => {}
            Outcome::DryRun if job.state(node.policy.grace) != planned => return Some(key),
            Outcome::DryRun => job.progress.dry_run_logged = Some(planned),
            Outcome::Busy(Busy::Locked { lock, .. }) => {
                self.locks.add(&node.policy, lock, key, now)
            }
            Outcome::Busy(_) | Outcome::Refused(_) | Outcome::Failed(_) => {
                // An inspection that came in during the action may have queued the job again.
                self.waiting.remove(key);
                node.retry(key, now);
            }
        }
        None
    }

    /// Says when the daemon will act on a job, or what that waits for.
    pub fn when(&self, node: &NodeState, job: &Job, now: Time) -> String {
        let policy = &node.policy;
        match (job.state(policy.grace), node.budget_free_at(self.repair, now)) {
            (_, None) => "once its budget is above 0".to_owned(),
            (JobState::Leaked { confirmed: false } | JobState::Stray { confirmed: false }, _) => {
                format!(
                    "in {}, after the grace period",
                    span(job.grace_ends(policy, now).since(now))
                )
            }
            (_, Some(at)) if at > now => {
                format!("once its budget has room, in {} at the earliest", span(at.since(now)))
            }
            _ if job.progress.last_failure.is_some() => {
                "once what stopped the last attempt has gone".to_owned()
            }
            _ => "now".to_owned(),
        }
    }
}
