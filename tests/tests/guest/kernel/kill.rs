//! Killing, with a stand-in for the controller. The tests under `slurm` use the real one.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use cgsteward_tests::cgroup::{
    SlurmTree, attach, destroy, is_frozen, make, members, mount, set_frozen,
};
use cgsteward_tests::fake::{self, Running};
use cgsteward_tests::kernel::{Need, lacks};
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{is_alive, pids_of, read, sh, wait_for, wait_until, write};

use super::{Stall, with_squeue};

/// A listing of the node with no job in it, which comes once the test has removed the file.
const HELD: &str =
    "case $* in *--nodelist*) touch /tmp/asked; while [ -e /tmp/asked ]; do sleep 0.1; done; esac";

#[test]
fn only_a_successful_listing_without_the_job_allows_a_kill() {
    let tree = SlurmTree::new();
    let task = fake::task();
    tree.plant_with(8, task.pid());
    let proves_nothing = [
        ("echo 8 RUNNING", "lists it as RUNNING"),
        ("echo 8 COMPLETING", "lists it as COMPLETING"),
        ("exit 1", "squeue failed"),
        ("exec sleep 100", "gave no answer in 3s"),
        ("echo garbage", "squeue printed"),
        ("[ -n \"$SQUEUE_USERS$SLURM_CLUSTERS\" ] || echo 8 SUSPENDED", "SUSPENDED"),
    ];
    for (script, evidence) in proves_nothing {
        let timeout = if script.contains("sleep") { "'3s'" } else { "'5m'" };
        let steward = Steward::new(&fake::squeue(script).replace("'5m'", timeout));
        let output = steward
            .command("clean --kill --grace 0s")
            .env("SQUEUE_USERS", "x")
            .env("SLURM_CLUSTERS", "x")
            .output();
        assert!(String::from_utf8(output.unwrap().stdout).unwrap().contains(evidence), "{script}");
        assert!(is_alive(task.pid()) && steward.audit().is_empty());
    }

    let steward = with_squeue("echo 8 CANCELLED; echo 80 RUNNING", "");
    steward.text("clean");
    assert!(steward.text("clean --kill --dry-run").starts_with("would kill slurm job 8"));
    assert!(is_alive(task.pid()));
    steward.text("clean --kill");
    assert!(!is_alive(task.pid()) && !tree.has(8));
    let intent = &steward.audit()[0];
    assert_eq!(
        (text(&intent["action"]), &intent["processes"][0]["pid"]),
        ("kill", &task.pid().into())
    );
}

#[test]
fn frozen_forking_and_numerous_processes_all_die() {
    let tree = SlurmTree::new();
    let frozen = fake::task();
    let step = tree.plant_with(1, frozen.pid()).remove(0);
    [step.parent().unwrap(), &step].iter().for_each(|level| set_frozen(level, true));
    // One after the other, since the fork loop would leave the emulator little time for the rest.
    for (job, part, processes) in [(2, "swarm 300", 301), (3, "hop", 1)] {
        let mut actor = Running::start(fake::actor(part).stdin(Stdio::piped()));
        let step = tree.plant_with(job, actor.pid()).remove(0);
        drop(actor.0.stdin.take());
        wait_until("its processes", || members(&step).len() >= processes);
        let steward = with_squeue("true", "");
        let _daemon = steward.daemon("--no-ebpf --enforce kill");
        wait_until("all to go", || (1..=job).all(|job| !tree.has(job)));
    }
}

#[test]
fn one_exempt_process_spares_its_job() {
    let tree = SlurmTree::new();
    let processes =
        [fake::task(), fake::impostor("backup", "x", 0), fake::impostor("slurmd-wlm", "slurmd", 0)];
    let bystander = fake::impostor("task", "bystander", 0);
    (1..).zip(&processes).for_each(|(job, process)| drop(tree.plant_with(job, process.pid())));
    tree.plant_with(2, bystander.pid());
    let steward = with_squeue(
        "true",
        "kill = { exempt_users = ['alice'], exempt_executables = ['/tmp/backup'] }",
    );
    assert_eq!(steward.json("clean --kill").findings(), ["stray 1", "stray 2", "stray 3"]);
    assert!(processes.iter().chain([&bystander]).all(|process| is_alive(process.pid())));
}

/// Dropping this puts `/etc/passwd` back.
struct Passwd(String);

impl Passwd {
    fn with(&self, name: &str, uid: u32) {
        self.replace(&format!("{name}:x:{uid}:{uid}::/tmp:/bin/sh\n"));
    }

