//! Dying memory cgroups are named, counted and drained.

mod running_jobs;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use cgsteward_tests::cgroup::{SlurmTree, attach, destroy, is_v1, make, mount};
use cgsteward_tests::fake::{self, Running};
use cgsteward_tests::kernel::{Need, lacks};
use cgsteward_tests::steward::{Report, Steward, text};
use cgsteward_tests::{read, sh, wait_for, wait_until, write};
use serde_json::Value;

use super::epilog::{EPILOG, call, caller};

const FILE_BYTES: u64 = 64 << 10;

/// A Slurm tree whose dying cgroups are all this test's own.
struct Node {
    tree: SlurmTree,
    memory: PathBuf,
}

impl Node {
    fn new() -> Self {
        let tree = SlurmTree::new();
        sh("rm -rf /var/tmp/job.* /dev/shm/job.*; sync; echo 3 >/proc/sys/vm/drop_caches");
        Self { memory: tree.bases.last().unwrap().clone(), tree }
    }

    fn job(&self, id: u32) -> PathBuf {
        make(self.tree.job(id).pop().unwrap())
    }

    /// Each job writes a file in `dir`. Returns their cgroups.
    fn write_files(&self, ids: std::ops::Range<u32>, dir: &str, bytes: u64) -> Vec<PathBuf> {
        let run = |id| {
            let cgroup = self.job(id);
            append(&cgroup, &format!("{dir}/job.{id}"), bytes);
            cgroup
        };
        let cgroups = ids.map(run).collect();
        sh("sync");
        cgroups
    }

    fn end_jobs(&self, ids: std::ops::Range<u32>, dir: &str, bytes: u64) {
        self.write_files(ids, dir, bytes).iter().for_each(|cgroup| destroy(cgroup));
    }

    /// A running job with 40 MiB of cache, which is charged to a cgroup below its own.
    fn busy_job(&self) -> ([Running; 2], PathBuf) {
        let (stepd, task) = (fake::stepd(999), fake::task());
        if !is_v1() {
            write(self.job(999).join("cgroup.subtree_control"), "+memory");
        }
        let step = self.tree.plant_with(999, task.pid()).pop().unwrap();
        append(&step, "/var/tmp/job.999", 40 << 20);
        sh("sync");
        ([stepd, task], step)
    }
}

/// The new pages are charged to the cgroup.
fn append(cgroup: &Path, file: &str, bytes: u64) {
    let part = format!("write {} {file} {bytes}", cgroup.display());
    assert!(Command::new(fake::program("task")).env("ACT", part).status().unwrap().success());
}

fn cache(cgroup: &Path) -> u64 {
    let key = if is_v1() { "cache " } else { "file " };
    let stat = read(cgroup.join("memory.stat"));
    stat.lines().find_map(|line| line.strip_prefix(key)?.parse().ok()).unwrap()
}

fn of_jobs(report: &Report, ids: std::ops::Range<u32>) -> Vec<&Value> {
    let wanted = |entry: &&Value| text(&entry["job"]).parse().is_ok_and(|id| ids.contains(&id));
    report.list("cgroups").iter().filter(wanted).collect()
}

fn dying_jobs(steward: &Steward, ids: std::ops::Range<u32>) -> usize {
    of_jobs(&steward.json("dying"), ids).len()
}

