//! Particular courses of events, and what the model must make of each.

use super::*;

#[test]
fn a_users_mkdir_does_not_put_removal_off_and_the_schedulers_does() {
    for (uid, removed) in [(Uid(1000), true), (Uid::ROOT, false)] {
        let mut world = World::new();
        let story = [
            Happening::Launch(0),
            Happening::MakeCgroup(0, 0),
            Happening::LoseSupervisor(0),
            Happening::Calm(40),
        ];
        story.into_iter().for_each(|happening| world.happen(happening));
        world.emit(0, 0, Change::Mkdir, uid);
        world.calm(Duration::from_secs(25));
        assert_eq!(world.jobs[0].cgroups[0].is_none(), removed);
    }
}

#[test]
fn the_controller_is_asked_only_about_strays_and_ever_less_often() {
    let mut world = World::new();
    let story = [
        Happening::Launch(0),
        Happening::MakeCgroup(0, 0),
        Happening::Attach(0),
        Happening::Calm(600),
    ];
    story.into_iter().for_each(|happening| world.happen(happening));
    assert!(world.jobs[2].told_ended.is_none());

    world.happen(Happening::LoseSupervisor(0));
    let mut answers = BTreeSet::new();
    for _ in 0..3600 {
        world.calm(Duration::from_secs(1));
        answers.extend(world.jobs[2].told_ended);
    }
    assert!((10..=20).contains(&answers.len()), "{} questions in an hour", answers.len());
    assert!(world.jobs[0].populated);
}

#[test]
fn a_dry_run_of_a_kill_does_not_stand_in_for_the_removal() {
    let mut world = World::new();
    let story = [
        Happening::Launch(1),
        Happening::MakeCgroup(1, 0),
        Happening::Attach(1),
        Happening::Calm(1),
        Happening::LoseSupervisor(1),
    ];
    story.into_iter().for_each(|happening| world.happen(happening));
    let kill = (0..1000).find_map(|_| {
        [Happening::Perform(0), Happening::DeliverResult(0), Happening::Pause(200)]
            .into_iter()
            .for_each(|happening| world.happen(happening));
        world.tasks.extract_if(.., |task| matches!(task, Task::Kill(_))).next()
    });
    let Some(Task::Kill(kill)) = kill else { panic!("no kill was planned") };
    world.happen(Happening::ProcessesExit(1));
    world.calm(Duration::from_secs(5));
    world.tell(Input::Acted(vec![ActionResult::unchanged(kill, Outcome::DryRun)]));
    world.calm(Duration::from_secs(5));
    assert_eq!(world.jobs[1].cgroups, [None; 2]);
}

fn world_with_an_unreadable_job() -> World {
    let mut world = World::new();
    world.calm(Duration::from_secs(1));
    world.unreadable = true;
    world.happen(Happening::Launch(0));
    world.happen(Happening::MakeCgroup(0, 0));
    world
}

#[test]
fn a_running_job_that_cannot_be_read_is_tried_ever_less_often() {
    let mut world = world_with_an_unreadable_job();
    world.calm(Duration::from_mins(1));
    assert!((3..=25).contains(&world.looks), "{} looks in a minute", world.looks);
}

#[test]
fn a_short_fault_puts_a_removal_off_only_for_as_long() {
    let mut world = world_with_an_unreadable_job();
    world.happen(Happening::LoseSupervisor(0));
    world.calm(Duration::from_secs(1));
    world.unreadable = false;
    world.calm(GRACE + Duration::from_secs(3));
    assert_eq!(world.jobs[0].cgroups, [None; 2]);
}
