//! A table of cases for each proof.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::job_end::{Silence, Unproved, check_epilog, check_no_life, prove_end};
use super::user_jobs::{ControllersWord, PresentJobs};
use super::victims::{self, Member};
use crate::domain::controller::{JobAnswer, Verdict};
use crate::domain::descent::Lineage;
use crate::domain::epilog::{CallId, Caller, Epilog, Reach};
use crate::domain::error::TaskError;
use crate::domain::evidence::Process;
use crate::domain::ids::{Pid, ProcessId, Time, Uid};
use crate::domain::job::{JobKey, JobName};
use crate::domain::outcome::{Exemption, PossibleJob, Refusal};
use crate::domain::path::CgroupPath;
use crate::domain::processes::{JobLocation, Location, ProcessEntry, ProcessTable, Spared};
use crate::domain::supervisors::{Doubt, DoubtScope, Liveness, Supervisor, Supervisors};
use crate::testing::schedulers;

const ALICE: Uid = Uid(1000);
const BOB: Uid = Uid(1001);
/// The second at which each table is read.
const READ: u64 = 200;

fn at(second: u64) -> Time {
    Time(Duration::from_secs(second))
}

fn id(pid: u32) -> ProcessId {
    ProcessId { pid: Pid(pid), start_ticks: 1 }
}

fn job(scheduler: &str, number: u32) -> JobKey {
    JobKey { scheduler: schedulers().named(scheduler).unwrap(), name: JobName::Number(number) }
}

/// Process 7, of lineage 1, which started at this second.
fn process(uid: Uid, job: Option<JobKey>, started: u64) -> ProcessEntry {
    let job = job.map(|key| JobLocation { key, tree: None, user: None });
    ProcessEntry {
        process: Process {
            id: id(7),
            uid,
            comm: String::new(),
            state: 'S',
            age_seconds: READ - started,
            wait_channel: None,
            exiting: false,
        },
        thread: Pid(7),
        resident_bytes: 0,
        parent: None,
        location: Arc::new(Location { job, in_scope: true, ..Location::default() }),
        lineage: Some(Lineage(1)),
        supervises: None,
        spared: None,
        is_exempt: false,
        rootless: None,
        devices: Vec::new(),
    }
}

fn table(entries: Vec<ProcessEntry>) -> ProcessTable {
    ProcessTable {
        began: at(READ),
        finished: at(READ),
        entries,
        supervisors: Supervisors::default(),
        running: BTreeMap::new(),
        users: BTreeMap::new(),
        kernel: None,
        unreadable: 0,
        scripts: Vec::new(),
        devices: Default::default(),
    }
}

#[test]
fn a_job_shows_no_life_only_if_it_has_no_supervisor_or_its_slot_has_a_later_one() {
    let (slot, supervisor) = (job("htcondor", 1), Supervisor { process: id(5), title: None });
    let mut supervisors = Supervisors::default();
    supervisors.add(slot.clone(), supervisor.clone());
    let (supervised, doubt) = (Liveness::Supervised(supervisor), Doubt::Other("hidden"));
    let alive = Refusal::SupervisorAlive { program: "condor_starter", pid: Pid(5) };
    for (liveness, own_supervisor, expected) in [
        (Liveness::Absent, None, Ok(())),
        (Liveness::Absent, Some(id(4)), Ok(())),
        (Liveness::Absent, Some(id(5)), Err(alive.clone())),
        (supervised.clone(), None, Err(alive.clone())),
        (supervised.clone(), Some(id(5)), Err(alive)),
        (supervised, Some(id(4)), Ok(())),
        (Liveness::Active("listed".into()), None, Err(Refusal::JobActive("listed".into()))),
        (Liveness::Unknown(doubt.clone()), None, Err(Refusal::Unknown(doubt.clone()))),
        (Liveness::Unknown(doubt.clone()), Some(id(4)), Err(Refusal::Unknown(doubt))),
    ] {
        let found = check_no_life(slot.scheduler, liveness.clone(), own_supervisor, &supervisors);
        assert_eq!(found, expected, "{liveness:?}, {own_supervisor:?}");
    }
}

