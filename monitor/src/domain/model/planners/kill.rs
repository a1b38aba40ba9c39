//! Plans the killing of stray jobs, once there is proof that they have ended.

use std::time::Duration;

use super::Planner;
use super::controller::ControllerPlanner;
use super::queue::WorkQueue;
use crate::domain::action::{Action, ActionKind, Repair};
use crate::domain::evidence::ExemptShare;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::model::job::{ControllerVerdict, Job, JobState};
use crate::domain::model::node::NodeState;
use crate::domain::model::{Policy, SETTLE, Task};
use crate::domain::outcome::{ActionResult, Outcome};
use crate::domain::scheduler::ProofOfEnd;
use crate::domain::text::span;

/// Signals that are pending stay pending, so there is no hurry to repeat them.
const MAX_KILL_DELAY: Duration = Duration::from_mins(10);
const STRAY: JobState = JobState::Stray { confirmed: true };

pub struct KillPlanner {
    pub queue: WorkQueue,
}

impl KillPlanner {
    pub fn new(policy: &Policy) -> Self {
        Self { queue: WorkQueue::new(Repair::Kill, policy) }
    }

    /// Takes a job that has been stray for the grace period one step nearer to its end.
    pub fn consider(
        &mut self,
        node: &mut NodeState,
        controller: &mut ControllerPlanner,
        key: &JobKey,
        now: Time,
    ) {
        let NodeState { jobs, inspections, policy, .. } = node;
        let Some(job) = jobs.get_mut(key) else { return };
        let is_daemon = policy.daemon.is_some();
        let mut wanted = policy.seek_kill_proof && job.progress.dry_run_logged != Some(STRAY);

        if let Some((first, last)) = job.progress.killed {
            if now < first + policy.stuck_after {
                let soon = now + now.since(first).max(SETTLE);
                return inspections.add(key, job, soon.min(first + policy.stuck_after));
            }
            let delay = last.since(first).max(policy.stuck_after).min(MAX_KILL_DELAY);
            wanted &= is_daemon && now >= last + delay;
        }
        // On v1 a job can lose its last process without an event that we keep.
        if is_daemon && job.progress.last_failure.is_none() {
            inspections.add_retry(policy, key, job, now);
        }
        match key.scheduler.end {
            _ if !wanted => {}
            _ if job.proof_expires(key, policy).is_some_and(|expires| expires > now) => {
                self.queue.waiting.insert(key.clone());
            }
            ProofOfEnd::Inspection => inspections.add(key, job, now + SETTLE),
            ProofOfEnd::Controller(_) => controller.add(node, key, now),
            ProofOfEnd::SelfManaged | ProofOfEnd::Never => {}
        }
    }

    pub fn add_proved(&mut self, jobs: Vec<JobKey>) {
        self.queue.waiting.extend(jobs);
    }

    /// Returns the job if it has to be judged again.
    pub fn on_result<'r>(
        &mut self,
        node: &mut NodeState,
        result: &'r ActionResult,
        now: Time,
    ) -> Option<&'r JobKey> {
        self.queue.busy = false;
        let changed = self.queue.record_cleanup(node, result, STRAY, now);
        let key = result.action.subject.job()?;
        if matches!(result.outcome, Outcome::Done | Outcome::Signalled(_)) {
            let progress = &mut node.jobs.get_mut(key)?.progress;
            let first = progress.killed.map_or(now, |(first, _)| first);
            (progress.killed, progress.retries) = (Some((first, now)), 0);
            node.inspect_at(key, now + SETTLE);
        }
        changed
    }

    pub fn advice(
        &self,
        node: &NodeState,
        controller: &ControllerPlanner,
        (key, job): (&JobKey, &Job),
        now: Time,
    ) -> String {
        let policy = &node.policy;
        if job.members.exempt == ExemptShare::All {
            return "nothing needs doing, since exempt processes may outlive their job".to_owned();
        }
        let is_unlisted = matches!(job.progress.verdict, Some((_, ControllerVerdict::Ended)));
        let cancel = match key.scheduler.end {
            ProofOfEnd::Controller(rules) => match job.controller_nodes(key, node) {
                Ok(_) if is_unlisted => None,
                Ok(_) => Some((rules.cancel_advice)(&job.id(key))),
                Err(reason) => return format!("end its processes by hand: {reason}"),
            },
            ProofOfEnd::Inspection | ProofOfEnd::SelfManaged | ProofOfEnd::Never => None,
        };
        let cancel = cancel.map(|cancel| match job.progress.verdict {
            Some((_, ControllerVerdict::Listed(_))) => {
                format!("the job may still be using them; to end it, {cancel}")
            }
            _ => format!("if the controller still lists the job, {cancel}"),
        });
        let after_cancel = |step: &str| match &cancel {
            Some(cancel) => format!("{cancel}; then {step}"),
            None => step.to_owned(),
        };
        if job.members.exempt == ExemptShare::Some {
            return after_cancel(
                "end the others by hand, since nothing is killed in a job that has an exempt process",
            );
        }
        if !policy.daemon_enforces(Repair::Kill) {
            let enforce = policy.how_to_enforce(Repair::Kill);
            return after_cancel(&format!("run `cgsteward clean --kill`, or {enforce}"));
        }
        if job.progress.killed.is_some() {
            return "the daemon has sent SIGKILL, and waits for them to exit".to_owned();
        }
        match cancel {
            Some(cancel) => {
                let asked =
                    controller.next_query(key.scheduler, now).max(job.grace_ends(policy, now));
                format!(
                    "the daemon kills them once the controller says that the job has ended, \
                     and asks it in {}; {cancel}",
                    span(asked.since(now))
                )
            }
            None => format!("the daemon kills them {}", self.queue.when(job, policy, now)),
        }
    }
}

impl Planner for KillPlanner {
    fn due(&self, _: &NodeState, now: Time) -> Option<Time> {
        self.queue.due(now)
    }

    fn plan(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        while let Some(key) = self.queue.next(now) {
            let Some(job) = node.jobs.get_mut(&key).filter(|job| !job.acting) else { continue };
            match job.proof_expires(&key, &node.policy).filter(|&expires| expires > now) {
                Some(proof_expires) => {
                    job.acting = self.queue.spend(now);
                    self.queue.busy = true;
                    return Some(Task::Kill(Action {
                        subject: job.subject(&key),
                        kind: ActionKind::Kill { proof_expires },
                        evidence: job.evidence(&key, &node.policy),
                    }));
                }
                None => node.inspect_at(&key, now),
            }
        }
        None
    }

    fn reconfigure(&mut self, node: &mut NodeState, _: Time) {
        self.queue.reconfigure(&node.policy);
    }
}
