//! Asks the controllers whether a user has a job here, just before a purge or a kill of orphans.

use super::pacing::Pacing;
use crate::domain::controller::UsersAnswer;
use crate::domain::descent::JobInstance;
use crate::domain::ids::{Time, Uid};
use crate::domain::model::Task;
use crate::domain::model::job::PROOF_LIFETIME;
use crate::domain::model::node::NodeState;
use crate::domain::scheduler::{ProofOfEnd, Scheduler};

#[derive(Default)]
pub struct UserQuestion {
    pacing: Pacing,
    last: Option<UsersAnswer>,
}

/// What comes next for one job. Of those that are due, the first goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// With when the controllers were asked, if the job's scheduler has one.
    Act {
        user_unlisted: Option<Time>,
    },
    AskAboutUsers,
    AskAboutJob,
}

impl UserQuestion {
    pub fn ask(&mut self) -> Task {
        self.pacing.asking = true;
        Task::AskAboutUsers
    }

    /// It takes the answers to other planners' questions too.
    pub fn on_answer(&mut self, answer: UsersAnswer, now: Time) {
        self.pacing.on_answer(false, now);
        if self.last.as_ref().is_none_or(|last| last.asked <= answer.asked) {
            self.last = Some(answer);
        }
    }

    pub fn end_back_off(&mut self) {
        self.pacing.end_back_off();
    }
}

impl NodeState {
    /// For a repair that could be made `at` some time. It needs a fresh answer, asked for once the
    /// repair was `ripe`, that lists no job of the user.
    pub(super) fn step_for_user(
        &self,
        scheduler: Scheduler,
        user: Uid,
        (ripe, at): (Time, Time),
        now: Time,
    ) -> Option<(Time, Step)> {
        if !matches!(scheduler.end, ProofOfEnd::Controller(_)) {
            return Some((at, Step::Act { user_unlisted: None }));
        }
        match &self.users.last {
            Some(UsersAnswer { asked, users: Ok(users) })
                if !users.contains(&user) && *asked >= ripe && at < *asked + PROOF_LIFETIME =>
            {
                Some((at, Step::Act { user_unlisted: Some(*asked) }))
            }
            last => {
                let interval = self.policy.ask_intervals.get(&scheduler).copied();
                let is_new = last.as_ref().is_none_or(|answer| answer.asked < ripe);
                let due = self.users.pacing.due(interval.unwrap_or_default(), is_new, now)?;
                Some((due.max(at), Step::AskAboutUsers))
            }
        }
    }

    /// Why the user of this ended job has, or may have, another job here.
    pub fn users_other_job(&self, instance: &JobInstance) -> Option<String> {
        let is_listed = || {
            let user = self.descent.facts(instance)?.user()?;
            let group = self.owners.orphans.get(instance).or(self.owners.creators.get(instance))?;
            let UsersAnswer { asked, users } = self.users.last.as_ref()?;
            let is_recent = *asked >= group.clear_since?.max(group.unlisted_since?);
            Some(is_recent && users.as_ref().ok()?.contains(&user))
        };
        let listed = || "the controller lists a job of the same user".to_owned();
        self.owners.users_other_job(self, instance).or_else(|| is_listed()?.then(listed))
    }
}
