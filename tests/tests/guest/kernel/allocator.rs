//! Our own jobs keep to their limits, and leave nothing behind whatever goes wrong.

use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};

use cgsteward_tests::cgroup::{
    SlurmTree, allocated_jobs, attach, destroy, is_v1, make, members, mount,
};
use cgsteward_tests::fake::{self, ALICE, Running};
use cgsteward_tests::fault::{Calls, Trap};
use cgsteward_tests::kernel::{Need, lacks};
use cgsteward_tests::steward::{Daemon, Report, Steward};
use cgsteward_tests::{is_alive, kill, pids_of, read, sh, signal, stat, wait_for, wait_until};

fn assert_nothing_is_left(daemon: &Daemon) {
    wait_until("the cgroups to go", || allocated_jobs().is_empty());
    daemon.wait_for_metric("allocator_cpus{state='free'}", 2);
    daemon.wait_for_metric("allocator_memory_bytes{state='allocated'}", 0);
    daemon.wait_for_metric("allocator_queued_requests", 0);
}

fn script(steward: &Steward, flags: &str, script: &str) -> Command {
    let mut command = steward.command(&format!("run {flags} -- sh -c"));
    command.arg(script);
    command
}

fn said(output: &Output) -> (Option<i32>, String) {
    (
        output.status.code(),
        String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned(),
    )
}

#[track_caller]
fn assert_says(command: &mut Command, status: i32, words: &str) {
    let (found, text) = said(&command.output().unwrap());
    assert!(found == Some(status) && text.contains(words), "{command:?}: {found:?} {text}");
}

#[test]
fn limits_hold_and_run_behaves_like_env() {
    let steward = Steward::new("");
    assert_says(&mut steward.command("run -- true"), 125, "start one with `sudo cgsteward daemon`");
    let daemon = steward.daemon("--no-ebpf");
    assert_says(
        script(&steward, "--stats", "echo $GIVEN; exit 7").env("GIVEN", "x"),
        7,
        "x\ncgsteward: peak memory",
    );
    assert_says(&mut steward.command("run -- /no/such"), 127, "cannot run");
    assert_says(&mut steward.command("run -- /tmp"), 126, "cannot run");
    assert_says(
        &mut script(&steward, "--mem 40M", "ACT='eat 100' exec actor"),
        137,
        "ran out of memory",
    );
    assert_says(
        &mut script(&steward, "--pids 5", "for i in 1 2 3 4 5 6; do sleep 4242 & done"),
        2,
        "can't fork",
    );
    assert_says(&mut script(&steward, "--cpus 1", "setsid sleep 4242 >/dev/null 2>&1 &"), 0, "");
    assert!(pids_of("sleep 4242").is_empty());
    assert_nothing_is_left(&daemon);

    let start = |job: u32| {
        Running::start(
            &mut steward.command(&format!("run --wait --job {job} --cpus 1 -- sleep 900{job}")),
        )
    };
    let cpus = |job: u32| {
        let pid = wait_for("the job", || pids_of(&format!("sleep 900{job}")).pop());
        sh(&format!("awk '/Cpus_allowed_list/ {{print $2}}' /proc/{pid}/status"))
    };
    let (mut first, first_cpus) = (start(1), cpus(1));
    let (second, second_cpus) = (start(2), cpus(2));
    assert_eq!([first_cpus.as_str(), &second_cpus], ["0", "1"]);
    assert_eq!(steward.json("scan").states(), ["1 running", "2 running"]);
    assert_says(&mut steward.command("run --cpus 1 -- true"), 125, "0 CPUs and");
    let third = start(3);
    signal(first.pid(), rustix::process::Signal::TERM);
    assert_eq!((first.0.wait().unwrap().code(), cpus(3)), (Some(143), first_cpus));
    drop((second, third));
    assert_nothing_is_left(&daemon);
}

