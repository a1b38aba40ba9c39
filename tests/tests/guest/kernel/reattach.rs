//! Tasks that have left a running job are reported and put back.

use std::process::Stdio;
use std::time::Duration;

use cgsteward_tests::cgroup::{
    SlurmTree, attach, destroy, is_v1, limit_file, make, members, mount, set_frozen,
};
use cgsteward_tests::fake::{self, Running};
use cgsteward_tests::steward::{Daemon, Steward, json_lines, text};
use cgsteward_tests::{is_alive, kill, read, sh, wait_for, wait_for_age, wait_until, write};

const DONE: &str = "repairs_total{action='reattach',result='done'}";
const NEWBORN: Duration = Duration::from_secs(2);

/// Starts a daemon, and waits until it has recorded the limits of the jobs that are there.
fn enforcing(steward: &Steward) -> Daemon<'_> {
    let daemon = steward.daemon("--enforce reattach");
    wait_until("it to check each job", || {
        daemon.metric("placement_checks_total") >= daemon.metric("jobs").max(1.0)
    });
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
    daemon.wait_for_metric("findings{kind='escaped'}", 1);
    assert_eq!(daemon.metric(DONE), 1.0);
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

    daemon.paused(|| {
        attach(&mount("memory"), task.pid());
        destroy(&job);
    });
    daemon.wait_for_metric(DONE, 1);
    assert_eq!(read(job.join(limit_file())), (50 << 20).to_string());
    drop(task.0.stdin.take());
    wait_until("the kernel to stop it", || !is_alive(task.pid()));
    daemon.wait_for_metric("oom_kills_total{scheduler='slurm'}", 1);
    assert_eq!(steward.json("scan").list("jobs")[0]["oom_kills"], 1);
    let line = format!(
        "OOM kill in slurm job 1: process {} (task), at the memory limit of 50.0 MiB",
        task.pid()
    );
    assert!(steward.log().contains(&line));

    drop(stepd);
    wait_until("the cgroups that we made to go", || !job.exists());
    if is_v1() {
        daemon.wait_for_metric("repairs_total{action='remove',result='dry_run'}", 1);
        assert!(tree.job(1)[0].join("step_0").exists());
    }
}

#[test]
fn a_refused_reattachment_gives_no_right_to_remove_the_job() {
    let (tree, stepd, task) = (SlurmTree::new(), fake::stepd(1), fake::task());
    let step = tree.plant_with(1, task.pid()).remove(0);
    let steward = Steward::new("grace = '1s'");
    let daemon = steward.daemon("--enforce reattach");
    daemon.paused(|| {
        attach(&mount("freezer"), task.pid());
        set_frozen(&step, true);
    });
    daemon.wait_for_finding("escaped", 1, "is frozen");
    drop((task, stepd));
    wait_until("a removal", || daemon.metric("repairs_total{action='remove',") > 0.0);
    daemon.wait_for_finding("leaked", 1, "no slurmstepd");
    assert!(step.exists() && steward.audited("action", "remove") == 0);
}

#[test]
fn a_task_that_outlives_the_job_that_it_left_is_reported_for_as_long_as_it_lives() {
    let (tree, stepd, task) = (SlurmTree::new(), fake::stepd(1), fake::task());
    tree.plant_with(1, task.pid());
    let config = format!("grace = '1s'\n{}", fake::squeue("true"));
    let steward = Steward::new(&config);
    let daemon = steward.daemon("");
    ["freezer", "memory"].iter().for_each(|name| attach(&mount(name), task.pid()));
    daemon.wait_for_finding("escaped", 1, "moved");
    tree.job(1).iter().for_each(|job| destroy(job));
    drop(stepd);
    daemon.wait_for_metric("jobs{scheduler='slurm',state='running'}", 0);
    daemon.reload(&config);
    let finding = daemon.status().finding("escaped", "1").unwrap();
    assert!(text(&finding["evidence"]).contains(&format!("outlived it: {} (task", task.pid())));
    daemon.wait_for_finding("orphan", 1, "moved it to /");
    assert_eq!(steward.json("scan").findings(), ["escaped 1", "orphan 1"]);
    daemon.wait_for_metric("findings{kind='escaped'}", 1);
    drop(task);
    daemon.wait_for_metric("findings", 0);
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

    wait_for_age(slurmd.pid(), NEWBORN);
    attach(&home.join("slurm/uid_1/job_1/step_0"), intruder.pid());
    [&intruder, &slurmd, &task].iter().for_each(|process| attach(&mount("memory"), process.pid()));
    daemon.wait_for_metric(DONE, 1);
    assert_eq!(steward.audit()[0]["processes"].as_array().unwrap().len(), 1);
    assert_eq!(members(&step), [task.pid()].into());
    destroy(&home);
}

