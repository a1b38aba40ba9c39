//! Runs the model against simulated processes that fork, move and outlive their jobs, while events
//! are lost, results come late, the kernel's map fills up and the controller is down.

mod devices;
mod epilogs;
mod purges;
mod takeover;
mod untraced;
mod users;

use super::*;
use crate::domain::action::{EndedJob, OrphanKill, OutsideKill, Purge};
use crate::domain::checkpoint::Checkpoint;
use crate::domain::controller::Scope;
use crate::domain::descent::{DescentEvent, JobInstance, Lineage, RestoredDescent, SavedDescent};
use crate::domain::devices::{DeviceInventory, Fence, FenceQuery, FenceReading, GpuMapping};
use crate::domain::epilog::{DescendantsLeft, UnseenJobs};
use crate::domain::leftovers::{FileCreator, Kept, LeftoverSummary};
use crate::domain::processes::{
    JobLocation, KernelLineages, Location, ProcessEntry, ProcessTable, RunningJob, Spared,
};
use crate::domain::proof::user_gone::check_user_is_gone;
use crate::domain::proof::user_jobs::PresentJobs;
use crate::domain::proof::victims;
use crate::domain::report::FindingKind;

const AFTER: Duration = Duration::from_mins(2);
const KEEP_FOR: Duration = Duration::from_mins(10);
const PROOF: Duration = Duration::from_secs(10);
const USERS: [Uid; 2] = [Uid(1000), Uid(1001)];

#[derive(Clone, Debug)]
enum Step {
    /// A supervisor starts a task, with no cgroup.
    Launch(usize),
    LoseSupervisor(usize),
    Cancel(usize),
    /// The controller lists the job, which has no step here.
    Allocate(usize),
    /// The scheduler ends the job and calls its epilog. In a slot, a new supervisor calls the hook.
    CallEpilog(usize),
    CallerExits(usize),
    LogIn(usize),
    Fork(usize),
    Exit(usize),
    ChangeUser(usize),
    MakeFile(usize),
    Join(usize, usize),
    Leave(usize),
    ToggleMapFull,
    ToggleController,
    /// The daemon is killed, and the next one takes over its probes.
    Crash,
    DeliverEvent,
    DropEvent,
    Perform(usize),
    DeliverResult(usize),
    RunNormally(u64),
    Pause(u64),
}

fn step() -> impl Strategy<Value = Step> {
    use self::Step::*;
    let (job, index) = (|| 0..JOBS, || 0..64_usize);
    prop_oneof![
           3 => job().prop_map(Launch),
           3 => job().prop_map(LoseSupervisor),
           3 => job().prop_map(Cancel),
           1 => job().prop_map(Allocate),
           3 => job().prop_map(CallEpilog),
           1 => index().prop_map(CallerExits),
           1 => (0..2_usize).prop_map(LogIn),
           3 => index().prop_map(Fork),
           2 => index().prop_map(Exit),
           1 => index().prop_map(ChangeUser),
           3 => index().prop_map(MakeFile),
           2 => (index(), job()).prop_map(|(process, job)| Join(process, job)),
           3 => index().prop_map(Leave),
           1 => prop_oneof![Just(ToggleMapFull), Just(ToggleController)],
           4 => Just(DeliverEvent),
           1 => Just(DropEvent),
    1 => Just(Crash),
           4 => index().prop_map(Perform),
           4 => index().prop_map(DeliverResult),
           4 => (1..150_u64).prop_map(RunNormally),
           2 => (1..70_000_u64).prop_map(Pause),
       ]
}

#[derive(Clone)]
struct SimulatedProcess {
    uid: Uid,
    /// The truth, which the model has to find out.
    descends_from: Option<usize>,
    in_job: Option<usize>,
    lineage: Option<Lineage>,
    holds: Vec<String>,
}

#[derive(Default)]
struct SimulatedJob {
    supervisor: Option<ProcessId>,
    /// When it last had one.
    lost: Option<Time>,
    first_lost: Option<Time>,
    listed: bool,
    unlisted: Option<Time>,
    is_requeued: bool,
    /// Whether it is a task of the one array, which is the first user's.
    is_in_array: bool,
    /// Whether another job has used one of its files.
    is_shared: bool,
}

