//! What is removed, what stays, and what is recorded.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use cgsteward_tests::cgroup::{SlurmTree, attach, destroy, directories, make, picture};
use cgsteward_tests::fault::{Calls, Trap, after};
use cgsteward_tests::kernel::{Need, lacks};
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{fake, pids_of, read, sh, signal, wait_until};
use rustix::fs::{Mode, OFlags, mkdirat, openat};
use rustix::process::Signal;

#[test]
fn a_dry_run_changes_nothing_and_a_real_one_is_audited_first() {
    let tree = SlurmTree::new();
    let permanent = picture(&tree.bases);
    tree.plant(8);
    let (steward, before) = (Steward::new("grace = '0s'"), picture(&tree.bases));
    assert!(steward.text("clean --dry-run").starts_with("would remove slurm job 8: no slurmstepd"));
    assert_eq!((picture(&tree.bases), steward.audit()), (before.clone(), vec![]));

    let unaudited = steward.run("clean --audit-log /dev/full");
    assert_eq!((unaudited.status.code(), picture(&tree.bases)), (Some(1), before));

    steward.text("clean");
    assert_eq!(picture(&tree.bases), permanent);
    let [intent, result] = &steward.audit()[..] else { panic!("{:?}", steward.audit()) };
    assert_eq!(
        (&intent["schema"], text(&intent["phase"]), text(&intent["job"])),
        (&1.into(), "intent", "8")
    );
    assert_eq!(intent["cgroups"].as_array().unwrap().len(), tree.bases.len());
    assert_eq!((text(&result["action"]), text(&result["result"])), ("remove", "done"));
}

#[test]
fn whatever_a_user_built_below_a_job_goes_with_it() {
    let tree = SlurmTree::new();
    let (_stepd, step) = (fake::stepd(2), tree.plant(1).remove(0));
    tree.plant(2);
    make(step.join("slurmstepd.scope/job_2/\x1b[2J"));
    let mut dir = File::open(&step).unwrap().into();
    for _ in 0..300 {
        let dir: &mut std::os::fd::OwnedFd = &mut dir;
        mkdirat(&*dir, "deeper-than-any-path-can-go", Mode::RWXU).unwrap();
        *dir =
            openat(&*dir, "deeper-than-any-path-can-go", OFlags::DIRECTORY, Mode::empty()).unwrap();
    }
    assert_eq!(Steward::new("").json("clean --grace 0s").states(), ["2 running"]);
    assert!(!tree.has(1));
}

