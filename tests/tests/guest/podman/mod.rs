//! Debian's rootless podman, in a job of real Slurm.

use cgsteward_tests::fake::sleeper;
use cgsteward_tests::slurm::{AS_ALICE, Slurm};
use cgsteward_tests::steward::Steward;
use cgsteward_tests::{is_alive, pids_of, read, sh};

use crate::slurm::orphans::LINUXPROC;

/// The guest has no image, so a container is an empty directory with the guest's own programs in it.
const RUN: &str = "env USER=alice podman --cgroup-manager=cgroupfs run --network=none --cgroups=disabled --user=5 \
    -v /usr:/usr:ro";

#[test]
fn a_container_ends_with_its_job_and_podman_goes_on_working() {
    let slurm = Slurm::idle();
    let _config = slurm.edited(LINUXPROC);
    sh(&format!(
        "set -e; chown -R alice: /home/alice; install -d -o alice -g alice -m 700 /run/user/1000
         {AS_ALICE} sh -c 'mkdir root; cd root; ln -s usr/bin usr/lib usr/lib64 .'"
    ));
    let config =
        "grace = '2s'\nslurm = { ask_interval = '1s', timeout = '5m' }\nenforce = ['kill_orphans'";
    let steward = Steward::new(&format!("{config}]"));
    let daemon = steward.daemon("");
    let job = slurm.submit(
        "--mem=1000",
        &format!("{RUN} -d --rootfs /home/alice/root sleep 7501 2>/home/alice/errors"),
    );
    slurm.wait_for_empty_queue();
    println!("{}", read("/home/alice/errors"));
    let contained = sleeper(7501);
    assert!(read(format!("/proc/{contained}/status")).contains("Uid:\t100004"));
    daemon.wait_for_advice("orphan", job, "kill_containers");

    daemon.reload(&format!("{config}, 'kill_containers']"));
    daemon.wait_for_subjects("orphan", &[]);
    assert!(!is_alive(contained) && pids_of("/usr/bin/conmon").is_empty());
    assert_eq!(
        sh(&format!("{AS_ALICE} USER=alice podman ps --all --format '{{{{.State}}}}'")),
        "exited"
    );
    assert_eq!(sh(&format!("{AS_ALICE} {RUN} --rm --rootfs /home/alice/root echo again")), "again");
}
