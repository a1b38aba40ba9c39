//! Tasks that have left a running job are reported and put back.

use std::path::Path;
use std::process::Stdio;

use cgsteward_tests::cgroup::{
    SlurmTree, attach, destroy, is_v1, make, members, mount, set_frozen,
};
use cgsteward_tests::fake::{self, Running};
use cgsteward_tests::steward::{Daemon, Steward, json_lines, text};
use cgsteward_tests::{is_alive, kill, read, sh, wait_for, wait_until, write};

const DONE: &str = "repairs_total{action='reattach',result='done'}";

fn limit_file() -> &'static str {
    if is_v1() { "memory.limit_in_bytes" } else { "memory.max" }
}

/// Starts a daemon, and gives it the time to record the limits of the jobs that are there.
fn enforcing(steward: &Steward) -> Daemon<'_> {
    let daemon = steward.daemon("--enforce reattach");
    std::thread::sleep(std::time::Duration::from_secs(2));
    daemon
}

fn eater(mebibytes: u32) -> Running {
    Running::start(fake::actor(&format!("eat {mebibytes}")).stdin(Stdio::piped()))
}

#[test]
fn an_escape_names_its_cause_is_undone_and_is_not_fought_over() {
    let tree = SlurmTree::new();
    let (_stepd, task, mover) = (fake::stepd(1), fake::task(), fake::task());
    let step = tree.plant_with(1, task.pid()).pop().unwrap();
    tree.plant_with(1, mover.pid());
    let (steward, watcher) = (Steward::new("grace = '1s'"), Steward::new(""));
    let daemon = enforcing(&steward);
    let _events = watcher
        .start(&format!("events --json --findings --socket {}", steward.file("socket").display()));
    wait_until("the probes", || watcher.log().contains("watching"));

    attach(&make(step.parent().unwrap().join("step_1")), mover.pid());
    attach(&mount("memory"), task.pid());
    daemon.wait_for_metric(DONE, 1);
    assert_eq!(members(&step), [task.pid()].into());
    let culprit = format!("pid {} (", std::process::id());
    let intent = &steward.audit()[0];
    assert!(
        text(&intent["evidence"]).contains(&culprit)
            && text(&intent["evidence"]).starts_with("1 task outside")
    );

    attach(&mount("memory"), task.pid());
    let finding = daemon.wait_for_finding("escaped", 1, "out again after 1 reattachment");
    assert!(text(&finding["evidence"]).contains(&culprit));
    wait_until("the stream to show both", || {
        let events = json_lines(&format!("{}\n", read(watcher.file("out"))));
        events.iter().filter(|event| event["finding"] == "escaped").count() == 2
            && events.iter().any(|event| event["kind"] == "escaped")
    });
    assert_eq!((daemon.metric(DONE), daemon.metric("findings{kind='escaped'}")), (1.0, 1.0));
}

#[test]
fn a_removed_cgroup_comes_back_with_its_limit_and_does_not_leak() {
    let tree = SlurmTree::new();
    let (stepd, mut task) = (fake::stepd(1), eater(100));
    tree.plant_with(1, task.pid());
    let job = tree.job(1).pop().unwrap();
    write(job.join(limit_file()), 50 << 20);
    let steward = Steward::new("grace = '1s'");
    let daemon = enforcing(&steward);

    cgsteward_tests::signal(daemon.process.pid(), rustix::process::Signal::STOP);
    attach(&mount("memory"), task.pid());
    destroy(&job);
    cgsteward_tests::signal(daemon.process.pid(), rustix::process::Signal::CONT);
    daemon.wait_for_metric(DONE, 1);
    assert_eq!(read(job.join(limit_file())), (50 << 20).to_string());
    drop(task.0.stdin.take());
    wait_until("the kernel to stop it", || !is_alive(task.pid()));
    daemon.wait_for_metric("oom_kills_total{scheduler='slurm'}", 1);
    assert_eq!(steward.json("scan").list("jobs")[0]["oom_kills"], 1);

    drop(stepd);
    wait_until("its cgroups to go", || !tree.has(1));
}

