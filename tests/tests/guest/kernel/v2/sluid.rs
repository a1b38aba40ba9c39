//! From Slurm 26.05 a job's directory is named by its SLUID, and its stepds' titles by its id.

use std::path::PathBuf;
use std::process::Command;

use cgsteward_tests::cgroup::{SlurmTree, attach, make};
use cgsteward_tests::fake::{self, Running, Supervisor};
use cgsteward_tests::kernel::{Need, lacks};
use cgsteward_tests::steward::{Steward, json_lines, text};
use cgsteward_tests::{FrozenDisk, is_alive, kill, sh, wait_until, wait_until_blocked};

use crate::kernel::epilog::{EPILOG, call, caller};
use crate::kernel::with_squeue;

const OWN: &str = "s8FXKTA79XAR00";
const OTHER: &str = "s8FXKTA79XAR01";

fn step(tree: &SlurmTree, sluid: &str) -> PathBuf {
    make(tree.bases[0].join(sluid).join("step_0"))
}

fn stray(tree: &SlurmTree, sluid: &str) -> Running {
    let task = fake::task();
    attach(&step(tree, sluid), task.pid());
    task
}

fn epilog(steward: &Steward, timeout: &str) -> (bool, String) {
    let flags = format!("--timeout {timeout} --strict");
    call(caller(steward, "slurmd", EPILOG, &flags).env("SLURM_JOB_SLUID", OWN))
}

#[test]
fn a_stray_with_no_known_id_dies_only_on_a_listing_that_has_every_jobs_sluid() {
    let tree = SlurmTree::new();
    let (task, of_no_sluid) = (stray(&tree, OWN), stray(&tree, "s0000000000000"));
    let listing = |lines: &str| {
        format!(
            "case $* in *--jobs*) echo Invalid job id >&2; exit 1 ;; *%s*) echo '{lines}'; esac"
        )
    };
    for (script, evidence) in [
        (format!("case $* in *--jobs={OWN}) echo {OWN} SUSPENDED n1; esac"), "as SUSPENDED"),
        (listing(&format!("{OWN} RUNNING")), "as RUNNING"),
        // The first is what an squeue prints that does not know the format.
        (listing(" RUNNING"), "cannot list the jobs by SLUID"),
        (listing("s0000000000000 RUNNING"), "cannot list the jobs by SLUID"),
    ] {
        let said = with_squeue(&script, "").text("clean --kill");
        assert!(said.contains(evidence) && is_alive(task.pid()), "{said}");
    }
    with_squeue(&listing(&format!("{OTHER} RUNNING")), "").text("clean --kill");
    assert_eq!([&task, &of_no_sluid].map(|one| is_alive(one.pid())), [false, true]);
}

#[test]
fn a_stray_with_a_known_id_dies_only_once_neither_of_its_names_is_listed() {
    let tree = SlurmTree::new();
    let (task, stepd) = (stray(&tree, OWN), fake::stepd(7));
    attach(&step(&tree, OWN), stepd.pid());
    let steward = with_squeue("case $* in *%A*) echo 7 RUNNING; esac", "");
    let daemon = steward.daemon("--no-ebpf --enforce kill");
    assert_eq!(steward.json(&format!("status {OWN}")).states(), ["7 running"]);
    drop(stepd);
    daemon.wait_for_finding("stray", 7, "lists it as RUNNING");
    fake::squeue(&format!("case $* in *%s*) echo {OWN} SUSPENDED; esac"));
    daemon.wait_for_finding("stray", 7, "lists it as SUSPENDED");
    assert!(is_alive(task.pid()));
    fake::squeue("true");
    wait_until("the stray to die", || !is_alive(task.pid()));
}

