//! What a killed starter leaves goes, and a slot that is in use stays.

use cgsteward_tests::cgroup::{attach, is_frozen, picture};
use cgsteward_tests::htcondor::Htcondor;
use cgsteward_tests::steward::Steward;
use cgsteward_tests::{fake, is_alive, kill, read, sh, wait_until};

#[test]
fn a_killed_starters_cgroup_goes_and_a_suspended_job_stays_frozen() {
    let condor = Htcondor::idle("");
    let cluster = condor.submit(
        "exec sleep 1000$1 $2",
        2,
        "periodic_hold = NumJobStarts > 0 && JobStatus == 1\nrequirements = NumJobStarts =!= 1",
    );
    let [lost, suspended] =
        [0, 1].map(|process| cgsteward_tests::htcondor::Job::wait_for(cluster, process));
    sh(&format!("condor_suspend {}", suspended.id));
    let frozen = || suspended.cgroups().iter().any(|dir| is_frozen(dir));
    wait_until("the job to be frozen", frozen);
    let untouched = picture(&suspended.cgroups());

    let steward = Steward::new("grace = '2s'");
    let daemon = steward.daemon("");
    let mut states = daemon.status().states();
    states.sort();
    assert_eq!(states, [format!("{} running", lost.id), format!("{} running", suspended.id)]);
    kill(lost.starter);
    daemon.wait_for_finding("leaked", &lost.id, "no condor_starter");
    drop(daemon);

    // HTCondor kills a lost starter's processes itself, so this stands in for one that it missed.
    let missed = fake::task();
    lost.cgroups().iter().for_each(|dir| attach(dir, missed.pid()));
    assert_eq!(steward.json("clean --grace 0s").findings(), [format!("stray {}", lost.slot)]);
    steward.text("clean --kill");
    assert!(lost.cgroups().is_empty() && !is_alive(missed.pid()));
    assert_eq!(picture(&suspended.cgroups()), untouched);
    assert!(frozen());
    sh(&format!("condor_continue {}", suspended.id));
}

#[test]
fn a_slot_that_is_reused_is_left_alone_even_with_no_grace() {
    let condor = Htcondor::idle("");
    let steward = Steward::new("grace = '0s'\nscan_interval = '1s'\nhtcondor.timeout = '5m'");
    let daemon = steward.daemon("--enforce remove,kill");
    let script = "until grep -q _slot /proc/$$/cgroup; do sleep 1; done; sleep 2; grep -q _slot /proc/$$/cgroup";
    let cluster = condor.submit(script, 6, "request_cpus = 20");
    let log = || read(format!("/home/alice/{cluster}.log"));
    for ended in 1..=6 {
        wait_until("a job to end", || log().matches("Normal termination").count() >= ended);
    }
    assert_eq!(log().matches("(return value 0)").count(), 6);
    assert_eq!(log().matches("Job executing").count(), 6);
    daemon.assert_uneventful(&[]);
}
