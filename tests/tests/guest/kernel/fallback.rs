//! What older kernels lack is taken away from this one, so that each way around a lack is run.

use std::process::Stdio;

use cgsteward_tests::cgroup::{
    SlurmTree, attach, destroy, exhaust_own_limit, is_v1, limit_file, make, mount,
};
use cgsteward_tests::fake::{self, Running};
use cgsteward_tests::kernel::{AlteredBtf, without_calls};
use cgsteward_tests::steward::{Steward, json_lines, text};
use cgsteward_tests::{is_alive, pids_of, read, sh, stat, wait_for, wait_until, write};
use libc::{SYS_pidfd_open, SYS_pidfd_send_signal};

use super::with_squeue;

const LEAVES_A_SLEEP: &str = "setsid sleep 4343 >/dev/null 2>&1 & exit 7";

#[test]
fn with_older_field_names_and_no_fentry_every_probe_reports() {
    let _btf = AlteredBtf::rename(&[
        ("start_boottime", "real_start_time"),
        ("ancestors", "hidden"),
        ("cgroup_attach_task", "hidden"),
        ("cgroup_mkdir", "hidden"),
        ("mem_cgroup_get_oom_group", "hidden"),
    ]);
    let (tree, _stepd, steward) = (SlurmTree::new(), fake::stepd(1), Steward::new(""));
    let report = steward.json("doctor");
    let features = ["who moved a task", "OOM kills", "failed mkdirs"];
    assert_eq!(features.map(|name| report.feature(name)), [(true, "kprobe"); 3]);

    let (watcher, step) = (Steward::new(""), tree.plant(1).pop().unwrap());
    let (daemon, _events) = (steward.daemon(""), watcher.start("events --json"));
    wait_until("the probes", || watcher.log().contains("watching"));
    let mut eater = Running::start(fake::actor("eat 100").stdin(Stdio::piped()));
    let levels = |count: u32| (1..=count).map(|level| format!("/{level}")).collect::<String>();
    attach(&make(format!("{}{}", mount("memory").display(), levels(20))), eater.pid());
    tree.plant_with(1, eater.pid());
    write(step.parent().unwrap().join(limit_file()), 50 << 20);
    drop(eater.0.stdin.take());
    daemon.wait_for_metric("oom_kills_total{scheduler='slurm'}", 1);
    let events = wait_for("the OOM kill", || {
        let events = json_lines(&format!("{}\n", read(watcher.file("out"))));
        events.iter().any(|event| event["event"] == "oom_kill").then_some(events)
    });
    let has = |field: &str, value: &str| {
        events.iter().any(|event| event[field] == value && event["task"] == eater.pid())
    };
    assert!(has("from", &levels(12)) && has("event", "oom_kill"), "{events:#?}");
    // The probe reports the victim before the kernel signals it.
    wait_until("it to die", || stat(eater.pid())[0] == "Z");

    for level in [step.parent().unwrap(), &step].into_iter().filter(|_| !is_v1()) {
        write(level.join("cgroup.subtree_control"), "+memory");
    }
    exhaust_own_limit(&step);
    wait_until("the failure", || daemon.metric("mkdir_failures_total{errno='ENOMEM'}") > 0.0);
    destroy(&mount("memory").join("1"));
}

#[test]
fn a_missing_field_costs_only_the_probes_that_read_it() {
    let _btf = AlteredBtf::rename(&[("group_leader", "hidden")]);
    let (tree, steward) = (SlurmTree::new(), Steward::new("grace = '0s'"));
    let (report, lack) =
        (steward.json("doctor"), "the kernel's BTF has no task_struct.group_leader");
    assert_eq!(report.feature("events"), (false, format!("attach: {lack}").as_str()));
    assert!(report.feature("naming dying cgroups").0 && report.feature("failed mkdirs").0);
    assert!(steward.text("doctor").contains("so the daemon scans every 30 s"));

    let daemon = steward.daemon("--enforce remove");
    assert!(steward.log().contains(&format!("probe attach, and scanning more often: {lack}")));
    assert_eq!(daemon.metric("probe_attached"), 4.0);
    tree.plant(1);
    wait_until("the leak to go", || !tree.has(1));
    wait_until("its events", || daemon.metric("events_total{event='rmdir'}") >= 2.0);
}

