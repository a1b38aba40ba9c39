//! The packaged units keep the probes through a restart, a crash and an upgrade, and no longer.

use std::path::Path;

use cgsteward_tests::cgroup::{attach, is_v1, mount};
use cgsteward_tests::fake::sleeper;
use cgsteward_tests::kernel::bpf_programs;
use cgsteward_tests::leftovers::Tmpfs;
use cgsteward_tests::service::Service;
use cgsteward_tests::slurm::{AS_ALICE, Slurm};
use cgsteward_tests::{is_alive, kill, sh, wait_until};

const CONFIG: &str = "grace = '1s'
enforce = ['purge', 'kill_orphans']
slurm.ask_interval = '200ms'
leftovers.keep_for = '0s'";

#[test]
fn a_job_that_spans_a_restart_a_crash_and_a_reinstall_is_cleaned_up_and_a_stop_leaves_nothing() {
    let (slurm, tmpfs) = (Slurm::idle(), Tmpfs::at("/dev/shm"));
    let service = Service::install();
    service.reload_with(CONFIG);
    let script =
        "cd /dev/shm; sleep 6002 & for n in 1 2 3; do echo >part$n; sleep 1000$SLURM_JOB_ID; done";
    let job = slurm.submit("--oversubscribe", script);
    let (orphan, mut pause) = (sleeper(6002), job.wait_for_sleep());
    let other = slurm.submit("--oversubscribe", "echo >/dev/shm/read; sleep 1000$SLURM_JOB_ID");
    let other_pause = other.wait_for_sleep();
    let mut go_on = || {
        kill(pause);
        wait_until("the sleep to end", || !is_alive(pause));
        pause = job.wait_for_sleep();
    };

    sh("systemctl restart cgsteward");
    go_on();
    let crashed = service.show("MainPID");
    kill(crashed.parse().unwrap());
    sh(&format!("{AS_ALICE} cat /dev/shm/read"));
    for controller in ["freezer", "cpuset", "memory", "devices", "cpu,cpuacct"] {
        attach(&mount(controller).join(if is_v1() { "" } else { "init.scope" }), orphan);
    }
    wait_until("the next daemon", || {
        service.show("MainPID") != crashed && service.show("ActiveState") == "active"
    });
    sh("dpkg -i /guest/cgsteward_*.deb");
    go_on();
    assert_eq!(service.log().matches("took over the last daemon's probes\n").count(), 3);

    [pause, other_pause].into_iter().for_each(kill);
    service.wait_until_done("purge");
    assert!(service.log().contains(&format!("orphan: slurm job {job}:")) && !is_alive(orphan));
    assert_eq!(tmpfs.names(), "read");

    sh("systemctl stop cgsteward");
    wait_until("the probes to go", || bpf_programs("file_") + bpf_programs("fork") == 0);
    assert!(!Path::new("/sys/fs/bpf/cgsteward").exists());
}
