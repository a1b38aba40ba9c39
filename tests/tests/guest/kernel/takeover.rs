//! Pinned probes go on while no daemon runs, and the next daemon knows all that the last one did.

use cgsteward_tests::cgroup::{attach, destroy, make, mount};
use cgsteward_tests::fake::{self, Supervisor};
use cgsteward_tests::kernel::bpf_programs;
use cgsteward_tests::leftovers::Tmpfs;
use cgsteward_tests::steward::{Daemon, Steward};
use cgsteward_tests::{is_alive, sh, try_sh, wait_until};

use super::leftovers::{PURGED, as_alice, reasons, steward};

/// A BPF filesystem. Dropping this frees all that is pinned there.
pub struct PinDirectory;

impl PinDirectory {
    pub fn new() -> Self {
        sh("mkdir -p /tmp/pins && mount -t bpf bpf /tmp/pins");
        Self
    }

    /// Returns once the daemon has written a checkpoint.
    pub fn daemon<'s>(&self, steward: &'s Steward, flags: &str) -> Daemon<'s> {
        let written = || try_sh(&format!("stat -c %y {:?}", steward.file("socket.checkpoint")));
        let before = written();
        let daemon = steward.daemon(&format!("--pin-directory /tmp/pins {flags}"));
        wait_until("a checkpoint", || written() != before);
        daemon
    }
}

impl Drop for PinDirectory {
    fn drop(&mut self) {
        try_sh("umount /tmp/pins; rm -f /tmp/asked");
    }
}

#[test]
fn a_job_that_spans_a_stop_and_a_crash_loses_its_files_and_its_orphan_and_a_logins_use_is_seen() {
    let (tmpfs, pins, steward) = (Tmpfs::at("/mnt"), PinDirectory::new(), steward("", "", ""));
    let daemon = pins.daemon(&steward, "--enforce remove");
    let mut job = Supervisor::of(1);
    job.run("mkdir /mnt/data; echo >/mnt/data/early");
    Supervisor::of(2).run("echo >/mnt/read; echo >/mnt/marker");
    assert!(daemon.stop().success());
    let attached = bpf_programs("file_");

    as_alice("cat /mnt/read");
    let mut step = Supervisor::of(1);
    step.run("echo >/mnt/unwatched");
    let orphan = step.leave_daemon(6001);
    let daemon = pins.daemon(&steward, "--enforce remove");
    assert!(steward.log().lines().any(|line| line.ends_with("took over the last daemon's probes")));
    assert_eq!(bpf_programs("file_"), attached);

    // The daemon is killed once it has taken this launch out of the ring buffer.
    let journal = || steward.file("socket.journal").metadata().unwrap().len();
    let (before, mut last_step) = (journal(), Supervisor::of(1));
    last_step.run("echo >/mnt/journalled");
    wait_until("the journal to grow", || journal() > before);
    drop(daemon);

    let daemon = pins.daemon(&steward, "--enforce purge,kill_orphans");
    job.run("echo >/mnt/data/late");
    assert_eq!(steward.owners([orphan]), ["1 running"]);
    drop((job, step, last_step));
    daemon.wait_for_metric(PURGED, 1);
    wait_until("the kill's result", || !steward.signalled("kill_orphans").is_empty());
    assert_eq!((steward.signalled("kill_orphans"), is_alive(orphan)), (vec![orphan], false));
    assert_eq!((tmpfs.names().as_str(), &*reasons(&steward)["marker"]), ("marker read", "shared"));
    drop((daemon, pins));
    wait_until("the probes to go", || bpf_programs("file_") == 0);
}

#[test]
fn an_overflow_meanwhile_is_a_gap_and_other_maps_mean_new_probes() {
    let keys = "[ebpf]\nring_buffer_bytes = 65536";
    let (tmpfs, pins, steward) = (Tmpfs::at("/mnt"), PinDirectory::new(), steward("", "", keys));
    let (daemon, mut job) = (pins.daemon(&steward, "--enforce purge"), Supervisor::of(1));
    job.run("echo >/mnt/first");
    drop(daemon);
    let (task, session) = (fake::task(), make(mount("memory").join("session")));
    (0..1000).for_each(|_| attach(&session, task.pid()));
    destroy(&session);

    let daemon = pins.daemon(&steward, "--enforce purge");
    assert!(steward.log().contains("probes after a gap"), "{}", steward.log());
    drop(job);
    wait_until("its reason", || reasons(&steward).get("first").is_some_and(|it| it == "gap"));
    let (attached, mut job) = (bpf_programs("file_"), Supervisor::of(2));
    job.run("echo >/mnt/second");
    assert!(daemon.stop().success());

    sh(&format!("sed -i s/65536/131072/ {:?}", steward.file("config")));
    let daemon = pins.daemon(&steward, "--enforce purge");
    assert!(steward.log().contains("the sizes of their maps have changed"), "{}", steward.log());
    wait_until("the old probes to go", || bpf_programs("file_") == attached);
    job.run("echo >/mnt/third");
    drop(job);
    Supervisor::of(3).run("echo >/mnt/junk");
    daemon.wait_for_metric(PURGED, 1);
    assert_eq!(tmpfs.names(), "first second third");
}
