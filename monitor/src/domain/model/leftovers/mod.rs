//! What ended jobs have left in memory: its findings, and the planners that survey and purge it.

mod findings;
mod purge;
mod state;
mod survey;

pub use self::findings::LeftoverView;
use self::purge::PurgePlanner;
pub use self::state::LeftoverState;
use self::survey::SurveyPlanner;
use super::agenda::Agenda;
use super::attempts::Attempts;
use super::jobs::NodeState;
use super::processes::{ProcessState, Processes, Reading};
use crate::domain::action::{ActionResult, Operation};
use crate::domain::ids::Time;
use crate::domain::supervisors::Supervisors;

pub struct Leftovers {
    pub state: LeftoverState,
    pub survey: SurveyPlanner,
    purge: PurgePlanner,
}

impl Leftovers {
    pub fn new(now: Time) -> Self {
        Self {
            state: LeftoverState::default(),
            survey: SurveyPlanner::new(now),
            purge: PurgePlanner::default(),
        }
    }

    pub fn plan(&mut self, node: &mut NodeState, processes: &ProcessState, agenda: &mut Agenda) {
        if agenda.is_due(self.survey.due(node, &self.state)) {
            agenda.start(self.survey.next_task(processes, &self.state, agenda.now));
        }
        self.purge.plan(node, processes, &self.state, agenda);
    }

    /// The exemptions may have changed, and a dry run is proposed again.
    pub fn reconfigure(&mut self) {
        self.state.surveys.clear();
        self.state.jobs.values_mut().for_each(|group| group.attempts = Attempts::default());
    }

    /// `None` means that the reading of the processes failed, so every grace period starts again.
    pub fn on_processes(
        &mut self,
        node: &NodeState,
        processes: &mut Processes,
        reading: Option<Reading>,
        now: Time,
    ) {
        let Some(reading) = reading else { return self.state.jobs.clear() };
        self.state.on_processes(node, &processes.state, &reading);
        // Files can stay for ever, so they call for no more readings once their job's end is sure.
        let grace = node.policy.grace;
        for group in self.state.jobs.values().filter(|group| !group.silence.has_lasted(grace)) {
            processes.reading.watch(group.silence, grace, now);
        }
    }

    pub fn on_supervisors(&mut self, supervisors: &Supervisors) {
        self.state.jobs.retain(|instance, _| {
            !instance.unshared_key().is_some_and(|key| supervisors.shows_life(key))
        });
    }

    pub fn on_result(&mut self, result: &ActionResult, now: Time) {
        if let Operation::Purge(purge) = &result.action.operation {
            self.purge.on_result(&mut self.state, purge, result, now);
        }
    }
}