#[test]
fn a_frozen_target_and_a_limit_that_is_too_small_are_refused() {
    let tree = SlurmTree::new();
    let (_stepds, task, mut glutton) = ([1, 2].map(fake::stepd), fake::task(), eater(60));
    let frozen = tree.plant_with(1, task.pid()).remove(0);
    let small = tree.plant_with(2, glutton.pid()).pop().unwrap();
    let steward = Steward::new("grace = '1s'");
    let daemon = enforcing(&steward);

    let pause = |signal| cgsteward_tests::signal(daemon.process.pid(), signal);
    pause(rustix::process::Signal::STOP);
    attach(&mount("freezer"), task.pid());
    set_frozen(&frozen, true);
    attach(&mount("memory"), glutton.pid());
    write(small.parent().unwrap().join(limit_file()), 30 << 20);
    drop(glutton.0.stdin.take());
    let resident = || {
        sh(&format!("awk '/RssAnon/ {{print $2}}' /proc/{}/status", glutton.pid()))
            .parse::<u32>()
            .unwrap()
    };
    wait_until("it to grow", || resident() > 50 << 10);
    pause(rustix::process::Signal::CONT);

    daemon.wait_for_finding("escaped", 1, "is frozen");
    daemon.wait_for_finding("escaped", 2, "would not fit the limit of 30.0 MiB");
    assert!([&frozen, &small].iter().all(|dir| members(dir).is_empty()));
}

#[test]
fn neither_a_namesake_of_the_job_nor_a_daemon_that_left_it_is_brought_in() {
    let (tree, _stepd) = (SlurmTree::new(), fake::stepd(1));
    let (task, intruder, slurmd) =
        (fake::task(), fake::task(), fake::impostor("slurmd-wlm", "slurmd", 0));
    let step = tree.plant_with(1, task.pid()).pop().unwrap();
    tree.plant_with(1, slurmd.pid());
    let home = make(mount("memory").join("user.slice"));
    sh(&format!(
        "chown alice {home:?} && su alice -c 'mkdir -p {}/slurm/uid_1/job_1/step_0'",
        home.display()
    ));
    let steward = Steward::new("grace = '1s'");
    let daemon = enforcing(&steward);

    attach(&home.join("slurm/uid_1/job_1/step_0"), intruder.pid());
    [&intruder, &slurmd, &task].iter().for_each(|process| attach(&mount("memory"), process.pid()));
    daemon.wait_for_metric(DONE, 1);
    assert_eq!(steward.audit()[0]["processes"].as_array().unwrap().len(), 1);
    assert_eq!(members(&step), [task.pid()].into());
    destroy(&home);
}

#[test]
fn a_task_stays_out_if_it_or_its_job_changes_after_the_decision() {
    for change in ["its stepd ends", "it joins another job", "its pid is reused"] {
        let (tree, mut stepd) = (SlurmTree::new(), Some(fake::stepd(1)));
        let (anchor, _other) = (fake::task(), fake::stepd(2));
        tree.plant_with(1, anchor.pid());
        let mut parent = Running::start(fake::actor("swarm 1").stdin(Stdio::piped()));
        let step = tree.plant_with(1, parent.pid()).pop().unwrap();
        let elders = members(&step);
        drop(parent.0.stdin.take());
        let child = wait_for("its child", || members(&step).difference(&elders).next().copied());
        attach(&mount("memory"), child);
        let steward =
            Steward::new("grace = '1s'\nscan_interval = '1s'\nweb.listen_address = '127.0.0.1:0'");
        let stall = super::Stall::at_audit(&steward, "daemon --no-ebpf --enforce reattach");

        let mut namesake = None;
        match change {
            "its stepd ends" => drop(stepd.take()),
            "it joins another job" => drop(tree.plant_with(2, child)),
            _ => {
                drop(parent);
                kill(child);
                wait_until("the pid to be free", || !Path::new(&format!("/proc/{child}")).exists());
                write("/proc/sys/kernel/ns_last_pid", child - 1);
                assert_eq!(namesake.insert(fake::task()).pid(), child);
            }
        }
        stall.release(1);
        assert!(!members(&step).contains(&child), "{change}");
        kill(child);
    }
}

mod v1 {

    use super::*;

