//! A user's processes end only if the user has no job here, and nothing exempts them.

use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use cgsteward_tests::cgroup::{SlurmTree, attach, destroy, is_v1, make, mount};
use cgsteward_tests::fake::{self, Running};
use cgsteward_tests::steward::text;
use cgsteward_tests::{is_alive, kill, sh, wait_until, write};
use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, openat, unlinkat};

use super::{Stall, with_squeue};

const DONE: &str = "repairs_total{action='kill_outside',result='done'}";

fn process(name: &str, uid: u32) -> Running {
    Running::start(Command::new(fake::program(name)).uid(uid).gid(uid))
}

#[test]
fn only_a_user_with_no_job_dies_and_only_once_that_is_enabled() {
    let (tree, _stepd, task) = (SlurmTree::new(), fake::stepd(1), fake::task());
    tree.plant_with(1, task.pid());
    let victim = process("task", 1001);
    let with_job = fake::task();
    let [allocated, exempt, system, service, contained] =
        [1002, 1003, 999, 1001, 1001].map(|uid| process("task", uid));
    let runtime = process("conmon", 1001);
    let mut rootless = Command::new(fake::program("podman"));
    rootless.env("ACT", "outlive /tmp/container 5401").uid(1001).gid(1001);
    write("/tmp/container", "#!/bin/sh\nexec unshare -Upf sh -c \"sleep $1; true\"");
    sh("chmod +x /tmp/container");
    let (_rootless, below_init) = (Running::start(&mut rootless), fake::sleeper(5401));
    let mut login = Command::new("sh");
    login.args(["-c", "printf 1000 >/proc/self/loginuid && exec sleep 5402"]).uid(1001).gid(1001);
    let (_login, switched) = (Running::start(&mut login), fake::sleeper(5402));
    let slice = make(units().join("site.slice"));
    attach(&make(slice.join("jupyter.service")), service.pid());
    attach(&make(slice.join(format!("libpod-{}.scope", "a".repeat(64)))), contained.pid());

    write("/tmp/listed", "1002 RUNNING\n1001 COMPLETED\nerror");
    let config = "kill.exempt_users = [1003]\noutside.after = '1s'\n";
    let steward = with_squeue("cat /tmp/listed", config);
    let daemon = steward.daemon("--enforce kill_outside");
    wait_until("a reading", || daemon.metrics().contains_key("descent_processes"));
    assert!(
        daemon.status().findings().is_empty() && steward.log().contains("does nothing without")
    );

    let squeue = fake::squeue("cat /tmp/listed");
    daemon.reload(&format!("grace = '0s'\n{squeue}{config}outside.enabled = true"));
    daemon.wait_for_provisional("gave no listing", &["1001", "1002"]);
    assert!(steward.audit().is_empty());

    let unmatched = fake::impostor("slurmstepd", "slurmstepd: [Invalid]", 0);
    let says = |part: &str, words: &str| {
        daemon.status().list("findings").iter().any(|one| text(&one[part]).contains(words))
    };
    wait_until("the doubt", || says("advice", "cannot be matched to a job"));
    write("/tmp/listed", "1002 RUNNING\n1001 COMPLETED");
    wait_until("the answer", || says("evidence", "lists none for the user"));
    daemon.wait_for_provisional("lists none", &["1001"]);
    assert!(steward.audit().is_empty());

    drop(unmatched);
    daemon.wait_for_metric(DONE, 1);
    daemon.wait_for_subjects("outside_job", &[]);
    assert_eq!(
        (steward.signalled("kill_outside"), is_alive(victim.pid())),
        (vec![victim.pid()], false)
    );
    assert_eq!(steward.audited("user", "1001"), 2);
    let spared = [&with_job, &allocated, &exempt, &service, &contained, &runtime].map(Running::pid);
    let reasons = [
        "",
        "",
        "exempt user",
        "service jupyter.service",
        "container aaaaaaaaaaaa",
        "container runtime",
    ];
    assert_eq!(steward.owners(spared), reasons);
    assert_eq!(steward.owners([switched]), ["another user's login"]);
    assert!(is_alive(system.pid()) && is_alive(below_init));
    kill(below_init);
    destroy(&slice);
    sh("umount /tmp/systemd || true");
}

#[test]
fn a_user_lives_who_gets_a_job_or_may_have_one_after_the_decision() {
    let config = "outside = { enabled = true, after = '1s' }\nweb.listen_address = '127.0.0.1:0'";
    let (tree, steward, loose) = (SlurmTree::new(), with_squeue("true", config), fake::task());
    let stall = Stall::at_audit(&steward, "daemon --no-ebpf --enforce kill_outside");
    let unproved = fake::impostor("other", "slurmstepd: [9.0]", 0);
    assert!(text(&stall.release(1)[0]["reason"]).contains("looks like its slurmstepd"));
    drop(unproved);

    let steward = with_squeue("true", config);
    let stall = Stall::at_audit(&steward, "daemon --no-ebpf --enforce kill_outside");
    let with_no_task = fake::stepd(8);
    assert!(text(&stall.release(1)[0]["reason"]).contains("the owner of slurm job 8 is unknown"));
    drop(with_no_task);

    let steward = with_squeue("true", config);
    let stall = Stall::at_audit(&steward, "daemon --no-ebpf --enforce kill_outside");
    let (_stepd, task) = (fake::stepd(1), fake::task());
    tree.plant_with(1, task.pid());
    let result = stall.release(1).remove(0);
    assert_eq!(text(&result["reason"]), format!("the user's process {} is in a job", task.pid()));
    assert!(is_alive(loose.pid()));
}

#[test]
fn a_process_too_deep_to_be_located_lives_and_hides_no_other() {
    let (deep, plain) = (process("task", 1001), process("task", 1002));
    let top = make(mount("memory").join("deep"));
    let name = "d".repeat(200);
    let mut dir = rustix::fs::open(&top, OFlags::DIRECTORY, Mode::empty()).unwrap();
    let mut levels = Vec::new();
    for _ in 0..21 {
        mkdirat(&dir, &name, Mode::RWXU).unwrap();
        let below = openat(&dir, &name, OFlags::DIRECTORY, Mode::empty()).unwrap();
        levels.push(std::mem::replace(&mut dir, below));
    }
    attach(format!("/proc/self/fd/{}", dir.as_raw_fd()).as_ref(), deep.pid());
    let is_located = std::fs::read(format!("/proc/{}/cgroup", deep.pid())).is_ok();

    let steward = with_squeue("true", "outside = { enabled = true, after = '1s' }");
    let daemon = steward.daemon("--no-ebpf --enforce kill_outside");
    // Some kernels cut the path short, which still shows that it is in no job.
    if is_located {
        daemon.wait_for_metric(DONE, 2);
    } else {
        daemon.wait_for_metric(DONE, 1);
        assert_eq!(steward.owners([deep.pid()]), ["cannot read its cgroups"]);
    }
    assert_eq!([plain.pid(), deep.pid()].map(is_alive), [false, !is_located]);
    drop(deep);
    levels.iter().rev().for_each(|dir| unlinkat(dir, &name, AtFlags::REMOVEDIR).unwrap());
    destroy(&top);
}

/// Where systemd would keep its units.
fn units() -> &'static Path {
    if !is_v1() {
        return "/sys/fs/cgroup".as_ref();
    }
    sh("mkdir -p /tmp/systemd && mount -t cgroup -o none,name=systemd none /tmp/systemd");
    "/tmp/systemd".as_ref()
}
