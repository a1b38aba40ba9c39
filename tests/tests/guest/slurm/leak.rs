//! Slurm's own leaks go, and its live jobs notice nothing.

use cgsteward_tests::cgroup::{directories, is_frozen, picture};
use cgsteward_tests::health::Installed;
use cgsteward_tests::slurm::Slurm;
use cgsteward_tests::steward::Steward;
use cgsteward_tests::{sh, wait_until};

use super::health::assert_never_drained_during;

#[test]
fn a_leak_goes_while_a_running_and_a_suspended_job_keep_everything() {
    let slurm = Slurm::idle();
    let (suspended, _) = slurm.sleeper("");
    sh(&format!("scontrol suspend {suspended}"));
    let is_suspended =
        || suspended.cgroups().iter().flat_map(|top| directories(top)).any(|dir| is_frozen(&dir));
    wait_until("the job to be frozen", is_suspended);
    let (running, _) = slurm.sleeper("");
    let leaked = slurm.leak();
    let live = [running.cgroups(), suspended.cgroups()].concat();
    let before = (picture(&live), picture(&leaked.cgroups()));

    let steward = Steward::new("grace = '2s'");
    let daemon = steward.daemon("");
    daemon.wait_for_metric("repairs_total{action='remove',result='dry_run'}", 1);
    daemon.wait_for_metric("leaked_cgroups", u32::try_from(before.1.len()).unwrap());
    let expected =
        [format!("{suspended} running"), format!("{running} running"), format!("{leaked} ended")];
    assert_eq!(steward.json("scan").states(), expected);
    assert_eq!((picture(&live), picture(&leaked.cgroups())), before);
    drop(daemon);

    let daemon = steward.daemon("--enforce remove");
    daemon.wait_for_metric("repairs_total{action='remove',result='done'}", 1);
    assert!(leaked.cgroups().is_empty());
    let second = slurm.leak();
    daemon.wait_for_metric("repairs_total{action='remove',result='done'}", 2);
    assert!(second.cgroups().is_empty());
    assert_eq!(picture(&live), before.0);
    assert!(is_suspended());
    assert_eq!([running.state(), suspended.state()], ["RUNNING", "SUSPENDED"]);
}

/// How the log's lines about a leak start. On a slow guest a removal can take two attempts.
const OF_A_LEAK: [&str; 3] = ["leaked: slurm job", "did not remove slurm job", "removed slurm job"];

/// Runs about this many healthy jobs of mixed kinds, with every action enforced.
fn healthy_stream(jobs: usize) {
    let slurm = Slurm::idle();
    let steward = Steward::new(
        "grace = '5s'\nscan_interval = '5s'\nslurm.timeout = '5m'\noutside.enabled = true\nleftovers.keep_for = '0s'",
    );
    let _installed = Installed::with(&steward);
    let daemon =
        steward.daemon("--enforce remove,kill,reattach,reclaim,kill_orphans,kill_outside,purge");
    let requeued = slurm.submit("--requeue", "[ $SLURM_RESTART_COUNT ] || sleep 1000$SLURM_JOB_ID");
    let sleep = requeued.wait_for_sleep();
    sh(&format!("scontrol requeue {requeued}"));
    wait_until("the first run to end", || !cgsteward_tests::is_alive(sleep));

    let kinds = [
        "true",
        "srun true",
        "setsid sleep 100 & sleep 1",
        "head -c 100000 /dev/zero >out.$SLURM_JOB_ID",
    ];
    for script in kinds {
        slurm.submit(&format!("--oversubscribe --array=1-{}", jobs / kinds.len()), script);
    }
    slurm.submit("--oversubscribe -p hidden", "srun sleep 8");
    assert_never_drained_during(|| slurm.wait_for_empty_queue());

    let mut outcomes = slurm.outcomes();
    outcomes.retain(|(job, _)| *job >= requeued.0);
    assert_eq!(
        outcomes.iter().filter(|(_, state)| state == "COMPLETED").count(),
        jobs + 2,
        "{outcomes:?}"
    );
    daemon.wait_for_metric("jobs", 0);
    // Healthy jobs leave dying cgroups too, and draining those touches no job.
    let mut normal = vec!["reclaim"];
    if cgsteward_tests::cgroup::is_v1() {
        // There Slurm 22.05 now and then fails to remove a completed job's last directory.
        normal.extend(OF_A_LEAK);
        assert!(daemon.metric("repairs_total{action='remove',") <= (jobs / 10) as f64);
    }
    // Slurm 24.11 leaks an extern step whose stepd is denied the move out of its cgroup.
    let given_up = sh(
        r"sed -n 's/.*\[\([0-9]*\)\.extern\] error: Unable to move pid.*/\1/p' /var/log/slurm/slurmd.log",
    );
    let lines = |job| OF_A_LEAK.map(|start| format!("{start} {job}:"));
    let leaks = Vec::from_iter(given_up.lines().flat_map(lines));
    normal.extend(leaks.iter().map(String::as_str));
    daemon.assert_uneventful(&normal);
    assert_eq!(daemon.metric("events_lost_total"), 0.0);
}

#[test]
fn a_stream_of_healthy_jobs_gives_no_finding_and_no_failure() {
    healthy_stream(20);
}

mod slow {
    #[test]
    fn two_hundred_healthy_jobs_give_no_finding_and_no_failure() {
        super::healthy_stream(200);
    }
}
