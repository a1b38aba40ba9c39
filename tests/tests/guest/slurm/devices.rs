//! Each GPU is given to the job that real Slurm gave it to, by the fence that Slurm made.

use cgsteward_tests::fake::{self, Gpus};

use cgsteward_tests::slurm::{EditedConfig, Job, Slurm};
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{kill, pids_of, sh, wait_for, wait_until, write};
use serde_json::json;

pub const CONFIG: &str = "grace = '1s'
scan_interval = '2s'
history.sample_interval = '1s'
job_metrics = { enabled = true, interval = '1s' }
slurm = { ask_interval = '200ms', timeout = '5m' }
";
pub const PAUSE: &str = "sleep 1000$SLURM_JOB_ID";

pub fn with_gpus(slurm: &Slurm, more: &str) -> (EditedConfig, Gpus) {
    let gpus = Gpus::make();
    write("/etc/slurm/gres.conf", "NodeName=n1 Name=gpu File=/dev/nvidia[0-1]\n");
    (slurm.edited(&format!("s,^NodeName.*,{more}GresTypes=gpu\\n& Gres=gpu:2,")), gpus)
}

/// The minor number of a job's one GPU, as the controller has it.
pub fn minor_of(job: Job) -> usize {
    let index = format!("scontrol -d show job {job} | sed -n 's/.*(IDX:\\([01]\\)).*/\\1/p'");
    wait_for("its GPU", || sh(&index).parse().ok())
}

#[test]
fn a_job_with_no_fence_and_the_job_that_it_robs_are_named_and_a_prologs_daemon_is_its_jobs() {
    let slurm = Slurm::idle();
    let (holder, helper) = (fake::program("holder"), fake::program("helper"));
    let helpers = format!("{0} & setpriv --reuid=1000 {0} &", helper.display());
    let start = format!("ACT='open /dev/nvidia0' setsid sh -c '{helpers}' >/dev/null 2>&1");
    write("/tmp/prolog", format!("#!/bin/sh\n[ $SLURM_JOB_UID = 1001 ] || {start}\n"));
    sh("chmod +x /tmp/prolog");
    let _gpus = with_gpus(&slurm, "Prolog=/tmp/prolog\\n");
    let steward = Steward::new(CONFIG);
    let daemon = steward.daemon("");
    let device = |minor: usize| daemon.status().0["devices"][minor].clone();

    let (robbed, _) = slurm.sleeper("--gres=gpu:1");
    assert_eq!(minor_of(robbed), 0);
    wait_until("the prolog's daemons to be the job's", || {
        let device = device(0);
        [0, 1].iter().all(|&it| device["holders"][it]["job"] == robbed.to_string())
            && device["jobs"][0]["unopened_seconds"] == 0
    });
    assert_eq!(daemon.status().findings(), [""; 0]);

    sh("sed -i /ConstrainDevices/d /etc/slurm/cgroup.conf; systemctl restart slurmd");
    let script = format!("ACT='open /dev/nvidia0' {} & {PAUSE}", holder.display());
    let thief = slurm.submit_as("bob", "--gres=gpu:1", &script);
    thief.wait_for_sleep();
    sh("cp /guest/cgroup.conf /etc/slurm/; systemctl restart slurmd");
    daemon.wait_for_finding("device_unfenced", thief, "the job has no fence");
    daemon.wait_for_finding("device_held", thief, &format!("allocated to slurm job {robbed}"));
    println!("{}", steward.text("devices"));
    sh(&format!("scancel {thief}"));

    let idle = slurm.submit_as("bob", "--gres=gpu:1", PAUSE);
    let pause = idle.wait_for_sleep();
    wait_until("its verdict", || {
        steward.text(&format!("status {idle}")).contains("Verdict idle_device")
    });
    kill(pause);
    let run = steward.wait_for_history(idle, |run| run["read_bytes"].is_u64());
    assert_eq!(
        (&run["devices"], &run["verdicts"][0]["kind"]),
        (&json!(["/dev/nvidia1"]), &json!("idle_device"))
    );
    let had = |device| {
        let history = steward.json(&format!("history --device {device}"));
        history.list("jobs").iter().any(|run| run["id"] == idle.to_string())
    };
    assert_eq!(["/dev/nvidia0", "/dev/nvidia1"].map(had), [false, true]);

    sh(&format!("scancel {robbed}"));
    let left = daemon.wait_for_finding("device_held", robbed, "/dev/nvidia0 held by 1 process");
    assert!(text(&left["evidence"]).contains("helper"), "{left}");
    pids_of(&helper.display().to_string()).into_iter().for_each(kill);
}

mod slow {
    use super::*;

    #[test]
    fn a_hundred_healthy_gpu_jobs_give_no_finding() {
        let slurm = Slurm::idle();
        let _gpus = with_gpus(&slurm, "");
        let steward = Steward::new(CONFIG);
        let daemon = steward.daemon("");
        let work = "for gpu in /dev/nvidia?; do sleep 2 <$gpu & done; wait";
        slurm.submit("--gres=gpu:1 --array=1-100", work);
        slurm.wait_for_empty_queue();
        assert!(!steward.log().contains("device"), "{}", steward.log());
        let history = steward.json("history --since 1h");
        let has_one =
            |run: &&serde_json::Value| run["devices"].as_array().is_some_and(|all| all.len() == 1);
        assert_eq!(history.list("jobs").iter().filter(has_one).count(), 100);
        wait_until("both to be free", || daemon.status().device_jobs() == ["", ""]);
    }
}
