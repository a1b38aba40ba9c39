//! When what a user owns is reported, and when it goes.

use super::Step::*;
use super::*;
use crate::domain::action::UserPurge;
use crate::domain::controller::PendingJobs;
use crate::domain::leftovers::by_user::{Category, OwnedObject, UserQuery, UserSurvey};
use crate::domain::leftovers::{LeftoverObject, ObjectKind, ObjectName};

const ALICE: Uid = USERS[0];

impl World {
    pub(super) fn survey_users(&self, query: &UserQuery) -> UserSurvey {
        let mut survey = UserSurvey { began: self.now, ..UserSurvey::default() };
        for &uid in self.scratch.iter().filter(|&&user| query.users.contains(user)) {
            let name = ObjectName::Path("/scratch/work".to_owned());
            let object = LeftoverObject { kind: ObjectKind::Scratch, name, bytes: 1, uid };
            survey.add(OwnedObject {
                category: Category::Scratch,
                object,
                kept: None,
                in_use: None,
                command: None,
            });
        }
        survey
    }

    pub(super) fn pending_jobs(&self) -> PendingJobs {
        PendingJobs { awaiting: self.pending.iter().copied().collect(), ..PendingJobs::default() }
    }

    pub(super) fn check_user_purge(&self, action: &Action, purge: &UserPurge) {
        assert!(self.now < purge.user_unlisted + PROOF, "a stale answer");
        if let Some(epilog) = &action.epilog {
            assert!(
                self.model.node.policy.leftovers.keep_for.is_zero(),
                "an epilog shortened `keep_for`"
            );
            return self.callers.check(epilog, action, self.now);
        }
        assert!(
            self.told_unlisted[&purge.user].contains(&purge.user_unlisted),
            "the user was listed"
        );
    }

    /// Alice's job has left an entry, and no process. Its supervisor is still there.
    fn with_scratch(mut self) -> Self {
        self.model.node.policy.enforce = [Repair::PurgeScratch].into();
        self.model.node.policy.outside_after = None;
        self.callers.user = Some(ALICE);
        self.go_on([Launch(0), Join(0, 0), RunNormally(5)]);
        self.scratch.insert(ALICE);
        self.go_on([RunNormally(120), Exit(0)]);
        self
    }

    /// How many minutes the entry lasts from now, up to an hour.
    fn minutes_to_purge(&mut self) -> Option<u64> {
        (1..=60).find(|_| {
            self.apply(RunNormally(60));
            self.scratch.is_empty()
        })
    }
}

#[test]
fn an_entry_is_reported_once_its_users_job_has_ended_and_goes_after_keep_for() {
    let mut world = World::new().with_scratch();
    assert_eq!((world.findings(), world.queries.count()), (vec![], 0));
    world.go_on([CallEpilog(0), RunNormally(180)]);
    assert_eq!(world.findings(), ["leftover_files user 1000"]);
    assert!(matches!(world.minutes_to_purge(), Some(8..=10)));
    assert_eq!(world.queries.count(), 2);
    world.apply(RunNormally(5));
    assert_eq!(world.findings(), [""; 0]);
}

#[test]
fn whatever_shows_the_user_here_keeps_the_entry_and_starts_keep_for_again() {
    type Change = fn(&mut World, bool);
    let changes: [Change; 4] = [
        |world, begins| world.apply(if begins { LogIn(0) } else { Exit(0) }),
        |world, begins| world.allocations = Vec::from_iter(begins.then_some(ALICE)),
        |world, begins| world.controller_down = begins,
        |world, begins| match begins {
            true => world.go_on([Launch(0), Join(0, 0)]),
            false => world.go_on([Exit(0), LoseSupervisor(0), Cancel(0)]),
        },
    ];
    for change in changes {
        let mut world = World::new().with_scratch();
        world.go_on([LoseSupervisor(0), Cancel(0), RunNormally(300)]);
        change(&mut world, true);
        assert_eq!(world.minutes_to_purge(), None);
        change(&mut world, false);
        assert!(matches!(world.minutes_to_purge(), Some(11..=16)));
    }
}

#[test]
fn a_job_that_begins_and_ends_between_two_readings_starts_keep_for_again() {
    let mut world = World::new().with_scratch();
    world.go_on([LoseSupervisor(0), Cancel(0), RunNormally(500)]);
    world.go_on([Launch(0), Exit(0), LoseSupervisor(0), Cancel(0)]);
    assert!(matches!(world.minutes_to_purge(), Some(11..=14)));
}

#[test]
fn a_pending_job_that_asks_for_this_node_keeps_the_entry() {
    let mut world = World::new().with_scratch();
    world.pending.push(ALICE);
    world.go_on([LoseSupervisor(0), Cancel(0)]);
    assert_eq!(world.minutes_to_purge(), None);
    assert!(world.queries.count() < 20);
    world.pending.clear();
    assert!(world.minutes_to_purge().is_some());
}

/// Runs a daemon that enforces nothing until it has planned a purge, and gives the result of that dry run.
fn world_with_a_dry_run() -> (World, Input) {
    let mut world = World::new().with_scratch();
    world.model.node.policy.enforce.clear();
    world.go_on([LoseSupervisor(0), Cancel(0), RunNormally(600)]);
    let planned = (0..300).find_map(|_| {
        world.go_on([Pause(1000), Perform(0), DeliverResult(0)]);
        world.tasks.extract_if(.., |task| acts_by(task, Repair::PurgeScratch)).next()
    });
    let Some(Task::Act(mut purges)) = planned else { panic!() };
    (world, Input::Acted(vec![ActionResult::unchanged(purges.remove(0), Outcome::DryRun)]))
}

#[test]
fn an_entry_that_is_only_reported_costs_the_controller_two_questions() {
    let (mut world, dry_run) = world_with_a_dry_run();
    world.tell(dry_run);
    assert_eq!((world.minutes_to_purge(), world.queries.count()), (None, 2));
}

#[test]
fn a_dry_run_that_ends_after_a_reload_has_enforced_its_repair_is_followed_by_the_repair() {
    let (mut world, dry_run) = world_with_a_dry_run();
    let policy =
        Policy { enforce: [Repair::PurgeScratch].into(), ..world.model.node.policy.clone() };
    world.model.reconfigure(policy, world.now);
    world.tell(dry_run);
    assert_eq!(world.minutes_to_purge(), Some(1));
}

#[test]
fn an_epilog_purges_unless_the_user_has_another_job_that_is_allocated_or_completing() {
    let said = |change: fn(&mut World)| {
        let mut world = World::keeping_nothing().with_scratch();
        change(&mut world);
        world.go_on([CallEpilog(0), RunNormally(1)]);
        (
            world.callers.last_answer().concat().split([':', ',']).next().unwrap().to_owned(),
            world.scratch.len(),
        )
    };
    assert_eq!(said(|_| ()), ("purged the scratch files of user 1000".to_owned(), 0));
    let left = ("left its user's scratch files to the daemon".to_owned(), 1);
    assert_eq!(said(|world| world.allocations.push(ALICE)), left);
    assert_eq!(said(|world| world.completing.push(ALICE)), left);
    assert_eq!(said(|world| world.controller_down = true), left);
    assert_eq!(
        said(|world| world.apply(LogIn(0))),
        ("did not purge the scratch files of user 1000".to_owned(), 1)
    );
}