    fn replace(&self, more: &str) {
        write("/etc/passwd.new", format!("{}\n{more}", self.0));
        std::fs::rename("/etc/passwd.new", "/etc/passwd").unwrap();
    }
}

impl Drop for Passwd {
    fn drop(&mut self) {
        self.replace("");
    }
}

#[test]
fn an_exempt_name_that_is_not_found_spares_whoever_it_may_be() {
    let (tree, passwd) = (SlurmTree::new(), Passwd(read("/etc/passwd")));
    let plant = |job, uid| {
        let process = fake::impostor("task", &format!("task{job}"), uid);
        tree.plant_with(job, process.pid());
        process
    };
    let (carols, nameless, alices) = (plant(1, 1002), plant(2, 1003), plant(3, fake::ALICE));
    let steward = with_squeue("true", "scan_interval = '1s'\nkill.exempt_users = ['carol']");
    let daemon = steward.daemon("--no-ebpf --enforce kill");
    let is_told = |words: &str| {
        let is_it = |entry: &str| entry.starts_with("config: ") && entry.contains(words);
        daemon.status().list("unchecked").iter().map(text).any(is_it)
    };
    assert!(is_told("no user \"carol\" was found"));
    wait_until("the kill, and both refusals", || {
        let is_refused = |job: &&str| {
            let is_it = |line: &str| line.contains(*job) && line.contains("may be an exempt one");
            steward.log().lines().any(is_it)
        };
        !is_alive(alices.pid()) && ["job 1", "job 2"].iter().all(is_refused)
    });
    assert!(is_alive(carols.pid()) && is_alive(nameless.pid()));

    passwd.with("carol", 1002);
    wait_until("the directory to count again", || !is_told("carol") && !is_alive(nameless.pid()));

    passwd.replace("");
    wait_until("the deletion to be noticed", || is_told("the id that it last had"));
    assert!(steward.run("reload").status.success() && is_told("the id that it last had"));
    let (deleted, other) = (plant(4, 1002), plant(5, 1003));
    wait_until("the kill, and the refusal", || {
        let is_refusal = |line: &str| line.contains("job 4") && line.contains("is exempt");
        !is_alive(other.pid()) && steward.log().lines().any(is_refusal)
    });
    assert!(is_alive(carols.pid()) && is_alive(deleted.pid()));
}

#[test]
fn a_scheduler_account_that_is_not_found_leaves_its_jobs_unknown() {
    let (tree, passwd) = (SlurmTree::new(), Passwd(read("/etc/passwd")));
    let (_stepd, task) = (fake::impostor("slurmstepd", "slurmstepd: [1.0]", 990), fake::task());
    tree.plant_with(1, task.pid());
    tree.plant(2);
    let steward = with_squeue("true", "scheduler_accounts = ['batch']");
    steward.text("clean --kill");
    assert!(is_alive(task.pid()) && !tree.has(2));
    assert_eq!(steward.json("scan").states(), ["1 unknown"]);
    passwd.with("batch", 990);
    assert_eq!(steward.json("scan").states(), ["1 running"]);
}

/// An administrator's shell can be adopted into a job.
#[test]
fn a_job_that_holds_cgsteward_itself_is_spared() {
    let (tree, task, steward) = (SlurmTree::new(), fake::task(), with_squeue("true", ""));
    let (step, config) = (tree.plant_with(1, task.pid()).remove(0), steward.file("config"));
    let said =
        sh(&format!("echo $$ >{step:?}/cgroup.procs; cgsteward --config {config:?} clean --kill"));
    assert!(said.contains("is not the job's") && is_alive(task.pid()), "{said}");
}

fn starter_with_a_child() -> (Running, u32) {
    let mut starter = Command::new(fake::program("condor_starter"));
    let starter = Running::start(starter.args(["-a", "slot1", "host"]).env("ACT", "parent"));
    (starter, wait_for("its child", || pids_of("sleep 3601").pop()))
}

#[test]
fn a_starters_child_that_arrives_after_the_decision_spares_the_slot() {
    let (slot, old) = (make(mount("freezer").join("condor_x_slot2@n1")), fake::task());
    attach(&slot, old.pid());
    let ((_starter, child), steward) = (starter_with_a_child(), Steward::new("grace = '0s'"));
    let stall = Stall::at_audit(&steward, "clean --kill");
    attach(&slot, child);
    assert!(text(&stall.release(1)[0]["reason"]).contains("descends from"));
    assert!(is_alive(old.pid()) && is_alive(child));
    destroy(&slot);
}

