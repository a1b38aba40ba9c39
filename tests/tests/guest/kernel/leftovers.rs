//! What a job left in memory is named, and is deleted whole if it is surely its own and unused.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use cgsteward_tests::cgroup::{SlurmTree, attach, destroy, make, mount};
use cgsteward_tests::fake::{self, ALICE, Running, Supervisor};
use cgsteward_tests::fault::{Calls, Trap};
use cgsteward_tests::kernel::{AlteredBtf, Need, lacks};
use cgsteward_tests::leftovers::{Tmpfs, name, segments};
use cgsteward_tests::steward::{Daemon, Steward, text};
use cgsteward_tests::{is_alive, kill, pids_of, read, sh, stat, try_sh, wait_until, write};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::epilog::{EPILOG, call, caller};
use super::{Stall, with_squeue};

pub const PURGED: &str = "repairs_total{action='purge',result='done'}";

/// The controller lists the jobs in `/tmp/listed`, and the users in `/tmp/users`.
pub fn steward(jobs: &str, users: &str, keys: &str) -> Steward {
    sh("rm -f /tmp/asked");
    write("/tmp/listed", jobs);
    write("/tmp/users", users);
    let squeue =
        r#"cat /tmp/listed; case "$*" in *%U*) echo >>/tmp/asked; echo; cat /tmp/users ;; esac"#;
    with_squeue(squeue, &format!("[leftovers]\nkeep_for = '0s'\nreport_above = '1M'\n{keys}"))
}

/// A process of no job, which has played its part and idles.
fn holder(part: &str, uid: u32) -> Running {
    let holder = Running::start(fake::actor(part).uid(uid));
    wait_until("it to idle", || {
        read(format!("/proc/{}/stack", holder.pid())).contains("nanosleep")
    });
    holder
}

pub fn as_alice(script: &str) {
    assert!(Command::new("sh").args(["-c", script]).uid(ALICE).status().unwrap().success());
}

/// The reason that `leftovers` gives for each file below `/mnt`.
pub fn reasons(steward: &Steward) -> BTreeMap<String, String> {
    let reason = |item: &serde_json::Value| {
        Some((name(item).strip_prefix("/mnt/")?.to_owned(), text(&item["kept"]).to_owned()))
    };
    steward.json("leftovers").list("items").iter().filter_map(reason).collect()
}

/// What a job does besides leaving a marker, what others do afterwards, and why all of it then stays.
/// Alice's login has made the files and the directory whose names start with `old`.
const KEPT: [(&str, &str, &str); 19] = [
    ("echo >read", "alice cat read", "shared"),
    ("mkdir listed", "alice ls listed", "shared"),
    ("ln -s nowhere followed", "alice '! test -e followed'", "shared"),
    ("echo >moved", "mv moved elsewhere", "shared"),
    ("echo >linked", "ln linked twin", "shared"),
    ("echo >deleted", "alice rm deleted", "shared"),
    ("echo >replaced", "alice 'echo >new; mv new replaced'", "shared"),
    ("ACT='segment 2 1' /tmp/task", "alice \"ACT='segment 2 1' /tmp/task\"", "shared"),
    ("sed -i s/a/b/ old1", "", "changed_older"),
    ("echo >>old2", "", "changed_older"),
    ("gzip old3", "", "changed_older"),
    ("echo >old/new", "", "changed_older"),
    ("echo >given", "chown 1001 given", "other_owner"),
    ("mkdir holding", "echo >holding/roots", "holds_other"),
    ("echo >exempt/alice/x; ln exempt/alice/x named", "", "linked"),
    ("mkdir -p $(seq -s/ 40)", "", "incomplete"),
    ("echo >mounted", "mount --bind mounted old4", "in_use"),
    ("(setsid sleep 5801 &)", "", "descendant"),
    ("true", "", "requeued"),
];
/// What a job makes, and what root's process then does with it.
const HELD: [(&str, &str); 4] = [
    ("echo >open", "open /mnt/open"),
    ("echo >mapped", "map /mnt/mapped"),
    ("echo >leased", "lease /mnt/leased"),
    ("ACT='segment 3 1' /tmp/task", "hold_segment 3 1"),
];

