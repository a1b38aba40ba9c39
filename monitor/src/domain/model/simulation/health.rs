//! When the model's report drains a node, and when it lets a drained one be resumed.

use strum::IntoEnumIterator;

use super::*;
use crate::domain::action::Repair;
use crate::domain::event::{FailedMkdir, MkdirErrno};
use crate::domain::evidence::{Blocked, ExemptShare};
use crate::domain::health::{Health, Verdict};
use crate::domain::report::FindingKind;

impl World {
    /// The job has lost its supervisor and kept a process, and no kill is within the budget.
    fn with_stray(job: usize) -> Self {
        let mut world = Self::new();
        world.restart();
        let story = [Step::Launch(job), Step::MakeCgroup(job, 0), Step::Attach(job)];
        story.into_iter().for_each(|step| world.apply(step));
        world.run_normally(Duration::from_secs(5));
        world.apply(Step::LoseSupervisor(job));
        world
    }

    fn restart(&mut self) {
        let mut policy = self.model.node.policy.clone();
        policy.daemon.as_mut().unwrap().budgets.insert(Repair::Kill, 0);
        self.model = Model::new(policy, self.model.roots().clone(), self.now);
        (self.events, self.tasks, self.results) = (Vec::new(), Vec::new(), Vec::new());
    }

    fn verdict(&self) -> Verdict {
        Verdict::of(&self.model.report(self.now), &self.model.node.policy.critical, false)
    }

    fn may_resume(&self) -> bool {
        let verdict = self.verdict();
        matches!(verdict.health, Health::Ok | Health::Warning) && verdict.undecided.is_empty()
    }

    fn advice(&self) -> String {
        self.model.report(self.now).findings.remove(0).advice
    }

    /// Runs as normal, and asserts the condition after every input that the model gets.
    fn assert_throughout(&mut self, span: Duration, holds: impl Fn(&Self) -> bool) {
        let end = self.now + span;
        let event = Step::DeliverEvent { index: 0, again: false };
        while self.now < end {
            for step in [event.clone(), Step::Perform(0), Step::DeliverResult(0), Step::Pause(100)]
            {
                self.apply(step);
                assert!(holds(self), "{:?} at {:?}", self.verdict(), self.now);
            }
        }
    }
}

#[test]
fn a_job_that_its_controller_lists_or_may_list_never_drains_the_node() {
    for (job, controller_down) in [(0, false), (0, true), (PBS_JOB, false), (PBS_JOB, true)] {
        let mut world = World::with_stray(job);
        world.controller_down = controller_down;
        world.model.node.policy.critical = FindingKind::iter().collect();
        world.assert_throughout(GRACE * 5, |world| world.verdict().health != Health::Critical);
        assert!(world.verdict().summary.starts_with("1 stray"));
        world.model.node.policy.critical.clear();
        assert_eq!(world.may_resume(), !controller_down);

        world.controller_down = false;
        world.apply(Step::Cancel(job));
        world.run_normally(GRACE * 10);
        assert_eq!(world.verdict().health, Health::Critical);
    }
}

#[test]
fn a_restart_resumes_no_node_whose_stray_lives() {
    for job in [0, 1, PBS_JOB] {
        let mut world = World::with_stray(job);
        world.apply(Step::Cancel(job));
        world.run_normally(GRACE * 2);
        assert_eq!(world.verdict().health, Health::Critical);

        world.restart();
        world.assert_throughout(GRACE * 2, |world| !world.may_resume());
        assert_eq!(world.verdict().health, Health::Critical);
        world.apply(Step::ProcessesExit(job));
        world.run_normally(Duration::from_secs(5));
        assert!(world.may_resume(), "{:?}", world.verdict());
    }
}

#[test]
fn a_daemon_that_has_just_started_rules_out_no_kind_before_it_has_read_the_evidence() {
    use FindingKind::*;
    let mut world = World::with_stray(1);
    let story = [Step::Launch(0), Step::MakeCgroup(0, 0), Step::Attach(0)];
    story.into_iter().for_each(|step| world.apply(step));
    world.model.node.policy.critical = FindingKind::iter().collect();
    world.restart();
    let all = Vec::from_iter(FindingKind::iter().map(FindingKind::name));
    assert_eq!(world.verdict().undecided, all);

    [Step::Pause(0), Step::Perform(0), Step::DeliverResult(0)]
        .into_iter()
        .for_each(|step| world.apply(step));
    assert!(world.model.is_ready());
    let ruled_out =
        all.into_iter().filter(|name| !world.verdict().undecided.contains(&(*name).to_owned()));
    assert_eq!(Vec::from_iter(ruled_out), [Leaked.name()]);

    // This world's processes can never be read.
    world.apply(Step::ProcessesExit(1));
    world.run_normally(GRACE * 2);
    let of_processes = [
        Escaped,
        Orphan,
        OutsideJob,
        DeviceHeld,
        LeftoverMemory,
        DeviceUnfenced,
        LeftoverIpc,
        LeftoverFiles,
        LeftoverMount,
        HungScript,
    ];
    assert_eq!(world.verdict().undecided, of_processes.map(FindingKind::name));
}

