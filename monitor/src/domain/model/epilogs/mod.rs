//! The calls from schedulers' epilogs, which have a job's repairs done at once.
//!
//! Each call is a list of steps, which `call.rs` decides. This takes the first step of every call, and
//! puts the steps of one kind into one task. So the calls that come together share their readings of
//! `/proc` and their holds of the scheduler's lock, and no call has a thread of its own.

mod by_user;
mod call;
mod targets;
mod user_check;

use std::collections::{BTreeMap, BTreeSet};

use self::by_user::{RecentCalls, enforced_categories};
use self::call::{Call, Step};
use super::agenda::Agenda;
use super::jobs::{Jobs, NodeState};
use super::memory::{Memory, ReclaimTarget};
use super::processes::ProcessState;
use super::task::Task;
use crate::domain::action::{Action, ActionResult, Operation, Purge, Repair};
use crate::domain::descent::JobInstance;
use crate::domain::epilog::{CallId, Epilog, EpilogReading};
use crate::domain::error::TaskError;
use crate::domain::evidence::HUGE;
use crate::domain::ids::{CgroupId, Time};
use crate::domain::leftovers::LeftoverSummary;
use crate::domain::leftovers::by_user::{UserQuery, UserSurvey, Users};

/// A task's results come in together, so this bounds how long one call waits for the others.
const CALLS_PER_TASK: usize = 64;

#[derive(Default)]
pub struct Epilogs {
    calls: BTreeMap<CallId, Call>,
    /// The kind of each task that is under way, by its number.
    tasks: BTreeMap<u64, TaskKind>,
    last_task: u64,
    recent_calls: RecentCalls,
    /// When to plan the calls next. It is `None` until an input wakes them.
    due: Option<Time>,
}

/// Steps of the same kind can share a task.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct TaskKind {
    work: Work,
    is_huge: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Work {
    Read,
    Survey,
    SurveyUsers,
    Repair(Repair),
}

impl Work {
    /// How many such tasks may be under way. A kill waits for its victims to exit, and one job that is
    /// slow to do so must not hold up all the calls after it.
    fn max_tasks(self) -> usize {
        match self {
            Self::Repair(
                Repair::Kill
                | Repair::KillOrphans
                | Repair::KillContainers
                | Repair::Purge
                | Repair::PurgeIpc
                | Repair::PurgeScratch,
            ) => 4,
            _ => 1,
        }
    }
}

/// The actions of one task, and the calls that wait for it.
#[derive(Default)]
struct Batch {
    actions: Vec<Action>,
    calls: Vec<CallId>,
}

impl Epilogs {
    pub fn on_call(&mut self, node: &NodeState, jobs: &mut Jobs, epilog: Epilog, now: Time) {
        let knows_every_job = node.is_scanned()
            && node.policy.daemon.as_ref().is_some_and(|daemon| daemon.has_events);
        if !knows_every_job {
            jobs.scan.request_at_once(now);
        }
        self.recent_calls.add(&epilog, now);
        self.calls.insert(epilog.call, Call::new(epilog, knows_every_job, now));
        self.wake(now);
    }

    /// Call this when a scan, a census or a controller's answer has come in, since a call may wait for it.
    pub fn wake(&mut self, now: Time) {
        self.due = (!self.calls.is_empty()).then_some(now);
    }

    #[cfg(test)]
    pub fn count(&self) -> usize {
        self.calls.len()
    }

    pub fn are_removing(&self) -> bool {
        self.tasks.values().any(|kind| kind.work == Work::Repair(Repair::Remove) && !kind.is_huge)
    }

    pub fn plan(
        &mut self,
        node: &mut NodeState,
        processes: &ProcessState,
        memory: &mut Memory,
        agenda: &mut Agenda,
    ) {
        if !agenda.is_due(self.due) {
            return;
        }
        let now = agenda.now;
        self.take_drain_steps(node, memory, now);
        let mut answers = Vec::new();
        let mut ready = BTreeMap::<TaskKind, Vec<CallId>>::new();
        let mut jobs_with_a_turn = BTreeSet::new();
        for (&id, call) in &mut self.calls {
            call.take_waiting_steps(node.last_scan, &mut node.controllers, &self.recent_calls, now);
            answers.extend(call.take_answer(&node.policy, now).map(|answer| (id, answer)));
            // Two calls for one job, or two hooks, would ask for the same repairs. So they take turns.
            // An answered call has only drains left, and needs no turn.
            let has_turn = call.is_answered()
                || jobs_with_a_turn.insert((call.epilog.scheduler, call.epilog.job_id.clone()));
            if has_turn
                && call.task.is_none()
                && call.not_before <= now
                && let Some(work) = work_of(call)
            {
                // Only the work on a job's cgroups takes longer for their number.
                let is_huge = call.is_huge
                    && matches!(work, Work::Read | Work::Repair(Repair::Kill | Repair::Remove));
                ready.entry(TaskKind { work, is_huge }).or_default().push(id);
            }
        }
        if !answers.is_empty() {
            agenda.start(Task::AnswerEpilogs(answers));
        }
        let mut has_progressed = false;
        for (kind, calls) in ready {
            if self.tasks.values().filter(|&&other| other == kind).count() < kind.work.max_tasks() {
                agenda.start(self.next_task(kind, calls, node, processes, now));
                has_progressed = true;
            }
        }
        self.calls.retain(|_, call| !call.is_finished(now));

        let deadlines = self.calls.values().flat_map(|call| {
            [Some(call.not_before), (!call.is_answered()).then_some(call.epilog.until)]
        });
        let must_request_census = self
            .calls
            .values()
            .any(|call| matches!(call.steps.front(), Some(Step::Census { since: None })));
        self.due = if has_progressed || must_request_census {
            Some(now)
        } else {
            deadlines.flatten().filter(|&time| time > now).min()
        };
    }