#[test]
fn earlier_jobs_are_named_and_those_that_cache_pins_are_drained() {
    if lacks(&[Need::PagesThatPin, Need::KernelReclaim]) {
        return;
    }
    let node = Node::new();
    node.end_jobs(100..200, "/var/tmp", FILE_BYTES);
    node.end_jobs(200..210, "/dev/shm", FILE_BYTES);
    let steward = Steward::new("memory.warn_dying = 100");
    let report = wait_for("the counts to agree", || {
        Some(steward.json("dying")).filter(|report| {
            report.0["count"] == report.0["kernel_count"] && report.0["partial"] == false
        })
    });
    for (ids, cause, share) in
        [(100..200, "cache", "file_bytes"), (200..210, "tmpfs", "tmpfs_bytes")]
    {
        let entries = of_jobs(&report, ids.clone());
        assert_eq!(entries.len(), ids.len());
        for entry in entries {
            assert_eq!(
                (text(&entry["scheduler"]), text(&entry["cause"])),
                ("slurm", cause),
                "{entry}"
            );
            let bytes = ["pinned_bytes", share].map(|name| entry[name].as_u64().unwrap());
            assert!(
                bytes.iter().all(|bytes| (FILE_BYTES..8 * FILE_BYTES).contains(bytes)),
                "{entry}"
            );
        }
    }
    let table = steward.text("dying");
    assert!(table.contains("10 held by tmpfs files"), "{table}");
    assert_eq!(steward.json("scan").findings(), ["kmem_pressure"]);

    let daemon = steward.daemon("");
    wait_until("a census", || daemon.metrics().contains_key("memcg_live"));
    assert!(daemon.metric("memcg_dying{owner='slurm'}") >= 110.0);
    assert!(daemon.metric("memcg_dying_pinned_bytes{owner='slurm'}") >= (110 * FILE_BYTES) as f64);
    assert!(daemon.metric("kmem_bytes{type='slab'}") > daemon.metric("kmem_bytes{type='jobs'}"));
    assert_eq!(
        (daemon.metric("memcg_limit"), daemon.metric("findings{kind='kmem_pressure'}")),
        (65535.0, 1.0)
    );
    daemon.wait_for_metric("repairs_total{action='reclaim',result='dry_run'}", 1);
    drop(daemon);

    assert!(steward.text("reclaim --dry-run").starts_with("would reclaim in"));
    assert_eq!((dying_jobs(&steward, 100..200), steward.audit()), (100, vec![]));
    let output = steward.run("reclaim");
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() && said.contains("10 held by tmpfs files"), "{said}");
    let total = said.lines().find_map(|line| line.strip_prefix("after:  ")).unwrap();
    assert!(said.matches(total).count() == 1 && !said.contains("`cgsteward reclaim`"), "{said}");
    let left = dying_jobs(&steward, 100..200);
    println!("reclaim on an idle parent left {left} of 100");
    assert!(left <= 10);
    assert_eq!(sh("cat /dev/shm/job.* /var/tmp/job.* | wc -c"), (110 * FILE_BYTES).to_string());
}

#[test]
fn an_epilog_drains_a_clean_jobs_cache_and_prints_nothing() {
    if lacks(&[Need::PagesThatPin, Need::KernelReclaim]) {
        return;
    }
    let node = Node::new();
    // The daemon never has enough dying cgroups to reclaim by itself.
    let steward = Steward::new("memory.reclaim_above = 60000");
    let _daemon = steward.daemon("--enforce reclaim");
    node.end_jobs(1..2, "/var/tmp", 4 << 20);
    // The kernel takes a cgroup offline some time after its rmdir.
    wait_until("its cgroup to be dying", || {
        let has_cache = |entry: &&Value| entry["file_bytes"].as_u64() >= Some(1 << 20);
        of_jobs(&steward.json("dying"), 1..2).iter().any(has_cache)
    });
    let said = call(&mut caller(&steward, "slurmd", EPILOG, "--timeout 10m --strict"));
    assert_eq!(said, (true, String::new()));
    assert!(steward.audited("action", "reclaim") > 0, "{:?}", steward.audit());
}

#[test]
fn a_removed_cgroup_is_said_to_pin_its_files_only_where_it_does() {
    let (node, steward) = (Node::new(), Steward::new(""));
    let job = node.write_files(1..2, "/var/tmp", 12 << 20).remove(0);
    // A process that has not been waited for keeps its cgroup on every kernel.
    let zombie = fake::task();
    attach(&job, zombie.pid());
    destroy(&job);
    let report = wait_for("it to be dying", || {
        Some(steward.json("dying")).filter(|report| !of_jobs(report, 1..2).is_empty())
    });
    let entry = of_jobs(&report, 1..2)[0];
    let mebibytes = ["pinned_bytes", "file_bytes", "kernel_bytes"]
        .map(|name| entry[name].as_u64().unwrap() >> 20);
    let (expected, pins) = match Need::PagesThatPin.is_met() {
        true => (([12, 12, 0], "cache"), true),
        false => (([0; 3], "reference"), false),
    };
    assert_eq!((mebibytes, text(&entry["cause"])), expected, "{entry}");
    assert_eq!(
        steward.text("dying").contains("hands a removed cgroup's pages to its parent"),
        !pins
    );
}