#[test]
fn run_returns_before_the_removal_and_the_next_job_waits_for_what_that_frees() {
    if lacks(&[Need::SeccompNotifications]) {
        return;
    }
    let (steward, trap) = (Steward::new(""), Trap::new(Calls::Rmdir));
    let daemon = trap.around(|| steward.daemon("--no-ebpf"));
    let socket = steward.file("socket").display().to_string();
    for next in ["--job a", "--job b --cpus 2"] {
        let (go_on, told) = std::sync::mpsc::channel::<()>();
        trap.arm(0, move || told.recv().is_ok());
        assert_says(&mut script(&steward, "--job a --cpus 2", "exit 7"), 7, "");
        let is_b = next.contains("--job b");
        let mut next = Running::start(&mut steward.command(&format!("run {next} -- true")));
        wait_until("the next to ask", || {
            !is_alive(next.pid())
                || read("/proc/net/unix").matches(&socket).count() > 1 && stat(next.pid())[0] == "S"
        });
        assert_eq!(daemon.metric("allocator_cpus{state='allocated'}"), 2.0);
        assert!(is_alive(next.pid()) && mount("memory").join("cgsteward.jobs/job_a").exists());
        if is_b {
            wait_until("the id to be taken", || {
                said(&steward.run("run --job b --cpus 3 -- true")).1.contains("already a job b")
            });
            // This one would fit, and the one that waits would then release its grant.
            assert_says(&mut steward.command("run --job b -- true"), 125, "already a job b");
        }
        drop(go_on);
        assert!(next.0.wait().unwrap().success());
        assert_nothing_is_left(&daemon);
    }
}

#[test]
fn a_hooks_job_outlives_the_daemon_and_is_held_until_it_is_released() {
    let (steward, task) = (Steward::new("grace = '0s'"), fake::task());
    let daemon = steward.daemon("--no-ebpf");
    steward.text("alloc --job a.1 --cpus 1 --mem 64M");
    steward.text(&format!("attach --job a.1 --pid {}", task.pid()));
    assert_eq!(daemon.stop().code(), Some(0));
    assert_eq!(steward.json("clean --kill").states(), ["a.1 running"]);

    let daemon = steward.daemon("--no-ebpf --enforce remove,kill");
    assert_eq!(daemon.metric("allocator_memory_bytes{state='allocated'}"), f64::from(64 << 20));
    assert!(
        is_alive(task.pid()) && read(format!("/proc/{}/cgroup", task.pid())).contains("job_a.1")
    );
    assert!(steward.text("release --job a.1").starts_with("released job a.1"));
    assert!(steward.text("release --job a.1").starts_with("there is no job"));
    assert!(!is_alive(task.pid()));
    assert_nothing_is_left(&daemon);
}

#[test]
fn a_daemon_that_cannot_tell_whether_a_job_is_held_leaves_it_alone() {
    let (steward, task, squatter) = (Steward::new(""), fake::task(), fake::task());
    let daemon = steward.daemon("--no-ebpf");
    steward.text(&format!("alloc --job a --owner {}", task.pid()));
    steward.text(&format!("attach --job a --pid {}", task.pid()));
    drop(daemon);
    let config = steward.file("config");
    let start = format!("cgsteward daemon --no-ebpf --config {}", config.display());
    for (script, reason) in [
        (format!("ACT='humble {start}' exec actor"), "lacks CAP_SYS_ADMIN"),
        (format!("ACT='unshare {start}' exec actor"), "a cgroup namespace hides"),
    ] {
        let log = std::fs::File::create(steward.file("log")).unwrap();
        let _daemon = Running::start(Command::new("sh").args(["-c", &script]).stderr(log));
        wait_until("its refusal", || steward.log().contains("not allocating"));
        assert_says(&mut steward.command("release --job a"), 1, reason);
    }

    attach(&make(mount("memory").join("cgsteward.jobs/job_unrecorded")), squatter.pid());
    let daemon = steward.daemon("--no-ebpf");
    steward.text("run -- sleep 1");
    assert!(is_alive(task.pid()) && is_alive(squatter.pid()));
    ["a", "unrecorded"].iter().for_each(|job| drop(steward.text(&format!("release --job {job}"))));
    assert_nothing_is_left(&daemon);
}