#[test]
fn an_end_needs_the_grace_period_and_any_controllers_later_word_and_is_good_for_ten_seconds() {
    let answer = |asked, verdict| Some(JobAnswer { asked: at(asked), verdict });
    // The silence begins at second 100, and the grace period is 60 s.
    for (scheduler, last_seen, answer, expires) in [
        ("slurm", 160, answer(170, Verdict::Ended), Ok(180)),
        ("slurm", 159, answer(170, Verdict::Ended), Err(Unproved::InGracePeriod)),
        ("slurm", 160, None, Err(Unproved::AwaitsController)),
        ("slurm", 160, answer(99, Verdict::Ended), Err(Unproved::AwaitsController)),
        (
            "slurm",
            160,
            answer(170, Verdict::Listed("RUNNING".into())),
            Err(Unproved::AwaitsController),
        ),
        ("slurm", 160, answer(170, Verdict::Requeued), Err(Unproved::AwaitsController)),
        ("slurm", 160, answer(170, Verdict::Awaited), Err(Unproved::AwaitsController)),
        (
            "pbs",
            160,
            answer(170, Verdict::NoAnswer(TaskError::new("down"))),
            Err(Unproved::AwaitsController),
        ),
        ("htcondor", 160, None, Ok(170)),
        ("htcondor", 159, None, Err(Unproved::InGracePeriod)),
        ("cgsteward", 160, answer(170, Verdict::Ended), Err(Unproved::Unprovable)),
    ] {
        let silence = Silence { since: at(100), last_seen: at(last_seen) };
        let proof = prove_end(
            job(scheduler, 1).scheduler,
            silence,
            Duration::from_mins(1),
            answer.as_ref(),
        );
        let found = proof.map(|proof| (0..).find(|&now| proof.check(at(now)).is_err()).unwrap());
        assert_eq!(found, expires, "{scheduler}, {last_seen}, {answer:?}");
    }
}

#[test]
fn an_epilog_proves_an_end_while_its_caller_and_runner_live_and_until_its_timeout() {
    let caller = Caller {
        process: id(1),
        user: None,
        run_id: None,
        runner: Some(id(2)),
        node: String::new(),
        supervisor: None,
        own_cgroup: None,
        reach: Reach::Files,
    };
    let epilog = Epilog {
        call: CallId(0),
        scheduler: job("pbs", 1).scheduler,
        job_id: None,
        caller,
        until: at(30),
    };
    for (exited, now, holds) in [(3, 30, true), (3, 31, false), (1, 0, false), (2, 0, false)] {
        assert_eq!(check_epilog(&epilog, |process| process == id(exited), at(now)).is_ok(), holds);
    }
}

#[test]
fn a_user_has_no_job_only_if_every_job_is_known_to_be_another_users() {
    use ControllersWord::{ListsJob, NoJob, NotAsked, ToBeAsked};
    let (ended, other, slot) = (job("slurm", 1), job("slurm", 2), job("htcondor", 3));
    let of = |uid, job: &JobKey, started| process(uid, Some(job.clone()), started);
    let own = Err(PossibleJob::Own { job: other.clone(), process: Some(Pid(7)) });
    let anonymous = |job: &JobKey| Err(PossibleJob::Anonymous(job.clone()));
    let cases = [
        (vec![process(ALICE, None, 1), of(ALICE, &ended, 1)], NotAsked, Ok(())),
        (vec![of(ALICE, &other, 1)], NoJob(at(100)), own.clone()),
        (vec![of(BOB, &other, 1), of(ALICE, &other, 2)], ToBeAsked, own),
        (vec![of(Uid::ROOT, &other, 101)], NoJob(at(100)), anonymous(&other)),
        (vec![of(Uid::ROOT, &other, 99)], NoJob(at(100)), Ok(())),
        (vec![of(Uid::ROOT, &other, 99)], NotAsked, anonymous(&other)),
        (vec![of(Uid::ROOT, &other, 101)], ToBeAsked, Ok(())),
        (vec![of(Uid::ROOT, &other, 101), of(BOB, &other, 102)], NotAsked, Ok(())),
        (vec![of(Uid::ROOT, &slot, 1)], NoJob(at(100)), anonymous(&slot)),
        (vec![of(Uid::ROOT, &slot, 1)], ToBeAsked, anonymous(&slot)),
        (vec![], ListsJob, Err(PossibleJob::Listed)),
    ];
    for (index, (entries, word, expected)) in cases.into_iter().enumerate() {
        let jobs = PresentJobs::in_table(&table(entries), &[Uid::ROOT].into());
        assert_eq!(jobs.check_user_has_none(ALICE, Some(&ended), word), expected, "case {index}");
    }

    let mut blind = table(Vec::new());
    blind.supervisors.add_doubt(DoubtScope::All, Doubt::Other("hidden"));
    let found =
        PresentJobs::in_table(&blind, &[].into()).check_user_has_none(ALICE, None, NoJob(at(100)));
    assert_eq!(found, Err(PossibleJob::Unseen(Doubt::Other("hidden"))));
}

