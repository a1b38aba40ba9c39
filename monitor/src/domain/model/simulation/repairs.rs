//! What an observing daemon records of the jobs that it takes for ended.

use super::Step::*;
use super::*;
use crate::domain::history::Watch;

fn observing() -> World {
    let mut world = World::new();
    let (since, uptime) = (world.now, world.now.0);
    world.model.record_history(Watch {
        since,
        uptime,
        nanoseconds_per_tick: 1,
        sees_oom_kills: true,
    });
    world.is_observing = true;
    world
}

/// A daemon that would have removed this job's cgroups, a while ago.
fn after_a_leak_of(job: usize) -> World {
    let mut world = observing();
    world.go_on([Launch(job), MakeCgroup(job, 0), RunNormally(5), LoseSupervisor(job)]);
    world.apply(RunNormally(200));
    world
}

fn run_again(world: &mut World, job: usize, start_ticks: u64) {
    world.jobs[job].supervisor = Some(ProcessId { pid: Pid(5), start_ticks });
    world.go_on([Attach(job), RunNormally(200)]);
}

#[test]
fn a_leak_is_recorded_once_through_a_reload_and_is_pending_until_it_has_gone() {
    let mut world = after_a_leak_of(0);
    world.model.reconfigure(world.model.node.policy.clone(), world.now);
    world.apply(RunNormally(2000));
    let pending =
        |world: &World| Vec::from_iter(world.record.file.values().map(|it| it.is_pending));
    assert_eq!(pending(&world), [true]);
    world.remove(0);
    world.apply(RunNormally(200));
    assert_eq!((pending(&world), world.record.evidence()), (vec![false], vec![]));
}

#[test]
fn a_job_proves_alive_by_a_supervisor_that_was_missed_and_not_by_a_later_one() {
    for job in [0, 1] {
        let mut world = after_a_leak_of(job);
        run_again(&mut world, job, u64::MAX / 2);
        assert_eq!((world.record.file.len(), world.record.evidence()), (1, vec![]));

        let mut world = after_a_leak_of(job);
        run_again(&mut world, job, 1);
        let missed = "the job had a supervisor all along, which was found only later";
        assert_eq!(world.record.evidence(), [missed]);
    }
}

#[test]
fn a_job_with_no_supervisor_proves_alive_once_it_is_listed_again() {
    let mut world = after_a_leak_of(PBS_JOB);
    run_again(&mut world, PBS_JOB, 1);
    assert_eq!(world.record.evidence(), ["its scheduler counted the job as running again"]);
}

#[test]
fn a_job_that_seems_to_run_just_after_its_epilog_proves_alive_only_if_it_runs_on() {
    for (seconds, cases) in [(40, 0), (200, 1)] {
        let mut world = observing();
        world.go_on([Launch(0), MakeCgroup(0, 0), RunNormally(5), LoseSupervisor(0)]);
        world.go_on([CallEpilog(0), RunNormally(1)]);
        assert_eq!(world.record.file.len(), 1);
        world.jobs[0].supervisor = Some(ProcessId { pid: Pid(5), start_ticks: 1 });
        world.go_on([Attach(0), RunNormally(seconds), LoseSupervisor(0), RunNormally(200)]);
        assert_eq!((world.record.file.len(), world.record.evidence().len()), (1, cases));
    }
}