#[test]
fn a_release_ends_a_wait_and_a_late_one_from_run_spares_a_namesake() {
    let steward = Steward::new("");
    let daemon = steward.daemon("--no-ebpf");
    let mut run = Running::start(&mut steward.command("run --job x -- sleep 9005"));
    wait_for("the job", || pids_of("sleep 9005").pop());
    signal(run.pid(), rustix::process::Signal::STOP);
    steward.text("release --job x");
    steward.text("alloc --job x --cpus 2");
    signal(run.pid(), rustix::process::Signal::CONT);
    assert_eq!(run.0.wait().unwrap().code(), Some(137));
    assert_eq!(daemon.metric("allocator_cpus{state='allocated'}"), 2.0);

    let mut waiting = Running::start(&mut steward.command("alloc --job y --cpus 1 --wait"));
    wait_until("it to queue", || {
        said(&steward.run("alloc --job z --cpus 1")).1.contains("earlier requests are waiting")
    });
    steward.text("release --job y");
    steward.text("release --job x");
    assert_eq!(waiting.0.wait().unwrap().code(), Some(1));
    assert_nothing_is_left(&daemon);
}

fn callers_wait_through_a_restart(callers: u32) {
    let steward = Steward::new("");
    let daemon = steward.daemon("--no-ebpf");
    steward.text("alloc --job first --cpus 2");
    let start =
        |_| Running::start(steward.command("run --wait --cpus 1 -- true").stderr(Stdio::null()));
    let mut waiting: Vec<_> = (0..callers).map(start).collect();
    daemon.wait_for_metric("allocator_queued_requests", callers);
    assert_eq!(daemon.stop().code(), Some(0));

    // The second restart comes while some are being granted, attached and released.
    let daemon = steward.daemon("--no-ebpf");
    steward.text("release --job first");
    wait_until("the first to end", || {
        waiting.iter_mut().any(|run| run.0.try_wait().unwrap().is_some())
    });
    drop(daemon);
    let daemon = steward.daemon("--no-ebpf");
    assert!(waiting.iter_mut().all(|run| run.0.wait().unwrap().success()));
    assert_nothing_is_left(&daemon);
}

#[test]
fn twenty_callers_wait_on_through_a_restart() {
    callers_wait_through_a_restart(20);
}

#[test]
fn a_caller_waits_on_where_the_daemon_died_between_its_mkdir_and_its_record() {
    if lacks(&[Need::SeccompNotifications]) {
        return;
    }
    let (steward, trap) = (Steward::new(""), Trap::new(Calls::Changes));
    let daemon = trap.around(|| steward.daemon("--no-ebpf"));
    steward.text("run --cpus 1 -- true");
    assert_nothing_is_left(&daemon);
    let (pid, is_made) = (daemon.process.pid(), || !allocated_jobs().is_empty());
    trap.arm_when(is_made, move || {
        kill(pid);
        true
    });
    let mut run = Running::start(&mut steward.command("run --wait --cpus 1 -- true"));
    wait_until("the daemon to die", || !is_alive(pid));
    drop(daemon);

    // The remains stay until the caller has connected again and is waiting, or has given up.
    let (caller, socket) = (run.pid(), steward.file("socket").display().to_string());
    let is_back = move || {
        !is_alive(caller)
            || read("/proc/net/unix").matches(&socket).count() > 1 && stat(caller)[0] == "S"
    };
    let start = || steward.daemon("--no-ebpf");
    let (daemon, ()) = Trap::interrupt(Calls::Rmdir, start, || wait_until("the caller", is_back));
    assert!(run.0.wait().unwrap().success());
    assert_nothing_is_left(&daemon);
}

#[test]
fn an_attach_that_fails_moves_no_namesake_of_its_process() {
    if lacks(&[Need::SeccompNotifications]) {
        return;
    }
    let (steward, trap, task) = (Steward::new(""), Trap::new(Calls::Changes), fake::task());
    let daemon = trap.around(|| steward.daemon("--no-ebpf"));
    steward.text("alloc --job a");
    let (pid, elsewhere) = (task.pid(), make(mount("memory").join("elsewhere")));
    let ((sender, namesake), home) = (std::sync::mpsc::channel(), elsewhere.clone());
    trap.arm(0, move || {
        drop(task);
        let namesake = fake::namesake(pid);
        attach(&home, pid);
        sender.send(namesake).is_err()
    });
    assert_says(&mut steward.command(&format!("attach --job a --pid {pid}")), 1, "ended while");
    let _namesake = namesake.recv().unwrap();
    assert_eq!(members(&elsewhere), [pid].into());
    steward.text("release --job a");
    assert!(is_alive(pid));
    assert_nothing_is_left(&daemon);
    destroy(&elsewhere);
}

