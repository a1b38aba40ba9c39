//! Rules out, for an epilog, that its user has another job here with no process. The executor finds
//! only the jobs that have one.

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
    pub fn run(&mut self, controllers: &mut Controllers, now: Time) -> Result<(), String> {
        match self.unseen_jobs {
            UnseenJobs::Impossible => Ok(()),
            UnseenJobs::NoneListed => check_is_fresh(self.read_at, now)
                .map_err(|_| "the scheduler's jobs were listed too long ago".to_owned()),
            UnseenJobs::AskController => self.ask(controllers, now),
            UnseenJobs::Possible(reason) => Err(reason.to_owned()),
        }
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
