//! Plans the killing of stray jobs, once there is proof that they have ended.

use std::time::Duration;

use super::job::{Job, JobState};
use super::queue::WorkQueue;
use super::state::NodeState;
use crate::domain::action::{Action, ActionResult, Operation, Repair};
use crate::domain::controller::JobAnswer;
use crate::domain::evidence::ExemptShare;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::model::agenda::SETTLE;
use crate::domain::model::controllers::Urgency;
use crate::domain::model::task::Task;
use crate::domain::outcome::Outcome;
use crate::domain::proof::job_end::EndProof;
use crate::domain::scheduler::ProofOfEnd;
use crate::domain::text::span;

/// Signals that are pending stay pending, so there is no hurry to repeat them.
const MAX_KILL_DELAY: Duration = Duration::from_mins(10);
const STRAY: JobState = JobState::Stray { confirmed: true };

pub struct KillPlanner {
    queue: WorkQueue,
}

impl KillPlanner {
    pub fn new() -> Self {
        Self { queue: WorkQueue::new(Repair::Kill) }
    }

    /// Takes a job that has been stray for the grace period one step nearer to its end.
    pub fn consider(&mut self, node: &mut NodeState, key: &JobKey, now: Time) {
        let NodeState { jobs, inspections, policy, .. } = node;
        let Some(job) = jobs.get_mut(key) else { return };
        let is_daemon = policy.daemon.is_some();
        let mut is_wanted = policy.seek_kill_proof && job.progress.dry_run_logged != Some(STRAY);

        if let Some((first, last)) = job.progress.killed {
            if now < first + policy.stuck_after {
                let soon = now + now.since(first).max(SETTLE);
                return inspections.add(key, job, soon.min(first + policy.stuck_after));
            }
            let delay = last.since(first).max(policy.stuck_after).min(MAX_KILL_DELAY);
            is_wanted &= is_daemon && now >= last + delay;
        }
        // On v1 a job can lose its last process without an event that we keep.
        if is_daemon && job.progress.last_failure.is_none() {
            inspections.add_retry(policy, key, job, now);
        }
        if is_wanted {
            self.seek_proof(node, key, now);
        }
    }

    /// Queues the job for its kill if the proof is there, and otherwise asks for what is missing.
    fn seek_proof(&mut self, node: &mut NodeState, key: &JobKey, now: Time) {
        let Some(job) = node.jobs.get(key) else { return };
        if fresh_proof(node, key, job, now).is_some() {
            self.queue.waiting.insert(key.clone());
        } else if matches!(key.scheduler.end, ProofOfEnd::Inspection) {
            node.inspect_at(key, now + SETTLE);
        } else if let Ok(question) = node.question_about(key, job) {
            // A command that makes one pass asks only once.
            let grace_ended = job.grace_ends(&node.policy, now);
            let is_new =
                node.answer_about(key, job).is_none_or(|answer| answer.asked < grace_ended);
            if is_new || node.policy.daemon.is_some() {
                node.controllers.ask_about_job(key, question, Urgency::new_if(is_new));
            }
        }
    }

    /// Takes a job of which the controller has just spoken, whoever asked.
    pub fn on_answer(&mut self, node: &mut NodeState, key: &JobKey, now: Time) {
        let Some(job) = node.jobs.get(key) else { return };
        let is_waiting = job.state(node.policy.grace) == STRAY && !job.acting;
        // A kill that has failed is tried again at its own pace, unless it has just got its proof.
        if is_waiting
            && (job.progress.last_failure.is_none() || fresh_proof(node, key, job, now).is_some())
        {
            self.consider(node, key, now);
        }
    }

    /// Returns the job if it has to be judged again.
    pub fn on_result<'r>(
        &mut self,
        node: &mut NodeState,
        result: &'r ActionResult,
        now: Time,
    ) -> Option<&'r JobKey> {
        self.queue.is_busy = false;
        let changed = self.queue.record_cleanup(node, result, STRAY, now);
        let key = result.action.subject().job()?;
        if matches!(result.outcome, Outcome::Done | Outcome::Signalled(_)) {
            let progress = &mut node.jobs.get_mut(key)?.progress;
            let first = progress.killed.map_or(now, |(first, _)| first);
            (progress.killed, progress.retries) = (Some((first, now)), 0);
            node.inspect_at(key, now + SETTLE);
        }
        changed
    }

    pub fn due(&self, node: &NodeState, now: Time) -> Option<Time> {
        self.queue.due(node, now)
    }

    pub fn next_task(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        while let Some(key) = self.queue.next(node, now) {
            let Some(job) = node.jobs.get(&key).filter(|job| !job.acting) else { continue };
            let Some(proof) = fresh_proof(node, &key, job, now) else {
                node.inspect_at(&key, now);
                continue;
            };
            let action = Action::new(
                Operation::Kill { job: job.target(&key), proof },
                job.evidence(&key, node),
            );
            node.jobs.get_mut(&key)?.acting = true;
            self.queue.is_busy = true;
            return Some(node.act(action, now));
        }
        None
    }

    pub fn advice(&self, node: &NodeState, key: &JobKey, job: &Job, now: Time) -> String {
        let (policy, answer) = (&node.policy, node.answer_about(key, job));
        if job.members.exempt == ExemptShare::All {
            return "nothing needs doing, since exempt processes may outlive their job".to_owned();
        }
        let is_unlisted = answer.as_ref().is_some_and(JobAnswer::has_ended);
        let cancel = match key.scheduler.end {
            ProofOfEnd::Controller(rules) => match node.question_about(key, job) {
                Ok(_) if is_unlisted => None,
                Ok(_) => Some((rules.cancel_advice)(&job.id(key))),
                Err(reason) => return format!("end its processes by hand: {reason}"),
            },
            ProofOfEnd::Inspection | ProofOfEnd::SelfManaged | ProofOfEnd::Never => None,
        };
        let cancel = cancel.map(|cancel| match &answer {
            Some(answer) if answer.is_listed() => {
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
                let asked = node
                    .controllers
                    .next_query(key.scheduler, policy, now)
                    .max(job.grace_ends(policy, now));
                format!(
                    "the daemon kills them once the controller says that the job has ended, \
                     and asks it in {}; {cancel}",
                    span(asked.since(now))
                )
            }
            None => format!("the daemon kills them {}", self.queue.when(node, job, now)),
        }
    }
}

fn fresh_proof(node: &NodeState, key: &JobKey, job: &Job, now: Time) -> Option<EndProof> {
    node.prove_stray_ended(key, job)?.ok().filter(|proof| proof.check(now).is_ok())
}
