//! When to survey what users own, and when to go on deleting what has been taken out of sight.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::domain::ids::{Time, Uid};
use crate::domain::leftovers::by_user::{Category, Deletion, UserQuery, Users};
use crate::domain::model::agenda::Agenda;
use crate::domain::model::policy::Policy;
use crate::domain::model::task::Task;

/// The grace period is the interval, within these bounds.
const MIN_INTERVAL: Duration = Duration::from_secs(10);
const MAX_INTERVAL: Duration = Duration::from_mins(1);
/// Surveys take a hundredth of the time, and up to a tenth while jobs keep ending.
const USUAL_COST_RATIO: u32 = 100;
const MIN_COST_RATIO: u32 = 10;
/// A survey that was slow may only have been held up, so the next comes after this at the latest.
const MAX_PAUSE: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct SurveyPlanner {
    /// When the survey under way began.
    began: Option<Time>,
    is_requested: bool,
    not_before: Time,
    due: Time,
}

impl SurveyPlanner {
    pub fn request(&mut self) {
        self.is_requested = true;
    }

    pub fn plan(&mut self, with_job: &BTreeSet<Uid>, agenda: &mut Agenda) {
        let due = if self.is_requested { self.not_before } else { self.due };
        if self.began.is_none() && agenda.has_come(due) {
            (self.began, self.is_requested) = (Some(agenda.now), false);
            agenda.start(Task::SurveyUsers(UserQuery {
                users: Users::AllBut(with_job.clone()),
                categories: Category::ALL.into(),
                reads_trees: true,
            }));
        }
    }

    pub fn finish(&mut self, policy: &Policy, now: Time) {
        let cost = now.since(self.began.take().unwrap_or(now));
        let interval = policy.grace.clamp(MIN_INTERVAL, MAX_INTERVAL);
        self.not_before = now + (cost * MIN_COST_RATIO).min(MAX_INTERVAL);
        self.due = now + (cost * USUAL_COST_RATIO).clamp(interval, MAX_PAUSE);
    }
}

/// Each task works for a short time, so that `status` shows its progress and a stop need not wait.
#[derive(Default)]
pub struct BinPlanner {
    pub deletions: Vec<Deletion>,
    is_requested: bool,
    /// Whether the next task looks for bins that no daemon is at work on.
    looks_for_bins: bool,
    is_busy: bool,
}

impl BinPlanner {
    pub fn request(&mut self) {
        self.is_requested = true;
    }

    pub fn on_survey(&mut self, has_bins: bool) {
        self.looks_for_bins = has_bins || self.deletions.iter().any(|it| it.failure.is_some());
    }

    pub fn plan(&mut self, agenda: &mut Agenda) {
        let goes_on = self.deletions.iter().any(|deletion| deletion.failure.is_none());
        if !self.is_busy && (goes_on || self.is_requested || self.looks_for_bins) {
            agenda.start(Task::EmptyBins { looks_for_bins: self.looks_for_bins });
            (self.is_busy, self.is_requested, self.looks_for_bins) = (true, false, false);
        }
    }

    pub fn finish(&mut self, deletions: Vec<Deletion>) {
        (self.deletions, self.is_busy) = (deletions, false);
    }
}
