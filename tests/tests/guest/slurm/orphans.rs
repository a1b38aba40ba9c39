//! What leaves a real job, or was never in a cgroup of it, is still known as that job's.

use std::os::unix::process::CommandExt;
use std::process::Command;

use cgsteward_tests::cgroup::is_v1;
use cgsteward_tests::fake::{self, Running, sleeper};
use cgsteward_tests::slurm::Slurm;
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{is_alive, kill, pids_of, sh, wait_until, write};

const CONFIG: &str = "grace = '1s'\nslurm = { ask_interval = '200ms', timeout = '5m' }\n";
const DONE: &str = "repairs_total{action='kill_orphans',result='done'}";
pub const LINUXPROC: &str = "s#proctrack/cgroup#proctrack/linuxproc#; s#task/cgroup#task/none#; \
                         /^JobAcctGatherType/d; /^PrologFlags/d";

#[test]
fn under_linuxproc_a_jobs_daemon_is_named_with_its_gpu_and_dies_alone() {
    let slurm = Slurm::idle();
    fake::device("/dev/card7");
    write("/etc/slurm/gres.conf", "NodeName=n1 Name=gpu File=/dev/card[7]\n");
    let _config =
        slurm.edited(&format!("{LINUXPROC}; s/^NodeName.*/GresTypes=gpu\\n& Gres=gpu:1/"));
    let steward = Steward::new(&format!("{CONFIG}outside = {{ enabled = true, after = '1s' }}"));
    let daemon = steward.daemon("--enforce kill_outside");
    sh(
        "setpriv --reuid=1002 --regid=1002 --init-groups env -C / salloc --no-shell --oversubscribe",
    );
    let allocated = Running::start(
        Command::new("systemd-run").args("--quiet --scope --uid=1002 sleep 5203".split(' ')),
    );

    let holder = fake::program("holder").display().to_string();
    let script =
        format!("(setsid env -i ACT='map /dev/card7' {holder} &)\nsleep 1000$SLURM_JOB_ID");
    let ending = slurm.submit("--oversubscribe --gres=gpu:1", &script);
    let script = "(setsid env -i sleep 5202 &); sleep 1000$SLURM_JOB_ID";
    let other = slurm.submit_as("bob", "--oversubscribe", script);
    let (task, other_task, other_daemon) =
        (ending.wait_for_sleep(), other.wait_for_sleep(), sleeper(5202));
    let left = cgsteward_tests::wait_for("the daemon", || pids_of(&holder).pop());
    let running = [ending, other].map(|job| format!("{job} running"));
    wait_until("their owners", || steward.owners([left, other_daemon]) == running);
    wait_until("the jobs", || daemon.status().states() == running);
    assert!(ending.cgroups().is_empty() && steward.json("scan").states() == running);

    kill(task);
    let finding =
        daemon.wait_for_finding("orphan", ending, &format!("{left} (holder, uid 1000) aged"));
    assert!(text(&finding["evidence"]).contains("started outside any cgroup of the job"));
    daemon.wait_for_finding("device_held", ending, "/dev/card7 held by 1 process");
    assert!(steward.json("ps").list("processes").iter().all(|row| row["user"] != "slurm"));
    assert!(daemon.stop().success());
    let daemon = steward.daemon("--enforce remove,kill,reattach,reclaim,kill_orphans,kill_outside");
    daemon.wait_for_metric(DONE, 1);
    assert_eq!(
        ["kill_orphans", "kill_outside"].map(|it| steward.signalled(it)),
        [vec![left], vec![]]
    );
    assert_eq!(
        [left, other_task, other_daemon, allocated.pid()].map(is_alive),
        [false, true, true, true]
    );
    kill(other_daemon);
}

/// systemd lets only root make a scope, so the job gets a setuid copy of `systemd-run`. On v1 a scope
/// takes no process out of Slurm's freezer, and so only a job that has none can be left that way.
#[test]
fn a_child_of_a_task_that_left_through_systemd_is_an_orphan_once_the_job_has_ended() {
    let slurm = Slurm::idle();
    let _config = is_v1().then(|| slurm.edited(LINUXPROC));
    sh("install -m 4755 /usr/bin/systemd-run /usr/local/bin/leave");
    let steward = Steward::new(CONFIG);
    let daemon = steward.daemon("--enforce kill_orphans");
    let job = slurm
        .submit("", "/usr/local/bin/leave --scope sh -c 'sleep 5204 &'; sleep 1000$SLURM_JOB_ID");
    let (child, task) = (sleeper(5204), job.wait_for_sleep());
    let mut forger = Command::new(fake::program("slurmstepd"));
    forger
        .arg0(format!("slurmstepd: [{job}.0]"))
        .env("SLURM_JOB_ID", job.to_string())
        .uid(fake::ALICE);
    let forger = Running::start(&mut forger);
    wait_until("its owner", || steward.owners([child]) == [format!("{job} running")]);
    daemon.reload(CONFIG);
    assert!(daemon.status().finding("orphan", &job.to_string()).is_none() && is_alive(child));

    kill(task);
    daemon.wait_for_metric(DONE, 1);
    assert_eq!((steward.signalled("kill_orphans"), is_alive(forger.pid())), (vec![child], true));
    let evidence = text(&steward.audit()[0]["evidence"]).to_owned();
    assert!(
        evidence.contains("pid 1 (systemd, uid 0) moved it to /system.slice/run-"),
        "{evidence}"
    );
    sh("rm /usr/local/bin/leave");
}
