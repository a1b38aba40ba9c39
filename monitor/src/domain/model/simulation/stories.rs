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
    assert!(world.jobs[2].told_ended.is_none());

    world.apply(Step::LoseSupervisor(0));
    let mut answers = BTreeSet::new();
    for _ in 0..3600 {
        world.run_normally(Duration::from_secs(1));
        answers.extend(world.jobs[2].told_ended);
    }
    assert!((10..=20).contains(&answers.len()), "{} questions in an hour", answers.len());
    assert!(world.jobs[0].populated);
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
    let kill = (0..1000).find_map(|_| {
        [Step::Perform(0), Step::DeliverResult(0), Step::Pause(200)]
            .into_iter()
            .for_each(|step| world.apply(step));
        world.tasks.extract_if(.., |task| matches!(task, Task::Kill(_))).next()
    });
    let Some(Task::Kill(kill)) = kill else { panic!("no kill was planned") };
    (world, kill)
}

#[test]
fn an_inspection_from_before_a_kill_is_not_said_to_have_found_survivors() {
    let (mut world, kill) = world_with_a_planned_kill();
    world.tell(Input::Acted(vec![ActionResult::unchanged(kill, Outcome::Done)]));
    let evidence = &world.model.report(world.now).findings[0].evidence;
    assert!(evidence.contains("SIGKILL was sent to") && !evidence.contains("left"), "{evidence}");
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
