//! The model of the node: it takes [`Input`]s, and hands out [`Task`]s whose results are inputs.
//!
//! Each subject has a folder with its state, its findings and its planners. A subject uses only those
//! before it in this order: `jobs`, `history`, `processes`, `accounting`, `devices`, `memory`, `leftovers`,
//! `users`, `epilogs`, `repairs`. This file passes each input to the subjects that it concerns.

mod accounting;
mod agenda;
mod attempts;
mod budgets;
mod controllers;
mod coverage;
mod devices;
mod epilogs;
mod history;
mod impediments;
mod jobs;
mod leftovers;
mod memory;
mod overdue;
mod policy;
mod processes;
mod repairs;
mod report;
mod run_ids;
#[cfg(test)]
mod simulation;
mod takeover;
mod task;
mod users;

use std::sync::Arc;

use self::accounting::Accounting;
use self::agenda::Agenda;
use self::coverage::Coverage;
use self::devices::Devices;
use self::epilogs::Epilogs;
use self::history::Recorder;
use self::impediments::Impediments;
use self::jobs::{Jobs, NodeState, OtherSubjects};
use self::leftovers::Leftovers;
use self::memory::{Memory, Victim};
pub use self::overdue::TaskId;
use self::overdue::TasksUnderWay;
pub use self::policy::{DaemonPolicy, LeftoverPolicy, MAX_JOBS, MemoryPolicy, Policy, UsagePolicy};
use self::processes::Processes;
use self::repairs::RepairRecorder;
pub use self::task::{Input, Task};
use self::users::UserLeftovers;
use super::action::{ActionResult, Operation};
use super::controller::ControllerAnswer;
use super::descent::{DescentEvent, JobInstance};
use super::error::TaskError;
use super::event::{Change, Event};
use super::evidence::{Inspection, JobSnapshot, Scan};
use super::history::{JobDetails, Watch};
use super::ids::Time;
use super::memory::MemcgReading;
use super::outcome::Outcome;
use super::processes::ProcessTable;
use super::roots::Roots;
use super::supervisors::Supervisors;

/// What one planner does can give another work at once. The caller plans again for any that is left.
const MAX_ROUNDS: usize = 4;

pub struct Model {
    node: NodeState,
    jobs: Jobs,
    history: Recorder,
    processes: Processes,
    accounting: Accounting,
    devices: Devices,
    memory: Memory,
    leftovers: Leftovers,
    users: UserLeftovers,
    epilogs: Epilogs,
    /// `None` unless this is the daemon that keeps the node's records.
    repairs: Option<RepairRecorder>,
    coverage: Coverage,
    under_way: TasksUnderWay,
    impediments: Impediments,
    wake_at: Option<Time>,
}

impl Model {
    pub fn new(policy: Policy, roots: Arc<Roots>, now: Time) -> Self {
        Self {
            jobs: Jobs::new(&policy, now),
            history: Recorder::new(now),
            processes: Processes::new(now),
            accounting: Accounting::default(),
            devices: Devices::default(),
            memory: Memory::new(&policy, now),
            leftovers: Leftovers::new(now),
            users: UserLeftovers::default(),
            epilogs: Epilogs::default(),
            repairs: None,
            coverage: Coverage::default(),
            under_way: TasksUnderWay::default(),
            impediments: Impediments::default(),
            node: NodeState::new(policy, roots),
            wake_at: Some(now),
        }
    }

    /// From now on, the model hands out tasks that write the history and the record of repairs.
    pub fn record_history(&mut self, watch: Watch) {
        self.history.runs.start_recording(watch);
        self.repairs = Some(RepairRecorder::new(watch));
    }