#[test]
fn only_what_an_ended_job_alone_made_and_used_is_purged_and_all_of_it() {
    let tmpfs = Tmpfs::at("/mnt");
    sh("ln -sfn /mnt /tmp/alias");
    let steward = steward("", "1000 RUNNING", "exempt_paths = ['/tmp/alias/exempt/$USER']");
    let requeued = 10 + KEPT.len() - 1;
    fake::squeue(&format!(
        "case $* in *%U*) cat /tmp/users ;; *--array*) echo {requeued} PENDING ;; esac"
    ));
    let (daemon, _) = (steward.daemon("--enforce purge"), fake::program("task"));
    as_alice("cd /mnt; mkdir -p old exempt/alice; for n in 1 2 3 4 5; do echo a >old$n; done");
    sh("cd /mnt; echo >lock; chown 1001 lock; chmod 666 lock");
    let mut expected = BTreeMap::new();
    let mut run_job = |script: &str, reason: &str| {
        let job = 10 + expected.len();
        Supervisor::of(job.try_into().unwrap()).run(&format!("cd /mnt; {script}; echo >m{job}"));
        expected.insert(format!("m{job}"), reason.to_owned());
    };
    for (script, afterwards, reason) in KEPT {
        run_job(script, reason);
        sh(&format!("cd /mnt; alice() {{ su alice -c \"cd /mnt; $*\"; }}; {afterwards}"));
    }
    let holders = HELD.map(|(script, part)| {
        run_job(script, "in_use");
        holder(part, 0)
    });
    run_job("mkdir visited", "in_use");
    let _visitor = Running::start(Command::new("sleep").arg("5802").current_dir("/mnt/visited"));

    // Neither root's look, nor what the job does with its own files, nor its reading of others, nor
    // its writing to a file that another user made for all keeps any.
    let before = tmpfs.names();
    let mut job = Supervisor::of(1);
    job.run(
        "cd /mnt; mkdir -p a/b; head -c 2097152 /dev/zero >\"a/b/$(printf 'x\\033\\ny')\"; \
         echo >own; sed -i s/a/b/ own; echo >a/first; ln a/first a/twin; ln -s old5 link; cat link; \
         chmod 0 a/b; echo >lock; echo >exempt/alice/kept; echo >/var/tmp/disk; \
         ACT='segment 1 1' /tmp/task",
    );
    sh("cat /mnt/a/b/* >/dev/null");
    drop(job);
    let finding = daemon.wait_for_finding("leftover_memory", 1, r"/mnt/a/b/x\x1b\ny (2.0 MiB)");
    assert_eq!(finding["user"], "alice");
    let line = steward.check();
    assert!(line.starts_with("WARNING: ") && line.contains(" leftover_memory"), "{line}");
    // The descendant is alice's too, and counts as a job of hers until its own is known to have ended.
    wait_until("the reason", || {
        reasons(&steward).get("own").is_some_and(|it| it == "user_has_job")
    });
    assert!(steward.audit().is_empty());

    write("/tmp/users", "");
    daemon.wait_for_metric(PURGED, 1);
    let mut listed = reasons(&steward);
    sh("rm /mnt/exempt/alice/kept /var/tmp/disk");
    assert_eq!((tmpfs.names(), Vec::from_iter(segments().into_keys())), (before, vec![2, 3]));
    assert_eq!([&listed["old5"], &listed["exempt/alice/kept"]], ["untraced", "exempt"]);
    listed.retain(|name, _| expected.contains_key(name));
    assert_eq!(listed, expected);
    assert!(holders.iter().all(|holder| is_alive(holder.pid())));
    let result = steward.audit().into_iter().find(|record| record["result"] == "done").unwrap();
    assert_eq!(
        (&result["deleted"]["count"], &result["files"][0]["bytes"]),
        (&7.into(), &(2 << 20).into())
    );

    kill(fake::sleeper(5801));
    daemon.wait_for_metric(PURGED, 2);
    sh("umount /mnt/old4");
}

