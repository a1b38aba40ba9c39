//! What is recorded of each dry run, and what counts as a later use of its targets.

use std::sync::Arc;

use super::*;
use crate::domain::action::{Action, Operation, OutsideKill, UserPurge};
use crate::domain::ids::{HierarchyId, Pid};
use crate::domain::leftovers::{LeftoverObject, ObjectKind, ObjectName};
use crate::domain::outcome::{Effect, Outcome, Refusal};
use crate::domain::repairs::{Amount, TargetProcess, Targets};
use crate::domain::roots::Roots;
use crate::testing::record::FakeRecord;
use crate::testing::{daemon_policy, root};

const ALICE: Uid = Uid(1000);

struct Bench {
    recorder: RepairRecorder,
    node: NodeState,
    now: Time,
    record: FakeRecord,
}

fn process(pid: u32) -> ProcessId {
    ProcessId { pid: Pid(pid), start_ticks: 1 }
}

fn path(name: &str) -> ObjectName {
    ObjectName::Path(format!("/scratch/{name}"))
}

impl Bench {
    fn new() -> Self {
        let roots = Arc::new(Roots::new(vec![root(HierarchyId::UNIFIED)]));
        let mut node = NodeState::new(daemon_policy(10), roots);
        let now = Time::default();
        node.last_scan = Some(now);
        Self { recorder: Self::recorder(now), node, now, record: FakeRecord::default() }
    }

    fn recorder(since: Time) -> RepairRecorder {
        let watch = Watch { since, uptime: since.0, nanoseconds_per_tick: 1, sees_oom_kills: true };
        RepairRecorder::new(watch)
    }

    fn restart(&mut self) {
        self.recorder = Self::recorder(self.now);
    }

    /// Lets enough time pass for one look, and performs the tasks.
    fn pass(&mut self) {
        self.now = self.now + MAX_INTERVAL;
        loop {
            let mut agenda = Agenda::new(self.now);
            self.recorder.plan(&self.node, &Runs::default(), &mut agenda);
            let Some(Task::RecordRepairs(task)) = agenda.tasks.pop() else { return };
            let result = self.record.perform(task);
            self.recorder.on_result(result, self.now);
        }
    }

    fn act(&mut self, operation: Operation, outcome: Outcome, targets: Targets) {
        let effect = Effect { targets: Some(Box::new(targets)), ..Effect::default() };
        let result = ActionResult { action: Action::new(operation, ""), outcome, effect };
        self.recorder.on_action(&Runs::default(), &result, self.now);
        self.pass();
    }

    fn kill(&mut self, outcome: Outcome, pids: &[u32]) {
        let (user_name, processes) = ("alice".to_owned(), [].into());
        let kill = OutsideKill { user: ALICE, user_name, processes, user_unlisted: self.now };
        let target =
            |&pid: &u32| TargetProcess { id: process(pid), program: format!("/bin/p{pid}") };
        let targets = Targets {
            uid: Some(ALICE),
            amount: Amount { processes: pids.len() as u64, ..Amount::default() },
            processes: pids.iter().map(target).collect(),
            ..Targets::default()
        };
        self.record.sighting.activity.extend(pids.iter().map(|&pid| (process(pid), 0)));
        self.act(Operation::KillOutside(kill), outcome, targets);
    }

    fn purge(&mut self, outcome: Outcome, entries: &[(&str, u64)]) {
        let purge = UserPurge {
            user: ALICE,
            user_name: "alice".to_owned(),
            user_unlisted: self.now,
            keep_for: Duration::ZERO,
            requeued: None,
            ended_jobs: [].into(),
            creators: Vec::new(),
        };
        let object = |&(name, bytes): &(&str, u64)| LeftoverObject {
            kind: ObjectKind::Scratch,
            name: path(name),
            bytes,
            uid: ALICE,
        };
        let (objects, bytes) = (entries.len() as u64, entries.iter().map(|(_, size)| size).sum());
        let targets = Targets {
            uid: Some(ALICE),
            amount: Amount { objects, bytes, ..Amount::default() },
            objects: entries.iter().map(object).collect(),
            ..Targets::default()
        };
        self.act(Operation::PurgeScratch(purge), outcome, targets);
    }