    /// Keeps all evidence, and what has been spent of each budget.
    pub fn reconfigure(&mut self, policy: Policy, now: Time) {
        (self.node.policy, self.wake_at) = (policy, Some(now));
        self.jobs.reconfigure(&mut self.node, now);
        self.processes.reconfigure();
        self.devices.reconfigure();
        self.memory.reclaim.reconfigure();
        self.leftovers.reconfigure();
        self.users.reconfigure();
        self.repairs.iter_mut().for_each(|repairs| repairs.reconfigure(now));
    }

    /// The tasks to start now. The caller must answer each with one input.
    pub fn plan(&mut self, now: Time) -> Vec<Task> {
        let Self { node, jobs, history, processes, accounting, memory, leftovers, epilogs, .. } =
            self;
        let mut agenda = Agenda::new(now);
        for _ in 0..MAX_ROUNDS {
            agenda.wake_at = None;
            // The next job waits for an epilog, so epilogs go ahead of routine work.
            epilogs.plan(node, &processes.state, memory, &mut agenda);
            let know_other_jobs = !processes.state.owners.without_cgroups.is_empty()
                || history.runs.recording && !history.runs.is_empty();
            jobs.plan(
                node,
                OtherSubjects { know_other_jobs, are_removing: epilogs.are_removing() },
                &mut agenda,
            );
            history.plan(node, &mut agenda);
            processes.plan(node, &mut agenda);
            accounting.plan(node, &mut history.runs, &mut processes.state.descent, &mut agenda);
            self.devices.plan(node, &history.runs, &mut agenda);
            memory.plan(node, &mut agenda);
            leftovers.plan(node, &processes.state, &mut agenda);
            self.users.plan(node, &processes.state, &mut agenda);
            node.controllers.plan(&node.policy, &mut agenda);
            self.repairs.iter_mut().for_each(|it| it.plan(node, &history.runs, &mut agenda));
            if agenda.wake_at != Some(now) {
                break;
            }
        }
        self.under_way.plan(&mut agenda);
        for task in &mut agenda.tasks {
            if let Task::AnswerEpilogs(answers) = task {
                let reports = answers.iter_mut().filter_map(|(_, answer)| answer.as_mut().ok());
                reports.for_each(|report| report.warnings.extend(self.warnings()));
            }
        }
        self.wake_at = agenda.wake_at;
        agenda.tasks
    }

    /// Has the task reported if it takes too long. Give the id to [`Self::on_returned`].
    pub fn on_started(&mut self, task: &Task, now: Time) -> TaskId {
        let (id, overdue_at) = self.under_way.add(task, self.node.policy.overdue_after, now);
        self.wake_at = Some(self.wake_at.map_or(overdue_at, |time| time.min(overdue_at)));
        id
    }

    pub fn on_returned(&mut self, id: TaskId) {
        self.under_way.remove(id);
    }

    /// When to call [`Self::plan`] next, if no input comes before.
    pub fn wake_at(&self) -> Option<Time> {
        self.wake_at
    }

