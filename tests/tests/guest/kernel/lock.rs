//! Slurm's lock: we never keep launches waiting for it, and cope with whoever does.

use std::fs::File;

use cgsteward_tests::cgroup::{SlurmTree, directories, make, mount, picture};
use cgsteward_tests::fault::{Calls, Trap};
use cgsteward_tests::kernel::{Need, lacks};
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{FrozenDisk, fake, sh, wait_until};

use super::{wedge, wedgeable};

fn take_lock(tree: &SlurmTree) -> File {
    let lock = File::open(tree.lock()).unwrap();
    lock.lock().unwrap();
    lock
}

#[test]
fn a_held_lock_is_not_waited_on_and_the_job_is_checked_again_inside_it() {
    let tree = SlurmTree::new();
    (1..=2).for_each(|job| drop(tree.plant(job)));
    let other = make(mount("freezer").join("_x_slot1@h"));
    let (lock, steward) = (take_lock(&tree), Steward::new(""));
    let daemon = steward.daemon("--no-ebpf --enforce remove --grace 0s");
    daemon.wait_for_finding("leaked", 1, "another process holds the lock");
    assert!(!other.exists() && tree.has(1) && tree.has(2));

    let _stepd = fake::stepd(1);
    drop(lock);
    wait_until("the leak to go", || !tree.has(2));
    assert_eq!(directories(&tree.job(1)[0]).len(), 2);
}

#[test]
fn a_lock_that_stays_held_costs_one_line_that_names_its_holder_and_no_audit_record() {
    let tree = SlurmTree::new();
    (1..=300).for_each(|job| drop(make(&tree.job(job)[0])));
    let (lock, steward) = (take_lock(&tree), Steward::new("grace = '0s'"));
    let daemon = steward.daemon("--no-ebpf --enforce remove");
    wait_until("three rounds", || {
        daemon.metric("repairs_total{action='remove',result='busy'}") >= 900.0
    });
    let log = steward.log();
    let lines: Vec<_> =
        log.lines().filter(|line| line.contains("lock") && !line.contains("leaked: ")).collect();
    assert_eq!((lines.len(), steward.audit().len()), (1, 0));
    assert!(lines[0].contains(&format!("pid {} (guest, uid 0)", std::process::id())), "{lines:?}");
    drop(lock);
    daemon.wait_for_metric("repairs_total{action='remove',result='done'}", 300);
}

#[test]
fn a_stepd_that_starts_just_before_the_lock_is_seen_inside_it() {
    if lacks(&[Need::SeccompNotifications]) {
        return;
    }
    let (tree, steward) = (SlurmTree::new(), Steward::new("grace = '0s'"));
    tree.plant(1);
    let (before, clean) = (picture(&tree.bases), || steward.text("clean"));
    let _stepd =
        Trap::interrupt_when(Calls::TryLock, steward.has_intent(), clean, || fake::stepd(1));
    assert!(text(&steward.audit()[1]["reason"]).contains("is alive"));
    assert_eq!(picture(&tree.bases), before);
}

#[test]
fn an_old_fork_that_calls_exec_just_before_the_lock_is_seen_inside_it() {
    if lacks(&[Need::SeccompNotifications]) {
        return;
    }
    let (tree, steward) = (SlurmTree::new(), Steward::new("grace = '0s'"));
    tree.plant(1);
    let (fork, clean) = (fake::LateStepd::start("fork", 1), || steward.text("clean"));
    let _stepd = Trap::interrupt_when(Calls::TryLock, steward.has_intent(), clean, || fork.exec());
    assert!(text(&steward.audit()[1]["reason"]).contains("is alive") && tree.has(1));
}

#[test]
fn a_stepd_that_starts_between_two_holds_stops_a_removal() {
    if lacks(&[Need::SeccompNotifications]) {
        return;
    }
    let (tree, steward) = (SlurmTree::new(), Steward::new("grace = '0s'"));
    let step = tree.plant(1).remove(0);
    (0..10).for_each(|task| drop(make(step.join(format!("task_{task}")))));
    // Its start outlasts the hold, which is as long as a check of /proc.
    let launch = || (fake::stepd(1), std::thread::sleep(std::time::Duration::from_secs(1)));
    let _stepd = Trap::interrupt(Calls::Rmdir, || steward.text("clean"), launch);
    assert!(text(&steward.audit()[1]["reason"]).contains("is alive"));
    assert!(directories(&step).len() >= 10);
}

#[test]
fn a_cgroup_that_is_replaced_between_two_holds_is_not_removed() {
    if lacks(&[Need::SeccompNotifications]) {
        return;
    }
    let (tree, steward) = (SlurmTree::new(), Steward::new("grace = '0s'"));
    let step = tree.plant(1).remove(0);
    let tasks = [0, 1].map(|task| make(step.join(format!("task_{task}"))));
    // The rmdir that waits here takes one of them. This outlasts the hold.
    let replace = move || {
        tasks.iter().for_each(|task| {
            std::fs::remove_dir(task).and_then(|()| std::fs::create_dir(task)).unwrap()
        });
        std::thread::sleep(std::time::Duration::from_secs(1));
    };
    Trap::interrupt(Calls::Rmdir, || steward.text("clean"), replace);
    assert_eq!(steward.audit()[1]["result"], "busy");
}

/// A slurmstepd with no title yet is read again inside the lock. These get stuck just before it.
#[test]
fn no_title_is_waited_for_inside_the_lock() {
    if lacks(&[Need::SeccompNotifications]) {
        return;
    }
    const STUCK: usize = 5;
    let (tree, steward) = (SlurmTree::new(), Steward::new("grace = '0s'"));
    tree.plant(1);
    let mut stepds = ["slurmstepd"; STUCK].map(wedgeable);
    let wedge_all = move || {
        let frozen = FrozenDisk::new();
        stepds.iter_mut().for_each(wedge);
        (frozen, stepds)
    };
    let start =
        || steward.start("daemon --no-ebpf --enforce remove --web.listen-address 127.0.0.1:0");
    let (daemon, _stuck) =
        Trap::interrupt_when(Calls::TryLock, steward.has_intent(), start, wedge_all);
    let readers =
        || sh(&format!("cat /proc/{}/task/*/stat; true", daemon.pid())).matches(") D ").count();
    wait_until("a read to block", || readers() > 0);
    let lock = take_lock(&tree);
    assert!(readers() < STUCK);
    drop(lock);
    wait_until("the result", || steward.audit().len() > 1);
    assert!(tree.has(1));
}

mod v1 {
    use super::*;

    /// Linux 7.0 does not list such a task. Here a mount hides it instead.
    #[test]
    fn no_rmdir_is_tried_while_an_exiting_task_is_listed_nowhere() {
        let (tree, steward) = (SlurmTree::new(), Steward::new("grace = '0s'"));
        let steps = tree.plant(1);
        let _blocked = super::super::block_in_exit(&steps);
        tree.plant(2);
        assert_eq!(steward.json("clean").findings(), ["stray 1"]);

        let each = |command: &str| {
            steps.iter().for_each(|step| drop(sh(&format!("{command} {step:?}/cgroup.procs"))))
        };
        each("mount --bind /dev/null");
        let daemon = steward.daemon("--no-ebpf --enforce remove");
        wait_until("an attempt", || {
            daemon.metric("repairs_total{action='remove',result='busy'}") > 0.0
        });
        // The daemon's next attempt may have the file open.
        each("umount -l");
        assert!(steward.log().contains("rmdir could wait for it"), "{}", steward.log());
    }
}
