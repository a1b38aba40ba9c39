//! Hostile users, exhausted resources, and a machine that changes under the daemon.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use cgsteward_tests::cgroup::{SlurmTree, attach, destroy, make, mount};
use cgsteward_tests::fake::{self, ALICE, Running};
use cgsteward_tests::fault::{Calls, Trap};
use cgsteward_tests::kernel::{Need, lacks};
use cgsteward_tests::steward::{Steward, json_lines};
use cgsteward_tests::{FrozenDisk, is_alive, read, sh, wait_until};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use super::{wedge, wedgeable};

fn limit_files(pid: u32, files: u64) {
    let limit = Rlimit { current: Some(files), maximum: Some(4096) };
    prlimit(Pid::from_raw(pid.cast_signed()), Resource::Nofile, limit).unwrap();
}

/// The job's user fills it, and goes on churning it after the job has ended.
fn a_hoard_delays_no_other_leak(children: u32) {
    let (tree, stepd) = (SlurmTree::new(), fake::stepd(1));
    let step = tree.plant(1).remove(0);
    sh(&format!("chown alice {step:?}"));
    let (steward, watcher) = (Steward::new("grace = '1s'"), Steward::new(""));
    let daemon = steward.daemon("--enforce remove");
    wait_until("the census", || daemon.metrics().contains_key("memcg_live"));
    let (before, events) = (daemon.resident_kibibytes(), watcher.start("events"));
    wait_until("the probes", || watcher.log().contains("watching"));

    let mut hoard = Command::new(fake::program("\x1b[2J\rhoard"));
    hoard.env("ACT", format!("hoard {} {children}", step.display())).uid(ALICE);
    let mut hoarder = Running::start(hoard.stdout(std::process::Stdio::piped()));
    wait_until("some events", || read(watcher.file("out")).contains("reboot"));
    drop(events);
    hoarder.0.stdout.as_mut().unwrap().read_exact(&mut [0; 4]).unwrap();
    attach(&step, hoarder.pid());
    drop(stepd);
    daemon.wait_for_metric("findings{kind='stray'}", 1);

    let began = Instant::now();
    for job in 2..12 {
        tree.plant(job);
        wait_until("the other leak to go", || !tree.has(job));
    }
    let (took, grown) = (began.elapsed(), daemon.resident_kibibytes().saturating_sub(before));
    println!("beside {children} cgroups: 10 leaks in {took:.0?}, and {grown} KiB more");
    assert!(grown < 32 << 10 && is_alive(hoarder.pid()));
    let page = daemon.get("/metrics").replace('\r', "");
    let quoting = [read(watcher.file("out")), steward.log(), steward.text("scan")];
    assert!(quoting.iter().all(|output| output.contains(r"\x1b[2J\r")));
    for output in quoting.into_iter().chain([page]) {
        assert!(!output.contains(|c: char| c.is_control() && c != '\n' || c == '\u{fffd}'));
    }

    drop(hoarder);
    let mut left = f64::MAX;
    while tree.has(1) {
        wait_until("the hoard to shrink", || !tree.has(1) || daemon.metric("cgroups") < left);
        left = daemon.metric("cgroups");
    }
}

#[test]
fn three_thousand_children_with_hostile_names_delay_no_other_leak() {
    a_hoard_delays_no_other_leak(3000);
}