    fn run(&mut self, pid: u32) {
        *self.record.sighting.activity.get_mut(&process(pid)).unwrap() += 1;
    }
}

#[test]
fn a_kill_that_is_proposed_again_after_a_restart_counts_once_and_a_refused_one_never() {
    let mut bench = Bench::new();
    bench.kill(Refusal::NoProcessLeft.into(), &[9]);
    bench.kill(Outcome::DryRun, &[10, 11]);
    bench.restart();
    bench.kill(Outcome::DryRun, &[11, 12]);
    assert_eq!(bench.record.file.len(), 1);

    bench.record.sighting.activity.clear();
    bench.pass();
    bench.kill(Outcome::DryRun, &[13]);
    let state = |record: &RepairRecord| (record.targets.processes[0].id.pid.0, record.is_pending);
    let states = BTreeMap::from_iter(bench.record.file.values().map(state));
    assert_eq!(states, [(10, false), (13, true)].into());
}

#[test]
fn only_a_process_that_sleeps_until_its_user_has_a_job_counts_as_used() {
    let (server, runaway, forgotten) = (10, 11, 12);
    let mut bench = Bench::new();
    bench.kill(Outcome::DryRun, &[server, runaway, forgotten]);
    bench.run(runaway);
    bench.pass();
    bench.recorder.on_job_of(ALICE);
    bench.run(runaway);
    bench.pass();
    assert_eq!(bench.record.evidence(), [""; 0]);

    // The job can have ended at any time up to the next look.
    bench.run(server);
    bench.pass();
    assert_eq!(
        bench.record.evidence(),
        ["/bin/p10 slept until the user had another job here, and then ran"]
    );
}

#[test]
fn each_scratch_entry_counts_once_with_its_latest_size() {
    let mut bench = Bench::new();
    bench.purge(Outcome::DryRun, &[("a", 100)]);
    bench.purge(Outcome::DryRun, &[("a", 150), ("b", 7)]);
    bench.restart();
    bench.purge(Outcome::DryRun, &[("a", 150), ("b", 7)]);
    let amounts =
        bench.record.file.values().map(|it| (it.targets.amount.objects, it.targets.amount.bytes));
    assert_eq!(Vec::from_iter(amounts), [(1, 150), (1, 7)]);
}

#[test]
fn an_entry_that_goes_counts_as_used_only_beside_a_later_job_and_unless_we_purged_it() {
    let evidence_after = |has_job: bool, is_purged: bool| {
        let mut bench = Bench::new();
        bench.purge(Outcome::DryRun, &[("a", 1)]);
        if is_purged {
            bench.purge(Outcome::Done, &[("a", 1)]);
        }
        if has_job {
            bench.recorder.on_job_of(ALICE);
        }
        bench.record.sighting.gone = vec![path("a")];
        bench.pass();
        assert!(bench.record.file.values().all(|record| !record.is_pending));
        bench.record.evidence().concat()
    };
    let deleted = "while the user had another job here, something deleted /scratch/a";
    assert_eq!(evidence_after(true, false), deleted);
    assert_eq!([evidence_after(false, false), evidence_after(true, true)], [""; 2]);
}

#[test]
fn a_target_that_cannot_be_read_stays_pending_and_is_marked() {
    let mut bench = Bench::new();
    bench.kill(Outcome::DryRun, &[10]);
    bench.record.sighting = Sighting { has_gap: true, ..Sighting::default() };
    bench.pass();
    assert!(bench.record.file.values().all(|record| record.is_pending && record.has_gap));
}

#[test]
fn a_full_disk_is_reported_and_loses_no_repair() {
    let mut bench = Bench::new();
    bench.record.is_disk_full = true;
    bench.kill(Outcome::DryRun, &[10]);
    assert!(bench.recorder.failure.is_some() && bench.record.file.is_empty());
    bench.record.is_disk_full = false;
    bench.pass();
    assert!(bench.recorder.failure.is_none() && bench.record.file.len() == 1);
}
