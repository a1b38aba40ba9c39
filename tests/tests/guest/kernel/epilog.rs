//! Only a job's own Epilog, while it runs, stands in for the controller.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use cgsteward_tests::cgroup::{SlurmTree, attach, destroy, directories, make, mount};
use cgsteward_tests::fake::{self, ALICE, Running, Supervisor};
use cgsteward_tests::fault::{Calls, Trap};
use cgsteward_tests::kernel::{Need, lacks};
use cgsteward_tests::leftovers::Tmpfs;
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{is_alive, kill, pids_of, signal, wait_until, write};
use rustix::process::Signal;

use super::Stall;

const CONFIG: &str = "grace = '1h'\nweb.listen_address = '127.0.0.1:0'\n";
pub const EPILOG: &str = "epilog_slurmd";

/// Has a program of this name run `cgsteward epilog`, with Slurm's variables for job 1.
pub fn caller(steward: &Steward, parent: &str, context: &str, flags: &str) -> Command {
    let (config, mut command) = (steward.file("config"), Command::new(fake::program(parent)));
    let part = format!("start cgsteward --config {} epilog {flags}", config.display());
    command.env("ACT", part).env("SLURM_SCRIPT_CONTEXT", context);
    command.envs([("SLURM_JOB_ID", "1"), ("SLURMD_NODENAME", "n1")]);
    command
}

