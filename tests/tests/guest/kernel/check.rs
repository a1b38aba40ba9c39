//! `check` is critical only for a confirmed fault of the node.

use std::os::unix::process::CommandExt;
use std::process::Command;

use cgsteward_tests::cgroup::{SlurmTree, attach, destroy, exhaust_own_limit, is_v1, make, mount};
use cgsteward_tests::fake::Running;
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{fake, sh, wait_until, write};

use super::with_squeue;

#[test]
fn a_mkdir_that_fails_inside_a_jobs_own_limit_is_not_the_nodes_fault() {
    let (tree, _stepd, steward) =
        (SlurmTree::new(), fake::stepd(1), Steward::new("check.critical = ['kmem_pressure']"));
    let step = tree.plant(1).pop().unwrap();
    for level in [step.parent().unwrap(), &step].into_iter().filter(|_| !is_v1()) {
        write(level.join("cgroup.subtree_control"), "+memory");
    }
    let daemon = steward.daemon("");
    let own = exhaust_own_limit(&step);
    wait_until("the failure", || daemon.metric("mkdir_failures_total{errno='ENOMEM'}") > 0.0);
    assert!(steward.check().starts_with("OK: "));

    // A slurmstepd that makes a step's cgroup there would meet the same limit.
    wait_until("root's mkdir to fail", || {
        std::fs::create_dir(own.join(fastrand::u32(..).to_string())).is_err()
    });
    daemon.wait_for_finding("kmem_pressure", "", ", uid 0) has failed with ENOMEM");
    assert!(steward.check().starts_with("WARNING: 1 kmem_pressure"));
}

#[test]
fn the_config_can_make_a_kind_critical_but_never_a_provisional_finding() {
    let tree = SlurmTree::new();
    tree.plant(1);
    for (config, verdict) in [
        ("grace = '0s'", "WARNING: 1 leaked"),
        ("grace = '0s'\ncheck.critical = ['leaked']", "CRITICAL: 1 leaked"),
        ("check.critical = ['leaked']", "WARNING: 1 leaked"),
    ] {
        let steward = Steward::new(config);
        assert!(steward.check().starts_with(verdict), "{config}");
        let _daemon = steward.daemon("--no-ebpf");
        assert!(steward.check().starts_with(verdict), "{config}");
    }
}

#[test]
fn a_long_line_comes_only_with_the_evidence_flag_and_is_cut_between_words() {
    let (tree, tasks) =
        (SlurmTree::new(), [(); 5].map(|()| fake::impostor("long-named-task", "x", 1000)));
    tasks.iter().for_each(|task| drop(tree.plant_with(1, task.pid())));
    let steward = with_squeue("true", "");
    // This guest has no slurm.conf to check.
    let line = "WARNING: 1 stray; not checked: Slurm; undecided: stray, stuck, controller_missing";
    assert_eq!(steward.check(), line);
    let json = String::from_utf8(steward.run("check --timeout 10m --json").stdout).unwrap();
    assert!(json.contains("1 stray") && !json.contains("long-named"), "{json}");
    let line = steward.check_with("--evidence");
    let finding = steward.json("scan").finding("stray", "1").unwrap();
    let shown = line.split_once("job 1: ").unwrap().1.strip_suffix("...)").unwrap();
    let rest = text(&finding["evidence"]).strip_prefix(shown).unwrap();
    assert!(rest.starts_with([' ', ',']), "{line}");
}

#[test]
fn exempt_processes_drain_nothing_and_one_other_beside_them_does() {
    fake::device("/dev/nvidia0");
    let (tree, containers) = (SlurmTree::new(), make(mount("memory").join("docker")));
    let holder = || {
        Running::start(
            Command::new(fake::program("krenew")).env("ACT", "open /dev/nvidia0").uid(fake::ALICE),
        )
    };
    let (by_program, contained, by_user) = (holder(), holder(), fake::impostor("task", "x", 0));
    [&by_program, &by_user].iter().for_each(|process| drop(tree.plant_with(1, process.pid())));
    attach(&make(containers.join("f".repeat(64))), contained.pid());
    let config = "kill = { exempt_executables = ['krenew'], exempt_users = ['root'] }
                  check.critical = ['stray', 'device_held']";
    let steward = with_squeue("true", config);
    let daemon = steward.daemon("--no-ebpf");
    daemon.wait_for_finding("stray", 1, "does not count it as alive");
    daemon.wait_for_subjects("device_held", &["1", &"f".repeat(64)]);
    assert!(steward.check().starts_with("WARNING: "), "{}", steward.check());
    let line = "WARNING: 1 stray, 2 device_held; not checked: Slurm; undecided: controller_missing";
    wait_until("neither kind to be undecided", || steward.check() == line);

    let other = fake::task();
    tree.plant_with(1, other.pid());
    wait_until("it to be critical", || steward.check().starts_with("CRITICAL: 1 stray"));
    daemon.wait_for_advice("stray", 1, "end the others by hand");
    destroy(&containers);
    sh("rm /dev/nvidia0");
}