#[test]
fn a_job_goes_by_its_id_from_its_first_event_to_the_drain_of_its_cache() {
    let (tree, steward) = (SlurmTree::new(), Steward::new("grace = '1h'"));
    let daemon = steward.daemon("--enforce reclaim");
    let watcher = Steward::new("");
    let _events = watcher.start("events --json");
    wait_until("the probes", || watcher.log().contains("watching"));
    let (mut stepd, step) = (Supervisor::of(1), step(&tree, OWN));
    stepd.join(&step);
    stepd.run("head -c 4000000 /dev/zero >/var/tmp/cached; sync");
    wait_until("its attach", || {
        let events = json_lines(&std::fs::read_to_string(watcher.file("out")).unwrap());
        events.iter().any(|event| event["job"] == "1" && event["comm"] == "slurmstepd")
    });
    wait_until("the job to be found", || daemon.status().states() == ["1 running"]);
    stepd.join(&tree.bases[0].join("system"));
    sh(&format!("rmdir {step:?} {:?}", tree.bases[0].join(OWN)));
    drop(stepd);

    let run = steward.wait_for_history(OWN, |run| run["ended"].is_string());
    assert_eq!((text(&run["id"]), text(&run["user"])), ("1", "alice"));
    assert_eq!(run["moves"].to_string(), "[]");
    assert_eq!(steward.json("history").list("jobs").len(), 1);

    let cached = || {
        let dying = steward.json("dying");
        let own = dying.list("cgroups").iter().filter(|one| text(&one["path"]).contains(OWN));
        let of_job = own.inspect(|one| assert_eq!(one["job"], "1"));
        of_job.map(|one| one["file_bytes"].as_u64().unwrap()).sum::<u64>()
    };
    if !lacks(&[Need::PagesThatPin]) {
        wait_until("its cgroups to be dying", || cached() >= 4_000_000);
        assert!(epilog(&steward, "10m").0);
        assert!(cached() < 1_000_000);
    }
    sh("rm /var/tmp/cached");
}

#[test]
fn an_epilog_cleans_up_its_own_sluid_beside_another_jobs_ending_stepd() {
    let (tree, steward) = (SlurmTree::new(), Steward::new("grace = '1h'"));
    let tasks = [OWN, OTHER].map(|sluid| stray(&tree, sluid));
    let (own_stepd, _other_stepd) = (fake::stepd(1), fake::stepd(2));
    let _daemon = steward.daemon("--no-ebpf --enforce kill");
    wait_until("its own stepd to be in the way", || {
        epilog(&steward, "2s").1.contains(&format!("slurmstepd {} is in no", own_stepd.pid()))
    });
    assert!(is_alive(tasks[0].pid()));
    drop(own_stepd);
    let (succeeded, said) = epilog(&steward, "10m");
    assert!(succeeded && said.contains("killed slurm job 1"), "{said}");
    assert_eq!(tasks.each_ref().map(|task| is_alive(task.pid())), [false, true]);
    assert!(!tree.bases[0].join(OWN).exists());
}

#[test]
fn from_a_jobs_pid_namespace_the_daemon_records_what_is_unkillable_in_that_sluid() {
    let (tree, steward) = (SlurmTree::new(), Steward::new(""));
    let _daemon = steward.daemon("--no-ebpf");
    let frozen = FrozenDisk::new();
    let blocked = [OWN, OTHER].map(|sluid| {
        let process = Running::start(Command::new("touch").arg(format!("/var/tmp/{sluid}")));
        wait_until_blocked(process.pid());
        attach(&step(&tree, sluid), process.pid());
        kill(process.pid());
        process
    });
    let said = sh(&format!(
        "SLURM_JOB_ID=7 SLURM_JOB_SLUID={OWN} unshare -p -f --mount-proc \
         cgsteward --config {:?} unkillable --record 7",
        steward.file("config")
    ));
    drop(frozen);
    assert!(said.contains(&format!("of slurm job {OTHER} is blocked")), "{said}");
    let run = steward.wait_for_history(7, |run| run["unkillable"][0].is_object());
    let [recorded] = &run["unkillable"][0]["processes"].as_array().unwrap()[..] else {
        panic!("{run}")
    };
    let expected = format!("process {} (touch, uid 0) of slurm job 7 ", blocked[0].pid());
    assert!(text(&recorded["description"]).starts_with(&expected), "{run}");
}