/// Whether it exited 0, and all that it printed.
pub fn call(command: &mut Command) -> (bool, String) {
    let output = command.output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn it_kills_and_removes_for_its_own_job_at_once_and_no_other_caller_does() {
    let (tree, steward) =
        (SlurmTree::new(), Steward::new(&format!("{CONFIG}{}", fake::squeue("true"))));
    let daemon = steward.daemon("--enforce kill,kill_orphans");
    let (mut supervisor, stray) = (Supervisor::of(1), fake::task());
    let other = fake::impostor("other", "other", 1001);
    let orphan = supervisor.leave_daemon(5501);
    tree.plant_with(1, stray.pid());
    tree.plant_with(2, other.pid());
    let epilog = |flags| caller(&steward, "slurmd", EPILOG, flags);
    wait_until("the job to be found running", || {
        call(&mut epilog("--timeout 2s")).1.contains("nothing was done for slurm job 1: slurmstepd")
    });
    drop(supervisor);

    let not_an_epilog = "is not part of an Epilog";
    let patient = "--timeout 10m --strict";
    let step = |title| {
        let mut stepd = caller(&steward, "slurmstepd", EPILOG, patient);
        call(stepd.arg0(title))
    };
    for ((succeeded, said), reason) in [
        (call(&mut caller(&steward, "shell", EPILOG, patient)), not_an_epilog),
        (call(&mut caller(&steward, "slurmd", "prolog_slurmd", patient)), not_an_epilog),
        (step("slurmstepd: [1.batch]"), not_an_epilog),
        (step("slurmstepd: [3.extern]"), not_an_epilog),
        (call(&mut epilog("--timeout 10m --strict --job 2")), "another job's Epilog"),
    ] {
        assert!(!succeeded && said.contains(reason), "{said}");
    }
    cgsteward_tests::sh(&format!("chmod 755 {:?}", steward.file("")));
    assert!(call(epilog(patient).uid(ALICE)).1.contains("permission denied"));
    let log = steward.log();
    for failure in ["by uid 0 failed: ".to_owned(), format!("by uid {ALICE} failed: permission")] {
        assert!(log.contains(&format!("an epilog call for job 1 {failure}")), "{log}");
    }
    assert!(steward.audit().is_empty() && is_alive(stray.pid()) && is_alive(orphan));

    let (succeeded, said) = call(&mut epilog(patient));
    assert!(succeeded && said.lines().count() == 3, "{said}");
    assert_eq!([stray.pid(), orphan, other.pid()].map(is_alive), [false, false, true]);
    assert!(!tree.has(1) && tree.has(2));
    assert_eq!(daemon.metric("repairs_total{action='kill',result='done'}"), 1.0);
    assert_eq!(call(&mut epilog(patient)), (true, String::new()));
}

#[test]
fn it_keeps_to_what_is_enforced_to_the_budget_and_to_its_timeout_and_drains_no_node() {
    let (tree, stray) = (SlurmTree::new(), fake::task());
    tree.plant_with(1, stray.pid());
    let steward = Steward::new(&format!("{CONFIG}budget.kill = 0"));
    let epilog = |flags| call(&mut caller(&steward, "slurmd", EPILOG, flags));
    let says = |(succeeded, said): (bool, String), words| succeeded && said.contains(words);
    assert!(says(epilog("--timeout 10m"), "no daemon answers"));

    let daemon = steward.daemon("--no-ebpf --enforce kill");
    assert!(says(epilog("--timeout 10m"), "the budget for kill has no room"));
    assert!(!epilog("--timeout 10m --strict").0);
    signal(daemon.process.pid(), Signal::STOP);
    assert!(says(epilog("--timeout 1s"), "no result in 1s"));
    drop(daemon);

    let steward = Steward::new(CONFIG);
    let _daemon = steward.daemon("--no-ebpf --enforce remove");
    let said = call(&mut caller(&steward, "slurmd", EPILOG, "--timeout 10m --strict"));
    assert!(says(said, "would kill slurm job 1") && is_alive(stray.pid()));
    write(steward.file("config"), "nonsense");
    assert!(says(call(&mut caller(&steward, "slurmd", EPILOG, "--timeout 10m")), "line 1"));
}

#[test]
fn it_purges_only_with_no_keep_for_and_kills_orphans_only_if_the_user_has_no_other_job() {
    let (tmpfs, conf) = (Tmpfs::at("/mnt"), "/tmp/epilog.conf");
    let squeue = fake::squeue("cat /tmp/users").replace(" }", &format!(", conf = '{conf}' }}"));
    let config = format!("{CONFIG}{squeue}[leftovers]\n");
    let steward = Steward::new(&config);
    let daemon = steward.daemon("--enforce purge,kill_orphans");
    let (mut job, mut other) = (Supervisor::of(1), Supervisor::of(2));
    job.run("echo >/mnt/left");
    let orphan = job.leave_daemon(5502);
    drop(job);
    other.run("true");
    let said = |flags, users| {
        write(conf, format!("PrologFlags={flags}\n"));
        write("/tmp/users", format!("1000 COMPLETING\n{users}"));
        let (succeeded, said) =
            call(&mut caller(&steward, "slurmd", EPILOG, "--timeout 10m --strict"));
        assert!(succeeded, "{said}");
        said
    };
    let unknown = "the owner of slurm job 2 is unknown";
    wait_until("its orphan to be known", || said("Alloc,X11", "").contains(unknown));
    drop(other);
    assert!(said("Alloc", "1000 RUNNING").contains("left its orphans to the daemon"));
    assert!(is_alive(orphan));
    assert_eq!(said("Alloc", "1001 RUNNING").lines().count(), 1);
    assert!(!is_alive(orphan) && tmpfs.names() == "left");
    let named = format!("its processes ran on: {orphan} (");
    wait_until(&named, || steward.text("history 1").contains(&named));

    daemon.reload(&format!("{config}keep_for = '0s'"));
    assert!(said("Alloc", "1000 SUSPENDED").contains("left its files to the daemon"));
    let mut other = Supervisor::of(2);
    other.run("true");
    assert!(said("Contain", "").contains(unknown) && tmpfs.names() == "left");
    drop(other);
    assert!(said("Contain", "").contains("purged the memory of") && tmpfs.names().is_empty());
}

#[test]
fn a_hook_spares_its_own_slot_while_that_has_a_process_newer_than_its_starter() {
    let (slot, steward) = (make(mount("freezer").join("condor_x_slot1@n1")), Steward::new(CONFIG));
    let stray = fake::task();
    attach(&slot, stray.pid());
    let _daemon = steward.daemon("--no-ebpf --enforce kill");
    let mut starter = Supervisor::of_slot("slot1");
    starter.run("true");
    let newer = fake::task();
    attach(&slot, newer.pid());
    cgsteward_tests::sh(&format!("chmod 755 {:?}", steward.file("")));
    let socket = steward.file("socket");
    let hook =
        format!("cgsteward epilog --socket {socket:?} --earlier-jobs --strict --timeout 10m");
    starter.run(&hook);
    assert!(is_alive(newer.pid()) && steward.audit().is_empty());
    drop(newer);
    starter.run(&hook);
    assert!(!is_alive(stray.pid()) && slot.exists());
    destroy(&slot);
}

#[test]
fn a_kill_that_finds_no_process_left_allows_no_removal() {
    let (tree, steward, stray) = (SlurmTree::new(), Steward::new(CONFIG), fake::task());
    tree.plant_with(1, stray.pid());
    let (mut stall, mut slurmd) = stalled_kill(&steward);
    drop(stray);
    stall.release_until("the epilog", || !is_alive(slurmd.pid()));
    assert!(slurmd.0.wait().unwrap().success() && tree.has(1));
}

/// A daemon that has decided on a kill for job 1, and the `slurmd` whose epilog has asked for it.
fn stalled_kill(steward: &Steward) -> (Stall, Running) {
    Stall::after(steward, "daemon --no-ebpf --enforce kill", || {
        steward.wait_for_daemon();
        Running::start(caller(steward, "slurmd", EPILOG, "--timeout 10m").stderr(Stdio::null()))
    })
}

fn epilog_killer(steward: &Steward) -> impl Fn() + use<> {
    let epilog = format!("cgsteward --config {} epilog", steward.file("config").display());
    move || {
        for pid in pids_of(&epilog) {
            kill(pid);
            wait_until("the epilog to die", || !is_alive(pid));
        }
    }
}

#[test]
fn its_proof_ends_with_the_caller() {
    let (tree, steward, stray) = (SlurmTree::new(), Steward::new(CONFIG), fake::task());
    tree.plant_with(1, stray.pid());
    let (stall, mut slurmd) = stalled_kill(&steward);
    epilog_killer(&steward)();
    slurmd.0.wait().unwrap();
    assert_eq!(text(&stall.release(1)[0]["reason"]), "its epilog has ended or timed out");
    assert!(is_alive(stray.pid()));
}

#[test]
fn its_proof_ends_with_the_caller_within_one_hold_of_the_lock() {
    if lacks(&[Need::SeccompNotifications]) {
        return;
    }
    let (tree, steward, trap) = (SlurmTree::new(), Steward::new(CONFIG), Trap::new(Calls::Open));
    let step = tree.plant(1).remove(0);
    (0..10).for_each(|task| drop(make(step.join(format!("task_{task}")))));
    let _daemon = trap.around(|| steward.daemon("--no-ebpf --enforce remove"));

    let (lock, has_intent, watched) = (tree.lock(), steward.has_intent(), step.clone());
    let mut is_stretched = false;
    let after_first_rmdir = move || {
        // A hold lasts as long again as its first check took.
        if !is_stretched && has_intent() && File::open(&lock).unwrap().try_lock().is_err() {
            is_stretched = true;
            std::thread::sleep(Duration::from_secs(2));
        }
        directories(&watched).len() < 11
    };
    let kill_epilog = epilog_killer(&steward);
    trap.arm_when(after_first_rmdir, move || {
        kill_epilog();
        false
    });
    call(&mut caller(&steward, "slurmd", EPILOG, "--timeout 10m"));
    wait_until("the result", || steward.audit().len() > 1);
    assert_eq!(text(&steward.audit()[1]["reason"]), "its epilog has ended or timed out");
    assert_eq!(directories(&step).len(), 10);
}