#[test]
fn only_a_users_own_process_outside_every_job_is_a_victim() {
    type Change = fn(&mut ProcessEntry);
    // Each case says whether the process is then an orphan, an outsider, and a keeper of files.
    let cases: [(Change, [bool; 3]); 11] = [
        (|_| (), [true, true, true]),
        (|it| it.process.uid = BOB, [false, false, true]),
        (|it| it.lineage = Some(Lineage(2)), [false, true, false]),
        (|it| it.lineage = None, [false, true, false]),
        (|it| it.process.id.start_ticks = 2, [true, false, true]),
        (|it| *it = process(ALICE, Some(job("slurm", 2)), 1), [false, false, true]),
        (|it| it.location = Arc::default(), [false, false, true]),
        (|it| it.spared = Some(Spared::ExemptUser), [false, false, true]),
        (|it| it.spared = Some(Spared::Unreadable("cgroups")), [false, false, true]),
        (|it| it.spared = Some(Spared::InSchedulersUnit), [true, false, true]),
        (|it| it.spared = Some(Spared::SchedulerDaemon), [false, false, false]),
    ];
    for (index, (change, expected)) in cases.into_iter().enumerate() {
        let (mut table, lineages) = (table(vec![process(ALICE, None, 1)]), [Lineage(1)].into());
        change(&mut table.entries[0]);
        let found = [
            !victims::orphans(&table, ALICE, &lineages).is_empty(),
            !victims::outsiders(&table, ALICE, &[id(7)].into()).is_empty(),
            victims::has_descendant(&table, &lineages),
        ];
        assert_eq!(found, expected, "case {index}");
    }
}

#[test]
fn the_child_of_a_supervisor_is_no_victim_although_its_job_has_no_cgroup() {
    let supervisor =
        ProcessEntry { supervises: Some(job("slurm", 2)), ..process(Uid::ROOT, None, 1) };
    let table =
        table(vec![supervisor, ProcessEntry { parent: Some(0), ..process(ALICE, None, 2) }]);
    assert!(victims::orphans(&table, ALICE, &[Lineage(1)].into()).is_empty());
    assert!(victims::outsiders(&table, ALICE, &[id(7)].into()).is_empty());
}

#[test]
fn a_member_that_is_not_the_jobs_alone_or_is_exempt_keeps_the_job_alive() {
    let (plain, other) = (Member::default, CgroupPath::new("/job_2"));
    for (member, expected) in [
        (plain(), Ok(())),
        (Member { is_init_or_ourselves: true, ..plain() }, Err(Exemption::InitOrOurselves)),
        (Member { is_scheduler_daemon: true, ..plain() }, Err(Exemption::SchedulerDaemon)),
        (Member { site_exemption: Some(Exemption::User), ..plain() }, Err(Exemption::User)),
        (Member { other_job: Some(other.clone()), ..plain() }, Err(Exemption::AlsoIn(other))),
    ] {
        assert_eq!(victims::check_member(member), expected);
    }
}
