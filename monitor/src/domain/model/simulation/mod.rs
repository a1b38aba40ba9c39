//! Runs the model against a simulated node, on which events and results come late, twice or never.

mod callers;
mod controller;
mod drains;
mod epilogs;
mod hangs;
mod health;
mod memory;
mod processes;
mod repairs;
mod stories;

use proptest::prelude::*;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::time::Duration;

use self::callers::Callers;
use self::controller::Queries;
use self::hangs::Hang;
use super::*;
use crate::domain::action::{Action, Reattachment, Repair};
use crate::domain::checks::CheckResults;
use crate::domain::controller::{ListedUsers, Verdict};
use crate::domain::epilog::{CgroupsLeft, EpilogQuery, EpilogReading, SlotUse};
use crate::domain::event::{Actor, Change};
use crate::domain::evidence::{HUGE, JobTarget, Members, Process, Tree, TreeContents};
use crate::domain::ids::{CgroupId, HierarchyId, Pid, ProcessId, Uid};
use crate::domain::job::JobKey;
use crate::domain::outcome::{Effect, Outcome, Refusal};
use crate::domain::path::CgroupPath;
use crate::domain::placement::{PlacementReport, TaskInfo};
use crate::domain::roots::CgroupRef;
use crate::domain::scheduler::{ProofOfEnd, Scheduler, Schedulers};
use crate::domain::supervisors::{
    Doubt, DoubtScope, JobListing, Liveness, Supervisor, Supervisors,
};
use crate::testing::record::FakeRecord;
use crate::testing::{daemon_policy, root, schedulers, seeded};

static SCHEDULERS: LazyLock<Schedulers> = LazyLock::new(schedulers);
const GRACE: Duration = Duration::from_secs(60);
/// The jobs that have supervisors. One more is PBS's, for which a supervisor stands for its job file.
const JOBS: usize = 4;
const PBS_JOB: usize = JOBS;
const ALL_JOBS: usize = JOBS + 1;
const HIERARCHIES: [HierarchyId; 2] = [HierarchyId(1), HierarchyId(2)];

#[derive(Clone, Debug)]
enum Step {
    /// A supervisor starts, for the first time or again. It makes its cgroups later.
    Launch(usize),
    MakeCgroup(usize, usize),
    Attach(usize),
    ProcessesExit(usize),
    EndCleanly(usize),
    LoseSupervisor(usize),
    Cancel(usize),
    UserMkdir(usize),
    /// Its user makes very many cgroups.
    Grow(usize),
    /// Something takes its task out of the first hierarchy.
    Escape(usize),
    /// The scheduler ends the job and calls its epilog, though its supervisor may not have gone yet. In a
    /// slot, a new supervisor calls the hook.
    CallEpilog(usize),
    CallerExits(usize),
    ToggleProc,
    ToggleController,
    ToggleMom,
    DeliverEvent {
        index: usize,
        again: bool,
    },
    DropEvent(usize),
    Perform(usize),
    DeliverResult(usize),
    /// Everything works as it should for this many seconds.
    RunNormally(u64),
    Pause(u64),
}

fn step() -> impl Strategy<Value = Step> {
    use Step::*;
    let (job, index) = (|| 0..ALL_JOBS, || 0..64_usize);
    prop_oneof![
        3 => job().prop_map(Launch),
        6 => (job(), 0..2_usize).prop_map(|(job, hierarchy)| MakeCgroup(job, hierarchy)),
        4 => job().prop_map(Attach),
        1 => job().prop_map(ProcessesExit),
        1 => job().prop_map(EndCleanly),
        3 => job().prop_map(LoseSupervisor),
        2 => job().prop_map(Cancel),
        1 => job().prop_map(UserMkdir),
        1 => job().prop_map(Grow),
        2 => (0..JOBS).prop_map(Escape),
        2 => job().prop_map(CallEpilog),
        1 => index().prop_map(CallerExits),
        1 => prop_oneof![Just(ToggleProc), Just(ToggleController), Just(ToggleMom)],
        5 => (index(), any::<bool>()).prop_map(|(index, again)| DeliverEvent { index, again }),
        2 => index().prop_map(DropEvent),
        8 => index().prop_map(Perform),
        8 => index().prop_map(DeliverResult),
        2 => (1..90_u64).prop_map(RunNormally),
        4 => (1..70_000_u64).prop_map(Pause),
    ]
}