#[test]
fn a_task_stays_out_if_it_or_its_job_changes_after_the_decision() {
    for (change, reason) in [
        ("nothing", ""),
        ("its stepd ends", "its supervisor has gone"),
        ("it joins another job", "its tasks had ended or moved"),
        ("its pid is reused", "its tasks had ended or moved"),
    ] {
        let (tree, mut stepd) = (SlurmTree::new(), Some(fake::stepd(1)));
        let (anchor, _other) = (fake::task(), fake::stepd(2));
        tree.plant_with(1, anchor.pid());
        let mut parent = Running::start(fake::actor("swarm 1").stdin(Stdio::piped()));
        let step = tree.plant_with(1, parent.pid()).pop().unwrap();
        let elders = members(&step);
        drop(parent.0.stdin.take());
        let child = wait_for("its child", || members(&step).difference(&elders).next().copied());
        attach(&mount("memory"), child);
        wait_for_age(child, NEWBORN);
        let steward =
            Steward::new("grace = '1s'\nscan_interval = '1s'\nweb.listen_address = '127.0.0.1:0'");
        let stall = super::Stall::at_audit(&steward, "daemon --no-ebpf --enforce reattach");

        let mut namesakes = Vec::new();
        match change {
            "nothing" => {}
            "its stepd ends" => drop(stepd.take()),
            "it joins another job" => drop(tree.plant_with(2, child)),
            _ => {
                drop(parent);
                kill(child);
                namesakes.push(fake::namesake(child));
            }
        }
        let (result, moved) = (stall.release(1).remove(0), change == "nothing");
        assert_eq!(members(&step).contains(&child), moved, "{change}");
        assert_eq!(result["result"], if moved { "done" } else { "refused" }, "{change}");
        assert!(text(&result["reason"]).starts_with(reason), "{result}");
        assert_eq!(result["processes"].is_array(), moved);
        kill(child);
    }
}

mod v1 {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_slots_cgroup_is_made_again_with_the_limits_of_its_own_slot_type() {
        let slot = |name| mount(name).join("htcondor/condor_x_gpu1@n1");
        let mut starter = Command::new(fake::program("condor_starter"));
        let _starter =
            Running::start(starter.args(["-local-name", "slot_type_2", "-a", "gpu1", "host"]));
        let task = fake::task();
        attach(&make(slot("freezer")), task.pid());
        fake::script("/tmp/condor/condor_who", "echo gpu1@n1 512 1");
        fake::script(
            "/tmp/condor/condor_config_val",
            "case $* in *STARTER*slot_type_2*POLICY) echo none ;; *) echo hard ;; esac",
        );
        // Another slot shows which hierarchies a job has here.
        let (_other, neighbour) = (fake::starter("-a slot2 host"), fake::task());
        for name in ["freezer", "memory"] {
            attach(&make(mount(name).join("htcondor/condor_x_slot2@n1")), neighbour.pid());
        }
        wait_for_age(task.pid(), NEWBORN);
        let steward =
            Steward::new("grace = '1s'\nhtcondor = { bin_dir = '/tmp/condor', timeout = '5m' }");
        steward.daemon("--no-ebpf --enforce reattach").wait_for_metric(DONE, 1);
        assert_eq!(
            read(slot("memory").join(limit_file())),
            read(mount("memory").join("htcondor").join(limit_file()))
        );
        ["freezer", "memory"].iter().for_each(|name| destroy(&mount(name).join("htcondor")));
    }

    #[test]
    fn a_hierarchy_that_other_jobs_use_is_expected_and_no_limit_is_guessed() {
        let tree = SlurmTree::new();
        let (_stepds, tasks) = ([1, 2].map(fake::stepd), [fake::task(), fake::task()]);
        attach(&make(tree.job(1)[0].join("step_0")), tasks[0].pid());
        wait_for_age(tasks[1].pid(), NEWBORN);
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
        wait_for_age(survivor.pid(), Duration::from_millis(20));
        let (_starter, task) = (fake::starter("-f -a slot1 host"), fake::task());
        [&survivor, &task].iter().for_each(|process| attach(&slots[0], process.pid()));
        sh(
            "mkdir -p /tmp/condor && cd /tmp/condor && printf '#!/bin/sh\\necho slot1@n1 512 1' >condor_who && printf '#!/bin/sh\\necho hard' >condor_config_val && chmod +x *",
        );
        let steward = Steward::new("grace = '1s'\nhtcondor.bin_dir = '/tmp/condor'");
        wait_for_age(task.pid(), NEWBORN);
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
        daemon.paused(|| {
            attach(&mount("cpuset"), task.pid());
            sh(&format!("taskset -p 3 {}", task.pid()));
        });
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
