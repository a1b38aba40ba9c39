//! Processes are followed from their supervisor, and die as orphans only of the job that they
//! descend from.

use std::os::unix::process::CommandExt;
use std::process::Command;

use cgsteward_tests::cgroup::{SlurmTree, attach, destroy, make, mount};
use cgsteward_tests::fake::{self, ALICE, Running, Supervisor, sleeper};
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{is_alive, kill, sh, stat, wait_until, write};

use super::{Stall, with_squeue};

const DONE: &str = "repairs_total{action='kill_orphans',result='done'}";

/// The controller lists what is in `/tmp/listed`.
fn steward(listed: &str, config: &str) -> Steward {
    write("/tmp/listed", listed);
    with_squeue("cat /tmp/listed", config)
}

fn move_out(pid: u32) {
    ["freezer", "memory"].iter().for_each(|name| attach(&mount(name), pid));
}

#[test]
fn an_ended_jobs_daemons_die_however_they_detached_and_no_other_process_does() {
    let steward = steward("1 RUNNING", "kill.exempt_executables = ['spared']");
    let daemon = steward.daemon("--enforce kill_orphans");
    let [mut first, mut second] = [1, 2].map(Supervisor::of);
    let [plain, sibling] = [first.leave_daemon(5001), second.leave_daemon(5002)];
    let (actor, spared) = (fake::program("task"), fake::program("spared"));
    first.run(&format!("(ACT='outlive sleep 5003' setsid {actor:?} &)"));
    first.run("(setsid unshare -Upf sh -c '(sleep 5004 &); sleep 5005; true' &)");
    first.run(&format!("(ACT=survivor setsid {spared:?} &)"));
    let [threaded, nested, below_spared] = [5003, 5004, 3601].map(sleeper);
    let spared = stat(below_spared)[1].parse().unwrap();

    let mut forger = Command::new(fake::program("slurmstepd"));
    forger.arg0("slurmstepd: [1.0]").envs([("ACT", "outlive sleep 5006"), ("SLURM_JOB_ID", "1")]);
    let (forger, forged) = (Running::start(forger.uid(ALICE)), sleeper(5006));
    assert!(stat(forger.pid())[0] == "Z" && is_alive(forger.pid()));
    let watched = [plain, threaded, nested, sibling, forged];
    let running = ["1 running", "1 running", "1 running", "2 running", ""];
    wait_until("their owners", || steward.owners(watched) == running);
    wait_until("the jobs", || daemon.status().states() == ["1 running", "2 running"]);
    assert_eq!(steward.json("ps --job 2 --user alice").list("processes").len(), 1);

    drop(first);
    wait_until("the controller's word", || {
        daemon.status().list("jobs").iter().any(|job| text(&job["reason"]).contains("as RUNNING"))
    });
    assert!(daemon.status().findings().is_empty() && steward.audit().is_empty());
    write("/tmp/listed", "");
    daemon.wait_for_advice("orphan", 1, "slurm job 2 is the same user's");
    assert!(watched.into_iter().all(is_alive) && steward.audit().is_empty());
    kill(sibling);
    drop(second);
    daemon.wait_for_metric(DONE, 1);
    assert_eq!(watched.map(is_alive), [false, false, false, false, true]);
    daemon.wait_for_finding("orphan", 1, "1 process with");
    assert_eq!(steward.owners([spared]), ["1 ended"]);
    let signalled = steward.signalled("kill_orphans");
    assert!(signalled.contains(&plain) && signalled.contains(&below_spared), "{signalled:?}");
    [forged, spared].into_iter().for_each(kill);
}

#[test]
fn descent_ends_in_another_job_and_is_not_passed_on_with_a_pid() {
    let (tree, steward) = (SlurmTree::new(), steward("2 RUNNING", ""));
    let daemon = steward.daemon("--enforce kill_orphans");
    let (mut first, second) = (Supervisor::of(1), fake::stepd(2));
    let [left, joined, gone, fooling] = [5011, 5012, 5013, 5014].map(|n| first.leave_daemon(n));
    tree.plant_with(2, joined);
    move_out(joined);
    tree.plant_with(1, left);
    move_out(left);
    let own = make(mount("freezer").join("own"));
    sh(&format!("chown alice {own:?}"));
    let forged = own.join("slurm/uid_1000/job_2");
    first.run(&format!("mkdir -p {forged:?}"));
    attach(&own, fooling);
    first.run(&format!("echo {fooling} >{}/cgroup.procs || true", forged.display()));

    kill(gone);
    let _namesake = fake::namesake(gone);
    wait_until("their owners", || {
        steward.owners([left, joined, gone]) == ["1 running", "2 running", ""]
    });
    assert_ne!(steward.owners([fooling]), ["2 running"]);
    destroy(&own);

    drop(first);
    daemon.wait_for_finding("orphan", 1, "1 process with");
    // The user has a job for as long as a process of the second one lives.
    kill(joined);
    kill(fooling);
    drop(second);
    daemon.wait_for_metric(DONE, 1);
    assert_eq!(steward.signalled("kill_orphans"), [left]);
    assert!(text(&steward.audit()[0]["evidence"]).contains("uid 0) moved it to /"));
    assert_eq!([left, gone].map(is_alive), [false, true]);
}

