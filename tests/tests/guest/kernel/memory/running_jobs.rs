//! A reclaim beside a running job spares that job's cache.

use cgsteward_tests::is_alive;
use cgsteward_tests::kernel::AlteredBtf;
use cgsteward_tests::pbs::{Mom, Pbs};

use super::*;

const QUICK: &str = "memory.interval = '500ms'";

#[test]
fn a_job_that_pbs_mom_lists_keeps_its_cache_though_it_has_no_process() {
    if lacks(&[Need::PagesThatPin, Need::KernelReclaim]) {
        return;
    }
    let (pbs, _mom) = (Pbs::new(), Mom::start());
    let (steward, ids) = (pbs.steward("grace = '0s'"), (1..=20).map(|n| format!("{n}.head")));
    let write_file = |id: &str, bytes| {
        let cgroup = pbs.plant(id).pop().unwrap();
        append(&cgroup, &format!("/var/tmp/job.{id}"), bytes);
        cgroup
    };
    pbs.set_listed("99.head", true);
    let running = write_file("99.head", 20 << 20);
    ids.clone().for_each(|id| drop(write_file(&id, FILE_BYTES)));
    sh("sync");
    ids.flat_map(|id| pbs.job(&id)).for_each(|cgroup| destroy(&cgroup));
    let dying = || {
        let report = steward.json("dying");
        report
            .list("cgroups")
            .iter()
            .filter(|entry| entry["scheduler"] == "pbs" && entry["cause"] == "cache")
            .count()
    };
    wait_until("them to be dying", || dying() >= 20);
    steward.text("reclaim");
    wait_until("the kernel to release them", || dying() <= 5);
    assert!(cache(&running) >= 19 << 20, "{:?}", steward.audit());
}

/// 100 ended jobs and a running one, in a tree where the kernel's own reclaim would take its cache.
fn unprotectable_node(ended: std::ops::Range<u32>) -> (Node, [Running; 2], PathBuf) {
    let node = Node::new();
    let (processes, step) = node.busy_job();
    if !is_v1() {
        write(node.memory.join("memory.max"), "2G");
    }
    node.end_jobs(ended, "/var/tmp", FILE_BYTES);
    (node, processes, step)
}

#[test]
fn beside_a_job_that_cannot_be_protected_the_daemon_drains_file_by_file() {
    if lacks(&[Need::PagesThatPin, Need::KernelReclaim]) {
        return;
    }
    let (_node, _processes, step) = unprotectable_node(2000..2100);
    let (steward, before) = (Steward::new(QUICK), cache(&step));
    wait_until("them to be dying", || dying_jobs(&steward, 2000..2100) == 100);
    let _daemon = steward.daemon("--enforce reclaim");
    wait_until("a reclaim", || steward.audited("result", "done") > 0);
    assert_eq!(steward.audit()[0]["method"], "fadvise");
    let left = wait_for("the kernel to release them", || {
        Some(dying_jobs(&steward, 2000..2100)).filter(|&left| left <= 15)
    });
    println!("dropping their files from the cache left {left} of 100");
    assert!(cache(&step) >= before && before > 39 << 20);
    assert_eq!(sh("cat /var/tmp/job.20?? | wc -c"), (100 * FILE_BYTES).to_string());
}

#[test]
fn file_by_file_spares_a_running_jobs_part_of_a_file_and_opens_none_that_is_in_use() {
    if lacks(&[Need::PagesThatPin]) {
        return;
    }
    let (node, steward) = (Node::new(), Steward::new(""));
    let (_processes, step) = node.busy_job();
    if !is_v1() {
        write(node.memory.join("memory.max"), "2G");
    }
    let [ended, leased, hidden, open] = [1, 2, 3, 4].map(|id| node.job(id));
    let (shared, part) = ("/var/tmp/job.dir/a/b\x1b/shared", 4 << 20);
    sh("mkdir -p /var/tmp/job.dir/a/b\x1b /var/tmp/job.hidden");
    [&ended, &step, &ended].into_iter().for_each(|cgroup| append(cgroup, shared, part));
    append(&leased, "/var/tmp/job.leased", part);
    append(&hidden, "/var/tmp/job.hidden/file", part);
    append(&open, "/var/tmp/job.open", part);
    let _reader = std::fs::File::open("/var/tmp/job.open").unwrap();
    // What lies at the hidden file's path now is a pipe, which could block whoever opens it.
    sh("sync; mount -t tmpfs none /var/tmp/job.hidden && mkfifo /var/tmp/job.hidden/file");
    // The lease is taken under a name other than the one that the kernel lists first.
    sh("ln /var/tmp/job.leased /var/tmp/job.link");
    let mut holder = Command::new(fake::program("task"));
    let holder = Running::start(holder.env("ACT", "lease /var/tmp/job.leased"));
    wait_until("the lease", || read("/proc/locks").contains("LEASE"));
    [ended, leased, hidden, open].iter().for_each(|job| destroy(job));

    let before = cache(&step);
    steward.text("reclaim");
    sh("umount /var/tmp/job.hidden");
    let report = steward.json("dying");
    let still_cached = [1, 2, 3, 4].map(|job| {
        let entries = of_jobs(&report, job..job + 1);
        entries.iter().any(|entry| entry["file_bytes"].as_u64() >= Some(part / 4))
    });
    assert_eq!(still_cached, [false, true, true, true], "{report:?}");
    assert!(cache(&step) >= before && is_alive(holder.pid()));
}

