//! Particular courses of events, and what the model must make of each.

use super::*;

#[test]
fn a_users_mkdir_does_not_put_removal_off_and_the_schedulers_does() {
    for (uid, removed) in [(Uid(1000), true), (Uid::ROOT, false)] {
        let mut world = World::new();
        let story = [
            Step::Launch(0),
            Step::MakeCgroup(0, 0),
            Step::LoseSupervisor(0),
            Step::RunNormally(40),
        ];
        story.into_iter().for_each(|step| world.apply(step));
        world.emit(0, 0, Change::Mkdir, uid);
        world.run_normally(Duration::from_secs(25));
        assert_eq!(world.jobs[0].cgroups[0].is_none(), removed);
    }
}

#[test]
fn the_controller_is_asked_only_about_strays_and_ever_less_often() {
    let mut world = World::new();
    let story = [Step::Launch(0), Step::MakeCgroup(0, 0), Step::Attach(0), Step::RunNormally(600)];
    story.into_iter().for_each(|step| world.apply(step));
    assert_eq!(world.queries.count(), 0);

    world.apply(Step::LoseSupervisor(0));
    world.run_normally(Duration::from_hours(1));
    let queries = world.queries.count();
    assert!((10..=20).contains(&queries), "{queries} questions in an hour");
    assert!(world.jobs[0].populated);
}

#[test]
fn a_leak_goes_while_a_huge_job_is_still_being_inspected_or_removed() {
    let inspection = |task: &Task| matches!(task, Task::InspectHuge(_));
    for is_slow in [inspection, |task: &Task| acts_by(task, Repair::Remove)] {
        let mut world = World::new();
        let leak = |job| [Step::Launch(job), Step::MakeCgroup(job, 0), Step::LoseSupervisor(job)];
        world.run_normally(Duration::from_secs(1));
        leak(0).into_iter().chain([Step::Grow(0)]).for_each(|step| world.apply(step));
        let slow = world.run_until(is_slow);
        leak(2).into_iter().for_each(|step| world.apply(step));
        world.run_normally(GRACE + Duration::from_secs(1));
        assert_eq!([0, 2].map(|job| world.jobs[job].cgroups[0].is_some()), [true, false]);

        world.tasks.push(slow);
        world.run_normally(GRACE + Duration::from_secs(1));
        assert_eq!(world.jobs[0].cgroups, [None; 2]);
    }
}

impl World {
    /// Takes the first such task away, so that it stays under way.
    pub(super) fn run_until(&mut self, is_wanted: impl Fn(&Task) -> bool) -> Task {
        let event = Step::DeliverEvent { index: 0, again: false };
        let steps = [event, Step::Perform(0), Step::DeliverResult(0), Step::Pause(200)];
        let task = steps.iter().cycle().take(4000).find_map(|step| {
            self.apply(step.clone());
            self.tasks.extract_if(.., |task| is_wanted(task)).next()
        });
        task.expect("no such task was planned")
    }
}

fn world_with_a_planned_kill() -> (World, Action) {
    let mut world = World::new();
    let story = [
        Step::Launch(1),
        Step::MakeCgroup(1, 0),
        Step::Attach(1),
        Step::RunNormally(1),
        Step::LoseSupervisor(1),
    ];
    story.into_iter().for_each(|step| world.apply(step));
    let Task::Act(mut kills) = world.run_until(|task| acts_by(task, Repair::Kill)) else {
        panic!()
    };
    (world, kills.remove(0))
}

#[test]
fn an_inspection_from_before_a_kill_is_not_said_to_have_found_survivors() {
    let (mut world, kill) = world_with_a_planned_kill();
    world.tell(Input::Acted(vec![ActionResult::unchanged(kill, Outcome::Done)]));
    let evidence = &world.model.report(world.now).findings[0].evidence;
    assert!(evidence.contains("SIGKILL was sent to") && !evidence.contains("left"), "{evidence}");
}

#[test]
fn a_kill_that_was_refused_waits_for_its_retry_though_the_job_was_inspected_meanwhile() {
    let (mut world, kill) = world_with_a_planned_kill();
    let snapshots = vec![world.snapshot(1)];
    world.tell(Input::Inspected(Inspection { snapshots, huge: Vec::new() }));
    let refusal = Refusal::CannotSignal.into();
    world.tell(Input::Acted(vec![ActionResult::unchanged(kill, refusal)]));
    assert!(!world.model.plan(world.now).iter().any(|task| acts_by(task, Repair::Kill)));
}

#[test]
fn a_dry_run_of_a_kill_does_not_stand_in_for_the_removal() {
    let (mut world, kill) = world_with_a_planned_kill();
    world.apply(Step::ProcessesExit(1));
    world.run_normally(Duration::from_secs(5));
    world.tell(Input::Acted(vec![ActionResult::unchanged(kill, Outcome::DryRun)]));
    world.run_normally(Duration::from_secs(5));
    assert_eq!(world.jobs[1].cgroups, [None; 2]);
}

fn world_with_an_unreadable_job() -> World {
    let mut world = World::new();
    world.run_normally(Duration::from_secs(1));
    world.unreadable = true;
    world.apply(Step::Launch(0));
    world.apply(Step::MakeCgroup(0, 0));
    world
}

#[test]
fn a_running_job_that_cannot_be_read_is_tried_ever_less_often() {
    let mut world = world_with_an_unreadable_job();
    world.run_normally(Duration::from_mins(1));
    assert!((3..=25).contains(&world.looks), "{} looks in a minute", world.looks);
}

#[test]
fn a_short_fault_puts_a_removal_off_only_for_as_long() {
    let mut world = world_with_an_unreadable_job();
    world.apply(Step::LoseSupervisor(0));
    world.run_normally(Duration::from_secs(1));
    world.unreadable = false;
    world.run_normally(GRACE + Duration::from_secs(3));
    assert_eq!(world.jobs[0].cgroups, [None; 2]);
}

#[test]
fn a_scan_that_finds_a_new_hierarchy_is_followed_by_another() {
    for (hierarchies, scans_again) in [(&[1, 2][..], false), (&[1, 2, 3], true)] {
        let mut world = World::new();
        world.apply(Step::Pause(0));
        let roots = hierarchies.iter().map(|&id| root(HierarchyId(id))).collect();
        world.tell(Input::Scanned(Ok(Scan::new(world.now, Arc::new(Roots::new(roots))))));
        let tasks = world.model.plan(world.now + Duration::from_secs(2));
        assert_eq!(tasks.iter().any(|task| matches!(task, Task::Scan)), scans_again);
    }
}

#[test]
fn the_processes_are_read_once_a_job_has_lost_its_cgroups_though_its_supervisor_lives_on() {
    let mut world = World::new();
    [Step::Launch(0), Step::MakeCgroup(0, 0), Step::RunNormally(5)]
        .into_iter()
        .for_each(|step| world.apply(step));
    let ended = world.now;
    world.remove(0);
    world.run_until(|task| matches!(task, Task::ReadProcesses));
    assert!(world.now.since(ended) < Duration::from_secs(5));
}
