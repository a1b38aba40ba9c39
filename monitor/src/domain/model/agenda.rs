//! What one round of planning comes to: the tasks to start now, and when to plan again.

use std::time::Duration;

use super::task::Task;
use crate::domain::ids::Time;

/// Time enough for a burst of changes to end, so that one reading covers all of it.
pub const SETTLE: Duration = Duration::from_millis(250);

/// Each planner looks at its state, and tells this what it starts and what it waits for.
pub struct Agenda {
    pub now: Time,
    pub tasks: Vec<Task>,
    /// The earliest time that a planner waits for. It is `now` once a planner has done something,
    /// since that may have given another planner work.
    pub wake_at: Option<Time>,
}

impl Agenda {
    pub fn new(now: Time) -> Self {
        Self { now, tasks: Vec::new(), wake_at: None }
    }

    /// Whether this time has come. If it has not, the model is woken then.
    pub fn has_come(&mut self, time: Time) -> bool {
        if time > self.now {
            self.wake_by(time);
        }
        time <= self.now
    }

    /// The same for a planner's deadline, which is `None` while it has no work or waits for a result.
    /// A planner that is due must start a task or move its deadline.
    pub fn is_due(&mut self, deadline: Option<Time>) -> bool {
        let Some(deadline) = deadline else { return false };
        self.wake_by(deadline.max(self.now));
        deadline <= self.now
    }

    pub fn start(&mut self, task: impl Into<Option<Task>>) {
        self.tasks.extend(task.into());
        self.wake_by(self.now);
    }

    fn wake_by(&mut self, time: Time) {
        self.wake_at = Some(self.wake_at.map_or(time, |other| other.min(time)));
    }
}