#[derive(Default)]
struct SimulatedJob {
    supervisor: Option<ProcessId>,
    launches: u32,
    cgroups: [Option<CgroupId>; 2],
    populated: bool,
    huge: bool,
    task: Option<ProcessId>,
    escaped: bool,
    told_tasks: Vec<ProcessId>,
    listed: bool,
    /// The newest of each kind of evidence that the model has been given.
    told_alive: Option<Time>,
    told_by_look: Option<(Time, bool)>,
    told_ended: Option<Time>,
    /// The calls whose last reading found no sign of its life.
    told_quiet: BTreeSet<crate::domain::epilog::CallId>,
}

struct World {
    model: Model,
    now: Time,
    jobs: [SimulatedJob; ALL_JOBS],
    serial: u64,
    blind: bool,
    controller_down: bool,
    mom_down: bool,
    /// No cgroup can be opened.
    unreadable: bool,
    looks: u32,
    callers: Callers,
    hang: Hang,
    record: FakeRecord,
    /// Every action is a dry run.
    is_observing: bool,
    queries: Queries,
    events: Vec<Event>,
    tasks: Vec<Task>,
    results: Vec<Input>,
}

/// Of those with supervisors, even jobs are Slurm's, and odd ones HTCondor's.
fn path(job: usize) -> CgroupPath {
    CgroupPath::new(match job {
        PBS_JOB => format!("/pbs_jobs.service/jobid/{job}.h"),
        _ if job.is_multiple_of(2) => format!("/slurm/uid_1/job_{job}"),
        _ => format!("/htcondor/_x_slot{job}@h"),
    })
}

fn key(job: usize) -> JobKey {
    SCHEDULERS.job_of(&path(job)).unwrap().key
}

fn index_of(wanted: &JobKey) -> usize {
    (0..ALL_JOBS).find(|&job| key(job) == *wanted).unwrap()
}

fn acts_by(task: &Task, repair: Repair) -> bool {
    matches!(task, Task::Act(actions) if actions[0].repair() == Some(repair))
}

fn take<T>(items: &mut Vec<T>, index: usize) -> Option<T> {
    (!items.is_empty()).then(|| items.remove(index % items.len()))
}

impl World {
    fn new() -> Self {
        let mut policy = Policy { grace: GRACE, trusted: [Uid::ROOT].into(), ..daemon_policy(1) };
        policy.daemon.as_mut().unwrap().budgets.insert(Repair::Remove, 2);
        let now = Time(Duration::from_secs(1));
        let model = Model::new(policy, Arc::new(Roots::new(HIERARCHIES.map(root).into())), now);
        let (jobs, events, tasks, results) = Default::default();
        Self {
            model,
            now,
            jobs,
            serial: 0,
            blind: false,
            controller_down: false,
            mom_down: false,
            unreadable: false,
            looks: 0,
            callers: Callers::default(),
            hang: Hang::default(),
            record: FakeRecord::default(),
            is_observing: false,
            queries: Queries::default(),
            events,
            tasks,
            results,
        }
    }