    #[test]
    fn a_hierarchy_that_other_jobs_use_is_expected_and_no_limit_is_guessed() {
        let tree = SlurmTree::new();
        let (_stepds, tasks) = ([1, 2].map(fake::stepd), [fake::task(), fake::task()]);
        attach(&make(tree.job(1)[0].join("step_0")), tasks[0].pid());
        std::thread::sleep(std::time::Duration::from_secs(2));
        let steward = Steward::new("grace = '1s'");
        assert!(steward.json("scan").findings().is_empty());

        tree.plant_with(2, tasks[1].pid());
        assert_eq!(steward.json("scan").findings(), ["partial_attach 1"]);
        steward.daemon("--no-ebpf --enforce reattach").wait_for_finding(
            "partial_attach",
            1,
            "its limits are not known",
        );
        assert!(!tree.job(1)[1].exists());
    }

    #[test]
    fn what_an_earlier_job_left_in_a_slot_is_not_taken_for_this_ones() {
        let slots =
            ["freezer", "memory"].map(|name| make(mount(name).join("htcondor/condor_x_slot1@n1")));
        write(slots[1].join("memory.limit_in_bytes"), 64 << 20);
        let survivor = fake::task();
        std::thread::sleep(std::time::Duration::from_millis(100));
        let (_starter, task) = (fake::starter("-f -a slot1 host"), fake::task());
        [&survivor, &task].iter().for_each(|process| attach(&slots[0], process.pid()));
        sh(
            "mkdir -p /tmp/condor && cd /tmp/condor && printf '#!/bin/sh\\necho slot1@n1 512 1' >condor_who && printf '#!/bin/sh\\necho hard' >condor_config_val && chmod +x *",
        );
        let steward = Steward::new("grace = '1s'\nhtcondor.bin_dir = '/tmp/condor'");
        let start = || steward.daemon("--no-ebpf --enforce reattach");
        start().wait_for_finding("escaped", "slot1", "may be an earlier job's");
        assert!(members(&slots[1]).is_empty());

        write(slots[1].join("memory.limit_in_bytes"), 512 << 20);
        start().wait_for_metric(DONE, 1);
        assert_eq!(members(&slots[1]), [task.pid()].into());
        slots.iter().for_each(|slot| destroy(slot.parent().unwrap()));
    }

    #[test]
    fn threads_are_not_pinned_to_their_leaders_cpu() {
        let (tree, _stepd, task) =
            (SlurmTree::new(), fake::stepd(1), Running::start(&mut fake::actor("thread")));
        let (base, threads) = (mount("cpuset").join("slurm"), format!("/proc/{}/task", task.pid()));
        wait_until("its thread", || std::fs::read_dir(&threads).unwrap().count() == 2);
        tree.plant_with(1, task.pid());
        attach(&cpuset(&base), task.pid());
        sh(&format!("taskset -p 2 {}", task.pid()));
        let steward = Steward::new("grace = '1s'");
        let daemon = enforcing(&steward);
        cgsteward_tests::signal(daemon.process.pid(), rustix::process::Signal::STOP);
        attach(&mount("cpuset"), task.pid());
        sh(&format!("taskset -p 3 {}", task.pid()));
        cgsteward_tests::signal(daemon.process.pid(), rustix::process::Signal::CONT);
        daemon.wait_for_metric(DONE, 1);
        assert_eq!(
            sh(&format!("awk '/Cpus_allowed_list/ {{print $2}}' {threads}/*/status")),
            "0-1\n0-1"
        );
        destroy(&base);
    }

    /// The step of job 1, with both CPUs.
    fn cpuset(base: &std::path::Path) -> std::path::PathBuf {
        let step = make(base.join("uid_1000/job_1/step_0"));
        sh(&format!(
            "for d in $(find {base:?} -type d); do echo 0-1 >$d/cpuset.cpus; echo 0 >$d/cpuset.mems; done"
        ));
        step
    }

    #[test]
    fn a_task_gets_its_cpus_back() {
        let tree = SlurmTree::new();
        let (_stepd, task) = (fake::stepd(1), fake::task());
        tree.plant_with(1, task.pid());
        let base = mount("cpuset").join("slurm");
        let step = cpuset(&base);
        attach(&step, task.pid());
        sh(&format!("taskset -p 2 {}", task.pid()));
        let steward = Steward::new("grace = '1s'");
        let daemon = enforcing(&steward);
        attach(&mount("cpuset"), task.pid());
        daemon.wait_for_metric(DONE, 1);
        assert_eq!(members(&step), [task.pid()].into());
        assert!(read(format!("/proc/{}/status", task.pid())).contains("Cpus_allowed_list:\t1\n"));
        destroy(&base);
    }
}
