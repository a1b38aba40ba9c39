//! When to survey what the jobs with no sign of life have left in memory.

use std::time::Duration;

use super::state::LeftoverState;
use crate::domain::descent::JobInstance;
use crate::domain::error::TaskError;
use crate::domain::ids::Time;
use crate::domain::leftovers::LeftoverSummary;
use crate::domain::model::jobs::NodeState;
use crate::domain::model::processes::ProcessState;
use crate::domain::model::task::Task;

/// The grace period is the interval, within these bounds.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_mins(1);
/// Any survey walks the records of all jobs. Repeated ones take a hundredth of the time.
const USUAL_COST_RATIO: u32 = 100;
const MIN_COST_RATIO: u32 = 3;
/// A survey that was slow may only have been held up, so the next comes after this at the latest.
const MAX_PAUSE: Duration = Duration::from_mins(10);

pub struct SurveyPlanner {
    /// When the survey under way began, and its jobs.
    under_way: Option<(Time, Vec<JobInstance>)>,
    not_before: Time,
    /// When every job is next surveyed. Until then, only the jobs that have changed are.
    all_due: Time,
}

impl SurveyPlanner {
    pub fn new(now: Time) -> Self {
        Self { under_way: None, not_before: now, all_due: now }
    }

    pub fn due(&self, node: &NodeState, leftovers: &LeftoverState) -> Option<Time> {
        if node.policy.daemon.is_none() || leftovers.jobs.is_empty() || self.under_way.is_some() {
            return None;
        }
        let has_changed =
            leftovers.silent_jobs().any(|job| leftovers.current_summary(job).is_none());
        Some(if has_changed { self.not_before } else { self.not_before.max(self.all_due) })
    }

    pub fn next_task(
        &mut self,
        processes: &ProcessState,
        leftovers: &LeftoverState,
        now: Time,
    ) -> Task {
        let due = leftovers
            .silent_jobs()
            .filter(|&job| self.all_due <= now || leftovers.current_summary(job).is_none());
        let due = Vec::from_iter(due.map(|job| job.instance.clone()));
        let creators = processes.descent.creators(|instance| due.binary_search(instance).is_ok());
        self.under_way = Some((now, due));
        Task::ReadLeftovers(creators.into_iter().collect())
    }

    /// A failure leaves each job that was asked about with nothing.
    pub fn on_survey(
        &mut self,
        node: &NodeState,
        leftovers: &mut LeftoverState,
        found: Result<Vec<(JobInstance, LeftoverSummary)>, TaskError>,
        now: Time,
    ) {
        let Some((began, asked)) = self.under_way.take() else { return };
        self.not_before = now + (now.since(began) * MIN_COST_RATIO).min(MAX_INTERVAL);
        if self.all_due <= began {
            let interval = node.policy.grace.clamp(MIN_INTERVAL, MAX_INTERVAL);
            self.all_due = now + (now.since(began) * USUAL_COST_RATIO).clamp(interval, MAX_PAUSE);
        }
        let LeftoverState { jobs, surveys, failure, .. } = leftovers;
        *failure = found.as_ref().err().cloned();
        let nothing = asked.into_iter().map(|instance| (instance, LeftoverSummary::default()));
        for (instance, summary) in nothing.chain(found.unwrap_or_default()) {
            surveys.insert(instance, (began, summary));
        }
        surveys.retain(|instance, _| jobs.contains_key(instance));
    }
}
