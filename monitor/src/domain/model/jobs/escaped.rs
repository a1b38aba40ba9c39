//! Follows the tasks that left a job and have outlived it. Nothing but our memory ties them to it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::placement_state::EscapedTask;
use super::state::NodeState;
use crate::domain::action::Repair;
use crate::domain::model::task::Task;

use crate::domain::evidence::Process;
use crate::domain::ids::{ProcessId, Time};
use crate::domain::job::JobKey;
use crate::domain::report::{Finding, FindingKind};
use crate::domain::text::{count, list};

const MAX_TASKS: usize = 4096;
const INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct EscapedPlanner {
    tasks: BTreeMap<ProcessId, EscapedTask>,
    due: Option<Time>,
    polling: bool,
}

impl EscapedPlanner {
    pub fn follow(&mut self, tasks: BTreeMap<ProcessId, EscapedTask>, now: Time) {
        for (id, task) in tasks.into_iter().take(MAX_TASKS - self.tasks.len()) {
            self.tasks.entry(id).or_insert(task);
            self.due = Some(now);
        }
    }

    /// A task with no description has ended, or is in a job again.
    pub fn update(&mut self, found: Vec<(ProcessId, Option<Process>)>, now: Time) {
        for (id, process) in found {
            if process.is_none() {
                self.tasks.remove(&id);
            }
            self.tasks.entry(id).and_modify(|task| task.process = process);
        }
        self.polling = false;
        self.due = self.due.or((!self.tasks.is_empty()).then_some(now + INTERVAL));
    }

    /// One for each job. A job that runs again and has escapes of its own reports those instead.
    pub fn findings(&self, node: &NodeState) -> Vec<Finding> {
        let mut jobs = BTreeMap::<_, Vec<_>>::new();
        for task in self.tasks.values() {
            let reported = node.jobs.get(&task.job).is_some_and(|job| {
                job.supervisor().is_some()
                    && job.id(&task.job) == task.job_id
                    && job.placement().has_faults()
            });
            let Some(process) = task.process.as_ref().filter(|_| !reported) else { continue };
            jobs.entry((&task.job, &task.job_id)).or_default().push(match &task.moved_by {
                Some(actor) => format!("{process}, which {actor} moved out"),
                None => process.to_string(),
            });
        }
        let finding = |((key, id), tasks): ((&JobKey, &String), Vec<String>)| {
            let evidence = format!(
                "{} left the job and outlived it: {}",
                count(tasks.len(), "task", "tasks"),
                list(tasks.iter().take(2), tasks.len())
            );
            let advice =
                format!("end it by hand, or {}", node.policy.how_to_enforce(Repair::KillOrphans));
            Finding {
                job: Some(id.clone()),
                ..key.scheduler.finding(FindingKind::Escaped, evidence, advice)
            }
        };
        jobs.into_iter().map(finding).collect()
    }

    pub fn due(&self) -> Option<Time> {
        self.due.filter(|_| !self.polling)
    }

    pub fn next_task(&mut self) -> Option<Task> {
        (self.due, self.polling) = (None, true);
        Some(Task::FindEscaped(self.tasks.keys().copied().collect()))
    }
}
