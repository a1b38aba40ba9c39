//! The node's processes: which job each descends from, the findings about those that no running job
//! owns, and the planners that read and kill them.

mod blind_spots;
mod descent;
mod ended;
mod findings;
mod group;
mod orphans;
mod outside;
mod owners;
mod prologs;
mod reading;
mod scripts;
mod untraced;

pub use self::descent::DescentTable;
pub use self::ended::{ProcessState, SilentJob};
pub use self::findings::describe_holders;
use self::findings::verdict_on_user;
pub use self::group::UnownedGroup;
use self::orphans::OrphanPlanner;
use self::outside::OutsidePlanner;
use self::owners::Owners;
pub use self::owners::Reading;
use self::reading::ReadingPlanner;
use super::agenda::Agenda;
use super::attempts::Attempts;
use super::history::Runs;
use super::jobs::NodeState;
use crate::domain::action::{ActionResult, Operation};
use crate::domain::controller::{JobAnswer, Verdict};
use crate::domain::descent::{DescentEvent, JobInstance};
use crate::domain::error::TaskError;
use crate::domain::history::{Fact, JobDetails};
use crate::domain::ids::Time;
use crate::domain::processes::ProcessTable;
use crate::domain::supervisors::Supervisors;

pub struct Processes {
    pub state: ProcessState,
    pub reading: ReadingPlanner,
    orphans: OrphanPlanner,
    outside: OutsidePlanner,
}

impl Processes {
    pub fn new(now: Time) -> Self {
        Self {
            state: ProcessState::default(),
            reading: ReadingPlanner::new(now),
            orphans: OrphanPlanner::default(),
            outside: OutsidePlanner::default(),
        }
    }

    pub fn plan(&mut self, node: &mut NodeState, agenda: &mut Agenda) {
        if agenda.is_due(self.reading.due(node, agenda.now)) {
            agenda.start(self.reading.next_task(agenda.now));
        }
        self.orphans.plan(node, &self.state, agenda);
        self.outside.plan(node, &self.state, agenda);
    }

    /// A dry run is proposed again. The exemptions may have changed, so each user starts afresh.
    pub fn reconfigure(&mut self) {
        self.reading.request();
        for group in self.state.owners.orphans.values_mut() {
            (group.attempts, group.container_attempts) = (Attempts::default(), Attempts::default());
        }
        self.state.owners.outside.clear();
    }

    /// Returns the job that the event shows to be alive, if there is one.
    pub fn on_event(
        &mut self,
        node: &NodeState,
        runs: &mut Runs,
        event: DescentEvent,
        now: Time,
    ) -> Option<JobInstance> {
        let ProcessState { descent, owners } = &mut self.state;
        let mut alive = None;
        match event {
            DescentEvent::Launch { lineage, job, supervisor, time } => {
                if node.cgroups_of(&job).is_none() && !owners.without_cgroups.contains_key(&job) {
                    self.reading.request();
                }
                runs.on_life(&job, Some(supervisor), time);
                alive = JobInstance::new(job, Some(supervisor));
                if let Some(instance) = &alive {
                    descent.on_launch(lineage, instance, supervisor, time, now);
                    owners.orphans.remove(instance);
                }
            }
            DescentEvent::Exit { lineage, pid, status, time } => {
                if let Some(instance) = descent.on_exit(lineage, pid) {
                    let exit = status.explain(instance.job.scheduler, &node.policy.trusted);
                    runs.record_about(&instance, time, Fact::Exited { exit });
                }
            }
            DescentEvent::Exec { lineage, user, pid, program } => {
                descent.on_exec(lineage, user, pid, &program);
                owners.outside.remove(&user);
                if let Some(job) = descent.get(Some(lineage)).map(|descent| &descent.instance.job) {
                    owners.present.add_user(job, user);
                    runs.describe(
                        job,
                        JobDetails { uid: Some(user), ..JobDetails::default() },
                        now,
                    );
                }
            }
            DescentEvent::Script { lineage, environment } => {
                descent.prologs.on_script(lineage, &environment, &node.policy.schedulers, now);
            }
            DescentEvent::Move { old, lineage, event } => {
                descent.on_move((old, lineage, &event), node, now);
            }
            DescentEvent::Untraced { lineage, no_room } => {
                descent.on_untraced(lineage, no_room, now);
                self.reading.request();
            }
        }
        if descent.is_half_full() {
            self.reading.request();
        }
        alive
    }