    fn apply(&mut self, step: Step) {
        self.now = self.now + Duration::from_micros(10);
        self.serial += 1;
        match step {
            Step::Launch(job) => {
                let actual = &mut self.jobs[job];
                // Few pids, so that they are reused.
                actual.supervisor = Some(ProcessId {
                    pid: Pid(self.now.0.subsec_micros() % 3),
                    start_ticks: self.serial,
                });
                (actual.launches, actual.listed) = (actual.launches + 1, true);
            }
            Step::MakeCgroup(job, hierarchy) if self.jobs[job].supervisor.is_some() => {
                if self.jobs[job].cgroups[hierarchy].is_none() {
                    self.jobs[job].cgroups[hierarchy] = Some(CgroupId(self.serial));
                    self.emit(job, hierarchy, Change::Mkdir, Uid::ROOT);
                }
            }
            Step::Attach(job) if self.jobs[job].cgroups[0].is_some() => {
                if let Some(task) = self.jobs[job].supervisor {
                    self.jobs[job].populated = true;
                    // It has the pid of the task before it.
                    let task =
                        ProcessId { pid: Pid(9), start_ticks: task.start_ticks + self.serial };
                    (self.jobs[job].task, self.jobs[job].escaped) = (Some(task), false);
                    self.emit(job, 0, Change::Attach { task, from: None }, Uid::ROOT);
                }
            }
            Step::ProcessesExit(job) => self.empty(job),
            Step::EndCleanly(job) if self.jobs[job].supervisor.is_some() => {
                self.remove(job);
                (self.jobs[job].supervisor, self.jobs[job].listed) = (None, false);
            }
            Step::LoseSupervisor(job) => self.jobs[job].supervisor = None,
            Step::Cancel(job) if self.jobs[job].supervisor.is_none() => {
                self.jobs[job].listed = false
            }
            Step::UserMkdir(job) => self.emit(job, 0, Change::Mkdir, Uid(1000)),
            Step::Grow(job) => {
                self.jobs[job].huge = true;
                self.apply(Step::UserMkdir(job));
            }
            Step::Escape(job) => {
                if let Some(task) = self.jobs[job].task {
                    self.jobs[job].escaped = true;
                    let (change, actor) = (
                        Change::Attach { task, from: Some(path(job)) },
                        Actor { pid: Pid(1), uid: Uid::ROOT, comm: "systemd".into() },
                    );
                    self.events.push(Event {
                        change,
                        hierarchy: HIERARCHIES[0],
                        id: CgroupId(0),
                        path: CgroupPath::root(),
                        time: self.now,
                        actor,
                    });
                }
            }
            Step::CallEpilog(job) => {
                if key(job).scheduler.has_controller() {
                    self.jobs[job].listed = false;
                } else if self.jobs[job].supervisor.is_none() {
                    self.apply(Step::Launch(job));
                } else {
                    return;
                }
                let call = self.callers.call(job, self.jobs[job].supervisor, self.now);
                self.tell(call);
            }
            Step::CallerExits(index) => self.callers.exit(index),
            Step::ToggleProc => self.blind ^= true,
            Step::ToggleController => self.controller_down ^= true,
            Step::ToggleMom => self.mom_down ^= true,
            Step::DeliverEvent { index, again } => {
                if let Some(event) = take(&mut self.events, index) {
                    self.events.extend(again.then(|| event.clone()));
                    self.tell(Input::Event(event));
                }
            }
            Step::DropEvent(index) => drop(take(&mut self.events, index)),
            Step::Perform(index) => {
                let result = take(&mut self.tasks, index).map(|task| self.perform(task));
                self.results.extend(result);
            }
            Step::DeliverResult(index) => {
                take(&mut self.results, index).into_iter().for_each(|input| self.tell(input))
            }
            Step::RunNormally(seconds) => self.run_normally(Duration::from_secs(seconds)),
            Step::Pause(milliseconds) => self.now = self.now + Duration::from_millis(milliseconds),
            Step::MakeCgroup(..) | Step::Attach(_) | Step::EndCleanly(_) | Step::Cancel(_) => {}
        }
        for task in self.model.plan(self.now) {
            match &task {
                Task::Act(actions) => actions.iter().for_each(|action| self.check(action)),
                Task::AskController(query) => {
                    self.queries.add(query, &self.model.node.policy, self.now)
                }
                _ => {}
            }
            self.tasks.extend(self.hang.on_task(task, &mut self.model, self.now));
        }
    }

    fn go_on(&mut self, story: impl IntoIterator<Item = Step>) {
        story.into_iter().for_each(|step| self.apply(step));
    }

    fn set_budget(&mut self, repair: Repair, per_minute: usize) {
        self.model.node.policy.daemon.as_mut().unwrap().budgets.insert(repair, per_minute);
    }

