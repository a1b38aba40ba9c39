//! The daemon's memory and scrapes, beside node_exporter's.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use super::daemon::{Server, wait_until};
use super::scratch::{Running, Scratch};
use super::{Bench, print_ratio};
use crate::setup;

/// Longer than the daemon keeps the memory that its last work has freed.
const SETTLE: Duration = Duration::from_secs(5);
const EVERY_FEATURE: &str =
    "job_metrics = { enabled = true, steps = true }\noutside.enabled = true";

/// The peer for a scrape does the least that node_exporter usefully can.
const TWO_COLLECTORS: &[&str] =
    &["--collector.disable-defaults", "--collector.cgroups", "--collector.meminfo"];
/// The peer for memory is node_exporter as sites run it. Debian's build adds the systemd collector
/// to upstream's defaults, and that one would query this machine's systemd.
pub(super) const DEFAULT_COLLECTORS: &[&str] = &["--no-collector.systemd"];

pub(super) fn node_exporter(scratch: &Scratch, collectors: &[&str]) -> Result<Server> {
    let program = setup::unpacked("prometheus-node-exporter")?.join("prometheus-node-exporter");
    Server::start(Command::new(program).args(collectors), scratch, "node_memory_MemTotal_bytes")
}

impl Bench {
    pub(super) fn exporter(&self, scratch: &Scratch) -> Result<()> {
        for (name, from, cgroups) in [("1,000", 0, 1000), ("100,000", 1000, 100_000)] {
            scratch.leak(from..cgroups)?;
            let (ours, theirs) = (
                self.daemon(scratch, &["--grace", "5s"])?,
                node_exporter(scratch, TWO_COLLECTORS)?,
            );
            let jobs = cgroups as f64 / 5.0;
            wait_until(|| Ok(ours.metric("findings{kind='leaked'}")? == jobs))?;
            let what = format!("ms for a scrape at {name} cgroups, beside node_exporter");
            self.compare(&what, 0.5, |_| Ok((ours.scrape_time()?, theirs.scrape_time()?)))?;
            sleep(SETTLE);
            println!(
                "MiB at {name} leaked cgroups: {:.1} resident, {:.1} with the eBPF maps",
                ours.resident_mebibytes()?,
                ours.total_mebibytes()?
            );
        }
        Ok(())
    }

    /// 200 jobs run, each with five cgroups, 25 processes and a stand-in for its slurmstepd.
    pub(super) fn memory(&self, scratch: &Scratch) -> Result<()> {
        const JOBS: usize = 200;
        fs::write(scratch.file("config"), EVERY_FEATURE)?;
        fs::copy("/bin/cat", scratch.file("slurmstepd"))?;
        let stepd = |job| {
            scratch.plant(job)?;
            let mut command = Command::new(scratch.file("slurmstepd"));
            command.arg0(format!("slurmstepd: [{job}.0]")).stdin(std::process::Stdio::piped());
            Ok(Running(command.spawn()?))
        };
        let _stepds: Vec<_> = (1..=JOBS).map(stepd).collect::<Result<_>>()?;
        let _tasks =
            scratch.crowd(|index| scratch.job(1 + index % JOBS).join("step_0/user/task_0"))?;
        let round = |_| {
            let (ours, theirs) =
                (self.daemon(scratch, &[])?, node_exporter(scratch, DEFAULT_COLLECTORS)?);
            wait_until(|| Ok(ours.metric("descent_processes").is_ok()))?;
            ours.scrape_time().and(theirs.scrape_time())?;
            sleep(SETTLE);
            Ok((ours.total_mebibytes()?, theirs.resident_mebibytes()?))
        };
        let pairs: Vec<_> = (0..self.rounds).map(round).collect::<Result<_>>()?;
        print_ratio(
            "MiB with 1,000 cgroups and 5,000 processes, beside node_exporter with its defaults",
            1.0,
            &pairs,
        );
        Ok(())
    }
}