    pub fn apply(&mut self, input: Input, now: Time) {
        self.wake_at = Some(now);
        self.coverage.note(&input);
        let Self { node, jobs, history, processes, memory, leftovers, epilogs, .. } = self;
        match input {
            Input::Acted(results) => results.iter().for_each(|result| self.on_result(result, now)),
            Input::ControllerAnswered(answer) => self.on_controller_answer(answer, now),

            Input::Event(event) => self.on_event(&event, now),
            Input::EventsLost => {
                jobs.scan.request();
                history.runs.on_events_lost(now);
                processes.state.descent.note_gap(now);
                processes.reading.request();
            }
            Input::Remounted => jobs.scan.request(),
            Input::Scanned(scan) => self.on_scan(scan, now),
            Input::Inspected(Inspection { snapshots, huge }) => {
                jobs.inspect.finish(node, now);
                huge.into_iter().for_each(|key| node.inspections.add_huge(key));
                snapshots.into_iter().for_each(|snapshot| self.on_snapshot(snapshot, now));
            }
            Input::HugeInspected(snapshots) => {
                jobs.inspect_huge.finish();
                snapshots.into_iter().for_each(|snapshot| self.on_snapshot(snapshot, now));
            }
            Input::Supervisors(supervisors) => self.on_supervisors(&supervisors, now),
            Input::JobChanged(key) => node.inspect_at(&key, now),
            Input::SettingsChecked(results) => jobs.settings.on_results(node, results, now),
            Input::PlacementChecked(reports) => jobs.on_placements(node, reports, now),
            Input::Blocked(found) => jobs.stuck.on_blocked(node, found, now),
            Input::EscapedFound(found) => jobs.escaped.update(found, now),

            Input::Measured(measurements) => history.usage.on_measurements(node, measurements, now),
            Input::Sampled(samples) => {
                self.accounting.on_samples(node, &mut history.runs, &processes.state, samples, now)
            }
            Input::FinalUsage(usage) => {
                if let Some(dir) = node.policy.schedulers.job_of(&usage.path) {
                    history.runs.on_final_usage(&node.under_its_id(dir), &usage);
                }
            }
            Input::Details(found) => {
                for (key, details, is_whole) in &found {
                    if *is_whole || details.array_id.is_some() {
                        processes.state.descent.set_array_id(key, details.array_id.clone());
                    }
                }
                history.details.on_details(&mut history.runs, found, now);
            }
            Input::HistoryWritten(result) => history.on_written(result, now),
            Input::Found(all) => {
                for finding in all {
                    self.repairs.iter_mut().for_each(|repairs| repairs.on_finding(&finding));
                    history.runs.on_finding(finding, now);
                }
            }

            Input::Descent(event) => {
                let run = match &event {
                    DescentEvent::Launch { job, supervisor, .. } => {
                        node.run_ids.on_title(*supervisor, job)
                    }
                    DescentEvent::Exec { user, .. } => {
                        self.repairs.iter_mut().for_each(|repairs| repairs.on_job_of(*user));
                        None
                    }
                    DescentEvent::Exit { .. }
                    | DescentEvent::Script { .. }
                    | DescentEvent::Move { .. }
                    | DescentEvent::Untraced { .. } => None,
                };
                if let Some(alive) = processes.on_event(node, &mut history.runs, event, now) {
                    leftovers.state.jobs.remove(&alive);
                }
                if let Some((run, job)) = run {
                    self.on_run_id(&run, job, now);
                }
            }
            Input::DescentRestored(restored) => self.restore(*restored, now),
            Input::FeedRead(position) => {
                if processes.state.descent.on_position(position) {
                    processes.reading.request();
                }
            }
            Input::DescentRecorded => processes.reading.on_recorded(),
            Input::Processes(table) => self.on_processes(table.map(|table| *table), now),

            Input::Fences(readings) => {
                self.devices.on_fences(node, &mut history.runs, readings, now)
            }
            Input::GpuMappingWritten(result) => self.devices.on_mapping_written(result, now),

            Input::Memory(mut reading) => {
                if let Ok(MemcgReading { census: Ok(census), .. }) = &mut reading {
                    census.replace_run_ids(&node.policy.schedulers, |run| node.run_ids.id_of(run));
                }
                memory.on_reading(node, reading.ok(), now);
                leftovers.state.on_census(node, &processes.state, &memory.state);
                epilogs.wake(now);
            }
            Input::MemoryCounted(count) => {
                memory.census.on_count(node, &mut memory.state, count, now)
            }
            Input::Account(account) => memory.account.on_account(
                node,
                &mut history.runs,
                &processes.state,
                account.ok().map(|it| *it),
                now,
            ),
            Input::MkdirFailed(mkdir) => {
                memory.state.on_failed_mkdir(mkdir, &node.policy, &node.inventory, now)
            }

            Input::Leftovers(found) => {
                leftovers.survey.on_survey(node, &mut leftovers.state, found, now);
                self.repairs.iter_mut().for_each(|repairs| repairs.on_surveys(&leftovers.state));
            }

            Input::UsersSurveyed(survey) => self.users.on_survey(node, processes, survey, now),
            Input::BinsEmptied(deletions) => self.users.on_deletions(deletions),

            Input::EpilogCalled(epilog) => {
                self.learn_run_id_from_epilog(&epilog, now);
                self.epilogs.on_call(&self.node, &mut self.jobs, epilog, now)
            }
            Input::ReadForEpilogs(readings) => epilogs.on_readings(node, readings, now),
            Input::SurveyedForEpilogs(found) => {
                epilogs.on_survey(node, &processes.state, found, now)
            }
            Input::UsersSurveyedForEpilogs(survey) => {
                epilogs.on_user_survey(&processes.state, &survey, now)
            }
            Input::EpilogsAnswered => {}

            Input::RepairsRecorded(result) => {
                if let Some(repairs) = &mut self.repairs {
                    repairs.on_result(result, now);
                }
            }
        }
    }

