//! The history tells what became of each job, to those who may know.

use std::os::unix::process::CommandExt;
use std::process::Stdio;

use cgsteward_tests::cgroup::{SlurmTree, attach, is_v1, limit_file, mount};
use cgsteward_tests::fake::{self, Running, Supervisor};
use cgsteward_tests::steward::{Report, Steward, text};
use cgsteward_tests::{sh, wait_until, write};
use serde_json::Value;

#[test]
fn a_jobs_oom_kills_moves_peak_and_leak_are_told_through_a_restart() {
    let (tree, steward) = (SlurmTree::new(), Steward::new("grace = '1s'"));
    let (daemon, stepd, task) = (steward.daemon(""), fake::stepd(1), fake::task());
    let step = tree.plant_with(1, task.pid()).pop().unwrap();
    let top = step.parent().unwrap();
    if !is_v1() {
        write(top.join("cgroup.subtree_control"), "+memory");
    }
    steward.wait_for_history(1, |job| job["started"].is_string());
    for (limited, mebibytes) in [(top, 30), (&step, 10)] {
        write(limited.join(limit_file()), mebibytes << 20);
        let mut eater = Running::start(fake::actor("eat 100").stdin(Stdio::piped()));
        tree.plant_with(1, eater.pid());
        drop(eater.0.stdin.take());
        assert!(!eater.0.wait().unwrap().success());
    }
    attach(&mount("memory"), task.pid());
    steward.wait_for_history(1, |job| job["moves"][0]["pid"] == task.pid());
    assert!(daemon.stop().success());
    let stopped = "UTC on: the daemon was stopped.";
    assert!(steward.text("history 1").contains(stopped));
    assert!(steward.text("history 2").contains(stopped));

    let _daemon = steward.daemon("--enforce remove");
    drop((task, stepd));
    let job = steward
        .wait_for_history(1, |job| job["peak_bytes"].is_u64() && job["actions"][0].is_object());
    assert_eq!(steward.json("history").list("jobs").len(), 1);
    assert_eq!(job["limit_bytes"], 30 << 20);
    assert!((25 << 20..31 << 20).contains(&job["peak_bytes"].as_u64().unwrap()), "{job}");
    assert!(text(&job["started"]) < text(&job["ended"]));
    let story = steward.text("history 1");
    for words in [
        "(task) in step_0: the job reached its memory limit of 30.0 MiB",
        "(task) in step_0: the job's step_0 reached its memory limit of 10.0 MiB",
        "uid 0) moved process",
        "cgsteward removed slurm job 1",
        "The OOM killer ended 2 processes, since the job reached",
        "UTC: the daemon was stopped.",
        "It may have had more OOM kills.",
    ] {
        assert!(story.contains(words), "{words} in {story}");
    }
}

#[test]
fn a_crash_joins_no_two_runs_and_a_step_of_the_clock_loses_none() {
    let steward = Steward::new("grace = '1s'\nhistory.max_age = '30d'");
    let start = |job, uid| {
        let mut supervisor = Supervisor::of_user(job, uid);
        supervisor.run("true");
        steward.wait_for_history(job, |job| job["uid"] == uid);
        supervisor
    };
    let run = |job, uid| {
        drop(start(job, uid));
        steward.wait_for_history(job, |job| job["ended"].is_string());
    };
    let (daemon, first) = (steward.daemon(""), start(1, 1000));
    drop(daemon);
    drop(first);
    let _daemon = steward.daemon("");
    run(1, 1001);
    let story = steward.text("history 1");
    let (first, second) = story.split_once("\n\n").expect("two runs");
    assert!(first.contains("without recording a stop") && !first.contains("No OOM"), "{story}");
    let ending = "No OOM kill was seen.\nFor its state and exit status, run `scontrol show job 1`";
    assert!(second.contains(ending), "{story}");

    let step_clock = |days: i32| sh(&format!("date -s @$(($(date +%s) + {days} * 86400))"));
    step_clock(40);
    run(2, 1000);
    step_clock(-40);
    run(3, 1000);
    let history = steward.json("history");
    let told = |job: &Value| format!("{} {}", text(&job["id"]), job["uid"]);
    let runs = Vec::from_iter(history.list("jobs").iter().map(told));
    assert_eq!(runs, ["1 1000", "1 1001", "2 1000", "3 1000"]);
    assert_eq!(history.list("unwatched")[0]["reason"], "daemon_lost");
    println!("{story}{}", steward.text("history"));
}

#[test]
fn users_see_their_own_jobs_and_readers_see_all_and_change_nothing() {
    let steward = Steward::new("reader_group = '2000'");
    sh(&format!("chmod 755 {:?}", steward.file("")));
    let _daemon = steward.daemon("");
    let mut supervisor = Supervisor::of(1);
    supervisor.run("true");
    steward.wait_for_history(1, |job| job["user"] == "alice");
    let by = |uid, gid, arguments| steward.command(arguments).uid(uid).gid(gid).output().unwrap();
    let seen = |(uid, gid)| {
        let output = by(uid, gid, "history --json");
        Report(serde_json::from_slice(&output.stdout).unwrap()).list("jobs").len()
    };
    assert_eq!([(1000, 1000), (1001, 1001), (1001, 2000)].map(seen), [1, 0, 1]);
    assert!(by(1001, 2000, "status").status.success());
    for (gid, arguments) in [
        (1001, "status"),
        (2000, "alloc --job a"),
        (2000, "release --job a"),
        (2000, "epilog --strict --job 1"),
    ] {
        let output = by(1001, gid, arguments);
        let refused = String::from_utf8_lossy(&output.stderr).contains("permission denied");
        assert!(refused && !output.status.success(), "{output:?}");
    }
}

#[test]
fn a_full_disk_is_reported_and_loses_nothing_once_it_has_room() {
    sh("mkdir -p /tmp/small && mount -t tmpfs -o size=64k none /tmp/small
        dd if=/dev/zero of=/tmp/small/filler 2>/dev/null; true");
    let steward = Steward::new("history.path = '/tmp/small/history'");
    let (tree, _stepd, task) = (SlurmTree::new(), fake::stepd(1), fake::task());
    tree.plant_with(1, task.pid());
    let daemon = steward.daemon("--no-ebpf");
    let is_reported = || {
        let status = daemon.status();
        status.list("unchecked").iter().any(|line| text(line).contains("No space left on device"))
    };
    wait_until("the report", is_reported);
    sh("rm /tmp/small/filler");
    steward.wait_for_history(1, |job| job["started"].is_string());
    wait_until("the report to go", || !is_reported());
    drop(daemon);
    sh("umount /tmp/small");
}
