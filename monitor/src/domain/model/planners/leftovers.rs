//! When to read what the jobs with no sign of life have left in memory.

use std::time::Duration;

use super::Planner;
use crate::domain::descent::Origin;
use crate::domain::ids::Time;
use crate::domain::leftovers::Remains;
use crate::domain::model::Task;
use crate::domain::model::node::NodeState;

/// The grace period is the interval, within these bounds.
const INTERVAL: (Duration, Duration) = (Duration::from_secs(1), Duration::from_mins(1));
/// A hundred times what one file takes to read.
const PAUSE_PER_FILE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct LeftoversPlanner {
    /// When the reading under way began, and its jobs.
    reading: Option<(Time, Vec<Origin>)>,
}

impl LeftoversPlanner {
    fn times(node: &NodeState, now: Time) -> impl Iterator<Item = (&Origin, Time)> {
        let interval = node.policy.grace.clamp(INTERVAL.0, INTERVAL.1);
        let next = move |(began, remains): &(Time, Remains)| {
            let files = remains.count.max(remains.deletable).try_into().unwrap_or(u32::MAX);
            *began + interval.max(PAUSE_PER_FILE * files)
        };
        let jobs = node.owners.makers.iter();
        jobs.map(move |(origin, job)| {
            (origin, node.leftovers.current(origin, job).map_or(now, next))
        })
    }

    pub fn on_reading(
        &mut self,
        node: &mut NodeState,
        found: Result<Vec<(Origin, Remains)>, String>,
    ) {
        let Some((began, asked)) = self.reading.take() else { return };
        let NodeState { leftovers, owners, .. } = node;
        leftovers.failure = found.as_ref().err().map(|error| format!("leftovers: {error}"));
        let all = asked
            .into_iter()
            .map(|origin| (origin, Remains::default()))
            .chain(found.unwrap_or_default());
        leftovers.remains.extend(all.map(|(origin, remains)| (origin, (began, remains))));
        leftovers.remains.retain(|origin, _| owners.makers.contains_key(origin));
    }
}

impl Planner for LeftoversPlanner {
    fn due(&self, node: &NodeState, now: Time) -> Option<Time> {
        let first = Self::times(node, now).map(|(_, at)| at).min();
        first.filter(|_| self.reading.is_none() && node.policy.daemon.is_some())
    }

    fn plan(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        let due = Self::times(node, now).filter(|(_, at)| *at <= now);
        let due = Vec::from_iter(due.map(|(origin, _)| origin.clone()));
        let makers = node.descent.makers(|origin| due.binary_search(origin).is_ok());
        let makers = makers.into_iter().map(|(origin, maker)| (origin.clone(), maker)).collect();
        self.reading = Some((now, due));
        Some(Task::ReadLeftovers(makers))
    }

    /// The exemptions may have changed.
    fn reconfigure(&mut self, node: &mut NodeState, _: Time) {
        node.leftovers.remains.clear();
    }
}