    fn on_event(&mut self, event: &Event, now: Time) {
        let policy = &self.node.policy;
        if let Some(key) = event.job_left(&policy.schedulers, &policy.trusted) {
            self.history.runs.on_escape(self.node.run_ids.job_if_latest(&key), event);
        }
        if let Some(dir) = self.jobs.on_event(&mut self.node, event, now) {
            self.learn_run_id_from_event(&dir.key, event, now);
            let dir = self.node.under_its_id(dir);
            self.history.runs.on_event(&dir, event);
            if let Change::OomKill { limit_bytes: None, charged_bytes, .. } = event.change {
                let id = self
                    .node
                    .cgroups_of(&dir.key)
                    .map_or_else(|| dir.key.name.to_string(), |(key, job)| job.id(key));
                let victim = Victim { time: event.time, id, charged_bytes };
                self.memory.account.on_node_oom_kill(self.history.runs.instance(&dir.key), victim);
            }
        }
    }

    fn on_scan(&mut self, scan: Result<Scan, TaskError>, now: Time) {
        self.jobs.scan.on_scan(&self.node.policy, scan.is_ok(), now);
        let scan = match scan {
            Ok(scan) => scan,
            Err(error) => return self.node.notes = vec![format!("the last scan failed: {error}")],
        };
        let began = scan.began;
        for snapshot in self.jobs.on_scan(&mut self.node, scan, now) {
            self.on_snapshot(snapshot, now);
        }
        Jobs::after_scan(&mut self.node, now);
        self.history.runs.on_scanned(began);
        self.epilogs.wake(now);
    }

    fn on_snapshot(&mut self, mut snapshot: JobSnapshot, now: Time) {
        let key = snapshot.job.clone();
        if !self.node.jobs.contains_key(&key) {
            return;
        }
        let job_of_run = run_ids::apply_to_snapshot(&mut self.node, &mut snapshot);
        self.history.runs.on_snapshot(self.node.run_ids.job_if_latest(&key), &snapshot);
        if let Some(job) = job_of_run {
            self.on_run_id(&key, job, now);
        } else if snapshot.id.is_some() {
            let details = JobDetails { id: snapshot.id.clone(), ..JobDetails::default() };
            self.history.runs.describe(&key, details, now);
        }
        let change = self.jobs.on_snapshot(&mut self.node, snapshot, now);
        if let Some(job) = self.node.jobs.get(&key)
            && let Some(supervisor) = job.supervisor()
        {
            self.processes.state.descent.set_id(&key, supervisor, job.id(&key));
        }
        if change.may_have_left_processes {
            self.processes.reading.request();
        }
        // This may be the idle moment that reclaim has been waiting for.
        self.memory.reclaim.reconsider |= change.is_gone;
    }

