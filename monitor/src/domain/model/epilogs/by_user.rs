//! Decides what an epilog purges of all that its job's user owns.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::call::{Call, Step};
use super::user_check::UserCheck;
use crate::domain::action::{Operation, UserPurge};
use crate::domain::controller::JobId;
use crate::domain::epilog::{Epilog, UnseenJobs};
use crate::domain::error::TaskError;
use crate::domain::ids::{Time, Uid};
use crate::domain::leftovers::by_user::{Category, UserSurvey};
use crate::domain::model::policy::Policy;
use crate::domain::model::processes::ProcessState;

/// A job is listed as completing until its epilog has ended on all of its nodes. After this long, a job
/// with its id may be another run.
const CALL_LIFETIME: Duration = Duration::from_mins(1);

/// The jobs whose epilogs have just called. A site calls us last, so those have done with their files.
#[derive(Default)]
pub struct RecentCalls(VecDeque<(Time, JobId)>);

impl RecentCalls {
    pub fn add(&mut self, epilog: &Epilog, now: Time) {
        while self.0.pop_front_if(|(until, _)| *until <= now).is_some() {}
        // An epilog that cannot purge is followed by more work on the job's files.
        if let Some(id) = epilog.job_id.clone().filter(|_| epilog.reaches_files()) {
            self.0.push_back((epilog.until.max(now + CALL_LIFETIME), (epilog.scheduler.name, id)));
        }
    }

    pub fn jobs(&self, now: Time) -> BTreeSet<JobId> {
        self.0.iter().filter(|(until, _)| now < *until).map(|(_, job)| job.clone()).collect()
    }
}

/// The categories that epilogs purge. The daemon reports what is not enforced, without keeping a job waiting.
pub fn enforced_categories(policy: &Policy) -> Vec<Category> {
    let is_enforced = |category: &Category| {
        category.repair().is_some_and(|repair| policy.enforce.contains(&repair))
    };
    Category::ALL
        .into_iter()
        .filter(|it| policy.leftovers.covers_users && is_enforced(it))
        .collect()
}

impl Call {
    pub fn on_user_survey(
        &mut self,
        user: Uid,
        survey: &Result<UserSurvey, TaskError>,
        processes: &ProcessState,
        now: Time,
    ) {
        let survey = match survey {
            Ok(survey) => survey,
            Err(error) => {
                return self
                    .report_undone(format!("what the user owns could not be read: {error}"));
            }
        };
        for gap in survey.context.refusals.iter().chain(&survey.context.gaps) {
            self.warn(gap.clone());
        }
        for category in Category::ALL.into_iter().rev() {
            let Some(holding) = survey.holdings.get(&(user, category)) else { continue };
            // The check of the user fills in what the controller says.
            let purge = UserPurge {
                user,
                user_name: survey.name_of(user),
                user_unlisted: Time::default(),
                keep_for: Duration::ZERO,
                requeued: None,
                ended_jobs: BTreeSet::new(),
                creators: processes.creators_of(user),
            };
            if holding.deletable > 0
                && !self.is_answered()
                && let Some(operation) = Operation::purge_of(category, purge)
            {
                let objects = holding.describe(|owned| owned.object.name.to_string());
                let action = self.action(operation, &format!("the user had {objects}"));
                let check = UserCheck::new(user, UnseenJobs::AskController, now);
                self.steps.push_front(Step::ActAfterUserCheck(check, action));
            }
        }
    }
}
