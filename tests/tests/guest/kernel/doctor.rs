//! `doctor` on states of the kernel that the schedulers' guests cannot be put in.

use cgsteward_tests::cgroup::{SlurmTree, is_v1, mount};
use cgsteward_tests::kernel::{Need, has_bpf_lsm};
use cgsteward_tests::steward::{Report, Steward, text};
use cgsteward_tests::{fake, sh, wait_until};

const CONFIG: &str = "slurm.conf = '/guest/slurm.conf'";

fn doctor(version: &str) -> Report {
    Steward::new(CONFIG).json(&format!("doctor --slurm-version {version}"))
}

#[test]
fn our_own_needs_are_met_and_a_lack_of_btf_is_said_loudly() {
    let failed = || {
        let report = Steward::new("").json("doctor");
        let failed = report.list("checks").iter().filter(|check| check["status"] == "failed");
        failed.map(|check| text(&check["name"]).to_owned()).collect::<Vec<_>>()
    };
    assert!(failed().is_empty());
    sh("mount -t tmpfs none /sys/kernel/btf");
    let without = failed();
    sh("umount /sys/kernel/btf");
    assert_eq!(without, ["BTF", "probes"]);
}

#[test]
fn check_config_ignores_a_strangers_drop_ins_and_tries_the_audit_log() {
    let steward = Steward::new("");
    let directory = steward.file("");
    let enforced_after = |script: &str| {
        sh(&format!("cd {directory:?} && {script}"));
        steward.json("check-config").list("enforce").len()
    };
    let drop_in = "mkdir config.d && echo 'enforce = [\"kill\"]' >config.d/a.toml";
    assert_eq!(enforced_after(&format!("chmod 1777 . && {drop_in}")), 1);
    assert_eq!(enforced_after("chown -R 1000 config.d"), 0);
    assert_eq!(enforced_after("mv config.d roots && chown -R 0 roots && ln -s roots config.d"), 1);
    assert_eq!(enforced_after("chown -h 1000 config.d"), 0);
    assert_eq!(enforced_after("chmod 755 ."), 1);
    let refusal = steward.run("check-config --audit-log /sys/kernel/audit.jsonl");
    assert_eq!(refusal.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("cannot write the audit log"));
}

#[test]
fn each_feature_is_there_unless_the_kernel_lacks_its_file() {
    let _tree = SlurmTree::new();
    let report = Steward::new("[leftovers]").json("doctor");
    let missing = report.list("features").iter().filter(|feature| feature["available"] == false);
    let missing: Vec<_> = missing.map(|feature| text(&feature["name"])).collect();
    let can_read = |file| std::fs::read(mount("memory").join("system.slice").join(file)).is_ok();
    let expected = [
        ("reclaim", Need::KernelReclaim.is_met()),
        ("peak memory", is_v1() || can_read("memory.peak")),
        ("pressure", can_read("cpu.pressure")),
    ];
    let expected = expected.into_iter().filter_map(|(name, is_there)| (!is_there).then_some(name));
    assert_eq!(missing, Vec::from_iter(expected), "{report:?}");
    let hooks = if has_bpf_lsm() { "the BPF LSM" } else { "fentry" };
    assert_eq!(report.feature("who made a file"), (true, hooks));
}

#[test]
fn a_job_with_no_task_is_starting_or_ending_and_lacks_no_limit() {
    let (tree, stepd, task) = (SlurmTree::new(), fake::stepd(1), fake::task());
    tree.plant_with(1, stepd.pid());
    assert!(doctor("24.11").finding("unlimited", "1").is_none());
    tree.plant_with(1, task.pid());
    assert!(doctor("24.11").finding("unlimited", "1").is_some());
}

mod v1 {
    use super::*;

