//! Hangs each kind of task in turn. It must be reported, and the other kinds must go on.

use strum::IntoEnumIterator;

use super::Step::*;
use super::*;
use crate::domain::blindness::Blindness;
use crate::domain::history::Watch;
use crate::domain::memory::Census;
use crate::domain::model::task::TaskKind;
use crate::domain::outcome::Failure;

/// Holds back the next task of one kind for ever, and notes which kinds are started.
#[derive(Default)]
pub struct Hang {
    wanted: Option<TaskKind>,
    started: BTreeSet<TaskKind>,
}

impl Hang {
    /// Gives the task back unless it hangs.
    pub fn on_task(&mut self, task: Task, model: &mut Model, now: Time) -> Option<Task> {
        self.started.insert((&task).into());
        if self.wanted.take_if(|kind| *kind == (&task).into()).is_none() {
            return Some(task);
        }
        model.on_started(&task, now);
        None
    }
}

/// A simulated node with a story that can be told again and again.
pub trait Story {
    fn begin() -> Self;
    fn tell_once(&mut self);
    fn hang(&mut self) -> &mut Hang;
    fn model(&self) -> &Model;
}

/// For each kind of task in the story, the other kinds that stop while one hangs.
fn kinds_that_wait<S: Story>() -> BTreeMap<TaskKind, Vec<TaskKind>> {
    let run = |wanted: Option<TaskKind>| {
        println!("{wanted:?} hangs");
        let mut world = S::begin();
        world.hang().wanted = wanted;
        world.tell_once();
        assert_eq!(std::mem::take(world.hang()).wanted, None, "it never came");
        world.tell_once();
        let overdue = world
            .model()
            .unchecked()
            .iter()
            .filter(|entry| Blindness::Overdue.is_cause_of(entry))
            .count();
        assert_eq!(overdue, usize::from(wanted.is_some()), "{wanted:?}");
        let is_vital =
            matches!(wanted, Some(TaskKind::Scan | TaskKind::Inspect | TaskKind::ReadSupervisors));
        assert_eq!(world.model().is_stalled(), is_vital, "{wanted:?}");
        std::mem::take(&mut world.hang().started)
    };
    let usual = run(None);
    let stopped_by = |&kind: &TaskKind| {
        let started = run(Some(kind));
        (kind, Vec::from_iter(usual.difference(&started).copied().filter(|&other| other != kind)))
    };
    usual.iter().map(stopped_by).collect()
}

impl Story for World {
    fn begin() -> Self {
        let mut world = World::new();
        world.model.node.policy.usage = Some(UsagePolicy { interval: GRACE, max_jobs: 9 });
        let watch = Watch {
            since: world.now,
            uptime: world.now.0,
            nanoseconds_per_tick: 1,
            sees_oom_kills: true,
        };
        world.model.record_history(watch);
        world.apply(RunNormally(1));
        world.tell(memory::reading(50, 0, Ok(Census::default())));
        world
    }

    fn tell_once(&mut self) {
        for job in [0, 2, 3] {
            self.go_on([Launch(job), MakeCgroup(job, 0), MakeCgroup(job, 1), Attach(job)]);
        }
        self.set_budget(Repair::Reattach, 0);
        self.go_on([Grow(3), RunNormally(30), Escape(2), RunNormally(90)]);
        self.go_on([
            LoseSupervisor(0),
            CallEpilog(0),
            LoseSupervisor(2),
            Cancel(2),
            EndCleanly(3),
            RunNormally(700),
        ]);
    }

    fn hang(&mut self) -> &mut Hang {
        &mut self.hang
    }

    fn model(&self) -> &Model {
        &self.model
    }
}

#[test]
fn a_task_that_hangs_is_reported_and_holds_up_only_what_needs_its_result() {
    let stories = [kinds_that_wait::<World>(), kinds_that_wait::<processes::World>()];
    for (&hung, stopped) in stories.iter().flatten() {
        assert!(
            stopped.iter().all(|kind| needs_result_of(hung).contains(kind)),
            "{hung:?} stops {stopped:?}"
        );
    }
    let is_hung = |kind: &TaskKind| stories.iter().any(|story| story.contains_key(kind));
    assert_eq!(TaskKind::iter().find(|kind| !is_hung(kind)), None);
}

/// The kinds of task that follow from this one's result, or that take turns with it.
fn needs_result_of(kind: TaskKind) -> &'static [TaskKind] {
    use TaskKind::*;
    match kind {
        AskController => &[Act, SurveyForEpilogs, SurveyUsersForEpilogs, EmptyBins],
        Inspect | ReadSupervisors => &[
            Inspect,
            ReadSupervisors,
            InspectHuge,
            AskController,
            CheckPlacement,
            ReadDetails,
            SampleJobs,
            ReadFences,
            WriteGpuMapping,
        ],
        ReadForEpilogs => &[SurveyForEpilogs, SurveyUsersForEpilogs],
        // The supervisors are polled only while a job is known, and these jobs have no cgroup.
        ReadProcesses | RecordDescent => &[
            ReadProcesses,
            RecordDescent,
            ReadLeftovers,
            SurveyUsers,
            EmptyBins,
            ReadSupervisors,
            ReadFences,
            WriteGpuMapping,
        ],
        SurveyForEpilogs => &[SurveyUsersForEpilogs],
        ReadFences => &[WriteGpuMapping],
        SurveyUsers | SurveyUsersForEpilogs => &[EmptyBins],
        ReadMemory | CountMemory => &[ReadMemory, CountMemory],
        _ => &[],
    }
}

#[test]
fn a_task_is_overdue_only_until_it_returns_and_epilogs_are_told() {
    let mut world = World::new();
    let census = world.run_until(|task| matches!(task, Task::ReadMemory { .. }));
    let id = world.model.on_started(&census, world.now);
    world.apply(RunNormally(59));
    assert_eq!(world.model.warnings(), [""; 0]);
    world.go_on([RunNormally(2), CallEpilog(0), RunNormally(1)]);
    let report = world.callers.calls[0].answer.as_ref().unwrap().as_ref().unwrap();
    assert_eq!(report.warnings, ["overdue: the census of memory cgroups has not ended after 1m"]);
    assert!(report.is_empty());
    world.model.on_returned(id);
    assert_eq!(world.model.warnings(), [""; 0]);
}

#[test]
fn a_repair_that_cannot_work_is_a_warning_only_where_it_is_enforced() {
    let mut world = World::new();
    world.model.node.policy.daemon.as_mut().unwrap().lacks =
        [(Repair::Purge, "of this".to_owned())].into();
    assert_eq!(world.model.warnings(), [""; 0]);
    world.model.node.policy.enforce = [Repair::Purge].into();
    assert_eq!(world.model.warnings(), ["enforce: `purge` cannot work, since of this"]);

    world.model.node.policy.enforce = [Repair::Remove].into();
    world.go_on([Launch(0), MakeCgroup(0, 0), LoseSupervisor(0)]);
    let Task::Act(mut removals) = world.run_until(|task| acts_by(task, Repair::Remove)) else {
        panic!()
    };
    let failure = Outcome::failed(Failure::WRITE_AUDIT_LOG, "here", "the disk is full");
    world.tell(Input::Acted(vec![ActionResult::unchanged(removals.remove(0), failure)]));
    assert!(world.model.warnings()[0].starts_with("enforce: no repair can work"));
    world.apply(RunNormally(300));
    assert_eq!(world.model.warnings(), [""; 0]);
}