    fn run_normally(&mut self, span: Duration) {
        let (end, mut steps) = (self.now + span, 0);
        while self.now < end {
            steps += 1;
            assert!(steps < 1000 + span.as_secs() * 20, "the model spins");
            let step = match (self.events.len(), self.tasks.len(), self.results.len()) {
                (1.., _, _) => Step::DeliverEvent { index: 0, again: false },
                (_, 1.., _) => Step::Perform(0),
                (_, _, 1..) => Step::DeliverResult(0),
                _ => {
                    self.now = self.model.wake_at().unwrap_or(end).clamp(self.now, end);
                    Step::Pause(0)
                }
            };
            self.apply(step);
        }
    }

    /// The safety property.
    fn check(&self, action: &Action) {
        let key = match &action.operation {
            Operation::Reattach(reattachment) => return self.check_reattachment(reattachment),
            Operation::Reclaim(_) => return,
            _ => action.subject().job().unwrap(),
        };
        let actual = &self.jobs[index_of(key)];
        if let Some(epilog) = &action.epilog {
            assert!(actual.told_quiet.contains(&epilog.call), "the job was running or unknown");
            return self.callers.check(epilog, action, self.now);
        }
        assert!(
            actual.told_alive.is_none_or(|alive| self.now >= alive + GRACE),
            "within the grace period"
        );
        assert!(matches!(actual.told_by_look, Some((_, true))), "the job was running or unknown");
        let needs_controller = matches!(action.operation, Operation::Kill { .. })
            && matches!(key.scheduler.end, ProofOfEnd::Controller(_));
        if needs_controller {
            assert!(
                actual.told_ended > actual.told_alive,
                "the controller's answer came before the loss"
            );
            assert!(
                self.now.since(actual.told_ended.unwrap()) <= Duration::from_secs(10),
                "a stale answer"
            );
        }
        // A job that has come back since the last look is for the executor's check to catch.
        if actual.launches == 1 {
            assert!(actual.supervisor.is_none() && !(needs_controller && actual.listed));
        }
    }

    fn check_reattachment(&self, Reattachment { job, moves, .. }: &Reattachment) {
        let job = index_of(&job.key);
        assert!(
            matches!(self.jobs[job].told_by_look, Some((_, false))),
            "the job had no supervisor"
        );
        for task in moves {
            assert!(
                self.jobs[job].told_tasks.contains(&task.process.id),
                "only the pid was the same"
            );
            assert_eq!(task.to.path, path(job));
        }
    }

    fn check_placement(&self, job: usize) -> Option<PlacementReport> {
        let actual = &self.jobs[job];
        let resident = |id| {
            let cgroup = |hierarchy| CgroupRef {
                hierarchy,
                path: if actual.escaped && hierarchy == HIERARCHIES[0] {
                    CgroupPath::root()
                } else {
                    path(job)
                },
            };
            let process = Process {
                id,
                uid: Uid(1000),
                comm: String::new(),
                state: 'S',
                age_seconds: 100,
                wait_channel: None,
                exiting: false,
            };
            TaskInfo {
                process,
                cgroups: HIERARCHIES.map(cgroup).into(),
                relative_cgroup: None,
                cpus: [].into(),
            }
        };
        let (supervisor_cgroups, limits, oom_kills) = Default::default();
        let (supervisor, tasks) = (
            actual.supervisor.filter(|_| !self.blind)?,
            actual.task.map(resident).into_iter().collect(),
        );
        Some(PlacementReport {
            job: key(job),
            began: self.now,
            supervisor,
            supervisor_cgroups,
            tasks,
            limits,
            oom_kills,
        })
    }

    fn emit(&mut self, job: usize, hierarchy: usize, change: Change, uid: Uid) {
        let Some(id) = self.jobs[job].cgroups[hierarchy] else { return };
        let path = if uid == Uid::ROOT { path(job) } else { path(job).join(b"own") };
        let actor = Actor { pid: Pid(1), uid, comm: "x".into() };
        self.events.push(Event {
            change,
            hierarchy: HIERARCHIES[hierarchy],
            id,
            path,
            time: self.now,
            actor,
        });
    }

