//! When to read a job's cgroups again, and when to read the supervisors.

use std::mem::discriminant;
use std::time::Duration;

use super::state::NodeState;
use crate::domain::ids::Time;
use crate::domain::model::task::Task;

use crate::domain::scheduler::SignOfLife;
use crate::domain::supervisors::Supervisors;

const JOBS_PER_TASK: usize = 1024;

pub struct InspectPlanner {
    /// When the task under way began.
    began: Option<Time>,
    supervisors_due: Time,
}

impl InspectPlanner {
    pub fn new(now: Time) -> Self {
        Self { began: None, supervisors_due: now }
    }

    /// Returns when the task began.
    pub fn finish(&mut self, node: &mut NodeState, now: Time) -> Time {
        let began = self.began.take().unwrap_or(now);
        node.inspections.note_cost(now.since(began));
        began
    }

    /// Inspects each job that has gained or lost its supervisor, or its place in a listing.
    pub fn on_supervisors(node: &mut NodeState, supervisors: &Supervisors, now: Time) {
        for (key, job) in &mut node.jobs {
            let present = supervisors.all_of(key);
            let changed = match (key.scheduler.life, job.supervisor()) {
                (SignOfLife::Listing { .. }, _) => {
                    (job.inspected.as_ref()).is_some_and(|(_, was)| {
                        discriminant(was) != discriminant(&supervisors.of(key))
                    })
                }
                (_, Some(process)) => present.iter().all(|found| found.process != process),
                (_, None) => !present.is_empty(),
            };
            if changed {
                if supervisors.shows_life(key) {
                    job.note_life(now);
                }
                node.inspections.add(key, job, now + Duration::from_millis(1));
            } else if job.needs_polling(key) {
                node.inspections.add(key, job, now);
            }
        }
    }

    fn supervisors_due(&self, node: &NodeState, knows_other_jobs: bool) -> Option<Time> {
        let has_jobs = !node.jobs.is_empty() || knows_other_jobs;
        (node.policy.daemon.is_some() && has_jobs).then_some(self.supervisors_due)
    }

    /// With `knows_other_jobs`, the model follows jobs that have no cgroup, and needs their supervisors read.
    pub fn due(&self, node: &NodeState, knows_other_jobs: bool) -> Option<Time> {
        let first = node.inspections.jobs.first().map(|(due, _)| *due);
        first
            .into_iter()
            .chain(self.supervisors_due(node, knows_other_jobs))
            .min()
            .filter(|_| self.began.is_none())
    }

    pub fn next_task(
        &mut self,
        node: &mut NodeState,
        knows_other_jobs: bool,
        now: Time,
    ) -> Option<Task> {
        self.began = Some(now);
        if self.supervisors_due(node, knows_other_jobs).is_some_and(|due| due <= now) {
            let interval = node.policy.grace.clamp(Duration::from_secs(1), Duration::from_secs(5));
            self.supervisors_due = now + interval;
            return Some(Task::ReadSupervisors);
        }
        let mut targets = Vec::new();
        while targets.len() < JOBS_PER_TASK
            && node.inspections.jobs.first().is_some_and(|(due, _)| *due <= now)
            && let Some((_, key)) = node.inspections.jobs.pop_first()
            && let Some(job) = node.jobs.get_mut(&key)
        {
            job.due = None;
            if job.is_huge() {
                node.inspections.add_huge(key);
            } else {
                targets.push(job.to_inspect(&key));
            }
        }
        if targets.is_empty() {
            self.began = None;
            return None;
        }
        Some(Task::Inspect(targets))
    }
}

#[derive(Default)]
pub struct HugeInspectPlanner {
    busy: bool,
}

impl HugeInspectPlanner {
    pub fn finish(&mut self) {
        self.busy = false;
    }

    pub fn due(&self, node: &NodeState, now: Time) -> Option<Time> {
        (!self.busy && !node.inspections.huge.is_empty()).then_some(now)
    }

    pub fn next_task(&mut self, node: &mut NodeState) -> Option<Task> {
        let key = node.inspections.huge.pop_front()?;
        let target = node.jobs.get(&key)?.to_inspect(&key);
        self.busy = true;
        Some(Task::InspectHuge(target))
    }
}
