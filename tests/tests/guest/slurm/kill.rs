//! What a job left running dies only when the real controller agrees.

use std::process::{Command, Stdio};
use std::time::Instant;

use cgsteward_tests::cgroup::{directories, is_frozen, picture};
use cgsteward_tests::fake::Running;
use cgsteward_tests::slurm::{Job, Slurm};
use cgsteward_tests::steward::Steward;
use cgsteward_tests::{is_alive, pids_of, sh, signal, try_sh, wait_until};
use rustix::process::Signal;

const CONFIG: &str = "grace = '1s'\nslurm.ask_interval = '200ms'";

fn assert_ended(job: Job, sleep: u32) {
    wait_until("the job's cgroups to go", || job.cgroups().is_empty());
    assert!(!is_alive(sleep));
}

#[test]
fn strays_die_only_once_the_controller_says_that_their_job_has_ended() {
    let slurm = Slurm::idle();
    let ((lost, sleep), (other, _)) = (slurm.sleeper("-p hidden"), slurm.sleeper(""));
    let untouched = picture(&other.cgroups());
    let steward = Steward::new(CONFIG);
    let daemon = steward.daemon("--enforce kill");
    lost.lose_stepds();
    daemon.wait_for_finding("stray", lost, "the controller lists it as RUNNING");

    let controller = sh("systemctl show --value -p MainPID slurmctld").parse().unwrap();
    signal(controller, Signal::STOP);
    daemon.wait_for_finding("stray", lost, "gave no answer");
    signal(controller, Signal::CONT);
    daemon.wait_for_finding("stray", lost, "lists it as RUNNING");
    sh("systemctl stop slurmctld");
    daemon.wait_for_finding("stray", lost, "the controller gave no listing");
    sh("systemctl start slurmctld");
    assert!(is_alive(sleep) && steward.audit().is_empty());

    wait_until("the job to be cancelled", || try_sh(&format!("scancel {lost}")).status.success());
    assert_ended(lost, sleep);
    // Before 25.05 each extern step has a sleep of root's, and only the other job's may be left.
    let sleeps = ["", "/bin/", "/usr/bin/"].map(|dir| pids_of(&format!("{dir}sleep 100000000")));
    let is_others = |pid| untouched.values().any(|(_, members)| members.contains(pid));
    assert!(sleeps.iter().flatten().all(is_others));
    assert_eq!((picture(&other.cgroups()), other.state()), (untouched, "RUNNING".to_owned()));
}

#[test]
fn a_suspended_array_task_is_ended_after_its_record_is_purged() {
    let slurm = Slurm::idle();
    let last = slurm.submit("--array=1-2", "trap '' HUP TSTP; sleep 1000$SLURM_JOB_ID");
    let first = Job(last.0 + 1);
    let (sleep, sibling) = (first.wait_for_sleep(), last.wait_for_sleep());
    sh(&format!("scontrol suspend {last}_1"));
    let frozen =
        || first.cgroups().iter().flat_map(|top| directories(top)).any(|dir| is_frozen(&dir));
    wait_until("the task to be frozen", frozen);
    let steward = Steward::new(&format!("{CONFIG}\nslurm.timeout = '5m'"));
    assert!(steward.json("clean --kill").findings().is_empty());

    first.lose_stepds();
    assert!(steward.text("clean --kill").contains("the controller lists it as SUSPENDED"));
    assert_eq!((frozen(), is_alive(sleep), steward.audit()), (true, true, vec![]));
    sh(&format!("scancel {last}_1"));
    wait_until("the record to be purged", || first.state().is_empty());
    steward.text("clean --kill");
    assert_ended(first, sleep);
    assert!(is_alive(sibling));
}

/// Both have a node n1. Ours is the one that slurmd was started for, and the default is the other.
#[test]
fn another_clusters_controller_kills_nothing() {
    const OURS: &str = "/etc/slurm/ours/slurm.conf";
    let slurm = Slurm::idle();
    sh(&format!(
        "mkdir -p /etc/slurm/ours && cp /etc/slurm/*.conf /etc/slurm/ours && \
         echo 'SLURMD_OPTIONS=\"-f {OURS}\"' >/etc/default/slurmd && systemctl restart slurmd"
    ));
    let (job, sleep) = slurm.sleeper("");
    job.lose_stepds();
    sh("install -d -o slurm /var/lib/slurm/theirs && sed -i /etc/slurm/slurm.conf \
        -e 's/^ClusterName=.*/ClusterName=theirs\\nSlurmctldPort=7817\\nSlurmdPort=7818/' \
        -e 's#slurm/slurmctld$#slurm/theirs#; s/slurmctld\\.\\(pid\\|log\\)/theirs.\\1/'");
    let theirs = Running::start(
        Command::new("slurmctld").arg("-D").stderr(Stdio::null()).stdout(Stdio::null()),
    );
    wait_until("the other controller", || try_sh("scontrol ping | grep -q UP").status.success());
    assert_eq!(sh("squeue -h -w n1"), "");

    let clean = |conf: &str, variable: Option<&str>| {
        let steward = Steward::new(&format!("{CONFIG}\nslurm.timeout = '5m'\n{conf}"));
        let mut clean = steward.command("clean --kill --grace 0s");
        let output = clean.envs(variable.map(|file| ("SLURM_CONF", file))).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    for conf in [&format!("slurm.conf = '{OURS}'"), "", "slurm.conf = '/etc/slurm/slurm.conf'"] {
        for variable in [None, Some("/etc/slurm/slurm.conf")] {
            let said = clean(conf, variable);
            assert!(said.contains("lists it as RUNNING") && is_alive(sleep), "{conf}: {said}");
        }
    }
    drop(theirs);
    sh(&format!("SLURM_CONF={OURS} scancel {job}"));
    wait_until("our own controller's word to kill it", || {
        clean("", None).contains("removed slurm job")
    });
    assert_ended(job, sleep);
    sh("cp /guest/slurm.conf /etc/slurm/; rm /etc/default/slurmd; systemctl restart slurmd");
}

/// The real squeue gives its answer, which is then held back until the job is running again.
#[test]
fn a_job_that_is_requeued_into_its_own_tree_while_we_decide_is_never_signalled() {
    let slurm = Slurm::idle();
    let (job, old) = slurm.sleeper("--requeue");
    job.lose_stepds();
    sh(&format!("scontrol requeuehold {job}"));
    wait_until("the job to be pending", || job.state() == "PENDING");
    let revoked = Instant::now();
    let held = "squeue \"$@\" && case $* in *--nodelist*) \
                touch /tmp/answered; until [ -e /tmp/go ]; do sleep 0.2; done; esac";
    let steward = Steward::new(&cgsteward_tests::fake::squeue(held));
    let mut clean = steward.start("clean --kill --grace 0s");
    wait_until("the answer", || std::path::Path::new("/tmp/answered").exists());

    // slurmd refuses a launch in the second in which it revoked the job's credential.
    wait_until("a later second", || revoked.elapsed().as_secs() > 0);
    sh(&format!("scontrol release {job}"));
    let sleeps = || pids_of(&format!("sleep 1000{job} "));
    wait_until("the second run", || {
        try_sh(&format!("scontrol update jobid={job} starttime=now"));
        sleeps().iter().any(|&pid| pid != old)
    });
    let before = sleeps();
    sh("touch /tmp/go");
    assert!(clean.0.wait().unwrap().success());
    assert_eq!((sleeps(), job.state()), (before, "RUNNING".to_owned()));
    assert!(steward.audit().iter().all(|record| record["result"] != "done"));
}