    fn empty(&mut self, job: usize) {
        (self.jobs[job].task, self.jobs[job].escaped) = (None, false);
        if std::mem::take(&mut self.jobs[job].populated) {
            self.emit(job, 0, Change::Emptied, Uid::ROOT);
        }
    }

    fn remove(&mut self, job: usize) {
        self.empty(job);
        (0..2).for_each(|hierarchy| self.emit(job, hierarchy, Change::Rmdir, Uid::ROOT));
        (self.jobs[job].cgroups, self.jobs[job].huge) = ([None; 2], false);
    }

    fn supervisors(&self) -> Supervisors {
        let mut supervisors = Supervisors::default();
        for (job, actual) in self.jobs[..JOBS].iter().enumerate().filter(|_| !self.blind) {
            actual
                .supervisor
                .inspect(|&process| supervisors.add(key(job), Supervisor { process, title: None }));
        }
        let listed = self.jobs[PBS_JOB].supervisor.map(|_| key(PBS_JOB).name);
        let listing = match self.mom_down {
            true => JobListing::Doubtful(Doubt::Hung("its spool".into())),
            false => JobListing::Current(listed.into_iter().collect()),
        };
        supervisors.add_listing(key(PBS_JOB).scheduler, listing);
        if self.blind {
            supervisors.add_doubt(DoubtScope::All, Doubt::Other("blind"));
        }
        supervisors
    }

    fn snapshot(&self, job: usize) -> JobSnapshot {
        let actual = &self.jobs[job];
        let tree = |(hierarchy, id): (HierarchyId, Option<CgroupId>)| {
            let populated = actual.populated && hierarchy == HIERARCHIES[0];
            let directories = if actual.huge { 2 * HUGE } else { 1 };
            let contents = Some(TreeContents { directories, populated, newest: id? });
            Some(Tree::new(CgroupRef { hierarchy, path: path(job) }, id?, contents))
                .filter(|_| !self.unreadable)
        };
        JobSnapshot {
            job: key(job),
            began: self.now,
            finished: self.now,
            trees: HIERARCHIES.into_iter().zip(actual.cgroups).filter_map(tree).collect(),
            partial: self.unreadable,
            members: Members::default(),
            liveness: self.supervisors().of(&key(job)),
            id: None,
        }
    }