    /// Asks for the census that the calls need, and turns each one that has come in into drains.
    fn take_drain_steps(&mut self, node: &NodeState, memory: &mut Memory, now: Time) {
        let mut found = None;
        for call in self.calls.values_mut() {
            let allowed_by = call.drain_allowed_by(&node.policy);
            let Some(Step::Census { since }) = call.steps.front_mut() else { continue };
            let since = *since.get_or_insert(now);
            if allowed_by.is_some() && !memory.census.has_answered(since) {
                memory.census.request(since);
                continue;
            }
            call.finish_step();
            let (Some(allowed_by), Some(id)) = (allowed_by, &call.epilog.job_id) else { continue };
            let (targets, by_job) = found.get_or_insert_with(|| {
                (
                    ReclaimTarget::all(node, &memory.state),
                    ReclaimTarget::by_job(node, &memory.state),
                )
            });
            let Some(own) = by_job.get(&(call.epilog.scheduler, id.clone())) else { continue };
            for target in targets.iter().filter(|target| own.contains(&target.id())) {
                let drain =
                    Action { epilog: Some(call.epilog.clone()), ..target.action(Some(allowed_by)) };
                call.steps.push_back(Step::Act(Box::new(drain)));
            }
        }
    }

    /// Puts the first step of as many of these calls as fit into one task.
    fn next_task(
        &mut self,
        kind: TaskKind,
        mut ids: Vec<CallId>,
        node: &mut NodeState,
        processes: &ProcessState,
        now: Time,
    ) -> Option<Task> {
        let task = match kind.work {
            Work::Read => {
                let epilogs = ids.iter().map(|id| self.calls[id].epilog.clone()).collect();
                let max_directories = if kind.is_huge { usize::MAX } else { HUGE };
                let queries = targets::queries(node, processes, epilogs, max_directories);
                for query in &queries {
                    let call = self.calls.entry(query.epilog.call);
                    call.and_modify(|call| call.report_untraced(&query.descendants, processes));
                }
                Task::ReadForEpilogs(queries)
            }
            Work::Survey => self.survey(&ids, processes),
            Work::SurveyUsers => Task::SurveyUsersForEpilogs(UserQuery {
                users: Users::Only(
                    ids.iter().filter_map(|id| self.calls[id].epilog.caller.user).collect(),
                ),
                categories: enforced_categories(&node.policy),
                reads_trees: false,
            }),
            Work::Repair(repair) => {
                let Batch { actions, calls } = self.fill_batch(repair, ids, node, now);
                if actions.is_empty() {
                    return None;
                }
                ids = calls;
                Task::Act(actions)
            }
        };
        self.last_task += 1;
        self.tasks.insert(self.last_task, kind);
        for id in ids {
            self.calls.entry(id).and_modify(|call| call.task = Some(self.last_task));
        }
        Some(task)
    }

    /// Surveys the calls' jobs, and the other tasks of their arrays.
    fn survey(&self, ids: &[CallId], processes: &ProcessState) -> Task {
        let descent = &processes.descent;
        let jobs = ids.iter().filter_map(|id| match self.calls[id].steps.front() {
            Some(Step::Survey(left)) => Some(&left.job.instance),
            _ => None,
        });
        let jobs = BTreeSet::from_iter(jobs);
        let arrays = BTreeSet::from_iter(jobs.iter().filter_map(|job| descent.array_of(job)));
        let is_wanted = |job: &JobInstance| {
            jobs.contains(job) || descent.array_of(job).is_some_and(|array| arrays.contains(&array))
        };
        Task::SurveyForEpilogs(descent.creators(is_wanted).into_iter().collect())
    }

