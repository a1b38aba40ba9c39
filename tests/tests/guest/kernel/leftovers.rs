//! What a job left in memory is named, and only what is surely its own and unused is deleted.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use cgsteward_tests::cgroup::{SlurmTree, destroy};
use cgsteward_tests::fake::{self, ALICE, Running, Supervisor};
use cgsteward_tests::kernel::{AlteredBtf, Need, lacks};
use cgsteward_tests::leftovers::{Tmpfs, name, segments};
use cgsteward_tests::steward::{Daemon, Steward, text};
use cgsteward_tests::{is_alive, read, sh, stat, try_sh, wait_until, write};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::{Stall, with_squeue};

const PURGED: &str = "repairs_total{action='purge',result='done'}";

/// The controller lists the jobs in `/tmp/listed`, and the users in `/tmp/users`.
fn steward(jobs: &str, users: &str, keys: &str) -> Steward {
    sh("rm -f /tmp/asked");
    write("/tmp/listed", jobs);
    write("/tmp/users", users);
    let squeue =
        r#"case "$*" in *%U*) echo >>/tmp/asked; cat /tmp/users ;; *) cat /tmp/listed ;; esac"#;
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

fn as_alice(script: &str) {
    assert!(Command::new("sh").args(["-c", script]).uid(ALICE).status().unwrap().success());
}

#[test]
fn only_what_an_ended_job_alone_made_and_used_is_purged() {
    let (tree, tmpfs) = (SlurmTree::new(), Tmpfs::at("/mnt"));
    sh("ln -sfn /mnt /tmp/alias");
    let steward =
        steward("1 RUNNING\n2 RUNNING", "1000 RUNNING", "exempt_paths = ['/tmp/alias/exempt']");
    let daemon = steward.daemon("--enforce purge");
    as_alice("cd /mnt; echo >login; echo >target; echo >borrowed");
    sh("echo >/mnt/roots");
    let [mut first, mut second] = [1, 2].map(Supervisor::of);
    let actor = fake::program("task");
    first.run(&format!(
        "cd /mnt; mkdir -p a/b exempt used; head -c 2097152 /dev/zero >\"a/b/$(printf 'x\\033\\ny')\"; \
         for file in exempt/x genome given held leased linked mapped open swapped /var/tmp/disk; \
         do echo >$file; done; ln linked twin; ln -s target link; ln -s genome followed; \
         ln borrowed adopted; rm borrowed; \
         for key in 1 2 3; do ACT=\"segment $key 1\" {actor:?}; done; cat a/b/*"
    ));
    second.run(&format!(
        "cd /mnt; cat followed; echo >used/x; rm used/x; echo >running; ACT='segment 2 1' {actor:?}"
    ));
    as_alice("cd /mnt; echo >new; mv -f new swapped");
    sh("cat /mnt/a/b/* >/dev/null; chown 1001 /mnt/given");
    // Root's use does not count as another job's, so only their being in use keeps the last four.
    let parts = [("open /mnt/open", 1001), ("open /mnt/held", 0), ("map /mnt/mapped", 0)];
    let parts = parts.into_iter().chain([("lease /mnt/leased", 0), ("hold_segment 3 1", 0)]);
    let (holders, _stepd) =
        (Vec::from_iter(parts.map(|(part, uid)| holder(part, uid))), fake::stepd(3));
    tree.plant_with(3, holders[0].pid());
    sh(&format!(
        "chown -R 1001 {}",
        Vec::from_iter(tree.job(3).iter().map(|dir| dir.display().to_string())).join(" ")
    ));

    drop(first);
    write("/tmp/listed", "2 RUNNING");
    let finding = daemon.wait_for_finding("leftover_memory", 1, r"/mnt/a/b/x\x1b\ny (2.0 MiB)");
    assert_eq!(finding["user"], "alice");
    assert!(steward.check().starts_with("WARNING: 1 leftover_memory"));
    let listing = steward.json("leftovers");
    let row = |item: &serde_json::Value| {
        let facts = format!("{} {} {}", text(&item["job"]), item["in_use"], text(&item["kept"]));
        (name(item).replace("/mnt/", ""), facts.trim().to_owned())
    };
    let mut listed = BTreeMap::from_iter(listing.list("items").iter().map(row));
    listed.retain(|name, _| !name.starts_with('/'));
    let expected = [
        (r"a/b/x\x1b\ny", "1 false"),
        ("adopted", "false untraced"),
        ("exempt/x", "1 false exempt"),
        ("genome", "1 false shared"),
        ("given", "1 false other_owner"),
        ("held", "1 true in_use"),
        ("leased", "1 true in_use"),
        ("linked", "1 false linked"),
        ("login", "false untraced"),
        ("mapped", "1 true in_use"),
        ("open", "1 true in_use"),
        ("segment 1", "1 false"),
        ("segment 2", "1 false shared"),
        ("segment 3", "1 true in_use"),
        ("swapped", "false untraced"),
        ("target", "false untraced"),
        ("twin", "1 false linked"),
    ];
    assert_eq!(listed, expected.map(|(name, facts)| (name.to_owned(), facts.to_owned())).into());

    // The user first has a job that runs here, and then one that only the controller knows of.
    assert!(!Path::new("/tmp/asked").exists());
    drop(second);
    wait_until("two answers", || std::fs::read("/tmp/asked").is_ok_and(|lines| lines.len() >= 2));
    assert!(steward.audit().is_empty());
    write("/tmp/users", "");
    daemon.wait_for_metric(PURGED, 1);
    let kept = "adopted exempt exempt/x followed genome given held leased linked login mapped open roots running swapped target twin used";
    assert_eq!(
        (tmpfs.names().as_str(), Vec::from_iter(segments().into_keys())),
        (kept, vec![2, 3])
    );
    assert!(holders.iter().all(|holder| is_alive(holder.pid())));
    let result = steward.audit().into_iter().find(|record| record["result"] == "done").unwrap();
    assert_eq!(
        (&result["deleted"]["count"], &result["files"][0]["bytes"]),
        (&5.into(), &(2 << 20).into())
    );
    sh("rm /var/tmp/disk /tmp/asked");
}

#[test]
fn nothing_goes_that_is_opened_or_swapped_or_whose_user_gets_a_job_after_the_decision() {
    let tmpfs = Tmpfs::at("/mnt");
    let decided = |steward: &Steward, job| {
        let end_job = || {
            wait_until("the daemon", || steward.run("status").status.success());
            Supervisor::of(job).run("cd /mnt; rm -f *; echo >opened; echo >plain; echo >swapped");
        };
        Stall::after(steward, "daemon --web.listen-address 127.0.0.1:0 --enforce purge", end_job).0
    };
    let first = steward("", "", "");
    let mut stall = decided(&first, 1);
    let _holder = holder("open /mnt/opened", 0);
    as_alice("cd /mnt; echo >new; mv -f new swapped");
    // An emulator can take so long over this that the proof expires, and another attempt follows.
    stall.release_until("the purge", || tmpfs.names() == "opened swapped");
    drop(stall);

    let second = steward("", "", "");
    let stall = decided(&second, 2);
    let mut next = Supervisor::of(3);
    next.run("true");
    let reason = stall.release(1)[0]["reason"].clone();
    assert_eq!(
        (text(&reason), tmpfs.names().as_str()),
        ("slurm job 3 may be the same user's", "opened plain swapped")
    );
    sh("rm /tmp/asked");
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
    let (tmpfs, steward) = (Tmpfs::at("/mnt"), steward("", "", ""));
    let (daemon, mut first) = (daemon_with_fentry(&steward, "--enforce purge"), Supervisor::of(1));
    first.run("echo >/mnt/before");
    skip_probes_of(daemon.process.pid());
    drop(first);

    let is_kept = |item: &serde_json::Value| name(item) == "/mnt/before" && item["kept"] == "gap";
    wait_until("it to be listed", || steward.json("leftovers").list("items").iter().any(is_kept));
    Supervisor::of(2).run("echo >/mnt/after");
    daemon.wait_for_metric(PURGED, 1);
    assert_eq!(tmpfs.names(), "before");
    sh("rm /tmp/asked");
}

/// A job makes `count` files, of which `traced` can be, and one after it makes a single file.
fn crowd(count: u32, traced: u32, keys: &str) {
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
    let deleted = || {
        let audit = steward.audit().into_iter().filter(|record| record["job"] == "1");
        audit.filter_map(|record| record["deleted"]["count"].as_u64()).sum::<u64>()
    };
    println!("{} of the crowd had gone by then", deleted());
    let mut done = 0;
    // The directory has the first record.
    while done < u64::from(traced - 1) {
        wait_until("more to go", || deleted() > done);
        done = deleted();
    }
    let listing = steward.json("leftovers");
    let partial = listing.list("notes").iter().any(|note| text(note).contains("too many files"));
    let listed =
        listing.list("owners").iter().filter_map(|owner| owner["count"].as_u64()).max().unwrap();
    assert!(partial || listed >= u64::from(count - traced + 1), "{listed}");
    assert!(listing.list("items").len() <= 10_000);
    assert_eq!(std::fs::read_dir("/mnt/many").unwrap().count() as u64, u64::from(count) - done);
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
fn a_job_with_too_many_files_keeps_no_others_from_being_traced() {
    crowd(300, 100, "max_files = 200");
}

#[test]
fn a_caller_who_cannot_see_the_files_is_told_so_and_not_that_there_are_none() {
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
    let dying = steward.json("dying");
    let pins = dying.list("cgroups").iter().filter(|cgroup| cgroup["job"] == "7");
    assert_eq!(
        Vec::from_iter(pins.flat_map(|cgroup| cgroup["files"].as_array().unwrap()).map(name)),
        both
    );
    let row = "slurm job 7  alice  2.0 MiB  /mnt/old";
    assert!(steward.text("reclaim --dry-run").contains(row));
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

mod v2 {
    use super::*;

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
        super::crowd(1_000_000, 65_536, "");
    }
}
