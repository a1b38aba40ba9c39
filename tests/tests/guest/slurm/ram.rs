//! Planted memory is found with its owner, and a node that is short of memory says who has it.

use cgsteward_tests::kernel::HugePages;
use cgsteward_tests::leftovers::Tmpfs;
use cgsteward_tests::slurm::{AS_ALICE, Slurm};
use cgsteward_tests::steward::{Report, Steward, text};
use cgsteward_tests::{read, sh, try_sh, wait_for, wait_until};
use serde_json::Value;

const CONFIG: &str = "grace = '1s'\nmemory.interval = '1s'\nslurm.timeout = '5m'";

/// The MiB of the row whose `key` has this value, less what can be reclaimed.
fn held(account: &Report, list: &str, key: &str, value: &str) -> f64 {
    let rows = account.list(list).iter().filter(|row| row[key] == value);
    let size = |row: &Value, field| row[field].as_f64().unwrap_or(0.0);
    rows.map(|row| size(row, "bytes") - size(row, "reclaimable_bytes")).sum::<f64>() / 1048576.0
}

struct Units;

impl Drop for Units {
    fn drop(&mut self) {
        try_sh("systemctl stop hoarder session");
    }
}

#[test]
fn planted_memory_is_found_within_a_twentieth_and_both_tables_add_up() {
    let (slurm, _tmpfs, steward) = (Slurm::idle(), Tmpfs::at("/mnt"), Steward::new(CONFIG));
    let before = steward.json("memory");
    let total = before.0["total_bytes"].as_u64().unwrap();
    let unaccounted = held(&before, "by_kind", "kind", "unaccounted");
    println!("{unaccounted:.1} of {} MiB are unaccounted for", total >> 20);
    assert!(unaccounted < (total >> 20) as f64 / 20.0);

    let ended = slurm.submit("", "head -c 100M /dev/zero >/mnt/left; sleep 1000$SLURM_JOB_ID");
    let pause = ended.wait_for_sleep();
    // No daemon sees this job run, so it is known only by its directory's name, which may be a SLUID.
    let directory = ended.cgroups().remove(0);
    let name = directory.file_name().unwrap().to_str().unwrap().trim_start_matches("job_");
    cgsteward_tests::kill(pause);
    let job = slurm.submit("", "ACT='eat 150' exec /guest/bin/actor");
    let (_pages, _units) = (HugePages::reserve(120), Units);
    sh("systemd-run -q -u hoarder -E 'ACT=eat 130' /guest/bin/actor
        systemd-run -q -u session --slice user-1000 --uid 1000 -E 'ACT=eat 110' /guest/bin/actor
        mkdir /mnt/many; ACT='files /mnt/many 20000' actor");
    slurm.wait_until_gone(ended);
    let daemon = steward.daemon("");
    let inode: f64 =
        sh("awk '$1 == \"shmem_inode_cache\" { print $6 * 4096 / $5 }' /proc/slabinfo")
            .parse()
            .unwrap();
    let planted = [
        ("by_owner", "owner", format!("slurm job {job}"), 150.0),
        ("by_owner", "owner", format!("leftovers of slurm job {name}"), 100.0),
        ("by_owner", "owner", "hoarder.service".to_owned(), 130.0),
        ("by_owner", "owner", "logins of alice".to_owned(), 110.0),
        ("by_owner", "owner", "huge pages".to_owned(), 120.0),
        ("by_kind", "kind", "hugetlb".to_owned(), 120.0),
    ];
    let found = |account: &Report, (list, key, name, size): &(&str, &str, String, f64)| {
        (held(account, list, key, name) - held(&before, list, key, name)) / size
    };
    let after = wait_for("all of it to be there", || {
        Some(steward.json("memory")).filter(|it| planted.iter().all(|one| found(it, one) > 0.95))
    });
    println!("{}", steward.text("memory"));
    let slab = |account: &Report| held(account, "slabs", "name", "shmem_inode_cache");

    let inodes: f64 =
        sh("awk '$1 == \"shmem_inode_cache\" { print $3 }' /proc/slabinfo").parse().unwrap();
    let others = [
        found(&after, &("by_kind", "kind", "tmpfs".to_owned(), 100.0)),
        slab(&after) * 1048576.0 / (inodes * inode),
    ];
    let ratios = Vec::from_iter(planted.iter().map(|one| found(&after, one)).chain(others));
    println!("found against planted: {ratios:.3?}");
    assert!(inodes >= 20_000.0 && ratios.iter().all(|ratio| (0.95..1.05).contains(ratio)));
    for list in ["by_owner", "by_kind"] {
        let sizes = after.list(list).iter().map(|row| row["bytes"].as_u64().unwrap());
        assert_eq!(sizes.sum::<u64>(), total);
    }
    wait_until("the series", || {
        daemon.metrics().get("memory_owner_bytes{owner=\"login\"}").is_some_and(|&it| it > 1e8)
    });
    daemon.assert_in_the_manual();
    let refused = try_sh(&format!("{AS_ALICE} /guest/bin/cgsteward memory"));
    assert!(!refused.status.success() && refused.stdout.is_empty());
    sh(&format!("scancel {job}"));
}

#[test]
fn huge_pages_make_a_node_short_where_cache_does_not_and_its_victims_history_names_them() {
    let (slurm, steward) = (Slurm::idle(), Steward::new(CONFIG));
    // A hole costs no disk, and its pages are cache like any others.
    sh("truncate -s 700M /var/tmp/cache; cat /var/tmp/cache >/dev/null");
    assert!(steward.json("doctor").finding("memory_short", "").is_none());
    assert!(held(&steward.json("memory"), "by_kind", "kind", "free") < 2500.0 * 0.95);
    sh("rm /var/tmp/cache");

    let (daemon, _pages) = (steward.daemon(""), HugePages::reserve(2300));
    let finding = daemon.wait_for_finding("memory_short", "", "not reclaimable: huge pages 2.");
    assert!(text(&finding["advice"]).contains("set `RealMemory="), "{finding}");
    wait_until("its line in the log", || steward.log().contains("memory_short: "));
    let line = steward.check();
    assert!(line.starts_with("WARNING: ") && line.contains("memory_short"), "{line}");
    assert!(steward.json("doctor").finding("memory_short", "").is_some());

    let job = slurm.submit("--mem=1500M", "ACT='eat 1400' exec /guest/bin/actor");
    let run = steward
        .wait_for_history(job, |run| run["node_memory"].is_object() && run["exit"].is_object());
    assert_eq!([&run["oom_kills"][0]["limit_of"], &run["exit"]["by"]], ["node", "kernel"]);
    let owners = [0, 1].map(|place| text(&run["node_memory"]["by_owner"][place]["owner"]));
    assert_eq!(owners, ["huge pages", &format!("slurm job {job}")]);
    assert!(run["peak_resident_bytes"].as_u64() > Some(200 << 20), "{run}");
    println!("{finding}\n{}", steward.text(&format!("history {job}")));
    assert!(
        daemon.metric("node_oom_kills_total") >= 1.0
            && read(steward.file("log")).contains("ran out")
    );
}