const STAGE: &str = "cd /mnt; mkdir db; echo >db/part1; echo >db/part2; echo >marker";
const STAGED: &str = "db db/part1 db/part2 marker";

#[test]
fn nothing_goes_if_a_file_is_opened_or_its_user_gets_a_job_after_the_decision() {
    let tmpfs = Tmpfs::at("/mnt");
    let decided = |steward: &Steward, job| {
        let end_job = || {
            steward.wait_for_daemon();
            Supervisor::of(job).run(STAGE);
        };
        Stall::after(steward, "daemon --web.listen-address 127.0.0.1:0 --enforce purge", end_job).0
    };
    let first = steward("", "", "");
    let stall = decided(&first, 1);
    let opener = holder("open /mnt/db/part1", 0);
    let reason = stall.release(1)[0]["reason"].clone();
    assert!(text(&reason).ends_with("some of it is in use") && tmpfs.names() == STAGED, "{reason}");
    drop(opener);
    sh("rm -r /mnt/*");

    let second = steward("", "", "");
    let stall = decided(&second, 2);
    let mut next = Supervisor::of(3);
    next.run("true");
    let reason = stall.release(1)[0]["reason"].clone();
    assert!(text(&reason).starts_with("the owner of slurm job 3 is unknown"), "{reason}");
    assert_eq!(tmpfs.names(), STAGED);
    sh("rm /tmp/asked");
}

/// Starts a daemon and ends a job. `meanwhile` runs at the daemon's first such call once the job's
/// files are out of sight.
fn interrupt_purge<'s, T: Send + 'static>(
    steward: &'s Steward,
    job: u32,
    calls: Calls,
    meanwhile: impl FnOnce() -> T + Send + 'static,
) -> (Daemon<'s>, T) {
    let start = || {
        let daemon = steward.daemon("--enforce purge");
        Supervisor::of(job).run(STAGE);
        daemon
    };
    let is_hidden = || {
        let mut entries = std::fs::read_dir("/mnt").unwrap().flatten();
        entries.any(|bin| bin.path().join("db").exists() && bin.path().join("marker").exists())
    };
    Trap::interrupt_when(calls, is_hidden, start, meanwhile)
}

#[test]
fn nothing_goes_if_its_user_gets_a_job_while_the_files_are_out_of_sight() {
    if lacks(&[Need::SeccompNotifications]) {
        return;
    }
    let (tmpfs, steward) = (Tmpfs::at("/mnt"), steward("", "", ""));
    let (daemon, next) = interrupt_purge(&steward, 1, Calls::Open, || {
        let mut next = Supervisor::of(2);
        next.run("true");
        next
    });
    daemon.wait_for_metric("repairs_total{action='purge',result='refused'}", 1);
    assert_eq!(tmpfs.names(), STAGED);
    drop(next);
    wait_until("the next attempt", || tmpfs.is_empty());
}

#[test]
fn a_crash_leaves_nothing_in_sight_and_the_next_daemon_finishes_or_undoes_the_purge() {
    if lacks(&[Need::SeccompNotifications]) {
        return;
    }
    let (tmpfs, steward) = (Tmpfs::at("/mnt"), steward("", "", ""));
    // The first unlink comes after the commit, and the first open before it.
    for (job, calls, left, result) in
        [(1, Calls::Rmdir, "", "done"), (2, Calls::Open, STAGED, "refused")]
    {
        let crash = || pids_of("cgsteward").into_iter().for_each(kill);
        drop(interrupt_purge(&steward, job, calls, crash));
        assert_eq!(sh("ls /mnt"), "");
        assert!(tmpfs.names().contains("/db/part2"));
        let _observer = steward.daemon("--no-ebpf");
        assert_eq!((tmpfs.names().as_str(), sh("ls /run/cgsteward/purges")), (left, String::new()));
        let record = steward.audit().pop().unwrap();
        assert_eq!([&record["job"], &record["result"]], [&job.to_string(), result]);
    }
}

/// It finds one of the LSM hooks missing, after it has loaded the programs for the others.
fn daemon_with_fentry<'a>(steward: &'a Steward, flags: &str) -> Daemon<'a> {
    let _btf = AlteredBtf::rename(&[("bpf_lsm_shm_alloc_security", "hidden")]);
    steward.daemon(flags)
}