pub struct World {
    model: Model,
    now: Time,
    serial: u32,
    jobs: [SimulatedJob; JOBS],
    processes: BTreeMap<ProcessId, SimulatedProcess>,
    /// The lineage that made each, and the job that really did.
    files: Vec<(Lineage, Option<usize>)>,
    /// The users of further jobs, which only the controller knows of.
    allocations: Vec<Uid>,
    /// The users of pending jobs that ask for this node.
    pending: Vec<Uid>,
    /// The users who have an entry in a scratch directory.
    scratch: BTreeSet<Uid>,
    /// The users of jobs that are completing, and whose epilogs have not called.
    completing: Vec<Uid>,
    saved: Vec<SavedDescent>,
    checkpoint: Option<Checkpoint>,
    /// Each event that a daemon has taken from `events`.
    journal: Vec<DescentEvent>,
    callers: Callers,
    hang: Hang,
    queries: Queries,
    devices: DeviceInventory,
    /// What each reading finds of these jobs' fences.
    fences: BTreeMap<JobKey, Fence>,
    mapping: GpuMapping,
    map_full: bool,
    controller_down: bool,
    /// The listing of the pending jobs fails.
    lists_no_pending_jobs: bool,
    /// When each of the answers that listed no job of the user was asked for, since the last other.
    told_unlisted: BTreeMap<Uid, Vec<Time>>,
    ever_unlisted: BTreeSet<Uid>,
    events: Vec<DescentEvent>,
    tasks: Vec<Task>,
    results: Vec<Input>,
}

fn has_controller(job: usize) -> bool {
    matches!(key(job).scheduler.end, ProofOfEnd::Controller(_))
}

impl World {
    fn new() -> Self {
        let mut model = super::World::new().model;
        let enforce = [Repair::KillOrphans, Repair::KillOutside, Repair::Purge].into();
        let now = Time(Duration::from_secs(1));
        model.reconfigure(
            Policy { outside_after: Some(AFTER), enforce, ..model.node.policy.clone() },
            now,
        );
        Self {
            model,
            now,
            serial: 0,
            jobs: Default::default(),
            processes: BTreeMap::new(),
            files: Vec::new(),
            allocations: Vec::new(),
            pending: Vec::new(),
            scratch: BTreeSet::new(),
            completing: Vec::new(),
            saved: Vec::new(),
            checkpoint: None,
            journal: Vec::new(),
            callers: Callers::default(),
            hang: Hang::default(),
            queries: Queries::default(),
            devices: DeviceInventory::default(),
            fences: BTreeMap::new(),
            mapping: Vec::new(),
            map_full: false,
            controller_down: false,
            lists_no_pending_jobs: false,
            told_unlisted: BTreeMap::new(),
            ever_unlisted: BTreeSet::new(),
            events: Vec::new(),
            tasks: Vec::new(),
            results: Vec::new(),
        }
    }

    fn keeping_nothing() -> Self {
        let mut world = Self::new();
        world.model.node.policy.leftovers.keep_for = Duration::ZERO;
        world
    }

    /// Each user has one job of each scheduler.
    fn user(&self, job: usize) -> Uid {
        USERS[if self.jobs[job].is_in_array { 0 } else { job / 2 }]
    }

    fn new_id(&mut self) -> ProcessId {
        self.serial += 1;
        ProcessId { pid: Pid(self.serial + 1), start_ticks: self.serial.into() }
    }

    fn start(&mut self, mut process: SimulatedProcess) {
        process.lineage.take_if(|_| self.map_full);
        let id = self.new_id();
        self.processes.insert(id, process);
    }

    fn pick(&self, index: usize) -> Option<ProcessId> {
        self.processes.keys().nth(index.checked_rem(self.processes.len())?).copied()
    }

    fn attach(&mut self, index: usize, job: Option<usize>) -> Option<()> {
        let (task, lineage) = (self.pick(index)?, Lineage(1 << 63 | self.new_id().start_ticks));
        let process = self.processes.get_mut(&task)?;
        let event = Event {
            change: Change::Attach { task, from: process.in_job.map(path) },
            hierarchy: HIERARCHIES[0],
            id: CgroupId(0),
            path: job.map_or_else(CgroupPath::root, path),
            time: self.now,
            actor: Actor { pid: Pid(2), uid: Uid::ROOT, comm: "mover".into() },
        };
        self.events.push(DescentEvent::Move { old: process.lineage, lineage, event });
        (process.in_job, process.descends_from) = (job, job.or(process.descends_from));
        process.lineage = (!self.map_full).then_some(lineage);
        Some(())
    }

