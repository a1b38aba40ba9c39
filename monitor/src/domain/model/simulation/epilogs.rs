//! What an epilog has done to its job's cgroups, and what it is told.

use super::Step::*;
use super::callers::TIMEOUT;
use super::memory::{after_reading, dying, reading};
use super::*;
use crate::domain::memory::{Cause, Census};
use crate::domain::outcome::Busy;

impl World {
    fn enforcing(mut self, repairs: impl Into<BTreeSet<Repair>>) -> Self {
        self.model.node.policy.enforce = repairs.into();
        self
    }

    /// The start of each line of the last answer.
    fn said(&self) -> Vec<String> {
        let start = |line: &String| line.split(':').next().unwrap().to_owned();
        self.callers.last_answer().iter().map(start).collect()
    }
}

/// Each of these jobs has lost its supervisor just now, and has a stray.
fn with_strays(jobs: &[usize]) -> World {
    let mut world = World::new().enforcing([Repair::Kill]);
    for &job in jobs {
        world.go_on([
            Launch(job),
            MakeCgroup(job, 0),
            Attach(job),
            RunNormally(1),
            LoseSupervisor(job),
        ]);
    }
    world
}

#[test]
fn an_epilog_waits_for_its_jobs_supervisor_and_for_neither_the_grace_period_nor_the_controller() {
    let mut world = with_strays(&[2]);
    world.go_on([
        ToggleController,
        Launch(0),
        MakeCgroup(0, 0),
        Attach(0),
        RunNormally(1),
        CallEpilog(0),
        RunNormally(5),
    ]);
    assert!(world.jobs[0].populated && !world.callers.are_all_answered());
    world.go_on([LoseSupervisor(0), RunNormally(1)]);
    assert_eq!(world.said(), ["killed slurm job 0", "removed slurm job 0"]);
    assert!(world.jobs[2].populated && world.queries.count() == 0);
    world.go_on([CallEpilog(0), RunNormally(1)]);
    assert_eq!(world.said(), [""; 0]);
}

#[test]
fn a_job_that_stays_alive_fails_its_epilog_in_time() {
    let mut world = World::new();
    world.go_on([
        Launch(0),
        MakeCgroup(0, 0),
        RunNormally(1),
        CallEpilog(0),
        RunNormally(TIMEOUT.as_secs()),
    ]);
    assert_eq!(world.said(), ["!nothing was done for slurm job 0"]);
}

#[test]
fn epilogs_that_come_together_share_their_tasks_and_need_no_room_in_the_routine_budget() {
    let mut world = with_strays(&[0, 2, PBS_JOB]);
    for job in [0, 2, PBS_JOB] {
        let call = world.callers.call(job, None, world.now);
        world.tell(call);
    }
    let mut sizes = Vec::new();
    while !world.callers.are_all_answered() {
        world.apply(Pause(0));
        sizes.extend(match &world.tasks[0] {
            Task::ReadForEpilogs(queries) => Some(("read", queries.len())),
            Task::Act(actions) => Some((actions[0].name(), actions.len())),
            _ => None,
        });
        world.go_on([Perform(0), DeliverResult(0)]);
    }
    assert_eq!(sizes, [("read", 3), ("kill", 3), ("read", 3), ("remove", 3)]);
    assert_eq!(world.model.node.budget_free_at(Repair::Kill, world.now), Some(world.now));
}

#[test]
fn an_epilog_keeps_to_its_own_budget_and_to_a_budget_of_zero() {
    let no_room = ["!the budget for kill has no room for slurm job 2"];
    let mut world = with_strays(&[0, 2]);
    world.model.node.policy.daemon.as_mut().unwrap().epilog_budget = 1;
    world.go_on([CallEpilog(0), RunNormally(1), CallEpilog(2), RunNormally(1)]);
    assert_eq!(world.said(), no_room);

    let mut world = with_strays(&[2]);
    world.set_budget(Repair::Kill, 0);
    world.go_on([CallEpilog(2), RunNormally(1)]);
    assert!(world.said() == no_room && world.jobs[2].populated);
}

#[test]
fn a_hook_spends_the_routine_budget_and_leaves_its_own_slots_cgroups() {
    let mut world = with_strays(&[1, 3]);
    world.go_on([CallEpilog(1), RunNormally(1)]);
    let said = world.said();
    assert!(
        said[0].starts_with("killed htcondor job") && said[1].starts_with("!the budget for kill"),
        "{said:?}"
    );
    assert_eq!(
        [1, 3].map(|job| (world.jobs[job].populated, world.jobs[job].cgroups[0].is_some())),
        [(false, true), (true, true)]
    );
}

#[test]
fn only_a_kill_that_went_through_or_found_nothing_is_followed_by_a_removal() {
    for (outcome, allowed_by) in [
        (Outcome::Done, Some(Repair::Kill)),
        (Refusal::NoProcessLeft.into(), Some(Repair::Remove)),
        (Outcome::DryRun, None),
        (Outcome::Signalled(Vec::new()), None),
        (Refusal::EpilogOver.into(), None),
    ] {
        let mut world = with_strays(&[0]);
        world.apply(CallEpilog(0));
        let Task::Act(mut kills) = world.run_until(|task| acts_by(task, Repair::Kill)) else {
            panic!()
        };
        world.apply(ProcessesExit(0));
        world.tell(Input::Acted(vec![ActionResult::unchanged(kills.remove(0), outcome.clone())]));
        let found =
            match world.run_until(|task| matches!(task, Task::Act(_) | Task::AnswerEpilogs(_))) {
                Task::Act(actions)
                    if let Operation::Remove { allowed_by, .. } = actions[0].operation =>
                {
                    Some(allowed_by)
                }
                _ => None,
            };
        assert_eq!(found, allowed_by, "{outcome:?}");
    }
}