#[test]
fn where_the_files_cannot_be_found_the_daemon_waits_for_the_job_to_end_and_then_drains() {
    if lacks(&[Need::PagesThatPin, Need::KernelReclaim]) {
        return;
    }
    let (node, processes, step) = unprotectable_node(2100..2200);
    let _btf = AlteredBtf::rename(&[("d_parent", "hidden")]);
    let (steward, before) = (Steward::new(QUICK), cache(&step));
    let said = steward.text("reclaim");
    let reason = if is_v1() { "cannot protect a cache" } else { "could turn into an OOM kill" };
    for words in ["it waits for slurm job 999 to end", reason, "BTF has no dentry.d_parent"] {
        assert!(said.contains(words), "{said}");
    }
    let daemon = steward.daemon("--enforce reclaim");
    wait_until("a census", || daemon.metrics().contains_key("memcg_live"));
    assert_eq!((dying_jobs(&steward, 2100..2200), cache(&step)), (100, before));

    drop(processes);
    node.tree.job(999).iter().for_each(|job| destroy(job));
    wait_until("the drain", || dying_jobs(&steward, 2100..2200) <= 10);
}

mod v2 {
    use cgsteward_tests::fault::{Calls, Trap};
    use cgsteward_tests::{kill, pids_of};

    use super::*;

    fn set_recursive_protection(on: bool) {
        let options = if on { c"memory_recursiveprot" } else { c"" };
        rustix::mount::mount_remount("/sys/fs/cgroup", rustix::mount::MountFlags::empty(), options)
            .unwrap();
    }

    #[test]
    fn a_busy_parent_is_drained_and_the_running_job_keeps_its_cache() {
        if lacks(&[Need::PagesThatPin, Need::KernelReclaim]) {
            return;
        }
        for (recursive, ids) in [(true, 1000..1100), (false, 1100..1200)] {
            set_recursive_protection(recursive);
            let (node, steward) = (Node::new(), Steward::new(""));
            let (_processes, step) = node.busy_job();
            write(node.job(999).join("memory.min"), 4096);
            node.end_jobs(ids.clone(), "/var/tmp", FILE_BYTES);
            let before = cache(&step);
            steward.text("reclaim");
            let left = dying_jobs(&steward, ids);
            println!("reclaim on a busy parent left {left} of 100");
            assert!(left <= 10 && cache(&step) >= before && before > 39 << 20);
            assert_eq!(
                [&node.job(999), &step].map(|dir| read(dir.join("memory.min"))),
                ["4096", "0"]
            );
        }
    }

    #[test]
    fn no_shield_goes_up_below_a_memory_limit() {
        if lacks(&[Need::PagesThatPin, Need::KernelReclaim]) {
            return;
        }
        let (node, steward) = (Node::new(), Steward::new(""));
        let (_job, _btf) = (node.busy_job(), AlteredBtf::rename(&[("d_parent", "hidden")]));
        node.end_jobs(1200..1205, "/var/tmp", FILE_BYTES);
        for (recursive, limited) in [(true, node.memory.clone()), (false, node.job(999))] {
            set_recursive_protection(recursive);
            write(limited.join("memory.max"), "1G");
            assert!(steward.text("reclaim").contains("could turn into an OOM kill"));
            write(limited.join("memory.max"), "max");
        }
        assert_eq!((dying_jobs(&steward, 1200..1205), steward.audit()), (5, vec![]));
    }

    #[test]
    fn a_shield_that_a_crash_left_is_reported_and_any_daemon_takes_it_down() {
        if lacks(&[Need::PagesThatPin, Need::KernelReclaim, Need::SeccompNotifications]) {
            return;
        }
        let (node, steward, other) = (Node::new(), Steward::new(""), Steward::new(""));
        let _job = node.busy_job();
        let floor = node.job(999).join("memory.min");
        write(&floor, 8192);
        node.end_jobs(1300..1304, "/var/tmp", 1 << 20);
        let crash = || {
            let floor = floor.clone();
            let reclaimer = format!("cgsteward --config {}", other.file("config").display());
            let kill_it = move || pids_of(&reclaimer).into_iter().for_each(kill);
            let (mut reclaim, _) = Trap::interrupt_when(
                Calls::Changes,
                move || read(&floor) == "max",
                || other.start("reclaim"),
                kill_it,
            );
            reclaim.0.wait().unwrap();
        };
        crash();
        assert_eq!(read(&floor), "max");
        let finding = steward.json("doctor").finding("config", "").unwrap();
        assert!(text(&finding["evidence"]).contains("left memory.min at max"));
        let daemon = steward.daemon("--no-ebpf");
        assert_eq!(read(&floor), "8192");

        daemon.paused(|| {
            crash();
            assert_eq!(read(&floor), "max");
        });
        wait_until("the running daemon to restore it", || read(&floor) == "8192");
    }
}