#[test]
fn a_refused_program_is_named_with_the_verifiers_reason_and_its_companions_are_detached() {
    let start = |names: &[(&str, &str)]| {
        let (_btf, steward) = (AlteredBtf::rename(names), Steward::new("[leftovers]"));
        let daemon = steward.daemon("");
        let links =
            sh(&format!("grep -s ^link_type /proc/{}/fdinfo/* | wc -l", daemon.process.pid()));
        assert_eq!(links, daemon.metric("probe_attached").to_string());
        (links, steward.log())
    };
    // The probes on files then take a device's number for a pointer.
    let (links, log) = start(&[("i_sb", "gone"), ("i_rdev", "i_sb")]);
    let refusal = log.lines().find(|line| line.contains("without the probes on files")).unwrap();
    assert!(refusal.contains("the kernel refused to load the program file_open: "), "{log}");
    assert!(refusal.contains("; its verifier said: ") && !refusal.contains("processed"), "{log}");
    assert_eq!(links, "11");

    // Descent fails after the probes on files have been attached.
    let (links, log) = start(&[("exe_file", "hidden")]);
    assert!(log.contains("running without descent") && links == "7", "{links}: {log}");
}

#[test]
fn without_pidfd_open_strays_die_and_a_job_ends_with_its_owner() {
    let (tree, task, steward) = (SlurmTree::new(), fake::task(), with_squeue("true", ""));
    tree.plant_with(1, task.pid());
    let daemon = without_calls(&[SYS_pidfd_open], || {
        assert!(!is_v1() || steward.json("doctor").feature("kill") == (true, "an open /proc/PID"));
        steward.text("clean --kill");
        steward.daemon("--no-ebpf")
    });
    assert!(!is_alive(task.pid()) && !tree.has(1));

    let client = without_calls(&[SYS_pidfd_open], || {
        let status = steward.command("run -- sh -c").arg(LEAVES_A_SLEEP).status().unwrap();
        assert_eq!((status.code(), pids_of("sleep 4343")), (Some(7), vec![]));
        Running::start(&mut steward.command("run --cpus 1 -- sleep 4344"))
    });
    let sleep = wait_for("the job", || pids_of("sleep 4344").pop());
    drop(client);
    daemon.wait_for_metric("allocator_cpus{state='allocated'}", 0);
    assert!(!is_alive(sleep));
}

#[test]
fn without_pidfd_send_signal_nothing_is_killed_and_nothing_is_said_to_outlive_a_kill() {
    let (tree, task) = (SlurmTree::new(), fake::task());
    let steward = with_squeue("true", "kill.stuck_after = '100ms'");
    tree.plant_with(1, task.pid());
    let reason = "this kernel has no pidfd_send_signal";
    let daemon = without_calls(&[SYS_pidfd_open, SYS_pidfd_send_signal], || {
        assert!(!steward.json("doctor").feature("kill").0);
        assert!(String::from_utf8(steward.run("clean --kill").stdout).unwrap().contains(reason));
        let daemon = steward.daemon("--no-ebpf");
        let run = steward.command("run --job a -- sh -c").arg(LEAVES_A_SLEEP).output().unwrap();
        assert!(String::from_utf8_lossy(&run.stderr).contains(reason), "{run:?}");
        assert_eq!(run.status.code(), Some(7));
        daemon
    });
    let finding = daemon.wait_for_finding("stray", "a", "");
    assert!(!text(&finding["evidence"]).contains("SIGKILL"), "{finding}");
    assert!(is_alive(task.pid()) && steward.json("scan").finding("stuck", "a").is_none());
    sh(&format!("kill {}", pids_of("sleep 4343")[0]));
    wait_until("the release", || !mount("memory").join("cgsteward.jobs/job_a").exists());
}

#[test]
fn a_repair_that_is_enforced_without_its_probes_is_a_warning() {
    let steward = Steward::new("leftovers.max_files = 0");
    let daemon = steward.daemon("--enforce purge,kill_orphans");
    daemon.wait_for_metric("blind{cause='enforce'}", 1);
    let entry = "enforce: `purge` cannot work, since no file is traced";
    for report in [daemon.status(), steward.json("doctor")] {
        assert!(report.0["unchecked"].to_string().contains(entry), "{}", report.0);
    }
    let check = steward.run("check --timeout 10m");
    let line = String::from_utf8(check.stdout).unwrap();
    assert!(check.status.code() == Some(1) && line.contains("enforce"), "{line}");
}