#[test]
fn a_process_that_descends_from_any_starter_spares_its_slot() {
    let (starter, child) = starter_with_a_child();
    let slot = make(mount("freezer").join("condor_x_slot2@n1"));
    attach(&slot, child);
    let steward = Steward::new("grace = '0s'");
    let report = steward.json("clean --kill");
    assert!(text(&report.list("jobs")[0]["reason"]).contains("descends from") && is_alive(child));

    drop(starter);
    steward.text("clean --kill");
    assert!(!is_alive(child) && !slot.exists());
}

#[test]
fn a_job_that_is_requeued_after_the_decision_is_never_signalled() {
    let tree = SlurmTree::new();
    let (old, new) = (fake::task(), fake::task());
    let step = tree.plant_with(8, old.pid()).remove(0);
    set_frozen(&step, true);
    let steward = with_squeue("true", "");
    let stall = Stall::at_audit(&steward, "clean --kill");
    let _stepd = fake::stepd(8);
    tree.plant_with(8, new.pid());
    assert!(text(&stall.release(1)[0]["reason"]).contains("is alive"));
    wait_until("it to be frozen still", || is_frozen(&step));
    set_frozen(&step, false);
    assert!(is_alive(old.pid()) && is_alive(new.pid()));
}

#[test]
fn a_proof_that_has_grown_old_is_not_used() {
    let tree = SlurmTree::new();
    let task = fake::task();
    tree.plant_with(8, task.pid());
    let steward = with_squeue("true", "");
    let stall = Stall::at_audit(&steward, "clean --kill");
    fake::squeue("echo 8 RUNNING");
    // The lifetime of a proof is the very thing under test.
    std::thread::sleep(std::time::Duration::from_secs(10));
    assert!(text(&stall.release(1)[0]["reason"]).contains("too old"));
    assert!(is_alive(task.pid()));
}

#[test]
fn no_other_nodes_listing_proves_anything() {
    let (tree, tasks) = (SlurmTree::new(), [fake::task(), fake::task()]);
    let docker = mount("freezer").join("docker");
    attach(&make(docker.join("0abc/slurm/uid_1000/job_5/step_0")), tasks[0].pid());
    let steward = with_squeue("true", "");
    assert!(steward.text("clean --kill").contains("belongs to a container"));

    tree.plant_with(6, tasks[1].pid());
    sh("printf '#!/bin/sh\\necho n2' >/tmp/slurm/scontrol; chmod +x /tmp/slurm/scontrol");
    let said = steward.text("clean --kill");
    sh("rm /tmp/slurm/scontrol");
    assert!(said.contains("but Slurm calls this host \"n2\""), "{said}");
    assert!(tasks.iter().all(|task| is_alive(task.pid())));
    destroy(&docker);
}

#[test]
fn a_listing_that_was_under_way_proves_nothing_about_a_node_that_it_left_out() {
    let (tree, tasks) = (SlurmTree::new(), [fake::task(), fake::task()]);
    let steward = with_squeue(&format!("case $* in *n2*) echo 8 RUNNING ;; *) {HELD} ;; esac"), "");
    let daemon = steward.daemon("--enforce kill");
    tree.plant_with(6, tasks[0].pid());
    wait_until("the question", || Path::new("/tmp/asked").exists());
    let base = mount("freezer").join("slurm_n2");
    attach(&make(base.join("uid_1000/job_8/step_0")), tasks[1].pid());
    daemon.wait_for_finding("stray", 8, "1 process left");
    fake::squeue("case $* in *n2*) echo 8 RUNNING ;; esac");
    sh("rm /tmp/asked");
    daemon.wait_for_finding("stray", 8, "lists it as RUNNING");
    assert!(is_alive(tasks[1].pid()));
    destroy(&base);
}

#[test]
fn a_listing_from_before_the_job_was_requeued_proves_nothing() {
    let (tree, task) = (SlurmTree::new(), fake::task());
    tree.plant_with(8, task.pid());
    let steward = with_squeue(HELD, "");
    let daemon = steward.daemon("--enforce kill");
    wait_until("the question", || Path::new("/tmp/asked").exists());
    let stepd = fake::stepd(8);
    make(tree.job(8)[0].join("step_1"));
    daemon.wait_for_metric("jobs{scheduler='slurm',state='running'}", 1);
    drop(stepd);
    daemon.wait_for_finding("stray", 8, "1 process left");
    fake::squeue("echo 8 RUNNING");
    sh("rm /tmp/asked");
    daemon.wait_for_finding("stray", 8, "lists it as RUNNING");
    assert!(is_alive(task.pid()));
}