/// The first rmdir is held up for longer than a turn, as if the job were huge.
#[test]
fn a_removal_that_takes_long_gives_way_to_other_leaks() {
    if lacks(&[Need::SeccompNotifications]) {
        return;
    }
    let (tree, steward) = (SlurmTree::new(), Steward::new("grace = '0s'"));
    let (step, other) = (tree.plant(1).remove(0), mount("freezer").join("_x_slot1@h"));
    (0..20).for_each(|child| drop(make(step.join(child.to_string()))));
    let began = Instant::now();
    let hold_up = move || {
        let turn = Duration::from_secs(2).max(began.elapsed() * 4);
        make(other);
        sleep(turn);
    };
    let start = || steward.start("daemon --enforce remove --web.listen-address 127.0.0.1:0");
    let _daemon = Trap::interrupt(Calls::Rmdir, start, hold_up);
    wait_until("both to go", || steward.audited("result", "done") == 2);
    let results = steward.audit().into_iter().filter(|record| record["phase"] == "result");
    let results: Vec<_> = results.map(|one| format!("{} {}", one["job"], one["result"])).collect();
    assert_eq!(results[..2], [r#""1" "busy""#, r#""slot1" "done""#]);
}

#[test]
fn with_the_audit_logs_disk_full_nothing_is_done_and_a_metric_says_so() {
    let (tree, task) = (SlurmTree::new(), fake::task());
    sh("mkdir -p /tmp/small && mount -t tmpfs -o size=64k none /tmp/small");
    let steward = Steward::new(&fake::squeue("true"));
    let daemon = steward.daemon("--enforce remove,kill --grace 1s --audit-log /tmp/small/audit");
    sh("! cat /dev/zero >/tmp/small/filler");
    tree.plant(1);
    tree.plant_with(2, task.pid());
    daemon.wait_for_finding("leaked", 1, "cannot write the audit log");
    daemon.wait_for_finding("stray", 2, "cannot write the audit log");
    assert!(daemon.metric("audit_failures_total") >= 2.0 && tree.has(1) && is_alive(task.pid()));

    sh("rm /tmp/small/filler");
    daemon.wait_for_metric("repairs_total{action='remove',result='done'}", 2);
    let records = json_lines(&format!("{}\n", read("/tmp/small/audit")));
    let phase = |phase: &str| records.iter().filter(|record| record["phase"] == phase).count();
    assert!(phase("intent") >= 3 && phase("intent") == phase("result"));
    drop(daemon);
    sh("umount /tmp/small");
}

#[test]
fn running_out_of_files_harms_no_job_and_loses_none() {
    if lacks(&[Need::SeccompNotifications]) {
        return;
    }
    let (tree, task, _stepds) = (SlurmTree::new(), fake::task(), [1, 2].map(fake::stepd));
    tree.plant(1);
    tree.plant_with(2, task.pid());
    let steward = Steward::new(&fake::squeue("true"));
    let opens = Trap::new(Calls::Open);
    let daemon = opens.around(|| steward.daemon("--enforce remove,kill --grace 0s"));
    let pid = daemon.process.pid();
    let open: u32 = sh(&format!("ls /proc/{pid}/fd | wc -l")).parse().unwrap();

    // Each limit makes a look fail at another step. Job 3 comes while no file can be opened.
    for (job, files) in (3..).zip([3].into_iter().chain(open - 1..open + 5)) {
        limit_files(pid, files.into());
        tree.plant(job);
        opens.arm(20, || false);
        wait_until("it to try its files", || opens.has_struck() || !tree.has(job));
        assert!(files > 3 || tree.has(job));
        limit_files(pid, 4096);
        wait_until("the leak to go", || !tree.has(job));
    }
    daemon.wait_for_metric("jobs{scheduler='slurm',state='running'}", 2);
    assert!(tree.has(1) && is_alive(task.pid()));
}

#[test]
fn a_root_process_whose_title_cannot_be_read_stalls_nothing() {
    let (tree, steward) = (SlurmTree::new(), Steward::new("grace = '0s'"));
    let [mut backup, mut stepd] = ["backup", "slurmstepd"].map(wedgeable);
    let frozen = FrozenDisk::new();
    wedge(&mut backup);
    tree.plant(1);
    let _daemon = steward.daemon("--enforce remove");
    wait_until("the leak to go", || !tree.has(1));

    wedge(&mut stepd);
    tree.plant(2);
    assert_eq!(steward.json("clean").states(), ["2 unknown"]);
    drop(frozen);
    wait_until("the doubt to end", || !tree.has(2));
}

#[test]
fn a_jump_of_the_clock_neither_ends_a_grace_period_nor_extends_it() {
    let (tree, steward) = (SlurmTree::new(), Steward::new("grace = '1h'"));
    let jump = |years: i32| sh(&format!("date -s @$(($(date +%s) + {years} * 31536000))"));
    tree.plant(1);
    let daemon = steward.daemon("--no-ebpf --enforce remove");
    jump(10);
    daemon.reload("grace = '1h'");
    assert_eq!((daemon.status().findings(), tree.has(1)), (vec!["leaked 1?".into()], true));
    jump(-20);
    daemon.reload("grace = '1s'");
    daemon.wait_for_metric("repairs_total{action='remove',result='done'}", 1);
    jump(10);
}

/// The grace period of two jobs runs out while the daemon is stopped, and their stepds come back.
fn a_stop_voids_what_it_knew(grace: Duration, stop: Duration) {
    let (tree, task) = (SlurmTree::new(), fake::task());
    let steward = Steward::new(&fake::squeue("true"));
    let daemon = steward.daemon(&format!("--enforce remove,kill --grace {}s", grace.as_secs()));
    // However late the stop comes, nothing is done before it.
    let lock = File::open(tree.lock()).unwrap();
    lock.lock().unwrap();
    tree.plant(1);
    tree.plant_with(2, task.pid());
    wait_until("it to know both", || daemon.status().findings().len() == 2);
    let _stepds = daemon.paused(|| {
        drop(lock);
        let stepds = [1, 2].map(fake::stepd);
        tree.plant(3);
        sleep(stop);
        stepds
    });
    daemon.wait_for_metric("repairs_total{action='remove',result='done'}", 1);
    assert_eq!([1, 2, 3].map(|job| tree.has(job)), [true, true, false]);
    assert!(is_alive(task.pid()) && steward.audit().iter().all(|record| record["job"] == "3"));
}

#[test]
fn after_a_stop_it_acts_on_nothing_that_it_knew_before() {
    a_stop_voids_what_it_knew(Duration::from_secs(5), Duration::from_secs(6));
}

#[test]
fn a_hierarchy_is_followed_as_it_is_mounted_hidden_and_unmounted() {
    const MOUNT: &str = "mkdir -p /tmp/extra && mount -t cgroup -o none,name=extra none /tmp/extra";
    let job = |id: u32| make(format!("/tmp/extra/slurm/uid_1/job_{id}"));
    let (steward, stepd) = (Steward::new("grace = '1s'"), fake::stepd(1));
    let daemon = steward.daemon("--enforce remove");
    sh(MOUNT);
    let (live, leaked) = (job(1), job(2));
    wait_until("the leak to go", || !leaked.exists());
    daemon.wait_for_metric("jobs{scheduler='slurm',state='running'}", 1);

    sh("umount -l /tmp/extra");
    let lookalike = job(1);
    drop(stepd);
    daemon.wait_for_metric("jobs", 0);
    assert!(lookalike.exists());

    daemon.paused(|| {
        sh(&format!("rm -r /tmp/extra && {MOUNT}"));
        assert!(live.exists());
    });
    wait_until("the job that ended meanwhile to go", || !live.exists());
    destroy("/tmp/extra/slurm".as_ref());
    sh("umount -l /tmp/extra");
}

#[test]
fn a_thousand_idle_clients_of_each_kind_delay_neither_a_scrape_nor_an_allocation() {
    limit_files(std::process::id(), 4096);
    let steward = Steward::new("");
    let daemon = steward.daemon("");
    // Idle clients time out after 10 s, so a round that was slower than that shows nothing.
    wait_until("a round that no client outwaited", || {
        let web: Vec<_> = (0..1000).map(|_| TcpStream::connect(&daemon.address).unwrap()).collect();
        let connect = |_| UnixStream::connect(steward.file("socket")).unwrap();
        let idlers: Vec<_> = (0..1000).map(connect).collect();

        steward.text("run --mem 64M -- true");
        assert!(daemon.get("/metrics").contains("cgsteward_build_info"));
        // Had we waited for the idle ones, they would have timed out by now.
        let (mut browser, mut idler) = (&web[999], &idlers[999]);
        browser.set_nonblocking(true).and(idler.set_nonblocking(true)).unwrap();
        let reads = [browser.read(&mut [0]), idler.read(&mut [0])];
        reads
            .iter()
            .all(|read| read.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock))
    });
}

#[test]
fn without_privilege_or_in_a_cgroup_namespace_it_says_so_and_changes_nothing() {
    let (tree, steward) = (SlurmTree::new(), Steward::new(""));
    tree.plant(1);
    for arguments in ["clean", "daemon --enforce remove"] {
        let output =
            Command::new("cgsteward").args(arguments.split(' ')).uid(ALICE).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains("only root can change cgroups"));
    }
    let config = steward.file("config");
    let clean = format!("cgsteward clean --grace 0s --config {}", config.display());
    assert!(sh(&format!("ACT='unshare {clean}' actor")).contains("a cgroup namespace hides"));
    assert!(tree.has(1) && steward.audit().is_empty());
}

mod slow {
    use std::time::Duration;

    #[test]
    fn after_a_minutes_stop_it_acts_on_nothing_that_it_knew_before() {
        super::a_stop_voids_what_it_knew(Duration::from_secs(20), Duration::from_mins(1));
    }

    #[test]
    fn fifty_thousand_children_delay_no_other_leak() {
        super::a_hoard_delays_no_other_leak(50_000);
    }
}
