//! Real jobs leave dying cgroups and files, under their own ids.

use std::path::Path;

use cgsteward_tests::slurm::Slurm;
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{read, sh, try_sh, wait_until};

#[test]
fn jobs_that_wrote_files_show_up_under_their_ids() {
    let (slurm, steward) = (Slurm::idle(), Steward::new(""));
    // Only the history that this writes knows the id of a SLUID whose job has gone.
    let _daemon = steward.daemon("");
    let jobs =
        [(); 2].map(|()| slurm.submit("", "head -c 1000000 /dev/zero >written.$SLURM_JOB_ID"));
    for job in jobs {
        slurm.wait_until_gone(job);
        steward.wait_for_history(job, |run| run["ended"].is_string());
    }
    assert_eq!(steward.json("history").list("jobs").len(), 2);
    for job in jobs {
        wait_until("its cgroups to be dying", || {
            let dying = steward.json("dying");
            let own = dying
                .list("cgroups")
                .iter()
                .filter(|entry| entry["job"] == job.to_string() && entry["scheduler"] == "slurm");
            own.map(|entry| entry["file_bytes"].as_u64().unwrap()).sum::<u64>() >= 1_000_000
        });
    }
}

/// From 26.05 each run has a SLUID of its own, and the controller forgets the first one's.
#[test]
fn a_requeued_job_keeps_its_files_until_its_last_run_has_ended() {
    const FILE: &str = "/dev/shm/checkpoint";
    let config = "grace = '1s'\nslurm.ask_interval = '200ms'\nleftovers.keep_for = '0s'";
    let (slurm, steward) = (Slurm::idle(), Steward::new(config));
    let _daemon = steward.daemon("--enforce purge");
    let job = slurm.submit("--requeue", &format!("echo run >>{FILE}; sleep 1000$SLURM_JOB_ID"));
    job.wait_for_sleep();
    sh(&format!("scontrol requeuehold {job}"));
    wait_until("its file to be kept", || {
        let listing = steward.json("leftovers");
        let mut items = listing.list("items").iter();
        items.any(|item| item["job"] == job.to_string() && text(&item["kept"]) == "requeued")
    });

    sh(&format!("scontrol release {job}"));
    wait_until("the second run", || {
        try_sh(&format!("scontrol update jobid={job} starttime=now"));
        read(FILE) == "run\nrun"
    });
    sh(&format!("scancel {job}"));
    wait_until("the purge", || !Path::new(FILE).exists());
    steward.wait_for_history(job, |run| run["ended"].is_string());
    assert_eq!(steward.json("history").list("jobs").len(), 2);
}
