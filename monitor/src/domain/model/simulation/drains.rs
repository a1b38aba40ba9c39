//! After a purge, the job's dying cgroups are drained until they have gone, or a few times.

use super::memory::{after_reading, dying, reading};
use super::*;
use crate::domain::action::{EndedJob, Purge};
use crate::domain::controller::JobAnswer;
use crate::domain::memory::{Cause, Census, Dying};
use crate::domain::outcome::{Busy, ReclaimStop};
use crate::domain::proof::job_end::{Silence, prove_end};

/// Even jobs are Slurm's.
fn purge(world: &mut World, job: usize) {
    let (key, now) = (key(job), world.now);
    let silence = Silence { since: now, last_seen: now };
    let answer = JobAnswer { asked: now, verdict: Verdict::Ended };
    let proof = prove_end(key.scheduler, silence, Duration::ZERO, Some(&answer)).unwrap();
    let instance = JobInstance { job: key, supervisor: None };
    let job = EndedJob { instance, id: job.to_string(), user: Uid(1), proof, user_unlisted: None };
    let action = Action::new(Operation::Purge(Purge { job, creators: BTreeMap::new() }), "");
    let effect = Effect { changed: true, ..Effect::default() };
    world.tell(Input::Acted(vec![ActionResult { action, outcome: Outcome::Done, effect }]));
}

fn after_purging(jobs: &[usize]) -> World {
    let mut world = after_reading(50, 0, Ok(Census::default()));
    world.set_budget(Repair::Reclaim, usize::MAX);
    jobs.iter().for_each(|&job| purge(&mut world, job));
    world
}

/// Each census and drain of the next half hour, with its second. `found` is given that second.
fn follow(world: &mut World, outcome: &Outcome, found: impl Fn(u64) -> Vec<Dying>) -> Vec<String> {
    let (start, mut done) = (world.now, Vec::new());
    for second in 0..1800 {
        world.now = start + Duration::from_secs(second);
        world.tasks.extend(world.model.plan(world.now));
        while let Some(task) = world.tasks.pop() {
            let input = match task {
                Task::ReadMemory { .. } => {
                    done.push(format!("{second} census"));
                    reading(50, 0, Ok(Census { dying: found(second), partial: false }))
                }
                Task::Act(mut actions) => {
                    let action = actions.remove(0);
                    done.push(format!("{second} {}", action.subject()));
                    Input::Acted(vec![ActionResult::unchanged(action, outcome.clone())])
                }
                other => world.perform(other),
            };
            world.tell(input);
            world.tasks.extend(world.model.plan(world.now));
        }
    }
    done
}

#[test]
fn a_drain_that_is_busy_or_frees_nothing_is_tried_again_until_the_cgroup_has_gone() {
    let stopped = Busy::ReclaimStopped(ReclaimStop::JobCameOrWent);
    for outcome in [Outcome::Done, Busy::AnotherReclaim.into(), stopped.into()] {
        let found = |second| Vec::from_iter((second < 10).then(|| dying(1, 0, Cause::Cache)));
        assert_eq!(
            follow(&mut after_purging(&[0]), &outcome, found),
            ["1 census", "1 /slurm/uid_1", "6 census", "6 /slurm/uid_1", "51 census"]
        );
    }
}

#[test]
fn a_cgroup_that_will_not_go_costs_four_drains() {
    let mut done =
        follow(&mut after_purging(&[0]), &Outcome::Done, |_| vec![dying(1, 0, Cause::Cache)]);
    done.retain(|line| !line.ends_with("census"));
    assert_eq!(done, [1, 6, 51, 351].map(|second| format!("{second} /slurm/uid_1")));
}

#[test]
fn each_target_is_drained_once_for_all_its_jobs() {
    let jobs = [(1, 0), (1, 2), (2, 6)].map(|(user, job)| dying(user, job, Cause::Cache));
    let found = |second| if second == 1 { jobs.to_vec() } else { Vec::new() };
    assert_eq!(
        follow(&mut after_purging(&[0, 2, 6]), &Outcome::Done, found),
        ["1 census", "1 /slurm/uid_1", "1 /slurm/uid_2", "6 census"]
    );
}

/// On v1 a requeued job's two runs can lie below different living cgroups.
#[test]
fn a_job_with_two_targets_has_each_drained_and_no_more_often() {
    let found = |_| vec![dying(1, 0, Cause::Cache), dying(2, 0, Cause::Cache)];
    let done = follow(&mut after_purging(&[0]), &Outcome::Done, found);
    let drains = |user| done.iter().filter(|line| line.ends_with(user)).count();
    assert_eq!(["uid_1", "uid_2"].map(drains), [4, 4]);
}

#[test]
fn with_no_budget_a_job_is_forgotten_all_the_same() {
    let mut world = after_purging(&[0]);
    world.set_budget(Repair::Reclaim, 0);
    assert_eq!(
        follow(&mut world, &Outcome::Done, |_| vec![dying(1, 0, Cause::Cache)]),
        [1, 6, 51, 351].map(|second| format!("{second} census"))
    );
    assert_eq!(world.model.memory.state.drains.next_census(None), None);
}

#[test]
fn drains_take_turns_with_the_ordinary_reclaim() {
    let mut world = after_purging(&[0]);
    world.set_budget(Repair::Reclaim, 1);
    let found =
        |_| [vec![dying(1, 0, Cause::Cache)], vec![dying(2, 2, Cause::Cache); 100]].concat();
    let mut done = follow(&mut world, &Outcome::Done, found);
    done.retain(|line| !line.ends_with("census"));
    assert_eq!(done[..3], ["1 /slurm/uid_1", "61 /slurm/uid_2", "121 /slurm/uid_1"]);
}

#[test]
fn neither_a_file_that_was_kept_nor_another_jobs_cache_starts_a_drain() {
    let found = |_| vec![dying(1, 0, Cause::Tmpfs), dying(1, 2, Cause::Cache)];
    assert_eq!(follow(&mut after_purging(&[0]), &Outcome::Done, found), ["1 census"]);
}

#[test]
fn a_job_whose_cgroup_is_removed_after_the_purge_is_drained_then() {
    let mut world = after_purging(&[]);
    [Step::Launch(0), Step::MakeCgroup(0, 0), Step::RunNormally(1)]
        .into_iter()
        .for_each(|step| world.apply(step));
    purge(&mut world, 0);
    let found = |second| Vec::from_iter((second == 6).then(|| dying(1, 0, Cause::Cache)));
    assert_eq!(
        follow(&mut world, &Outcome::Done, found),
        ["1 census", "6 census", "6 /slurm/uid_1", "51 census"]
    );
}

#[test]
fn a_census_that_started_before_the_purge_decides_nothing() {
    let mut world = after_purging(&[0]);
    world.apply(Step::Pause(1000));
    world.tasks.extract_if(.., |task| matches!(task, Task::ReadMemory { .. })).next().unwrap();
    purge(&mut world, 2);
    world.apply(Step::Pause(2000));
    world.tell(reading(50, 0, Ok(Census::default())));
    let found = |second| Vec::from_iter((second == 0).then(|| dying(1, 2, Cause::Cache)));
    assert_eq!(
        follow(&mut world, &Outcome::Done, found),
        ["0 census", "0 /slurm/uid_1", "5 census"]
    );
}
