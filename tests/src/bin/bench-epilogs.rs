//! The guest's part of `cargo xtask bench epilogs`. Its arguments are the number of jobs, and how
//! many of their epilogs call at once.
//!
//! It prints the calls that failed, the job trees that remain, and the daemon's CPU µs per epilog.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use cgsteward_tests::cgroup::{SlurmTree, attach, make, mount};
use cgsteward_tests::epilog_storm::{CONFIG, DAEMON_FLAGS, LeakedJobs};
use cgsteward_tests::steward::Steward;
use cgsteward_tests::{read, wait_until};

fn main() -> Result<()> {
    let argument = |index| anyhow::Ok(std::env::args().nth(index).context("too few")?.parse()?);
    let (total, at_once): (u32, u32) = (argument(1)?, argument(2)?);
    let (tree, steward) = (SlurmTree::new(), Steward::new(CONFIG));
    let daemon = steward.daemon(DAEMON_FLAGS);
    // A cgroup's CPU time includes that of the threads and the children that have exited.
    let meter = make(mount("cpu").join("meter"));
    attach(&meter, daemon.process.pid());
    wait_until("the first census", || daemon.metrics().contains_key("memcg_live"));

    let (mut failed, mut left, mut microseconds) = (0, 0, 0);
    for first in (1..=total).step_by(at_once as usize) {
        let jobs = LeakedJobs::plant(&tree, &daemon, first..first + at_once);
        let before = cpu_once_idle(&meter)?;
        let failures = jobs.call_epilogs(&steward, &daemon, "epilog --strict");
        microseconds += cpu_once_idle(&meter)? - before;
        failed += failures.calls;
        left += failures.trees_left;
    }
    println!("= {failed} {left} {}", f64::from(microseconds) / f64::from(total));
    Ok(())
}

/// In microseconds. What the daemon does for an epilog after its answer thus counts too.
fn cpu_once_idle(meter: &Path) -> Result<u32> {
    let is_busy = |thread: &str| {
        let stat = fs::read_to_string(format!("/proc/{thread}/stat")).unwrap_or_default();
        stat.contains(") R ") || stat.contains(") D ")
    };
    wait_until("the daemon to be idle", || {
        !read(meter.join("cgroup.threads")).lines().any(is_busy)
    });
    let stat = read(meter.join("cpu.stat"));
    let usage = stat.lines().find_map(|line| line.strip_prefix("usage_usec "));
    Ok(usage.context("there is no usage_usec")?.parse()?)
}
