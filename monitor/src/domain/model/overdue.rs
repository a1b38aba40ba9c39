//! Notices the tasks that do not return. A thread that is blocked in the kernel cannot be stopped, so
//! its planner waits for it, and the other planners go on.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::agenda::Agenda;
use super::task::{Task, TaskKind};
use crate::domain::blindness::Blindness;
use crate::domain::ids::Time;
use crate::domain::text::span;

/// Repairs and controllers have time limits of their own, which can add up to minutes.
const SLOW_TASK_FACTOR: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskId(u64);

#[derive(Default)]
pub struct TasksUnderWay {
    tasks: BTreeMap<TaskId, WatchedTask>,
    last_id: u64,
}

struct WatchedTask {
    kind: TaskKind,
    /// What the task does, in words that name no job.
    work: String,
    began: Time,
    limit: Duration,
    is_overdue: bool,
}

impl TasksUnderWay {
    /// Returns also when the task will be overdue.
    pub fn add(&mut self, task: &Task, overdue_after: Duration, now: Time) -> (TaskId, Time) {
        let is_slow = matches!(task, Task::Act(_) | Task::AskController(_));
        let limit = overdue_after * if is_slow { SLOW_TASK_FACTOR } else { 1 };
        self.last_id += 1;
        let watched = WatchedTask {
            kind: task.into(),
            work: describe(task),
            began: now,
            limit,
            is_overdue: false,
        };
        self.tasks.insert(TaskId(self.last_id), watched);
        (TaskId(self.last_id), now + limit)
    }

    pub fn remove(&mut self, id: TaskId) {
        self.tasks.remove(&id);
    }

    pub fn plan(&mut self, agenda: &mut Agenda) {
        for task in self.tasks.values_mut() {
            task.is_overdue = agenda.has_come(task.began + task.limit);
        }
    }

    /// An entry of `unchecked` for each kind of work that is overdue.
    pub fn describe_overdue(&self) -> BTreeSet<String> {
        let describe = |task: &WatchedTask| {
            Blindness::Overdue.entry(format!(
                "{} has not ended after {}",
                task.work,
                span(task.limit)
            ))
        };
        self.overdue().map(describe).collect()
    }

    /// Whether a reading is overdue without which jobs can end unseen.
    pub fn is_stalled(&self) -> bool {
        self.overdue().any(|task| {
            matches!(task.kind, TaskKind::Scan | TaskKind::Inspect | TaskKind::ReadSupervisors)
        })
    }

    fn overdue(&self) -> impl Iterator<Item = &WatchedTask> {
        self.tasks.values().filter(|task| task.is_overdue)
    }
}

fn describe(task: &Task) -> String {
    match task {
        Task::Act(actions) => {
            return format!("the repair `{}`", actions.first().map_or("", |action| action.name()));
        }
        Task::AskController(query) => {
            return format!("a question to the controller of {}", query.scheduler.name);
        }
        Task::Scan => "the scan of all cgroups",
        Task::Inspect(_) | Task::InspectHuge(_) => "a reading of jobs' cgroups",
        Task::ReadSupervisors => "the search for jobs' supervisors",
        Task::CheckSettings(_) => "the check of settings",
        Task::CheckPlacement(_) => "the check of where jobs' tasks are",
        Task::FindBlocked(_) => "the search for processes that cannot die",
        Task::FindEscaped(_) => "the search for tasks that escaped",
        Task::Measure(_) => "the measuring of jobs",
        Task::SampleJobs(_) => "a sample of what jobs have used",
        Task::ReadAccount(_) => "the reading of who has the node's memory",
        Task::ReadFences { .. } => "the reading of jobs' fences",
        Task::WriteGpuMapping(_) => "a write of the files that map GPUs to jobs",
        Task::ReadDetails(_) => "the reading of jobs' users and limits",
        Task::WriteHistory(_) => "a write to the history",
        Task::ReadProcesses => "the reading of all processes",
        Task::RecordDescent(_) => "the saving of descent",
        Task::ReadMemory { .. } | Task::CountMemory => "the census of memory cgroups",
        Task::ReadLeftovers(_) | Task::SurveyForEpilogs(_) => "a survey of ended jobs' files",
        Task::SurveyUsers(_) | Task::SurveyUsersForEpilogs(_) => "a survey of what users own",
        Task::EmptyBins { .. } => "the deletion of scratch files",
        Task::ReadForEpilogs(_) => "a reading for epilogs",
        Task::RecordRepairs(_) => "the keeping of the record of repairs",
        Task::AnswerEpilogs(_) => "an answer to epilogs",
    }
    .to_owned()
}
