//! What a daemon records lets a reader tell runs apart, and tell when it was not watching.

use super::*;
use crate::domain::event::Actor;
use crate::domain::history::{
    Dated, Gap, GapReason, History, JobHistory, Present, Stamp, Watch, assemble,
};
use crate::domain::ids::{CgroupId, HierarchyId, Pid, Uid};
use crate::testing::schedulers;

fn at(seconds: u64) -> Time {
    Time(Duration::from_secs(seconds))
}

fn dir() -> JobDir {
    schedulers().job_of(&CgroupPath::new("/slurm/uid_1/job_7".to_owned())).unwrap()
}

fn started_at(seconds: u64) -> Option<ProcessId> {
    Some(ProcessId { pid: Pid(5), start_ticks: seconds })
}

/// A tick of its clock is a second.
fn daemon(since: u64, sees_oom_kills: bool) -> Runs {
    let (mut runs, since) = (Runs::default(), at(since));
    let nanoseconds_per_tick = 1_000_000_000;
    runs.start_recording(Watch { since, uptime: since.0, nanoseconds_per_tick, sees_oom_kills });
    runs
}

fn find(runs: &mut Runs, started: u64, uid: u32, now: u64) {
    runs.on_running(&dir().key, started_at(started), at(now));
    runs.describe(&dir().key, JobDetails { uid: Some(Uid(uid)), ..JobDetails::default() }, at(now));
}

fn oom_kill(runs: &mut Runs, time: u64) {
    let task = ProcessId { pid: Pid(6), start_ticks: 0 };
    let event = Event {
        change: Change::OomKill {
            task,
            comm: "a".into(),
            limit_bytes: None,
            limit_depth: 0,
            charged_bytes: 0,
        },
        hierarchy: HierarchyId::UNIFIED,
        id: CgroupId(1),
        path: dir().top,
        time: at(time),
        actor: Actor { pid: task.pid, uid: Uid(1000), comm: "a".into() },
    };
    runs.on_event(&dir(), &event);
}

/// Reads what these daemons wrote one after the other. The last of them still runs.
fn read<const N: usize>(daemons: [Runs; N]) -> Vec<JobHistory> {
    read_all(daemons).jobs
}

fn read_all<const N: usize>(daemons: [Runs; N]) -> History {
    let mut entries = Vec::new();
    for (pid, daemon) in (1..).zip(daemons) {
        for (when, what) in daemon.unwritten {
            let seconds = match when {
                When::At(time) => time.0.as_secs(),
                When::StartOf(process) => process.start_ticks,
            };
            let stamp = Stamp::after(None, "boot".to_owned(), Pid(pid), 0);
            entries.push((Dated { time: format!("{seconds:03}"), what }, Some(stamp)));
        }
    }
    let is_running = |stamp: &Stamp| stamp.pid.0 as usize == N;
    assemble(entries, &Present { is_running: &is_running, is_expired: &|_, _| false })
}

fn gaps(job: &JobHistory) -> Vec<(Option<&str>, Option<&str>, GapReason)> {
    job.unwatched
        .iter()
        .map(|gap| (gap.from.as_deref(), gap.until.as_deref(), gap.reason))
        .collect()
}

#[test]
fn an_id_that_runs_again_after_a_crash_has_two_runs_each_with_its_user() {
    for second_start in [30, 50] {
        let (mut crashed, mut next) = (daemon(10, true), daemon(40, true));
        find(&mut crashed, 20, 1000, 21);
        find(&mut next, second_start, 1001, 51);
        next.on_end(&dir().key, at(60));
        let jobs = read([crashed, next]);
        let told = Vec::from_iter(jobs.iter().map(|job| (job.uid, job.ended.as_deref())));
        assert_eq!(told, [(Some(Uid(1000)), None), (Some(Uid(1001)), Some("060"))]);
        assert_eq!(jobs[1].unwatched.is_empty(), second_start > 40);
    }
}

#[test]
fn a_stop_is_a_gap_in_the_run_that_lives_through_it() {
    let (mut stopped, mut next) = (daemon(10, true), daemon(40, true));
    find(&mut stopped, 20, 1000, 21);
    stopped.on_stop(at(30));
    // The new daemon first hears of the job through the launch of another step.
    next.on_life(&dir().key, started_at(41), at(41));
    find(&mut next, 20, 1000, 42);
    let [job] = &read([stopped, next])[..] else { panic!("not one run") };
    assert_eq!(gaps(job), [(Some("030"), Some("040"), GapReason::DaemonStopped)]);
    assert_eq!(job.why_killed(), ["It is not known whether it had an OOM kill."]);
}

#[test]
fn a_run_without_the_probe_is_unwatched_from_its_start_to_its_end() {
    let mut runs = daemon(10, false);
    find(&mut runs, 20, 1000, 21);
    runs.on_end(&dir().key, at(30));
    assert_eq!(gaps(&read([runs])[0]), [(Some("020"), Some("030"), GapReason::NoProbe)]);
}

#[test]
fn lost_events_concern_only_the_runs_of_that_time_and_take_two_entries() {
    let mut runs = daemon(10, true);
    find(&mut runs, 20, 1000, 21);
    let before = runs.unwritten.len();
    (30..90).for_each(|time| runs.on_events_lost(at(time)));
    assert_eq!(runs.unwritten.len(), before + 1);
    runs.on_end(&dir().key, at(100));
    find(&mut runs, 110, 1000, 111);
    let [first, second] = &read([runs])[..] else { panic!("not two runs") };
    assert_eq!(gaps(first), [(None, Some("089"), GapReason::EventsLost)]);
    assert_eq!(second.why_killed(), ["No OOM kill was seen."]);
}

