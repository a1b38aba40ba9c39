//! Only proof that a job has ended lets anything be removed.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use cgsteward_tests::cgroup::{
    SlurmTree, attach, destroy, is_frozen, make, mount, picture, set_frozen,
};
use cgsteward_tests::fake::{self, ALICE, Running};
use cgsteward_tests::steward::{Report, Steward};
use cgsteward_tests::{read, sh, wait_until};

#[test]
fn a_supervisor_is_proved_by_its_uid_and_executable() {
    let tree = SlurmTree::new();
    (1..=6).for_each(|job| drop(tree.plant(job)));
    let _processes = [
        fake::unprivileged_stepd(6),
        fake::impostor("slurmstepd-wlm", "slurmstepd: [1.batch]", 0),
        fake::impostor("slurmstepd-old", "slurmstepd: [2.0+1]", 0),
        fake::impostor("slurmstepd", "slurmstepd: [3.0]", ALICE),
        fake::impostor("task", "slurmstepd: [4.0]", 0),
        fake::impostor("x) Z 1\n\u{e9}\u{e9}\u{e9}\u{e9}\u{e9}", "slurmstepd: [55.0]", ALICE),
    ];
    sh("rm /tmp/slurmstepd-old");
    let steward = Steward::new("");
    assert_eq!(steward.json("scan").findings(), ["leaked 3?", "leaked 5?"]);
    assert_eq!(
        steward.json("scan --grace 0s").states(),
        ["1 running", "2 running", "3 ended", "4 unknown", "5 ended", "6 running"]
    );
    assert_eq!(
        steward.json("clean --grace 1s").states(),
        ["1 running", "2 running", "4 unknown", "6 running"]
    );
    assert_eq!([1, 2, 3, 4, 5, 6].map(|job| tree.has(job)), [true, true, false, true, false, true]);
}

#[test]
fn neither_empty_nor_frozen_is_leaked_and_one_process_keeps_the_whole_job() {
    let tree = SlurmTree::new();
    let (_stepds, suspended, stray) = ([1, 2].map(fake::stepd), fake::task(), fake::task());
    tree.plant(1);
    let step = tree.plant_with(2, suspended.pid()).remove(0);
    set_frozen(&step, true);
    attach(tree.plant(3).last().unwrap(), stray.pid());
    make(tree.job(3)[0].join("step_1"));

    let before = picture(&tree.bases);
    let report = Steward::new("").json("clean --grace 0s");
    assert_eq!(report.states(), ["1 running", "2 running", "3 unknown"]);
    assert_eq!(report.findings(), ["stray 3"]);
    assert_eq!(picture(&tree.bases), before);
    assert!(is_frozen(&step));
}

#[test]
fn a_job_with_a_process_is_not_taken_for_an_empty_one_of_the_same_shape() {
    let (tree, task) = (SlurmTree::new(), fake::task());
    (1..=3).for_each(|job| drop(tree.plant(job)));
    // Whichever the kernel lists first, the process is once in a job that follows an empty one.
    for job in 1..=2 {
        tree.plant_with(job, task.pid());
        let findings = Steward::new("").json("scan --grace 0s").findings();
        assert!(findings.contains(&format!("stray {job}")), "{findings:?}");
    }
}