#[test]
fn a_stuck_stray_neither_drains_nor_resumes_a_node_while_its_job_is_listed() {
    let mut world = World::with_stray(0);
    world.run_normally(GRACE * 2);
    let process = Process {
        id: world.jobs[0].task.unwrap(),
        uid: Uid(1000),
        comm: String::new(),
        state: 'D',
        age_seconds: 100,
        wait_channel: None,
        exiting: true,
    };
    for _ in 0..2 {
        world.now = world.now + GRACE;
        let processes = vec![(process.clone(), false)];
        world.tell(Input::Blocked(vec![Blocked { job: key(0), processes, job_goes_on: false }]));
    }
    let verdict = world.verdict();
    assert_eq!(verdict.health, Health::Warning);
    assert!(verdict.summary.starts_with("1 stuck"), "{verdict:?}");
    assert_eq!(verdict.undecided, ["stray", "stuck"]);
}

#[test]
fn a_stray_that_can_no_longer_be_judged_has_not_gone() {
    let mut world = World::with_stray(1);
    world.run_normally(GRACE * 2);
    world.apply(Step::ToggleProc);
    world.assert_throughout(GRACE * 2, |world| !world.may_resume());
    assert_eq!(
        world.verdict().summary,
        "no findings, 0 running; not checked: processes; undecided: stray, stuck"
    );
}

#[test]
fn a_stray_job_drains_nothing_only_if_all_of_its_processes_are_exempt() {
    let mut world = World::with_stray(0);
    world.apply(Step::Cancel(0));
    world.run_normally(GRACE * 2);
    for (exempt, health, advice) in [
        (ExemptShare::All, Health::Warning, "nothing needs doing"),
        (ExemptShare::Some, Health::Critical, "end the others by hand"),
    ] {
        let members = Members { count: 2, exempt, ..Members::default() };
        world.tell(Input::HugeInspected(vec![JobSnapshot { members, ..world.snapshot(0) }]));
        assert_eq!(world.verdict().health, health);
        assert_eq!(world.may_resume(), exempt == ExemptShare::All);
        assert!(world.advice().starts_with(advice), "{}", world.advice());
    }
}

#[test]
fn a_mkdir_that_a_users_limit_can_fail_drains_nothing_even_if_its_kind_is_listed() {
    for (errno, health) in
        [(MkdirErrno::NoMemory, Health::Warning), (MkdirErrno::NoSpace, Health::Critical)]
    {
        let mut world = World::new();
        world.model.node.policy.critical = [FindingKind::KmemPressure].into();
        let actor = Actor { pid: Pid(1), uid: Uid::ROOT, comm: "slurmstepd".into() };
        world.tell(Input::MkdirFailed(FailedMkdir { errno, actor }));
        assert_eq!(world.verdict().health, health);
    }
}

#[test]
fn the_advice_for_a_stray_fits_the_controllers_answer_and_the_way_the_daemon_was_started() {
    let kill = "run `cgsteward clean --kill`, or add \"kill\" to `enforce` in the config file";
    let mut world = World::with_stray(0);
    world.run_normally(Duration::from_secs(10));
    assert_eq!(
        world.advice(),
        format!("if the controller still lists the job, `scancel 0`; then {kill}")
    );
    world.run_normally(GRACE);
    assert_eq!(
        world.advice(),
        format!("the job may still be using them; to end it, `scancel 0`; then {kill}")
    );
    world.apply(Step::Cancel(0));
    world.run_normally(GRACE * 10);
    assert_eq!(world.advice(), kill);

    world.model.node.policy.enforce_is_from_flag = true;
    assert!(world.advice().ends_with("or add `kill` to the daemon's `--enforce`"));
    world.model.node.policy.enforce.insert(Repair::Kill);
    assert_eq!(world.advice(), "the daemon kills them once its budget is above 0");
}

#[test]
fn files_that_hang_are_a_warning_until_they_answer() {
    let mut world = World::with_stray(PBS_JOB);
    world.mom_down = true;
    world.run_normally(GRACE * 10);
    let verdict = world.verdict();
    assert_eq!(verdict.health, Health::Warning);
    assert!(verdict.summary.starts_with("no findings, 0 running; not checked: overdue"));
    world.mom_down = false;
    world.run_normally(GRACE * 10);
    assert!(!world.verdict().summary.contains("overdue"));
}

#[test]
fn only_a_scan_can_show_that_there_is_no_scheduler_tree() {
    let mut world = World::new();
    assert_eq!(world.model.notes(), [""; 0]);
    world.run_normally(Duration::from_secs(5));
    assert!(world.model.notes()[0].starts_with("no scheduler tree found"));
}