#[test]
fn an_oom_kill_that_comes_before_its_run_is_known_is_kept_for_that_run() {
    let mut runs = daemon(10, true);
    oom_kill(&mut runs, 15);
    oom_kill(&mut runs, 21);
    find(&mut runs, 20, 1000, 22);
    let [job] = &read([runs])[..] else { panic!("not one run") };
    assert_eq!(Vec::from_iter(job.oom_kills.iter().map(|kill| &*kill.time)), ["021"]);
}

#[test]
fn a_count_of_oom_kills_that_met_the_bound_is_not_given_as_the_whole() {
    let mut runs = daemon(10, true);
    find(&mut runs, 20, 1000, 21);
    (30..90).for_each(|time| oom_kill(&mut runs, time));
    let [job] = &read([runs])[..] else { panic!("not one run") };
    assert_eq!(job.oom_kills.len(), MAX_EVENTS_PER_RUN);
    assert_eq!(job.why_killed()[1], "It may have had more OOM kills.");
}

#[test]
fn entries_that_a_full_queue_dropped_are_a_gap() {
    let mut runs = daemon(10, true);
    find(&mut runs, 20, 1000, 21);
    let filler = (When::At(at(22)), runs.unwritten.last().unwrap().1.clone());
    runs.unwritten.resize(MAX_UNWRITTEN, filler);
    oom_kill(&mut runs, 30);
    runs.unwritten.truncate(3);
    runs.on_written(at(40));
    assert_eq!(gaps(&read([runs])[0]), [(None, Some("040"), GapReason::NotRecorded)]);
}

#[test]
fn whole_jobs_that_a_full_queue_dropped_are_a_gap_of_the_node() {
    let schedulers = schedulers();
    for is_stopped in [false, true] {
        let mut runs = daemon(10, true);
        for id in 0..1500 {
            let path = CgroupPath::new(format!("/slurm/uid_1/job_{}", id + 1));
            let (key, time) = (schedulers.job_of(&path).unwrap().key, 1000 + id);
            runs.on_running(&key, started_at(time), at(time));
            runs.on_end(&key, at(time));
        }
        // The stop's write is the first that succeeds, or an earlier one is.
        if is_stopped {
            runs.on_stop(at(5000));
        } else {
            let written = std::mem::take(&mut runs.unwritten);
            runs.on_written(at(5000));
            runs.unwritten.splice(..0, written);
        }
        let History { jobs, unwatched } = read_all([runs]);
        let last = jobs.iter().filter_map(|job| job.ended.clone()).max();
        assert!(jobs.len() < 1500);
        let gap = Gap { from: last, until: Some("5000".into()), reason: GapReason::NotRecorded };
        assert_eq!(unwatched[0], gap);
    }
}

#[test]
fn a_run_whose_end_was_dropped_is_not_said_to_have_been_watched() {
    let mut runs = daemon(10, true);
    find(&mut runs, 20, 1000, 21);
    let written = std::mem::take(&mut runs.unwritten);
    runs.unwritten.resize(MAX_UNWRITTEN, written[0].clone());
    runs.on_end(&dir().key, at(30));
    runs.unwritten.clear();
    runs.on_written(at(400));
    runs.unwritten.splice(..0, written);
    assert_eq!(gaps(&read([runs])[0]), [(None, Some("400"), GapReason::NotRecorded)]);
}

/// Its one run has lasted from 20 to 30, and was forgotten at 40.
fn with_a_forgotten_run() -> Runs {
    let mut runs = daemon(10, true);
    find(&mut runs, 20, 1000, 21);
    runs.on_end(&dir().key, at(30));
    runs.forget_ended(at(40), |_| false);
    runs
}

#[test]
fn a_reading_that_began_before_the_end_of_a_forgotten_run_starts_no_other() {
    for (started, began, count) in [(20, 29, 1), (45, 46, 2)] {
        let mut runs = with_a_forgotten_run();
        runs.on_running(&dir().key, started_at(started), at(began));
        assert_eq!(read([runs]).len(), count);
    }
}

#[test]
fn late_events_give_a_forgotten_run_one_oom_kill_and_the_peak_of_its_own_cgroup() {
    let mut runs = with_a_forgotten_run();
    (28..30).for_each(|time| oom_kill(&mut runs, time));
    for (removed, peak_bytes) in [(35, 100), (45, 200)] {
        let (path, time) = (dir().top, at(removed));
        runs.on_final_usage(&dir(), &FinalUsage { path, time, peak_bytes, limit_bytes: None });
    }
    let [job] = &read([runs])[..] else { panic!("not one run") };
    assert_eq!((job.oom_kills.len(), job.peak_bytes), (1, Some(100)));
}

#[test]
fn a_slow_reading_of_a_slot_starts_a_run_only_for_a_later_starter() {
    let slot = schedulers().job_of(&CgroupPath::new("/htcondor/_x_slot1@h")).unwrap().key;
    for (started, count) in [(15, 1), (20, 1), (28, 2)] {
        let mut runs = daemon(10, true);
        runs.on_running(&slot, started_at(20), at(21));
        runs.on_end(&slot, at(30));
        runs.forget_ended(at(40), |_| false);
        runs.on_running(&slot, started_at(started), at(29));
        assert_eq!(read([runs]).len(), count, "with a starter of second {started}");
    }
}
