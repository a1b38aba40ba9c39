//! The daemon's life, and the truth of its model.

use std::fs;

use cgsteward_tests::cgroup::{SlurmTree, destroy, make, mount};
use cgsteward_tests::steward::{Daemon, Report, Steward};
use cgsteward_tests::{fake, signal, wait_until};
use rustix::process::Signal;

fn assert_agrees_with_a_fresh_scan(daemon: &Daemon) {
    let essence = |report: Report| {
        let cgroups: Vec<_> =
            report.list("jobs").iter().map(|job| job["cgroup_ids"].clone()).collect();
        (report.states(), report.findings(), cgroups, report.0["cgroups"].clone())
    };
    let fresh = essence(Steward::new("").json("scan --grace 0s"));
    assert!(fresh.0.len() > 2);
    wait_until("the model to agree", || essence(daemon.status()) == fresh);
}

#[test]
fn a_late_start_a_restart_and_an_overflow_each_end_in_the_true_model() {
    let tree = SlurmTree::new();
    let (_stepd, task, stray) = (fake::stepd(1), fake::task(), fake::task());
    tree.plant_with(1, task.pid());
    tree.plant_with(2, stray.pid());
    tree.plant(3);
    let steward = Steward::new(&format!(
        "grace = '1s'\nebpf.ring_buffer_bytes = 4096\n{}",
        fake::squeue("exit 1")
    ));
    let daemon = steward.daemon("");
    assert_agrees_with_a_fresh_scan(&daemon);

    drop(daemon);
    tree.job(3).iter().for_each(|job| destroy(job));
    tree.plant(4);
    let daemon = steward.daemon("");
    assert_agrees_with_a_fresh_scan(&daemon);

    signal(daemon.process.pid(), Signal::STOP);
    (10..110).for_each(|job| drop(tree.plant(job)));
    (4..40).flat_map(|job| tree.job(job)).for_each(|job| destroy(&job));
    signal(daemon.process.pid(), Signal::CONT);
    assert_agrees_with_a_fresh_scan(&daemon);
    assert!(daemon.metric("events_lost_total") > 100.0);
}

#[test]
fn it_loads_every_probe_keeps_to_its_roots_and_stops_cleanly() {
    let (root, other) = (make(mount("freezer").join("mine")), make(mount("freezer").join("other")));
    let steward = Steward::new("");
    let daemon =
        steward.daemon(&format!("--enforce remove --grace 0s --cgroup-root {}", root.display()));
    assert_eq!(daemon.metric("probe_attached"), 11.0);
    for absent in
        ["events_total", "events_lost_total", "leaked_cgroups", "findings", "repairs_total"]
    {
        assert_eq!(daemon.metric(absent), 0.0);
    }
    assert!(
        steward.log().contains(&format!("no scheduler tree found; looked in {}", root.display()))
    );

    let spared = make(other.join("slurm/uid_1/job_1"));
    daemon.paused(|| make(root.join("slurm/uid_1/job_2")));
    daemon.wait_for_metric("repairs_total{action='remove',result='done'}", 1);
    daemon.wait_for_metric("cgroups", 2);
    assert_eq!(daemon.metric("events_total{event='mkdir'}"), 3.0);
    assert!(spared.exists());

    let second = Steward::new("");
    for overlapping in [root.join("slurm"), root.clone(), mount("freezer")] {
        let refusal =
            second.run(&format!("daemon --enforce remove --cgroup-root {}", overlapping.display()));
        assert_eq!(refusal.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&refusal.stderr).contains("already enforcing"));
    }
    drop(second.daemon(&format!("--no-ebpf --enforce remove --cgroup-root {}", other.display())));

    assert_eq!(daemon.stop().code(), Some(0));
    assert!(!steward.file("socket").exists());
    [root, other].iter().for_each(|dir| destroy(dir));
}

#[test]
fn without_btf_it_says_so_and_runs_on_scans() {
    let tree = SlurmTree::new();
    let steward = Steward::new("scan_interval = '1s'");
    cgsteward_tests::sh("mount -t tmpfs none /sys/kernel/btf");
    let daemon = steward.daemon("--enforce remove --grace 1s");
    cgsteward_tests::sh("umount /sys/kernel/btf");
    assert!(
        steward
            .log()
            .contains("running on scans alone, with no eBPF: cannot read the kernel's BTF")
    );
    assert_eq!(daemon.metric("probe_attached"), 0.0);
    tree.plant(1);
    wait_until("the leak to go", || !tree.has(1));
}

#[test]
fn the_budget_caps_removals() {
    let tree = SlurmTree::new();
    (1..=8).for_each(|job| drop(tree.plant(job)));
    let steward = Steward::new("budget.remove = 3");
    let daemon = steward.daemon("--no-ebpf --enforce remove --grace 0s");
    daemon.wait_for_metric("findings{kind='leaked'}", 5);
    daemon.wait_for_advice("leaked", 8, "once its budget has room");
    assert_eq!((1..=8).filter(|&job| tree.has(job)).count(), 5);
    assert_eq!(fs::read_to_string(steward.file("audit")).unwrap().lines().count(), 6);
}