#[test]
fn a_leak_that_is_reclaimed_first_leaves_nothing_dying() {
    if lacks(&[Need::KernelReclaim]) {
        return;
    }
    let node = Node::new();
    node.write_files(300..350, "/var/tmp", FILE_BYTES);
    let steward = Steward::new("");
    steward.text("clean --reclaim --grace 0s");
    assert!(!node.tree.has(300));
    wait_until("them to be released", || dying_jobs(&steward, 300..350) <= 5);
}

#[test]
fn a_services_subtree_is_reclaimed_only_when_it_is_named() {
    if lacks(&[Need::PagesThatPin, Need::KernelReclaim]) {
        return;
    }
    let (node, steward) = (Node::new(), Steward::new(""));
    let slice = make(mount("memory").join("cron.slice"));
    if !is_v1() {
        write(slice.join("cgroup.subtree_control"), "+memory");
    }
    let each = format!(
        "mkdir $i && (echo 0 >$i/cgroup.procs; head -c {FILE_BYTES} /dev/zero >/var/tmp/job.$i) && rmdir $i"
    );
    sh(&format!("cd {slice:?}; for i in $(seq 30); do {each}; done; sync"));
    let owned = || {
        steward
            .json("dying")
            .list("cgroups")
            .iter()
            .filter(|entry| entry["owner"] == "cron.slice")
            .count()
    };
    assert!(steward.text("reclaim").contains("`cgsteward reclaim --subtree /cron.slice`"));
    assert_eq!(owned(), 30);
    steward.text(&format!("reclaim --subtree {}", slice.display()));
    assert!(owned() <= 5);
    destroy(&slice);
    drop(node);
}

#[test]
fn with_no_census_the_kernels_count_is_given_with_the_reason() {
    if lacks(&[Need::PagesThatPin]) {
        return;
    }
    let node = Node::new();
    node.end_jobs(400..405, "/dev/shm", FILE_BYTES);
    let report = Steward::new("ebpf.enabled = false").json("dying");
    assert!(report.0["count"].as_u64() >= Some(5) && report.list("cgroups").is_empty());
    assert_eq!(report.0["note"], "eBPF is switched off");
    let doctor = Steward::new("ebpf.enabled = false").json("doctor");
    assert_eq!(doctor.feature("reclaim"), (false, "it needs eBPF: see the probes check"));
}

#[test]
fn a_launch_during_a_reclaim_succeeds_and_ends_it() {
    if lacks(&[Need::PagesThatPin, Need::KernelReclaim]) {
        return;
    }
    let (node, steward) = (Node::new(), Steward::new(""));
    node.end_jobs(500..504, "/var/tmp", 120 << 20);

    let (stepd, task) = (fake::stepd(9), fake::task());
    let mut reclaim = steward.start("reclaim");
    let file = if is_v1() { "memory.usage_in_bytes" } else { "memory.current" };
    let charged = || read(node.memory.join(file)).parse::<u64>().unwrap();
    let (full, started) = (charged(), Instant::now());
    while charged() > full - (2 << 20) {
        assert!(started.elapsed() < Duration::from_mins(2));
    }

    let launch = |id| {
        let started = Instant::now();
        let lock =
            std::fs::File::open(if is_v1() { mount("memory") } else { node.tree.lock() }).unwrap();
        lock.lock().unwrap();
        let step = make(node.job(id).join("step_0"));
        drop(lock);
        attach(&step, task.pid());
        started.elapsed()
    };
    let during = launch(9);
    println!("a launch took {during:?} during the reclaim");
    assert!(reclaim.0.wait().unwrap().success());
    let stopped = steward.audited("reason", "it stopped early: a job came or went below it");
    assert_eq!(stopped, 1, "{:?}", steward.audit());
    println!("and {:?} after it", launch(10));
    drop(stepd);
}