#[test]
fn a_stepd_that_sat_in_another_jobs_cgroup_does_not_rename_that_job() {
    let (tree, task, neighbour) = (SlurmTree::new(), fake::task(), fake::stepd(9));
    tree.plant_with(8, task.pid());
    tree.plant_with(8, neighbour.pid());
    let steward = with_squeue("echo 8 RUNNING", "");
    let daemon = steward.daemon("--no-ebpf --enforce kill");
    drop(neighbour);
    daemon.wait_for_finding("stray", 8, "lists it as RUNNING");
    assert!(is_alive(task.pid()));
}

#[test]
fn a_fork_bomb_dies() {
    let tree = SlurmTree::new();
    let mut bomb = Running::start(fake::actor("bomb 60").stdin(Stdio::piped()));
    let step = tree.plant_with(1, bomb.pid()).remove(0);
    drop(bomb.0.stdin.take());
    wait_until("it to spread", || members(&step).len() > 40);
    let steward = with_squeue("true", "");
    let _daemon = steward.daemon("--no-ebpf --enforce kill");
    wait_until("it to go", || !tree.has(1));
}

#[test]
fn a_namespace_helper_keeps_no_job_running() {
    let (tree, task) = (SlurmTree::new(), fake::task());
    let helper = fake::impostor("slurmstepd", "slurmstepd: [8:namespace]", 0);
    [&task, &helper].iter().for_each(|process| drop(tree.plant_with(8, process.pid())));
    assert_eq!(with_squeue("echo 8 RUNNING", "").json("clean --kill").findings(), ["stray 8"]);
    with_squeue("true", "").text("clean --kill");
    assert!(!tree.has(8) && !is_alive(helper.pid()));
}

#[test]
fn where_kill_is_enforced_the_advice_says_what_the_kill_waits_for() {
    let (tree, task) = (SlurmTree::new(), fake::task());
    tree.plant_with(8, task.pid());
    let steward = with_squeue("echo 8 RUNNING", "budget.kill = 0");
    let daemon = steward.daemon("--no-ebpf --enforce kill");
    daemon.wait_for_finding("stray", 8, "lists it as RUNNING");
    let finding = steward.json("scan").finding("stray", "8").unwrap();
    let waits =
        "the daemon kills them once the controller says that the job has ended, and asks it in";
    assert!(text(&finding["advice"]).starts_with(waits), "{finding}");
    fake::squeue("true");
    daemon.wait_for_advice("stray", 8, "once its budget is above 0");
}

#[test]
fn a_kill_that_is_refused_before_any_signal_costs_no_budget() {
    let (tree, exempt, task) = (SlurmTree::new(), fake::impostor("backup", "x", 0), fake::task());
    tree.plant_with(1, exempt.pid());
    tree.plant_with(2, task.pid());
    let steward = with_squeue("true", "budget.kill = 1\nkill.exempt_executables = ['backup']");
    let daemon = steward.daemon("--no-ebpf --enforce kill");
    let began = Instant::now();
    wait_until("the other job to go", || !tree.has(2));
    assert!(
        began.elapsed() < Duration::from_secs(50),
        "the kill waited for the next minute's budget"
    );
    let log = steward.log();
    let [refused, killed] =
        ["did not kill slurm job 1", "killed slurm job 2"].map(|it| log.find(it));
    assert!(refused.is_some() && refused < killed);
    assert_eq!(daemon.metric("repairs_total{action='kill',result='done'}"), 1.0);
}

mod v1 {
    use cgsteward_tests::fault::{Calls, Trap};

    use super::*;

    #[test]
    fn a_pid_that_is_reused_just_before_its_signal_is_spared() {
        if lacks(&[Need::SeccompNotifications]) {
            return;
        }
        let (tree, task, steward) = (SlurmTree::new(), fake::task(), with_squeue("true", ""));
        let pid = task.pid();
        tree.plant_with(1, pid);
        let reuse = move || {
            drop(task);
            fake::namesake(pid)
        };
        let (_, _namesake) =
            Trap::interrupt(Calls::PidfdOpen(pid), || steward.text("clean --kill"), reuse);
        assert!(is_alive(pid) && !tree.has(1));
    }

    #[test]
    fn a_slot_that_gets_a_starter_just_before_the_signal_is_spared() {
        if lacks(&[Need::SeccompNotifications]) {
            return;
        }
        let (slot, task) = (make(mount("freezer").join("condor_x_slot1@n1")), fake::task());
        attach(&slot, task.pid());
        let (steward, start) = (Steward::new("grace = '0s'"), || fake::starter("-a slot1 host"));
        let _starter =
            Trap::interrupt(Calls::PidfdOpen(task.pid()), || steward.text("clean --kill"), start);
        assert!(text(&steward.audit()[1]["reason"]).contains("is alive") && is_alive(task.pid()));
        destroy(&slot);
    }

