//! The proof that a user has left this node, which allows deleting what that user owns.

use super::user_jobs::{ControllersWord, PresentJobs};
use crate::domain::action::UserPurge;
use crate::domain::leftovers::Kept;
use crate::domain::outcome::{PossibleJob, Refusal};
use crate::domain::processes::{ProcessTable, SchedulerScript};

/// Fails if the reading shows a process or a possible job of the user. A prolog may be making the next
/// job's directory, and an epilog may be copying results out of the last one's, so those count too.
pub fn check_user_is_gone(
    purge: &UserPurge,
    table: &ProcessTable,
    jobs: &PresentJobs,
) -> Result<(), Refusal> {
    let user = purge.user;
    jobs.check_user_has_none(user, None, ControllersWord::NoJob(purge.user_unlisted))?;
    for SchedulerScript { scheduler, role, .. } in &table.scripts {
        let has_called = purge.ended_jobs.contains(&(scheduler.name, role.job.clone()));
        if role.user.is_none_or(|other| other == user) && !has_called {
            return Err(PossibleJob::Script { name: role.name, job: role.job.clone() }.into());
        }
    }
    let mut entries = table.entries.iter();
    if entries.any(|it| it.process.uid == user || it.rootless.is_some_and(|it| it.user == user)) {
        return Err(Refusal::UserKept(Kept::UserHasProcess));
    }
    Ok(())
}