#[test]
fn the_census_ends_under_churn_and_invents_nothing() {
    if lacks(&[Need::PagesThatPin]) {
        return;
    }
    let (node, steward) = (Node::new(), Steward::new(""));
    node.end_jobs(600..800, "/dev/shm", 4096);
    let parent = node.job(1).parent().unwrap().to_owned();
    let stop = std::sync::atomic::AtomicBool::new(false);
    let reports = std::thread::scope(|scope| {
        scope.spawn(|| {
            for round in (0..).take_while(|_| !stop.load(std::sync::atomic::Ordering::Relaxed)) {
                let dirs: Vec<_> =
                    (0..300).map(|n| make(parent.join(format!("churn_{round}_{n}")))).collect();
                dirs.iter().for_each(|dir| std::fs::remove_dir(dir).unwrap());
            }
        });
        let reports: Vec<_> = (0..3).map(|_| steward.run("dying --json")).collect();
        stop.store(true, std::sync::atomic::Ordering::Relaxed);
        reports
    });
    for output in reports {
        let report = Report(serde_json::from_slice(&output.stdout).unwrap());
        assert_eq!(of_jobs(&report, 600..800).len(), 200);
        let paths: Vec<_> =
            report.list("cgroups").iter().map(|entry| text(&entry["path"])).collect();
        let ours = parent.strip_prefix(mount("memory")).unwrap();
        let mut churned: Vec<_> = paths.iter().filter(|path| path.contains("churn")).collect();
        for path in &churned {
            let numbers = path
                .strip_prefix(&format!("/{}/churn_", ours.display()))
                .unwrap()
                .split_once('_')
                .unwrap();
            assert!(
                numbers.0.parse::<u32>().is_ok() && numbers.1.parse::<u32>().unwrap() < 300,
                "{path}"
            );
        }
        let reported = churned.len();
        churned.sort();
        churned.dedup();
        assert_eq!(churned.len(), reported);
    }
}

mod slow {
    use super::*;

    #[test]
    fn a_reclaim_clears_the_finding_while_the_census_is_backing_off() {
        if lacks(&[Need::PagesThatPin, Need::KernelReclaim]) {
            return;
        }
        let node = Node::new();
        node.end_jobs(10_000..12_000, "/var/tmp", 4096);
        let steward = Steward::new("memory = { interval = '100ms', warn_dying = 1000 }");
        let daemon = steward.daemon("");
        daemon.wait_for_finding("kmem_pressure", "", "memory cgroups are dying");
        wait_until("the back-off", || daemon.metric("census_cpu_seconds_total") > 5.0);
        steward.text("reclaim");
        wait_until("the finding to go", || steward.check().starts_with("OK"));
        wait_until("the owners to follow", || daemon.metric("memcg_dying{") < 1000.0);
        assert!(daemon.metric("census_age_seconds") < 180.0);
    }

    #[test]
    fn case_b_is_foreseen_counted_and_cured_without_a_reboot() {
        let (node, steward) = (Node::new(), Steward::new("grace = '1h'"));
        let daemon = steward.daemon("");
        let plant = |job: u32| {
            (0..100).try_for_each(|step| {
                std::fs::create_dir(node.job(job).join(format!("step_{step}")))
            })
        };
        let (mut warned_at, mut job) = (None, 0);
        let error = loop {
            job += 1;
            let top = node.tree.job(job).pop().unwrap();
            let made = std::fs::create_dir_all(&top).and_then(|()| match is_v1() {
                true => Ok(()),
                false => std::fs::write(top.join("cgroup.subtree_control"), "+memory"),
            });
            if let Err(error) = made.and_then(|()| plant(job)) {
                break error;
            }
            warned_at = warned_at
                .or((daemon.metric("findings{kind='kmem_pressure'}") > 0.0).then_some(job * 101));
        };
        assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
        println!("warned at about {} cgroups; ENOSPC at about {}", warned_at.unwrap(), job * 101);
        assert!(warned_at < Some(55_000));
        daemon.wait_for_metric("mkdir_failures_total{errno='ENOSPC'}", 1);
        daemon.wait_for_finding("kmem_pressure", "", "failed with ENOSPC");

        steward.text("clean --grace 0s");
        assert!(!node.tree.has(1));
        let task = fake::task();
        node.tree.plant_with(job + 1, task.pid());
        wait_until("the ids to be counted free", || daemon.metric("memcg_live") < 100.0);
    }
}