/// Two threads open a file on one CPU, until the one that sleeps has preempted the other inside the
/// probe ten times.
fn skip_probes_of(daemon: u32) {
    let preempt = "/sys/kernel/debug/sched/preempt";
    try_sh("mount -t debugfs none /sys/kernel/debug");
    let usual = sh(&format!("cut -d'(' -f2 {preempt} | cut -d')' -f1"));
    write(preempt, "full");
    let (waiting, mut cpus) = (Arc::new(()), CpuSet::new());
    cpus.set(0);
    for pause in [0, 300].map(Duration::from_micros) {
        let waiting = Arc::downgrade(&waiting);
        thread::spawn(move || {
            sched_setaffinity(None, &cpus).unwrap();
            while waiting.strong_count() > 0 {
                thread::sleep(pause);
                File::open("/").unwrap();
            }
        });
    }
    let misses = format!("grep -s 'recursion_misses:.[1-9][0-9]' /proc/{daemon}/fdinfo/*");
    wait_until("skipped probes", || !try_sh(&misses).stdout.is_empty());
    write(preempt, usual);
}

#[test]
fn what_was_made_before_the_kernel_skipped_a_probe_stays() {
    if lacks(&[Need::DynamicPreemption]) {
        return;
    }
    let (tmpfs, steward) = (Tmpfs::at("/mnt"), steward("", "", ""));
    let (daemon, mut first) = (daemon_with_fentry(&steward, "--enforce purge"), Supervisor::of(1));
    first.run("head -c 2097152 /dev/zero >/mnt/before");
    skip_probes_of(daemon.process.pid());
    drop(first);

    let is_kept = |item: &serde_json::Value| name(item) == "/mnt/before" && item["kept"] == "gap";
    wait_until("it to be listed", || steward.json("leftovers").list("items").iter().any(is_kept));
    // A job that starts before the daemon next reads the processes may have begun before the gap.
    daemon.wait_for_finding("leftover_memory", 1, "the probes missed something");
    Supervisor::of(2).run("echo >/mnt/after");
    daemon.wait_for_metric(PURGED, 1);
    assert_eq!(tmpfs.names(), "before");
    sh("rm /tmp/asked");
}

