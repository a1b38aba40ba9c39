//! What an epilog has done to its job's orphans and files, and what it is told.

use super::Step::*;
use super::*;
use crate::domain::history::JobDetails;

/// The job runs, and has a process that will outlive it and a file.
fn work(job: usize) -> [Step; 3] {
    [Launch(job), MakeFile(job / 2), RunNormally(5)]
}

fn said(world: &World) -> Vec<String> {
    world
        .callers
        .last_answer()
        .iter()
        .map(|line| line.split([':', ',']).next().unwrap().to_owned())
        .collect()
}

#[test]
fn an_epilog_kills_orphans_at_once_and_purges_only_with_no_keep_for() {
    let world = World::after(work(0).into_iter().chain([CallEpilog(0), RunNormally(1)]));
    assert_eq!(said(&world), ["killed the orphans of slurm job 0"]);
    assert_eq!((world.processes.len(), world.files.len()), (0, 1));

    let mut world = World::keeping_nothing();
    world.go_on(work(0).into_iter().chain([CallEpilog(0), RunNormally(1)]));
    assert_eq!(
        said(&world),
        ["killed the orphans of slurm job 0", "purged the memory of slurm job 0"]
    );
    assert_eq!((world.processes.len(), world.files.len()), (0, 0));
}

#[test]
fn an_allocation_with_no_step_or_a_controller_that_is_down_leaves_both_to_the_daemon() {
    for is_down in [false, true] {
        let mut world = World::keeping_nothing();
        world.allocations.extend((!is_down).then_some(USERS[0]));
        world.controller_down = is_down;
        world.go_on(work(0).into_iter().chain([CallEpilog(0), RunNormally(1)]));
        assert_eq!(
            said(&world),
            ["left its orphans to the daemon", "left its files to the daemon"]
        );
        assert_eq!((world.processes.len(), world.files.len()), (1, 1));
    }
}

#[test]
fn a_users_other_job_keeps_orphans_and_files_and_fails_no_epilog() {
    let mut world = World::keeping_nothing();
    world.go_on(work(0).into_iter().chain([Launch(1), Join(1, 1), CallEpilog(0), RunNormally(1)]));
    assert_eq!(
        said(&world),
        ["did not kill the orphans of slurm job 0", "did not purge the memory of slurm job 0"]
    );
    assert_eq!((world.processes.len(), world.files.len()), (2, 1));
}

#[test]
fn an_epilog_leaves_the_files_of_an_array_to_the_daemon() {
    let mut world = World::keeping_nothing();
    for task in [0, 2] {
        world.jobs[task].is_in_array = true;
        world.go_on([Launch(task), MakeFile(0), Exit(0), RunNormally(5)]);
        let details = JobDetails { array_id: Some(format!("9_{task}")), ..JobDetails::default() };
        world.tell(Input::Details(vec![(key(task), details, true)]));
    }
    world.go_on([LoseSupervisor(2), Cancel(2), CallEpilog(0), RunNormally(1)]);
    assert_eq!(
        (said(&world), world.files.len()),
        (vec!["left its files to the daemon".to_owned()], 2)
    );
    world.run_normally(GRACE * 2);
    assert_eq!(world.files.len(), 0);
}

#[test]
fn one_query_serves_all_the_epilogs_that_wait_for_it() {
    let mut world = World::keeping_nothing();
    world.go_on(work(0).into_iter().chain(work(2)));
    world.go_on([LoseSupervisor(0), Cancel(0), LoseSupervisor(2), Cancel(2)]);
    for job in [0, 2] {
        let call = world.callers.call(job, None, world.now);
        world.tell(call);
    }
    world.run_normally(Duration::from_secs(1));
    assert_eq!((world.processes.len(), world.files.len()), (0, 0));
    assert_eq!(world.told_unlisted[&USERS[0]].len(), 1);
}

#[test]
fn one_query_serves_every_planner_that_waits_for_it() {
    let mut world = World::keeping_nothing();
    world.model.node.policy.daemon.as_mut().unwrap().budgets.insert(Repair::KillOrphans, 2);
    world.go_on(work(0).into_iter().chain(work(2)));
    world.go_on([LoseSupervisor(0), Cancel(0), LoseSupervisor(2), Cancel(2), RunNormally(75)]);
    assert_eq!((world.processes.len(), world.queries.count()), (0, 1));
}

/// Runs until the controller of job 0's scheduler is asked, and holds that task back.
fn until_asked(world: &mut World) -> Task {
    world.run_until(
        |task| matches!(task, Task::AskController(query) if query.scheduler == key(0).scheduler),
    )
}

#[test]
fn a_controller_that_is_slow_or_never_answers_fails_no_epilog() {
    for answers in [false, true] {
        let mut world = World::keeping_nothing();
        world.go_on(work(0).into_iter().chain([CallEpilog(0)]));
        for _ in 0..if answers { 2 } else { 0 } {
            let query = until_asked(&mut world);
            let answer = world.perform(query).unwrap();
            world.apply(Pause(11_000));
            world.tell(answer);
        }
        if !answers {
            until_asked(&mut world);
        }
        world.apply(RunNormally(if answers { 1 } else { 30 }));
        assert_eq!(
            said(&world),
            ["left its orphans to the daemon", "left its files to the daemon"]
        );
        assert_eq!((world.processes.len(), world.files.len()), (1, 1));
    }
}

#[test]
fn a_purge_that_has_had_to_wait_asks_about_the_user_again() {
    let mut world = World::keeping_nothing();
    world.go_on(work(0).into_iter().chain([CallEpilog(0)]));
    let Task::Act(mut purges) = world.run_until(|task| acts_by(task, Repair::Purge)) else {
        panic!()
    };
    world.apply(Pause(11_000));
    world.allocations.push(USERS[0]);
    let busy = crate::domain::outcome::Busy::SlowProc.into();
    world.tell(Input::Acted(vec![ActionResult::unchanged(purges.remove(0), busy)]));
    world.apply(RunNormally(2));
    assert_eq!(said(&world), ["killed the orphans of slurm job 0", "left its files to the daemon"]);
    assert_eq!(world.files.len(), 1);
}

#[test]
fn a_listing_of_the_pending_jobs_that_fails_keeps_the_files_and_not_the_orphans() {
    let mut world = World::after(work(0).into_iter().chain([LoseSupervisor(0), RunNormally(75)]));
    world.lists_no_pending_jobs = true;
    world.go_on([Cancel(0), RunNormally(3600)]);
    assert_eq!((world.processes.len(), world.files.len()), (0, 1));
}