#[test]
fn a_busy_action_is_tried_a_few_times_and_then_fails_the_call() {
    let (mut world, mut attempts) = (with_strays(&[0]), 0);
    world.apply(CallEpilog(0));
    loop {
        match world.run_until(|task| matches!(task, Task::Act(_) | Task::AnswerEpilogs(_))) {
            Task::Act(mut kills) => world.tell(Input::Acted(vec![ActionResult::unchanged(
                kills.remove(0),
                Busy::SlowProc.into(),
            )])),
            answer => break drop(world.perform(answer)),
        }
        attempts += 1;
    }
    assert_eq!((attempts, world.said()), (4, vec!["!did not kill slurm job 0".to_owned()]));
}

#[test]
fn a_kill_that_hangs_holds_up_no_other_call_and_its_own_is_answered_in_time() {
    let mut world = with_strays(&[0, 2]);
    world.apply(CallEpilog(0));
    let hung = world.run_until(|task| acts_by(task, Repair::Kill));
    world.go_on([CallEpilog(2), RunNormally(1)]);
    assert_eq!(world.said(), ["killed slurm job 2", "removed slurm job 2"]);
    world.run_normally(TIMEOUT);
    let first = world.callers.calls[0].answer.as_ref().unwrap().as_ref().unwrap();
    assert_eq!(first.undone[0], "the time was up before the kill of slurm job 0 was done");
    world.tasks.push(hung);
    world.run_normally(Duration::from_secs(1));
    assert!(world.jobs[0].populated);
}

#[test]
fn without_events_an_epilog_has_the_node_scanned_first() {
    let mut world = World::new().enforcing([Repair::Remove]);
    world.model.node.policy.daemon.as_mut().unwrap().has_events = false;
    world.go_on([
        RunNormally(1),
        Launch(0),
        MakeCgroup(0, 0),
        DropEvent(0),
        LoseSupervisor(0),
        CallEpilog(0),
        RunNormally(1),
    ]);
    assert_eq!(world.said(), ["removed slurm job 0"]);
}

#[test]
fn clean_jobs_share_one_census_and_one_drain_and_are_told_nothing() {
    let mut world = after_reading(50, 0, Ok(Census::default())).enforcing([Repair::Reclaim]);
    for job in [0, 2] {
        let call = world.callers.call(job, None, world.now);
        world.tell(call);
    }
    world.run_until(|task| matches!(task, Task::ReadMemory { .. }));
    let dying = [0, 2].map(|job| dying(1, job, Cause::Cache)).into();
    world.tell(reading(50, 0, Ok(Census { dying, partial: false })));
    let drain = world.run_until(|task| acts_by(task, Repair::Reclaim));
    assert!(world.callers.calls.iter().all(|call| call.answer.is_none()));
    world.tasks.push(drain);
    world.run_normally(Duration::from_secs(1));
    assert!(world.callers.are_all_answered() && world.said().is_empty());
}

#[test]
fn an_epilog_that_calls_during_a_scan_has_the_next_one_begin_at_once() {
    let mut world = World::new().enforcing([Repair::Remove]);
    world.model.node.policy.daemon.as_mut().unwrap().has_events = false;
    world.go_on([Launch(0), MakeCgroup(0, 0), DropEvent(0), LoseSupervisor(0)]);
    let scan = world.run_until(|task| matches!(task, Task::Scan));
    let result = world.perform(scan);
    world.go_on([Pause(5000), CallEpilog(0)]);
    world.tell(result);
    world.go_on([Pause(0), RunNormally(1)]);
    assert_eq!(world.said(), ["removed slurm job 0"]);
}

#[test]
fn a_job_that_comes_back_after_its_kill_is_not_said_to_have_been_left_alone() {
    let mut world = with_strays(&[0]);
    world.apply(CallEpilog(0));
    let kill = world.run_until(|task| acts_by(task, Repair::Kill));
    let result = world.perform(kill);
    world.results.push(result);
    world.go_on([Launch(0), RunNormally(TIMEOUT.as_secs())]);
    assert_eq!(world.said(), ["killed slurm job 0", "!nothing more was done for slurm job 0"]);
}

#[test]
fn a_hook_goes_on_past_a_job_that_it_cannot_read() {
    let mut world = with_strays(&[1, 3]);
    world.apply(CallEpilog(1));
    let read = world.run_until(|task| matches!(task, Task::ReadForEpilogs(_)));
    let Input::ReadForEpilogs(mut readings) = world.perform(read) else { panic!() };
    readings[0].cgroups[0].gap = Some(Doubt::Other("unreadable"));
    world.results.push(Input::ReadForEpilogs(readings));
    world.run_normally(Duration::from_secs(1));
    assert!(!world.jobs[3].populated && world.said().last().unwrap().starts_with('!'));
}

#[test]
fn calls_do_not_pile_up_behind_a_census_that_hangs() {
    let mut world = after_reading(50, 0, Ok(Census::default())).enforcing([Repair::Reclaim]);
    world.apply(CallEpilog(0));
    world.run_until(|task| matches!(task, Task::ReadMemory { .. }));
    for _ in 0..10 {
        world.go_on([CallEpilog(0), RunNormally(100)]);
    }
    assert!(world.callers.are_all_answered() && world.model.epilogs.count() == 1);
}
