//! When to ask a scheduler's controller about stray jobs. Ten thousand nodes may share it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Planner;
use crate::domain::controller::{ControllerAnswer, ControllerQuery};
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::model::Task;
use crate::domain::model::job::{ControllerVerdict, Job, JobState, PROOF_LIFETIME};
use crate::domain::model::node::NodeState;
use crate::domain::scheduler::Scheduler;

/// The wait between queries grows to `ask_interval` times two to this power.
pub const MAX_DOUBLINGS: u32 = 4;

#[derive(Default)]
pub struct ControllerPlanner(BTreeMap<Scheduler, Controller>);

/// One query serves all the jobs that wait.
struct Controller {
    waiting: BTreeSet<JobKey>,
    asking: bool,
    interval: Duration,
    not_before: Time,
    /// Queries in a row that led to no kill.
    fruitless: u32,
}

impl Controller {
    fn due(&self) -> Option<Time> {
        (!self.asking && !self.waiting.is_empty()).then_some(self.not_before)
    }
}

impl ControllerPlanner {
    pub fn add(&mut self, node: &NodeState, key: &JobKey, now: Time) {
        let Some(job) = node.jobs.get(key).filter(|job| job.controller_nodes(key, node).is_ok())
        else {
            return;
        };
        let interval = node.policy.ask_intervals.get(&key.scheduler).copied().unwrap_or_default();
        let idle = Controller {
            waiting: BTreeSet::new(),
            asking: false,
            interval,
            not_before: now,
            fruitless: 0,
        };
        let controller = self.0.entry(key.scheduler).or_insert(idle);
        controller.interval = interval;
        let first_time = job.progress.verdict.is_none();
        let queued =
            (first_time || node.policy.daemon.is_some()) && controller.waiting.insert(key.clone());
        if queued && first_time {
            controller.fruitless = 0;
            controller.not_before = controller.not_before.min(now + controller.interval);
        }
    }

    pub fn next_query(&self, scheduler: Scheduler, now: Time) -> Time {
        self.0.get(&scheduler).map_or(now, |controller| controller.not_before)
    }

    /// Returns the jobs that it proves to have ended.
    pub fn on_answer(
        &mut self,
        node: &mut NodeState,
        answer: &ControllerAnswer,
        now: Time,
    ) -> Vec<JobKey> {
        let ControllerAnswer { asked, query, .. } = answer;
        let (mut proved, mut fruitful) = (Vec::new(), false);
        let Some(controller) = self.0.get_mut(&query.scheduler) else { return proved };
        controller.waiting.retain(|key| {
            let nodes = node.jobs.get(key).and_then(|job| job.controller_nodes(key, node).ok());
            let Some((job, nodes)) = node.jobs.get_mut(key).zip(nodes) else { return false };
            let (id, after_loss) =
                (job.id(key), job.quiet_since.is_some_and(|since| since <= *asked));
            if !after_loss || !query.jobs.contains(&id) || !nodes.is_subset(&query.nodes) {
                return true;
            }
            let verdict = ControllerVerdict::new(answer, &id);
            let has_ended = verdict == ControllerVerdict::Ended;
            job.progress.verdict = Some((*asked, verdict));
            if has_ended {
                proved.push(key.clone());
                fruitful |= job.progress.last_failure.is_none() && now < *asked + PROOF_LIFETIME;
            }
            !has_ended && node.policy.daemon.is_some()
        });

        controller.fruitless = if fruitful { 0 } else { controller.fruitless.saturating_add(1) };
        let doublings = controller.fruitless.saturating_sub(1).min(MAX_DOUBLINGS);
        controller.not_before = now + controller.interval * (1 << doublings);
        controller.asking = false;
        proved
    }
}

impl Planner for ControllerPlanner {
    fn due(&self, _: &NodeState, _: Time) -> Option<Time> {
        self.0.values().filter_map(Controller::due).min()
    }

    fn plan(&mut self, node: &mut NodeState, now: Time) -> Option<Task> {
        let (&scheduler, controller) =
            self.0.iter_mut().find(|(_, one)| one.due().is_some_and(|due| due <= now))?;
        let mut query = ControllerQuery::new(scheduler);
        controller.waiting.retain(|key| {
            let is_stray =
                |job: &Job| job.state(node.policy.grace) == JobState::Stray { confirmed: true };
            let Some(job) = node.jobs.get(key).filter(|job| is_stray(job)) else { return false };
            let Ok(nodes) = job.controller_nodes(key, node) else { return false };
            query.jobs.insert(job.id(key));
            query.nodes.extend(nodes);
            true
        });
        controller.asking = !query.jobs.is_empty();
        controller.asking.then_some(Task::AskController(query))
    }
}
