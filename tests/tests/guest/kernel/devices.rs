//! Whoever holds a device with no running job is named.

use std::os::unix::process::CommandExt;
use std::process::Command;

use cgsteward_tests::cgroup::{SlurmTree, attach, destroy, make, mount};
use cgsteward_tests::fake::{self, Running};
use cgsteward_tests::steward::text;
use cgsteward_tests::{is_alive, sh};

use super::with_squeue;

fn holder(name: &str, uid: u32, part: &str) -> Running {
    Running::start(Command::new(fake::program(name)).env("ACT", part).uid(uid))
}

#[test]
fn strays_users_and_containers_are_named_and_running_jobs_and_vendors_are_not() {
    ["/dev/nvidia0", "/dev/its-other-node"].into_iter().for_each(fake::device);
    let (tree, _stepd, id) = (SlurmTree::new(), fake::stepd(1), "0123456789abcdef".repeat(4));
    let [running, stray] = [(); 2].map(|()| holder("task", 1000, "open /dev/nvidia0"));
    tree.plant_with(1, running.pid());
    tree.plant_with(2, stray.pid());
    let with_job = holder("task", 1000, "open /dev/nvidia0");
    let mapper = holder("task", 1001, "map /dev/its-other-node");
    let contained = holder("task", 0, "open /dev/nvidia0");
    let vendor = holder("dcgm-exporter", 0, "open /dev/nvidia0");
    let allocated = holder("task", 1003, "open /dev/nvidia0");
    let idle = holder("task", 1002, "idle");
    let containers = make(mount("memory").join("docker"));
    attach(&make(containers.join(&id)), contained.pid());
    attach(&make(containers.join("f".repeat(64))), vendor.pid());

    let steward =
        with_squeue("echo 2 RUNNING; echo 1003 RUNNING", "check.critical = ['device_held']");
    let daemon = steward.daemon("--enforce kill,kill_orphans,kill_outside");
    for finding in daemon.wait_for_subjects("device_held", &["2", "1001", &id]) {
        assert!(
            text(&finding["evidence"]).starts_with("/dev/nvidia0 held by 1 process"),
            "{finding}"
        );
    }
    // The controller lists job 2, so its processes drain nothing.
    daemon.wait_for_finding("stray", 2, "lists it as RUNNING");
    let status = daemon.status();
    let held = status.list("findings").iter().filter(|finding| finding["kind"] == "device_held");
    assert!(held.map(|finding| &finding["critical"]).eq([false, true, true]), "{status:?}");

    let listed = steward.json("ps --device /dev/its-other-node");
    let holders =
        [&running, &stray, &with_job, &mapper, &contained, &vendor, &allocated].map(Running::pid);
    assert!(listed.list("processes").iter().map(|row| &row["pid"]).eq(holders), "{listed:?}");
    assert_eq!(listed.list("processes")[4]["container"], id.as_str());
    assert_eq!(steward.run("ps --device /etc/passwd").status.code(), Some(2));
    assert!(holders.into_iter().chain([idle.pid()]).all(is_alive));
    destroy(&containers);
    sh("rm /dev/nvidia0 /dev/its-other-node");
}