#[test]
fn a_job_that_will_not_die_is_stuck_and_keeps_its_resources() {
    let steward = Steward::new("grace = '1s'\nkill.stuck_after = '1s'");
    let daemon = steward.daemon("");
    sh("fsfreeze --freeze /var/tmp");
    let client =
        Running::start(&mut steward.command("run --job s --cpus 1 -- touch /var/tmp/blocked"));
    wait_until("it to block", || {
        pids_of("touch").iter().any(|pid| read(format!("/proc/{pid}/wchan")).contains("percpu"))
    });
    drop(client);
    daemon.wait_for_finding("stuck", "s", "is blocked in");
    assert_eq!(daemon.metric("allocator_cpus{state='allocated'}"), 1.0);
    sh("fsfreeze --unfreeze /var/tmp");
    assert_nothing_is_left(&daemon);
}

#[test]
fn callers_without_the_right_are_refused() {
    let (steward, tree) = (Steward::new("allocator.group = 'alice'"), SlurmTree::new());
    sh(&format!("chmod 755 {:?}", steward.file("")));
    let daemon = steward.daemon("--no-ebpf");
    let by = |uid, arguments: &str| {
        let mut command = steward.command(arguments);
        command.uid(uid).gid(uid);
        command
    };
    let (roots, slurms) = (fake::stepd(1), fake::task());
    tree.plant_with(1, slurms.pid());
    assert_says(&mut by(1001, "run -- true"), 125, "permission denied");
    assert_says(&mut by(ALICE, "run --mem 64M -- id -u"), 0, "1000");
    assert_says(&mut by(0, "alloc --job theirs"), 0, "allocated");
    assert_says(&mut by(ALICE, "alloc --job mine"), 0, "allocated");
    wait_until("all three jobs", || daemon.status().list("jobs").len() == 3);
    let own = by(ALICE, "status --json").output().unwrap().stdout;
    assert_eq!(Report(serde_json::from_slice(&own).unwrap()).states(), ["mine running"]);
    let own = String::from_utf8(own).unwrap();
    assert!(!own.contains("theirs") && !own.contains("slurm"), "{own}");
    for (command, status) in [("leftovers", 1), ("ps", 0)] {
        let refusal = "permission denied: only root and `reader_group`";
        assert_says(&mut by(ALICE, command), status, refusal);
    }
    assert_says(&mut by(ALICE, "check --timeout 10m"), 3, "UNKNOWN");
    assert_says(&mut by(ALICE, "reload"), 1, "permission denied");
    assert_says(&mut by(ALICE, "release --job theirs"), 1, "another user's");
    assert_says(
        &mut by(ALICE, &format!("attach --job mine --pid {}", roots.pid())),
        1,
        "another user's",
    );
    assert_says(
        &mut by(0, &format!("attach --job mine --pid {}", slurms.pid())),
        1,
        "belongs to slurm job 1",
    );
    ["mine", "theirs"].iter().for_each(|job| drop(steward.text(&format!("release --job {job}"))));
    assert_nothing_is_left(&daemon);
}

