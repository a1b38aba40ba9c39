//! Processes that outlive SIGKILL are reported as that, whoever sent it.

use std::process::Command;

use cgsteward_tests::cgroup::SlurmTree;
use cgsteward_tests::fake::{self, Running};
use cgsteward_tests::steward::Steward;
use cgsteward_tests::{FrozenDisk, kill, wait_until};

use super::with_squeue;

const QUICK: &str = "kill.stuck_after = '1s'";
const EVIDENCE: &str = "is blocked in percpu_rwsem_wait, state D, age";

fn block() -> (FrozenDisk, Running) {
    let frozen = FrozenDisk::new();
    let blocked = Running::start(Command::new("touch").arg("/var/tmp/blocked"));
    wait_until("it to block", || {
        cgsteward_tests::read(format!("/proc/{}/wchan", blocked.pid())).contains("percpu_rwsem")
    });
    (frozen, blocked)
}

#[test]
fn a_blocked_process_is_stuck_and_delays_no_other_job() {
    let tree = SlurmTree::new();
    let (frozen, blocked) = block();
    tree.plant_with(1, blocked.pid());
    let steward = with_squeue("true", QUICK);
    let daemon = steward.daemon("--enforce kill");
    let finding = daemon.wait_for_finding("stuck", 1, EVIDENCE);
    assert_eq!(steward.json("scan").finding("stuck", "1").unwrap()["advice"], finding["advice"]);
    assert_eq!(steward.audit()[1]["result"], "signalled");
    assert!(steward.log().contains("signalled slurm job 1, but 1 process is still there"));
    assert!(!steward.log().contains("killed slurm job 1"));
    assert_eq!(daemon.status().states(), ["1 unknown"]);

    let task = fake::task();
    tree.plant_with(2, task.pid());
    wait_until("the other job to go", || !tree.has(2));
    daemon.wait_for_metric("findings{kind='stuck'}", 1);
    drop(frozen);
    wait_until("the stuck job to go", || !tree.has(1));
}

#[test]
fn another_senders_sigkill_counts_too_and_is_critical_once_the_job_has_nothing_else() {
    let (tree, stepd, task) = (SlurmTree::new(), fake::stepd(1), fake::task());
    let (frozen, blocked) = block();
    [&task, &blocked].iter().for_each(|process| drop(tree.plant_with(1, process.pid())));
    let steward = with_squeue("echo 1 RUNNING", QUICK);
    assert!(steward.json("scan").findings().is_empty());
    kill(blocked.pid());
    assert_eq!(steward.json("scan").findings(), ["stuck 1?"]);

    let daemon = steward.daemon("--no-ebpf");
    daemon.wait_for_finding("stuck", 1, EVIDENCE);
    assert!(steward.check().starts_with("WARNING: 1 stuck"));
    drop(task);
    wait_until("it to be critical", || steward.check().starts_with("CRITICAL: 1 stuck"));
    drop(stepd);
    daemon.wait_for_finding("stuck", 1, "no slurmstepd");
    drop(frozen);
    daemon.wait_for_finding("leaked", 1, "no process");
}

#[test]
fn an_exit_that_takes_long_is_stuck_only_once_the_job_has_no_supervisor() {
    let (tree, stepd) = (SlurmTree::new(), fake::stepd(1));
    let (_frozen, _lingering) = super::block_in_exit(&tree.plant(1));
    let steward = with_squeue("true", QUICK);
    assert!(steward.json("scan").findings().is_empty());
    drop(stepd);
    steward.daemon("--no-ebpf --enforce remove").wait_for_finding("stuck", 1, "state D");
    assert!(steward.audit().is_empty());
}

mod v1 {
    use cgsteward_tests::cgroup::{is_frozen, set_frozen};

    use super::*;

    #[test]
    fn a_killed_process_of_a_suspended_job_is_not_stuck() {
        let (tree, _stepd, task) = (SlurmTree::new(), fake::stepd(1), fake::task());
        let step = tree.plant_with(1, task.pid()).remove(0);
        set_frozen(&step, true);
        wait_until("it to freeze", || is_frozen(&step));
        kill(task.pid());
        assert!(Steward::new("").json("scan").findings().is_empty());
    }
}
