//! An observing daemon's report says what enforcing will do, and which targets were still wanted.

use cgsteward_tests::cgroup::{SlurmTree, destroy};
use cgsteward_tests::fake::{self, Supervisor};
use cgsteward_tests::leftovers::Tmpfs;
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{is_alive, kill, pids_of, sh, wait_for, wait_until};

use super::takeover::PinDirectory;
use super::user_leftovers::{Disk, SCRATCH};

const BOB: u32 = 1001;

/// Waits until the report has these rows, each as `ACTION COUNT PENDING LATER_ALIVE`.
#[track_caller]
fn wait_for_rows(steward: &Steward, enforced: bool, expected: [&str; 5]) {
    let mut last = Vec::new();
    wait_until(&format!("{expected:?}"), || {
        let report = steward.json("report");
        let sums = report.list("repairs").iter().filter(|sum| sum["enforced"] == enforced);
        let rows = Vec::from_iter(sums.map(|sum| {
            let action = text(&sum["action"]);
            format!("{action} {} {} {}", sum["count"], sum["pending"], sum["later_alive"])
        }));
        if rows != last {
            println!("the report has {rows:?}");
            last = rows;
        }
        last == expected
    });
}

/// The config that the report ends with.
fn to_paste(steward: &Steward) -> String {
    steward.text("report").rsplit_once("\n\n").unwrap().1.to_owned()
}

fn run_healthy_job(tree: &SlurmTree, id: u32) {
    let (mut job, task) = (Supervisor::of(id), fake::task());
    tree.plant_with(id, task.pid());
    job.run(&format!("echo >/mnt/own; echo >{SCRATCH}/own; rm /mnt/own {SCRATCH}/own"));
    drop(task);
    tree.job(id).iter().for_each(|top| destroy(top));
}

#[test]
fn each_fault_counts_once_through_a_restart_and_enforcing_does_what_the_report_said() {
    let (tmpfs, disk, tree, pins) =
        (Tmpfs::at("/mnt"), Disk::new(), SlurmTree::new(), PinDirectory::new());
    let config = format!(
        "grace = '1s'\n{}leftovers.keep_for = '0s'\nleftovers.scratch_paths = ['{SCRATCH}']\n",
        fake::squeue("true")
    );
    let (steward, server) = (Steward::new(&config), fake::program("server"));
    sh("rm -f /tmp/requests; mkfifo -m 666 /tmp/requests");
    let daemon = pins.daemon(&steward, "");

    run_healthy_job(&tree, 20);
    let leaks = [1, 2, 3].map(|job| {
        tree.plant(job);
        tree.job(job)
    });
    // Slurm's extern step has a process of root's, which is the job's oldest.
    let (extern_step, stray) =
        (fake::impostor("task", "task", 0), fake::impostor("task", "task", 1002));
    tree.plant_with(4, extern_step.pid());
    tree.plant_with(4, stray.pid());
    let forgotten = Supervisor::of_user(5, BOB).leave_daemon(6101);
    Supervisor::of_user(6, BOB)
        .run(&format!("(ACT='supervise {BOB}' setsid {server:?} <>/tmp/requests &)"));
    let server = wait_for("the server", || pids_of("/tmp/server").pop());
    run_healthy_job(&tree, 21);
    Supervisor::of(7)
        .run(&format!("echo >/mnt/junk; mkdir {SCRATCH}/junk; echo >{SCRATCH}/junk/core"));
    let mut rows =
        ["remove 3 3 0", "kill 1 1 0", "kill_orphans 2 2 0", "purge 1 1 0", "purge_scratch 1 1 0"];
    wait_for_rows(&steward, false, rows);
    Supervisor::of(8)
        .run(&format!("echo >/mnt/genome; mkdir {SCRATCH}/alice; echo a >{SCRATCH}/alice/index"));
    (rows[3], rows[4]) = ("purge 2 2 0", "purge_scratch 2 2 0");
    wait_for_rows(&steward, false, rows);

    drop(daemon);
    let daemon = pins.daemon(&steward, "");
    wait_until("each dry run again", || {
        let log = steward.log();
        let jobs =
            (1..=8).map(|job| format!(" slurm job {job}: ")).chain([" user alice: ".to_owned()]);
        jobs.into_iter()
            .all(|of| log.lines().any(|it| it.contains("INFO would ") && it.contains(&of)))
    });
    // The report shows each of these two only after a look, and between two looks the server sleeps.
    for (leak, row) in leaks.iter().zip(["remove 3 2 0", "remove 3 1 0"]) {
        leak.iter().for_each(|top| destroy(top));
        rows[0] = row;
        wait_for_rows(&steward, false, rows);
    }

    run_healthy_job(&tree, 22);
    let mut client = Supervisor::of_user(9, BOB);
    client.run("echo true >/tmp/requests");
    Supervisor::of(10).run(&format!("cat /mnt/genome {SCRATCH}/alice/index"));
    (rows[2], rows[3], rows[4]) = ("kill_orphans 2 2 1", "purge 2 2 1", "purge_scratch 2 2 1");
    wait_for_rows(&steward, false, rows);
    drop(client);
    println!("{}", steward.text("report"));
    assert!(steward.audit().is_empty());
    let report = steward.json("report");
    assert_eq!(
        (&report.0["findings"]["leaked"], &report.0["findings"]["orphan"]),
        (&3.into(), &2.into())
    );
    assert_eq!(report.list("repairs")[1]["users"], serde_json::json!(["1002"]));

    let first_step = to_paste(&steward);
    let exemptions = format!(
        "kill.exempt_executables = [\"/tmp/server\"]\n\
         leftovers.exempt_paths = [\"/mnt/genome\", \"{SCRATCH}/${{USER}}\"]\n"
    );
    let settings =
        Vec::from_iter(first_step.split_inclusive('\n').filter(|it| !it.starts_with('#')));
    assert_eq!(settings.concat(), format!("enforce = [\"remove\", \"kill\"]\n{exemptions}"));
    daemon.reload(&format!("{config}{first_step}"));
    daemon.reload(&format!("{config}{exemptions}{}", to_paste(&steward)));
    let done =
        ["remove 1 0 0", "kill 1 0 0", "kill_orphans 1 0 0", "purge 1 0 0", "purge_scratch 1 0 0"];
    wait_for_rows(&steward, true, done);
    let left =
        ["remove 3 0 0", "kill 1 0 0", "kill_orphans 2 1 1", "purge 2 1 1", "purge_scratch 2 1 1"];
    wait_for_rows(&steward, false, left);
    let results = steward.audit().into_iter().filter(|record| record["result"] == "done");
    let mut acted = Vec::from_iter(
        results.filter(|it| it["job"].is_string() || it["user"].is_string()).map(|record| {
            format!("{} {}{}", text(&record["action"]), text(&record["job"]), text(&record["user"]))
        }),
    );
    acted.sort();
    assert_eq!(
        acted,
        ["kill 4", "kill_orphans 5", "purge 7", "purge_scratch alice", "remove 3", "remove 4"]
    );
    assert_eq!([stray.pid(), forgotten, server].map(is_alive), [false, false, true]);
    assert_eq!([tmpfs.names(), disk.names()], ["genome", "alice"]);
    kill(server);
}
