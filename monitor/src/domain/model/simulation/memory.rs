//! What the model makes of readings of the memory cgroups, and of the counts between them.

use super::*;
use crate::domain::event::{FailedMkdir, MkdirErrno};
use crate::domain::memory::{
    AncestorKind, Cause, Census, Dying, ID_LIMIT, KernelCount, MemcgReading,
};
use crate::domain::outcome::{Busy, ReclaimStop};

/// It has cost so much that the next is hours away.
pub(super) fn reading(live: usize, dying: usize, census: Result<Census, TaskError>) -> Input {
    Input::Memory(Ok(MemcgReading {
        hierarchy: HIERARCHIES[0],
        live,
        kernel_dying: dying,
        dying_hold_ids: false,
        census,
        kernel_memory: Vec::new(),
        cost: Duration::from_secs(10),
    }))
}

pub(super) fn after_reading(live: usize, dying: usize, census: Result<Census, TaskError>) -> World {
    let mut world = World::new();
    world.run_normally(Duration::from_secs(1));
    world.tell(reading(live, dying, census));
    world
}

/// What is left of one of a user's jobs, with that user's cgroup as the target.
pub(super) fn dying(user: u64, job: usize, cause: Cause) -> Dying {
    let path = CgroupPath::new(format!("/slurm/uid_{user}/job_{job}"));
    let key = SCHEDULERS.job_of(&path).unwrap().key;
    Dying {
        id: CgroupId(0),
        path,
        pinned_bytes: 1,
        split: None,
        cause,
        ancestor: (CgroupPath::new(format!("/slurm/uid_{user}")), CgroupId(user)),
        scheduler: Some(key.scheduler.name),
        job: Some(key.name),
        ancestor_kind: AncestorKind::AboveJobs,
    }
}

/// What the model asks for after one interval.
fn next_reading(world: &mut World) -> Task {
    world.apply(Step::Pause(15_000));
    let is_reading = |task: &mut Task| matches!(task, Task::CountMemory | Task::ReadMemory { .. });
    world.tasks.extract_if(.., is_reading).next().unwrap()
}

fn emit(world: &mut World, change: Change, ids: std::ops::Range<usize>) {
    for id in ids {
        world.tell(Input::Event(Event {
            change: change.clone(),
            hierarchy: HIERARCHIES[0],
            id: CgroupId(id as u64),
            path: CgroupPath::new("/user.slice/own"),
            time: world.now,
            actor: Actor { pid: Pid(7), uid: Uid(1000), comm: "mkdir".into() },
        }));
    }
}

fn is_critical(world: &World) -> Option<bool> {
    world.model.memory_pressure().map(|finding| finding.critical)
}

#[test]
fn the_kernels_count_corrects_an_old_census_and_brings_the_next_one_forward() {
    let mut world = after_reading(50, 12_000, Err(TaskError::new("none")));
    for (count, finding) in [(11_000, Some(false)), (40, None)] {
        assert!(matches!(next_reading(&mut world), Task::CountMemory));
        world.tell(Input::MemoryCounted(Some(KernelCount::LiveAndDying(50 + count))));
        assert_eq!((world.model.memory.state.dying(), is_critical(&world)), (Some(count), finding));
    }
    assert!(matches!(next_reading(&mut world), Task::ReadMemory { .. }));
}

#[test]
fn readings_that_others_asked_for_put_the_next_off_by_no_more_than_one_costs() {
    let mut world = after_reading(50, 0, Err(TaskError::new("none")));
    (0..100).for_each(|_| world.tell(reading(50, 0, Err(TaskError::new("none")))));
    world.now = world.now + Duration::from_secs(10) * 5000;
    assert!(matches!(next_reading(&mut world), Task::ReadMemory { .. }));
}

#[test]
fn neither_a_partial_census_nor_a_failed_reading_lowers_the_count() {
    let mut world = after_reading(50, 12_000, Ok(Census { dying: Vec::new(), partial: true }));
    world.tell(Input::Memory(Err(TaskError::new("too many open files"))));
    assert_eq!(world.model.memory.state.dying(), Some(12_000));
}

#[test]
fn a_users_mkdirs_are_critical_only_once_a_reading_shows_that_they_took_ids() {
    let mut world = after_reading(50, 0, Err(TaskError::new("none")));
    emit(&mut world, Change::Mkdir, 0..ID_LIMIT);
    assert_eq!(is_critical(&world), Some(false));
    assert!(matches!(next_reading(&mut world), Task::ReadMemory { .. }));
    assert_eq!(
        is_critical(&after_reading(ID_LIMIT - 100, 0, Err(TaskError::new("none")))),
        Some(true)
    );
}

#[test]
fn enospc_is_forgotten_once_ids_are_freed_or_after_five_minutes() {
    for (freed, minutes) in [(5000, 0), (0, 5)] {
        let mut world = after_reading(50, 0, Err(TaskError::new("none")));
        emit(&mut world, Change::Mkdir, 0..5000);
        let actor = Actor { pid: Pid(7), uid: Uid(1000), comm: "mkdir".into() };
        world.tell(Input::MkdirFailed(FailedMkdir { errno: MkdirErrno::NoSpace, actor }));
        world.run_normally(Duration::from_mins(1));
        assert_eq!(is_critical(&world), Some(true));
        emit(&mut world, Change::Rmdir, 0..freed);
        world.run_normally(Duration::from_mins(minutes) + Duration::from_secs(16));
        assert_eq!(is_critical(&world), None);
    }
}

#[test]
fn a_target_that_is_always_busy_keeps_no_other_waiting() {
    let below = |user| dying(user, 1, Cause::Cache);
    let census =
        Census { dying: [1, 2].repeat(100).into_iter().map(below).collect(), partial: false };
    let mut world = after_reading(50, 200, Ok(census));
    let reading = world.model.memory.state.reading.clone().unwrap();
    let targets = [(); 3].map(|()| {
        world.now = world.now + Duration::from_secs(61);
        world.tasks.extend(world.model.plan(world.now));
        let task = world.tasks.extract_if(.., |task| acts_by(task, Repair::Reclaim)).next();
        let Some(Task::Act(mut actions)) = task else { panic!("no reclaim was planned") };
        let action = actions.remove(0);
        let (target, busy) =
            (action.subject().to_string(), Busy::ReclaimStopped(ReclaimStop::TimeUp));
        world.tell(Input::Acted(vec![ActionResult::unchanged(action, busy.into())]));
        world.tell(Input::Memory(Ok(reading.clone())));
        target
    });
    assert_eq!(targets, ["/slurm/uid_1", "/slurm/uid_2", "/slurm/uid_1"]);
}