#[test]
fn a_supervisor_or_a_mkdir_between_the_two_looks_saves_the_job() {
    let tree = SlurmTree::new();
    (1..=4).for_each(|job| drop(tree.plant(job)));
    let (steward, promoted) = (Steward::new(""), fake::LateStepd::start("user", 4));
    // After its first look it says that it waits, and blocks on that until we read.
    let (mut reader, mut writer) = UnixStream::pair().unwrap();
    writer.set_nonblocking(true).unwrap();
    while writer.write(b" ").is_ok() {}
    writer.set_nonblocking(false).unwrap();
    let mut clean = steward.command("clean --grace 4s");
    let mut clean = Running::start(clean.stdout(Stdio::null()).stderr(OwnedFd::from(writer)));
    wait_until("the first look", || {
        read(format!("/proc/{}/wchan", clean.pid())).contains("sock_alloc_send")
    });
    let _stepds = (fake::stepd(1), promoted.exec());
    make(tree.job(2)[0].join("step_1"));
    let changed = Instant::now();
    std::thread::spawn(move || std::io::copy(&mut reader, &mut std::io::sink()));
    wait_until("the second look", || !tree.has(3));
    wait_until("a new grace period to pass", || !tree.has(2));
    assert!(changed.elapsed() >= Duration::from_secs(4));
    let phases = steward.audit().into_iter().map(|one| format!("{} {}", one["job"], one["phase"]));
    assert_eq!(Vec::from_iter(phases.take(2)), [r#""3" "intent""#, r#""3" "result""#]);
    assert!(clean.0.wait().unwrap().success());
    assert!(tree.has(1) && !tree.has(2) && tree.has(4));
}

#[test]
fn a_proc_that_hides_processes_permits_nothing() {
    let tree = SlurmTree::new();
    tree.plant(1);
    // The host's /proc lists every process, but under pids that mean others to a system call.
    for proc in ["mount -t proc proc /proc", "true"] {
        let report =
            sh(&format!("unshare -p -f -m sh -c '{proc} && cgsteward clean --grace 0s --json'"));
        let report = Report(serde_json::from_str(&report).unwrap());
        assert_eq!(report.states(), ["1 unknown"]);
        assert!(tree.has(1));
    }

    let as_alice = || {
        let output = Command::new("cgsteward")
            .args(["scan", "--grace", "0s"])
            .uid(ALICE)
            .gid(ALICE)
            .output()
            .unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    sh("mount -o remount,hidepid=2 /proc");
    let hidden = as_alice();
    sh("mount -o remount,hidepid=0 /proc");
    assert!(
        hidden.contains("every job is unknown: /proc hides processes")
            && !hidden.contains("leaked")
    );
    assert!(as_alice().contains("note: not root"));
}

#[test]
fn one_process_that_cannot_be_read_makes_every_job_unknown() {
    let (tree, stepd) = (SlurmTree::new(), fake::stepd(1));
    tree.plant(1);
    sh(&format!("mount --bind /dev/null /proc/{}/status", stepd.pid()));
    assert_eq!(Steward::new("").json("clean --grace 0s").states(), ["1 unknown"]);
}

#[test]
fn a_job_that_cannot_be_read_whole_is_unknown() {
    let tree = SlurmTree::new();
    let hidden = make(tree.plant(1)[0].join("hidden"));
    sh(&format!("mount -t tmpfs none {hidden:?}"));
    let (before, report) = (picture(&tree.bases), Steward::new("").json("clean --grace 0s"));
    let after = picture(&tree.bases);
    sh(&format!("umount {hidden:?}"));
    assert_eq!(
        (report.states(), report.findings(), after),
        (vec!["1 unknown".into()], vec![], before)
    );
}

/// A job is first tried against the paths of the one before, and a tmpfs has a leaf's two links.
#[test]
fn a_mount_is_not_taken_for_the_cgroup_that_a_job_of_the_same_shape_has() {
    let tree = SlurmTree::new();
    let steps = Vec::from_iter((10..20).map(|job| tree.plant(job).remove(0)));
    let hidden = || steps.iter().step_by(2);
    hidden().for_each(|step| drop(sh(&format!("mount -t tmpfs none {step:?}"))));
    let report = Steward::new("").json("scan");
    hidden().for_each(|step| drop(sh(&format!("umount {step:?}"))));
    assert_eq!(report.findings(), [11, 13, 15, 17, 19].map(|job| format!("leaked {job}?")));
}

#[test]
fn a_starter_with_no_slot_makes_every_free_slot_unknown() {
    let base = make(mount("freezer").join("htcondor"));
    make(base.join("condor_x_slot1_1@n1"));
    make(base.join("_x_slot1_2@n1.slice/_x_slot1_2@n1.scope"));
    make(base.join("_x_slot1_2@n1/sshd.slice/sshd.scope"));
    let steward = Steward::new("grace = '0s'");
    let (_busy, vague) = (fake::starter("-f -a slot1_1 host"), fake::starter("-f -a 12.0 host"));
    assert_eq!(steward.json("scan").states(), ["slot1_1 running", "slot1_2 unknown"]);
    drop(vague);
    assert_eq!(steward.json("clean").states(), ["slot1_1 running"]);
    assert_eq!(picture(std::slice::from_ref(&base)).len(), 2);
    destroy(&base);
}

#[test]
fn renamed_slots_and_a_local_universe_starter_leave_no_slot_unknown() {
    let base = make(mount("freezer").join("htcondor"));
    for slot in ["big_gpu1_1", "big_gpu1_2", "slot2_1"] {
        make(base.join(format!("condor_x_{slot}@n1")));
    }
    let _starters = ["-f -a big_gpu1_1 host", "-f -job-cluster 3 -job-proc 0"].map(fake::starter);
    let states = Steward::new("grace = '0s'").json("scan").states();
    destroy(&base);
    assert_eq!(states, ["gpu1_1 running", "gpu1_2 ended", "slot2_1 ended"]);
}

#[test]
fn a_sluid_directory_is_matched_through_its_stepd() {
    let scope = make(mount("freezer").join("hpc.slice/slurmstepd.scope"));
    let seat = make(scope.join("s8FXKTA79XAR00/step_0/slurm"));
    make(scope.join("s8FXKTA79XAR01/step_0/slurm"));
    let (steward, stepd) = (Steward::new("grace = '0s'"), fake::stepd(7));
    assert_eq!(
        steward.json("scan").states(),
        ["s8FXKTA79XAR00 unknown", "s8FXKTA79XAR01 unknown", "7 running"]
    );
    attach(&seat, stepd.pid());
    assert_eq!(steward.json("scan").states(), ["7 running", "s8FXKTA79XAR01 ended"]);
    assert_eq!(steward.json("clean").states(), ["7 running"]);
    destroy(scope.parent().unwrap());
}

#[test]
fn a_layout_that_a_user_built_is_left_alone() {
    let home = make(mount("freezer").join("user.slice"));
    let user = home.display();
    sh(&format!(
        "chown alice {user} && su alice -c 'mkdir -p {user}/slurm/uid_1/job_1 {user}/_x_slot1@h'"
    ));
    assert_eq!(Steward::new("").json("clean --grace 0s").list("actions").len(), 0);
    assert_eq!(picture(std::slice::from_ref(&home)).len(), 5);
    destroy(&home);
}