    fn on_supervisors(&mut self, supervisors: &Supervisors, now: Time) {
        let began = self.jobs.on_supervisors(&mut self.node, supervisors, now);
        self.history.on_supervisors(&self.node, supervisors, began);
        self.processes.on_supervisors(supervisors);
        self.leftovers.on_supervisors(supervisors);
        let (node, orphans) = (&self.node, &self.processes.state.owners.orphans);
        self.history.runs.forget_ended(now, |key| {
            node.cgroups_of(key).is_some() || orphans.keys().any(|one| one.job == *key)
        });
    }

    fn on_processes(&mut self, table: Result<ProcessTable, TaskError>, now: Time) {
        for (run, running) in table.iter().flat_map(|table| &table.running) {
            if let Some(job) = run.job_of_run(&running.id) {
                self.on_run_id(run, job, now);
            }
        }
        let Self { node, history, processes, leftovers, .. } = self;
        // A job that has not been surveyed yet may have left the most.
        let bytes = |job: &JobInstance| {
            leftovers.state.last_summary(job).map_or(u64::MAX, |left| left.bytes)
        };
        let reading = processes.on_table(node, &mut history.runs, table, bytes, now);
        self.devices.on_processes(
            (node, &processes.state.descent),
            &mut self.accounting,
            reading.as_ref(),
        );
        self.users.on_processes(node, processes, reading.as_ref(), now);
        if let Some((repairs, reading)) = self.repairs.as_mut().zip(reading.as_ref()) {
            repairs.on_processes(&processes.state, reading);
        }
        leftovers.on_processes(node, processes, reading, now);
    }

    fn on_controller_answer(&mut self, answer: ControllerAnswer, now: Time) {
        let Self { node, jobs, history, processes, devices, leftovers, epilogs, .. } = self;
        let descent = &processes.state.descent;
        node.controllers.forget_answers(|key| node.jobs.contains_key(key) || descent.has_job(key));
        let answered = node.controllers.on_answer(answer, now);
        jobs.on_controller_answer(node, &answered, now);
        processes.on_controller_answer(node);
        devices.on_controller_answer(node, &mut history.runs, now);
        leftovers.state.on_controller_answer(node, &processes.state);
        self.users.on_controller_answer(node);
        epilogs.wake(now);
    }

    fn on_result(&mut self, result: &ActionResult, now: Time) {
        self.impediments.on_result(result);
        let Self { node, jobs, history, processes, memory, leftovers, epilogs, .. } = self;
        let ActionResult { action, effect, .. } = result;
        if !result.uses_budget() {
            node.budgets.refund(action);
        }
        history.runs.on_result(result, now);
        self.repairs.iter_mut().for_each(|repairs| repairs.on_action(&history.runs, result, now));
        if let Operation::Purge(purge) = &action.operation {
            processes.reading.request();
            if effect.changed {
                memory.state.drains.add(purge.job.instance.job.clone(), now);
            }
        }

        self.users.on_result(result, now);

        // The result goes to the planner that asked for the action.
        if let Some(epilog) = &action.epilog {
            epilogs.on_result(epilog.call, result, now);
            action.subject().job().inspect(|key| node.inspect_at(key, now));
            processes.reading.request();
        } else {
            if effect.changed
                && matches!(
                    action.operation,
                    Operation::Kill { .. }
                        | Operation::KillOrphans(_)
                        | Operation::KillContainers(_)
                        | Operation::Purge(_)
                        | Operation::PurgeIpc(_)
                        | Operation::PurgeScratch(_)
                )
            {
                node.controllers.end_back_off();
            }
            jobs.on_result(node, result, now);
            processes.on_result(result, now);
            memory.on_result(result);
            leftovers.on_result(result, now);
        }

        // A dry run that was under way when a reload enforced its repair would otherwise never be followed by that repair.
        let policy = &self.node.policy;
        if result.outcome == Outcome::DryRun
            && policy.daemon.is_some()
            && action.is_enforced(&policy.enforce)
        {
            self.reconfigure(policy.clone(), now);
        }
    }
}