/// Each mkdir, record and write of a whole `run`, its release included, is a step.
#[test]
fn a_failure_or_a_kill_at_any_step_leaves_nothing_behind() {
    if lacks(&[Need::SeccompNotifications]) {
        return;
    }
    let (steward, trap) = (Steward::new(""), Trap::new(Calls::Changes));
    let start = || trap.around(|| steward.daemon("--no-ebpf"));
    let mut daemon = start();
    let flags = "--cpus 1 --mem 64M --pids 9";
    let ran = "grep -c cgsteward.jobs /proc/self/cgroup";
    let whole = said(&script(&steward, flags, ran).output().unwrap());
    let hierarchies = if is_v1() { 5 + usize::from(mount("unified").exists()) } else { 1 };
    assert_eq!(whole, (Some(0), format!("{hierarchies}\n")));
    assert_nothing_is_left(&daemon);

    for victim in ["the call", "the client", "the daemon"] {
        for step in 0.. {
            let pid = daemon.process.pid();
            trap.arm(step, move || {
                match victim {
                    "the client" => pids_of("cgsteward --config")
                        .into_iter()
                        .filter(|&found| found != pid)
                        .for_each(kill),
                    "the daemon" => kill(pid),
                    _ => {}
                }
                victim != "the client"
            });
            let (status, text) = said(&script(&steward, flags, ran).output().unwrap());
            wait_until("its release", || trap.has_struck() || allocated_jobs().is_empty());
            if !trap.disarm() {
                println!("struck {victim} at each of {step} steps");
                assert!(step >= 8);
                break;
            }
            // The command ran with all of its limits, or it did not run.
            assert!(
                text.starts_with(&whole.1) || !text.starts_with(char::is_numeric),
                "{victim} {step}: {text}"
            );
            assert!(
                victim != "the call"
                    || status == Some(0)
                    || status == Some(125) && text.contains("os error 5"),
                "{step}: {text}"
            );
            if victim == "the daemon" {
                drop(daemon);
                daemon = start();
            }
            assert_nothing_is_left(&daemon);
        }
    }
}

/// Jobs that each write a file, from four clients at once.
fn run_writers(steward: &Steward, jobs: usize) {
    std::thread::scope(|scope| {
        for client in 0..4 {
            let run = move |job| {
                let write = format!("echo x >/var/tmp/own.{job}");
                assert_says(&mut script(steward, "--wait --cpus 1 --mem 64M", &write), 0, "");
            };
            scope.spawn(move || (client..jobs).step_by(4).for_each(run));
        }
    });
}

fn dying(steward: &Steward, owner: &str) -> usize {
    steward.json("dying").list("cgroups").iter().filter(|entry| entry["owner"] == owner).count()
}

/// With no eBPF there is no census, so only the reclaim at each release is at work.
#[test]
fn concurrent_jobs_leave_no_directory_an_empty_ledger_and_few_dying_cgroups() {
    if lacks(&[Need::KernelReclaim]) {
        return;
    }
    let steward = Steward::new("");
    let (daemon, before) = (steward.daemon("--no-ebpf"), dying(&steward, "cgsteward"));
    run_writers(&steward, 32);
    assert_nothing_is_left(&daemon);
    let left = wait_for("most to be freed", || {
        Some(dying(&steward, "cgsteward").saturating_sub(before)).filter(|&left| left <= 16)
    });
    println!("32 jobs left {left} dying");
    sh("rm /var/tmp/own.*");
}

mod slow {
    use super::*;

    #[test]
    fn two_hundred_callers_wait_on_through_a_restart() {
        callers_wait_through_a_restart(200);
    }

    #[test]
    fn two_thousand_jobs_leave_a_tenth_of_the_dying_that_a_plain_rmdir_does() {
        if lacks(&[Need::PagesThatPin]) {
            return;
        }
        let (steward, plain) = (Steward::new(""), make(mount("memory").join("plain")));
        sh(&format!(
            "cd {plain:?}; echo +memory >cgroup.subtree_control; for i in $(seq 2000); do mkdir $i; (echo 0 >$i/cgroup.procs; echo x >/var/tmp/plain.$i); rmdir $i; done"
        ));
        let daemon = steward.daemon("");
        run_writers(&steward, 2000);
        assert_nothing_is_left(&daemon);
        let baseline = dying(&steward, "plain");
        let left = wait_for("a tenth", || {
            Some(dying(&steward, "cgsteward")).filter(|left| left * 10 <= baseline)
        });
        println!("a plain rmdir left {baseline} dying, and we left {left}");
        sh("rm /var/tmp/plain.* /var/tmp/own.*");
        destroy(&plain);
    }
}
