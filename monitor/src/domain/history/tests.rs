//! Entries are put together into the right runs and gaps.

use super::*;

const FOUND: &str = "7 unwatched ,'reason':'found_running'";
const ALICE: &str = "7 described ,'uid':1000";
const BOB: &str = "7 described ,'uid':1001";

/// Each line is a job's name, an event, and any more fields, and its index is its time. A line
/// such as `daemon a 1` gives the boot and the pid for the lines after it. Only pid 9 runs now.
/// The name `-` stands for the node.
fn history(lines: &[&str]) -> History {
    let mut stamp = None;
    let entry = |(time, line): (usize, &&str)| {
        let [job, event, more] = line.splitn(3, ' ').chain([""]).collect::<Vec<_>>()[..3] else {
            unreachable!()
        };
        if job == "daemon" {
            stamp = Some(Stamp::after(None, event.into(), Pid(more.parse().unwrap()), 0));
            return None;
        }
        let more = more.replace('\'', "\"");
        let (scheduler, job) = if job == "-" { ("", "") } else { ("s", job) };
        let fields = format!(r#""scheduler":"{scheduler}","job":"{job}","event":"{event}"{more}"#);
        let entry = serde_json::from_str(&format!(r#"{{"time":"{time}",{fields}}}"#)).unwrap();
        Some((entry, stamp.clone()))
    };
    let present = Present { is_running: &|stamp| stamp.pid == Pid(9), is_expired: &|_, _| false };
    assemble(lines.iter().enumerate().filter_map(entry), &present)
}

fn runs(lines: &[&str]) -> Vec<JobHistory> {
    history(lines).jobs
}

fn supervisor(ticks: u32) -> String {
    format!("'supervisor':{{'pid':5,'start_ticks':{ticks}}}")
}

fn started_by(ticks: u32) -> String {
    format!("7 started ,'identity':{{{}}}", supervisor(ticks))
}

fn started_in(cgroup: u32) -> String {
    format!("7 started ,'identity':{{'cgroups':[{{'hierarchy':0,'id':{cgroup}}}]}}")
}

fn spans(runs: &[JobHistory]) -> Vec<(&str, Option<&str>, Option<&str>)> {
    runs.iter().map(|run| (&*run.id, run.started.as_deref(), run.ended.as_deref())).collect()
}

fn gaps(gaps: &[Gap]) -> Vec<(Option<&str>, Option<&str>, GapReason)> {
    gaps.iter().map(|gap| (gap.from.as_deref(), gap.until.as_deref(), gap.reason)).collect()
}

#[test]
fn a_restart_continues_a_run_and_a_requeue_starts_one() {
    let found = "7 finding ,'kind':'leaked','evidence':''";
    let runs = runs(&["7 started", "7 started", "7 ended", found, "daemon a 9", "7 started"]);
    assert_eq!(spans(&runs), [("7", Some("0"), Some("2")), ("7", Some("5"), None)]);
    assert_eq!([runs[0].summary(), runs[1].summary()], ["leaked, not always watched", ""]);
}

#[test]
fn after_a_crash_only_a_supervisor_that_lived_through_it_continues_the_run() {
    let after_crash = |daemon, ticks, user| {
        runs(&["daemon a 1", &started_by(10), ALICE, daemon, &started_by(ticks), FOUND, user])
    };
    let [run] = &after_crash("daemon a 9", 10, ALICE)[..] else { panic!("not one run") };
    assert_eq!(gaps(&run.unwatched), [(Some("2"), Some("5"), GapReason::DaemonLost)]);
    assert_eq!(after_crash("daemon a 9", 11, ALICE).len(), 2);
    assert_eq!(after_crash("daemon b 9", 10, ALICE).len(), 2);

    let [first, second] = &after_crash("daemon a 9", 11, BOB)[..] else { panic!("not two") };
    assert_eq!((first.uid, second.uid), (Some(Uid(1000)), Some(Uid(1001))));
    assert_eq!(gaps(&first.unwatched), [(Some("2"), None, GapReason::DaemonLost)]);
    assert_eq!(gaps(&second.unwatched), [(None, Some("5"), GapReason::FoundRunning)]);
}

#[test]
fn a_run_goes_on_under_any_of_its_supervisors() {
    let other = |ticks| format!("7 identified ,{}", supervisor(ticks));
    let (first, restart) = ("daemon a 1", "daemon a 9");
    let handed_over = [first, &started_by(10), &other(20), restart, &started_by(20), FOUND];
    let found_late = [first, &started_by(10), restart, &started_by(30), &other(10), FOUND];
    assert_eq!([runs(&handed_over).len(), runs(&found_late).len()], [1, 1]);
}

#[test]
fn a_job_with_no_supervisor_goes_on_only_if_it_is_found_in_its_cgroup_with_its_user() {
    let count = |after: &[&str]| {
        runs(&[&["daemon a 1", &started_in(40), ALICE, "daemon a 9"], after].concat()).len()
    };
    assert_eq!(count(&[&started_in(40), FOUND, ALICE]), 1);
    assert_eq!(count(&[&started_in(41), FOUND, ALICE]), 2);
    assert_eq!(count(&[&started_in(40), FOUND, BOB]), 2);
    assert_eq!(count(&[&started_in(40), ALICE]), 2);
}

#[test]
fn a_run_with_no_identity_goes_on_under_a_supervisor_that_is_old_enough() {
    let count = |start: &str| {
        let text = started_by(10).replace('\'', "\"").replace("7 started ", "");
        let line = |time: &str, rest: &str| {
            let text = format!(r#"{{"time":"{time}","scheduler":"s","job":"7",{rest}}}"#);
            (serde_json::from_str(&text).unwrap(), None)
        };
        let entries = [
            line("1", r#""event":"started""#),
            line("2", r#""event":"described""#),
            line(start, &format!(r#""event":"started"{text}"#)),
            line("4", r#""event":"unwatched","reason":"found_running""#),
        ];
        assemble(entries, &Present { is_running: &|_| true, is_expired: &|_, _| false }).jobs.len()
    };
    assert_eq!([count("1"), count("3")], [1, 2]);
    assert_eq!(runs(&["7 started", ALICE, "7 started", BOB]).len(), 2);
}

#[test]
fn what_is_found_after_a_reboot_is_not_added_to_an_earlier_run() {
    let found = "7 finding ,'kind':'leaked','evidence':''";
    let runs = runs(&["daemon a 1", &started_by(10), ALICE, "daemon b 9", found]);
    assert_eq!((runs[0].findings.len(), runs[1].uid), (0, None));
    assert_eq!(gaps(&runs[1].unwatched), [(None, Some("4"), GapReason::NotRecorded)]);
}

#[test]
fn each_stretch_that_was_not_watched_has_its_times() {
    let unwatched = |reason| format!("7 unwatched ,'reason':'{reason}'");
    let (start, lost) = (started_by(10), unwatched("events_lost"));
    let (stopped, no_probe) = (unwatched("daemon_stopped"), unwatched("no_probe"));
    let first = ["daemon a 1", &start, &lost, &lost, &stopped];
    let run = runs(&[first, ["daemon a 2", &start, FOUND, &no_probe, "7 ended"]].concat());
    let expected = [
        (None, Some("3"), GapReason::EventsLost),
        (Some("4"), Some("7"), GapReason::DaemonStopped),
        (Some("8"), Some("9"), GapReason::NoProbe),
    ];
    assert_eq!(gaps(&run[0].unwatched), expected);
    assert_eq!(gaps(&runs(&["daemon a 9", &start, ALICE])[0].unwatched), []);
    let crashed = runs(&["daemon a 1", &start, ALICE, "8 ended"]);
    assert_eq!(gaps(&crashed[0].unwatched), [(Some("3"), None, GapReason::DaemonLost)]);
}

#[test]
fn a_slots_jobs_stay_apart_and_none_takes_another_users_findings() {
    let runs = runs(&[
        "daemon a 9",
        "slot started ,'supervisor':{'pid':5,'start_ticks':1}",
        "slot described ,'id':'1.0','uid':1000",
        "slot started ,'supervisor':{'pid':6,'start_ticks':2}",
        "slot described ,'id':'1.0','uid':1001",
        "1.0 finding ,'kind':'orphan','evidence':''",
    ]);
    let told = Vec::from_iter(runs.iter().map(|run| (run.uid, run.findings.len())));
    assert_eq!(told, [(Some(Uid(1000)), 0), (Some(Uid(1001)), 0), (None, 1)]);
}

#[test]
fn where_users_choose_the_ids_none_is_shown_what_an_earlier_job_with_theirs_may_have_left() {
    let found = |kind| format!("7 finding ,'kind':'{kind}','evidence':''");
    let run = runs(&["7 started", BOB, &found("leftover_memory"), &found("stuck")]).remove(0);
    for (scheduler, shown) in [("cgsteward", 1), ("slurm", 2)] {
        let mut run = JobHistory { scheduler: scheduler.to_owned(), ..run.clone() };
        assert!(run.keep_to_user(Uid(1001), &crate::testing::schedulers()));
        assert_eq!(run.findings.len(), shown);
    }
}

#[test]
fn an_array_task_is_found_by_each_of_its_ids() {
    let run = runs(&["7 described ,'array_id':'6_5'"]).remove(0);
    assert_eq!(
        ["7", "6_5", "6", "6_", "5"].map(|id| run.has_id(id)),
        [true, true, true, false, false]
    );
}

#[test]
fn the_times_with_no_daemon_are_told_though_no_job_was_seen_in_them() {
    let stop = "- unwatched ,'reason':'daemon_stopped'";
    let stuck = "7 unkillable ,'processes':[]";
    let stopped = ["daemon a 1", "- watching", stop];
    let crashed = ["daemon a 2", "- watching", "7 ended", "8 started", "daemon a 3", stuck];
    let all = history(&[&stopped[..], &crashed, &["daemon b 9", "- watching"]].concat());
    let expected = [
        (Some("2"), Some("4"), GapReason::DaemonStopped),
        (Some("5"), Some("10"), GapReason::DaemonLost),
    ];
    assert_eq!((gaps(&all.unwatched), all.jobs.len()), (expected.into(), 2));
    assert_eq!(gaps(&history(&stopped).unwatched), [(Some("2"), None, GapReason::DaemonStopped)]);
    assert_eq!(gaps(&history(&crashed).unwatched), [(Some("2"), None, GapReason::DaemonLost)]);
}