    fn perform(&mut self, task: Task) -> Input {
        match task {
            Task::Scan => {
                let mut scan = Scan::new(self.now, self.model.roots().clone());
                scan.snapshots = (0..ALL_JOBS)
                    .map(|job| self.snapshot(job))
                    .filter(|seen| !seen.trees.is_empty())
                    .collect();
                for tree in scan.snapshots.iter().flat_map(|seen| &seen.trees) {
                    scan.cgroups.entry(tree.cgroup.hierarchy).or_default().insert(tree.id);
                }
                Input::Scanned(Ok(scan))
            }
            Task::Inspect(targets) => {
                self.looks += 1;
                let jobs = targets.into_iter().map(|target| target.job);
                let (huge, small): (_, Vec<_>) =
                    jobs.partition(|key| self.jobs[index_of(key)].huge);
                let snapshots = small.iter().map(|key| self.snapshot(index_of(key))).collect();
                Input::Inspected(Inspection { snapshots, huge })
            }
            Task::InspectHuge(target) => {
                Input::HugeInspected(vec![self.snapshot(index_of(&target.job))])
            }
            Task::Measure(_) => Input::Measured(Vec::new()),
            Task::CheckSettings(_) => Input::SettingsChecked(CheckResults::default()),
            Task::FindBlocked(_) => Input::Blocked(Vec::new()),
            Task::FindEscaped(tasks) => {
                Input::EscapedFound(tasks.into_iter().map(|task| (task, None)).collect())
            }
            Task::CountMemory => Input::MemoryCounted(None),
            Task::ReadSupervisors => Input::Supervisors(self.supervisors()),
            Task::AskController(query) => {
                let verdict = |job: usize, _| match self.jobs[job].listed {
                    true => Verdict::Listed("RUNNING".into()),
                    false => Verdict::Ended,
                };
                controller::answer(
                    query,
                    self.now,
                    self.controller_down,
                    verdict,
                    ListedUsers::default,
                )
            }
            Task::Act(actions) => {
                Input::Acted(actions.into_iter().map(|action| self.act(action)).collect())
            }
            Task::ReadForEpilogs(queries) => Input::ReadForEpilogs(
                queries.into_iter().map(|query| self.read_for_epilog(query)).collect(),
            ),
            Task::AnswerEpilogs(answers) => self.callers.on_answers(answers),
            Task::CheckPlacement(queries) => Input::PlacementChecked(
                queries
                    .iter()
                    .filter_map(|query| self.check_placement(index_of(&query.job)))
                    .collect(),
            ),
            Task::ReadProcesses => Input::Processes(Err(TaskError::new("none"))),
            task @ (Task::RecordDescent(_)
            | Task::ReadLeftovers(_)
            | Task::SurveyForEpilogs(_)
            | Task::SurveyUsers(_)
            | Task::SurveyUsersForEpilogs(_)
            | Task::EmptyBins { .. }
            | Task::ReadFences { .. }
            | Task::WriteGpuMapping(_)) => {
                panic!("{task:?} without a reading")
            }
            Task::ReadMemory { .. } => Input::Memory(Err(TaskError::new("none"))),
            Task::ReadAccount(_) => Input::Account(Ok(Box::default())),
            Task::SampleJobs(_) => Input::Sampled(Default::default()),
            Task::ReadDetails(jobs) => Input::Details(
                jobs.into_iter().map(|(job, _)| (job.key, JobDetails::default(), true)).collect(),
            ),
            Task::WriteHistory(_) => Input::HistoryWritten(Ok(())),
            Task::RecordRepairs(task) => Input::RepairsRecorded(self.record.perform(task)),
        }
    }

    fn read_for_epilog(&self, query: EpilogQuery) -> EpilogReading {
        let (epilog, supervisors) = (&query.epilog, self.supervisors());
        let mut reading = EpilogReading::empty(epilog.call);
        for wanted in query.cgroups {
            if let Err(reason) =
                self.callers.check_no_life(Some(epilog), &wanted.key, None, &supervisors, self.now)
            {
                reading.sign_of_life = Some(reason);
                continue;
            }
            let job = index_of(&wanted.key);
            let actual = &self.jobs[job];
            reading.is_huge |= actual.huge && query.max_directories <= HUGE;
            let slot = match (epilog.caller.supervisor, actual.task) {
                (own, _) if own.is_none() || own != actual.supervisor => SlotUse::NotTheCallers,
                (Some(own), Some(task)) if task.start_ticks >= own.start_ticks => SlotUse::InUse,
                _ => SlotUse::AboutToBeUsed,
            };
            reading.cgroups.push(CgroupsLeft {
                job: JobTarget { key: wanted.key, id: wanted.id, trees: self.snapshot(job).trees },
                processes: actual.populated.into(),
                gap: self.unreadable.then_some(Doubt::Other("unreadable")),
                slot,
            });
        }
        reading
    }

    /// Makes the executor's own checks.
    fn act(&mut self, action: Action) -> ActionResult {
        if self.is_observing {
            return ActionResult::unchanged(action, Outcome::DryRun);
        }
        let (subject, supervisors) = (action.subject(), self.supervisors());
        let Some(key) = subject.job() else {
            return ActionResult::unchanged(action, Outcome::Done);
        };
        let job = index_of(key);
        let life =
            self.callers.check_no_life(action.epilog.as_deref(), key, None, &supervisors, self.now);
        let is_same = |tree: &Tree| subject.cgroups().contains(&(&tree.cgroup, tree.id));
        let is_unchanged = life.is_ok() && self.snapshot(job).trees.iter().all(is_same);
        match &action.operation {
            Operation::Reattach(Reattachment { supervisor, moves, .. })
                if self.jobs[job].supervisor == Some(*supervisor) =>
            {
                self.jobs[job].escaped &=
                    moves.iter().all(|task| Some(task.process.id) != self.jobs[job].task);
            }
            Operation::Remove { .. } if is_unchanged && !self.jobs[job].populated => {
                assert!(
                    self.jobs[job].supervisor.is_none() || job == PBS_JOB,
                    "the slot was about to be used"
                );
                self.remove(job);
            }
            Operation::Kill { proof, .. } if is_unchanged && proof.check(self.now).is_ok() => {
                self.empty(job)
            }
            _ => {
                return ActionResult::unchanged(action, life.err().unwrap_or(Refusal::Gone).into());
            }
        }
        ActionResult {
            action,
            outcome: Outcome::Done,
            effect: Effect { changed: true, ..Effect::default() },
        }
    }

