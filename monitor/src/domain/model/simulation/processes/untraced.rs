//! What follows for a job that got no room in a map, and that nothing follows for the others.

use super::Step::*;
use super::*;
use crate::domain::descent::{MAX_LINEAGES, NoRoom, SharedMap};
use crate::domain::history::JobDetails;

fn mark(world: &mut World, lineage: Lineage) {
    let no_room = NoRoom { map: SharedMap::Processes, user: USERS[0] };
    world.tell(Input::Descent(DescentEvent::Untraced { lineage, no_room }));
}

/// The kernel marks a lineage before it reports the lineage's launch.
fn launch_untraced(world: &mut World, job: usize) {
    world.apply(Launch(job));
    mark(world, world.processes.values().last().unwrap().lineage.unwrap());
}

fn untraced(world: &World) -> Vec<String> {
    world.model.unchecked().into_iter().filter(|entry| entry.starts_with("untraced: ")).collect()
}

fn end(job: usize) -> [Step; 4] {
    [Exit(0), RunNormally(5), LoseSupervisor(job), Cancel(job)]
}

#[test]
fn an_untraced_job_is_named_until_a_while_after_its_end_and_only_its_files_stay() {
    let mut world = World::keeping_nothing();
    launch_untraced(&mut world, 0);
    world.go_on([MakeFile(0), Launch(2), MakeFile(1), RunNormally(3600)]);
    let entry = "untraced: there was no room for all the processes of slurm job 0";
    assert_eq!(untraced(&world), [format!("{entry}; raise `max_processes` under [ebpf]")]);

    world.go_on([Exit(0), CallEpilog(0), RunNormally(1)]);
    let said = world.callers.last_answer();
    assert!(said.len() == 2 && said[0].starts_with(entry), "{said:?}");
    world.go_on([Exit(0), CallEpilog(2), RunNormally(300)]);
    assert!(world.callers.last_answer().iter().all(|line| line.starts_with("purged")));
    assert_eq!(untraced(&world).len(), 1);
    world.run_normally(Duration::from_mins(10));
    assert_eq!(untraced(&world), [""; 0]);
    assert_eq!((world.files.len(), world.kept()), (1, Some(Kept::Incomplete)));
}

#[test]
fn what_an_untraced_job_may_have_made_keeps_the_files_of_its_next_run_and_of_its_array() {
    for next in [0, 2] {
        let mut world = World::new();
        world.jobs[2].is_in_array = true;
        let join_array = |world: &mut World, task| {
            world.run_normally(Duration::from_secs(5));
            let details = JobDetails { array_id: Some(format!("9_{task}")), ..Default::default() };
            world.tell(Input::Details(vec![(key(task), details, true)]));
        };
        launch_untraced(&mut world, 0);
        join_array(&mut world, 0);
        world.go_on(end(0).into_iter().chain([RunNormally(3600), Launch(next), MakeFile(0)]));
        join_array(&mut world, next);
        world.go_on(end(next).into_iter().chain([RunNormally(3600)]));
        assert_eq!((world.files.len(), world.kept()), (1, Some(Kept::Incomplete)));
    }
}

#[test]
fn an_untraced_login_is_named_for_a_while_and_keeps_no_jobs_files() {
    let mut world = World::after([Launch(0), MakeFile(0), RunNormally(5)]);
    mark(&mut world, Lineage(1 << 62));
    world.run_normally(Duration::from_mins(9));
    assert!(untraced(&world)[0].contains(" processes of uid 1000 outside a job; "));
    world.go_on(end(0).into_iter().chain([RunNormally(3600)]));
    assert_eq!((world.files.len(), untraced(&world).len()), (0, 0));
}

#[test]
fn a_job_with_very_many_lineages_leaves_room_for_the_next() {
    let mut world = World::after([Launch(0), RunNormally(5)]);
    let (job, supervisor, time) = (key(0), world.jobs[0].supervisor.unwrap(), world.now);
    for lineage in (0..MAX_LINEAGES as u64).map(|number| Lineage(1 << 62 | number)) {
        let launch = DescentEvent::Launch { lineage, job: job.clone(), supervisor, time };
        world.model.apply(Input::Descent(launch), time);
    }
    world.go_on([Launch(2), MakeFile(1), Exit(1), RunNormally(5), LoseSupervisor(2), Cancel(2)]);
    world.run_normally(Duration::from_mins(20));
    assert_eq!(world.files.len(), 0);
    assert!(untraced(&world)[0].ends_with("moves between cgroups of slurm job 0"));
}