    fn apply(&mut self, step: Step) {
        self.now = self.now + Duration::from_micros(10);
        match step {
            Step::Launch(job) => {
                let fresh = self.new_id();
                let lineage = Lineage(1 << 63 | fresh.start_ticks);
                let supervisor = *self.jobs[job].supervisor.get_or_insert(fresh);
                self.jobs[job].listed = true;
                self.events.push(DescentEvent::Launch {
                    lineage,
                    job: key(job),
                    supervisor,
                    time: self.now,
                });
                self.events.push(DescentEvent::Exec {
                    lineage,
                    user: self.user(job),
                    pid: Pid(0),
                    program: "task".into(),
                });
                let (uid, lineage) = (self.user(job), Some(lineage));
                self.start(SimulatedProcess {
                    uid,
                    descends_from: Some(job),
                    in_job: None,
                    lineage,
                    holds: Vec::new(),
                });
            }
            Step::LoseSupervisor(job) if self.jobs[job].supervisor.take().is_some() => {
                self.jobs[job].lost = Some(self.now);
                self.jobs[job].first_lost.get_or_insert(self.now);
            }
            Step::Cancel(job) if self.jobs[job].supervisor.is_none() && self.jobs[job].listed => {
                (self.jobs[job].listed, self.jobs[job].unlisted) = (false, Some(self.now));
            }
            Step::Allocate(job) if self.jobs[job].lost.is_none() => self.jobs[job].listed = true,
            Step::CallEpilog(job) if has_controller(job) => {
                self.go_on([Step::LoseSupervisor(job), Step::Cancel(job)]);
                let call = self.callers.call(job, None, self.now);
                self.tell(call);
            }
            Step::CallEpilog(job) => {
                self.apply(Step::LoseSupervisor(job));
                self.jobs[job].supervisor = Some(self.new_id());
                let call = self.callers.call(job, self.jobs[job].supervisor, self.now);
                self.tell(call);
            }
            Step::CallerExits(index) => self.callers.exit(index),
            Step::LogIn(user) => self.start(SimulatedProcess {
                uid: USERS[user],
                descends_from: None,
                in_job: None,
                lineage: None,
                holds: Vec::new(),
            }),
            Step::Fork(index) => {
                self.pick(index).inspect(|id| self.start(self.processes[id].clone()));
            }
            Step::Exit(index) => drop(self.pick(index).map(|id| self.processes.remove(&id))),
            Step::ChangeUser(index) => {
                self.pick(index).inspect(|id| self.processes.get_mut(id).unwrap().uid = Uid(2000));
            }
            Step::MakeFile(index) => {
                let creator = self.pick(index).map(|id| &self.processes[&id]);
                self.files.extend(creator.and_then(|one| Some((one.lineage?, one.descends_from))));
            }
            Step::Join(index, job) if self.jobs[job].supervisor.is_some() => {
                self.attach(index, Some(job));
            }
            Step::Leave(index) => drop(self.attach(index, None)),
            Step::ToggleMapFull => self.map_full ^= true,
            Step::ToggleController => self.controller_down ^= true,
            Step::DeliverEvent => {
                if let Some(event) = take(&mut self.events, 0) {
                    self.journal.push(event.clone());
                    self.tell(Input::Descent(event));
                    self.tell(Input::FeedRead(self.position()));
                }
            }
            Step::Crash => self.crash(),
            Step::DropEvent => drop(take(&mut self.events, 0)),
            Step::Perform(index) => {
                let result = take(&mut self.tasks, index).and_then(|task| self.perform(task));
                self.results.extend(result);
            }
            Step::DeliverResult(index) => {
                take(&mut self.results, index).into_iter().for_each(|input| self.tell(input));
            }
            Step::RunNormally(seconds) => self.run_normally(Duration::from_secs(seconds)),
            Step::Pause(milliseconds) => self.now = self.now + Duration::from_millis(milliseconds),
            Step::LoseSupervisor(_) | Step::Cancel(_) | Step::Allocate(_) | Step::Join(..) => {}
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

    fn run_normally(&mut self, span: Duration) {
        let (end, mut steps) = (self.now + span, 0);
        while self.now < end {
            steps += 1;
            assert!(steps < 1000 + span.as_secs() * 20, "the model spins");
            let step = match (self.events.len(), self.tasks.len(), self.results.len()) {
                (1.., _, _) => Step::DeliverEvent,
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

    /// The safety property. What has changed since the proof is for the executor's check to catch.
    fn check(&self, action: &Action) {
        match &action.operation {
            Operation::KillOrphans(OrphanKill { job, lineages }) => {
                let job = self.check_ended(action, job);
                let is_named =
                    |one: &&SimulatedProcess| one.lineage.is_some_and(|it| lineages.contains(&it));
                for process in self.processes.values().filter(is_named) {
                    assert_eq!(process.descends_from, Some(job), "the wrong owner");
                }
            }
            Operation::KillOutside(OutsideKill { user, .. }) => {
                let asked = &self.told_unlisted[user];
                assert!(asked[asked.len() - 1] >= asked[0] + AFTER, "too soon");
                assert!(self.now < asked[asked.len() - 1] + PROOF, "a stale answer");
            }
            Operation::Purge(Purge { job, creators }) => {
                let job = self.check_ended(action, job);
                for creator in creators.values() {
                    for (_, by) in self.files.iter().filter(|(by, _)| creator.lineages.contains(by))
                    {
                        let is_of_array = |job: usize| self.jobs[job].is_in_array;
                        let is_own = |by| by == job || is_of_array(by) && is_of_array(job);
                        assert!(by.is_some_and(is_own), "another job's file");
                    }
                    assert_eq!(creator.user, Some(self.user(job)));
                }
                let keep_for = self.model.node.policy.leftovers.keep_for;
                assert!(self.now >= self.jobs[job].first_lost.unwrap() + keep_for, "too soon");
                assert!(
                    action.epilog.is_none() || keep_for.is_zero(),
                    "an epilog shortened `keep_for`"
                );
            }
            Operation::PurgeScratch(purge) => self.check_user_purge(action, purge),
            _ => panic!("{action:?}"),
        }
    }

    /// Asserts what a kill of orphans and a purge both rest on, and gives the job's index.
    fn check_ended(&self, action: &Action, ended: &EndedJob) -> usize {
        let job = index_of(&ended.instance.job);
        assert_eq!(ended.user, self.user(job));
        assert!(self.jobs[job].lost.is_some(), "it never lost its supervisor");
        assert!(!has_controller(job) || self.jobs[job].unlisted.is_some(), "it was listed");
        assert!(ended.proof.check(self.now).is_ok());
        if let Some(epilog) = &action.epilog {
            self.callers.check(epilog, action, self.now);
            assert!(
                !has_controller(job) || self.ever_unlisted.contains(&ended.user),
                "the user was listed"
            );
        } else {
            assert!(ended.proof.check(self.now + PROOF).is_err());
            if has_controller(job) {
                let asked = self.told_unlisted[&ended.user].last().expect("the user was listed");
                assert!(self.now < *asked + PROOF, "a stale answer");
            }
        }
        job
    }

    fn supervisors(&self) -> Supervisors {
        let mut supervisors = Supervisors::default();
        for (job, actual) in self.jobs.iter().enumerate() {
            actual
                .supervisor
                .inspect(|&process| supervisors.add(key(job), Supervisor { process, title: None }));
        }
        supervisors
    }

    fn table(&self) -> ProcessTable {
        let entry = |id, process: &SimulatedProcess| ProcessEntry {
            process: Process {
                id,
                uid: process.uid,
                comm: String::new(),
                state: 'S',
                age_seconds: 1,
                wait_channel: None,
                exiting: false,
            },
            thread: id.pid,
            resident_bytes: 0,
            parent: None,
            location: Arc::new(Location {
                in_scope: true,
                job: process.in_job.map(|job| JobLocation {
                    key: key(job),
                    tree: None,
                    user: None,
                }),
                ..Location::default()
            }),
            lineage: process.lineage,
            supervises: None,
            spared: None,
            is_exempt: false,
            rootless: None,
            devices: process.holds.clone(),
        };
        let mut entries: Vec<_> = self.processes.iter().map(|(id, one)| entry(*id, one)).collect();
        let of_files = self.files.iter().map(|(lineage, _)| *lineage).collect();
        let (mut running, in_use) =
            (BTreeMap::new(), entries.iter().filter_map(|one| one.lineage).collect());
        for (job, &Supervisor { process, .. }) in self.supervisors().iter() {
            let root = SimulatedProcess {
                uid: Uid::ROOT,
                descends_from: None,
                in_job: None,
                lineage: None,
                holds: Vec::new(),
            };
            let (supervises, spared) = (Some(job.clone()), Some(Spared::SchedulerDaemon));
            entries.push(ProcessEntry { supervises, spared, ..entry(process, &root) });
            running.insert(
                job.clone(),
                RunningJob { id: job.name.to_string(), supervisor: Some(process) },
            );
        }
        ProcessTable {
            began: self.now,
            finished: self.now,
            entries,
            supervisors: self.supervisors(),
            running,
            users: BTreeMap::new(),
            kernel: Some(KernelLineages { in_use, of_files, ..KernelLineages::default() }),
            unreadable: 0,
            scripts: Vec::new(),
            devices: self.devices.clone(),
        }
    }

    /// `None` for a task that has nothing to do with processes, which is left unanswered.
    fn perform(&mut self, task: Task) -> Option<Input> {
        Some(match task {
            Task::Scan => Input::Scanned(Ok(Scan::new(self.now, self.model.roots().clone()))),
            Task::ReadSupervisors => Input::Supervisors(self.supervisors()),
            Task::ReadProcesses => Input::Processes(Ok(Box::new(self.table()))),
            Task::RecordDescent(record) => {
                for (entry, lineage) in record.seeds.into_iter().filter(|_| !self.map_full) {
                    let Some(process) = self.processes.get_mut(&entry.process.id) else { continue };
                    let in_job = entry.location.job.as_ref().map(|job| index_of(&job.key));
                    if (process.lineage, process.in_job) == (entry.lineage, in_job) {
                        process.lineage = Some(lineage);
                    }
                }
                self.checkpoint = record.checkpoint.or(self.checkpoint.take());
                record.saved.into_iter().for_each(|saved| self.saved = saved);
                Input::DescentRecorded
            }
            Task::AskController(query) => {
                let verdict = |job: usize, scope| match scope {
                    _ if self.jobs[job].listed => Verdict::Listed("RUNNING".to_owned()),
                    Scope::Here => Verdict::Ended,
                    Scope::PendingJobsOf(_) if self.lists_no_pending_jobs => {
                        Verdict::MayComeBack(TaskError::new("slow"))
                    }
                    _ if self.jobs[job].is_requeued => Verdict::Requeued,
                    Scope::PendingJobsOf(user) if self.pending.contains(&user) => Verdict::Awaited,
                    _ => Verdict::Ended,
                };
                let listed = (0..JOBS).filter(|&job| has_controller(job) && self.jobs[job].listed);
                let all: BTreeSet<_> =
                    listed.map(|job| self.user(job)).chain(self.allocations.clone()).collect();
                controller::answer(query, self.now, self.controller_down, verdict, || ListedUsers {
                    active: all.clone(),
                    all: all.iter().chain(&self.completing).copied().collect(),
                    pending: Some(self.pending_jobs()),
                    of_jobs: (0..self.jobs.len())
                        .filter(|_| self.callers.user.is_none())
                        .map(|job| ((key(job).scheduler.name, job.to_string()), USERS[job % 2]))
                        .chain(
                            self.completing
                                .iter()
                                .map(|&user| ((key(0).scheduler.name, "99".to_owned()), user)),
                        )
                        .collect(),
                })
            }
            Task::ReadFences { jobs, .. } => {
                let read = |job: FenceQuery| {
                    let fence = self.fences.get(&job.directory).cloned().unwrap_or(Fence::Absent);
                    FenceReading { run: job.run, fence, had_task: true }
                };
                Input::Fences(jobs.into_iter().map(read).collect())
            }
            Task::WriteGpuMapping(mapping) => {
                self.mapping = mapping;
                Input::GpuMappingWritten(Ok(()))
            }
            Task::SurveyUsers(query) => Input::UsersSurveyed(Ok(self.survey_users(&query))),
            Task::SurveyUsersForEpilogs(query) => {
                Input::UsersSurveyedForEpilogs(Ok(self.survey_users(&query)))
            }
            Task::EmptyBins { .. } => Input::BinsEmptied(Vec::new()),
            Task::SampleJobs(_) => Input::Sampled(Default::default()),
            Task::ReadLeftovers(jobs) => Input::Leftovers(Ok(self.survey(jobs))),
            Task::SurveyForEpilogs(jobs) => {
                let mut found = self.survey(jobs);
                found.retain(|(_, summary)| summary.count > 0);
                Input::SurveyedForEpilogs(Ok(found))
            }
            Task::ReadForEpilogs(queries) => Input::ReadForEpilogs(
                queries.into_iter().map(|query| self.read_for_epilog(query)).collect(),
            ),
            Task::ReadMemory { .. } => Input::Memory(Err(TaskError::new("none"))),
            Task::AnswerEpilogs(answers) => self.callers.on_answers(answers),
            Task::Act(actions) => {
                Input::Acted(actions.into_iter().map(|action| self.act(action)).collect())
            }
            _ => return None,
        })
    }

    fn survey(&self, jobs: Vec<(JobInstance, FileCreator)>) -> Vec<(JobInstance, LeftoverSummary)> {
        let read = |(instance, creator): (JobInstance, FileCreator)| {
            let count = self.files.iter().filter(|(by, _)| creator.lineages.contains(by)).count();
            let bytes = count as u64 * (100 << 20);
            let is_shared = self.jobs[index_of(&instance.job)].is_shared;
            let kept = creator.unseen.or(is_shared.then_some(Kept::Shared));
            let deletable = if kept.is_some() { 0 } else { count };
            (
                instance,
                LeftoverSummary { count, bytes, deletable, kept, ..LeftoverSummary::default() },
            )
        };
        jobs.into_iter().map(read).collect()
    }

    fn read_for_epilog(&self, query: EpilogQuery) -> EpilogReading {
        let (epilog, table) = (&query.epilog, self.table());
        let mut reading = EpilogReading::empty(epilog.call);
        for job in query.descendants {
            let JobInstance { job: key, supervisor } = &job.instance;
            if let Err(reason) = self.callers.check_no_life(
                Some(epilog),
                key,
                *supervisor,
                &table.supervisors,
                self.now,
            ) {
                reading.sign_of_life = Some(reason);
                continue;
            }
            let has_orphans = job
                .user
                .is_some_and(|user| !victims::orphans(&table, user, &job.lineages).is_empty());
            let unseen_jobs =
                if epilog.is_hook() { UnseenJobs::Impossible } else { UnseenJobs::AskController };
            if has_orphans || self.files.iter().any(|(by, _)| job.lineages.contains(by)) {
                reading.descendants.push(DescendantsLeft {
                    job,
                    has_orphans,
                    has_containers: false,
                    unseen_jobs,
                });
            }
        }
        reading
    }

    fn act(&mut self, action: Action) -> ActionResult {
        let outcome = self.try_to_act(&action).map_or_else(Outcome::from, |()| Outcome::Done);
        let effect = Effect { changed: outcome == Outcome::Done, ..Effect::default() };
        ActionResult { action, outcome, effect }
    }

    /// Makes the executor's last check, with the same proofs.
    fn try_to_act(&mut self, action: &Action) -> Result<(), Refusal> {
        let table = self.table();
        let jobs = PresentJobs::in_table(&table, &[Uid::ROOT].into());
        let check_ended = |job: &EndedJob, except| {
            let JobInstance { job: key, supervisor } = &job.instance;
            self.callers.check_no_life(
                action.epilog.as_deref(),
                key,
                *supervisor,
                &table.supervisors,
                self.now,
            )?;
            jobs.check_user_has_none(job.user, except, job.user_unlisted.into())?;
            job.proof.check(self.now)
        };
        let victims = match &action.operation {
            Operation::KillOrphans(OrphanKill { job, lineages }) => {
                check_ended(job, job.instance.unshared_key())?;
                victims::orphans(&table, job.user, lineages)
            }
            Operation::KillOutside(kill) => {
                jobs.check_user_has_none(kill.user, None, Some(kill.user_unlisted).into())?;
                victims::outsiders(&table, kill.user, &kill.processes)
            }
            Operation::Purge(Purge { job, creators }) => {
                check_ended(job, None)?;
                let lineages = creators.values().flat_map(|it| &it.lineages).copied().collect();
                if victims::has_descendant(&table, &lineages) {
                    return Err(Refusal::Kept(Kept::Descendant));
                }
                self.files.retain(|(by, _)| !lineages.contains(by));
                Vec::new()
            }
            Operation::PurgeScratch(purge) => {
                check_user_is_gone(purge, &table, &jobs)?;
                self.scratch.remove(&purge.user);
                Vec::new()
            }
            _ => panic!("{action:?}"),
        };
        victims.iter().for_each(|victim| _ = self.processes.remove(&victim.process.id));
        Ok(())
    }

    fn tell(&mut self, input: Input) {
        if let Input::ControllerAnswered(ControllerAnswer { asked, users: Some(users), .. }) =
            &input
        {
            for user in USERS.into_iter().chain([Uid(2000)]) {
                let times = self.told_unlisted.entry(user).or_default();
                if users.as_ref().is_ok_and(|users| !users.all.contains(&user)) {
                    times.push(*asked);
                    self.ever_unlisted.insert(user);
                } else {
                    times.clear();
                }
            }
        }
        self.model.apply(input, self.now);
    }

    fn after(story: impl IntoIterator<Item = Step>) -> Self {
        let mut world = Self::new();
        world.go_on(story);
        world
    }

    fn go_on(&mut self, story: impl IntoIterator<Item = Step>) {
        story.into_iter().for_each(|step| self.apply(step));
    }

    /// Runs until such a task is planned, and holds it back.
    fn run_until(&mut self, is_wanted: impl Fn(&Task) -> bool) -> Task {
        let steps = [Step::DeliverEvent, Step::Perform(0), Step::DeliverResult(0), Step::Pause(10)];
        let task = steps.iter().cycle().take(4000).find_map(|step| {
            self.apply(step.clone());
            self.tasks.extract_if(.., |task| is_wanted(task)).next()
        });
        task.expect("no such task was planned")
    }

    /// Why the model would keep the files of the one job that has some.
    fn kept(&self) -> Option<Kept> {
        let has_files =
            |creator: &FileCreator| self.files.iter().any(|(by, _)| creator.lineages.contains(by));
        let job =
            self.model.creators(self.now).into_iter().find(|job| has_files(&job.creator)).unwrap();
        job.creator.unseen.or(job.waits_for)
    }

    fn findings(&self) -> Vec<String> {
        let findings =
            self.model.report(self.now).findings.into_iter().filter(|one| !one.provisional);
        findings.map(|finding| format!("{} {}", finding.kind.name(), finding.subject())).collect()
    }
}

impl super::hangs::Story for World {
    fn begin() -> Self {
        let mut world = Self::keeping_nothing().with_gpus();
        world.fence(0, &[0]);
        world.fence(2, &[1]);
        world.model.node.policy.enforce.insert(Repair::PurgeScratch);
        world.callers.user = Some(USERS[1]);
        world.apply(Step::RunNormally(1));
        world
    }

    fn tell_once(&mut self) {
        use self::Step::*;
        self.scratch.insert(USERS[1]);
        self.go_on([
            Launch(0),
            DropEvent,
            MakeFile(0),
            RunNormally(5),
            Launch(2),
            MakeFile(1),
            RunNormally(5),
        ]);
        self.go_on([CallEpilog(2), RunNormally(5), LoseSupervisor(0), Cancel(0), RunNormally(700)]);
    }

    fn hang(&mut self) -> &mut Hang {
        &mut self.hang
    }

    fn model(&self) -> &Model {
        &self.model
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn no_process_is_killed_for_the_wrong_owner_and_a_running_jobs_never(story in prop::collection::vec(step(), 0..120), keeps_files: bool) {
        let mut world = if keeps_files { World::new() } else { World::keeping_nothing() };
        world.go_on(story);
        (world.map_full, world.controller_down) = (false, false);
        world.run_normally(Duration::from_secs(30));
        let is_alive = |job: usize| world.jobs[job].supervisor.is_some();
        let of_running_jobs = world.processes.iter().filter(|(_, process)| {
            process.descends_from.is_some_and(|job| is_alive(job) && process.uid == world.user(job) && has_controller(job))
        });
        let of_running_jobs: Vec<_> = of_running_jobs.map(|(id, _)| *id).collect();
        world.run_normally(Duration::from_mins(30));
        prop_assert!(of_running_jobs.iter().all(|id| world.processes.contains_key(id)));
        prop_assert!(world.callers.are_all_answered());
    }
}

#[test]
fn an_orphan_dies_a_grace_period_after_its_job_and_only_on_the_controllers_word() {
    use self::Step::*;
    let mut world = World::after([Launch(0), RunNormally(5), LoseSupervisor(0), RunNormally(600)]);
    assert_eq!((world.processes.len(), world.findings()), (1, vec![]));
    [ToggleController, Cancel(0), RunNormally(600)].into_iter().for_each(|step| world.apply(step));
    assert_eq!((world.processes.len(), world.findings()), (1, vec![]));
    assert_eq!(world.model.report(world.now).findings[0].subject(), "slurm job 0");
    [ToggleController, RunNormally(300)].into_iter().for_each(|step| world.apply(step));
    assert_eq!((world.processes.len(), world.findings()), (0, vec![]));

    for job in [0, 1] {
        let mut world =
            World::after([Launch(job), RunNormally(5), LoseSupervisor(job), Cancel(job)]);
        world.run_normally(GRACE - Duration::from_secs(1));
        assert_eq!(world.processes.len(), 1);
        world.run_normally(Duration::from_secs(10));
        assert_eq!(world.processes.len(), 0);
    }
}

#[test]
fn orphans_and_device_holders_drain_nothing_if_the_site_has_exempted_them_all() {
    use self::Step::*;
    let mut world = World::after([Launch(0), Fork(0), RunNormally(5)]);
    let critical = [FindingKind::Orphan, FindingKind::DeviceHeld].into();
    let mut policy = Policy { critical, ..world.model.node.policy.clone() };
    policy.daemon.as_mut().unwrap().budgets.insert(Repair::KillOrphans, 0);
    world.model.reconfigure(policy, world.now);
    [LoseSupervisor(0), Cancel(0)].into_iter().for_each(|step| world.apply(step));
    world.run_normally(GRACE * 2);
    for (exempt, is_critical) in [(0, true), (1, true), (2, false)] {
        let Some(Input::Processes(Ok(mut table))) = world.perform(Task::ReadProcesses) else {
            panic!()
        };
        assert_eq!(table.entries.len(), 2);
        for (index, entry) in table.entries.iter_mut().enumerate() {
            entry.devices = vec!["/dev/nvidia0".to_owned()];
            entry.is_exempt = index < exempt;
        }
        world.model.apply(Input::Processes(Ok(table)), world.now);
        let findings = world.model.report(world.now).findings;
        assert_eq!(
            Vec::from_iter(findings.iter().map(|finding| (finding.kind, finding.critical))),
            [(FindingKind::Orphan, is_critical), (FindingKind::DeviceHeld, is_critical)]
        );
    }
}

#[test]
fn descent_ends_where_a_process_joins_another_job_even_if_that_event_is_lost() {
    use self::Step::*;
    for delivery in [DeliverEvent, DropEvent] {
        let start = [Launch(0), Launch(2), RunNormally(5), Join(0, 2), delivery, Leave(0)];
        let end = [LoseSupervisor(0), Cancel(0), RunNormally(100)];
        let world = World::after(start.into_iter().chain(end));
        assert_eq!(world.processes.len(), 2);
    }
}

#[test]
fn a_user_with_no_job_is_ended_after_the_time_and_one_with_an_allocation_is_not() {
    use self::Step::*;
    let mut world = World::after([LogIn(0), LogIn(1), Allocate(2), RunNormally(170)]);
    assert_eq!(
        (world.processes.len(), world.findings()),
        (2, vec!["outside_job user 1000".into()])
    );
    world.run_normally(Duration::from_secs(30));
    assert_eq!(Vec::from_iter(world.processes.values().map(|one| one.uid)), [USERS[1]]);
    world.run_normally(Duration::from_hours(1));
    assert_eq!((world.processes.len(), world.findings()), (1, vec![]));
}

#[test]
fn a_job_that_may_be_any_users_keeps_every_user_alive() {
    use self::Step::*;
    let world = World::after([Launch(1), DropEvent, DropEvent, RunNormally(3600)]);
    assert_eq!(world.processes.len(), 1);
}

#[test]
fn orphans_wait_while_their_user_has_a_job_or_an_allocation_and_their_finding_says_so() {
    use self::Step::*;
    let orphaned = |job| [Launch(job), RunNormally(5), LoseSupervisor(job), Cancel(job)];
    let advice = |world: &World| world.model.report(world.now).findings.remove(0).advice;
    let mut world = World::after(orphaned(0).into_iter().chain([Launch(1), RunNormally(3600)]));
    assert_eq!(world.processes.len(), 2);
    assert!(advice(&world).ends_with("is the same user's"), "{}", advice(&world));
    world.go_on([Exit(1), LoseSupervisor(1), RunNormally(80)]);
    assert_eq!(world.processes.len(), 0);

    let mut world = World::after(orphaned(0));
    world.allocations.push(world.user(0));
    world.run_normally(Duration::from_hours(1));
    assert!(advice(&world).ends_with("the controller lists a job of the same user"));
    world.allocations.clear();
    world.run_normally(Duration::from_mins(10));
    assert_eq!(world.processes.len(), 0);
}
