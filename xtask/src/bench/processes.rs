//! What it costs to know the owner of each process.

use std::process::Command;

use anyhow::Result;

use super::daemon::wait_until;
use super::scratch::Scratch;
use super::{Bench, milliseconds, verdict};

/// Joining the meter's cgroup gives it a lineage, so each child enters the map and leaves it.
fn forker(scratch: &Scratch, count: u32, child: &str) -> Command {
    let mut perl = scratch.metered("perl");
    perl.args(["-MPOSIX", "-e", &format!("fork ? wait : {child} for 1..{count}")]);
    perl
}

impl Bench {
    pub(super) fn forks(&self, scratch: &Scratch) -> Result<()> {
        const CHILDREN: u32 = 5000;
        let counting = aya::sys::enable_stats(aya::sys::Stats::RunTime)?;
        let work = || scratch.cpu_of(&mut forker(scratch, CHILDREN, "exec '/bin/true'"));
        self.compare(
            "µs in the probes per fork, exec and exit, beside those with no probes",
            0.02,
            |_| {
                let bare = milliseconds(work()?) * 1e3;
                let daemon = self.daemon(scratch, &[])?;
                let before = daemon.probe_nanoseconds()?;
                work()?;
                let probes = (daemon.probe_nanoseconds()? - before) / 1e3;
                Ok((probes / f64::from(CHILDREN), bare / f64::from(CHILDREN)))
            },
        )?;
        drop(counting);

        // A reading removes what the probes left behind, so the daemon is stopped meanwhile.
        let daemon = self.daemon(scratch, &[])?;
        wait_until(|| Ok(daemon.metric("descent_processes").is_ok()))?;
        let (before, after) = daemon.paused(|| {
            let before = daemon.descent_entries()?;
            scratch.cpu_of(&mut forker(scratch, 1_000_000, "POSIX::_exit(0)"))?;
            Ok((before, daemon.descent_entries()?))
        })?;
        println!(
            "entries in the map before and after 1,000,000 forks: {before} and {after}: {}",
            verdict(before == after)
        );
        Ok(())
    }

    pub(super) fn ps(&self, scratch: &Scratch) -> Result<()> {
        let _crowd = scratch.crowd(|index| scratch.job(index % 50))?;
        self.compare(
            "CPU ms of ps with 5,000 processes, beside ps -eo pid,user,cgroup,args",
            1.0,
            |_| {
                let ours = scratch
                    .cpu_of(scratch.metered(&self.binary).arg("ps").args(scratch.confinement()))?;
                let theirs =
                    scratch.cpu_of(scratch.metered("ps").args(["-eo", "pid,user,cgroup,args"]))?;
                Ok((milliseconds(ours), milliseconds(theirs)))
            },
        )
    }
}