    #[test]
    fn case_a_is_a_release_agent_that_cannot_run() {
        let _tree = SlurmTree::new();
        sh("echo 1 >/cgroup/freezer/slurm/notify_on_release");
        for (agent, fault) in
            [("/no/agent", Some("which is missing")), ("/bin/true", None), ("", Some("is empty"))]
        {
            sh(&format!("echo {agent} >/cgroup/freezer/release_agent"));
            let finding = doctor("24.11").finding("config", "");
            assert_eq!(finding.is_some(), fault.is_some());
            assert!(
                finding
                    .zip(fault)
                    .is_none_or(|(finding, fault)| text(&finding["evidence"]).ends_with(fault))
            );
        }
        sh("echo 0 >/cgroup/freezer/slurm/notify_on_release");
        assert!(doctor("24.11").findings().is_empty());
    }
}

mod v2 {
    use cgsteward_tests::cgroup::destroy;
    use rustix::process::{WaitOptions, wait};

    use super::*;

    #[test]
    fn a_controller_that_is_switched_off_is_traced_to_its_level_by_the_slow_scan_too() {
        let tree = SlurmTree::new();
        let (slice, scope) = (tree.bases[0].parent().unwrap().display(), tree.bases[0].display());
        sh(&format!("echo +cpu +cpuset >{slice}/cgroup.subtree_control"));
        let steward = Steward::new(&format!("scan_interval = '1s'\n{CONFIG}"));
        let daemon = steward.daemon("--no-ebpf");
        assert!(steward.check().starts_with("OK"));

        sh(&format!(
            "echo -memory >{scope}/cgroup.subtree_control; echo -memory >{slice}/cgroup.subtree_control"
        ));
        let finding = daemon.wait_for_finding(
            "controller_missing",
            "",
            &format!("memory controller is not enabled in {scope},"),
        );
        assert!(steward.check().starts_with("CRITICAL"));
        sh(text(&finding["advice"]).split('`').nth(1).unwrap());
        daemon.wait_for_metric("findings", 0);
        sh(&format!("echo -cpu -cpuset >{slice}/cgroup.subtree_control"));
    }

    #[test]
    fn the_default_proctrack_plugin_needs_the_right_cgroup_plugin_too() {
        sh(
            "mkdir -p /tmp/v1only && cd /tmp/v1only && : >slurm.conf && echo CgroupPlugin=cgroup/v1 >cgroup.conf",
        );
        let steward = Steward::new("ebpf.enabled = false");
        let report =
            steward.json("doctor --slurm-conf /tmp/v1only/slurm.conf --slurm-version 24.11");
        let finding = report.finding("config", "").unwrap();
        assert!(text(&finding["evidence"]).ends_with("so slurmd will not start"));
    }

    #[test]
    fn case_c_is_told_from_a_controller_that_is_really_missing() {
        let controllers = || sh("cat /sys/fs/cgroup/cgroup.controllers");
        let all = controllers();
        let later = all.split_once("memory ").unwrap().1.replace(' ', ",");
        // A controller moves only if no cgroup uses it, even one that only a zombie keeps.
        destroy(&mount("pids").join("cgsteward.jobs"));
        while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
        sh("echo -pids >/sys/fs/cgroup/cgroup.subtree_control && mkdir -p /tmp/v1");
        wait_until("the later ones to move", || {
            cgsteward_tests::try_sh(&format!("mount -t cgroup -o {later} none /tmp/v1"))
                .status
                .success()
        });
        assert_eq!(controllers(), "cpuset cpu io memory");
        let findings = ["22.05.8", "23.02.0", "23.02.1"]
            .map(|version| doctor(version).list("findings").to_vec());
        sh("umount /tmp/v1");
        wait_until("them to come back", || controllers() == all);
        sh("echo +pids >/sys/fs/cgroup/cgroup.subtree_control");

        assert_eq!(findings.each_ref().map(Vec::len), [1, 1, 0]);
        assert!(
            text(&findings[0][0]["evidence"])
                .starts_with("the memory controller is enabled, but Slurm 22.05.8")
        );
    }
}