    /// Takes the calls' actions until the task is full, and spends the budget on them.
    fn fill_batch(
        &mut self,
        repair: Repair,
        ids: Vec<CallId>,
        node: &mut NodeState,
        now: Time,
    ) -> Batch {
        // Purges share no reading, since each checks everything again once its files are out of sight.
        let max_actions = if matches!(
            repair,
            Repair::Purge | Repair::PurgeIpc | Repair::PurgeScratch | Repair::Reclaim
        ) {
            1
        } else {
            CALLS_PER_TASK
        };
        let mut batch = Batch::default();
        for id in ids {
            let Some(call) = self.calls.get_mut(&id) else { continue };
            let Some(action) = call.steps.front().and_then(Step::ready_action) else { continue };
            // One drain serves every job below its target.
            let target = drain_target(action);
            if target.is_some() && target == batch.actions.first().and_then(drain_target) {
                batch.calls.push(id);
            } else if batch.actions.len() == max_actions {
                continue;
            } else if node.budgets.has_room_for(action, &node.policy, now) {
                node.budgets.spend(action, now);
                batch.actions.push(action.clone());
                batch.calls.push(id);
            } else {
                call.on_no_budget(&node.policy);
            }
        }
        batch
    }

    pub fn on_readings(&mut self, node: &NodeState, readings: Vec<EpilogReading>, now: Time) {
        for reading in readings {
            if let Some(call) = self.release_task_of(reading.call, now) {
                call.on_reading(node, reading, now);
            }
        }
    }

    /// Makes room for another task of the kind that this call is part of, and gives the call. The call
    /// keeps the task's number, by which the others that one drain has served are found.
    fn release_task_of(&mut self, id: CallId, now: Time) -> Option<&mut Call> {
        self.wake(now);
        let call = self.calls.get_mut(&id)?;
        self.tasks.remove(&call.task?);
        Some(call)
    }

    /// Takes the result of an action that this call asked for.
    pub fn on_result(&mut self, id: CallId, result: &ActionResult, now: Time) {
        let task = self.release_task_of(id, now).and_then(|call| call.task);
        if drain_target(&result.action).is_some() && task.is_some() {
            let served = self.calls.values_mut().filter(|call| call.task == task);
            served.for_each(|call| call.on_result(result, now));
        } else if let Some(call) = self.calls.get_mut(&id) {
            call.on_result(result, now);
        }
    }

    /// Gives the calls that have waited for a kind of work of which only one task is under way at a time.
    fn release_only_task(&mut self, work: Work, now: Time) -> impl Iterator<Item = &mut Call> {
        let task =
            self.tasks.extract_if(.., |_, kind| kind.work == work).next().map(|(number, _)| number);
        self.wake(now);
        self.calls.values_mut().filter(move |call| task.is_some() && call.task == task)
    }

    pub fn on_user_survey(
        &mut self,
        processes: &ProcessState,
        survey: &Result<UserSurvey, TaskError>,
        now: Time,
    ) {
        for call in self.release_only_task(Work::SurveyUsers, now) {
            if let Some(Step::SurveyUser(user)) = call.finish_step() {
                call.on_user_survey(user, survey, processes, now);
            }
        }
    }

    /// Decides the purges. The survey has only the jobs that have files.
    pub fn on_survey(
        &mut self,
        node: &NodeState,
        processes: &ProcessState,
        found: Result<Vec<(JobInstance, LeftoverSummary)>, TaskError>,
        now: Time,
    ) {
        let descent = &processes.descent;
        let found = found.map(BTreeMap::from_iter);
        for call in self.release_only_task(Work::Survey, now) {
            let Some(Step::Survey(left)) = call.finish_step() else { continue };
            let (instance, id) = (&left.job.instance, &left.job.id);
            let found = match &found {
                Ok(found) => found,
                Err(error) => {
                    let line = format!(
                        "the files of {} job {id} could not be read: {error}",
                        instance.job.scheduler.name
                    );
                    if node.policy.enforce.contains(&Repair::Purge) {
                        call.report_undone(line);
                    } else {
                        call.report(line);
                    }
                    continue;
                }
            };
            let Some(summary) = found.get(instance) else { continue };
            if let Some(reason) = summary.kept
                && summary.count > 0
            {
                call.report(format!(
                    "kept all that {} job {id} left, since {reason}",
                    instance.job.scheduler.name
                ));
            }
            if summary.deletable == 0 || call.is_answered() {
                continue;
            }
            // An array's files go together, and an epilog proves the end of only one task.
            let array = descent.array_of(instance);
            if array.is_some()
                && found.keys().any(|other| other != instance && descent.array_of(other) == array)
            {
                call.report(
                    "left its files to the daemon, which purges all of its array's together"
                        .to_owned(),
                );
            } else if let Some(job) = call.ended_job(&left) {
                let check = call.user_check(&left, &job);
                let purge = Purge { job, creators: descent.creators(|other| other == instance) };
                let action = call.action(Operation::Purge(purge), &summary.to_string());
                call.steps.push_front(Step::ActAfterUserCheck(check, action));
            }
        }
    }
}

/// The work that a call's first step needs a task for.
fn work_of(call: &Call) -> Option<Work> {
    match call.steps.front()? {
        Step::Read => Some(Work::Read),
        Step::Survey(_) => Some(Work::Survey),
        Step::SurveyUser(_) => Some(Work::SurveyUsers),
        step => step.ready_action()?.repair().map(Work::Repair),
    }
}

fn drain_target(action: &Action) -> Option<CgroupId> {
    if let Operation::Reclaim(reclaim) = &action.operation { Some(reclaim.id) } else { None }
}
