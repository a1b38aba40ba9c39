//! Rules out, for an epilog, that its user has another job here with no process. The executor finds
//! only the jobs that have one.

use super::by_user::RecentCalls;
use crate::domain::action::{Action, Operation, UserPurge};
use crate::domain::controller::UsersAnswer;
use crate::domain::epilog::UnseenJobs;
use crate::domain::ids::{Time, Uid};
use crate::domain::model::controllers::{Controllers, Urgency};
use crate::domain::proof::job_end::check_is_fresh;

pub struct UserCheck {
    user: Uid,
    unseen_jobs: UnseenJobs,
    /// When the reading that gave `unseen_jobs` came in.
    read_at: Time,
    /// Since when the check has waited for the controllers, while it does.
    waiting_since: Option<Time>,
}

impl UserCheck {
    pub fn new(user: Uid, unseen_jobs: UnseenJobs, read_at: Time) -> Self {
        Self { user, unseen_jobs, read_at, waiting_since: None }
    }

    pub fn waits_for_controller(&self) -> bool {
        self.waiting_since.is_some()
    }

    /// Fails with the reason why the user may have another job. Evidence ages while an action waits for
    /// its turn, so call this right before each attempt, and then ask [`Self::waits_for_controller`].
    pub fn run(
        &mut self,
        action: &mut Action,
        controllers: &mut Controllers,
        calls: &RecentCalls,
        now: Time,
    ) -> Result<(), String> {
        if let Operation::PurgeIpc(purge) | Operation::PurgeScratch(purge) = &mut action.operation {
            return self.ask_for_purge(purge, controllers, calls, now);
        }
        match self.unseen_jobs {
            UnseenJobs::Impossible => Ok(()),
            UnseenJobs::NoneListed => check_is_fresh(self.read_at, now)
                .map_err(|_| "the scheduler's jobs were listed too long ago".to_owned()),
            UnseenJobs::AskController => self.ask(controllers, now),
            UnseenJobs::Possible(reason) => Err(reason.to_owned()),
        }
    }

    /// Another job of the user that is completing counts too, until its own epilog has called.
    fn ask_for_purge(
        &mut self,
        purge: &mut UserPurge,
        controllers: &mut Controllers,
        calls: &RecentCalls,
        now: Time,
    ) -> Result<(), String> {
        let waited_since = self.waiting_since;
        self.ask(controllers, now)?;
        if !self.waits_for_controller()
            && let Some(UsersAnswer { asked, users: Ok(users) }) = controllers.users(self.read_at)
        {
            let ended_jobs = calls.jobs(now);
            if users
                .of_jobs
                .iter()
                .any(|(job, user)| *user == self.user && !ended_jobs.contains(job))
            {
                return Err("the controller lists one that is completing".to_owned());
            }
            if let Some(pending) = &users.pending {
                purge.requeued = pending.requeued.get(&self.user).copied();
                (purge.user_unlisted, purge.ended_jobs) = (*asked, ended_jobs);
                return Ok(());
            }
            if waited_since.is_some_and(|since| *asked >= since) {
                return Err("the controller gave no listing of the pending jobs".to_owned());
            }
        }
        self.waiting_since = waited_since.or(Some(now));
        controllers.ask_about_pending_jobs(Urgency::Epilog);
        Ok(())
    }

    fn ask(&mut self, controllers: &mut Controllers, now: Time) -> Result<(), String> {
        if let Some(answer) = controllers.users(self.read_at) {
            let users = answer
                .users
                .as_ref()
                .map_err(|error| format!("the controller gave no listing: {error}"))?;
            // The epilog's own job is listed as COMPLETING, which `active` leaves out.
            if users.active.contains(&self.user) {
                return Err("the controller lists one".to_owned());
            }
            if check_is_fresh(answer.asked, now).is_ok() {
                self.waiting_since = None;
                return Ok(());
            }
            // Another question would be answered just as late.
            if self.waiting_since.is_some_and(|since| answer.asked >= since) {
                return Err(TOO_SLOW.to_owned());
            }
        }
        self.waiting_since.get_or_insert(now);
        controllers.ask_about_users(Urgency::Epilog);
        Ok(())
    }
}

pub const TOO_SLOW: &str = "the controller did not answer in time";