    pub fn on_supervisors(&mut self, supervisors: &Supervisors) {
        let Owners { without_cgroups, orphans, .. } = &mut self.state.owners;
        let before = without_cgroups.len();
        without_cgroups.retain(|key, _| !supervisors.all_of(key).is_empty());
        if without_cgroups.len() < before {
            self.reading.request();
        }
        orphans.retain(|instance, _| {
            !instance.unshared_key().is_some_and(|key| supervisors.shows_life(key))
        });
    }

    /// Returns the reading with its descents. `leftover_bytes` says how much each job has left in memory.
    pub fn on_table(
        &mut self,
        node: &NodeState,
        runs: &mut Runs,
        table: Result<ProcessTable, TaskError>,
        leftover_bytes: impl Fn(&JobInstance) -> u64,
        now: Time,
    ) -> Option<Reading> {
        let (state, grace) = (&mut self.state, node.policy.grace);
        self.reading.on_reading(grace, now);
        let mut table = match table {
            Ok(table) => table,
            Err(error) => {
                // After a gap, nothing has lasted.
                state.owners =
                    Owners { gaps: vec![format!("processes: {error}")], ..Owners::default() };
                return None;
            }
        };
        let (descents, mut record) = state.descent.attribute(&mut table, node, now);
        let reading =
            Reading { table, descents, earlier_jobs: std::mem::take(&mut state.owners.present) };
        state.owners.update(node, &state.descent, &reading);
        let orphans = state.owners.orphans.iter().map(SilentJob::orphans);
        let clear = Vec::from_iter(orphans.map(|job| state.clear_since(job, &reading)));
        for (group, clear_since) in state.owners.orphans.values_mut().zip(clear) {
            group.clear_since = clear_since;
        }
        for (key, job) in &state.owners.without_cgroups {
            runs.on_running(key, job.supervisor, reading.table.began);
        }

        let before = std::mem::replace(&mut self.reading.last_reading, reading.table.began);
        state.descent.forget_unused(&reading.table, before, &reading.descents, leftover_bytes);
        record.unmarked = state.descent.forget_marks(before);
        record.checkpoint = state.descent.checkpoint(node);
        self.reading.record = (!record.is_empty()).then_some(record);
        state.owners.groups().for_each(|group| self.reading.watch(group.silence, grace, now));
        Some(reading)
    }

    /// Notes since when the controllers have listed no job for each group.
    pub fn on_controller_answer(&mut self, node: &NodeState) {
        let state = &mut self.state;
        let answers = Vec::from_iter(
            state.owners.orphans.iter().map(|job| state.answer(node, SilentJob::orphans(job))),
        );
        for (group, answer) in state.owners.orphans.values_mut().zip(answers) {
            group.note_unlisted(answer.filter(JobAnswer::has_ended).map(|answer| answer.asked));
        }
        for (&user, group) in &mut state.owners.outside {
            let is_unlisted = verdict_on_user(node, user, group) == Some(Verdict::Ended);
            let asked = node.controllers.users(group.silence.since).map(|answer| answer.asked);
            group.note_unlisted(if is_unlisted { asked } else { None });
        }
    }

    pub fn on_result(&mut self, result: &ActionResult, now: Time) {
        match &result.action.operation {
            Operation::KillOrphans(kill) | Operation::KillContainers(kill) => {
                self.orphans.on_result(&mut self.state, kill, result, now)
            }
            Operation::KillOutside(kill) => {
                self.outside.on_result(&mut self.state, kill, result, now)
            }
            _ => return,
        }
        self.reading.request();
    }
}
