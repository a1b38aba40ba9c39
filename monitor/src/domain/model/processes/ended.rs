//! Judges a job that is known only by descent, and that has left orphans or files.
//!
//! A kill of orphans and a purge need the same two proofs: that the job has ended, and that its user has
//! no other job here. This gathers the evidence for both, and asks the controllers for what is missing.

use super::descent::DescentTable;
use super::group::UnownedGroup;
use super::owners::{Owners, Reading};
use crate::domain::action::EndedJob;
use crate::domain::controller::{JobAnswer, Scope};
use crate::domain::descent::JobInstance;
use crate::domain::ids::{Time, Uid};
use crate::domain::job::JobKey;
use crate::domain::leftovers::FileCreator;
use crate::domain::model::controllers::Urgency;
use crate::domain::model::jobs::NodeState;
use crate::domain::outcome::PossibleJob;
use crate::domain::proof::job_end::{EndProof, Unproved, check_is_fresh, prove_end};
use crate::domain::proof::user_jobs::{ControllersWord, PresentJobs};
use crate::domain::report::State;

/// What is known of the processes.
#[derive(Default)]
pub struct ProcessState {
    pub descent: DescentTable,
    pub owners: Owners,
}

/// A job that shows no life, with what it has left.
#[derive(Clone, Copy)]
pub struct SilentJob<'a> {
    pub instance: &'a JobInstance,
    pub group: &'a UnownedGroup,
    pub left: Left,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Left {
    Orphans,
    Files,
}

impl<'a> SilentJob<'a> {
    pub fn orphans((instance, group): (&'a JobInstance, &'a UnownedGroup)) -> Self {
        Self { instance, group, left: Left::Orphans }
    }

    pub fn files((instance, group): (&'a JobInstance, &'a UnownedGroup)) -> Self {
        Self { instance, group, left: Left::Files }
    }

    /// A requeued job may come back for its checkpoint, and cannot for its processes.
    pub fn scope(self) -> Scope {
        match self.left {
            Left::Orphans => Scope::Here,
            Left::Files => Scope::Requeue,
        }
    }

    /// The job to leave out when looking for the user's other jobs. For files none is left out.
    fn own_job(self) -> Option<&'a JobKey> {
        if self.left == Left::Orphans { self.instance.unshared_key() } else { None }
    }
}

impl ProcessState {
    pub fn user_of(&self, instance: &JobInstance) -> Option<Uid> {
        self.descent.facts(instance)?.user()
    }

    /// What ties files to each of the user's jobs.
    pub fn creators_of(&self, user: Uid) -> Vec<FileCreator> {
        self.descent.creators(|job| self.user_of(job) == Some(user)).into_values().collect()
    }

    /// What the controller has said of the job since it fell silent.
    pub fn answer(&self, node: &NodeState, job: SilentJob) -> Option<JobAnswer> {
        self.descent.answer_about(node, job.instance, job.scope(), job.group.silence.since)
    }

    pub fn prove_end(&self, node: &NodeState, job: SilentJob) -> Result<EndProof, Unproved> {
        prove_end(
            job.instance.job.scheduler,
            job.group.silence,
            node.policy.grace,
            self.answer(node, job).as_ref(),
        )
    }

    /// A job whose end nothing can prove is reported as ended after the grace period.
    pub fn reported_state(&self, node: &NodeState, job: SilentJob) -> State {
        match self.prove_end(node, job) {
            Ok(_) | Err(Unproved::Unprovable) => State::Ended,
            Err(Unproved::InGracePeriod | Unproved::AwaitsController) => State::Unknown,
        }
    }

    /// Queues the question whether the job has ended, and returns how urgent that is.
    pub fn ask_about(
        &self,
        node: &mut NodeState,
        job: SilentJob,
        scope: Scope,
        needed_since: Time,
    ) -> Option<Urgency> {
        let question = self.descent.question_about(node, job.instance, scope)?;
        let urgency = Urgency::new_if(
            self.answer(node, job).is_none_or(|answer| answer.asked < needed_since),
        );
        node.controllers.ask_about_job(&job.instance.job, question, urgency);
        Some(urgency)
    }