#[test]
fn an_orphan_lives_if_it_or_its_job_changes_after_the_decision() {
    let stall = |steward: &Steward, sleeps: [u32; 3]| {
        Stall::after(steward, "daemon --enforce kill_orphans", || {
            steward.wait_for_daemon();
            let mut supervisor = Supervisor::of(1);
            sleeps.map(|seconds| supervisor.leave_daemon(seconds))
        })
    };
    let config = "web.listen_address = '127.0.0.1:0'";
    let (tree, first) = (SlurmTree::new(), steward("", config));
    let (mut daemon, [joining, reused, plain]) = stall(&first, [5031, 5032, 5033]);
    tree.plant_with(2, joining);
    move_out(joining);
    kill(reused);
    let _namesake = fake::namesake(reused);
    daemon.release_until_dead(plain);
    assert!(is_alive(joining) && is_alive(reused));
    drop(daemon);
    kill(joining);

    let second = steward("", config);
    let (daemon, orphans) = stall(&second, [5034, 5035, 5036]);
    let requeued = fake::stepd(1);
    let result = daemon.release(1).remove(0);
    assert_eq!(text(&result["reason"]), format!("slurmstepd {} is alive", requeued.pid()));
    assert_eq!(orphans.map(is_alive), [true; 3]);
    orphans.into_iter().for_each(kill);
    drop(requeued);

    let third = steward("", config);
    let (daemon, orphans) = stall(&third, [5037, 5038, 5039]);
    let next = fake::task();
    tree.plant_with(2, next.pid());
    let reason = format!("the user's process {} is in a job", next.pid());
    assert_eq!(text(&daemon.release(1)[0]["reason"]), reason);
    assert_eq!(orphans.map(is_alive), [true; 3]);
    orphans.into_iter().for_each(kill);
}

#[test]
fn a_restart_keeps_descent_but_for_a_process_that_has_moved_meanwhile() {
    let steward = steward("", "");
    let mut supervisor = Supervisor::of(1);
    let unseen = supervisor.leave_daemon(5021);
    let daemon = steward.daemon("");
    let [kept, moved] = [5022, 5023].map(|seconds| supervisor.leave_daemon(seconds));
    drop(supervisor);
    let finding = daemon.wait_for_finding("orphan", 1, "2 processes with");
    assert_eq!(finding["user"], "alice");
    daemon.wait_for_metric("repairs_total{action='kill_orphans',result='dry_run'}", 1);
    assert_eq!(steward.json("scan").findings(), ["orphan 1"]);
    assert!(daemon.stop().success() && is_alive(kept) && steward.audit().is_empty());
    assert_eq!(steward.owners([kept]), [""]);
    assert!(steward.text("ps").contains("note: a process that has left its job shows no owner"));

    let elsewhere = make(mount("memory").join("elsewhere"));
    attach(&elsewhere, moved);
    let daemon = steward.daemon("--enforce kill_orphans");
    daemon.wait_for_metric(DONE, 1);
    assert_eq!([kept, moved, unseen].map(is_alive), [false, true, true]);
    kill(unseen);
    destroy(&elsewhere);
}

#[test]
fn a_full_map_gives_no_owner_and_says_so_and_empties_again() {
    let steward = steward("", "ebpf.max_processes = 8");
    let daemon = steward.daemon("");
    let mut supervisor = Supervisor::of(1);
    supervisor.run("for n in $(seq 30); do sh -c 'true & wait'; done");
    supervisor.run("(for n in $(seq 12); do setsid sleep 51$n & done)");
    let sleeps = [511, 5112].map(sleeper);
    wait_until("their owners", || steward.owners(sleeps) == ["1 running", ""]);
    // Its fork finds the map full, and starts a job that the daemon then looks for.
    let mut late = Supervisor::of(2);
    late.run("sleep 5120 & sleep 5121 & true");
    wait_until("the gap", || text(&daemon.status().0["unchecked"][0]).contains("max_processes"));
    (511..=519).chain(5110..=5112).chain([5120, 5121]).map(sleeper).for_each(kill);
    drop((supervisor, late));
    daemon.wait_for_metric("descent_processes", 0);
}