/// A job makes `count` files, and one after it makes a single file. `left` of the first job's stay.
fn crowd(count: usize, left: usize, keys: &str) {
    let (tree, tmpfs, steward) = (SlurmTree::new(), Tmpfs::at("/mnt"), steward("", "", keys));
    let daemon = steward.daemon("--enforce purge,remove");
    let [mut first, mut second] = [1, 2].map(Supervisor::of);
    first.run(&format!(
        "mkdir /mnt/many; ACT='files /mnt/many {count}' {:?}",
        fake::program("task")
    ));
    second.run("head -c 2097152 /dev/zero >/mnt/one");
    drop((first, second));
    tree.plant(3);
    wait_until("the other jobs' repairs", || !tree.has(3) && !Path::new("/mnt/one").exists());
    let listing = steward.json("leftovers");
    assert!(listing.list("items").len() <= 10_000);
    if left == 0 {
        wait_until("the crowd to go", || tmpfs.is_empty());
    } else {
        let mut traced = listing.list("items").iter().filter(|item| item["job"] == "1");
        assert!(traced.all(|item| item["kept"] == "incomplete"));
        assert!(listing.list("owners").iter().any(|owner| owner["job"] == "1"));
        assert_eq!(std::fs::read_dir("/mnt/many").unwrap().count(), left);
        assert_eq!(steward.audit().iter().filter(|record| record["job"] == "1").count(), 0);
    }
    let peak = sh(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{}/status", daemon.process.pid()));
    println!(
        "the daemon's peak was {peak} KiB, and it has {} KiB now",
        daemon.resident_kibibytes()
    );
    assert!(peak.parse::<u32>().unwrap() < 128 << 10);
    drop(tmpfs);
    sh("rm /tmp/asked");
}

#[test]
fn a_job_with_too_many_files_keeps_them_all_and_no_others_from_being_traced() {
    crowd(300, 300, "max_files = 200");
}

#[test]
fn one_users_excess_is_counted_and_named_and_leaves_anothers_job_traced() {
    let keys = "max_files = 200\n[ebpf]\nmax_processes = 128";
    let (tmpfs, steward) = (Tmpfs::at("/mnt"), steward("", "", keys));
    let daemon = steward.daemon("--enforce purge,kill_orphans");
    let failures = |map: &str| daemon.metric(&format!("map_insert_failures_total{{map='{map}'}}"));
    let sleep = |count| format!("for n in $(seq {count}); do sleep 5900 & done");
    let mut greedy = Supervisor::of(1);
    greedy.run(&format!("echo >/mnt/marker; {}", sleep(100)));
    let session = make(mount("memory").join("session"));
    for login in 1..=2 {
        let files = format!("for n in $(seq 150); do : >/mnt/login{login}.$n; done");
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("read _; {files}; {}", sleep(20))]).uid(ALICE);
        let mut shell = Running::start(shell.stdin(std::process::Stdio::piped()));
        attach(&session, shell.pid());
        assert!(shell.0.wait().unwrap().success());
    }
    wait_until("them to be named", || {
        let unchecked = daemon.status().0["unchecked"].to_string();
        ["processes of slurm job 1", "files of uid 1000 outside a job"].iter().all(|whose| {
            unchecked.contains(&format!("untraced: there was no room for all the {whose}"))
        })
    });

    let mut modest = Supervisor::of_user(2, 1001);
    modest.run("echo >/mnt/junk");
    let orphan = modest.leave_daemon(5901);
    drop(modest);
    daemon.wait_for_metric(PURGED, 1);
    assert!(!is_alive(orphan) && !Path::new("/mnt/junk").exists());
    // Her logins have two thirds of a half of the records at most.
    assert!(failures("processes") >= 40.0 && failures("files") >= 233.0);
    assert_eq!(failures("lineages"), 0.0);

    wait_until("her processes", || pids_of("sleep 5900").len() == 140);
    pids_of("sleep 5900").into_iter().for_each(kill);
    wait_until("them to end", || pids_of("sleep 5900").is_empty());
    sh("rm /mnt/login*");
    drop(greedy);
    let (succeeded, said) = call(&mut caller(&steward, "slurmd", EPILOG, "--timeout 10m --strict"));
    assert!(succeeded && said.contains("untraced: ") && said.contains("kept all that"), "{said}");

    // All that has gone has left her shares, or this job would not fit.
    Supervisor::of(3).run("for n in $(seq 90); do : >/mnt/next$n; done; for n in $(seq 40); do sleep 5902 & all=\"$all $!\"; done; kill -9 $all; wait");
    daemon.wait_for_metric(PURGED, 2);
    assert_eq!(
        (tmpfs.names().as_str(), reasons(&steward)["marker"].as_str()),
        ("marker", "incomplete")
    );
    destroy(&session);
    sh("rm /tmp/asked");
}

#[test]
fn a_caller_who_cannot_see_the_files_is_told_so_and_not_that_there_are_none() {
    cgsteward_tests::require_guest();
    let output = Command::new("cgsteward").arg("leftovers").uid(ALICE).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(said.contains("run on the host, as root"), "{said}");
    assert_eq!((output.status.code(), output.stdout), (Some(1), Vec::new()));
}