    fn tell(&mut self, input: Input) {
        let snapshots = match &input {
            Input::Scanned(Ok(scan)) => scan.snapshots.as_slice(),
            Input::Inspected(Inspection { snapshots, .. }) | Input::HugeInspected(snapshots) => {
                snapshots
            }
            _ => &[],
        };
        for seen in snapshots {
            let actual = &mut self.jobs[index_of(&seen.job)];
            actual.told_by_look =
                actual.told_by_look.max(Some((seen.began, seen.liveness == Liveness::Absent)));
            if matches!(seen.liveness, Liveness::Supervised(_) | Liveness::Active(_)) {
                actual.told_alive = actual.told_alive.max(Some(seen.began));
            }
        }
        match &input {
            Input::Event(Event {
                change: Change::Mkdir | Change::Attach { .. },
                actor,
                path,
                time,
                ..
            }) if actor.uid == Uid::ROOT && *path != CgroupPath::root() => {
                let actual = &mut self.jobs[index_of(&SCHEDULERS.job_of(path).unwrap().key)];
                actual.told_alive = actual.told_alive.max(Some(*time));
            }
            Input::PlacementChecked(reports) => {
                for seen in reports {
                    self.jobs[index_of(&seen.job)]
                        .told_tasks
                        .extend(seen.tasks.iter().map(|task| task.process.id));
                }
            }
            Input::ControllerAnswered(ControllerAnswer { asked, query, verdicts, .. }) => {
                for (key, _) in
                    query.jobs.iter().filter(|(_, it)| verdicts[&it.id] == Verdict::Ended)
                {
                    let actual = &mut self.jobs[index_of(key)];
                    actual.told_ended = actual.told_ended.max(Some(*asked));
                }
            }
            Input::ReadForEpilogs(readings) => {
                for reading in readings {
                    self.jobs
                        .iter_mut()
                        .for_each(|actual| _ = actual.told_quiet.remove(&reading.call));
                    for left in &reading.cgroups {
                        self.jobs[index_of(&left.job.key)].told_quiet.insert(reading.call);
                    }
                }
            }
            _ => {}
        }
        self.model.apply(input, self.now);
    }
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn only_ended_jobs_are_acted_on_and_all_of_them_in_the_end(story in prop::collection::vec(step(), 0..250)) {
        let mut world = World::new();
        story.into_iter().for_each(|step| world.apply(step));
        (world.blind, world.controller_down, world.mom_down) = (false, false, false);
        world.run_normally(Duration::from_mins(100));

        let mut left = Vec::new();
        for (job, actual) in world.jobs.iter().enumerate().filter(|(_, actual)| actual.cgroups != [None; 2]) {
            let protected = actual.populated && actual.listed && matches!(key(job).scheduler.end, ProofOfEnd::Controller(_));
            prop_assert!(actual.supervisor.is_some() || protected, "job {job} was never cleaned up");
            prop_assert!(!(actual.escaped && actual.supervisor.is_some()), "job {job} was never repaired");
            left.push(key(job).name.to_string());
        }
        let mut believed: Vec<_> = world.model.report(world.now).jobs.into_iter().filter(|job| !job.cgroups.is_empty()).map(|job| job.id).collect();
        left.sort();
        believed.sort();
        prop_assert_eq!(believed, left);
        prop_assert!(world.callers.are_all_answered());
    }
}
