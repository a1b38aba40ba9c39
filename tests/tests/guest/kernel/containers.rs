//! A rootless container that outlives its job, with stand-ins for its runtime. `podman` has the real one.

use std::process::Command;

use cgsteward_tests::cgroup::{attach, destroy, make, mount};
use cgsteward_tests::fake::{self, ALICE, Running, Supervisor};
use cgsteward_tests::steward::Steward;
use cgsteward_tests::{is_alive, kill, pids_of, read, wait_for, wait_until, write};
use std::os::unix::process::CommandExt;

use super::epilog::{EPILOG, call, caller};

/// Gives the next process that waits in a new user namespace a subordinate uid, and returns its pid.
fn map_uids(seconds: u32) -> u32 {
    let is_waiting = |pid: &u32| read(format!("/proc/{pid}/uid_map")).is_empty();
    let pid =
        wait_for("a user namespace", || pids_of("/guest/bin/actor").into_iter().find(is_waiting));
    write(format!("/proc/{pid}/uid_map"), "0 1000 1\n1 100000 65536\n");
    assert_eq!(fake::sleeper(seconds), pid);
    pid
}

#[test]
fn only_a_container_that_descends_from_an_ended_job_dies_and_only_under_its_own_name() {
    let config = |rest: &str| format!("grace = '1s'\n{}{rest}", fake::squeue("true"));
    let steward = Steward::new(&config("enforce = ['kill_orphans']"));
    let daemon = steward.daemon("");
    let (mut job, runtime) = (Supervisor::of(1), fake::program("catatonit"));
    job.run(&format!(
        "(setsid {runtime:?} &); (ACT='contain sleep 7401' setsid /guest/bin/actor &)"
    ));
    let (contained, pause) =
        (map_uids(7401), wait_for("the runtime", || pids_of("/tmp/catatonit").pop()));
    let _of_login = Running::start(
        Command::new("/guest/bin/actor").env("ACT", "contain sleep 7402").uid(ALICE).gid(ALICE),
    );
    let of_login = map_uids(7402);
    let scopes = ["a", "b"]
        .map(|digit| make(mount("pids").join(format!("libpod-{}.scope", digit.repeat(64)))));
    attach(&scopes[0], contained);
    attach(&scopes[1], of_login);
    drop(job);

    daemon.wait_for_advice("orphan", 1, "add \"kill_containers\" to `enforce`");
    wait_until("the dry run", || {
        steward.log().contains("would kill the containers of slurm job 1")
    });
    assert!(is_alive(contained));

    daemon.reload(&config("enforce = ['kill_containers']\nkill.exempt_users = ['alice']"));
    daemon.wait_for_advice("orphan", 1, "are never signalled");
    daemon.reload(&config("enforce = ['kill_containers']").replace("'1s'", "'1h'"));
    let epilog = || call(&mut caller(&steward, "slurmd", EPILOG, "--timeout 10m --strict"));
    let (has_succeeded, said) = epilog();
    assert!(has_succeeded && said.contains("killed the containers of slurm job 1"), "{said}");
    // The login's container needs the runtime that the job has started.
    assert_eq!([contained, pause, of_login].map(is_alive), [false, true, true]);

    kill(of_login);
    daemon.reload(&config("enforce = ['kill_containers']"));
    wait_until("the runtime to die", || !is_alive(pause));
    scopes.iter().for_each(|scope| destroy(scope));
    std::fs::remove_file(runtime).unwrap();
}