#[test]
fn with_no_record_a_file_is_named_by_the_cgroup_that_it_pins_and_stays() {
    if lacks(&[Need::PagesThatPin]) {
        return;
    }
    let (tree, tmpfs, actor) = (SlurmTree::new(), Tmpfs::at("/mnt"), fake::program("task"));
    let script =
        format!("read _; head -c 2097152 /dev/zero >/mnt/old; ACT='segment 1 1' {actor:?}");
    let mut task = Command::new("sh");
    let mut task =
        Running::start(task.args(["-c", &script]).uid(ALICE).stdin(std::process::Stdio::piped()));
    tree.plant_with(7, task.pid());
    drop(task.0.stdin.take());
    wait_until("it to end", || stat(task.pid())[0] == "Z");
    drop(task);
    tree.job(7).iter().for_each(|job| destroy(job));

    let (steward, both) = (steward("", "", ""), ["/mnt/old", "segment 1"]);
    wait_until("its dying cgroups to name both", || {
        let dying = steward.json("dying");
        let pins = dying.list("cgroups").iter().filter(|cgroup| cgroup["job"] == "7");
        pins.flat_map(|cgroup| cgroup["files"].as_array().unwrap()).map(name).eq(both)
    });
    let row = "slurm job 7 alice 2.0 MiB /mnt/old";
    let plan = steward.text("reclaim --dry-run");
    assert!(Vec::from_iter(plan.split_whitespace()).join(" ").contains(row), "{plan}");
    let listing = steward.json("leftovers");
    let items = listing
        .list("items")
        .iter()
        .filter(|item| item["job"] == "7" && item["kept"] == "untraced");
    assert_eq!(Vec::from_iter(items.map(name)), both);

    let daemon = steward.daemon("--enforce purge");
    daemon.wait_for_advice("leftover_memory", 7, "never purged");
    assert_eq!((tmpfs.names().as_str(), steward.audit().len()), ("old", 0));
}

#[test]
fn a_job_that_is_older_than_the_daemon_keeps_what_it_makes_later_too() {
    let (tmpfs, steward, mut job) = (Tmpfs::at("/mnt"), steward("", "", ""), Supervisor::of(1));
    job.run("echo >/mnt/marker");
    let daemon = steward.daemon("--enforce purge");
    job.run("echo >/mnt/part");
    drop(job);
    Supervisor::of(2).run("echo >/mnt/junk");
    daemon.wait_for_metric(PURGED, 1);
    assert_eq!(
        (tmpfs.names().as_str(), reasons(&steward)["part"].as_str()),
        ("marker part", "incomplete")
    );
    sh("rm /tmp/asked");
}

mod v2 {
    use super::*;

    #[test]
    fn nothing_is_deleted_in_an_overlays_upper_directory() {
        if lacks(&[Need::Overlay]) {
            return;
        }
        let (tmpfs, steward) = (Tmpfs::at("/mnt"), steward("", "", ""));
        sh("cd /mnt; mkdir -p lower work merged; mkdir -m 1777 upper
            mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none merged");
        let daemon = steward.daemon("--enforce purge");
        Supervisor::of(1).run("echo >/mnt/merged/part; echo >/mnt/marker");
        // The overlay's cache would otherwise keep the file in use.
        write("/proc/sys/vm/drop_caches", 2);
        Supervisor::of(2).run("echo >/mnt/junk");
        daemon.wait_for_metric(PURGED, 1);
        assert_eq!(
            ["marker", "upper/part"].map(|it| reasons(&steward)[it].clone()),
            ["overlay"; 2]
        );
        assert!(tmpfs.names().contains("marker merged merged/part"), "{}", tmpfs.names());
        sh("umount /mnt/merged; rm /tmp/asked");
    }

    #[test]
    fn through_the_bpf_lsm_preemption_keeps_nothing_from_a_purge() {
        if lacks(&[Need::ReentrantLsm]) {
            return;
        }
        let (tmpfs, steward, witness) =
            (Tmpfs::at("/mnt"), steward("", "", ""), Steward::new("[leftovers]"));
        let (daemon, mut job) = (steward.daemon("--enforce purge"), Supervisor::of(1));
        job.run("echo >/mnt/before");
        skip_probes_of(daemon_with_fentry(&witness, "").process.pid());
        drop(job);
        daemon.wait_for_metric(PURGED, 1);
        assert_eq!(tmpfs.names(), "");
        sh("rm /tmp/asked");
    }
}

mod slow {
    #[test]
    fn a_million_files_delay_no_other_repair_and_take_bounded_memory() {
        super::crowd(1_000_000, 1_000_000, "");
    }

    #[test]
    fn the_largest_job_that_is_traced_whole_is_purged_in_bounded_memory() {
        super::crowd(65_000, 0, "");
    }
}