#[test]
fn results_are_written_as_they_come_and_a_sigterm_leaves_no_intent_without_one() {
    if lacks(&[Need::SeccompNotifications]) {
        return;
    }
    for command in ["clean", "daemon --no-ebpf --enforce remove --web.listen-address 127.0.0.1:0"] {
        let (tree, steward) = (SlurmTree::new(), Steward::new("grace = '0s'"));
        (1..=100).for_each(|job| drop(make(&tree.job(job)[0])));
        let audit = steward.file("audit");
        // This rmdir takes longer than a stop would wait for a mere task.
        let terminate = move || {
            pids_of("cgsteward --config").into_iter().for_each(|pid| signal(pid, Signal::TERM));
            std::thread::sleep(Duration::from_secs(4));
            read(audit).matches(r#""phase":"result""#).count()
        };
        let (mut process, early) =
            Trap::interrupt_when(Calls::Rmdir, after(70), || steward.start(command), terminate);
        let status = process.0.wait().unwrap();
        assert!(if command == "clean" { status.signal() == Some(15) } else { status.success() });
        let [intents, results] = ["intent", "result"].map(|phase| steward.audited("phase", phase));
        assert!(early > 0 && intents == results, "{command}: {early} {intents} {results}");
        let gone = (1..=100).filter(|&job| !tree.has(job)).count();
        assert!(gone < 100 && steward.audited("result", "done") == gone);
    }
}

#[test]
fn a_job_that_changes_after_the_decision_is_spared() {
    let tree = SlurmTree::new();
    (1..=6).for_each(|job| drop(tree.plant(job)));
    make(tree.job(2)[0].join("step_1"));
    let steward = Steward::new("");
    let stall = super::Stall::at_audit(&steward, "clean --grace 0s");

    let (_stepd, task) = (fake::stepd(1), fake::task());
    tree.plant_with(2, task.pid());
    make(tree.job(3)[0].join("step_1"));
    tree.job(4).iter().for_each(|job| destroy(job));
    tree.plant(4);
    let _doubtful = fake::impostor("task", "slurmstepd: [5.0]", 0);
    let results = stall.release(6);
    let reasons =
        ["is alive", "has a process", "has a new cgroup", "was made anew", "looks like its", ""];
    for (result, reason) in results.iter().zip(reasons) {
        assert!(text(&result["reason"]).contains(reason), "{result}");
        assert_eq!(result["result"], if reason.is_empty() { "done" } else { "refused" });
    }
    assert!(tree.has(1) && tree.job(2)[0].join("step_1").exists());
}

#[test]
fn a_step_made_anew_between_the_two_looks_starts_the_grace_period_again() {
    replace_between_the_two_looks(|tree| tree.plant(1).remove(0));
}

/// With nothing below it, only its own id shows that it is another.
#[test]
fn a_job_made_anew_between_the_two_looks_starts_the_grace_period_again() {
    replace_between_the_two_looks(|tree| make(&tree.job(1)[0]));
}

/// `plant` makes job 1, and gives the cgroup to replace.
fn replace_between_the_two_looks(plant: fn(&SlurmTree) -> PathBuf) {
    if lacks(&[Need::SeccompNotifications]) {
        return;
    }
    let (tree, steward) = (SlurmTree::new(), Steward::new("grace = '1s'"));
    let (cgroup, log) = (plant(&tree), steward.file("log"));
    let stderr = File::create(&log).unwrap();
    let clean = || steward.command("clean").stderr(stderr).output().unwrap();
    let has_looked = move || read(&log).contains("checking again");
    let launch = move || {
        std::fs::remove_dir(&cgroup).and_then(|()| std::fs::create_dir(&cgroup)).unwrap();
        Instant::now()
    };
    let (output, launched) = Trap::interrupt_when(Calls::Open, has_looked, clean, launch);
    assert!(output.status.success() && !tree.has(1), "{output:?}");
    let (audit, refusals) = (steward.audit(), steward.audited("result", "refused"));
    assert_eq!(refusals, 0, "{audit:?}");
    assert!(launched.elapsed() >= Duration::from_secs(1));
}

/// With no grace period the first look is the only one, and on v2 it has listed each job's cgroups.
#[test]
fn a_listed_tree_that_changes_after_the_decision_is_spared() {
    let tree = SlurmTree::new();
    let steps = Vec::from_iter((1..=4).map(|job| make(tree.plant(job)[0].join("user"))));
    let steward = Steward::new("");
    let stall = super::Stall::at_audit(&steward, "clean --grace 0s");

    std::fs::remove_dir(&steps[0]).and_then(|()| std::fs::create_dir(&steps[0])).unwrap();
    make(steps[1].join("task_0"));
    make(steps[2].with_file_name("slurm"));
    let results = stall.release(4);
    for result in &results[..3] {
        assert!(text(&result["reason"]).contains("has a new cgroup"), "{result}");
    }
    assert_eq!(results[3]["result"], "done");
}

#[test]
fn a_job_that_is_made_anew_during_its_removal_is_looked_at_again() {
    if lacks(&[Need::SeccompNotifications]) {
        return;
    }
    let (tree, steward, task) = (SlurmTree::new(), Steward::new("grace = '0s'"), fake::task());
    tree.plant(1);
    let (top, pid) = (tree.job(1).remove(0), task.pid());
    tree.job(1).iter().skip(1).for_each(|other| destroy(other));
    let replace = move || {
        destroy(&top);
        attach(&make(top), pid);
    };
    let (report, ()) = Trap::interrupt(Calls::Rmdir, || steward.json("clean"), replace);
    assert_eq!(report.findings(), ["stray 1"]);
}

/// Each is first tried against the paths of the one before.
#[test]
fn jobs_of_like_and_unlike_shapes_are_counted_right_and_go_whole() {
    let tree = SlurmTree::new();
    let long = vec!["x".repeat(250); 6].join("/");
    let shapes = ["a/b", "a/b", "a/b/c", "a/b", "a/b d", "a/c", "a b", "a", "", &long];
    // The kernel lists the jobs in an order of its own, so many pairs come up.
    let jobs = Vec::from_iter((1..).zip(shapes.iter().cycle().take(5 * shapes.len())));
    for (job, shape) in &jobs {
        let top = &tree.job(*job)[0];
        shape.split(' ').for_each(|path| drop(make(top.join(path))));
    }
    let expected =
        Vec::from_iter(jobs.iter().map(|(job, _)| directories(&tree.job(*job)[0]).len()));
    let steward = Steward::new("grace = '1s'");
    steward.text("clean");
    let intents = steward.audit().into_iter().filter(|record| record["phase"] == "intent");
    let counted = |intent: serde_json::Value| {
        text(&intent["evidence"]).split(' ').nth_back(1).unwrap().parse::<usize>().unwrap()
    };
    assert_eq!(Vec::from_iter(intents.map(counted)), expected);
    assert!(!jobs.iter().any(|(job, _)| tree.has(*job)));
}

#[test]
fn trees_of_any_width_go_whole() {
    let tree = SlurmTree::new();
    for (job, width) in [(1, 30), (2, 31), (3, 32), (4, 1100)] {
        let step = tree.plant(job).remove(0);
        (0..width).for_each(|child| drop(make(step.join(format!("c{child}")))));
    }
    let steward = Steward::new("grace = '1s'");
    assert!(steward.json("clean").states().is_empty());
    assert!(!(1..=4).any(|job| tree.has(job)) && steward.audited("result", "done") >= 4);
}

mod v1 {
    use super::*;

    /// A freezer hierarchy at /cgroup, and a release agent that was never set.
    #[test]
    fn case_a_is_found_counted_and_removed() {
        let tree = SlurmTree::new();
        let base = &tree.bases[0];
        assert_eq!(
            sh(
                "echo 1 >/cgroup/freezer/slurm/notify_on_release; cat /cgroup/freezer/release_agent"
            ),
            ""
        );
        (1..=400).for_each(|job| {
            drop(make(base.join(format!("uid_{}/job_{job}/step_0", 1419 + job % 3))))
        });
        make(base.join("uid_7"));
        let (_stepd, task) = (fake::stepd(999), fake::task());
        tree.plant_with(999, task.pid());
        let (steward, before) = (Steward::new("grace = '2s'"), picture(&tree.bases));

        let daemon = steward.daemon("");
        daemon.wait_for_metric("findings{kind='leaked'}", 400);
        assert_eq!(daemon.metric("leaked_cgroups{hierarchy='freezer',scheduler='slurm'}"), 800.0);
        daemon.wait_for_metric("repairs_total{action='remove',result='dry_run'}", 400);
        assert_eq!(steward.json("scan").findings()[0], "leaked 1");
        assert_eq!(picture(&tree.bases), before);
        drop(daemon);

        let daemon = steward.daemon("--enforce remove");
        daemon.wait_for_metric("repairs_total{action='remove',result='done'}", 400);
        wait_until("all but the live job's to go", || directories(base).len() == 4);
        let all = u32::try_from(directories(&tree.lock()).len()).unwrap();
        daemon.wait_for_metric("cgroups{hierarchy='freezer'}", all);
        daemon.wait_for_metric("leaked_cgroups", 0);
        assert_eq!(directories(base).last(), Some(&tree.job(999)[0].join("step_0")));
    }
}

mod v2 {
    use super::*;

    #[test]
    fn a_threaded_subtree_is_read_and_removed() {
        let tree = SlurmTree::new();
        let task = fake::task();
        let threads = make(tree.plant_with(1, task.pid())[0].join("threads"));
        sh(&format!(
            "cd {threads:?} && echo threaded >cgroup.type && echo {} >cgroup.threads",
            task.pid()
        ));
        let steward = Steward::new("grace = '0s'");
        assert_eq!(steward.json("clean").findings(), ["stray 1"]);
        drop(task);
        assert!(steward.json("clean").states().is_empty());
    }
}
