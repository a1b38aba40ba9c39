//! When the files that simulated jobs leave go, and why they stay.

use super::Step::*;
use super::*;
use crate::domain::history::JobDetails;
use crate::domain::report::Excuse;

#[test]
fn files_go_only_after_their_time_on_the_controllers_word_and_once_the_user_has_no_job() {
    let left = |job| [Launch(job), MakeFile(0), Exit(0), RunNormally(5), LoseSupervisor(job)];
    let mut world = World::after(left(0).into_iter().chain([RunNormally(3600)]));
    assert_eq!((world.files.len(), world.findings()), (1, vec![]));
    [Cancel(0), Launch(1), RunNormally(3600)].into_iter().for_each(|step| world.apply(step));
    assert_eq!(
        (world.files.len(), world.findings()),
        (1, vec!["leftover_memory slurm job 0".into()])
    );
    assert_eq!(world.kept(), Some(Kept::UserHasJob));
    world.go_on([ToggleController, Exit(0), LoseSupervisor(1), RunNormally(3600)]);
    assert_eq!(world.files.len(), 1);
    world.go_on([ToggleController, RunNormally(1000)]);
    assert_eq!((world.files.len(), world.findings()), (0, vec![]));

    // A controller's word comes after the grace period.
    for (job, word) in [(0, GRACE), (1, Duration::ZERO)] {
        let mut world = World::after(left(job).into_iter().chain([Cancel(job)]));
        world.run_normally(word + KEEP_FOR - Duration::from_secs(1));
        assert_eq!(world.kept(), Some(Kept::KeepFor));
        world.run_normally(Duration::from_secs(20));
        assert_eq!(world.files.len(), 0);
    }
}

fn assert_kept_for_the_whole_time(mut world: World) {
    world.run_normally(Duration::from_mins(9));
    assert_eq!(world.files.len(), 1);
    world.run_normally(Duration::from_mins(8));
    assert_eq!(world.files.len(), 0);
}

#[test]
fn keep_for_starts_anew_after_a_descendant_a_requeue_and_each_job_of_the_user() {
    let ended = [RunNormally(5), LoseSupervisor(0), Cancel(0)];
    let mut world = World::after([Launch(0), MakeFile(0), ChangeUser(0)].into_iter().chain(ended));
    world.run_normally(Duration::from_hours(1));
    assert_eq!(world.kept(), Some(Kept::Descendant));
    world.apply(Exit(0));
    assert_kept_for_the_whole_time(world);

    let mut world = left_a_file();
    world.jobs[0].is_requeued = true;
    world.run_normally(Duration::from_hours(1));
    assert_eq!(world.kept(), Some(Kept::Requeued));
    world.jobs[0].is_requeued = false;
    assert_kept_for_the_whole_time(world);

    // No reading of the processes sees this job.
    let mut world = left_a_file();
    world.go_on([
        RunNormally(540),
        Launch(1),
        Exit(0),
        LoseSupervisor(1),
        DeliverEvent,
        DeliverEvent,
    ]);
    assert_kept_for_the_whole_time(world);
}

/// Job 0 has ended, and left one file.
fn left_a_file() -> World {
    World::after([Launch(0), MakeFile(0), Exit(0), RunNormally(5), LoseSupervisor(0), Cancel(0)])
}

#[test]
fn a_job_that_is_requeued_after_it_was_said_to_have_ended_keeps_its_files() {
    let mut world = left_a_file();
    world.run_normally(Duration::from_mins(5));
    world.jobs[0].is_requeued = true;
    world.run_normally(Duration::from_hours(1));
    assert_eq!(world.kept(), Some(Kept::Requeued));
}

#[test]
fn files_wait_for_a_pending_job_that_asks_for_the_node_and_for_an_allocation_with_no_step() {
    let mut world = left_a_file();
    world.pending.push(USERS[0]);
    world.run_normally(Duration::from_hours(1));
    assert_eq!(world.kept(), Some(Kept::PendingJob));
    let finding = world.model.report(world.now).findings.remove(0);
    assert_eq!((finding.provisional, finding.excuse), (false, Some(Excuse::JobListed)));
    world.pending = vec![USERS[1]];
    assert_kept_for_the_whole_time(world);

    let mut world = left_a_file();
    world.allocations.push(USERS[0]);
    world.run_normally(Duration::from_hours(1));
    assert_eq!(world.kept(), Some(Kept::UserHasJob));
    world.allocations.clear();
    assert_kept_for_the_whole_time(world);
}