    /// Fails if the last reading shows that the job's user may have another job here.
    pub fn check_user_by_reading(&self, job: SilentJob, user: Uid) -> Result<(), PossibleJob> {
        self.owners.present.check_user_has_none(user, job.own_job(), ControllersWord::ToBeAsked)
    }

    /// Why the job's user has or may have another job here, by the last reading or the last answer.
    pub fn users_other_job(&self, node: &NodeState, job: SilentJob) -> Option<PossibleJob> {
        let user = self.user_of(job.instance)?;
        // An earlier answer can list the user for this very job, or for one that has gone since.
        let is_listed = || {
            let since = job.group.clear_since?.max(job.group.unlisted_since?);
            Some(node.controllers.users(since)?.users.as_ref().ok()?.all.contains(&user))
        };
        let word = if is_listed() == Some(true) {
            ControllersWord::ListsJob
        } else {
            ControllersWord::ToBeAsked
        };
        self.owners.present.check_user_has_none(user, job.own_job(), word).err()
    }

    /// The last step before a repair that has been `ripe` since some time. It needs a fresh answer, asked
    /// for since then, that lists no job of the user. Without one, it queues that question.
    pub fn prove_ready_for_repair(
        &self,
        node: &mut NodeState,
        job: SilentJob,
        ripe: Time,
        now: Time,
    ) -> Option<EndedJob> {
        let (user, proof) = (self.user_of(job.instance)?, self.prove_end(node, job).ok()?);
        self.check_user_by_reading(job, user).ok()?;
        let mut user_unlisted = None;
        if job.instance.job.scheduler.has_controller() {
            user_unlisted = self.user_unlisted(node, user, job.own_job(), ripe, now);
            if user_unlisted.is_none() {
                let is_new = node.controllers.users(ripe).is_none();
                node.controllers.ask_about_users(Urgency::new_if(is_new));
                return None;
            }
        }
        // An answer that lists no job of the user says again that this one has ended. With no
        // controller, the executor's own reading is all the evidence that can be had.
        let proof = proof.renewed(user_unlisted.unwrap_or(now));
        Some(EndedJob {
            instance: job.instance.clone(),
            id: self.descent.id(job.instance),
            user,
            proof,
            user_unlisted,
        })
    }

    /// When the controllers were asked, if that was recently and no earlier than `since`, and their
    /// answer and the last reading together prove that the user has no job but `except`.
    pub fn user_unlisted(
        &self,
        node: &NodeState,
        user: Uid,
        except: Option<&JobKey>,
        since: Time,
        now: Time,
    ) -> Option<Time> {
        let answer = node.controllers.users(since)?;
        check_is_fresh(answer.asked, now).ok()?;
        let is_listed = answer.users.as_ref().ok()?.all.contains(&user);
        let word = if is_listed {
            ControllersWord::ListsJob
        } else {
            ControllersWord::NoJob(answer.asked)
        };
        self.owners.present.check_user_has_none(user, except, word).ok()?;
        Some(answer.asked)
    }

    /// Since when the job has been clear of its user's other jobs, after this reading. For its files,
    /// it must be clear of its descendants too.
    pub fn clear_since(&self, job: SilentJob, reading: &Reading) -> Option<Time> {
        let user = self.user_of(job.instance);
        let has_other_job = |jobs: &PresentJobs| {
            user.is_some_and(|user| jobs.check_none_is_known_to_be_of(user, job.own_job()).is_err())
        };
        let may_use_files = job.left == Left::Files && !job.group.entries.is_empty();
        if has_other_job(&self.owners.present) || may_use_files {
            None
        } else if has_other_job(&reading.earlier_jobs) {
            // That job may have begun and ended between two readings.
            Some(reading.table.finished)
        } else {
            job.group.clear_since.or(Some(reading.table.finished))
        }
    }
}
