//! A user's processes end only if the user has no job here, and nothing exempts them.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use cgsteward_tests::cgroup::{SlurmTree, attach, destroy, is_v1, make};
use cgsteward_tests::fake::{self, Running};
use cgsteward_tests::{is_alive, kill, sh, wait_until, write};

use super::with_squeue;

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

    write("/tmp/listed", "1002 RUNNING\n1001 COMPLETED");
    daemon.wait_for_metric("repairs_total{action='kill_outside',result='done'}", 1);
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
    assert!(is_alive(system.pid()) && is_alive(below_init));
    kill(below_init);
    destroy(&slice);
    sh("umount /tmp/systemd || true");
}

/// Where systemd would keep its units.
fn units() -> &'static Path {
    if !is_v1() {
        return "/sys/fs/cgroup".as_ref();
    }
    sh("mkdir -p /tmp/systemd && mount -t cgroup -o none,name=systemd none /tmp/systemd");
    "/tmp/systemd".as_ref()
}
