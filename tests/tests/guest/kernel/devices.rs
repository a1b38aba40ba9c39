//! Whoever holds a device with no running job is named, and our own jobs are kept to their devices.

use std::os::unix::process::CommandExt;
use std::process::Command;

use cgsteward_tests::cgroup::{SlurmTree, allocated_jobs, attach, destroy, make, mount};
use cgsteward_tests::fake::{self, Gpus, Running};
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{is_alive, kill, sh, wait_until};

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

#[test]
fn our_own_job_reaches_only_its_gpu_also_with_no_daemon() {
    let _gpus = Gpus::make();
    let steward = Steward::new("allocator.devices = ['/dev/nvidia0', '/dev/nvidia1']");
    let daemon = steward.daemon("");
    let probe = "for n in 0 1; do head -c 0 /dev/nvidia$n 2>/dev/null && printf $n; done; echo \" ${CUDA_VISIBLE_DEVICES-unset}\"";
    let run = |flags: &str, script: &str| {
        let mut command = steward.command(&format!("run {flags} -- sh -c"));
        command.arg(script).env("CUDA_VISIBLE_DEVICES", "7");
        command
    };
    let reached = |flags: &str| {
        let output = run(flags, probe).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap().trim().to_owned()
    };
    assert_eq!(
        ["--pids 50", "--gpus 2", "--device /dev/nvidia1"].map(reached),
        ["unset", "01 0,1", "1 0"]
    );
    assert!(
        reached("--gpus 3").contains("only 2 GPUs")
            && reached("--device /dev/null").contains("is not among")
    );

    let script = format!("sleep 9001; ({probe}) >/tmp/new; mv /tmp/new /tmp/reached; sleep 9002");
    let _first = Running::start(&mut run("--job first --gpus 1", &script));
    let pause = fake::sleeper(9001);
    wait_until("its GPU", || daemon.status().device_jobs() == ["first", ""]);
    kill(daemon.process.pid());
    drop(daemon);
    kill(pause);
    let pause = fake::sleeper(9002);
    assert_eq!(sh("cat /tmp/reached; rm /tmp/reached"), "0 0");

    let daemon = steward.daemon("");
    assert!(reached("--device /dev/nvidia0").contains("another job has"));
    assert_eq!(reached("--gpus 1"), "1 0");
    // `run` exits before the daemon has removed its job.
    wait_until("that job to go", || steward.json("devices").device_jobs() == ["first", ""]);
    kill(pause);
    assert_eq!(reached("--wait --gpus 2"), "01 0,1");
    wait_until("both jobs to go", || {
        allocated_jobs().is_empty() && daemon.status().list("jobs").is_empty()
    });
    wait_until("both to be free", || daemon.status().device_jobs() == ["", ""]);
    assert_eq!(daemon.status().findings(), [""; 0]);
}

mod v1 {
    use super::*;

    #[test]
    fn a_removed_devices_cgroup_comes_back_with_its_rules() {
        let (_gpus, tree, _stepd, task) =
            (Gpus::make(), SlurmTree::new(), fake::stepd(1), fake::task());
        tree.plant_with(1, task.pid());
        let job = mount("devices").join("slurm/uid_1000/job_1");
        let step = make(job.join("step_0"));
        attach(&step, task.pid());
        cgsteward_tests::write(job.join("devices.deny"), "c 1:8 rwm");
        let steward = Steward::new("grace = '1s'");
        let daemon = steward.daemon("--enforce reattach");
        wait_until("its fence", || daemon.status().device_jobs() == ["1", ""]);
        wait_until("a check", || daemon.metric("placement_checks_total") >= 1.0);

        daemon.paused(|| {
            attach(&mount("devices"), task.pid());
            destroy(&job);
        });
        daemon.wait_for_metric("repairs_total{action='reattach',result='done'}", 1);
        assert!(cgsteward_tests::cgroup::members(&step).contains(&task.pid()));
        let probe = "for n in 0 1; do head -c 0 /dev/nvidia$n 2>/dev/null && printf $n; done; :";
        assert_eq!(sh(&format!("echo $$ >{step:?}/cgroup.procs; {probe}")), "0");
        drop(daemon);
        destroy(&mount("devices").join("slurm"));
    }
}
