//! Our own jobs under systemd, which only these guests have.

use cgsteward_tests::cgroup::{is_v1, mount};
use cgsteward_tests::fake::Running;
use cgsteward_tests::steward::Steward;
use cgsteward_tests::{is_alive, pids_of, read, sh, wait_for, wait_until};

#[test]
fn a_job_keeps_its_limits_through_a_restart_a_stop_and_a_reload() {
    let steward = Steward::new("");
    let start = || {
        sh(&format!(
            "systemd-run --quiet --collect --unit=steward /guest/bin/cgsteward --config {:?} daemon --no-ebpf",
            steward.file("config")
        ));
        wait_until("the daemon", || steward.run("status").status.success());
    };
    start();
    let client = Running::start(
        &mut steward.command("run --job long --cpus 1 --mem 64M --pids 9 -- sleep 31415"),
    );
    let sleep = wait_for("the job", || pids_of("sleep 31415").pop());
    let job = mount("memory").join("system.slice/cgsteward-jobs.scope/job_long");
    let state = || {
        (
            read(format!("/proc/{sleep}/cgroup")),
            read(job.join(if is_v1() { "memory.limit_in_bytes" } else { "memory.max" })),
        )
    };
    let before = state();
    assert_eq!(before.1, (64 << 20).to_string());

    sh(
        "systemctl restart steward; systemctl daemon-reload; systemd-run --quiet --wait -p CPUQuota=50% true; systemctl stop steward",
    );
    assert_eq!(state(), before);
    drop(client);
    assert!(is_alive(sleep));
    start();
    wait_until("it to be cleaned up", || !is_alive(sleep) && !job.exists());
    sh("systemctl stop steward cgsteward-jobs.scope");
}
