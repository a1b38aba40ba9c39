//! `ps` gives each process's age and CPU time as the kernel has them.

use std::os::unix::process::CommandExt;
use std::process::Command;

use cgsteward_tests::fake::{ALICE, Running};
use cgsteward_tests::steward::Steward;
use cgsteward_tests::{read, stat, wait_until};

const TICKS_PER_SECOND: f64 = 100.0;
/// The kernel rounds each time in /proc down to a tick.
const ROUNDING: f64 = 3.0 / TICKS_PER_SECOND;

/// The age and the CPU time of a process in seconds, from `/proc`.
fn times(pid: u32) -> [f64; 2] {
    let fields = stat(pid);
    let [user, system, started] =
        [11, 12, 19].map(|field| fields[field].parse::<f64>().unwrap() / TICKS_PER_SECOND);
    let uptime: f64 = read("/proc/uptime").split(' ').next().unwrap().parse().unwrap();
    [uptime - started, user + system]
}

#[test]
fn age_and_cpu_time_lie_between_two_readings_of_proc() {
    let start = |script| Running::start(Command::new("sh").args(["-c", script]).uid(ALICE));
    let (steward, processes) =
        (Steward::new(""), ["while :; do :; done", "exec sleep 999"].map(start));
    let pids = processes.each_ref().map(Running::pid);
    wait_until("two seconds of CPU time", || times(pids[0])[1] > 2.0);

    let (before, listing, after) = (pids.map(times), steward.json("ps"), pids.map(times));
    for (index, pid) in pids.into_iter().enumerate() {
        let row = listing.list("processes").iter().find(|row| row["pid"] == pid).unwrap();
        let [age, cpu] = ["age_seconds", "cpu_seconds"].map(|field| row[field].as_f64().unwrap());
        let ([least_age, least_cpu], [most_age, most_cpu]) = (before[index], after[index]);
        assert!(((least_age - ROUNDING).floor()..=most_age + ROUNDING).contains(&age), "{row}");
        assert!((least_cpu..=most_cpu + ROUNDING).contains(&cpu), "{row}");
    }
    let table = steward.text("ps");
    assert!(table.contains(" AGE ") && table.contains(" CPU TIME "), "{table}");
}
