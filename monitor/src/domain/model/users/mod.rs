//! What users with no job on the node still own there: IPC objects, entries of scratch directories,
//! and mounts. This has their findings, and the planners that survey and purge them.

mod findings;
mod purge;
mod survey;

use std::collections::{BTreeMap, BTreeSet};

use self::survey::{BinPlanner, SurveyPlanner};
use super::agenda::Agenda;
use super::attempts::Attempts;
use super::jobs::NodeState;
use super::processes::{ProcessState, Processes, Reading};
use crate::domain::action::ActionResult;
use crate::domain::error::TaskError;
use crate::domain::ids::{Time, Uid};
use crate::domain::leftovers::by_user::{Category, Deletion, UserSurvey};
use crate::domain::proof::job_end::Silence;

#[derive(Default)]
pub struct UserLeftovers {
    /// Who was here at the last reading of the processes. `None` if that failed.
    presence: Option<Presence>,
    last_survey: Option<Result<UserSurvey, TaskError>>,
    /// The users in that survey who have no job.
    owners: BTreeMap<Uid, Owner>,
    survey: SurveyPlanner,
    bins: BinPlanner,
    is_purging: bool,
}

struct Presence {
    with_job: BTreeSet<Uid>,
    with_process: BTreeSet<Uid>,
}

struct Owner {
    /// The readings in a row that have found no job of the user.
    jobless: Silence,
    /// Since when no reading has found a process of the user either.
    absent_since: Option<Time>,
    /// When the first of the controllers' answers in a row that listed no job was asked for.
    unlisted_since: Option<Time>,
    attempts: BTreeMap<Category, Attempts>,
}

impl UserLeftovers {
    pub fn plan(&mut self, node: &mut NodeState, processes: &ProcessState, agenda: &mut Agenda) {
        if node.policy.daemon.is_none() || !node.policy.leftovers.covers_users {
            return;
        }
        if let Some(presence) = &self.presence {
            self.survey.plan(&presence.with_job, agenda);
        }
        self.bins.plan(agenda);
        self.plan_purges(node, processes, agenda);
    }

    /// The directories and the exemptions may have changed, and a dry run is proposed again.
    pub fn reconfigure(&mut self) {
        self.survey.request();
        self.owners.values_mut().for_each(|owner| owner.attempts.clear());
    }

    /// `None` means that the reading failed, so `keep_for` starts again for every user.
    pub fn on_processes(
        &mut self,
        node: &NodeState,
        processes: &mut Processes,
        reading: Option<&Reading>,
        now: Time,
    ) {
        let Some(Reading { table, earlier_jobs, .. }) = reading else {
            self.presence = None;
            return self.owners.clear();
        };
        let with_job = processes.state.owners.present.users();
        let with_process = BTreeSet::from_iter(table.entries.iter().map(|it| it.process.uid));
        // The earlier jobs include any that began and ended since the last reading.
        let had_job = earlier_jobs.users();
        if !had_job.is_subset(&with_job) {
            self.survey.request();
        }
        self.owners.retain(|user, _| !with_job.contains(user) && !had_job.contains(user));
        for (user, owner) in &mut self.owners {
            owner.jobless.last_seen = table.began;
            if with_process.contains(user) {
                owner.absent_since = None;
            } else {
                owner.absent_since.get_or_insert(table.finished);
            }
        }
        self.presence = Some(Presence { with_job, with_process });
        self.watch(node, processes, now);
    }

    /// Files can stay for ever, so they call for no more readings once their finding is confirmed.
    fn watch(&self, node: &NodeState, processes: &mut Processes, now: Time) {
        let grace = node.policy.grace;
        for owner in self.owners.values().filter(|owner| !owner.jobless.has_lasted(grace)) {
            processes.reading.watch(owner.jobless, grace, now);
        }
    }

    pub fn on_survey(
        &mut self,
        node: &NodeState,
        processes: &mut Processes,
        survey: Result<UserSurvey, TaskError>,
        now: Time,
    ) {
        self.survey.finish(&node.policy, now);
        let found = survey.iter().flat_map(|survey| survey.holdings.keys());
        let found = BTreeSet::from_iter(found.map(|(user, _)| *user));
        self.owners.retain(|user, _| found.contains(user));
        if let Some(presence) = &self.presence {
            for &user in found.difference(&presence.with_job) {
                self.owners.entry(user).or_insert_with(|| Owner {
                    jobless: Silence { since: now, last_seen: now },
                    absent_since: (!presence.with_process.contains(&user)).then_some(now),
                    unlisted_since: None,
                    attempts: BTreeMap::new(),
                });
            }
        }
        if let Ok(survey) = &survey {
            self.bins.on_survey(survey.context.has_bins);
        }
        self.last_survey = Some(survey);
        self.watch(node, processes, now);
    }

    /// An allocation with no step here shows in no reading, so an answer that lists one starts `keep_for` again.
    pub fn on_controller_answer(&mut self, node: &NodeState) {
        for (user, owner) in &mut self.owners {
            let Some(answer) = node.controllers.users(owner.jobless.since) else { continue };
            if answer.users.as_ref().is_ok_and(|users| !users.all.contains(user)) {
                owner.unlisted_since.get_or_insert(answer.asked);
            } else {
                owner.unlisted_since = None;
            }
        }
    }

    /// Takes the result of any action, also of one that an epilog asked for.
    pub fn on_result(&mut self, result: &ActionResult, now: Time) {
        let Some((category, purge)) = result.action.operation.as_user_purge() else { return };
        self.survey.request();
        if result.effect.changed {
            self.bins.request();
        }
        if result.action.epilog.is_none() {
            self.is_purging = false;
            if let Some(owner) = self.owners.get_mut(&purge.user) {
                owner.attempts.entry(category).or_default().record(result, now);
            }
        }
    }

    pub fn on_deletions(&mut self, deletions: Vec<Deletion>) {
        self.bins.finish(deletions);
    }

    pub fn deletions(&self) -> &[Deletion] {
        &self.bins.deletions
    }

    fn surveyed(&self) -> Option<&UserSurvey> {
        self.last_survey.as_ref()?.as_ref().ok()
    }

    /// Whether a finding may be missing, for lack of a reading or of the grace period.
    pub fn may_miss_findings(&self, node: &NodeState) -> bool {
        let is_new = |owner: &Owner| !owner.jobless.has_lasted(node.policy.grace);
        self.presence.is_none()
            || self.surveyed().is_none_or(|it| !it.context.gaps.is_empty())
            || self.owners.values().any(is_new)
    }
}
