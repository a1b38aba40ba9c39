//! When to read what the jobs with no sign of life have left in memory.

use std::time::Duration;

use super::Planner;
use crate::domain::descent::JobInstance;
use crate::domain::ids::Time;
use crate::domain::leftovers::LeftoverSummary;
use crate::domain::model::Task;
use crate::domain::model::node::NodeState;

/// The grace period is the interval, within these bounds.
const INTERVAL: (Duration, Duration) = (Duration::from_secs(1), Duration::from_mins(1));
/// Any reading walks the records of all jobs. Repeated ones take a hundredth of the time.
const USUAL_COST_RATIO: u32 = 100;
const MIN_COST_RATIO: u32 = 3;

pub struct LeftoversPlanner {
    /// When the reading under way began, and its jobs.
    reading: Option<(Time, Vec<JobInstance>)>,
    not_before: Time,
    /// When every job is next read. Until then, only those are that have changed.
    all_due: Time,
}

impl LeftoversPlanner {
    pub fn new(now: Time) -> Self {
        Self { reading: None, not_before: now, all_due: now }
    }

    fn changed(node: &NodeState) -> impl Iterator<Item = &JobInstance> {
        let jobs = node.owners.creators.iter();
        jobs.filter(|(instance, job)| node.leftovers.current(instance, job).is_none())
            .map(|(instance, _)| instance)
    }

    pub fn on_reading(
        &mut self,
        node: &mut NodeState,
        found: Result<Vec<(JobInstance, LeftoverSummary)>, String>,
        now: Time,
    ) {
        let Some((began, asked)) = self.reading.take() else { return };
        self.not_before = now + now.since(began) * MIN_COST_RATIO;
        if self.all_due <= began {
            let interval = node.policy.grace.clamp(INTERVAL.0, INTERVAL.1);
            self.all_due = now + interval.max(now.since(began) * USUAL_COST_RATIO);
        }
        let NodeState { leftovers, owners, .. } = node;
        leftovers.failure = found.as_ref().err().map(|error| format!("leftovers: {error}"));
        let all = asked
            .into_iter()
            .map(|instance| (instance, LeftoverSummary::default()))
            .chain(found.unwrap_or_default());
        leftovers.summary.extend(all.map(|(instance, summary)| (instance, (began, summary))));
        leftovers.summary.retain(|instance, _| owners.creators.contains_key(instance));
    }
}

impl Planner for LeftoversPlanner {
    fn due(&self, node: &NodeState, _: Time) -> Option<Time> {
        let is_wanted = node.policy.daemon.is_some() && !node.owners.creators.is_empty();
        (is_wanted && self.reading.is_none()).then(|| match Self::changed(node).next() {
            Some(_) => self.not_before,
            None => self.not_before.max(self.all_due),
        })
    }

    fn plan(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        let due: Vec<_> = match self.all_due <= now {
            true => node.owners.creators.keys().cloned().collect(),
            false => Self::changed(node).cloned().collect(),
        };
        let creators = node.descent.creators(|instance| due.binary_search(instance).is_ok());
        let creators =
            creators.into_iter().map(|(instance, creator)| (instance.clone(), creator)).collect();
        self.reading = Some((now, due));
        Some(Task::ReadLeftovers(creators))
    }

    /// The exemptions may have changed.
    fn reconfigure(&mut self, node: &mut NodeState, _: Time) {
        node.leftovers.summary.clear();
    }
}
