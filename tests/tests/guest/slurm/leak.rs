//! Slurm's own leaks go, and its live jobs notice nothing.

use std::collections::{BTreeMap, BTreeSet};

use cgsteward_tests::cgroup::{directories, is_frozen, picture};
use cgsteward_tests::health::Installed;
use cgsteward_tests::slurm::{Job, Slurm};
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{read, sh, wait_until};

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
    // Nothing on the node tells the id of a SLUID whose stepds have gone.
    let name = leaked.cgroups()[0].file_name().unwrap().display().to_string().replace("job_", "");
    let expected =
        [format!("{suspended} running"), format!("{running} running"), format!("{name} ended")];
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

/// The removal of a leak has to wait if another job's stepd holds Slurm's lock just then.
const WAIT_FOR_LOCK: &str = "repairs wait, since";

/// Makes a stepd log each rmdir that fails. A cgroup that still has a process shows only at debug3.
const LOG_FAILED_REMOVALS: &str = "$aSlurmdDebug=debug3\\nDebugFlags=Cgroup";

/// Whether this line of a stepd's log says why it left that tree. "Cgroup is not empty" does not:
/// it follows from an earlier failure, and is also logged by every step but a job's last.
fn explains(line: &str, top: &str) -> bool {
    // Slurm reaches this hierarchy through a link.
    let top = top.replace("cpu,cpuacct", "cpuacct");
    let is_in_tree = ["/", ",", ")"].iter().any(|next| line.contains(&format!("{top}{next}")));
    // A stepd tries each rmdir only once, though a process or thread may still be on its way out.
    let was_busy = line.contains("Not removing ") && line.ends_with(" pids")
        || line.contains("Unable to rmdir(") && line.ends_with("Device or resource busy");
    // In 24.11 an extern step's stepd can clean up while another thread has the user's uid.
    let was_denied = line.contains("cgroup") && line.ends_with("Permission denied");
    is_in_tree && was_busy || was_denied
}

/// Slurm now and then leaks a healthy job. Each leak must have been reported after the job's stepds
/// had gone, and they must have logged why they left each of its trees.
fn assert_leaks_are_slurms_own(steward: &Steward, requeued: Job) {
    let (log, audit) = (steward.log(), steward.audit());
    let mut first_reported = BTreeMap::new();
    for line in log.lines() {
        if let Some((_, rest)) = OF_A_LEAK.iter().find_map(|start| line.split_once(start)) {
            first_reported.entry(rest.split(':').next().unwrap().trim()).or_insert(line);
        }
    }
    let slurmd = read("/var/log/slurm/slurmd.log");
    for (job, reported) in first_reported {
        let of_stepds =
            Vec::from_iter(slurmd.lines().filter(|line| line.contains(&format!("] [{job}."))));
        // Both logs start each line with the time in UTC. A live stepd would log its end later.
        let last = of_stepds.last().expect("its stepds logged").trim_start_matches('[');
        assert!(last < reported || job == requeued.to_string(), "{reported}\n{of_stepds:#?}");
        let removals = audit.iter().filter(|one| one["job"] == job && one["action"] == "remove");
        let trees = removals.flat_map(|one| one["cgroups"].as_array().unwrap());
        let tops = BTreeSet::from_iter(trees.map(|tree| text(&tree["path"])));
        // The second run of a requeued job can take over the tree that the first left, and remove it.
        assert!(!tops.is_empty() || job == requeued.to_string(), "{reported}\n{of_stepds:#?}");
        for top in tops {
            let cause = of_stepds.iter().find(|line| explains(line, top));
            let cause = cause.unwrap_or_else(|| panic!("nothing explains {top}: {of_stepds:#?}"));
            println!("Slurm left {top}: {cause}");
        }
    }
}

/// Runs about this many healthy jobs of mixed kinds, with every action enforced.
fn healthy_stream(jobs: usize) {
    let slurm = Slurm::idle();
    let _config = slurm.edited(LOG_FAILED_REMOVALS);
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
    assert_leaks_are_slurms_own(&steward, requeued);
    // Healthy jobs leave dying cgroups too, and draining those touches no job.
    let mut expected = [&OF_A_LEAK[..], &["reclaim"]].concat();
    let has_leaked = OF_A_LEAK.iter().any(|start| steward.log().contains(start));
    expected.extend(has_leaked.then_some(WAIT_FOR_LOCK));
    daemon.assert_uneventful(&expected);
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
