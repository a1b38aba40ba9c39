//! When to read all processes, and to record what that adds to their descent.

use std::time::Duration;

use super::Planner;
use crate::domain::descent::{DescentEvent, DescentRecord, JobInstance};
use crate::domain::history::JobDetails;
use crate::domain::ids::Time;
use crate::domain::model::node::NodeState;
use crate::domain::model::owners::Owners;
use crate::domain::model::{SETTLE, Task};
use crate::domain::processes::ProcessTable;
use crate::domain::supervisors::Supervisors;

/// While some processes have no running job, the grace period is the interval, within these bounds.
const WATCHING: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));
/// Readings take a hundredth of the time, unless that would put one off past a grace period.
const USUAL_COST_RATIO: u32 = 100;
const MIN_COST_RATIO: u32 = 5;

pub struct ProcessPlanner {
    due: Time,
    not_before: Time,
    requested: bool,
    /// When the task under way began.
    began: Option<Time>,
    last_reading: Time,
    record: Option<DescentRecord>,
}

impl ProcessPlanner {
    pub fn new(now: Time) -> Self {
        Self {
            due: now,
            not_before: now,
            requested: false,
            began: None,
            last_reading: now,
            record: None,
        }
    }

    pub fn request(&mut self) {
        self.requested = true;
    }

    pub fn take_record(&mut self) -> Option<Task> {
        self.record.take().map(Task::RecordDescent)
    }

    pub fn on_event(&mut self, node: &mut NodeState, event: DescentEvent, now: Time) {
        match event {
            DescentEvent::Launch { lineage, job, supervisor, time } => {
                let is_known =
                    node.jobs.contains_key(&job) || node.owners.without_cgroups.contains_key(&job);
                self.requested |= !is_known;
                node.runs.on_life(&job, Some(supervisor), time);
                if let Some(instance) = JobInstance::new(job, Some(supervisor)) {
                    node.descent.on_launch(lineage, &instance, supervisor, time, now);
                    node.owners.orphans.remove(&instance);
                    node.owners.creators.remove(&instance);
                }
            }
            DescentEvent::Exec { lineage, user } => {
                node.descent.on_exec(lineage, user);
                node.owners.outside.remove(&user);
                if let Some(descent) = node.descent.get(Some(lineage)) {
                    let jobs = node.owners.job_users.entry(user).or_default();
                    jobs.insert(descent.instance.job.clone());
                    let details = JobDetails { uid: Some(user), ..JobDetails::default() };
                    node.runs.describe(&descent.instance.job, details, now);
                }
            }
            DescentEvent::Move { old, lineage, event } => {
                node.descent.on_move((old, lineage, &event), &node.jobs, &node.policy, now);
            }
        }
        self.requested |= node.descent.is_half_full();
    }

    pub fn on_supervisors(&mut self, node: &mut NodeState, supervisors: &Supervisors) {
        let Owners { without_cgroups, orphans, creators, .. } = &mut node.owners;
        let before = without_cgroups.len();
        without_cgroups.retain(|key, _| !supervisors.all_of(key).is_empty());
        self.requested |= without_cgroups.len() < before;
        for jobs in [orphans, creators] {
            jobs.retain(|instance, _| {
                instance.supervisor.is_some() || !supervisors.shows_life(&instance.job)
            });
        }
    }

    pub fn on_table(
        &mut self,
        node: &mut NodeState,
        table: Result<ProcessTable, String>,
        now: Time,
    ) {
        let (grace, cost) = (node.policy.grace, now.since(self.began.take().unwrap_or(now)));
        self.not_before = now + (cost * USUAL_COST_RATIO).min(grace).max(cost * MIN_COST_RATIO);
        match table {
            Ok(mut table) => {
                let (descents, record) =
                    node.descent.attribute(&mut table, &node.policy.trusted, now);
                node.owners = Owners::after(node, &table, &descents);
                for (key, job) in &node.owners.without_cgroups {
                    node.runs.on_running(key, job.supervisor, table.began);
                }
                let before = std::mem::replace(&mut self.last_reading, table.began);
                let summary = &node.leftovers.summary;
                let bytes =
                    |job: &JobInstance| summary.get(job).map_or(u64::MAX, |(_, left)| left.bytes);
                node.descent.forget_unused(&table, before, &descents, bytes);
                self.record =
                    Some(record).filter(|one| !one.seeds.is_empty() || one.saved.is_some());
            }
            // After a gap, nothing has lasted.
            Err(error) => {
                node.owners =
                    Owners { gaps: vec![format!("processes: {error}")], ..Owners::default() };
            }
        }
        // Files can stay for ever, so they call for no more readings once their job's end is sure.
        let creators = node.owners.creators.values().filter(|job| !job.has_lasted(grace));
        let confirmations = node.owners.group().chain(creators).map(|group| group.since + grace);
        let next = confirmations.map(|at| match at > self.last_reading {
            true => at.min(now + WATCHING.1),
            false => now + grace.clamp(WATCHING.0, WATCHING.1),
        });
        self.due = next.min().unwrap_or(now + grace.max(WATCHING.1));
    }

    pub fn on_recorded(&mut self) {
        self.began = None;
    }
}

impl Planner for ProcessPlanner {
    fn due(&self, node: &NodeState, now: Time) -> Option<Time> {
        let due = match self.record {
            Some(_) => now,
            None if self.requested => self.not_before.max(self.due.min(self.last_reading + SETTLE)),
            None => self.not_before.max(self.due),
        };
        Some(due).filter(|_| node.policy.daemon.is_some() && node.scanned && self.began.is_none())
    }

    fn plan(&mut self, _: &mut NodeState, now: Time) -> Option<Task> {
        self.began = Some(now);
        self.take_record().or_else(|| {
            self.requested = false;
            Some(Task::ReadProcesses)
        })
    }

    fn reconfigure(&mut self, _: &mut NodeState, _: Time) {
        self.request();
    }
}
