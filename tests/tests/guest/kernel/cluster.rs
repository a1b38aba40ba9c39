//! Whom a kill's proof is asked of, and how. The tests under `slurm` use two real controllers.

use std::process::Command;

use cgsteward_tests::cgroup::SlurmTree;
use cgsteward_tests::fake::{self, Running};
use cgsteward_tests::steward::Steward;
use cgsteward_tests::{is_alive, read, sh};

use super::with_squeue;

#[test]
fn only_this_nodes_cluster_is_believed_and_it_is_asked_as_root() {
    let (tree, task) = (SlurmTree::new(), fake::task());
    tree.plant_with(8, task.pid());
    let config = fake::squeue("[ \"$SLURM_CONF $SLURM_JWT\" != '/ours ' ] || echo 8 RUNNING");
    let spares = |conf: &str, evidence: &str| {
        let steward = Steward::new(&config.replace("node_name", &format!("{conf} node_name")));
        let mut clean = steward.command("clean --kill --grace 0s");
        let said =
            clean.env("SLURM_CONF", "/theirs").env("SLURM_JWT", "x").output().unwrap().stdout;
        assert!(
            String::from_utf8(said).unwrap().contains(evidence) && is_alive(task.pid()),
            "{conf}"
        );
    };
    spares("conf = '/ours',", "lists it as RUNNING");
    spares("", "$SLURM_CONF may be another cluster's");

    let slurmd = || Command::new(fake::program("slurmd"));
    let start = |command: &mut Command| Running::with_title(command, "/tmp/slurmd");
    for command in [slurmd().args(["-D", "-f", "/ours"]), slurmd().env("SLURM_CONF", "/ours")] {
        let _slurmd = start(command);
        spares("", "lists it as RUNNING");
        spares("conf = '/theirs',", "lists it as RUNNING");
    }
    let _two = ["a", "b"].map(|server| start(slurmd().args(["--conf-server", server])));
    spares("", "from different servers");
}

#[test]
fn the_whole_node_is_listed_only_when_the_jobs_own_record_does_not_decide() {
    fake::script("/tmp/slurm/scontrol", "[ $2 = hostnames ] && printf 'n0\\nn1\\n'");
    for (record, listed, killed) in [
        ("echo 8 RUNNING n1", false, false),
        ("echo '8 COMPLETING n[0-1]'", false, false),
        ("echo 'Unable to contact slurm controller' >&2; exit 1", false, false),
        ("echo 8 CANCELLED n1,m4", false, true),
        ("echo 8 RUNNING n10", true, true),
        ("echo '8 PENDING '", true, true),
        ("echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1", true, true),
    ] {
        let (tree, task) = (SlurmTree::new(), fake::task());
        tree.plant_with(8, task.pid());
        let script = format!("echo \"$*\" >>/tmp/calls; case $* in *--jobs=8) {record} ;; esac");
        sh(": >/tmp/calls");
        with_squeue(&script, "").text("clean --kill");
        let found = (read("/tmp/calls").contains("--nodelist=n1"), !is_alive(task.pid()));
        assert_eq!(found, (listed, killed), "{record}");
    }
    sh("rm /tmp/slurm/scontrol");
}