    #[test]
    fn a_kill_that_is_refused_after_its_first_signal_has_spent_its_budget() {
        if lacks(&[Need::SeccompNotifications]) {
            return;
        }
        let base = make(mount("freezer").join("htcondor"));
        let tasks = ["_x_slot1@h", "_x_slot1@h/below", "_x_slot2@h"].map(|dir| {
            let task = fake::task();
            attach(&make(base.join(dir)), task.pid());
            task
        });
        let steward = Steward::new("grace = '0s'\nbudget.kill = 1");
        let (daemon, _starter) = Trap::interrupt(
            Calls::PidfdOpen(tasks[1].pid()),
            || steward.daemon("--no-ebpf --enforce kill"),
            || fake::starter("-a slot1 host"),
        );
        daemon.wait_for_metric("repairs_total{action='kill',result='refused'}", 1);
        daemon.reload("grace = '0s'\nbudget.kill = 1");
        assert_eq!(tasks.each_ref().map(|task| is_alive(task.pid())), [false, true, true]);
        daemon.wait_for_advice("stray", "slot2", "once its budget has room");
        destroy(&base);
    }

    #[test]
    fn a_kill_that_is_refused_half_way_leaves_no_process_stopped() {
        if lacks(&[Need::SeccompNotifications]) {
            return;
        }
        let (tree, first) = (SlurmTree::new(), fake::task());
        let steward = with_squeue("true", "kill.exempt_executables = ['backup']");
        let (steps, pid) = (tree.plant_with(1, first.pid()), first.pid());
        let (forked, exempt) = (fake::task(), fake::impostor("backup", "x", 0));
        let join = move |pid| steps.iter().for_each(|step| attach(step, pid));
        let (has_intent, fork, mut forked_pid) =
            (steward.has_intent(), join.clone(), Some(forked.pid()));
        let is_stopped = move |pid| cgsteward_tests::stat(pid)[0] == "T";
        let is_due = move || {
            forked_pid.take_if(|_| has_intent()).inspect(|&pid| fork(pid));
            let status = cgsteward_tests::read(format!("/proc/{pid}/status"));
            is_stopped(pid) || status.contains("ShdPnd:\t0000000000040000")
        };
        let (exempt_pid, clean) = (exempt.pid(), || steward.text("clean --kill"));
        Trap::interrupt_when(Calls::Open, is_due, clean, move || join(exempt_pid));
        assert!(text(&steward.audit()[1]["reason"]).contains("which is exempt"));
        assert!([pid, forked.pid()].into_iter().all(|pid| is_alive(pid) && !is_stopped(pid)));
    }

    #[test]
    fn a_process_that_is_also_in_another_job_is_spared() {
        let tree = SlurmTree::new();
        let (_stepd, task) = (fake::stepd(2), fake::task());
        attach(&tree.plant(1)[0], task.pid());
        attach(&tree.plant(2)[1], task.pid());
        assert!(
            with_squeue("true", "")
                .text("clean --kill")
                .contains("is also in /slurm/uid_1000/job_2")
        );
        assert!(is_alive(task.pid()));
    }
}

mod v2 {
    use std::os::unix::process::ExitStatusExt;

    use cgsteward_tests::fault::Trap;
    use cgsteward_tests::signal;
    use rustix::process::Signal;

    use super::*;

    /// A process that forks and exits without pause can win each of those races.
    #[test]
    fn a_kill_is_done_though_each_pid_had_gone_before_it_could_be_read() {
        if lacks(&[Need::SeccompNotifications, Need::CgroupKill]) {
            return;
        }
        let (tree, mut task, steward) = (SlurmTree::new(), fake::task(), with_squeue("true", ""));
        let step = tree.plant_with(1, task.pid()).remove(0);
        let hop = move |path: &str| {
            if path == format!("/proc/{}/stat", task.pid()) {
                signal(task.pid(), Signal::TERM);
                if task.0.wait().unwrap().signal() == Some(libc::SIGTERM) {
                    task = fake::task();
                    attach(&step, task.pid());
                }
            }
        };
        let said = Trap::watch_opens(|| steward.text("clean --kill"), hop);
        let audit = steward.audit();
        assert_eq!([&audit[1]["action"], &audit[1]["result"]], ["kill", "done"], "{said}");
        assert!(steward.signalled("kill").is_empty() && !tree.has(1), "{said}");
    }
}
