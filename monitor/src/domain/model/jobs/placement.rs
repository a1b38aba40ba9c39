//! When to compare running jobs' tasks with the cgroups that should hold them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::state::NodeState;
use crate::domain::event::{Change, Event};
use crate::domain::ids::HierarchyId;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::model::agenda::SETTLE;
use crate::domain::model::task::Task;
use crate::domain::placement::{PlacementQuery, PlacementReport};
use crate::domain::scheduler::Scheduler;

/// How often a job whose tasks are known to be outside it is checked again.
const RECHECK: Duration = Duration::from_secs(30);

pub struct PlacementPlanner {
    /// When the check under way began.
    began: Option<Time>,
    /// Keeps the checks, which read all of /proc, to a twentieth of the time.
    not_before: Time,
}

impl PlacementPlanner {
    pub fn new(now: Time) -> Self {
        Self { began: None, not_before: now }
    }

    /// Notes a task that someone other than the scheduler has taken out of its job.
    pub fn on_move(node: &mut NodeState, event: &Event, now: Time) {
        if let Change::Attach { task, from: Some(from) } = &event.change
            && let Some(key) = event.job_left(&node.policy.schedulers, &node.policy.trusted)
            && node.roots.holding(event.hierarchy, from).is_some()
            && let Some(job) = node.jobs.get_mut(&key).filter(|job| job.contains_path(from))
            && job.placement_mut().add_escape(*task, from, event)
        {
            node.placement_checks.add(&node.policy, &key, now + SETTLE);
        }
    }

    /// Returns the jobs that it has learnt something about.
    pub fn on_reports(
        &mut self,
        node: &mut NodeState,
        reports: Vec<PlacementReport>,
        now: Time,
    ) -> Vec<JobKey> {
        let NodeState { jobs, placement_checks, policy, .. } = node;
        let cost = now.since(self.began.take().unwrap_or(now));
        self.not_before = now + (cost * 20).min(Duration::from_mins(1));

        // Which hierarchies a scheduler uses depends on its settings, so its other jobs tell us.
        let mut used = BTreeMap::<Scheduler, BTreeSet<HierarchyId>>::new();
        for (key, job) in jobs.iter().filter(|(_, job)| job.supervisor().is_some()) {
            used.entry(key.scheduler).or_default().extend(job.hierarchies());
        }
        let update = |report: PlacementReport| {
            let key = report.job.clone();
            let job =
                jobs.get_mut(&key).filter(|job| job.supervisor() == Some(report.supervisor))?;
            let (expected, own) =
                (used.get(&key.scheduler).cloned().unwrap_or_default(), job.hierarchies());
            job.placement_mut().update(report, expected, &own, policy);
            if job.placement().is_unsettled() {
                placement_checks.add_soon(policy, &key, now);
            } else if job.placement().has_faults() {
                placement_checks.add(policy, &key, now + RECHECK);
            }
            Some(key)
        };
        reports.into_iter().filter_map(update).collect()
    }

    /// Gives a query for each of the jobs that has a supervisor.
    pub fn queries<'a>(
        node: &NodeState,
        keys: impl IntoIterator<Item = &'a JobKey>,
    ) -> Vec<PlacementQuery> {
        let query = |key: &JobKey| {
            let job = node.jobs.get(key).filter(|job| job.supervisor().is_some())?;
            Some(PlacementQuery {
                job: key.clone(),
                trees: job.trees.clone(),
                seen_leaving: job.placement().escaped_tasks(),
            })
        };
        keys.into_iter().filter_map(query).collect()
    }

    pub fn due(&self, node: &NodeState) -> Option<Time> {
        Some(node.placement_checks.first.filter(|_| self.began.is_none())?.max(self.not_before))
    }

    pub fn next_task(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        let queue = &mut node.placement_checks;
        let due: BTreeMap<_, _> =
            queue.jobs.extract_if(.., |_, due| *due <= now + SETTLE).collect();
        queue.first = queue.jobs.values().copied().min();
        let queries = Self::queries(node, due.keys());
        self.began = (!queries.is_empty()).then_some(now);
        self.began.map(|_| Task::CheckPlacement(queries))
    }
}