#[test]
fn what_the_tasks_of_an_array_left_goes_in_one_purge_or_stays() {
    let after_array = |is_second_shared| {
        let mut world = World::new();

        world.jobs[2].is_shared = is_second_shared;
        for task in [0, 2] {
            world.jobs[task].is_in_array = true;
            world.go_on([Launch(task), MakeFile(0), Exit(0), RunNormally(5)]);
            let details = JobDetails { array_id: Some(format!("9_{task}")), ..Default::default() };
            world.tell(Input::Details(vec![(key(task), details, true)]));
            world.go_on([LoseSupervisor(task), Cancel(task), RunNormally(30)]);
        }
        world
    };
    let mut world = after_array(false);
    for _ in 0..1000 {
        world.run_normally(Duration::from_secs(1));
        assert_ne!(world.files.len(), 1);
    }
    assert_eq!(world.files.len(), 0);

    let mut world = after_array(true);
    world.run_normally(Duration::from_hours(1));
    assert_eq!((world.files.len(), world.kept()), (2, Some(Kept::Array)));
}

#[test]
fn a_login_that_is_adopted_into_a_job_is_a_stranger_to_its_files() {
    let world =
        World::after([Launch(0), Join(0, 0), LogIn(0), Join(1, 0), Join(1, 0), RunNormally(5)]);
    let [task, login] = [0, 1].map(|it| world.processes[&world.pick(it).unwrap()].lineage.unwrap());
    let creator = world.model.creators(world.now).remove(0).creator;
    assert!(creator.lineages.contains(&login) && !creator.logins.contains(&task));
    assert!(creator.is_own_use(login, login) && !creator.is_own_use(task, login));
}

/// From Slurm 26.05 a job's cgroup has another name than its stepd's title gives.
#[test]
fn a_task_is_no_login_even_in_a_cgroup_that_has_another_name() {
    let world = World::after([Launch(0), Launch(2), Join(0, 2), RunNormally(5)]);
    assert!(world.model.creators(world.now).iter().all(|job| job.creator.logins.is_empty()));
}

#[test]
fn a_job_that_was_not_seen_whole_keeps_its_files_and_a_later_one_does_not() {
    let work = |job| [Launch(job), MakeFile(0), Exit(0), RunNormally(5)];
    let end = |job| [LoseSupervisor(job), Cancel(job), RunNormally(3600)];
    let mut world = World::new();
    world.tell(Input::DescentRestored(
        RestoredDescent { traced_since: 1, ..Default::default() }.into(),
    ));
    world.go_on(work(0).into_iter().chain(end(0)));
    assert_eq!(world.kept(), Some(Kept::Incomplete));

    let mut world = World::after(work(0));
    world.tell(Input::EventsLost);
    world.go_on(end(0).into_iter().chain(work(2)).chain(end(2)));
    assert_eq!((world.files.len(), world.kept()), (1, Some(Kept::Gap)));

    // The job comes back after a restart, with new processes only.
    let saved = World::after(work(0)).saved;
    let mut world = World::new();
    world.tell(Input::DescentRestored(RestoredDescent { saved, ..Default::default() }.into()));
    world.go_on([RunNormally(600)].into_iter().chain(work(0)).chain(end(0)));
    assert_eq!(world.kept(), Some(Kept::Incomplete));
}

#[test]
fn files_that_stay_for_ever_leave_room_for_running_jobs() {
    let mut world = World::after(
        (0..3000).flat_map(|_| [Launch(0), DeliverEvent, DeliverEvent, MakeFile(0), Exit(0)]),
    );
    world.run_normally(Duration::from_mins(10));
    let kept = world.model.lineages().len();
    assert!((2048..2060).contains(&kept), "{kept}");
}

#[test]
fn the_largest_leftovers_go_first() {
    let mut world = World::keeping_nothing();
    world.go_on([
        Launch(0),
        MakeFile(0),
        Exit(0),
        Launch(2),
        MakeFile(0),
        MakeFile(0),
        Exit(0),
        RunNormally(5),
    ]);
    world.go_on([LoseSupervisor(0), Cancel(0), LoseSupervisor(2), Cancel(2), RunNormally(59)]);
    let Task::Act(purges) = world.run_until(|task| acts_by(task, Repair::Purge)) else { panic!() };
    assert_eq!(purges[0].subject().job(), Some(&key(2)));
}
